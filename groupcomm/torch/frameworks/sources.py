"""Loads the batches that fall to this task, whichever virtual ranks they belong to."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from groupcomm.torch.frameworks.orders import Order
from groupcomm.torch.training import batches
from groupcomm.torch.training.seeds import derive_seed

_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)
_persistent: "weakref.WeakKeyDictionary[Any, batches.BatchLoader]" = weakref.WeakKeyDictionary()


class Place(NamedTuple):
    """The batch with this number in the epoch of this virtual rank."""

    batch: int
    rank: int


def places_in(numbers: range, ranks: int) -> list[Place]:
    """Return these batches of all ranks, in the order in which they cut the data."""
    return [Place(batch, rank) for batch in numbers for rank in range(ranks)]


class _Collation:
    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate_fn = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __call__(self, indices: Any) -> Any:
        if self._is_batched:
            return batches.collate(self.dataset, indices, self._collate_fn)
        return self._collate_fn(self.dataset[indices])


def load(
    loader: Any, wanted: Iterable[tuple[Place, Any]], seed: int, *, is_aside: bool = False
) -> Iterator[Any]:
    """Return the batches of these indices, as the loader would make them. Workers read ahead.

    Loading that `is_aside` leaves persistent workers to what they are doing.
    """
    persists = loader.persistent_workers and not is_aside
    if not (own := _persistent.get(loader) if persists else None):
        options = {name: getattr(loader, name) for name in _OPTIONS}
        own = batches.BatchLoader(
            _Collation(loader), options | {"persistent_workers": persists}, {}
        )
        _persistent.update({loader: own} if persists else {})
    return own.load((derive_seed(seed, "loading", *place), (each,)) for place, each in wanted)


class Indexed:
    """One epoch of a loader whose dataset can be indexed. A task loads only its own batches."""

    def __init__(self, loader: Any, order: Order, ranks: int, seed: int) -> None:
        self._loader, self._order, self._ranks, self._seed = loader, order, ranks, seed
        self.length = order.length
        self._coming: deque[Place] = deque()
        self._batches: Iterator[Any] = iter(())

    def places(self, numbers: range) -> list[Place]:
        """Return those of all ranks' batches with these numbers that the epoch has."""
        return places_in(range(numbers.start, min(numbers.stop, self._order.length)), self._ranks)

    def indices(self, place: Place) -> Any:
        """Return the indices of a batch's examples."""
        # Lightning goes through the shorter of several loaders again and again.
        return self._order.of(place.rank)[place.batch % self._order.length]

    def load_again(self, place: Place) -> Iterator[Any]:
        """Return one batch several times, which leaves the other ones' loading as it is."""
        times = batches.RELOADS + self._loader.num_workers
        return load(self._loader, [(place, self.indices(place))] * times, self._seed, is_aside=True)

    def take(self, place: Place, plan: Iterable[Place]) -> Any:
        """Return one batch. `plan` has it and all that will be asked for, if no task is lost."""
        if not self._coming or self._coming[0] != place:
            self._coming = deque(itertools.dropwhile(place.__ne__, plan)) or deque([place])
            indices = [(each, self.indices(each)) for each in self._coming]
            self._batches = load(self._loader, indices, self._seed)
        self._coming.popleft()
        return next(self._batches)


def deal(places: Sequence[Place], task: int, tasks: int, *, spread: bool) -> list[Place]:
    """Return a task's share. It keeps the virtual rank of its own number, and the rest go round.

    With more tasks than ranks, `spread` deals everything round, so that the newest have work too.
    """
    if spread and tasks > max(place.rank for place in places) + 1:
        return list(places[task::tasks])
    # The main task, which also logs, is the last to get more.
    orphans = [place for place in places if place.rank >= tasks][tasks - 1 - task :: tasks]
    return sorted([*(place for place in places if place.rank == task), *orphans])


def deal_whole_ranks(places: Sequence[Place], task: int, tasks: int) -> list[Place]:
    """Return a task's share, where a rank's batches must follow each other on one task."""
    return [place for place in places if place.rank % tasks == task]
