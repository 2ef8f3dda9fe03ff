"""Passes bytes both ways between pairs of sockets, for tasks that cannot reach each other."""

import contextlib
import socket
import threading
import time
from functools import partial

from groupcomm.config.limits import MAX_RELAYED
from groupcomm.interruptions import CannotContinue
from groupcomm.log import warn_once
from groupcomm.transport.handshake import Connection
from groupcomm.transport.resources import start_thread

_BUFFER_BYTES = 256 << 10
_Ends = tuple[Connection, Connection]


class Relay:
    """Each direction has a thread, which holds the GIL only between two system calls."""

    def __init__(self) -> None:
        self._flows: dict[_Ends, int] = {}  # how many of each pair's directions are open
        self._changed = threading.Condition()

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

    def close(self, deadline: float) -> None:
        """Give the others until the deadline to finish or find another way, and then hang up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._flows, deadline - time.monotonic())
            for end in (end for pair in self._flows for end in pair):
                end.hang_up()

    def _forward(self, pair: _Ends, source: Connection, target: Connection) -> None:
        broken = True
        try:
            with contextlib.suppress(OSError):
                buffer = memoryview(bytearray(_BUFFER_BYTES))
                while count := source.socket.recv_into(buffer):
                    target.socket.sendall(buffer[:count])
                target.socket.shutdown(socket.SHUT_WR)
                broken = False
        finally:
            self._end(pair, broken=broken)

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
