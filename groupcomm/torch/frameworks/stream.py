"""One epoch of a loader that can only be read in order.

Each task that has been there from the epoch's start reads all of it, so that it can take over. A
newcomer reads none, and neither does a task whose stream has given other batches than the oldest
task's. Those are sent their batches.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from groupcomm.errors import StateDiverged
from groupcomm.log import log
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.sources import Place, places_in
from groupcomm.torch.training.health.summaries import Summary, describe, find_difference
from groupcomm.torch.training.seeds import derive_seed, drawing_from, get_draws, seed_generators


class Stream:
    """`read` some batches, and then all tasks `agree` on them."""

    def __init__(self, loader: Iterable[Any], ranks: int, seed: int, *, reads: bool = True) -> None:
        self._loader, self._ranks, self._seed, self._reads = loader, ranks, seed, reads
        self._batches: Iterator[Any] | None = None
        self._held: dict[Place, Any] = {}
        self._count = 0
        self._agreed: tuple[range, Summary] | None = None  # the latest

    def read(self, numbers: range) -> None:
        """Read up to the end of these numbers, unless this task is sent its batches."""
        self._held = {place: each for place, each in self._held.items() if place.batch in numbers}
        with drawing_from(get_draws()):
            while self._reads and self._count < numbers.stop * self._ranks:
                seed_generators(derive_seed(self._seed, self._count))
                self._batches = iter(self._loader) if self._batches is None else self._batches
                place = Place(*divmod(self._count, self._ranks))
                try:
                    batch = next(self._batches)
                except StopIteration:
                    break
                self._count += 1
                if place.batch in numbers:
                    self._held[place] = batch

    def agree(self, numbers: range) -> list[Place]:
        """Give all tasks the oldest reader's batches, and return the places that have one."""
        job = the_job()
        while True:
            self.read(numbers)
            told = job.gather(self._describe() if self._reads else None)
            if not (readers := [rank for rank, each in enumerate(told) if each]):
                self._read_again()
                continue
            right = told[readers[0]] or {}
            are_alike = [each and not find_difference(each, right) for each in told]
            if all(are_alike):
                break
            self._reads, is_source = bool(are_alike[job.rank]), job.rank == readers[0]
            own = [(*p, _plain(b)) for p, b in self._held.items()] if is_source else None
            if (
                sent := next((each for each in job.gather(own) if each is not None), None)
            ) is not None:
                if not self._reads:
                    self._held = {Place(number, rank): batch for number, rank, batch in sent}
                break
        self._agreed = numbers, right
        return [place for place in places_in(numbers, self._ranks) if place in self._held]

    def _describe(self) -> Summary:
        return describe(list(map(_plain, self._held.values())))

    def _read_again(self) -> None:
        if the_job().is_main:
            log.warning("no task that has read the stream is left, so it is read from its start")
        self._reads, self._batches, self._count, self._held = True, None, 0, {}
        if self._agreed:
            self.read(self._agreed[0])
            if find_difference(self._describe(), self._agreed[1]):
                raise StateDiverged(
                    "the task that read the stream is lost, and no other task's stream gives the "
                    "same examples, so some would be repeated and others missed: seed the stream's "
                    "own generator, or draw from those of torch, NumPy or Python"
                )

    def indices(self, place: Place) -> list[int]:
        """A stream's examples have none."""
        return []

    def take(self, place: Place, plan: Iterable[Place]) -> Any:
        """Return a copy of a batch, as a step may run twice. One past the end repeats the first."""
        return copy.deepcopy(self._held[place if place in self._held else min(self._held)])


def _plain(batch: Any) -> Any:
    """A tokenizer's result is a mapping, but no dict."""
    return dict(batch) if isinstance(batch, Mapping) else batch
