"""Decides which task computes which of a step's micro-batches. It does no I/O."""

import heapq
import operator
import statistics
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

# Deals batches evenly, given a worker's place among so many.
Usual = Callable[[Sequence[int], int, int], Sequence[int]]
_LASTING_STEPS = 5  # in all of which a straggler has been slow
_SLOWER = 1.5  # than the quickest task
_GAIN, _GAIN_SECONDS = 1.1, 0.01  # that a change must bring: each one restarts the loaders
_PROBE_STEPS = 100  # after which a task with no batches is timed again


class Dealing(NamedTuple):
    """Who gets the batches. Any other task gets none, but for a newcomer's copy of one."""

    workers: tuple[str, ...]
    newcomers: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()  # for each worker, where a straggler gets fewer

    def share(self, batches: Sequence[int], task: str, usual: Usual) -> list[int]:
        """Return a task's batches."""
        if task not in self.workers:
            return []
        place = self.workers.index(task)
        if sum(self.counts) != len(batches) or not self.counts:
            return list(usual(batches, place, len(self.workers)))
        start = sum(self.counts[:place])
        return list(batches[start : start + self.counts[place]])


def in_turn(batches: Sequence[int], place: int, count: int) -> Sequence[int]:
    """Deal the batches round, one at a time."""
    return batches[place::count]


def choose_dealing(
    tasks: Sequence[str],
    newcomers: Collection[str],
    failures: Mapping[str, int],
    attempts: int,
    counts: tuple[int, ...],
) -> Dealing:
    """Take the tasks that have failed least in this step. If those have, they swap their shares."""
    proven = [task for task in tasks if task not in newcomers]
    least = min(failures.get(task, 0) for task in proven)
    workers = [task for task in proven if failures.get(task, 0) == least]
    if least:
        workers = workers[(shift := attempts % len(workers)) :] + workers[:shift]
    return Dealing(tuple(workers), tuple(newcomers), counts if workers == list(tasks) else ())


class Balancer:
    """Gives a lastingly slower task fewer batches. Each of a layout's tasks keeps one, alike."""

    def __init__(self, size: int) -> None:
        self._paces = [deque[float](maxlen=_LASTING_STEPS) for _ in range(size)]
        self._counts: tuple[int, ...] = ()
        self._steps = 0

    @property
    def counts(self) -> tuple[int, ...]:
        """Each task's number of batches, or nothing while they are dealt evenly."""
        return () if 0 in self._counts and not self._steps % _PROBE_STEPS else self._counts

    @property
    def slowest(self) -> int | None:
        """The place of the task that is the reason for uneven counts, if they are uneven."""
        paces = [min(known, default=0.0) for known in self._paces] if self._counts else ()
        return paces.index(max(paces)) if paces else None

    def note(self, paces: Sequence[float], batches: int) -> None:
        """Take in each task's seconds for a batch in one step, which are 0 if it had none."""
        self._steps += 1
        for known, pace in zip(self._paces, paces, strict=True):
            known.extend([pace] * (pace > 0))
        timed = [min(known) for known in self._paces if len(known) == _LASTING_STEPS]
        if not timed or max(timed) < _SLOWER * min(timed):
            self._counts = ()
            return
        usual = statistics.median_low(timed)
        paces = [min(known) if len(known) == _LASTING_STEPS else usual for known in self._paces]
        even = [len(in_turn(range(batches), place, len(paces))) for place in range(len(paces))]
        best = _fill(paces, batches)
        present = self._counts if sum(self._counts) == batches else ()
        now, least = (max(map(operator.mul, paces, each)) for each in (present or even, best))
        if now >= max(_GAIN * least, least + _GAIN_SECONDS):
            self._counts = best


def _fill(paces: Sequence[float], batches: int) -> tuple[int, ...]:
    """Give each batch to the task that would finish it first."""
    counts, ends = [0] * len(paces), [(pace, place) for place, pace in enumerate(paces)]
    heapq.heapify(ends)
    for _ in range(batches):
        end, place = ends[0]
        heapq.heapreplace(ends, (end + paces[place], place))
        counts[place] += 1
    return tuple(counts)
