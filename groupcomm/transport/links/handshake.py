"""Opens a data link. Each end's steps are a generator, which yields the poll events that it awaits.

    dialler   greeting: the protocol, whether it uses TLS, the epoch, who calls whom, a nonce, and
              the connection's `local_path` if TLS might be spared
    listener  only if there is such a path: whether it sees the same one, and so spares TLS
    listener  a challenge, over TCP; on a Unix socket the kernel vouches that the user is the same
    dialler   its proof of the key; within a host, with the link's page and its arena
    listener  its own proof; within a host, with its arena

With TLS, that handshake comes before the challenge, and the rest is inside it. Both proofs cover
all that was said before them, so nobody in between can talk the two ends out of TLS.
"""

import contextlib
import errno
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from hmac import compare_digest
from itertools import chain
from typing import Any, NamedTuple

from groupcomm.interruptions import ignoring_socket_errors
from groupcomm.transport import liveness
from groupcomm.transport.addresses import Address
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.keys import derive
from groupcomm.transport.links import shared_memory
from groupcomm.transport.links.encryption import NO_PATH, Encryption
from groupcomm.transport.links.shared_memory import Arena

MESSAGES = 0  # in place of an epoch: a link for messages, which outlasts repairs
# Links to a meeting point and for probes need no TLS. A meeting's `caller` is its ticket.
MEETING, PROBE = _PLAIN = 2**64 - 1, 2**64 - 2
# Links with their own keys: from a site that has its own secret, and for forwarding a push.
SITE, PUSH = 2**64 - 3, 2**64 - 4
_NAME, _VERSION = b"groupcm", b"3"
_GREETING = struct.Struct("<8s?Q16s16s16s16s")
_SPARE_TLS, _USE_TLS = b"-", b"+"
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Steps = Generator[int, None, Any]


class Refused(ConnectionRefusedError):
    """The other end is not a task of this group."""

    def __init__(self, reason: str) -> None:
        super().__init__(errno.ECONNREFUSED, reason)


class Credentials(NamedTuple):
    """The key and TLS settings for a task's links. With no secret, the key is empty."""

    key: bytes = b""
    tls: Encryption | None = None
    # For a listener whose key depends on the greeting's epoch and caller. It may raise `Refused`.
    choose: "Callable[[int, bytes], Credentials] | None" = None

    def with_key(self, key: bytes) -> "Credentials":
        """Return credentials for links that have another key, and are encrypted as these are."""
        return Credentials(key, self.tls and Encryption(key, spares_host=self.tls.spares_host))


def make_credentials(key: bytes, encrypted: bool, *, spares_host: bool = False) -> Credentials:
    """Return the credentials that a key gives."""
    return Credentials(key, Encryption(key, spares_host=spares_host) if encrypted else None)


@dataclass(eq=False)
class Connection:
    """A link's socket and, within a host, the shared memory that carries its data instead."""

    socket: socket.socket
    dialled: bool = False
    maps: list[mmap.mmap] = field(default_factory=list)  # the page, then the peer's arena
    relay: str = ""  # the member through which it runs

    @property
    def local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    def parts(self) -> tuple[Any, ...]:
        """Return what the engine attaches, in the order of `link_attach` in csrc/link.c."""
        page, arena = self.maps or (None, None)
        stream, process = getattr(self.socket, "stream", None), _peer_ids(self)[0]
        return self.socket, self.socket.fileno(), stream, page, arena, self.dialled, process

    def hang_up(self) -> None:
        """Shut the socket down, so that its readers see the end of the stream."""
        with ignoring_socket_errors():
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self, *, reset: bool = False) -> None:
        """Close the link. A `reset` drops unread data, so an evicted peer cannot end a call."""
        if reset:
            with ignoring_socket_errors():
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.socket.close()
        for memory in self.maps:
            memory.close()


class Greeted(NamedTuple):
    """An authenticated dialler, which waits until `answer` is called to complete the handshake."""

    epoch: int
    caller: bytes
    answer: Callable[[], None]


def prepared(link: socket.socket) -> socket.socket:
    link.setblocking(False)
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return close_on_fork(link)


class Dial:
    """A link being opened. Poll its socket for `events`, and `step` until that gives True."""

    needs_clock = False  # polling shows when to step

    def __init__(
        self,
        target: Address | str,
        token: str,
        own: Credentials,
        epoch: int,
        caller: bytes,
        arena: Arena | None = None,
    ) -> None:
        family = socket.AF_UNIX if isinstance(target, str) else target.family
        self.connection = Connection(prepared(socket.socket(family)), dialled=True)
        self.events = select.POLLOUT
        self.since = time.monotonic()
        greeting = greet(self.connection, token, own, epoch, caller, arena)
        self._steps = chain(connect(self.connection, target), greeting)

    def step(self) -> bool:
        self.events = next(self._steps, 0)
        return not self.events

    def polls(self) -> list[tuple[socket.socket, int]]:
        """Return the sockets to poll, each with its events."""
        return [(self.connection.socket, self.events)]

    def unanswered_seconds(self) -> float:
        """Return how long the other end's kernel has been silent."""
        if self.events == select.POLLOUT:
            return time.monotonic() - self.since
        return liveness.unanswered_seconds(self.connection.socket)

    def close(self, *, reset: bool = False) -> None:
        self.connection.close(reset=reset)


def connect(connection: Connection, target: Address | str) -> Steps:
    """The steps that connect the socket."""
    while (code := connection.socket.connect_ex(target)) not in (0, errno.EISCONN):
        if code not in (errno.EINPROGRESS, errno.EALREADY, errno.EAGAIN):
            raise OSError(code, os.strerror(code))
        yield select.POLLOUT


def greet(
    connection: Connection,
    token: str,
    own: Credentials,
    epoch: int,
    caller: bytes,
    arena: Arena | None = None,
) -> Steps:
    """The dialler's side of the handshake, on a connected socket, direct or relayed."""
    _check_user(connection)
    tls = None if connection.local or epoch in _PLAIN else own.tls
    nonce = secrets.token_bytes(_NONCE_BYTES)
    path = tls.local_path(connection.socket) if tls else NO_PATH
    said = _GREETING.pack(_NAME + _VERSION, bool(tls), epoch, caller, token.encode(), nonce, path)
    connection.socket.send(said)
    answer = b"" if path == NO_PATH else (yield from _read(connection, len(_SPARE_TLS)))
    said += answer
    if tls and answer != _SPARE_TLS:
        yield from _secure(connection, tls, server=False)
    if not connection.local:
        said += yield from _read(connection, _NONCE_BYTES)
    with contextlib.ExitStack() as closing:
        shared = []
        if arena:
            shared = [shared_memory.create(arena.page_bytes), arena.descriptor]
            closing.callback(os.close, shared[0])
            connection.maps.append(mmap.mmap(shared[0], 0))
        _send(connection, derive(own.key, b"dialler" + said), shared)
    yield from _check_proof(connection, derive(own.key, b"listener" + said))


def hear(connection: Connection, token: str, own: Credentials, arena: Arena | None) -> Steps:
    """The listener's side of the handshake. The generator returns `Greeted`."""
    _check_user(connection)
    said = b""
    for expected in _NAME:  # a byte at a time, so that stray bytes are refused at once
        said += yield from _read(connection, 1)
        if said[-1] != expected:
            raise Refused("it does not speak groupcomm's protocol")
    said += yield from _read(connection, 1)
    if not said.endswith(_VERSION):
        raise Refused("it speaks another version of the protocol")
    said += yield from _read(connection, _GREETING.size - len(said))
    _, wants_tls, epoch, caller, callee, _, path = _GREETING.unpack(said)
    if callee.rstrip(b"\0") != token.encode():
        raise Refused("it was meant for another task: check each one's GROUPCOMM_ADVERTISE")
    own = own.choose(epoch, caller) if own.choose else own
    if not connection.local:
        tls = None if epoch in _PLAIN else own.tls
        if wants_tls != bool(tls):
            raise Refused("only one end uses TLS: set GROUPCOMM_TLS=0 on all tasks or on none")
        answer = b""
        if tls and path != NO_PATH:
            answer = _SPARE_TLS if path == tls.local_path(connection.socket) else _USE_TLS
            connection.socket.send(answer)
        said += answer
        if tls and answer != _SPARE_TLS:
            yield from _secure(connection, tls, server=True)
        challenge = secrets.token_bytes(_NONCE_BYTES)
        connection.socket.send(challenge)
        said += challenge
    yield from _check_proof(connection, derive(own.key, b"dialler" + said))
    if len(connection.maps) not in (0, 2 * bool(arena)):
        raise Refused("it offers shared memory that does not fit")
    shared = [arena.descriptor] if arena and connection.maps else []
    proof = derive(own.key, b"listener" + said)
    return Greeted(epoch, caller, lambda: _send(connection, proof, shared))


def _secure(connection: Connection, tls: Encryption, *, server: bool) -> Steps:
    try:
        connection.socket = yield from tls.context().secure(connection.socket, server=server)
    except ConnectionRefusedError as error:
        raise Refused(str(error.strerror)) from error


def _peer_ids(connection: Connection) -> tuple[int, ...]:
    """Return the process, the user and the group at the other end, where the kernel knows them."""
    if not connection.local:
        return 0, 0, 0
    return struct.unpack(
        "3I", connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )


def _check_user(connection: Connection) -> None:
    if connection.local and _peer_ids(connection)[1] != os.geteuid():
        raise Refused("it belongs to another user")


def _check_proof(connection: Connection, expected: bytes) -> Steps:
    if not compare_digest((yield from _read(connection, _PROOF_BYTES)), expected):
        raise Refused("the other end has another secret, or is not the task that was dialled")


def _send(connection: Connection, data: bytes, descriptors: list[int]) -> None:
    if descriptors:
        socket.send_fds(connection.socket, [data], descriptors)
    else:
        connection.socket.send(data)


def _read(connection: Connection, size: int) -> Steps:
    data = b""
    while len(data) < size:
        try:
            more = _receive(connection, size - len(data))
        except BlockingIOError:
            yield select.POLLIN
            continue
        if not more:
            raise ConnectionResetError(errno.ECONNRESET, "it hung up during the handshake")
        data += more
    return data


def _receive(connection: Connection, size: int) -> bytes:
    if not connection.local:
        buffer = bytearray(size)
        return bytes(buffer[: connection.socket.recv_into(buffer)])
    data, descriptors, flags, _ = socket.recv_fds(connection.socket, size, 2)
    with contextlib.ExitStack() as closing:
        for descriptor in descriptors:
            closing.callback(os.close, descriptor)
        if flags & socket.MSG_CTRUNC and len(descriptors) < 2:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        connection.maps += [mmap.mmap(descriptor, 0) for descriptor in descriptors]
    return data
