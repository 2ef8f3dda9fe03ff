"""Makes a trainer's loaders alike on all tasks: whole, though Accelerate cuts them, and seeded."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

from groupcomm.torch.frameworks import orders
from groupcomm.torch.training.seeds import derive_seed
from groupcomm.transformers import private

_WHOLE = "_groupcomm_whole"


def remember_loaders(accelerator: Any) -> None:
    """Have each loader that the accelerator prepares keep the one that it was made from."""
    usual = accelerator.prepare_data_loader

    @functools.wraps(usual)
    def prepare(loader: Any, *arguments: Any, **keywords: Any) -> Any:
        prepared = usual(loader, *arguments, **keywords)
        vars(prepared).setdefault(_WHOLE, loader)
        return prepared

    accelerator.prepare_data_loader = prepare


@functools.cache
def seed_streams() -> None:
    """Have `datasets` shuffle a stream with no seed alike on all tasks, and after a resume."""
    if not (streams := sys.modules.get("datasets.iterable_dataset")):
        return
    calls = itertools.count()

    def seeded(usual: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(usual)
        def call(*arguments: Any, **keywords: Any) -> Any:
            given = inspect.signature(usual).bind(*arguments, **keywords)
            if given.arguments.get("seed") is None and given.arguments.get("generator") is None:
                given.arguments["seed"] = derive_seed("stream", next(calls))
            return usual(*given.args, **given.kwargs)

        return call

    streams.IterableDataset.shuffle = seeded(streams.IterableDataset.shuffle)
    private.wrap_interleaving(seeded)


def unprepared(loader: Any) -> Any:
    """Return the loader as it was before Accelerate prepared it."""
    return getattr(loader, "__dict__", {}).get(_WHOLE, loader)


def set_epoch(data: Any, epoch: int) -> None:
    """Tell a dataset the epoch, or a loader and its samplers."""
    for each in data, *(orders.samplers_of(data) if orders.is_indexed(data) else ()):
        # The stock loop does not tell a DistributedSampler, which then repeats its order.
        if hasattr(each, "set_epoch") and not hasattr(each, "num_replicas"):
            each.set_epoch(epoch)
