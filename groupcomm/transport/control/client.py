"""A task's link to its drivers: a ZeroMQ DEALER for each, served by a thread of their own.

ZeroMQ answers the drivers' heartbeats without Python, so a task that holds the GIL stays alive.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import zmq

from groupcomm.log import log, warn_once
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.task.follower import Follower
from groupcomm.transport.addresses import Address
from groupcomm.transport.control.dealer import FAILED_HANDSHAKE, encode
from groupcomm.transport.control.driver_connection import DriverConnection
from groupcomm.transport.control.driver_routes import LOOK_SECONDS
from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.keys import Keys
from groupcomm.transport.resources import start_thread

_TICK_SECONDS = 1.0
_LEAST_SILENCE_SECONDS = 0.75  # more than the time between two pings
_REDIAL_SECONDS = 1.0
_LINGER_MS = 100  # how long closing may wait to send what is queued


class ControlLink:
    """Runs a task's control thread. `known` has the drivers' addresses that are resolved."""

    def __init__(
        self, drivers: Sequence[Address], known: Mapping[Address, Address], keys: Keys | None
    ) -> None:
        self._drivers, self._known, self._keys = drivers, known, keys
        self._next_tick = self._next_look = 0.0
        self._outbox: deque[m.ToDriver] = deque()
        self._wakeup = Wakeup()
        self._connections: list[DriverConnection] = []
        self._up: set[int] = set()  # as the follower was last told
        self._absent: set[int] = set()
        self._redialling: dict[int, float] = {}  # until when
        self.relays: Callable[[], Mapping[str, Address]] = dict  # members that might relay for it
        self._stopping = False
        self._ringing = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def driver(self) -> Address:
        """Where the driver that the task follows was last found."""
        return self._connections[self._follower.current].address

    def post(self, message: m.ToDriver) -> None:
        """Queue a message, from any thread or a signal handler. With no driver, it is dropped."""
        self._outbox.append(message)
        if threading.current_thread() is not self._thread:
            self._wakeup.ring()

    def send(self, index: int, message: m.ToDriver) -> None:
        """Send a message to one driver. Only the control thread may call this."""
        if (dealer := self._connections[index].dealer) and dealer.is_up:
            if isinstance(message, m.Hello):
                message = replace(message, relay=dealer.relay)
            dealer.socket.send(encode(message))

    def start(
        self,
        follower: Follower,
        on_news: Callable[[m.ToTask | None], None],
        vitals: Callable[[], m.Vitals],
    ) -> None:
        self._follower, self._state = follower, follower.state
        self._on_news, self._vitals = on_news, vitals
        self._thread = start_thread("groupcomm-control", self._serve)

    def close(self) -> None:
        with self._ringing:
            self._stopping = True
        self._wakeup.ring()
        if self._thread:
            self._thread.join()
        self._wakeup.close()

    def _serve(self) -> None:
        try:
            self._talk()
        except BaseException as error:
            # The connection is closed, so the others heal. This task must not wait for them.
            ending = m.Dismissed("broken", f"its link to the driver failed: {error!r}")
            log.error(f"task {self._state.task} is out: {ending.reason}")
            self._state.connected = False
            self._state.receive(ending)
            self._on_news(ending)

    def _talk(self) -> None:
        with zmq.Context() as context, contextlib.ExitStack() as stack:
            for name in self._drivers:
                settings = name, self._keys, lambda: self.relays(), self._look_soon
                self._connections.append(connection := DriverConnection(context, *settings))
                stack.callback(connection.close)
                if name in self._known:
                    connection.open(self._known[name])
            while not self._stopping:
                rest = min(self._next_tick, self._next_look) - time.monotonic()
                self._turn(self._poll(max(0, math.ceil(1000 * rest))))
            self._follower.quit()
            for dealer in filter(None, (each.dealer for each in self._connections)):
                dealer.socket.linger = _LINGER_MS * dealer.is_up

    def _look_soon(self) -> None:
        with self._ringing:
            if not self._stopping:
                self._next_look = 0.0
                self._wakeup.ring()

    def _poll(self, milliseconds: int) -> dict[Any, int]:
        dealers = filter(None, (connection.dealer for connection in self._connections))
        sources = [self._wakeup.fileno(), *(s for d in dealers for s in (d.socket, d.monitor))]
        return dict(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], milliseconds))

    def _turn(self, ready: dict[Any, int]) -> None:
        if self._wakeup.fileno() in ready:
            self._wakeup.clear()
        for index, connection in enumerate(self._connections):
            if (dealer := connection.dealer) and dealer.monitor in ready:
                self._note(index, dealer.next_event())
            elif dealer and dealer.socket in ready:
                self._receive(index, dealer.socket.recv())
        if (now := time.monotonic()) >= self._next_look:
            self._look(now)
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            if not self._state.dismissed:
                self._outbox.append(self._vitals())
        while self._outbox:
            self._follower.send(self._outbox.popleft())

    def _receive(self, index: int, data: bytes) -> None:
        connection, follower = self._connections[index], self._follower
        try:
            message = codec.decode(data)
        except codec.Garbled as error:
            warn_once(f"what answers at {connection.name} does not speak this protocol: {error}")
            return
        if index not in self._up and connection.dealer and connection.dealer.is_up:
            self._set_up(index)
        patience = follower.heartbeat_timeout
        is_taken = follower.receive(index, message)
        if follower.heartbeat_timeout != patience:
            for each in self._connections:
                self._limit_silence(each)
        if isinstance(message, m.Pending | m.Service):  # one of them answers each hello
            connection.release_former()
        self._on_news(message if is_taken else None)

    def _note(self, index: int, event: int) -> None:
        connection = self._connections[index]
        if event == zmq.EVENT_CONNECTED:
            self._limit_silence(connection)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._set_up(index)
        elif event == zmq.EVENT_CLOSED:
            connection.has_failed = True
            if self._next_look == math.inf:
                self._next_look = 0.0
        elif event & FAILED_HANDSHAKE:
            connection.has_failed = True
            self._explain_refusal(connection, event)
        else:
            self._set_down(index)
        self._on_news(None)

    def _explain_refusal(self, connection: DriverConnection, event: int) -> None:
        is_relayed = connection.dealer and connection.dealer.relay
        cause = "" if is_relayed else connection.diagnosis.explain(event)
        if cause and self._state.welcome:
            warn_once(cause)  # the group may well go on without that driver
        elif cause:
            self._state.receive(m.Dismissed("unauthenticated", cause))

    def _set_up(self, index: int) -> None:
        connection = self._connections[index]
        connection.has_failed = connection.is_absent = False
        self._up.add(index)
        self._absent.discard(index)
        self._redialling.pop(index, None)
        if index == self._follower.current:
            self._next_tick = 0.0
            self._outbox.clear()
        self._follower.connected(index)

    def _set_down(self, index: int) -> None:
        self._up.discard(index)
        self._redialling.pop(index, None)
        self._follower.disconnected(index, is_absent=index in self._absent)

    def _look(self, now: float) -> None:
        """Check each connection, and replace or report those that have failed."""
        state, follower, connections = self._state, self._follower, self._connections
        is_sure = len(connections) == len(self._up) == 1 and self.driver.is_loopback
        self._next_look = math.inf if is_sure else now + LOOK_SECONDS
        was_dismissed = state.dismissed
        for index, connection in enumerate(connections):
            may_relay = index == follower.current and bool(state.welcome)
            must_know = len(connections) > 1 and not state.welcome
            options = {"answers": index in self._up, "may_relay": may_relay, "must_know": must_know}
            if not state.dismissed and connection.look(now, **options):
                self._redialling[index] = now + _REDIAL_SECONDS
            has_gone, is_connected = (
                self._has_gone(index, now),
                connection.dealer and connection.dealer.is_up,
            )
            if index in self._up:
                if has_gone:
                    self._set_down(index)
            elif is_connected and not has_gone:  # a frozen driver has resumed
                self._set_up(index)
            elif connection.is_absent != (index in self._absent):
                self._absent ^= {index}
                self._set_down(index)
        follower.tick()
        self._note_relay()
        if state.dismissed is not was_dismissed:
            self._on_news(state.dismissed)

    def _has_gone(self, index: int, now: float) -> bool:
        """Whether a driver is unreachable. On a list, one that is connected but silent is too."""
        dealer, patience = self._connections[index].dealer, self._follower.heartbeat_timeout
        if not (dealer and dealer.is_up):
            return now >= self._redialling.get(index, 0.0)
        has_choice = len(self._connections) > 1 and patience
        return bool(has_choice) and dealer.quiet_seconds() > max(patience, _LEAST_SILENCE_SECONDS)

    def _note_relay(self) -> None:
        dealer, state = self._connections[self._follower.current].dealer, self._state
        if dealer and dealer.relay != state.relay:
            way = f"through {dealer.relay}" if dealer.relay else "directly again"
            log.warning(f"{state.task} reaches the driver {way}")
            state.relay = dealer.relay

    def _limit_silence(self, connection: DriverConnection) -> None:
        """Time a partitioned connection out, later than the driver does, so that it redials."""
        if connection.dealer and (patience := self._follower.heartbeat_timeout):
            connection.dealer.limit_silence(1.5 * patience)
