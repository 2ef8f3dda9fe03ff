"""Runs a task's last steps when its process ends, in a child of `multiprocessing` too."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable

from groupcomm.native import native

_FAILURE = 1
_AFTER_ALL_FINALIZERS = -1000

_hooks: list[Callable[[], None]] = []
_finalizer: multiprocessing.util.Finalize | None = None
_childs_error: BaseException | None = None
_has_failed = False
os.register_at_fork(after_in_child=_hooks.clear)


def register(hook: Callable[[], None]) -> None:
    """As `atexit.register`."""
    global _finalizer
    atexit.register(hook)
    _hooks.append(hook)
    if not (_finalizer and _finalizer.still_active()):
        _finalizer = multiprocessing.util.Finalize(
            None, _at_end_of_child, exitpriority=_AFTER_ALL_FINALIZERS
        )


def unregister(hook: Callable[[], None]) -> None:
    """As `atexit.unregister`."""
    atexit.unregister(hook)
    _hooks[:] = [each for each in _hooks if each != hook]


def uncaught_error() -> BaseException | None:
    """In a hook, return the error that ends the process, if one is known."""
    return _childs_error or getattr(sys, "last_value", None)


def fail() -> None:
    """In a hook, turn an exit code of 0 into 1. Only C's own exit handlers can still do that."""
    global _has_failed
    _has_failed = True
    if hasattr(native, "fail_at_exit"):
        native.fail_at_exit()
    else:  # the code cannot be read, so any is replaced
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_FAILURE), None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _at_end_of_child() -> None:
    """`multiprocessing` hides a child's error from `atexit`, which a forked one does not run."""
    global _childs_error
    if not (_hooks and multiprocessing.parent_process()):
        return
    _childs_error = error = sys.exception()
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        return
    threading._shutdown()  # type: ignore[attr-defined]  # other threads may still make calls
    while _hooks:
        unregister(hook := _hooks[-1])
        hook()
    if _has_failed and (error is None or (isinstance(error, SystemExit) and not error.code)):
        raise SystemExit(_FAILURE)
