"""Reads and writes the messages of rounds on a non-blocking socket.

A message is a fixed envelope and a msgpack header. If it carries a user's value, that value's
description and its arrays' bytes follow.

The functions that end in `_steps` are generators, which yield the poll events that they await, so
that one thread can serve many sockets. The others run them, and block.
"""

import contextlib
import select
import socket
import struct
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from groupcomm.protocol import codec
from groupcomm.transport.links.handshake import Dial
from groupcomm.values.leaves import Array, raw
from groupcomm.values.packing import Segment
from groupcomm.values.serialization import SerializedValue, build, room_for_description, segments_of

TICK_SECONDS = 0.1
NO_WAIT = 0  # yielded after each transfer, so that a fast link cannot keep a thread to itself
_ENVELOPE = struct.Struct("<QqQQ")  # number, tag, and the lengths of header and description

# Called every `TICK_SECONDS` during a wait. It raises to end the wait.
Patience = Callable[[], None]
T = TypeVar("T")


class Head(NamedTuple):
    """All of a message but its arrays' bytes, which are still to be read."""

    number: int
    tag: int
    header: Any
    description: bytes  # empty if the message has no value
    segments: list[Segment]
    nbytes: int  # without the arrays

    @property
    def body_bytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    @property
    def message_bytes(self) -> int:
        return self.nbytes + self.body_bytes


class RawHead(NamedTuple):
    """A `Head` that has been read but not checked, which takes long if it is large."""

    number: int
    tag: int
    header_bytes: int
    data: Array  # the header, then the description

    def parse(self) -> Head:
        """Bad bytes raise `Garbled` or `BadValue`."""
        header = codec.unpack(self.data[: self.header_bytes].data)
        description = self.data[self.header_bytes :].tobytes()
        segments = segments_of(description) if description else []
        nbytes = _ENVELOPE.size + len(self.data)
        return Head(self.number, self.tag, header, description, segments, nbytes)


def connect(dial: Dial, patience: Patience) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        on_error.callback(dial.connection.close)
        while not dial.step():
            _await(dial.connection.socket, dial.events, patience)
        on_error.pop_all()
    return dial.connection.socket


def write(
    link: socket.socket,
    number: int,
    tag: int,
    header: object,
    value: SerializedValue | None = None,
    patience: Patience | None = None,
) -> int:
    """Send one message, and return its size."""
    return _run(link, write_steps(link, number, tag, header, value), patience)


def write_steps(
    link: socket.socket, number: int, tag: int, header: object, value: SerializedValue | None
) -> Generator[int, None, int]:
    packed, description = codec.pack(header), value.description if value else b""
    head = _ENVELOPE.pack(number, tag, len(packed), len(description)) + packed + description
    yield from _write_bytes_steps(link, head)
    if not value:
        return len(head)
    for segment in value.segments:
        yield from _write_bytes_steps(link, raw(segment.packed(value.arrays)))
    return len(head) + sum(segment.nbytes for segment in value.segments)


def read_head(link: socket.socket, patience: Patience | None = None) -> Head:
    """Read a message up to its arrays. Bad bytes raise `Garbled` or `BadValue`."""
    return _run(link, read_head_steps(link), patience).parse()


def read_head_steps(link: socket.socket) -> Generator[int, None, RawHead]:
    envelope = yield from fill_steps(link, bytearray(_ENVELOPE.size))
    number, tag, header_bytes, description_bytes = _ENVELOPE.unpack(envelope)
    data = yield from fill_steps(link, room_for_description(header_bytes + description_bytes))
    return RawHead(number, tag, header_bytes, data)


def read_body(
    link: socket.socket, head: Head, patience: Patience | None = None
) -> Callable[[], Any]:
    """Read a message's arrays, and return a function that builds its value.

    Building may import torch, so it is left to the user's thread.
    """
    buffers = [segment.allocate() for segment in head.segments]
    for buffer in buffers:
        fill(link, raw(buffer), patience)
    return partial(build, head.description, head.segments, buffers)


def fill(link: socket.socket, buffer: Any, patience: Patience | None = None) -> Any:
    return _run(link, fill_steps(link, buffer), patience)


def fill_steps(link: socket.socket, buffer: Any) -> Generator[int, None, Any]:
    rest = memoryview(buffer)
    while rest:
        try:
            count = link.recv_into(rest)
        except BlockingIOError:
            yield select.POLLIN
            continue
        if not count:
            raise ConnectionResetError
        rest = rest[count:]
        yield NO_WAIT
    return buffer


def readable(link: socket.socket, seconds: float) -> bool:
    return has_read_ahead(link) or _ready(link, select.POLLIN, seconds)


def has_read_ahead(link: socket.socket) -> bool:
    """Whether TLS holds decrypted bytes, which polling the socket would not show."""
    return getattr(link, "pending", bool)()


def hang_up(link: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Shut the socket down. Unlike closing it, this wakes the threads that wait on it."""
    with contextlib.suppress(OSError):
        link.shutdown(how)


def write_bytes(link: socket.socket, data: Any, patience: Patience | None) -> None:
    _run(link, _write_bytes_steps(link, data), patience)


def _write_bytes_steps(link: socket.socket, data: Any) -> Generator[int, None, None]:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[link.send(rest) :]
        except BlockingIOError:
            yield select.POLLOUT
        else:
            yield NO_WAIT


def _run(link: socket.socket, steps: Generator[int, None, T], patience: Patience | None) -> T:
    while True:
        try:
            events = next(steps)
        except StopIteration as done:
            result: T = done.value
            return result
        if events != NO_WAIT:
            _await(link, events, patience)


def _await(link: socket.socket, events: int, patience: Patience | None) -> None:
    if not _ready(link, events, TICK_SECONDS if patience else None) and patience:
        patience()


def _ready(link: socket.socket, events: int, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(link, events)
    return bool(poll.poll(None if seconds is None else seconds * 1000))
