"""Which members a task tries as relays to its driver."""

from types import SimpleNamespace
from unittest.mock import Mock

from groupcomm.transport.addresses import Address
from groupcomm.transport.control import driver_routes


def test_the_last_relay_is_tried_in_every_turn_and_the_others_in_some(monkeypatch):
    tried = []

    def dial(context, address, keys, identity, relay):
        tried[-1].add(relay)
        return Mock(is_up=False, monitor=SimpleNamespace(poll=bool))

    monkeypatch.setattr(driver_routes, "Dealer", dial)
    relays = {f"w{i}": Address("127.0.0.1", i) for i in range(1, 31)}
    routes = driver_routes.DriverRoutes(None, Address("127.0.0.1", 100), None, lambda: relays)
    for second in range(10):
        tried.append(set())
        assert not routes.find_better(Mock(is_up=False, relay="w7"), second, may_relay=True)
    assert all("w7" in turn for turn in tried)
    assert set().union(*tried) == {"", *relays}
