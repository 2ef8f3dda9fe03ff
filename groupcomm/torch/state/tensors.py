"""Finds and replaces the tensors in nested state, and notices when they are changed."""

import copy
import functools
import math
import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from groupcomm.integration import dtype_for, flat_array
from groupcomm.torch import private

IMMUTABLE = {type(None), bool, int, float, complex, str, bytes}
_PLAIN = Tensor, torch.nn.Parameter
Array = np.ndarray[Any, Any]
_SAMPLES, _DEEPEST = 8, 10
_ROW_BYTES = 8 * 251  # a prime, so that exchanging a matrix's rows changes the sums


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
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, (Tensor, TensorProxy)):
        return replace(value, path[1:])
    if isinstance(value, (dict, list, deque)):
        # A module's `state_dict` has attributes too.
        mapped: Any = value.copy() if type(value) is dict else copy.copy(value)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in items if len(value) <= longest else ():
            if isinstance(part, Tensor):  # most are, and this spares them a call
                mapped[key] = replace(part, f"{path}.{key}"[1:])
            elif type(part) not in IMMUTABLE:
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


def leaves_of(value: Any, path: str = "", outer: tuple[int, ...] = ()) -> dict[str, Any]:
    """Return the tensors and the plain values in anything, in a form that tasks can compare."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative:
        value = torch.from_numpy(value.copy())
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) in IMMUTABLE or isinstance(value, Tensor | TensorProxy):
        return {path: value}
    if isinstance(value, set | frozenset):
        return {path: repr(sorted(repr(leaves_of(each)) for each in value))}
    if isinstance(value, Mapping | list | tuple | deque):
        items: Any = value.items() if isinstance(value, Mapping) else enumerate(value)
    else:
        items = getattr(value, "__dict__", {}).items() if not callable(value) else ()
    found: dict[str, Any] = {}
    for key, part in items if id(value) not in outer and len(outer) < _DEEPEST else ():
        found |= leaves_of(part, f"{path}.{key}" if path else str(key), (*outer, id(value)))
    return found


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes: a view if it is contiguous, and else a copy."""
    if tensor.numel() > 1 and tensor.is_contiguous() and not tensor.requires_grad:
        return tensor.view(-1).view(torch.uint8)
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


def _view_as_array(tensor: Tensor) -> Array | None:
    """Return a flat array over an ordinary host tensor. `numpy()` would fix its storage's size."""
    dtype_for(tensor.dtype)  # which tells `flat_array` of the type
    return flat_array(tensor) if tensor.is_cpu else None


def summarize(tensor: Tensor) -> Tensor:
    """Return a few kilobytes that depend on all of a tensor's bytes, as quickly as it is read."""
    data = as_bytes(tensor)
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) - len(data) % _ROW_BYTES
    rows = data[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
    if (array := _view_as_array(rows)) is not None:  # twice as quick
        sums = torch.from_numpy(array.reshape(rows.shape).sum(0))
    else:
        sums = rows.sum(0)
    return torch.cat([as_bytes(sums), data[:_ROW_BYTES], data[end:]])


def digest_each(leaves: Mapping[str, Any]) -> dict[str, int]:
    """Return a hash of each tensor or plain value. It waits for the device, once."""
    summaries = {path: summarize(each) for path, each in leaves.items() if isinstance(each, Tensor)}
    if on_device := {path: each for path, each in summaries.items() if not each.is_cpu}:
        moved = torch.cat([*on_device.values()]).cpu()  # in one copy
        parts = moved.split_with_sizes([len(each) for each in on_device.values()])
        summaries.update(zip(on_device, parts, strict=True))
    return {
        path: zlib.crc32(summaries[path].numpy().data, leaf.numel())
        if path in summaries
        else zlib.crc32(repr(leaf).encode(errors="replace"))
        for path, leaf in sorted(leaves.items())
    }


def digest_all(tensors: Iterable[Tensor]) -> int:
    """Return one hash of the dense tensors among these, and of those inside any subclass."""
    leaves, waiting = dict[str, Tensor](), list(tensors)
    for tensor in waiting:
        if hasattr(tensor, "__tensor_flatten__"):
            waiting += (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_quantized:
            leaves[str(len(leaves))] = tensor
    return zlib.crc32(repr(digest_each(leaves)).encode())


class Fingerprint:
    """Tells, without a copy of them, whether tensors have been changed in place.

    torch counts the writes to a tensor, but not those through `.data`. So a few elements of each
    of the `sampled` tensors are kept as well. An `earlier` fingerprint spares finding them again.
    """

    def __init__(
        self,
        counted: Iterable[Tensor],
        sampled: Iterable[Tensor] = (),
        earlier: "Fingerprint | None" = None,
    ) -> None:
        self.counts = private.write_counts(list(counted))
        sampled, known = list(sampled), earlier._sampler if earlier else None
        self._sampler: _Sampler = known if known and known.fits(sampled) else _Sampler(sampled)
        self._values, self._samples = self._sampler.read_arrays(), self._sampler.read()

    def list_shared_with_numpy(self) -> list[Tensor]:
        """Return the sampled tensors that may have a NumPy view, whose writes torch cannot see."""
        return self._sampler.list_unresizable()  # as `numpy()` and `from_numpy` leave them

    def matches(self, other: "Fingerprint") -> bool:
        """Return whether nothing has been written between the two."""
        return (
            (self.counts, self._values) == (other.counts, other._values)
            and [each.device for each in self._samples] == [each.device for each in other._samples]
            and all(map(torch.equal, self._samples, other._samples))
        )

    def differs(self, earlier: "Fingerprint") -> Any:
        """Return whether any was written or replaced since `earlier`. It waits for no device."""
        is_same = (self.counts, self._values) == (earlier.counts, earlier._values)
        if not is_same or self._sampler is not earlier._sampler:
            return True
        pairs = zip(self._samples, earlier._samples, strict=True)
        flags = (not torch.equal(a, b) if a.is_cpu else (a != b).any() for a, b in pairs)
        return functools.reduce(either, flags, False)


def either(one: Any, other: Any) -> Any:
    """Return the "or" of two flags, each a bool or a tensor, with no wait for a device."""
    if isinstance(one, bool):
        return one or other
    return other or one if isinstance(other, bool) else one | other


def are_same(one: Iterable[Any], other: list[Any]) -> bool:
    """Return whether both have the very same objects."""
    one = list(one)
    return len(one) == len(other) and all(map(operator.is_, one, other))


class _Sampler:
    """Reads a few elements from all over each tensor, as bytes, in one tensor for each kind."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._plain = [t for t in tensors if type(t) in _PLAIN and t.layout == torch.strided]
        self._addresses = list(map(Tensor.data_ptr, self._plain))
        self._storages = list(map(Tensor.untyped_storage, self._plain))
        self._views: dict[object, list[Tensor]] = {}
        self._arrays: list[Array] = []
        for tensor in self._plain:
            stride = (length := tensor.numel()) // _SAMPLES + 1
            if length and (array := _view_as_array(tensor)) is not None:
                self._arrays.append(array[::stride])
            elif tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
                view = tensor.detach().as_strided((-(-length // stride),), (stride,))
                self._views.setdefault((tensor.device, tensor.dtype), []).append(view)
        self._memory, self._offsets = _locate_bytes(self._arrays)

    def fits(self, tensors: list[Tensor]) -> bool:
        """Return whether these are its tensors, still in the same memory."""
        is_same = are_same(tensors, self._tensors)
        return is_same and list(map(Tensor.data_ptr, self._plain)) == self._addresses

    def list_unresizable(self) -> list[Tensor]:
        """Return the tensors whose storage has a fixed size."""
        pairs = zip(self._plain, self._storages, strict=True)
        return [tensor for tensor, storage in pairs if not storage.resizable()]

    def read_arrays(self) -> bytes:
        """Return the samples of ordinary tensors in host memory, as they are now."""
        return self._memory[self._offsets].tobytes()

    def read(self) -> list[Tensor]:
        """Return the samples of all others."""
        if not self._views:
            return []
        with private.without_autocast():
            return [as_bytes(torch.cat(views)) for views in self._views.values()]


def _locate_bytes(arrays: list[Array]) -> tuple[Array, Array]:
    """Return a span of memory, and the offsets in it of all the bytes of these flat arrays.

    One gather then reads them, so that their cache misses overlap. The rest may be unmapped.
    """
    if not arrays:
        return np.empty(0, np.uint8), np.empty(0, np.intp)
    addresses = [
        np.add.outer(np.arange(len(each)) * each.strides[0], np.arange(each.itemsize)).ravel()
        + each.ctypes.data
        for each in arrays
    ]
    lowest = min(arrays, key=lambda each: each.ctypes.data)
    offsets = np.concatenate(addresses) - lowest.ctypes.data
    first = lowest[:1].view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (offsets.max() + 1,), (1,)), offsets
