"""Cuts a dataset into numbered micro-batches, which are the same whichever task loads them."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from groupcomm.config.names import suggest
from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.torch.training.dealing import Dealing, in_turn
from groupcomm.torch.training.health.summaries import describe, find_difference
from groupcomm.torch.training.seeds import derive_seed, seed_generators
from groupcomm.values.leaves import Array

RELOADS = 16  # of a batch, to find out whether it is random by design
Request = tuple[int, tuple[Any, ...]]  # a batch's seed, and the arguments that load it
_SET_BY_TRAINING = {"batch_size", "sampler", "batch_sampler", "drop_last", "generator", "in_order"}


class Turn(NamedTuple):
    """One micro-batch in one task's share. A stand-in repeats one that another task has."""

    step: int
    batch: int
    is_stand_in: bool


def share(
    step: int,
    batches: Sequence[int],
    dealing: Dealing,
    task: str,
    audits: Mapping[int, str] | None = None,
    *,
    padded: bool,
) -> list[Turn]:
    """Return a task's turns. With `padded`, stand-ins make all the shares equally long.

    `audits` has the tasks that compute some batches a second time, after their own.
    """
    turns = [Turn(step, batch, False) for batch in dealing.share(batches, task, in_turn)]
    if task in dealing.newcomers and batches:
        turns = [Turn(step, batches[0], True)]
    count = len(dealing.workers)
    place = dealing.workers.index(task) if task in dealing.workers else 0
    longest = -(-len(batches) // count)
    for auditor in dict.fromkeys((audits or {}).values()):
        own = dealing.share(batches, auditor, in_turn)
        more = [b for b, each in (audits or {}).items() if each == auditor and b not in own]
        turns += [Turn(step, batch, True) for batch in more if auditor == task]
        longest = max(longest, len(own) + len(more))
    rounds = range(len(turns), longest * padded)
    return turns + [Turn(step, batches[(n * count + place) % len(batches)], True) for n in rounds]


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
            f"example, and a {type(dataset).__name__} is not. To train on a stream, give an "
            "IterableDataset"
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

    def indices(self, step: int, batch: int) -> list[int]:
        """Return the places of a batch's examples in the dataset."""
        start = self.offset + step * self._global_batch + batch * self._micro_batch
        places = (divmod(place, self._length) for place in range(start, start + self._micro_batch))
        return [
            index if self._seed is None else int(_order(self._seed, epoch, self._length)[index])
            for epoch, index in places
        ]

    def __call__(self, step: int, batch: int) -> Any:
        return collate(self.dataset, self.indices(step, batch), self._collate_fn)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, length: int) -> Array:
    # Unlike its `Generator`, NumPy's `RandomState` gives the same draws in every release.
    return np.random.RandomState(derive_seed(seed, "order", epoch) % 2**32).permutation(length)


class _Seeded(Dataset[Any]):
    def __init__(self, load: Callable[..., Any], generators: Mapping[str, Any]) -> None:
        self._load, self._generators = load, generators

    def __getitem__(self, request: Request) -> Any:
        seed_generators(request[0], self._generators)
        return self._load(*request[1])

    def start_worker(self, usual: Callable[[int], None] | None, worker: int) -> None:
        """A `worker_init_fn` sets its worker's copy of the dataset up, and must not find this."""
        object.__setattr__(get_worker_info(), "dataset", getattr(self._load, "dataset", self._load))
        if usual:
            usual(worker)


def _unchanged(batch: Any) -> Any:
    return batch


class BatchLoader:
    """Loads one list of requests after another. Persistent workers serve all of them."""

    def __init__(
        self, source: Callable[..., Any], options: dict[str, Any], generators: Mapping[str, Any]
    ) -> None:
        seeded, self._requests = _Seeded(source, generators), _Requests()
        start = functools.partial(seeded.start_worker, options.get("worker_init_fn"))
        own = {"batch_size": None, "collate_fn": _unchanged, "worker_init_fn": start}
        # With a generator of its own, the loader draws nothing from the global one.
        self._generator = torch.Generator()
        options = options | own | {"sampler": self._requests, "generator": self._generator}
        self._loader = DataLoader(seeded, **options)

    def load(self, requests: Iterable[Request]) -> Iterator[Any]:
        """New workers are seeded by their first batch, so no two epochs or tasks draw alike."""
        if not (self._loader.num_workers or self._loader.pin_memory):  # spares the loader's work
            return map(self._loader.dataset.__getitem__, requests)
        requests = iter(requests)
        first = list(itertools.islice(requests, 1))
        self._generator.manual_seed(derive_seed("workers", *(seed for seed, _ in first)))
        self._requests.left = itertools.chain(first, requests)
        return iter(self._loader)


class _Requests:
    left: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.left


def load(
    source: Callable[[int, int], Any],
    turns: Iterable[Turn],
    seed: int,
    device: torch.device,
    options: dict[str, Any],
    generators: Mapping[str, Any] | None = None,
) -> Iterator[Any]:
    """Return the turns' batches, on the device. Workers, if there are any, read ahead."""
    requests = ((derive_seed(seed, "loading", *turn[:2]), turn[:2]) for turn in turns)
    batches = BatchLoader(source, options, generators or {}).load(requests)
    if device.type == "cpu":
        return batches
    return (_to_device(batch, device, bool(options.get("pin_memory"))) for batch in batches)


def load_twice_at_first(
    start: Callable[[Iterable[Turn]], Iterator[Any]], turns: Iterator[Turn], workers: int
) -> Iterator[Any]:
    """Yield what `start` loads for the turns, but refuse a source that is not repeatable."""
    first = next(turns)
    # Each worker has a copy of the source, so the same one must be asked again.
    batches = start(itertools.chain([first] * (max(1, workers) + 1), turns))
    earlier = describe(next(batches))
    batch = next(itertools.islice(batches, max(0, workers - 1), None))
    if path := find_difference(earlier, describe(batch)):
        raise ConfigError(
            f"the dataset has given another batch (in {path}) when it was asked twice for "
            f"micro-batch {first.batch} of step {first.step}, so tasks would repeat or miss "
            "examples. Draw from the global random generators, or put your own in build's dict. "
            "For a stream, give an IterableDataset. If it is meant, give repeatable=False"
        )
    yield batch
    yield from batches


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
