"""Times one workload. Any library that can take a maximum across its tasks can be timed alike."""

import time
from collections.abc import Callable
from typing import Any

from groupcomm.bench.workloads import Workload


class Timer:
    """`largest` is collective, and so also lines the tasks up. Every batch's result is checked."""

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
        while (seconds := self.batch()) * self.calls < batch_seconds / 4:
            self.calls *= 4
        self.calls = max(1, round(batch_seconds / seconds))

    def batch(self) -> float:
        """The slowest task's mean time for a call."""
        call = self._call
        self._work.spoil()
        self._largest(0.0)
        started = time.perf_counter()
        for _ in range(self.calls):
            call()
        seconds = self._largest((time.perf_counter() - started) / self.calls)
        self.wrong += int(self._largest(float(not self._work.is_right())))
        return seconds
