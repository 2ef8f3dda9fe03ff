"""A value as a description and its arrays apart, for the links that Python serves."""

from itertools import count
from typing import Any

import numpy as np

from groupcomm.config.limits import MAX_DESCRIPTION_BYTES
from groupcomm.native import native
from groupcomm.values.leaves import Array, Leaf
from groupcomm.values.packing import Segment, pack, unpack
from groupcomm.values.tree import FLAVOURS, refuse, restore


class SerializedValue:
    """A value that is ready to be sent. It reads the value's arrays where they are."""

    def __init__(self, value: object) -> None:
        self.description: bytes
        self.arrays: list[Array]
        self.description, self.arrays = native.describe(value)
        self.segments = pack(enumerate(Leaf("", a.dtype, a.shape) for a in self.arrays))

    def copy(self) -> Any:
        """Return the value as another task would receive it."""
        buffers = [segment.fill(segment.allocate(), self.arrays) for segment in self.segments]
        return build(self.description, self.segments, buffers)


def room_for_description(length: int) -> Array:
    """Return a buffer for a description. Its pages are taken only as the bytes arrive."""
    if length > MAX_DESCRIPTION_BYTES:
        refuse("description size")
    return np.empty(length, np.uint8)


def segments_of(description: bytes) -> list[Segment]:
    """Check a description, and return the segments in which its arrays follow it."""
    leaves: list[Leaf] = []
    native.read(description, lambda node, *form: leaves.append(Leaf(FLAVOURS[node], *form)))
    return pack(enumerate(leaves))


def build(description: bytes, segments: list[Segment], buffers: list[Array]) -> Any:
    """Return the value, with arrays that lie in `buffers`."""
    arrays, indexes = unpack(segments, buffers), count()
    return native.read(description, lambda node, *_: restore(node, arrays[next(indexes)]))
