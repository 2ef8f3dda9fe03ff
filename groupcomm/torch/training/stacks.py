"""Reads where other threads are."""

import gc
import sys
import traceback
from types import FrameType

from groupcomm.config.limits import MAX_STACK

_MOST_FRAMES = 30


def current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame."""
    was_enabled = gc.isenabled()
    gc.disable()  # in Python 3.11, a collection inside that call can deadlock the whole process
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def format_stack(thread: int) -> str:
    """Return the innermost part of a thread's stack, as a traceback shows it."""
    frame = current_frames().get(thread)
    text = "".join(traceback.format_stack(frame, _MOST_FRAMES)) if frame else ""
    return text[-MAX_STACK:].encode(errors="replace").decode()
