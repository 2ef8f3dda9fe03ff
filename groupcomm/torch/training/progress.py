"""Shows a run's progress on the main task's stderr: as a bar on a terminal, and else in lines."""

import contextlib
import math
import sys
import time

from groupcomm.config.progress import is_terminal, show_bar, show_progress
from groupcomm.runtime.settings import LAUNCHER_BAR, read_switch
from groupcomm.torch.training.journal import Journal

# The cursor stays where it is, as the program may be in the middle of a line.
_ON_NEXT_ROW, _ERASE_BELOW = "\x1bD\x1b[A\x1b7\x1b[B\r{}\x1b8", "\x1b[J"
_BAR_SECONDS = 0.2
_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 5.0, 300.0
_END_SECONDS = 60.0  # between the last lines of a program's many loops


class ProgressDisplay:
    """The bar is erased from the end of `with step` to the next step, where programs print."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._is_terminal = journal, is_terminal()
        self._is_wanted = journal.shows_progress and not read_switch(LAUNCHER_BAR)
        self._due, self._pause, self._ended_at = 0.0, _FIRST_LINE_SECONDS, -math.inf
        self._bar, self._is_drawn = "", False

    def show(self, *, is_main: bool, is_last: bool) -> None:
        """Follows each attempt at a step, and the program's work after it."""
        if not (self._is_wanted and is_main):
            return
        now = time.monotonic()
        is_last = is_last and now >= self._ended_at + _END_SECONDS
        self._ended_at = now if is_last else self._ended_at
        if self._is_terminal:
            if now >= self._due or is_last:
                self._due = now + _BAR_SECONDS
                self._bar = show_bar(self._read())
            self._write(f"{self._bar}\n" if is_last else _ON_NEXT_ROW.format(self._bar))
            self._is_drawn = not is_last
        elif now >= self._due or is_last:
            self._due, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_LINE_SECONDS)
            self._write(f"groupcomm: {show_progress(self._read())}\n")

    def erase(self) -> None:
        """Clear the bar's row."""
        if self._is_drawn:
            self._is_drawn = False
            self._write(_ERASE_BELOW)

    def _read(self) -> dict[str, object]:
        report = self._journal.report()
        return {
            "step": report.step,
            "steps": report.steps,
            "loss": report.loss[0] if report.loss else None,
            "is_loss_finite": all(map(math.isfinite, report.loss)),
            "seconds_left": max(0.0, report.seconds_left),
            "faults": report.totals.faults,
        }

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not end the run
            print(text, end="", file=sys.stderr, flush=True)
