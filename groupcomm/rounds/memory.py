"""Lays a large value's arrays out in one mapping, for replies and for pushes."""

import contextlib
import mmap
from itertools import accumulate
from typing import Any

import numpy as np

from groupcomm.values.leaves import Array
from groupcomm.values.packing import Segment

_ALIGNMENT = 64


def extent(segments: list[Segment]) -> int:
    """Return the bytes that `lay_out` needs."""
    return sum(aligned(segment.nbytes) for segment in segments)


def aligned(nbytes: int) -> int:
    """Round up, so that whatever follows suits any dtype."""
    return nbytes + -nbytes % _ALIGNMENT


def map_memory(nbytes: int) -> mmap.mmap:
    """Return memory that goes back to the system when it is freed, as malloc's would not."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # far fewer page faults, where it works
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def lay_out(segments: list[Segment], memory: Any, start: int = 0) -> list[Array]:
    """Return an array for each segment, one after another in the memory."""
    starts = accumulate((aligned(segment.nbytes) for segment in segments), initial=start)
    return [
        np.ndarray(segment.shape, segment.dtype, memory, offset)
        for segment, offset in zip(segments, starts, strict=False)
    ]
