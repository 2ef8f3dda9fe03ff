"""Times one workload. Any library that can take a maximum across its tasks can be timed alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from groupcomm.bench.workloads import Workload


@dataclass(frozen=True)
class Timing:
    """Each sample is the slowest task's mean over a batch of calls."""

    samples: list[float]
    calls: int
    wrong: int

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def measure(
    work: Workload,
    call: Callable[[], Any],
    largest: Callable[[float], float],
    seconds: float,
    batches: int = 5,
) -> Timing:
    """`largest` is collective, and so also lines the tasks up. Every batch's result is checked."""

    def batch(calls: int) -> tuple[float, int]:
        work.spoil()
        largest(0.0)
        started = time.perf_counter()
        for _ in range(calls):
            call()
        elapsed = largest((time.perf_counter() - started) / calls)
        return elapsed, int(largest(float(not work.is_right())))

    _, wrong = batch(1)
    calls, target = 1, seconds / batches
    while True:  # warms up, and finds how many calls fill a batch
        elapsed, also_wrong = batch(calls)
        wrong += also_wrong
        if elapsed * calls >= target / 4:
            break
        calls *= 4
    calls = max(1, round(target / elapsed))
    results = [batch(calls) for _ in range(batches)]
    return Timing(
        [elapsed for elapsed, _ in results], calls * batches, wrong + sum(w for _, w in results)
    )
