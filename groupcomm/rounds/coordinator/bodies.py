"""Holds replies until they are aggregated, in memory that does not grow with the number of sites.

Only a few large replies are read into memory at a time, while the other sites wait. A reply that
would wait for long, behind a slow link, goes to a temporary file. So does one that is late.
"""

import socket
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

from groupcomm.rounds.memory import extent, lay_out, map_memory
from groupcomm.transport.messages import framing
from groupcomm.transport.messages.framing import Head
from groupcomm.values.leaves import Array, raw
from groupcomm.values.serialization import build

SMALL_BYTES = 64 << 10
_SLOTS = 2
_STALL_SECONDS = 0.25
_PIECE_BYTES = 128 << 10


class Slots:
    """A semaphore that limits how many large replies are in memory at once."""

    def __init__(self) -> None:
        self._free, self._turnover = _SLOTS, 0
        self._changed = threading.Condition()

    def take(self) -> bool:
        """Wait for a slot. Returns False if none has come free for a while."""
        with self._changed:
            while not self._free:
                seen = self._turnover
                if not self._changed.wait(_STALL_SECONDS) and self._turnover == seen:
                    return False
            self._free -= 1
            return True

    def give_back(self) -> None:
        """Free a slot for the next reply."""
        with self._changed:
            self._free += 1
            self._turnover += 1
            self._changed.notify()


class StoredBody:
    """The bytes of one reply, read from its link into memory or into a temporary file."""

    def __init__(self, link: socket.socket, head: Head, slots: Slots, *, late: bool) -> None:
        self._head = head
        self._buffers: list[Array] = []
        self._file: IO[bytes] | None = None
        self._release: Callable[[], object] = lambda: None
        self._small = head.body_bytes <= SMALL_BYTES
        if self._small or (not late and slots.take()):
            if not self._small:
                self._release = weakref.finalize(self, slots.give_back)
            self._buffers = self._allocate()
            for buffer in self._buffers:
                framing.fill(link, raw(buffer))
            return
        file, piece = self._open_file(), memoryview(bytearray(_PIECE_BYTES))
        for rest in range(head.body_bytes, 0, -_PIECE_BYTES):
            file.write(framing.fill(link, piece[:rest]))

    def set_aside(self) -> None:
        """Move a large reply from memory to a file, as it may be kept for a long time."""
        if self._buffers and not self._small:
            buffers = self._buffers
            self.discard()
            self._open_file().writelines(raw(buffer).data for buffer in buffers)

    def open(self) -> Any:
        """Return the reply's weight, its value, and its metrics if it has any."""
        buffers = self._buffers
        if self._file:
            buffers = self._allocate()
            self._file.seek(0)
            for buffer in buffers:
                self._file.readinto(raw(buffer))  # type: ignore[attr-defined]
        return build(self._head.description, self._head.segments, buffers)

    def discard(self) -> None:
        """Free the reply's memory or file."""
        self._buffers = []
        self._release()

    def _open_file(self) -> IO[bytes]:
        self._file = tempfile.TemporaryFile(prefix="groupcomm-")  # noqa: SIM115
        self._release = weakref.finalize(self, self._file.close)
        return self._file

    def _allocate(self) -> list[Array]:
        segments = self._head.segments
        if self._small:
            return [segment.allocate() for segment in segments]
        return lay_out(segments, map_memory(extent(segments)))
