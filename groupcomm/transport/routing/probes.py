"""Measures a link: with a short stream of zeros when the driver asks, or from its own traffic."""

import contextlib
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from groupcomm.interruptions import CannotContinue
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.network.link_rates import FAST
from groupcomm.transport import liveness
from groupcomm.transport.links.handshake import PROBE, Connection, Greeted
from groupcomm.transport.resources import start_thread
from groupcomm.transport.routing.routes import AnyDial

_DIAL_SECONDS, _POLL_MS = 1.5, 10
_PROBE_SECONDS = 0.1
_CHUNK_BYTES, _MOST_CHUNKS = 2 << 20, 32
# A sample of traffic needs this many bytes, or else this much time, to outlast a burst.
_SAMPLE_BYTES, _SAMPLE_SECONDS = 1 << 20, 0.25
_CALL_BYTES = 32 << 10  # smaller calls show a link's latency, and not its rate
_SAMPLES = 5

Dialler = Callable[[m.Member, int, bytes], AnyDial]


def answer_probe(greeted: Greeted, connection: Connection) -> None:
    """Send zeros, on a thread, until the other end has had enough."""

    def send() -> None:
        with contextlib.closing(connection), contextlib.suppress(OSError):
            greeted.answer()
            connection.socket.settimeout(_DIAL_SECONDS)
            zeros = bytes(_CHUNK_BYTES)
            for _ in range(_MOST_CHUNKS):
                connection.socket.sendall(zeros)

    try:
        start_thread("groupcomm-probe", send)
    except CannotContinue:
        connection.close()


def start_probe(dial: Dialler, probe: m.Probe, post: Callable[[m.Measured], None]) -> None:
    """Measure a link on a thread and report to the driver, which copes if no report comes."""
    with contextlib.suppress(CannotContinue):
        start_thread("groupcomm-probe", partial(_probe, dial, probe, post))


def _probe(start: Dialler, probe: m.Probe, post: Callable[[m.Measured], None]) -> None:
    rate, deadline = 0.0, time.monotonic() + _DIAL_SECONDS
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        dial = stack.enter_context(contextlib.closing(start(probe.peer, PROBE, b"")))
        while not (is_open := dial.step()) and time.monotonic() < deadline:
            poll = select.poll()
            for wanted in dial.polls():
                poll.register(*wanted)
            poll.poll(_POLL_MS)
        if is_open:
            stack.callback(dial.connection.close, reset=True)
            rate = _time_stream(dial.connection.socket)
    post(m.Measured(probe.number, rate))


def _time_stream(link: socket.socket) -> float:
    """Return the rate at which data arrives on the link, in bytes a second.

    Each sample counts from the start, so a pause of this thread can only lower it. Each read takes
    a whole chunk, since the thread may then wait long for the GIL.
    """
    link.setblocking(True)
    buffer, started, count, best = bytearray(_CHUNK_BYTES), time.monotonic(), 0, 0.0
    while best < FAST and (rest := started + _PROBE_SECONDS - time.monotonic()) > 0:
        link.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(rest * 1e6) + 1)
        )
        with contextlib.suppress(BlockingIOError):
            count += (more := link.recv_into(buffer, 0, socket.MSG_WAITALL))
            if not more:
                break
        best = max(best, max(count, 1) / (time.monotonic() - started))
    return best


class TrafficMeter:
    """Takes samples of the rate at which real traffic has moved to one peer."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._link: socket.socket | None = None
        self._start = 0, 0.0, 0

    @property
    def rate(self) -> float:
        """The best of the last samples, each of which can only understate the link."""
        return max(self._samples, default=0.0)

    def read(self, link: socket.socket, calls: int) -> bool:
        """Take a sample, and return whether `rate` is new and reliable. `calls` is a total."""
        now = *liveness.progress(link), calls
        if link is not self._link:
            self._link, self._start = link, now
            self._samples.clear()
        nbytes, seconds, made = (new - old for new, old in zip(now, self._start, strict=True))
        if seconds <= 0 or (nbytes < _SAMPLE_BYTES and seconds < _SAMPLE_SECONDS):
            return False
        self._start = now
        if is_bulk := nbytes >= _CALL_BYTES * max(made, 1):
            self._samples.append(nbytes / seconds)
        return is_bulk and len(self._samples) == _SAMPLES
