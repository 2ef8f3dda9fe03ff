"""`out=`: where a result goes. An input is never written before its call has committed."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from groupcomm.errors import ArgumentError
from groupcomm.values.leaves import Array, as_array, describe, mark_written
from groupcomm.values.packing import Segment


class OutMismatch(ArgumentError):
    """`out` is not shaped like the result."""

    def __init__(self, path: str, out: str, result: str) -> None:
        super().__init__(path, out, result)
        self.out, self.result = f"out{path}={out}", f"value{path}={result}"

    def __str__(self) -> str:
        return "out{} is {}, but the result there is {}".format(*self.args)


class Staging:
    """Buffers that hold a result until it may be copied to `out`, kept from call to call."""

    def __init__(self) -> None:
        self._buffers: list[Array] = []
        self._taken = 0
        self._regrown = False

    def take_regrown(self) -> bool:
        """Whether a buffer has been replaced since the last time this was asked."""
        regrown, self._regrown = self._regrown, False
        return regrown

    def release(self) -> None:
        self._buffers = []

    def rewind(self) -> None:
        self._taken = 0

    def take(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        nbytes = prod(shape) * dtype.itemsize
        index, self._taken = self._taken, self._taken + 1
        if index == len(self._buffers) or len(self._buffers[index]) < nbytes:
            self._regrown |= index < len(self._buffers)
            self._buffers[index : index + 1] = [np.empty(nbytes, np.uint8)]
        return np.ndarray(shape, dtype, self._buffers[index])


def match(out: Any, result: Any, path: str = "") -> Iterator[tuple[Array, Array]]:
    """Each array of `out` with the result's array for that place, in the result's order."""
    if isinstance(result, Mapping) and isinstance(out, Mapping) and out.keys() == result.keys():
        for key, part in result.items():
            yield from match(out[key], part, f"{path}[{key!r}]")
        return
    found = as_array(out)
    if isinstance(result, list | tuple):
        if found and found[1].ndim:
            out = [out[row, ...] for row in range(len(found[1]))]
        if isinstance(out, list | tuple) and len(out) == len(result):
            for index, part in enumerate(result):
                yield from match(out[index], part, f"{path}[{index}]")
            return
    wanted = as_array(result)
    if not (found and wanted) or (found[1].dtype, found[1].shape) != (
        wanted[1].dtype,
        wanted[1].shape,
    ):
        raise OutMismatch(path, _outline(out), _outline(result))
    if not found[1].flags.writeable:
        raise ArgumentError(f"out{path} is read-only")
    axes = zip(found[1].shape, found[1].strides, strict=True)
    if found[1].size and any(length > 1 and not stride for length, stride in axes):
        raise ArgumentError(f"out{path} is an expanded view, whose elements share memory")
    if found[0] == "torch":
        if out.is_conj() or out.is_neg():
            raise ArgumentError(f"out{path} is a lazily conjugated or negated view")
        mark_written(out)
    yield found[1], wanted[1]


def arrays_in(value: Any) -> list[Array]:
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return [array for part in parts for array in arrays_in(part)]
    found = as_array(value)
    return [found[1]] if found else []


def _outline(value: Any) -> str:
    if found := as_array(value):
        return describe(found[1].dtype, found[1].shape)
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!r:.300}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return f"of type {type(value).__name__}, not an array"


class Destination:
    """Buffers for a result's segments: the arrays of `out` where that is safe, else staging."""

    def __init__(
        self,
        targets: Sequence[Array],
        segments: Sequence[Segment],
        inputs: Sequence[Array],
        staging: Staging,
    ) -> None:
        self._targets = targets
        self._staged: list[tuple[Segment, Array]] = []
        self.buffers: list[Array] = []
        overlaps = _Extents(inputs).overlaps
        for segment in segments:
            buffer = segment.ready(targets)
            if buffer is None or overlaps(buffer):
                buffer = staging.take(segment.dtype, segment.shape)
                self._staged.append((segment, buffer))
            self.buffers.append(buffer)

    def deliver(self) -> None:
        for segment, buffer in self._staged:
            for index, array in zip(segment.indexes, segment.split(buffer), strict=True):
                self._targets[index][...] = array


class _Extents:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._starts: list[int] = []
        self._furthest_ends: list[int] = []

    def overlaps(self, array: Array) -> bool:
        if len(self._arrays) <= 4:
            return any(np.may_share_memory(array, other) for other in self._arrays)
        if not self._starts:
            bounds = sorted(map(byte_bounds, self._arrays))
            self._starts = [start for start, _ in bounds]
            self._furthest_ends = list(accumulate((end for _, end in bounds), max))
        start, end = byte_bounds(array)
        earlier = bisect_left(self._starts, end)
        return earlier > 0 and self._furthest_ends[earlier - 1] > start
