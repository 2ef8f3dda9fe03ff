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
_LAST_WORD_MS = 100  # how long closing may wait to send what is queued


class ControlLink:
    """`known` has the address of each driver whose name has been looked up already."""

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
        """From any thread, or a signal handler. Dropped if the driver is out of reach."""
        self._outbox.append(message)
        if threading.current_thread() is not self._thread:
            self._wakeup.ring()

    def send(self, place: int, message: m.ToDriver) -> None:
        """For the follower, on the control thread."""
        if (dealer := self._connections[place].dealer) and dealer.is_up:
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
                dealer.socket.linger = _LAST_WORD_MS * dealer.is_up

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
        for place, connection in enumerate(self._connections):
            if (dealer := connection.dealer) and dealer.monitor in ready:
                self._note(place, dealer.next_event())
            elif dealer and dealer.socket in ready:
                self._receive(place, dealer.socket.recv())
        if (now := time.monotonic()) >= self._next_look:
            self._look(now)
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            if not self._state.dismissed:
                self._outbox.append(self._vitals())
        while self._outbox:
            self._follower.send(self._outbox.popleft())

    def _receive(self, place: int, data: bytes) -> None:
        connection, follower = self._connections[place], self._follower
        try:
            message = codec.decode(data)
        except codec.Garbled as error:
            warn_once(f"what answers at {connection.name} does not speak this protocol: {error}")
            return
        if place not in self._up and connection.dealer and connection.dealer.is_up:
            self._set_up(place)
        patience = follower.heartbeat_timeout
        is_taken = follower.receive(place, message)
        if follower.heartbeat_timeout != patience:
            for each in self._connections:
                self._limit_silence(each)
        if isinstance(message, m.Pending | m.Service):  # one of them answers each hello
            connection.release_former()
        self._on_news(message if is_taken else None)

    def _note(self, place: int, event: int) -> None:
        connection = self._connections[place]
        if event == zmq.EVENT_CONNECTED:
            self._limit_silence(connection)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._set_up(place)
        elif event == zmq.EVENT_CLOSED:
            connection.has_failed = True
            if self._next_look == math.inf:
                self._next_look = 0.0
        elif event & FAILED_HANDSHAKE:
            connection.has_failed = True
            self._explain_refusal(connection, event)
        else:
            self._set_down(place)
        self._on_news(None)

    def _explain_refusal(self, connection: DriverConnection, event: int) -> None:
        is_relayed = connection.dealer and connection.dealer.relay
        cause = "" if is_relayed else connection.doubts.explain(event)
        if cause and self._state.welcome:
            warn_once(cause)  # the group may well go on without that driver
        elif cause:
            self._state.receive(m.Dismissed("unauthenticated", cause))

    def _set_up(self, place: int) -> None:
        connection = self._connections[place]
        connection.has_failed = connection.is_absent = False
        self._up.add(place)
        self._absent.discard(place)
        self._redialling.pop(place, None)
        if place == self._follower.current:
            self._next_tick = 0.0
            self._outbox.clear()
        self._follower.connected(place)

    def _set_down(self, place: int) -> None:
        self._up.discard(place)
        self._redialling.pop(place, None)
        self._follower.disconnected(place, is_absent=place in self._absent)

    def _look(self, now: float) -> None:
        state, follower, connections = self._state, self._follower, self._connections
        is_sure = len(connections) == len(self._up) == 1 and self.driver.is_loopback
        self._next_look = math.inf if is_sure else now + LOOK_SECONDS
        was_dismissed = state.dismissed
        for place, connection in enumerate(connections):
            may_relay = place == follower.current and bool(state.welcome)
            must_know = len(connections) > 1 and not state.welcome
            options = {"answers": place in self._up, "may_relay": may_relay, "must_know": must_know}
            if not state.dismissed and connection.look(now, **options):
                self._redialling[place] = now + _REDIAL_SECONDS
            has_gone, is_connected = (
                self._has_gone(place, now),
                connection.dealer and connection.dealer.is_up,
            )
            if place in self._up:
                if has_gone:
                    self._set_down(place)
            elif is_connected and not has_gone:  # it has woken, and may have nothing to say
                self._set_up(place)
            elif connection.is_absent != (place in self._absent):
                self._absent ^= {place}
                self._set_down(place)
        follower.tick()
        self._note_relay()
        if state.dismissed is not was_dismissed:
            self._on_news(state.dismissed)

    def _has_gone(self, place: int, now: float) -> bool:
        """A task with a list gives a silent driver up, but does not hang up on it."""
        dealer, patience = self._connections[place].dealer, self._follower.heartbeat_timeout
        if not (dealer and dealer.is_up):
            return now >= self._redialling.get(place, 0.0)
        has_choice = len(self._connections) > 1 and patience
        return bool(has_choice) and dealer.quiet_seconds() > max(patience, _LEAST_SILENCE_SECONDS)

    def _note_relay(self) -> None:
        dealer, state = self._connections[self._follower.current].dealer, self._state
        if dealer and dealer.relay != state.relay:
            way = f"through {dealer.relay}" if dealer.relay else "directly again"
            log.warning(f"{state.task} reaches the driver {way}")
            state.relay = dealer.relay

    def _limit_silence(self, connection: DriverConnection) -> None:
        """Across a partition, give up after the driver has, and dial again without backing off."""
        if connection.dealer and (patience := self._follower.heartbeat_timeout):
            connection.dealer.limit_silence(1.5 * patience)
