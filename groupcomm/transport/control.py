"""A task's link to the driver: a ZeroMQ DEALER, served by a thread of its own.

ZeroMQ answers the driver's heartbeats without Python, so a task that holds the GIL stays alive.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from groupcomm.core import messages as m
from groupcomm.core.ledger import Ledger
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.log import warn_once
from groupcomm.transport.addresses import Address
from groupcomm.transport.descriptors import Bell, close_on_fork
from groupcomm.wire import codec

_NEVER_MS = 2**31 - 1
_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED


def _dealer(context: zmq.Context[Any], driver: Address) -> zmq.Socket[bytes]:
    dealer: zmq.Socket[bytes] = context.socket(zmq.DEALER)
    dealer.routing_id = secrets.token_hex(12).encode()
    dealer.linger = dealer.sndhwm = dealer.rcvhwm = 0
    dealer.ipv6 = driver.family == socket.AF_INET6
    dealer.connect_timeout = 1000
    # Pings make the kernel notice a vanished driver. A frozen one must not be hung up on: when it
    # woke, it would take the closed connection for this task's death.
    dealer.heartbeat_ivl, dealer.heartbeat_timeout = 1000, _NEVER_MS
    return dealer


class _Descriptor:
    """ZeroMQ's own socket, which a forked child must close."""

    number: int | None = None

    def close(self) -> None:
        if self.number is not None:
            os.close(self.number)


class ControlLink:
    def __init__(self, driver: Address) -> None:
        self._driver = driver
        self._outbox: deque[m.ToDriver] = deque()
        self._bell = Bell()
        self._descriptor = close_on_fork(_Descriptor())
        self._stopping = False
        self._thread: threading.Thread | None = None

    def post(self, message: m.ToDriver) -> None:
        """From any thread, or a signal handler. Dropped if the driver is out of reach."""
        self._outbox.append(message)
        if threading.current_thread() is not self._thread:
            self._bell.ring()

    def start(self, ledger: Ledger, on_news: Callable[[m.ToTask | None], None]) -> None:
        self._ledger, self._on_news = ledger, on_news
        self._thread = threading.Thread(target=self._serve, name="groupcomm-control", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._bell.ring()
        if self._thread:
            self._thread.join()
        self._bell.close()

    def _serve(self) -> None:
        with zmq.Context() as context, _dealer(context, self._driver) as dealer:
            with dealer.get_monitor_socket(_EVENTS) as monitor:
                dealer.connect(str(self._driver))
                poller = zmq.Poller()
                for source in (dealer, monitor, self._bell.fileno()):
                    poller.register(source, zmq.POLLIN)
                while not self._stopping:
                    self._turn(dict(poller.poll()), dealer, monitor)
                dealer.disable_monitor()
            self._descriptor.number = None

    def _turn(
        self, ready: dict[Any, int], dealer: zmq.Socket[bytes], monitor: zmq.Socket[bytes]
    ) -> None:
        if self._bell.fileno() in ready:
            self._bell.hush()
        if monitor in ready:
            self._note(recv_monitor_message(monitor))
        elif dealer in ready:
            self._receive(dealer.recv())
        while self._outbox:
            message = self._outbox.popleft()
            if self._ledger.connected:
                dealer.send(codec.encode(message))

    def _receive(self, data: bytes) -> None:
        try:
            message = codec.decode(data)
        except codec.Garbled as error:
            warn_once(f"what answers at {self._driver} does not speak this protocol: {error}")
            return
        self._ledger.receive(message)
        if isinstance(message, m.Welcome):
            self._limit_silence()
        self._on_news(message)

    def _note(self, event: Any) -> None:
        if event["event"] == zmq.EVENT_CONNECTED:
            self._descriptor.number = int(event["value"])
            self._limit_silence()
        elif event["event"] == zmq.EVENT_DISCONNECTED:
            self._descriptor.number, self._ledger.connected = None, False
        else:
            self._ledger.connected = True
            self._outbox.clear()
            self._ledger.greet()
        self._on_news(None)

    def _limit_silence(self) -> None:
        """Across a partition, give up after the driver has, and dial again without backing off."""
        welcome, number = self._ledger.welcome, self._descriptor.number
        if welcome and number is not None and hasattr(socket, "TCP_USER_TIMEOUT"):
            milliseconds = min(int(1500 * welcome.heartbeat_timeout), _NEVER_MS)
            with (
                contextlib.suppress(OSError),
                socket.fromfd(number, self._driver.family, socket.SOCK_STREAM) as link,
            ):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def ask(driver: Address, command: m.Command, timeout: float) -> Any:
    """Give the driver one command, and return its answer."""
    try:
        resolved = driver.resolve()
    except OSError as error:
        raise DriverUnavailable(f"no driver at {driver}: {error}") from error
    with zmq.Context() as context, _dealer(context, resolved) as dealer:
        dealer.connect(str(resolved))
        dealer.send(codec.encode(command))
        answer = None
        with contextlib.suppress(codec.Garbled):
            answer = codec.decode(dealer.recv()) if dealer.poll(int(timeout * 1000)) else None
    if not isinstance(answer, m.Answer):
        raise DriverUnavailable(f"no driver answered at {driver} within {timeout:g} s")
    if answer.error:
        raise ConfigError(answer.error)
    return json.loads(answer.json)
