"""The driver's ZeroMQ socket: it delivers messages by session, and reports lost connections.

ZeroMQ reports that a descriptor was disconnected, but not why, nor whose it was, and descriptors
are reused. So the router keeps a duplicate of each task's socket. An end of file there means that
the task closed it. In any other case the session becomes a suspect, and is pinged until it speaks
or can no longer be routed to.

A task that changes its route dials under a new routing id, to which the router moves its session.
ZeroMQ's handover of one id is left to a socket that reconnects by itself, whose old connection has
ended: libzmq 4.3.5 aborts if a replaced connection still delivers a message and is then reset.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from groupcomm.config.limits import HANDSHAKE_SECONDS, MAX_CONTROL_BYTES
from groupcomm.errors import ConfigError
from groupcomm.log import log
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.transport.addresses import Address, parse_address
from groupcomm.transport.control.dealer import identity_in
from groupcomm.transport.descriptors import Port, close_on_fork
from groupcomm.transport.keys import Keys

# A connection that merely closes again is a health check, or a task's probe of its list.
_FAILED_HANDSHAKES = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_QUIET_SECONDS = 10.0
_PING = codec.encode(m.Ping())


class Received(NamedTuple):
    """A message has come from a session."""

    session: str
    message: m.ToDriver


class Disconnected(NamedTuple):
    """A session's connection has ended: the task `closed` it, or else fell silent."""

    session: str
    closed: bool


class Router:
    """Listens for tasks and commands, and tells a closed connection from a silent one."""

    def __init__(self, bind: Address, heartbeat_timeout: float, keys: Keys | None) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self.socket = router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = router.router_handover = True
        router.sndhwm = router.rcvhwm = 0  # a ROUTER drops silently at its high-water mark
        router.linger, router.backlog, router.maxmsgsize = 200, 4096, MAX_CONTROL_BYTES
        router.handshake_ivl = int(HANDSHAKE_SECONDS * 1000)
        if keys:
            router.curve_server, router.curve_secretkey = True, keys.driver_private
        self._quiet_until = 0.0
        # The timeout runs from the first ping that gets no answer, so the interval adds to it.
        router.heartbeat_ivl = max(1, min(int(heartbeat_timeout * 250), 1000))
        router.heartbeat_timeout = max(1, int(heartbeat_timeout * 1000))
        self.monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED | _FAILED_HANDSHAKES)
        self._moved: dict[str, bytes] = {}  # the newest routing id of each session that has moved
        self._duplicates: dict[str, socket.socket] = {}
        self._sessions_at: dict[int, set[str]] = {}
        self._descriptor_of: dict[str, int] = {}
        self.suspects: set[str] = set()
        try:
            self._family = bind.family
            router.ipv6 = bind.family == socket.AF_INET6
            router.bind(str(bind))
        except zmq.ZMQError as error:
            self.close()
            cause = os.strerror(error.errno or 0)
            raise ConfigError(f"the driver cannot listen on {bind}: {cause}") from error
        self.address = parse_address(router.getsockopt_string(zmq.LAST_ENDPOINT))
        self._port: Port | None = close_on_fork(Port(*self.address))

    def events(self) -> Iterator[Received | Disconnected]:
        """Yield what has happened, with a session's last messages before its disconnection."""
        descriptors = []
        while self.monitor.poll(0):
            event = recv_monitor_message(self.monitor)
            if event["event"] == zmq.EVENT_DISCONNECTED:
                descriptors.append(int(event["value"]))
            else:
                self._warn_of_refusal("a connection", "its secret is wrong, or it is no task")
        while frames := self._next_frames():
            routing_id = frames[0].bytes
            session = identity_in(routing_id).hex()
            if routing_id < self._routing_id(session):
                continue
            if routing_id > self._routing_id(session):
                self._moved[session] = routing_id
                if not frames[-1].bytes:  # it only announces the move
                    continue
            try:
                message = codec.decode(frames[-1].bytes)
                if not isinstance(message, m.ToDriver):
                    raise codec.Garbled("a message meant for a task")
            except codec.Garbled as error:
                self._warn_of_refusal("a message", str(error))
                self.send(session, codec.encode(m.Dismissed("refused", f"it sent {error}")))
                continue
            if isinstance(message, m.Hello):
                self._watch(session, frames[-1].get(zmq.SRCFD))
            if session in self._duplicates:
                self.suspects.discard(session)
            yield Received(session, message)
        for session in [s for number in descriptors for s in self._sessions_at.get(number, ())]:
            if session in self._duplicates and _at_end(self._duplicates[session]):
                yield self._lose(session, closed=True)
            elif session in self._duplicates:
                self.suspects.add(session)

    def _routing_id(self, session: str) -> bytes:
        return self._moved.get(session) or bytes.fromhex(session)

    def forget_moves(self, is_known: Callable[[str], object]) -> None:
        """Forget where sessions have moved to, unless they are connected or may come back."""
        for session in [s for s in self._moved if s not in self._duplicates and not is_known(s)]:
            del self._moved[session]

    def _warn_of_refusal(self, what: str, reason: str) -> None:
        """Log a refusal, but seldom, so that strangers cannot fill the log."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            log.warning(f"refused {what}", reason=reason)

    def _next_frames(self) -> Any:
        try:
            return self.socket.recv_multipart(zmq.DONTWAIT, copy=False)
        except zmq.Again:
            return None

    def ping_suspects(self) -> list[Disconnected]:
        """Ping the sessions that may have lost their connection, and return those that have."""
        return [self._lose(s, closed=False) for s in list(self.suspects) if not self.ping(s)]

    def ping(self, session: str) -> bool:
        """Send a ping, and return whether the session has a connection."""
        return self.send(session, _PING)

    def send(self, session: str, payload: bytes | zmq.Frame) -> bool:
        """Send an encoded message without blocking. Returns False if there is no connection."""
        try:
            self.socket.send(self._routing_id(session), zmq.SNDMORE | zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        self.socket.send(payload, copy=False)
        return True

    def _watch(self, session: str, descriptor: int) -> None:
        self._unwatch(session)
        try:
            duplicate = socket.fromfd(descriptor, self._family, socket.SOCK_STREAM)
        except OSError:
            self.suspects.add(session)
            return
        self._duplicates[session], self._descriptor_of[session] = (
            close_on_fork(duplicate),
            descriptor,
        )
        self._sessions_at.setdefault(descriptor, set()).add(session)

    def _unwatch(self, session: str) -> None:
        if duplicate := self._duplicates.pop(session, None):
            duplicate.close()
            self._sessions_at[self._descriptor_of.pop(session)].discard(session)

    def _lose(self, session: str, *, closed: bool) -> Disconnected:
        self._unwatch(session)
        self.suspects.discard(session)
        return Disconnected(session, closed)

    def close(self) -> None:
        """Stop listening and close every connection."""
        self._port = None
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()
        self._context.term()
        for session in list(self._duplicates):
            self._unwatch(session)


def _at_end(link: socket.socket) -> bool:
    try:
        return not link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return isinstance(error, ConnectionError)
