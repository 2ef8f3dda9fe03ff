"""The driver's socket: messages by session, and what became of each session's connection.

ZeroMQ reports that a descriptor was disconnected, but not why, nor whose it was, and descriptors
are reused. So the router keeps a duplicate of each task's socket. An end of file there means that
the task closed it. In any other case the session is in doubt, and is pinged until it speaks or
can no longer be routed to.
"""

import os
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from groupcomm.core import messages as m
from groupcomm.errors import ConfigError
from groupcomm.log import log
from groupcomm.transport.addresses import Address, parse_address
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.wire import codec

MAX_MESSAGE_BYTES = 16 << 20
_PING = codec.encode(m.Ping())


class Received(NamedTuple):
    session: str
    message: m.ToDriver


class Disconnected(NamedTuple):
    session: str
    closed: bool


class Router:
    def __init__(self, bind: Address, heartbeat_timeout: float) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self.socket = router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = router.router_handover = True
        router.sndhwm = router.rcvhwm = 0  # a ROUTER drops silently at its high-water mark
        router.linger, router.backlog, router.maxmsgsize = 200, 4096, MAX_MESSAGE_BYTES
        router.heartbeat_ivl = max(1, int(heartbeat_timeout * 250))
        router.heartbeat_timeout = max(1, int(heartbeat_timeout * 1000))
        self.monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._duplicates: dict[str, socket.socket] = {}
        self._sessions_at: dict[int, set[str]] = {}
        self._descriptor_of: dict[str, int] = {}
        self.in_doubt: set[str] = set()
        try:
            resolved = bind.resolve()
            self._family = resolved.family
            router.ipv6 = resolved.family == socket.AF_INET6
            router.bind(str(resolved))
        except (OSError, zmq.ZMQError) as error:
            self.close()
            cause = os.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error
            raise ConfigError(f"the driver cannot listen on {bind}: {cause}") from error
        self.address = parse_address(router.getsockopt_string(zmq.LAST_ENDPOINT))

    def events(self) -> Iterator[Received | Disconnected]:
        """All that has happened. A session's last words come before its disconnection."""
        descriptors = []
        while self.monitor.poll(0):
            descriptors.append(int(recv_monitor_message(self.monitor)["value"]))
        while frames := self._next_frames():
            session = frames[0].bytes.hex()
            try:
                message = codec.decode(frames[-1].bytes)
                if not isinstance(message, m.ToDriver):
                    raise codec.Garbled("a message meant for a task")
            except codec.Garbled as error:
                log.warning("ignored a message", reason=str(error))
                continue
            if isinstance(message, m.Hello):
                self._watch(session, frames[-1].get(zmq.SRCFD))
            if session in self._duplicates:
                self.in_doubt.discard(session)
            yield Received(session, message)
        for session in [s for number in descriptors for s in self._sessions_at.get(number, ())]:
            if session in self._duplicates and _at_end(self._duplicates[session]):
                yield self._lose(session, closed=True)
            elif session in self._duplicates:
                self.in_doubt.add(session)

    def _next_frames(self) -> Any:
        try:
            return self.socket.recv_multipart(zmq.DONTWAIT, copy=False)
        except zmq.Again:
            return None

    def settle_doubts(self) -> list[Disconnected]:
        return [self._lose(s, closed=False) for s in list(self.in_doubt) if not self.ping(s)]

    def ping(self, session: str) -> bool:
        return self.send(session, _PING)

    def send(self, session: str, payload: bytes | zmq.Frame) -> bool:
        try:
            self.socket.send(bytes.fromhex(session), zmq.SNDMORE | zmq.DONTWAIT)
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
            self.in_doubt.add(session)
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
        self.in_doubt.discard(session)
        return Disconnected(session, closed)

    def close(self) -> None:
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
