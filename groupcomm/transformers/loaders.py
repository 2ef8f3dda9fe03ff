"""Finds the whole loader behind one that Accelerate has cut for a rank."""

import functools
from typing import Any

from groupcomm.torch.frameworks import orders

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


def unprepared(loader: Any) -> Any:
    """Return the loader as it was before Accelerate prepared it."""
    return getattr(loader, "__dict__", {}).get(_WHOLE, loader)


def set_epoch(data: Any, epoch: int) -> None:
    """Tell a dataset the epoch, or a loader and its samplers."""
    for each in data, *(orders.samplers_of(data) if orders.is_indexed(data) else ()):
        # The stock loop does not tell a DistributedSampler, which then repeats its order.
        if hasattr(each, "set_epoch") and not hasattr(each, "num_replicas"):
            each.set_epoch(epoch)
