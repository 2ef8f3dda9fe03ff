"""Passes bytes both ways between pairs of sockets, for tasks that cannot reach each other."""

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from groupcomm.config.limits import MAX_RELAYED
from groupcomm.interruptions import CannotContinue
from groupcomm.log import warn_once
from groupcomm.transport import liveness
from groupcomm.transport.links.handshake import Connection
from groupcomm.transport.resources import start_thread

_BUFFER_BYTES = 256 << 10
_QUIET_SECONDS, _LOOK_SECONDS = 2.0, 0.25
_SEND_TIMEOUT = struct.pack("ll", 0, int(1e6 * _LOOK_SECONDS))


@dataclass(eq=False)
class _Pair:
    ends: tuple[Connection, ...]
    has_stalled: Callable[[], bool]
    flows: int = 2  # how many of its directions are open
    is_silent: bool = False


class Relay:
    """Forwards bytes between pairs of connections, with a thread for each direction."""

    def __init__(self) -> None:
        self._pairs: set[_Pair] = set()
        self._changed = threading.Condition()

    @property
    def is_full(self) -> bool:
        """Whether it takes no further pair."""
        return len(self._pairs) >= MAX_RELAYED

    def splice(self, *ends: Connection, has_stalled: Callable[[], bool] = bool) -> None:
        """Start forwarding between two connections, which the relay then owns.

        Neither task can see a stall on the other's connection, so the relay resets both once
        `has_stalled` returns True.
        """
        pair = _Pair(ends, has_stalled)
        with self._changed:
            self._pairs.add(pair)
        for end in ends:
            end.socket.setblocking(True)
            end.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        for source, target in (ends, ends[::-1]):
            try:
                start_thread("groupcomm-relay", partial(self._forward, pair, source, target))
            except CannotContinue as error:
                warn_once(f"cannot relay for other tasks: {error}")
                self._end(pair, broken=True)

    def close(self, seconds: float) -> None:
        """Hang up once the relayed links have ended or are idle, or after this many seconds."""
        moved_at = started = time.monotonic()
        delivered = 0
        with self._changed:
            while self._pairs and time.monotonic() < min(
                started + seconds, moved_at + _QUIET_SECONDS
            ):
                self._changed.wait(_LOOK_SECONDS)
                # On a slow leg, the kernel is still sending long after the last write.
                before, delivered = (
                    delivered,
                    sum(
                        liveness.progress(end.socket)[0]
                        for pair in self._pairs
                        for end in pair.ends
                    ),
                )
                moved_at = moved_at if delivered == before else time.monotonic()
            for end in (end for pair in self._pairs for end in pair.ends):
                end.hang_up()

    def _forward(self, pair: _Pair, source: Connection, target: Connection) -> None:
        broken = True
        try:
            with contextlib.suppress(OSError):
                buffer = memoryview(bytearray(_BUFFER_BYTES))
                while count := self._read(pair, source, buffer):
                    self._write(pair, target, buffer[:count])
                target.socket.shutdown(socket.SHUT_WR)
                broken = False
        finally:
            self._end(pair, broken=broken)

    def _read(self, pair: _Pair, source: Connection, buffer: memoryview) -> int:
        poll = select.poll()
        poll.register(source.socket, select.POLLIN)
        while not poll.poll(1000 * _LOOK_SECONDS):
            self._watch(pair)
        return source.socket.recv_into(buffer)

    def _write(self, pair: _Pair, target: Connection, data: memoryview) -> None:
        while True:
            with contextlib.suppress(BlockingIOError):
                if not (data := data[target.socket.send(data) :]):
                    return
            self._watch(pair)

    def _watch(self, pair: _Pair) -> None:
        with self._changed:
            pair.is_silent = pair.is_silent or pair.has_stalled()
        if pair.is_silent:
            raise TimeoutError

    def _end(self, pair: _Pair, *, broken: bool) -> None:
        with self._changed:
            pair.flows -= 1
            for end in pair.ends:
                if not pair.flows:
                    # An orderly close would wait behind the data that the silent leg has lost.
                    end.close(reset=broken or pair.is_silent)
                elif broken:
                    end.hang_up()
            if not pair.flows:
                self._pairs.remove(pair)
                self._changed.notify_all()
