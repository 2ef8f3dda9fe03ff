"""A task's connection to one driver, which is replaced when its address or route changes."""

import socket
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from groupcomm.interruptions import CannotContinue
from groupcomm.transport.addresses import Address
from groupcomm.transport.control.dealer import Dealer, HandshakeDiagnosis, new_identity
from groupcomm.transport.control.driver_routes import DriverRoutes
from groupcomm.transport.keys import Keys
from groupcomm.transport.resources import start_thread

_LOOKUP_SECONDS = 1.0


class DriverConnection:
    """Owns the current `Dealer`. `on_found` is called on another thread after each name lookup."""

    def __init__(
        self,
        context: zmq.Context[Any],
        name: Address,
        keys: Keys | None,
        relays: Callable[[], Mapping[str, Address]],
        on_found: Callable[[], None],
    ) -> None:
        self._context, self.name, self._keys, self._on_found = context, name, keys, on_found
        self.dealer: Dealer | None = None
        self.diagnosis = HandshakeDiagnosis(name, keys)
        self.has_failed = False  # an attempt to connect has failed since the last success
        self.is_absent = False  # its name is unknown, or its host refuses the connection
        self._routes = DriverRoutes(context, name, keys, relays)
        self._identity, self._former = new_identity(), list[socket.socket]()
        self._moves = 0
        self._found: Address | None = None
        self._next_lookup = 0.0

    @property
    def address(self) -> Address:
        """Where the driver was last found."""
        return self._routes.driver

    def open(self, address: Address) -> None:
        """Dial the driver at this newly resolved address."""
        self._routes.close()
        self._routes.driver, self.diagnosis = address, HandshakeDiagnosis(address, self._keys)
        self._dial(address, "")

    def look(self, now: float, *, answers: bool, may_relay: bool, must_know: bool) -> bool:
        """Switch to another address or route if this one fails. Returns whether it switched.

        With `must_know`, also find out whether a driver that does not answer `is_absent`.
        """
        dealer, found, self._found = self.dealer, self._found, None
        if answers and dealer and dealer.is_up and not dealer.relay and not dealer.is_silent():
            self._routes.close()
            return False
        if found and (not dealer or found != self.address):
            self.open(found)
        elif dealer and dealer.relay and not may_relay:
            self._dial(self.address, "")
        elif dealer and not self.address.is_loopback:
            better = self._routes.find_better(dealer, now, may_relay=may_relay)
            if better:
                self._dial(*better)
        is_dialling = dealer and not (dealer.is_up or dealer.relay or self.has_failed)
        if now >= self._next_lookup and not is_dialling:
            self._start_lookup(now, must_know and self.has_failed)
        return self.dealer is not dealer

    def release_former(self) -> None:
        """Close the earlier connections, now that the driver knows the new one."""
        while self._former:
            self._former.pop().close()

    def close(self) -> None:
        """Hang up."""
        self._routes.close()
        if self.dealer:
            self.dealer.close()
        self.release_former()

    def _dial(self, address: Address, relay: str) -> None:
        """Replace the dealer. The old socket stays open, since its end would look like a death."""
        if self.dealer:
            self._former += filter(None, [self.dealer.duplicate()])
            self.dealer.close()
            self._moves += 1
        self.dealer = Dealer(self._context, address, self._keys, self._identity, relay, self._moves)

    def _start_lookup(self, now: float, probes: bool) -> None:
        def look_up() -> None:
            is_absent = False
            try:
                self._found = found = self.name.resolve()
                if probes:
                    socket.create_connection(found, 1.0).close()
            except OSError as error:
                # A name server that does not answer may be across a partition, like the driver.
                is_unknown = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
                is_absent = is_unknown or isinstance(error, ConnectionRefusedError)
            self.is_absent, self._next_lookup = is_absent, now + _LOOKUP_SECONDS
            self._on_found()

        self._next_lookup = float("inf")  # a name server may take long to answer
        try:
            start_thread("groupcomm-lookup", look_up)
        except CannotContinue:
            self._next_lookup = now + _LOOKUP_SECONDS
