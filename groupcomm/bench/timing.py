"""Times one workload. Any library that can take a maximum across its tasks can be timed alike."""

import time
from collections.abc import Callable
from typing import Any

from groupcomm.bench.workloads import Workload

_SHORT_SECONDS = 0.02


class Timer:
    """Times a call in batches of about `batch_seconds`, and checks each batch's result.

    `largest` returns the maximum of a number over all tasks, and so also serves as a barrier.
    `calls` is the size of a batch, and `wrong` counts the batches whose result was wrong.
    """

    def __init__(
        self,
        work: Workload,
        call: Callable[[], Any],
        largest: Callable[[float], float],
        batch_seconds: float,
    ) -> None:
        self._work, self._call, self._largest = work, call, largest
        self.calls, self.wrong = 1, 0
        self.batch()
        while (seconds := self._undisturbed_batch()) * self.calls < batch_seconds / 4:
            self.calls *= 4
        self.calls = max(1, round(batch_seconds / seconds))

    def _undisturbed_batch(self) -> float:
        """One stall must not make batches so short that they time the tasks' waking up."""
        seconds = self.batch()
        return min(seconds, self.batch(), self.batch()) if seconds < _SHORT_SECONDS else seconds

    def batch(self) -> float:
        """Run one batch, and return the slowest task's mean seconds for a call."""
        call = self._call
        self._work.spoil()
        self._largest(0.0)
        started = time.perf_counter()
        for _ in range(self.calls):
            call()
        seconds = self._largest((time.perf_counter() - started) / self.calls)
        self.wrong += int(self._largest(float(not self._work.is_right())))
        return seconds
