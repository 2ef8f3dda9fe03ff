"""A task's link to the driver: a ZeroMQ DEALER, served by a thread of its own.

ZeroMQ answers the driver's heartbeats without Python, so a task that holds the GIL stays alive.
"""

import contextlib
import json
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import zmq

from groupcomm.config.limits import MAX_CONTROL_BYTES
from groupcomm.config.units import show_bytes
from groupcomm.errors import AuthenticationError, ConfigError, DriverUnavailable
from groupcomm.log import log, warn_once
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.commit_state import CommitState
from groupcomm.transport.addresses import Address
from groupcomm.transport.dealer import FAILED_HANDSHAKE, Dealer, new_identity
from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.driver_routes import LOOK_SECONDS, DriverRoutes
from groupcomm.transport.keys import Keys
from groupcomm.transport.resources import start_thread

_TICK_SECONDS = 1.0
_ZMTP_SIGNATURE = b"\xff" + bytes(8) + b"\x7f\x03"
_FAILURES_TO_BE_SURE = 3
_ENCRYPTION_BYTES = 64  # what CURVE adds to a message, at most


def _encode(message: m.ToDriver) -> bytes:
    """The driver would hang up on a message past its limit, and could not say why."""
    try:
        data = codec.encode(message)
    except ValueError as error:
        raise ConfigError(
            f"a name is not UTF-8 text, or a number is too large, for the driver: {error}"
        ) from error
    if len(data) > MAX_CONTROL_BYTES - _ENCRYPTION_BYTES:
        raise ConfigError(
            f"a message to the driver can have at most {show_bytes(MAX_CONTROL_BYTES)}, "
            f"and this one has {show_bytes(len(data))}"
        )
    return data


class _Doubts:
    """Whether a failed handshake means a wrong secret. ZeroMQ does not say.

    A proxy with no driver behind it fails handshakes too. So does a driver that is just dying.
    """

    def __init__(self, driver: Address, keys: Keys | None) -> None:
        self._driver, self._keys, self._failures = driver, keys, 0

    def explain(self, event: int) -> str:
        mechanism, driver = self._mechanism(), f"the driver at {self._driver}"
        self._failures = self._failures + 1 if mechanism else 0
        if mechanism == b"CURVE" and not self._keys:
            return f"{driver} needs a secret: set GROUPCOMM_SECRET"
        if mechanism == b"NULL" and self._keys:
            return f"{driver} has no secret, and one is set here: give it the same, or unset it"
        sure = (
            self._failures >= _FAILURES_TO_BE_SURE or event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        )
        return f"the secret is not that of {driver}" if mechanism == b"CURVE" and sure else ""

    def _mechanism(self) -> bytes:
        """As ZeroMQ's greeting names it."""
        with contextlib.suppress(OSError), socket.create_connection(self._driver, 1.0) as probe:
            probe.sendall(_ZMTP_SIGNATURE)
            with probe.makefile("rb") as greeting:
                return greeting.read(32)[12:].rstrip(b"\0")
        return b""


class ControlLink:
    def __init__(self, driver: Address, keys: Keys | None) -> None:
        self._driver, self._keys, self._doubts = driver, keys, _Doubts(driver, keys)
        self._next_tick = 0.0
        self._outbox: deque[m.ToDriver] = deque()
        self._wakeup = Wakeup()
        self._identity, self._former = new_identity(), list[socket.socket]()
        self.relays: Callable[[], Mapping[str, Address]] = dict  # members that might relay for it
        self._stopping = False
        self._thread: threading.Thread | None = None

    def post(self, message: m.ToDriver) -> None:
        """From any thread, or a signal handler. Dropped if the driver is out of reach."""
        self._outbox.append(message)
        if threading.current_thread() is not self._thread:
            self._wakeup.ring()

    def start(
        self,
        commit_state: CommitState,
        on_news: Callable[[m.ToTask | None], None],
        vitals: Callable[[], m.Vitals],
    ) -> None:
        self._commit_state, self._on_news, self._vitals = commit_state, on_news, vitals
        self._thread = start_thread("groupcomm-control", self._serve)

    def close(self) -> None:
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
            log.error(f"task {self._commit_state.task} is out: {ending.reason}")
            self._commit_state.connected = False
            self._commit_state.receive(ending)
            self._on_news(ending)

    def _talk(self) -> None:
        with zmq.Context() as context, contextlib.ExitStack() as stack:
            self._dealer = Dealer(context, self._driver, self._keys, self._identity)
            stack.callback(self._release_former)
            stack.callback(lambda: self._dealer.close())
            routes = DriverRoutes(context, self._driver, self._keys, lambda: self.relays())
            stack.callback(routes.close)
            next_look = math.inf if self._driver.is_loopback else 0.0
            while not self._stopping:
                rest = min(self._next_tick, next_look) - time.monotonic()
                self._turn(self._poll(max(0, math.ceil(1000 * rest))))
                if (now := time.monotonic()) >= next_look:
                    next_look = now + LOOK_SECONDS
                    if self._commit_state.dismissed or not self._commit_state.welcome:
                        routes.close()
                    elif better := routes.find_better(self._dealer, now):
                        self._change_route(context, *better)

    def _poll(self, milliseconds: int) -> dict[Any, int]:
        sources = self._dealer.socket, self._dealer.monitor, self._wakeup.fileno()
        return dict(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], milliseconds))

    def _change_route(self, context: zmq.Context[Any], address: Address, relay: str) -> None:
        """The old connection stays open until the driver knows the new: its end means a death."""
        self._former += filter(None, [self._dealer.duplicate()])
        self._dealer.close()
        if relay != self._commit_state.relay:
            way = f"through {relay}" if relay else "directly again"
            log.warning(f"{self._commit_state.task} reaches the driver {way}")
        self._commit_state.connected, self._commit_state.relay = False, relay
        self._dealer = Dealer(context, address, self._keys, self._identity, relay)

    def _release_former(self) -> None:
        while self._former:
            self._former.pop().close()

    def _turn(self, ready: dict[Any, int]) -> None:
        dealer = self._dealer
        if self._wakeup.fileno() in ready:
            self._wakeup.clear()
        if dealer.monitor in ready:
            self._note(dealer.next_event())
        elif dealer.socket in ready:
            self._receive(dealer.socket.recv())
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + _TICK_SECONDS
            if not self._commit_state.dismissed:
                self._outbox.append(self._vitals())
        while self._outbox:
            message = self._outbox.popleft()
            if self._commit_state.connected:
                dealer.socket.send(_encode(message))

    def _receive(self, data: bytes) -> None:
        try:
            message = codec.decode(data)
        except codec.Garbled as error:
            warn_once(f"what answers at {self._driver} does not speak this protocol: {error}")
            return
        self._commit_state.receive(message)
        if isinstance(message, m.Welcome):
            self._limit_silence()
        if isinstance(message, m.Pending):  # the driver ends its answer to a hello with this
            self._release_former()
        self._on_news(message)

    def _note(self, event: int) -> None:
        if event == zmq.EVENT_CONNECTED:
            self._limit_silence()
        elif event == zmq.EVENT_DISCONNECTED:
            self._commit_state.connected = False
        elif event & FAILED_HANDSHAKE:
            cause = "" if self._dealer.relay else self._doubts.explain(event)
            if cause and self._commit_state.welcome:
                warn_once(cause)  # the group may well go on without that driver
            elif cause:
                self._commit_state.receive(m.Dismissed("unauthenticated", cause))
        else:
            self._next_tick = 0.0
            self._commit_state.connected = True
            self._outbox.clear()
            self._commit_state.greet()
        self._on_news(None)

    def _limit_silence(self) -> None:
        """Across a partition, give up after the driver has, and dial again without backing off."""
        if welcome := self._commit_state.welcome:
            self._dealer.limit_silence(1.5 * welcome.heartbeat_timeout)


def ask(driver: Address, command: m.Command, timeout: float, keys: Keys | None = None) -> Any:
    """Give the driver one command, and return its answer."""
    try:
        resolved = driver.resolve()
    except OSError as error:
        raise DriverUnavailable(f"no driver at {driver}: {error}") from error
    if keys:
        group = command.group or keys.only_group
        command = replace(command, group=group, credential=keys.command_credential)
    data = _encode(command)
    answer, deadline, doubts = None, time.monotonic() + timeout, _Doubts(resolved, keys)
    with (
        zmq.Context() as context,
        contextlib.closing(Dealer(context, resolved, keys, new_identity())) as dealer,
        contextlib.suppress(codec.Garbled, zmq.Again),
    ):
        dealer.socket.send(data, zmq.DONTWAIT)
        while not answer and (rest := deadline - time.monotonic()) > 0:
            ready, _, _ = zmq.select([dealer.socket, dealer.monitor], [], [], rest)
            if dealer.socket in ready:
                answer = codec.decode(dealer.socket.recv())
            elif ready and (event := dealer.next_event() & FAILED_HANDSHAKE):
                cause = doubts.explain(event)
                answer = m.Answer(error=cause, unauthenticated=True) if cause else None
    if not isinstance(answer, m.Answer):
        raise DriverUnavailable(f"no driver answered at {driver} within {timeout:g} s")
    return read_answer(answer)


def read_answer(answer: m.Answer) -> Any:
    if answer.error:
        raise (AuthenticationError if answer.unauthenticated else ConfigError)(answer.error)
    return json.loads(answer.json)
