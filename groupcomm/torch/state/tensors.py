"""Finds and replaces the tensors in nested state, and notices when they are changed."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from groupcomm.torch import private

_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes}
_SAMPLES = 8


class TensorProxy:
    """Stands for a tensor in nested state, where `map_tensors` treats it as one."""


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` pass the results of a forward pass, which it would refuse."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def map_tensors(
    value: Any, replace: Callable[[Any, str], Any], longest: float = math.inf, path: str = ""
) -> Any:
    """Return a deep copy, with what `replace` gives for each tensor and its dotted path.

    A dict, list or deque with more than `longest` items is copied without a look at its items.
    """
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Tensor | TensorProxy):
        return replace(value, path[1:])
    if isinstance(value, dict | list | deque):
        mapped = copy.copy(value)  # a module's `state_dict` has attributes too
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in items if len(value) <= longest else ():
            if type(part) not in _IMMUTABLE:
                mapped[key] = map_tensors(part, replace, longest, f"{path}.{key}")
        return mapped
    if type(value) is tuple or hasattr(value, "_make"):
        parts = [map_tensors(part, replace, longest, f"{path}.{i}") for i, part in enumerate(value)]
        return getattr(value, "_make", tuple)(parts)
    if isinstance(value, np.generic | set | frozenset):  # nothing inside these can change
        return copy.copy(value)
    with _Detaching():
        return copy.deepcopy(value)


def tensors_in(value: Any) -> dict[str, Tensor]:
    """Return the tensors in nested state, by their dotted paths."""
    found: dict[str, Tensor] = {}
    map_tensors(value, lambda tensor, path: found.setdefault(path, tensor))
    return found


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes: a view if it is contiguous, and else a copy."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


class Fingerprint:
    """Tells, without a copy of them, whether tensors have been changed in place.

    torch counts the writes to a tensor, but not those through `.data`. So a few elements of each
    of the `sampled` tensors are kept as well.
    """

    def __init__(self, counted: Iterable[Tensor], sampled: Iterable[Tensor] = ()) -> None:
        self._counts = list(map(private.write_count, counted))
        samples: dict[torch.device, list[Tensor]] = {}
        for flat in (tensor.view(-1) for tensor in sampled if tensor.is_contiguous()):
            sample = as_bytes(flat[:: len(flat) // _SAMPLES + 1])
            samples.setdefault(flat.device, []).append(sample)
        self._samples = {device: torch.cat(parts) for device, parts in samples.items()}

    def matches(self, other: "Fingerprint") -> bool:
        """Return whether nothing has been written between the two."""
        return (
            self._counts == other._counts
            and self._samples.keys() == other._samples.keys()
            and all(torch.equal(own, other._samples[key]) for key, own in self._samples.items())
        )
