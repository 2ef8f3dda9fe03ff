"""Opens data links between tasks: listens and answers on a thread, and dials for the caller.

The dialler sends a greeting, and the answer is one byte. Within a host the greeting also carries
the link's page and the dialler's arena, and the answer carries the other arena.
"""

import contextlib
import errno
import hashlib
import mmap
import os
import secrets
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from groupcomm.core.messages import Contact, Member
from groupcomm.errors import ConfigError
from groupcomm.log import warn_once
from groupcomm.transport import shared_memory
from groupcomm.transport.addresses import Address
from groupcomm.transport.descriptors import Bell, Inherited, close_on_fork
from groupcomm.transport.shared_memory import Arena

MAIL = 0  # in place of an epoch: a link for send() and recv(), which outlasts repairs
MAX_UNFINISHED_GREETINGS = 4096
_MAGIC = b"groupcm1"
_GREETING = struct.Struct("<8sQ16s")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def identity(group_id: str, member: Member) -> bytes:
    text = f"{group_id} {member.name} {member.incarnation}"
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    maps: list[mmap.mmap] = field(default_factory=list)  # the page, then the peer's arena
    greeting: bytes = b""

    def read(self, size: int) -> bytes:
        data, descriptors, _, _ = socket.recv_fds(self.socket, size, 2)
        with contextlib.ExitStack() as closing:
            for descriptor in descriptors:
                closing.callback(os.close, descriptor)
            self.maps += [mmap.mmap(descriptor, 0) for descriptor in descriptors]
        if not data:
            raise ConnectionResetError
        return data

    def close(self, *, reset: bool = False) -> None:
        """A reset also voids what the peer has not yet read, so an evicted one cannot finish."""
        if reset:
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.socket.close()
        for memory in self.maps:
            memory.close()


def _prepared(link: socket.socket) -> socket.socket:
    link.setblocking(False)
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return close_on_fork(link)


class Dial:
    """A link being opened. Poll its socket for `events`, and `step` until that gives True."""

    def __init__(
        self, target: Address | str, epoch: int, caller: bytes, arena: Arena | None = None
    ) -> None:
        greeting = _GREETING.pack(_MAGIC, epoch, caller)
        family = socket.AF_UNIX if isinstance(target, str) else target.family
        self.connection = Connection(_prepared(socket.socket(family)))
        self.events = select.POLLOUT
        self.since = time.monotonic()
        self._target, self._greeting, self._arena = target, greeting, arena

    def step(self) -> bool:
        link = self.connection.socket
        try:
            if self.events == select.POLLOUT:
                if (code := link.connect_ex(self._target)) not in (0, errno.EISCONN):
                    raise OSError(code, os.strerror(code))
                self._greet(link)
                self.events = select.POLLIN
            return bool(self.connection.read(1))
        except BlockingIOError:
            return False

    def _greet(self, link: socket.socket) -> None:
        if not self._arena:
            link.send(self._greeting)
            return
        page = shared_memory.create(shared_memory.PAGE_BYTES)
        try:
            socket.send_fds(link, [self._greeting], [page, self._arena.descriptor])
            self.connection.maps.append(mmap.mmap(page, 0))
        finally:
            os.close(page)


class Switchboard:
    def __init__(
        self, bind: Address, advertise: str, driver_host: str, arena: Arena | None, bell: Bell
    ) -> None:
        self.arena = arena
        self.on_mail: Callable[[bytes, socket.socket], None] = lambda _, link: link.close()
        self._driver_host, self._caller_bell = driver_host, bell
        self._inbound: dict[tuple[int, bytes], Connection] = {}
        self._unfinished: dict[Connection, None] = {}
        try:
            tcp = socket.create_server(bind, family=bind.family, backlog=4096)
        except OSError as error:
            raise ConfigError(f"cannot listen for other tasks on {bind}: {error}") from error
        listeners, local = [tcp], f"groupcomm-{secrets.token_hex(8)}" if arena else ""
        if arena:
            listeners.append(
                socket.create_server(f"\0{local}", family=socket.AF_UNIX, backlog=4096)
            )
        domain = arena.domain if arena else ""
        self.contact = Contact(advertise, tcp.getsockname()[1], domain, local)
        self._listeners = [_prepared(listener) for listener in listeners]
        self._stop = Bell()
        self._thread = threading.Thread(target=self._serve, name="groupcomm-links", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_local(self, contact: Contact) -> bool:
        return bool(self.arena) and contact.domain == self.contact.domain

    def dial(self, contact: Contact, epoch: int, caller: bytes) -> Dial:
        if self.is_local(contact):
            return Dial(f"\0{contact.local}", epoch, caller, None if epoch == MAIL else self.arena)
        return Dial(Address(contact.host or self._driver_host, contact.port), epoch, caller)

    def claim(self, epoch: int, caller: bytes) -> Connection | None:
        return self._inbound.pop((epoch, caller), None)

    def drop_before(self, epoch: float) -> None:
        for key in list(self._inbound):
            if key[0] < epoch:
                self._inbound.pop(key).close(reset=True)

    def close(self) -> None:
        self._stop.ring()
        if self._thread.is_alive():
            self._thread.join()
        self.drop_before(float("inf"))
        owners: list[Inherited] = [self._stop, *self._listeners, *self._unfinished]
        for owner in owners:
            owner.close()

    def _serve(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._stop, selectors.EVENT_READ, self._stop)
            for listener in self._listeners:
                selector.register(listener, selectors.EVENT_READ, listener)
            while True:
                for key, _ in selector.select():
                    if key.data is self._stop:
                        return
                    if isinstance(key.data, Connection):
                        self._hear(key.data, selector)
                    else:
                        self._accept(key.data, selector)

    def _accept(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        try:
            connection = Connection(_prepared(listener.accept()[0]))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                warn_once(f"cannot accept a link from another task ({error}): raise `ulimit -n`")
                time.sleep(0.1)
            return
        if listener.family == socket.AF_UNIX and _user_of(connection.socket) != os.geteuid():
            connection.close()
            return
        if len(self._unfinished) >= MAX_UNFINISHED_GREETINGS:
            oldest = next(iter(self._unfinished))
            self._forget(oldest, selector)
            oldest.close()
        self._unfinished[connection] = None
        selector.register(connection.socket, selectors.EVENT_READ, connection)
        self._hear(connection, selector)

    def _forget(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        if self._unfinished.pop(connection, False) is None:
            selector.unregister(connection.socket)

    def _hear(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        try:
            connection.greeting += connection.read(_GREETING.size - len(connection.greeting))
            if not _MAGIC.startswith(connection.greeting[: len(_MAGIC)]):
                raise ConnectionRefusedError
            if len(connection.greeting) == _GREETING.size:
                self._forget(connection, selector)
                self._answer(connection)
        except BlockingIOError:
            pass
        except (OSError, ValueError):
            self._forget(connection, selector)
            connection.close()

    def _answer(self, connection: Connection) -> None:
        _, epoch, caller = _GREETING.unpack(connection.greeting)
        if epoch == MAIL:
            self.on_mail(caller, connection.socket)
            return
        if connection.maps and self.arena:
            socket.send_fds(connection.socket, [b"\1"], [self.arena.descriptor])
        else:
            connection.socket.send(b"\1")
        self._inbound[epoch, caller] = connection
        self._caller_bell.ring()


def _user_of(link: socket.socket) -> int:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3I", credentials)[1])
