"""Writes the launcher's and its tasks' lines, and keeps a progress bar below them on a terminal."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator, Mapping
from logging.handlers import QueueHandler, QueueListener
from typing import Any, BinaryIO

from groupcomm.config.progress import is_terminal, printable, show_bar

_ERASE_LINE = "\r\x1b[K"
_lock, _stdout_lock = threading.RLock(), threading.Lock()
_bar = ""


def is_apart_from_stderr(sink: BinaryIO) -> bool:
    """Return whether it leads to another file, pipe or terminal."""
    try:
        return not os.path.sameopenfile(sink.fileno(), 2)
    except OSError:
        return True


@contextlib.contextmanager
def writing(*, is_apart: bool = False) -> Iterator[None]:
    """Surround the writing of whole lines. If nobody reads them any more, they are dropped."""
    # A stalled reader of stdout, such as a pager, must not hold up the launcher's own lines.
    with _stdout_lock if is_apart else _lock, contextlib.suppress(OSError):
        _write(_ERASE_LINE * bool(_bar and not is_apart))
        yield
        _write("" if is_apart else _bar)


def say(message: str) -> None:
    """Write one of the launcher's own lines to stderr."""
    with writing():
        print(f"groupcomm: {message}", file=sys.stderr, flush=True)


class _WarningWriter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with writing():
            print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Write the warnings of a driver in this process as whole lines, and never make it wait."""
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logger, handler = logging.getLogger("groupcomm"), QueueHandler(records)
    handler.setLevel(logging.WARNING)
    listener = QueueListener(records, _WarningWriter())
    listener.start()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        listener.stop()


def draw_bar(run: Mapping[str, Any] | None) -> None:
    """Show a run's progress from now on, or with None take the bar away."""
    global _bar
    bar = show_bar(run) if run and run["shows_progress"] and is_terminal() else ""
    if bar or _bar:
        with writing():
            _bar = bar


def _write(text: str) -> None:
    if text:
        with contextlib.suppress(OSError):  # the job must outlive its terminal
            print(text, end="", file=sys.stderr, flush=True)
