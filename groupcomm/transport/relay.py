"""Passes bytes both ways between pairs of sockets, for tasks that cannot reach each other."""

import contextlib
import select
import socket
import threading
import time
from functools import partial

from groupcomm.config.limits import MAX_RELAYED
from groupcomm.interruptions import CannotContinue
from groupcomm.log import warn_once
from groupcomm.transport import liveness
from groupcomm.transport.handshake import Connection
from groupcomm.transport.resources import start_thread

_BUFFER_BYTES = 256 << 10
HELD_BYTES = 12 << 20  # more than a relay's two sockets usually hold
_QUIET_SECONDS, _LOOK_SECONDS = 2.0, 0.25
_Ends = tuple[Connection, Connection]


class Relay:
    """Each direction has a thread, which holds the GIL only between two system calls."""

    def __init__(self, *, watches: bool) -> None:
        self._watches = watches  # for silent legs, whose links it then breaks
        self._flows: dict[_Ends, int] = {}  # how many of each pair's directions are open
        self._changed = threading.Condition()
        self._last_moved = 0.0

    @property
    def is_full(self) -> bool:
        """Whether it takes no further pair."""
        return len(self._flows) >= MAX_RELAYED

    def splice(self, *ends: Connection) -> None:
        """Join two connections, which from now on are the relay's to close."""
        pair = ends[0], ends[1]
        with self._changed:
            self._flows[pair] = 2
        for source, target in (pair, pair[::-1]):
            source.socket.setblocking(True)
            target.socket.setblocking(True)
            try:
                start_thread("groupcomm-relay", partial(self._forward, pair, source, target))
            except CannotContinue as error:
                warn_once(f"cannot relay for other tasks: {error}")
                self._end(pair, broken=True)

    def close(self, seconds: float) -> None:
        """Hang up once the others have finished or fallen quiet, or else after this long."""
        self._last_moved = started = time.monotonic()
        with self._changed:
            while self._flows and time.monotonic() < min(
                started + seconds, self._last_moved + _QUIET_SECONDS
            ):
                self._changed.wait(_LOOK_SECONDS)
            for end in (end for pair in self._flows for end in pair):
                end.hang_up()

    def _forward(self, pair: _Ends, source: Connection, target: Connection) -> None:
        broken = True
        try:
            with contextlib.suppress(OSError):
                buffer = memoryview(bytearray(_BUFFER_BYTES))
                while count := self._read(source, buffer):
                    target.socket.sendall(buffer[:count])
                    self._last_moved = time.monotonic()
                target.socket.shutdown(socket.SHUT_WR)
                broken = False
        finally:
            self._end(pair, broken=broken)

    def _read(self, source: Connection, buffer: memoryview) -> int:
        """Each end sees only its own leg, so the relay must tell it when the other falls silent."""
        poll = select.poll()
        poll.register(source.socket, select.POLLIN)
        while not poll.poll(1000 * _LOOK_SECONDS):
            if (
                self._watches
                and liveness.unanswered_seconds(source.socket) > liveness.STALL_SECONDS
            ):
                raise TimeoutError
        return source.socket.recv_into(buffer)

    def _end(self, pair: _Ends, *, broken: bool) -> None:
        with self._changed:
            self._flows[pair] -= 1
            for end in pair:
                if not self._flows[pair]:
                    end.close(reset=broken)
                elif broken:
                    end.hang_up()
            if not self._flows[pair]:
                del self._flows[pair]
                self._changed.notify_all()
