"""send and recv. Only the messenger's thread uses their links, so no signal cuts a message short.

A message is an envelope, a description and the arrays, each padded to a multiple of 16 bytes. It
goes in frames whose tag is its whole length. A receipt goes back as an empty frame, whose tag is
the number of whole messages that the receiver has read.
"""

import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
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

    sent = cancelled = was_written = False
    number = 0

    def __init__(self, value: Any, tag: int) -> None:
        description, arrays = describe(value)
        self.tag, self.described, self.data = tag, len(description), bytearray(_ENVELOPE.size)
        for part in (description, *(array.tobytes() for array in arrays)):
            self.data += part + bytes(-len(part) % _ALIGNMENT)


class Outbox:
    """The messages on their way to one task, in order."""

    waiter: Any = None  # takes a message and a timeout, and waits until it has been sent
    busy = keeps_copies = is_relayed = False
    nbytes = waited_ns = 0
    written = confirmed = 0  # how many messages links have taken, and the receiver has read

    def __init__(self) -> None:
        self._queue: deque[Message] = deque()
        self._kept: deque[Message] = deque()  # to be sent again, unless their receipt comes
        self._link: Link | None = None
        self._frames: Iterator[Status] | None = None  # of the first message, once it has begun
        self._receipts: Iterator[Status] = iter(())

    @property
    def unwritten(self) -> int:
        """How many messages no link has taken yet."""
        return sum(not (each.was_written or each.cancelled) for each in self._queue.copy())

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
                self.written += not message.was_written
                self._frames, message.was_written, message.sent = None, True, True
                if self.keeps_copies and message.number >= self.confirmed:
                    self._kept.append(message)
            elif self._frames:
                return Status.BROKEN
            self._queue.popleft()
        return Status.DONE

    def read_receipts(self) -> bool:
        """Update `confirmed`, and return False if the link has ended."""
        is_open = not self._link or next(self._receipts, Status.BROKEN) == Status.BLOCKED
        while self._kept and self._kept[0].number < self.confirmed:
            self._kept.popleft()
        return is_open

    def attach(self, connection: Any, _arena: None) -> None:
        """Go on over this connection."""
        self._link = Link(connection)
        self._receipts = self._read_receipts(self._link)

    def detach(self) -> bool:
        """Let go of the link. What may not have arrived waits for the next."""
        self._link = self._frames = None
        while self._queue and self._queue[0].cancelled:
            self._queue.popleft()
        self._queue.extendleft(reversed(self._kept))
        self._kept.clear()
        return True

    def cancel(self, copies_too: bool) -> None:
        """Give up every message whose send has not ended, and perhaps those whose send has."""
        for message in self._queue.copy():
            message.cancelled |= copies_too or not message.sent
        if copies_too:
            self._kept.clear()

    def _read_receipts(self, link: Link) -> Iterator[Status]:
        with suppress(LinkFault):
            while True:
                count, _ = yield from link.read_header()
                self.confirmed = max(self.confirmed, min(count, self.written))

    def _write(self, link: Link, message: Message) -> Iterator[Status]:
        if not message.was_written:
            message.number = self.written
        _ENVELOPE.pack_into(message.data, 0, message.number, message.tag, message.described)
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
    busy = attended = is_mid_message = False
    nbytes = waited_ns = 0

    def __init__(self, arrival: Event) -> None:
        self.queues: dict[int, deque[Array]] = {}
        self._arrival, self._lock = arrival, RLock()
        self._reading: Iterator[Status] = iter(())
        self._confirming: Iterator[Status] = iter(())
        self.number = self._confirmed = self._unclaimed = self._limit = 0

    @property
    def owes_receipt(self) -> bool:
        """Whether the sender has yet to be told of a message."""
        return self._confirmed < self.number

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
        link = Link(connection) if connection else None
        self._reading = self._read(link) if link else iter(())
        self._confirming = self._send_receipts(link) if link else iter(())
        self._confirmed, self.is_mid_message = 0 if link else self.number, False
        return True

    def confirm(self, _at_once: bool) -> None:
        """Send the receipt that is owed."""
        if next(self._confirming, Status.BROKEN) == Status.BROKEN:
            self._confirmed = self.number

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

    def _send_receipts(self, link: Link) -> Iterator[Status]:
        with suppress(LinkFault):
            while True:
                while self._confirmed < (count := self.number):
                    yield from link.send(count, np.empty(0, np.uint8))
                    self._confirmed = count
                yield Status.DONE

    def _read(self, link: Link) -> Iterator[Status]:
        while True:
            while self._unclaimed >= self._limit:
                yield Status.DECLINED
            message = yield from self._receive(link)
            number, tag, _ = _ENVELOPE.unpack_from(message.data)
            if number < self.number:  # it came over an earlier link too
                continue
            expected, self.number = self.number, self.number + 1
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
        message, self.is_mid_message = np.empty(header[0], np.uint8), True
        for index, frame in enumerate(_frames_of(message)):
            if index:
                header = yield from link.read_header()
            if header != (len(message), len(frame)):
                garbled()
            yield from link.read_bytes(frame)
            self.nbytes += len(frame)
        self.is_mid_message = False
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
