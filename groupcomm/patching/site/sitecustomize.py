"""Runs at the start of each Python under `groupcomm run --patch`, which puts it on the path."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _here]
if _next := importlib.machinery.PathFinder.find_spec("sitecustomize"):  # which this one has hidden
    assert _next.loader
    _next.loader.exec_module(importlib.util.module_from_spec(_next))
if importlib.util.find_spec("groupcomm"):  # a task may start a Python of another environment
    importlib.import_module("groupcomm.patching").install()
