"""The order in which a dial tries its routes, on a clock that the test moves."""

import socket
from contextlib import closing
from types import SimpleNamespace

from groupcomm.protocol.messages import Contact, Meet, Member, View
from groupcomm.transport.links.listener import Endpoint
from groupcomm.transport.routing import routes
from groupcomm.transport.routing.meetings import Meetings


def test_a_peer_that_answers_late_has_a_whole_turn_to_dial_back(monkeypatch):
    now, asked = 100.0, []
    monkeypatch.setattr(routes, "time", SimpleNamespace(monotonic=lambda: now))
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        own, peer, third = members = tuple(
            Member(name, 1, Contact(*refusing.getsockname(), machine=name)) for name in "abc"
        )
        endpoint = Endpoint("127.0.0.1", range(1), "", "", None)
        listener = SimpleNamespace(contact=own.contact, is_local=lambda _: False, handlers={})
        meetings = Meetings(endpoint, listener, asked.append, lambda: None)
        dialler = routes.Routes(own.name, endpoint, listener, meetings)
        dialler.view = lambda: View("group", members=members)

        with closing(meetings), closing(dialler.dial(peer, 1, b"")) as dial:

            def places_after(seconds):
                nonlocal now
                now += seconds
                assert not dial.step()
                return [meet.at for meet in asked]

            assert places_after(0.4) == [own.name]
            assert places_after(1) == [own.name]
            meetings.hear(Meet(peer.name, asked[0].ticket))
            assert places_after(0.1) == [own.name]
            assert places_after(0.4) == [own.name, third.name]
