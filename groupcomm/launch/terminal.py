"""Writes the launcher's and its tasks' lines, and keeps a progress bar below them on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from groupcomm.config.progress import ERASE_LINE, is_terminal, show_bar

_lock = threading.Lock()
_bar = ""


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Surround the writing of whole lines. If nobody reads them any more, they are dropped."""
    with _lock, contextlib.suppress(OSError):
        _write(ERASE_LINE * bool(_bar))
        yield
        _write(_bar)


def say(message: str) -> None:
    """Write one of the launcher's own lines to stderr."""
    with writing():
        print(f"groupcomm: {message}", file=sys.stderr, flush=True)


def draw_bar(run: Mapping[str, Any] | None) -> None:
    """Show a run's progress from now on, or with None take the bar away."""
    global _bar
    with writing():
        _bar = show_bar(run) if run and run["shows_progress"] and is_terminal() else ""


def _write(text: str) -> None:
    if text:
        with contextlib.suppress(OSError):  # the job must outlive its terminal
            print(text, end="", file=sys.stderr, flush=True)
