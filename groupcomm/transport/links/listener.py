"""Accepts data links from other tasks on a thread, and dials direct ones."""

import contextlib
import hashlib
import secrets
import select
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from groupcomm.config.limits import HANDSHAKE_SECONDS, MAX_UNFINISHED_HANDSHAKES
from groupcomm.errors import ConfigError
from groupcomm.interruptions import CannotContinue
from groupcomm.log import warn_once
from groupcomm.protocol.messages import Contact, Member
from groupcomm.transport import liveness
from groupcomm.transport.addresses import Address
from groupcomm.transport.descriptors import Inherited, Wakeup
from groupcomm.transport.links.handshake import (
    MEETING,
    MESSAGES,
    PROBE,
    Connection,
    Credentials,
    Dial,
    Greeted,
    Refused,
    Steps,
    hear,
    prepared,
)
from groupcomm.transport.links.shared_memory import Arena
from groupcomm.transport.resources import shortage, start_thread

_BACKLOG = 4096
_LOOK_SECONDS = 0.5
_ZEROMQ_START = b"\xff"
_STARVED_SECONDS = 2.0  # a shorter lack of descriptors only delays a link


def identity(group_id: str, member: Member) -> bytes:
    """Return the name by which a member makes itself known on a link."""
    text = f"{group_id} {member.name} {member.incarnation}"
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _unix_name(token: str) -> str:
    return f"\0groupcomm-{token}"


@dataclass(frozen=True)
class Endpoint:
    """A task's network settings: where it listens, what it advertises, and its credentials."""

    bind: str
    ports: range
    advertise: str
    driver_host: str
    own: Credentials
    machine: str = ""
    region: str = ""

    def address_of(self, contact: Contact) -> Address:
        return Address(contact.host or self.driver_host, contact.port)

    def listen(self) -> socket.socket:
        family, ports = Address(self.bind, 0).family, self.ports
        for port in ports:
            try:
                return socket.create_server((self.bind, port), family=family, backlog=_BACKLOG)
            except OSError as error:
                cause = error
        where = f"port {ports[0]}" if len(ports) == 1 else f"ports {ports[0]} to {ports[-1]}"
        raise ConfigError(f"cannot listen for other tasks on {self.bind}, {where}: {cause}")


class Listener:
    """Accepts links, and passes each to a handler or keeps it until `claim` takes it."""

    def __init__(
        self, endpoint: Endpoint, arena: Arena | None, on_link: Callable[[], None]
    ) -> None:
        self.arena = arena
        # By kind of link, such as `PROBE`. If a handler raises `OSError`, the link is closed.
        self.handlers: dict[int, Callable[[Greeted, Connection], None]] = {}
        self.on_zeromq: Callable[[Connection], None] | None = None
        # Called on the listener's thread after each wake-up. It returns True to be called soon.
        self.tidy: Callable[[], bool] = bool
        self.on_failure: Callable[[str], None] = warn_once
        self.starved: CannotContinue | None = None  # while it cannot accept a link
        self._starved_since: float | None = None
        self._next_look = 0.0
        self._endpoint, self._on_link = endpoint, on_link
        self._inbound: dict[tuple[int, bytes], Connection] = {}
        # Oldest first, with each one's descriptor, steps and deadline.
        self._unfinished: dict[Connection, tuple[int, Steps, float]] = {}
        self._adopted: deque[tuple[Connection, Steps]] = deque()
        listeners, token = [endpoint.listen()], secrets.token_hex(8)
        if arena:
            listeners.append(
                socket.create_server(_unix_name(token), family=socket.AF_UNIX, backlog=_BACKLOG)
            )
        port, domain = listeners[0].getsockname()[1], arena.domain if arena else ""
        self.contact = Contact(
            endpoint.advertise, port, domain, token, endpoint.machine, endpoint.region
        )
        self._listeners = [prepared(listener) for listener in listeners]
        self._wakeup, self._stopping = Wakeup(), False
        self._selector = selectors.PollSelector()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = start_thread("groupcomm-links", self._serve)

    def is_local(self, contact: Contact) -> bool:
        return bool(self.arena) and contact.domain == self.contact.domain

    def dial(self, contact: Contact, epoch: int, caller: bytes, arena: Arena | None = None) -> Dial:
        """Begin to open a link, which within a host reads from `arena` or else the task's own."""
        endpoint, token = self._endpoint, contact.token
        if not self.is_local(contact):
            return Dial(endpoint.address_of(contact), token, endpoint.own, epoch, caller)
        return Dial(_unix_name(token), token, endpoint.own, epoch, caller, arena or self.arena)

    def adopt(self, connection: Connection, steps: Steps) -> None:
        """Have the listener's thread finish opening an outgoing connection. Any thread may ask.

        `steps` returns a function to call when it is open, or None to handle it as an incoming
        link.
        """

        def all_steps() -> Steps:
            action = yield from steps
            connection.dialled = False
            return action or (yield from self._listen_on(connection))

        connection.dialled = True  # so that a failure is not logged as a refused connection
        self._adopted.append((connection, all_steps()))
        self._wakeup.ring()

    def claim(self, epoch: int, caller: bytes) -> Connection | None:
        return self._inbound.pop((epoch, caller), None)

    def drop_before(self, epoch: float) -> None:
        for key in list(self._inbound):
            if key[0] < epoch:
                self._inbound.pop(key).close(reset=True)

    def close(self) -> None:
        self._stopping = True
        self._wakeup.ring()
        if self._thread:
            self._thread.join()
        self.drop_before(float("inf"))
        owners: list[Inherited] = [self._wakeup, *self._listeners, *self._unfinished]
        for owner in (*owners, *(connection for connection, _ in self._adopted)):
            owner.close()

    def _serve(self) -> None:
        try:
            self._take_turns()
        except BaseException as error:
            self.on_failure(f"its thread for links failed: {error!r}")

    def _take_turns(self) -> None:
        sources: list[Wakeup | socket.socket] = [self._wakeup, *self._listeners]
        for source in sources:
            self._selector.register(source, selectors.EVENT_READ, source)
        while not self._stopping:
            for key, _ in self._selector.select(1.0 if self.tidy() or self._unfinished else None):
                if key.data is self._wakeup:
                    self._wakeup.clear()
                    while self._adopted:
                        self._begin(*self._adopted.popleft())
                elif not isinstance(key.data, Connection):
                    self._accept(key.data)
                elif key.data in self._unfinished:
                    self._hear(key.data)
            self._drop_slow_handshakes()
            self._drop_silent_handshakes()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = Connection(prepared(listener.accept()[0]))
        except OSError as error:
            if lack := shortage(error, "accept a link from another task"):
                warn_once(str(lack))
                self._starved_since = self._starved_since or time.monotonic()
                if time.monotonic() - self._starved_since > _STARVED_SECONDS:
                    self.starved = lack
                time.sleep(0.1)
            return
        self.starved = self._starved_since = None
        self._begin(connection, self._identify(connection))

    def _identify(self, connection: Connection) -> Steps:
        if self.on_zeromq and not connection.local:
            yield select.POLLIN
            if connection.socket.recv(1, socket.MSG_PEEK) == _ZEROMQ_START:
                return partial(self.on_zeromq, connection)
        return (yield from self._listen_on(connection))

    def _listen_on(self, connection: Connection) -> Steps:
        greeted = yield from hear(connection, self.contact.token, self._endpoint.own, self.arena)
        return partial(self.handlers.get(greeted.epoch, self._keep), greeted, connection)

    def _begin(self, connection: Connection, steps: Steps) -> None:
        """Start a handshake. `steps` returns the function to call when it is complete."""
        descriptor = connection.socket.fileno()
        self._unfinished[connection] = descriptor, steps, time.monotonic() + HANDSHAKE_SECONDS
        self._selector.register(descriptor, selectors.EVENT_READ, connection)
        self._hear(connection)

    def _drop_slow_handshakes(self) -> None:
        while self._unfinished:
            oldest, (_, _, deadline) = next(iter(self._unfinished.items()))
            if len(self._unfinished) > MAX_UNFINISHED_HANDSHAKES:
                self._refuse(oldest, "too many handshakes are unfinished")
            elif time.monotonic() > deadline:
                self._refuse(oldest, f"it made no handshake in {HANDSHAKE_SECONDS:g} s")
            else:
                return

    def _drop_silent_handshakes(self) -> None:
        """Reset handshakes whose packets are lost, or the dialler would take this end for busy."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            for each in [c for c in self._unfinished if liveness.unanswered_seconds(c.socket)]:
                self._forget(each)
                each.close(reset=True)

    def _hear(self, connection: Connection) -> None:
        try:
            descriptor, steps, _ = self._unfinished[connection]
            is_writing = next(steps) == select.POLLOUT
            events = selectors.EVENT_WRITE if is_writing else selectors.EVENT_READ
            self._selector.modify(descriptor, events, connection)
        except StopIteration as done:
            self._forget(connection)
            try:
                done.value()
            except OSError:
                connection.close()
        except Refused as refusal:
            self._refuse(connection, str(refusal.strerror))
        except (OSError, ValueError) as error:
            # The dialler would take this for a broken link, which could cost a healthy task.
            if connection.local and (lack := shortage(error, "accept a link from another task")):
                self.on_failure(str(lack))
            self._forget(connection)
            connection.close()

    def _forget(self, connection: Connection) -> None:
        self._selector.unregister(self._unfinished.pop(connection)[0])

    def _refuse(self, connection: Connection, reason: str) -> None:
        if not connection.dialled:
            warn_once(f"refused a connection to port {self.contact.port}: {reason}")
            with contextlib.suppress(OSError):
                connection.socket.send(f"groupcomm refused this connection: {reason}\n".encode())
        self._forget(connection)
        connection.close()

    def _keep(self, greeted: Greeted, connection: Connection) -> None:
        if greeted.epoch in (MESSAGES, MEETING, PROBE):
            raise ConnectionRefusedError("this listener takes no such link")
        greeted.answer()
        if stale := self._inbound.pop((greeted.epoch, greeted.caller), None):
            stale.close()
        self._inbound[greeted.epoch, greeted.caller] = connection
        self._on_link()
