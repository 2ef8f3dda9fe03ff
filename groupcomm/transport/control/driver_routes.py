"""Looks for another way to the driver while a task's connection is silent, broken or relayed.

Trial connections have identities of their own, so they cannot disturb the task's session.
"""

import random
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from groupcomm.transport.addresses import Address
from groupcomm.transport.control.dealer import Dealer, new_identity
from groupcomm.transport.keys import Keys

LOOK_SECONDS = 0.125
_DIRECT = ""
_RELAYS_AT_ONCE = 3
_RELAY_SECONDS = 1.0  # after which others are tried


class DriverRoutes:
    """Tries routes to the driver in parallel. `relays` returns each candidate's address."""

    def __init__(
        self,
        context: zmq.Context[Any],
        driver: Address,
        keys: Keys | None,
        relays: Callable[[], Mapping[str, Address]],
    ) -> None:
        self._context, self.driver, self._keys, self._relays = context, driver, keys, relays
        self._trials: dict[str, Dealer] = {}
        self._untried: list[str] = []
        self._next_relays = 0.0

    def find_better(
        self, current: Dealer, now: float, *, may_relay: bool
    ) -> tuple[Address, str] | None:
        """Return the address and the relay to change to, if any. Call it every `LOOK_SECONDS`."""
        works = current.is_up and not current.is_silent()
        if works and not current.relay:
            self.close()
            return None
        for route, trial in sorted(self._trials.items()):
            while trial.monitor.poll(0):
                trial.next_event()
            if trial.is_up and not (works and route):
                self.close()
                return trial.address, route
        # A broken connection dials again by itself, if it is direct.
        if not (current.is_up or current.relay):
            self._drop([_DIRECT])
        elif _DIRECT not in self._trials:
            self._try(_DIRECT, self.driver)
        if works or not may_relay or now >= self._next_relays:
            self._drop([route for route in self._trials if route])
        if may_relay and not works and now >= self._next_relays:
            self._next_relays, relays = now + _RELAY_SECONDS, self._relays()
            self._untried = self._untried or random.Random().sample([*relays], len(relays))
            names, self._untried = self._untried[:_RELAYS_AT_ONCE], self._untried[_RELAYS_AT_ONCE:]
            for name in relays.keys() & {*names, current.relay}:  # it may be the only one
                self._try(name, relays[name])
        return None

    def close(self) -> None:
        """End all trials."""
        self._drop(list(self._trials))
        self._next_relays = 0.0

    def _try(self, route: str, address: Address) -> None:
        self._trials[route] = Dealer(self._context, address, self._keys, new_identity(), route)

    def _drop(self, routes: list[str]) -> None:
        for route in routes:
            if trial := self._trials.pop(route, None):
                trial.close()
