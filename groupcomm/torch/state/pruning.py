"""Gives a module the form that `torch.nn.utils.prune` has given its twin on another task."""

from collections.abc import Iterable

from torch import nn
from torch.nn.utils import prune

from groupcomm.torch import private


def prune_alike(module: nn.Module, keys: Iterable[str]) -> None:
    """Add or remove masks, and order the parameters, as in a `state_dict` with these keys."""
    places = {key: place for place, key in enumerate(keys)}
    for prefix, each in module.named_modules():
        own, prefix = private.parameters_of(each), f"{prefix}." * bool(prefix)
        if not isinstance(own, dict):  # a scripted module's cannot change
            continue
        for name in list(own):
            stem = name.removesuffix("_orig")
            if f"{prefix}{name}" in places:
                continue
            if f"{prefix}{name}_orig" in places and f"{prefix}{name}_mask" in places:
                prune.identity(each, name)  # type: ignore[no-untyped-call]
            elif f"{prefix}{stem}" in places and prune.is_pruned(each):
                prune.remove(each, stem)  # type: ignore[no-untyped-call]
        # Pruning moves a parameter to the end, and tasks number their gradients by that order.
        known = [name for name in own if prefix + name in places]
        if known != (ordered := sorted(known, key=lambda name: places[prefix + name])):
            for name in ordered:
                own[name] = own.pop(name)
