"""send and recv. Only the messenger's thread uses their links, so no signal cuts a message short.

A message is an envelope, a description and the arrays, each padded to a multiple of 16 bytes. It
goes in frames whose tag is its whole length.
"""

import struct
from collections import deque
from collections.abc import Iterator
from threading import RLock
from typing import Any

import numpy as np

from groupcomm.collectives.engine import Status
from groupcomm.collectives.links import LinkFault
from groupcomm.config.limits import MAX_VALUE_BYTES
from groupcomm.interruptions import is_interruption
from groupcomm.reference.description import Reader, describe, garbled, read
from groupcomm.reference.event import Event
from groupcomm.reference.link import Link, Transfer
from groupcomm.reference.tree import hooks
from groupcomm.values.leaves import Array

_ENVELOPE = struct.Struct("QqQ8x")  # the message's number, its tag and its description's length
_ALIGNMENT = 16
_FRAME_BYTES = 1 << 20
_OVERHEAD_BYTES = 512  # what a kept message counts for, beyond its length


class Message:
    """A copy of a value, on its way."""

    sent = cancelled = False

    def __init__(self, value: Any, tag: int) -> None:
        description, arrays = describe(value)
        self.tag, self.described, self.data = tag, len(description), bytearray(_ENVELOPE.size)
        for part in (description, *(array.tobytes() for array in arrays)):
            self.data += part + bytes(-len(part) % _ALIGNMENT)


class Outbox:
    """The messages on their way to one task, in order."""

    waiter: Any = None  # takes a message and a timeout, and waits until it has been sent
    busy = keeps_copies = False  # only the extension can send a message again
    nbytes = waited_ns = relayed_bytes = 0

    def __init__(self) -> None:
        self._queue: deque[Message] = deque()
        self._link: Link | None = None
        self._frames: Iterator[Status] | None = None  # of the first message, once it has begun
        self._number = 0

    @property
    def pending(self) -> bool:
        """Whether any message is queued."""
        return bool(self._queue)

    def send(self, value: Any, tag: int, timeout: Any) -> None:
        """Queue a message, and wait until it has been sent."""
        message = Message(value, tag)
        try:
            self._queue.append(message)
            self.waiter(message, timeout)
        finally:
            message.cancelled = not message.sent

    def post(self, value: Any, tag: int) -> Message:
        """Queue a message, and return it."""
        self._queue.append(message := Message(value, tag))
        return message

    def flush(self) -> Status:
        """Send what can be sent. A message that is cut short takes its link along."""
        while self._link and self._queue:
            message = self._queue[0]
            if not message.cancelled:
                self._frames = self._frames or self._write(self._link, message)
                if (status := next(self._frames, Status.DONE)) != Status.DONE:
                    return status
                self._frames, self._number, message.sent = None, self._number + 1, True
            elif self._frames:
                return Status.BROKEN
            self._queue.popleft()
        return Status.DONE

    def attach(self, connection: Any, _arena: None) -> None:
        """Go on over this connection."""
        self._link = Link(connection)

    def detach(self) -> bool:
        """Let go of the link. What has not gone whole waits for the next."""
        self._link = self._frames = None
        while self._queue and self._queue[0].cancelled:
            self._queue.popleft()
        return True

    def cancel(self) -> None:
        """Give up every message that is queued."""
        for message in self._queue.copy():
            message.cancelled = True

    def _write(self, link: Link, message: Message) -> Iterator[Status]:
        _ENVELOPE.pack_into(message.data, 0, self._number, message.tag, message.described)
        data = np.frombuffer(message.data, np.uint8)
        try:
            for frame in _frames_of(data):
                yield from link.send(len(data), frame)
                self.nbytes += len(frame)
        except LinkFault:
            yield Status.BROKEN


class Inbox:
    """The messages that one task has sent here, by tag, until they are claimed."""

    fault: Exception | None = None
    busy = attended = False
    nbytes = waited_ns = 0

    def __init__(self, arrival: Event) -> None:
        self.queues: dict[int, deque[Array]] = {}
        self._arrival, self._lock = arrival, RLock()
        self._reading: Iterator[Status] = iter(())
        self._number = self._unclaimed = self._limit = 0

    def take(self, tag: int, missing: Any, _wait: bool) -> Any:
        """Return the next value with the tag, or `missing`. An interruption leaves it queued."""
        with self._lock:
            if not self.queues.get(tag):
                return missing
            try:
                value = _open(self.queues[tag][0])
            except Exception as error:
                if not is_interruption(error):
                    self._drop(tag)
                raise
            self._drop(tag)
            return value

    def attach(self, connection: Any) -> bool:
        """Go on with the sender's next link, or with none. A message that was cut short is lost."""
        self._reading = self._read(Link(connection)) if connection else iter(())
        return True

    def drain(self, limit: int, _wanted: bool) -> Status:
        """Keep the next message, or return `DECLINED` if `limit` bytes are unclaimed."""
        self._limit = limit
        try:
            return next(self._reading, Status.BROKEN)
        except Exception as error:
            self.fault = None if isinstance(error, LinkFault) else error
            return Status.BROKEN

    def _drop(self, tag: int) -> None:
        self._unclaimed -= len(self.queues[tag][0]) + _OVERHEAD_BYTES
        self.queues[tag].popleft()
        if not self.queues[tag]:
            del self.queues[tag]

    def _read(self, link: Link) -> Iterator[Status]:
        while True:
            while self._unclaimed >= self._limit:
                yield Status.DECLINED
            message = yield from self._receive(link)
            number, tag, _ = _ENVELOPE.unpack_from(message.data)
            if number < self._number:  # it came over an earlier link too
                continue
            expected, self._number = self._number, self._number + 1
            if number != expected:
                hooks.refuse("lost messages")
            with self._lock:
                self.queues.setdefault(tag, deque()).append(message)
                self._unclaimed += len(message) + _OVERHEAD_BYTES
            del message  # it must not outlive its recv
            self._arrival.set()
            yield Status.MOVED

    def _receive(self, link: Link) -> Transfer[Array]:
        header = yield from link.read_header()
        if not _ENVELOPE.size <= header[0] <= 2 * MAX_VALUE_BYTES:
            garbled()
        message = np.empty(header[0], np.uint8)
        for index, frame in enumerate(_frames_of(message)):
            if index:
                header = yield from link.read_header()
            if header != (len(message), len(frame)):
                garbled()
            yield from link.read_bytes(frame)
            self.nbytes += len(frame)
        return message


def _frames_of(message: Array) -> Iterator[Array]:
    return (message[at : at + _FRAME_BYTES] for at in range(0, len(message), _FRAME_BYTES))


def _open(message: Array) -> Any:
    def make_array(node: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        body.take((len(body.rest) - len(message)) % _ALIGNMENT)
        return hooks.restore(node, body.array(dtype, shape))

    body = Reader(message)
    described = _ENVELOPE.unpack(body.take(_ENVELOPE.size))[2]
    return read(bytes(body.take(described)), make_array)
