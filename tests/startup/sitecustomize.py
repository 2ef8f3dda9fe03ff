"""Runs first in each Python process that a test starts, as conftest.py puts it on their path."""

import atexit
import gc
import os

# At the default of 700, the collector takes a fifth of the time of importing torch.
gc.set_threshold(100_000)
# The last collection would take a quarter of the time of a short script that imports torch.
if "COLLECT_AT_EXIT" not in os.environ:
    atexit.register(gc.freeze)
