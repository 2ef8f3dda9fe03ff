"""Finds and replaces the tensors in nested state, and notices when they are changed."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from groupcomm.torch import private

_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes}
_SAMPLES = 8


def map_tensors(value: Any, replace: Callable[[Any, str], Any], path: str = "") -> Any:
    """Return a deep copy, with what `replace` gives for each tensor and its dotted path."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Tensor):
        return replace(value, path[1:])
    if isinstance(value, dict):
        mapped = copy.copy(value)  # a module's `state_dict` has attributes too
        for key, part in value.items():
            mapped[key] = map_tensors(part, replace, f"{path}.{key}")
        return mapped
    if type(value) in (list, tuple) or hasattr(value, "_make"):
        parts = [map_tensors(part, replace, f"{path}.{i}") for i, part in enumerate(value)]
        return getattr(value, "_make", type(value))(parts)
    return copy.deepcopy(value)


def count_bytes(value: Any) -> int:
    """Return the size of the dense tensors in a value."""
    if isinstance(value, Tensor):
        return value.nbytes if value.layout == torch.strided else 0
    parts = value.values() if isinstance(value, dict) else value
    return sum(map(count_bytes, parts)) if isinstance(value, dict | list | tuple) else 0


def local(tensor: Tensor) -> Tensor:
    """Return this task's part of a tensor, which is all of it unless it is sharded."""
    return private.local_part(tensor) if isinstance(tensor, DTensor) else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes: a view if it is contiguous, and else a copy."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


class Fingerprint:
    """Tells, without a copy of them, whether tensors have been changed in place.

    A write through `.data` is not counted by torch, so some elements of the `sampled` are kept.
    """

    def __init__(self, counted: Iterable[Tensor], sampled: Iterable[Tensor]) -> None:
        self._counts = [(private.write_count(t), private.write_count(local(t))) for t in counted]
        flat = (part.view(-1) for part in map(local, sampled) if part.is_contiguous())
        self._samples: dict[torch.device, list[Tensor]] = {}
        for part in flat:
            sample = as_bytes(part[:: len(part) // _SAMPLES + 1])
            self._samples.setdefault(part.device, []).append(sample)
        self._samples = {device: [torch.cat(parts)] for device, parts in self._samples.items()}

    def matches(self, other: "Fingerprint") -> bool:
        """Return whether nothing has been written between the two."""
        return (
            self._counts == other._counts
            and self._samples.keys() == other._samples.keys()
            and all(torch.equal(*own, *other._samples[key]) for key, own in self._samples.items())
        )
