"""Holds replies until they are aggregated, in memory that does not grow with the number of sites.

Only a few large replies are read into memory at a time, while the other sites wait. A reply that
would wait for long, behind a slow link, goes to a temporary file. So does one that is late.
"""

import contextlib
import socket
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import IO, Any

from groupcomm.rounds.coordinator.link_threads import BULK_BYTES, LinkThreads
from groupcomm.rounds.coordinator.pollers import Work, result_of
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
        self._free, self._freed_at = _SLOTS, 0.0
        self._waiting: deque[tuple[float, Future[bool]]] = deque()  # with when each asked
        self._lock = threading.RLock()  # a finalizer may give a slot back at any moment
        self._is_answering = False

    def take(self) -> Future[bool]:
        """Ask for a slot. The answer is False if none has come free for a while."""
        request = time.monotonic(), Future[bool]()
        with self._lock:
            self._waiting.append(request)
            self.answer()
        return request[1]

    def give_back(self) -> None:
        """Free a slot for the next reply."""
        with self._lock:
            self._free, self._freed_at = self._free + 1, time.monotonic()
            self.answer()

    def answer(self) -> float | None:
        """Answer the requests that are due. Returns the seconds until it must be called again."""
        with self._lock:
            if self._is_answering:  # a finalizer has interrupted the loop, which sees its slot
                return None
            while True:
                self._is_answering = True
                try:
                    rest = self._answer_in_turn()
                finally:
                    self._is_answering = False
                if not (self._free and self._waiting):  # or a finalizer came as the loop ended
                    return rest

    def _answer_in_turn(self) -> float | None:
        while self._waiting:
            rest = max(self._waiting[0][0], self._freed_at) + _STALL_SECONDS - time.monotonic()
            if not self._free and rest > 0:
                return rest
            is_granted = bool(self._free)
            self._free -= is_granted
            self._waiting.popleft()[1].set_result(is_granted)
        return None


class StoredBody:
    """The bytes of one reply, read from its link into memory or into a temporary file."""

    def __init__(self, head: Head) -> None:
        self._head = head
        self._buffers: list[Array] = []
        self._file: IO[bytes] | None = None
        self._release: Callable[[], object] = lambda: None
        self._small = head.body_bytes <= SMALL_BYTES

    @property
    def holds_slot(self) -> bool:
        """Whether it is a large reply in memory."""
        return bool(self._buffers) and not self._small

    def read(
        self, link: socket.socket, slots: Slots, threads: LinkThreads, *, late: bool
    ) -> Work[None]:
        """Read the reply, into a file if it is large and is late or gets no slot."""
        if not self._small:
            if late or not (yield from result_of(slots.take())):
                yield from threads.slow.run(link, self._read_into_file(link))
                return
            self._release = weakref.finalize(self, slots.give_back)
        work = self._read_into_memory(link)
        yield from threads.bulk.run(link, work) if self._head.body_bytes >= BULK_BYTES else work

    def set_aside(self) -> None:
        """Move a large reply from memory to a file, as it may be kept for a long time."""
        if self.holds_slot:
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

    def _read_into_memory(self, link: socket.socket) -> Work[None]:
        with self._discarding_on_error():
            self._buffers = self._allocate()
            for buffer in self._buffers:
                yield from framing.fill_steps(link, raw(buffer))

    def _read_into_file(self, link: socket.socket) -> Work[None]:
        with self._discarding_on_error():
            file, piece = self._open_file(), memoryview(bytearray(_PIECE_BYTES))
            for rest in range(self._head.body_bytes, 0, -_PIECE_BYTES):
                file.write((yield from framing.fill_steps(link, piece[:rest])))

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        """Free the slot or the file at once, as an error in a future keeps this object alive."""
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def _open_file(self) -> IO[bytes]:
        self._file = tempfile.TemporaryFile(prefix="groupcomm-")  # noqa: SIM115
        self._release = weakref.finalize(self, self._file.close)
        return self._file

    def _allocate(self) -> list[Array]:
        segments = self._head.segments
        if self._small:
            return [segment.allocate() for segment in segments]
        return lay_out(segments, map_memory(extent(segments)))
