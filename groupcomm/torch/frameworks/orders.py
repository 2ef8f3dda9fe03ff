"""Works out which examples a DataLoader would give any virtual rank in an epoch."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from groupcomm.errors import ConfigError
from groupcomm.torch.training.seeds import GENERATORS, Draws, drawing_from, get_draws

_INNER = "batch_sampler", "sampler", "dataset", "_sampler"
_KNOWN_LOADERS = "torch", "torchdata", "accelerate"  # any other `__iter__` may change the batches
_MEMORYLESS = {
    *("BatchSampler", "DistributedSampler", "SequentialSampler"),
    *("BatchSamplerShard", "SeedableRandomSampler"),
}


def is_indexed(loader: object) -> bool:
    """Return whether the loader's batches are lists of indices, which any task can load."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__.__module__.partition(".")[0] in _KNOWN_LOADERS


def samplers_of(loader: Any) -> list[Any]:
    """Return the loader's outermost sampler, and all those that it wraps."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for outer in found:
        inner = (vars(outer).get(name) for name in _INNER if hasattr(outer, "__dict__"))
        found += [each for each in inner if each is not None and each is not loader.dataset]
    return found


def sharder_of(loader: Any) -> Any:
    """Return the sampler that picks a rank's part: torch's or Accelerate's, or else None."""
    for sampler in samplers_of(loader):
        if isinstance(sampler, DistributedSampler) or hasattr(sampler, "process_index"):
            return sampler
    return None


def fit_to_size(loader: Any, size: int) -> None:
    """Make a `DistributedSampler` cut for so many ranks, whatever size it was made at."""
    sampler = sharder_of(loader) if is_indexed(loader) else None
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas != size:
        same = sampler.shuffle, sampler.seed, sampler.drop_last
        DistributedSampler.__init__(sampler, sampler.dataset, size, 0, *same)


def depends_only_on_epoch(loader: Any) -> bool:
    """Return whether the loader's samplers are known to remember nothing of earlier epochs."""
    return all(type(sampler).__name__ in _MEMORYLESS for sampler in samplers_of(loader))


def any_task_can_load(loader: Any, size: int) -> bool:
    """Return whether one task can tell the batches of all `size` ranks from its own loader."""
    sharder = sharder_of(loader) if is_indexed(loader) else None
    cut_for = getattr(sharder, "num_replicas", getattr(sharder, "num_processes", 1))
    return is_indexed(loader) and cut_for == size


def check_any_task_can_load(loader: Any, size: int) -> None:
    """Refuse a training loader whose share of the data is known only to its own task."""
    if not any_task_can_load(loader, size):
        kind = type(getattr(loader, "dataset", loader)).__name__
        raise ConfigError(
            f"no other task could take over this one's batches of its {kind}: train on a "
            "plain DataLoader of a whole, indexable dataset, and leave its sharding to the "
            "framework or to a DistributedSampler. For other sources, use groupcomm.torch.Training"
        )


class Order:
    """One epoch of a loader. Each rank's indices are drawn as if nobody else's had been."""

    def __init__(self, loader: Any, draws: Draws) -> None:
        self._samplers, self._sharder = samplers_of(loader), sharder_of(loader)
        self._before = [_copy_attributes(getattr(s, "__dict__", {})) for s in self._samplers]
        self._draws = self.draws_after = draws
        self._known: dict[int, list[Any]] = {}
        self.length = len(self.of(0))

    def of(self, rank: int) -> list[Any]:
        """Return the indices of each of the rank's batches."""
        if rank not in self._known:
            for sampler, before in zip(self._samplers, self._before, strict=True):
                getattr(sampler, "__dict__", {}).update(_copy_attributes(before))
            if self._sharder is not None:
                is_torchs = isinstance(self._sharder, DistributedSampler)
                setattr(self._sharder, "rank" if is_torchs else "process_index", rank)
            with drawing_from(self._draws):
                self._known[rank] = list(self._samplers[0])
                self.draws_after = get_draws()
        return self._known[rank]

    def join_batches(self, count: int) -> None:
        """Make one batch of so many, in the order of a single rank."""
        if count > 1:
            own, starts = self.of(0), range(0, self.length, count)
            self._known[0] = [[i for each in own[at : at + count] for i in each] for at in starts]
            self.length = len(starts)


def draw_epoch(loaders: Sequence[Any], draws: Draws) -> list[Order]:
    """Return the orders that the loaders would draw from these states."""
    with drawing_from(draws):
        for _ in loaders:
            torch.empty((), dtype=torch.int64).random_()  # as each does first, for its workers
        draws = get_draws()
    orders: list[Order] = []
    for loader in loaders:
        orders.append(Order(loader, orders[-1].draws_after if orders else draws))
    return orders


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.deepcopy(value) if isinstance(value, GENERATORS) else value
        for name, value in attributes.items()
    }
