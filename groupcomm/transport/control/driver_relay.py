"""Passes on to the driver the ZeroMQ connections of members that cannot reach it themselves."""

import contextlib
import socket
from collections.abc import Callable

from groupcomm.transport import liveness
from groupcomm.transport.addresses import Address
from groupcomm.transport.links.handshake import Connection, Steps, connect, prepared
from groupcomm.transport.links.listener import Listener
from groupcomm.transport.routing.relay import Relay


class DriverRelay:
    """Forwards such connections unauthenticated, since the driver's own handshake is end to end."""

    def __init__(
        self,
        listener: Listener,
        driver: Callable[[], Address],
        is_direct: Callable[[], bool],
        patience: Callable[[], float],
    ) -> None:
        self._patience = patience
        self.relay = Relay()
        self._listener, self._driver, self._is_direct = listener, driver, is_direct
        listener.on_zeromq = self._receive

    def _receive(self, member: Connection) -> None:
        with contextlib.ExitStack() as on_error, contextlib.suppress(OSError):
            on_error.callback(member.close)
            if self._is_direct() and not self.relay.is_full:
                address = self._driver()
                driver = Connection(prepared(socket.socket(address.family)))
                self._listener.adopt(driver, self._splice(member, driver, address))
                on_error.pop_all()

    def _splice(self, member: Connection, driver: Connection, address: Address) -> Steps:
        with contextlib.ExitStack() as on_error:
            on_error.callback(member.close)
            yield from connect(driver, address)
            for end in (member, driver):
                liveness.keep_alive(end.socket, self._patience())
            on_error.pop_all()
        # A stalled connection is not reset, because the driver would take that for a death.
        return lambda: self.relay.splice(member, driver)
