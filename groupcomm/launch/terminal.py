"""Writes the launcher's and its tasks' lines, and keeps a progress bar below them on a terminal."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from groupcomm.config.progress import is_terminal, printable, show_bar

_ERASE_LINE = "\r\x1b[K"
_lock = threading.RLock()
_bar = ""


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Surround the writing of whole lines. If nobody reads them any more, they are dropped."""
    with _lock, contextlib.suppress(OSError):
        _write(_ERASE_LINE * bool(_bar))
        yield
        _write(_bar)


def say(message: str) -> None:
    """Write one of the launcher's own lines to stderr."""
    with writing():
        print(f"groupcomm: {message}", file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with writing():
            print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Write the warnings of a driver in this process as whole lines too."""
    logger, handler = logging.getLogger("groupcomm"), _Handler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def draw_bar(run: Mapping[str, Any] | None) -> None:
    """Show a run's progress from now on, or with None take the bar away."""
    global _bar
    with writing():
        _bar = show_bar(run) if run and run["shows_progress"] and is_terminal() else ""


def _write(text: str) -> None:
    if text:
        with contextlib.suppress(OSError):  # the job must outlive its terminal
            print(text, end="", file=sys.stderr, flush=True)
