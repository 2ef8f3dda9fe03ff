"""One ZeroMQ connection to the driver, direct or through a member, and what is known of it."""

import contextlib
import os
import secrets
import socket
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from groupcomm.config.limits import MAX_CONTROL_BYTES
from groupcomm.config.units import show_bytes
from groupcomm.errors import ConfigError
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.transport import liveness
from groupcomm.transport.addresses import Address
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.keys import Keys

FAILED_HANDSHAKE = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_FAILURES = FAILED_HANDSHAKE | zmq.EVENT_CLOSED  # which ends an attempt to connect
_ZMTP_SIGNATURE = b"\xff" + bytes(8) + b"\x7f\x03"
_FAILURES_TO_BE_SURE = 3
_ENCRYPTION_BYTES = 64  # what CURVE adds to a message, at most
_IDENTITY_BYTES, _MOVES_BYTES = 24, 8
_NEVER_MS = 2**31 - 1
_RELAY_SILENCE_MS = 2000


def new_identity() -> bytes:
    """Return a name for a session, which is one attempt of one task to join."""
    return secrets.token_hex(_IDENTITY_BYTES // 2).encode()


def identity_in(routing_id: bytes) -> bytes:
    """Return the session's identity, without the count of route changes that may follow it."""
    has_moved = len(routing_id) == _IDENTITY_BYTES + _MOVES_BYTES
    return routing_id[:_IDENTITY_BYTES] if has_moved else routing_id


def encode(message: m.ToDriver) -> bytes:
    """Encode a message. A too large one raises `ConfigError`, as the driver would just hang up."""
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


class HandshakeDiagnosis:
    """Works out whether a failed handshake means a wrong secret, which ZeroMQ does not say.

    Handshakes also fail at a proxy with no driver behind it, and at a driver that is exiting.
    """

    def __init__(self, driver: Address, keys: Keys | None) -> None:
        self._driver, self._keys, self._failures = driver, keys, 0

    def explain(self, event: int) -> str:
        """Return why the handshake failed, or an empty string if that is not yet certain."""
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
        """Return the security mechanism in the driver's ZeroMQ greeting, if one comes."""
        with contextlib.suppress(OSError), socket.create_connection(self._driver, 1.0) as probe:
            probe.sendall(_ZMTP_SIGNATURE)
            with probe.makefile("rb") as greeting:
                return greeting.read(32)[12:].rstrip(b"\0")
        return b""


class _Descriptor:
    """ZeroMQ's own socket, which a forked child must close."""

    number: int | None = None

    def close(self) -> None:
        if self.number is not None:
            os.close(self.number)


class Dealer:
    """A DEALER socket that keeps dialling `address` until it is closed.

    `relay` names the member at that address, if it is not the driver's. `moves` counts the earlier
    dealers of this identity.
    """

    def __init__(
        self,
        context: zmq.Context[Any],
        address: Address,
        keys: Keys | None,
        identity: bytes,
        relay: str = "",
        moves: int = 0,
    ) -> None:
        self.address, self.relay, self.is_up = address, relay, False
        self._descriptor = close_on_fork(_Descriptor())
        self.socket = dealer = context.socket(zmq.DEALER)
        dealer.routing_id = identity + moves.to_bytes(_MOVES_BYTES) if moves else identity
        dealer.linger = dealer.sndhwm = dealer.rcvhwm = 0
        dealer.ipv6 = address.family == socket.AF_INET6
        dealer.connect_timeout = 1000
        if keys:
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
            dealer.curve_serverkey = keys.driver_public
        # Pings make the kernel notice a vanished driver. A frozen one must not be hung up on: when
        # it woke, it would take the closed connection for this task's death. It expects that of a
        # relayed connection, whose relay may be the frozen one.
        dealer.heartbeat_ivl = 500
        dealer.heartbeat_timeout = _RELAY_SILENCE_MS if relay else _NEVER_MS
        if relay:  # never reconnect, as the relay may still deliver on the old connection
            dealer.handshake_ivl, dealer.reconnect_ivl = _RELAY_SILENCE_MS, _NEVER_MS // 2
        self.monitor = dealer.get_monitor_socket(_EVENTS | _FAILURES)
        dealer.connect(str(address))
        if moves:  # the driver must learn of the move even if this task then holds the GIL
            with contextlib.suppress(zmq.Again):
                dealer.send(b"", zmq.DONTWAIT)

    def next_event(self) -> int:
        """Return what has happened to the connection. The monitor must be readable."""
        event = recv_monitor_message(self.monitor)
        if event["event"] == zmq.EVENT_CONNECTED:
            self._descriptor.number = int(event["value"])
        elif event["event"] == zmq.EVENT_DISCONNECTED:
            self._descriptor.number, self.is_up = None, False
        elif event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.is_up = True
        return int(event["event"])

    def duplicate(self) -> socket.socket | None:
        """Return a duplicate of the TCP socket. The connection stays open until it is closed."""
        with contextlib.suppress(OSError):
            if (number := self._descriptor.number) is not None:
                return close_on_fork(socket.fromfd(number, self.address.family, socket.SOCK_STREAM))
        return None

    def is_silent(self) -> bool:
        """Whether a packet has gone unacknowledged by the other end's kernel."""
        with contextlib.suppress(OSError), self.duplicate() or contextlib.nullcontext() as link:
            return bool(link and liveness.unanswered_seconds(link, tries=1))
        return False

    def quiet_seconds(self) -> float:
        """Return the time since data last arrived. A running driver always answers pings."""
        with contextlib.suppress(OSError), self.duplicate() or contextlib.nullcontext() as link:
            return liveness.quiet_seconds(link) if link else 0.0
        return 0.0

    def limit_silence(self, seconds: float) -> None:
        """Have the kernel give the connection up after this long with no answer."""
        with contextlib.suppress(OSError), self.duplicate() or contextlib.nullcontext() as link:
            if link and hasattr(socket, "TCP_USER_TIMEOUT"):
                milliseconds = min(int(1000 * seconds), _NEVER_MS)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def close(self) -> None:
        """Hang up."""
        self._descriptor.number = None
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()
