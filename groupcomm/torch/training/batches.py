"""Cuts a dataset into numbered micro-batches, which are the same whichever task loads them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from groupcomm.config.names import suggest
from groupcomm.errors import ArgumentError
from groupcomm.torch.training.seeds import derive_seed, seed_generators
from groupcomm.values.leaves import Array

_SET_BY_TRAINING = {"batch_size", "sampler", "batch_sampler", "drop_last", "generator", "in_order"}


class Turn(NamedTuple):
    """One micro-batch in one task's share. A stand-in repeats one that another task has."""

    step: int
    batch: int
    is_stand_in: bool


def share(step: int, batches: range, rank: int, size: int, *, padded: bool) -> list[Turn]:
    """Deal the batches in turn. With `padded`, stand-ins make all the shares equally long."""
    count = -(-len(batches) // size) * size if padded else len(batches)
    places = range(rank, count, size)
    return [Turn(step, batches[place % len(batches)], place >= len(batches)) for place in places]


def check_loader_options(options: dict[str, Any]) -> None:
    """Refuse options that a DataLoader lacks, or that would change which examples a step gets."""
    known = inspect.signature(DataLoader).parameters.keys() - {"dataset", "shuffle"}
    for name in options:
        if name in _SET_BY_TRAINING:
            raise ArgumentError(
                f"Training takes no {name}: global_batch, micro_batch, shuffle and seed decide "
                "which examples each step gets, and a function as the dataset can pick its own"
            )
        if name not in known:
            raise ArgumentError(f"Training has no argument {name!r}{suggest(name, known)}")


def length_of(dataset: Any) -> int:
    """Return the length of a dataset that can be indexed, or raise `ArgumentError`."""
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset | DataLoader) or not indexable:
        raise ArgumentError(
            "the dataset must have a length and be indexable, as any task must be able to load any "
            f"example, and a {type(dataset).__name__} is not. To train on a stream, give a "
            "function of the step and the micro-batch's index"
        )
    if not len(dataset):
        raise ArgumentError("the dataset is empty")
    return len(dataset)


def collate(dataset: Any, indices: list[int], collate_fn: Callable[..., Any] | None) -> Any:
    """Return the examples as one batch, as a DataLoader would."""
    together = getattr(dataset, "__getitems__", None)
    examples = together(indices) if together else [dataset[index] for index in indices]
    return (collate_fn or default_collate)(examples)


class Epochs:
    """Gives a step's micro-batch from the dataset's epochs, which follow each other seamlessly."""

    def __init__(
        self, dataset: Any, global_batch: int, micro_batch: int, seed: int | None, collate_fn: Any
    ) -> None:
        self.dataset, self._length, self._collate_fn = dataset, length_of(dataset), collate_fn
        self._global_batch, self._micro_batch = global_batch, micro_batch
        self._seed = seed  # None keeps the dataset's own order
        self.offset = 0  # in examples; set before a loader's workers copy this

    def __call__(self, step: int, batch: int) -> Any:
        start = self.offset + step * self._global_batch + batch * self._micro_batch
        places = (divmod(place, self._length) for place in range(start, start + self._micro_batch))
        indices = [
            index if self._seed is None else int(_order(self._seed, epoch, self._length)[index])
            for epoch, index in places
        ]
        return collate(self.dataset, indices, self._collate_fn)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, length: int) -> Array:
    # Unlike its `Generator`, NumPy's `RandomState` gives the same draws in every release.
    return np.random.RandomState(derive_seed(seed, "order", epoch) % 2**32).permutation(length)


class _Seeded(Dataset[Any]):
    def __init__(self, load: Callable[[int, int], Any], seed: int) -> None:
        self._load, self._seed = load, seed

    def __getitem__(self, turn: Turn) -> Any:
        seed_generators(derive_seed(self._seed, "loading", turn.step, turn.batch))
        return self._load(turn.step, turn.batch)

    def start_worker(self, usual: Callable[[int], None] | None, worker: int) -> None:
        """A `worker_init_fn` sets its worker's copy of the dataset up, and must not find this."""
        object.__setattr__(get_worker_info(), "dataset", getattr(self._load, "dataset", self._load))
        if usual:
            usual(worker)


def _unchanged(batch: Any) -> Any:
    return batch


def load(
    source: Callable[[int, int], Any],
    turns: Iterable[Turn],
    seed: int,
    device: torch.device,
    options: dict[str, Any],
) -> Iterator[Any]:
    """Return the turns' batches, on the device. Workers, if there are any, read ahead."""
    options = options | {"batch_size": None, "collate_fn": _unchanged, "sampler": turns}
    seeded = _Seeded(source, seed)
    options["worker_init_fn"] = functools.partial(
        seeded.start_worker, options.get("worker_init_fn")
    )
    # With a generator of its own, the loader draws nothing from the global one.
    batches = iter(DataLoader(seeded, generator=torch.Generator(), **options))
    if device.type == "cpu":
        return batches
    return (_to_device(batch, device, bool(options.get("pin_memory"))) for batch in batches)


def _to_device(value: Any, device: torch.device, loader_pins: bool) -> Any:
    """Move a batch's tensors, without waiting for the device's earlier work."""
    if isinstance(value, torch.Tensor):  # a dataset that pins its own buffer may fill it again
        return value.to(device, non_blocking=loader_pins or not value.is_pinned())
    if hasattr(value, "to"):  # as a tokenizer's result has, which is no dict
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {key: _to_device(part, device, loader_pins) for key, part in value.items()}
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", tuple if isinstance(value, tuple) else list)
        return make(_to_device(part, device, loader_pins) for part in value)
    return value
