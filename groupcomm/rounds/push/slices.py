"""A large push as one run of bytes, which is cut into slices: its description, then its arrays."""

import hashlib
import mmap
import os
import secrets
from tempfile import TemporaryFile
from typing import Any, Self

import numpy as np

from groupcomm.rounds.memory import aligned, extent, lay_out, map_memory
from groupcomm.rounds.messages import Manifest
from groupcomm.values.leaves import Array
from groupcomm.values.serialization import SerializedValue, build, segments_of

SLICED_BYTES = 1 << 20  # a smaller push goes as one message
_SLICE_BYTES, _MOST_SLICES = 256 << 10, 1 << 16
_DIGEST_BYTES = 32


def size_of(serialized: SerializedValue) -> int:
    """Return the bytes that a value takes as `Slices`."""
    return aligned(len(serialized.description)) + extent(serialized.segments)


class Slices:
    """The memory of one push. `count` is the number of its slices."""

    def __init__(self, manifest: Manifest, *, is_passed_on: bool = False) -> None:
        self.manifest = manifest
        self.count = -(-manifest.total_bytes // manifest.slice_bytes)
        self._for_reader: mmap.mmap | None = None
        if is_passed_on:
            memory, self._for_reader = _map_twice(manifest.total_bytes)
        else:
            memory = map_memory(manifest.total_bytes)
        self._bytes = np.frombuffer(memory, np.uint8)

    @classmethod
    def of(cls, serialized: SerializedValue, *, with_digests: bool) -> Self:
        """Copy a value."""
        total, length = size_of(serialized), len(serialized.description)
        slices = cls(Manifest(length, total, max(_SLICE_BYTES, total // _MOST_SLICES), b"", b""))
        slices._bytes[:length] = np.frombuffer(serialized.description, np.uint8)
        buffers = lay_out(serialized.segments, slices._bytes, aligned(length))
        for segment, buffer in zip(serialized.segments, buffers, strict=True):
            segment.fill(buffer, serialized.arrays)
        if with_digests:
            digests = b"".join(_digest(slices[index]) for index in range(slices.count))
            slices.manifest = slices.manifest._replace(digests=digests, key=secrets.token_bytes(32))
        return slices

    def __getitem__(self, index: int) -> Array:
        size = self.manifest.slice_bytes
        return self._bytes[index * size : (index + 1) * size]

    def is_genuine(self, index: int, data: Array) -> bool:
        """Whether these bytes are the slice that the coordinator has made."""
        return self.manifest.digests.startswith(_digest(data), index * _DIGEST_BYTES)

    def open(self) -> Any:
        """Return the value. Changing it does not change slices that are passed on."""
        length = self.manifest.description_bytes
        memory = np.frombuffer(self._for_reader, np.uint8) if self._for_reader else self._bytes
        segments = segments_of(description := memory[:length].tobytes())
        return build(description, segments, lay_out(segments, memory, aligned(length)))


def _map_twice(nbytes: int) -> tuple[mmap.mmap, mmap.mmap]:
    """Return new memory, and a view of it whose pages are copied only when they are written."""
    is_linux = hasattr(os, "memfd_create")
    with open(os.memfd_create("groupcomm"), "r+b") if is_linux else TemporaryFile() as file:
        file.truncate(nbytes)
        return mmap.mmap(file.fileno(), nbytes), mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE)


def _digest(data: Array) -> bytes:
    return hashlib.sha256(data.data).digest()
