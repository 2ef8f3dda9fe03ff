"""A value's arrays as segments: a large array is one alone, and small ones of a dtype share one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from groupcomm.values.leaves import Array, Leaf

SMALL_BYTES = 64 << 10
SEGMENT_BYTES = 4 << 20


@dataclass
class Segment:
    dtype: np.dtype[Any]
    length: int = 0
    indexes: list[int] = field(default_factory=list)
    _cuts: list[tuple[slice, tuple[int, ...]]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    @property
    def shared(self) -> bool:
        return len(self.indexes) > 1

    def add(self, index: int, shape: tuple[int, ...]) -> None:
        start = self.length
        self.length += prod(shape)
        self.indexes.append(index)
        self._cuts.append((slice(start, self.length), shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,) if self.shared else self._cuts[0][1]

    def allocate(self) -> Array:
        return np.ndarray(self.shape, self.dtype)  # np.empty would widen strings of no width

    def ready(self, arrays: Sequence[Array]) -> Array | None:
        """The array that already is this segment, if there is one."""
        array = arrays[self.indexes[0]]
        usable = not self.shared and array.dtype == self.dtype and array.flags.c_contiguous
        return array if usable else None

    def fill(self, buffer: Array, arrays: Sequence[Array]) -> Array:
        if self.shared:
            np.concatenate([arrays[i] for i in self.indexes], axis=None, out=buffer)
        else:
            buffer[...] = arrays[self.indexes[0]]
        return buffer

    def packed(self, arrays: Sequence[Array]) -> Array:
        array = self.ready(arrays)
        return self.fill(self.allocate(), arrays) if array is None else array

    def split(self, buffer: Array) -> list[Array]:
        if not self.shared:
            return [buffer]
        return [
            buffer[cut] if len(shape) == 1 else buffer[cut].reshape(shape)
            for cut, shape in self._cuts
        ]


def pack(leaves: Iterable[tuple[int, Leaf]]) -> list[Segment]:
    segments: list[Segment] = []
    filling: dict[np.dtype[Any], Segment] = {}
    for index, (_, dtype, shape) in leaves:
        small = prod(shape) * dtype.itemsize < SMALL_BYTES
        segment = filling.get(dtype) if small else None
        if segment is None or segment.nbytes >= SEGMENT_BYTES:
            segment = Segment(dtype)
            segments.append(segment)
        if small:
            filling[dtype] = segment
        segment.add(index, shape)
    return segments


def unpack(segments: Sequence[Segment], buffers: Sequence[Array]) -> dict[int, Array]:
    arrays: dict[int, Array] = {}
    for segment, buffer in zip(segments, buffers, strict=True):
        arrays.update(zip(segment.indexes, segment.split(buffer), strict=True))
    return arrays
