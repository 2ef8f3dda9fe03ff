"""Connects two tasks when one cannot dial the other, through a listener that both can reach.

The dialler makes a random ticket, and asks the other task, through the driver, to show it at a
*meeting point*. That is the dialler's own listener, or a third member, which relays between the two
connections with that ticket. The usual handshake then runs end to end, so a relay sees no more than
a router does.
"""

import contextlib
import socket
import threading
import time
import zlib
from collections.abc import Callable
from functools import partial

from groupcomm.config.limits import HANDSHAKE_SECONDS, MAX_UNFINISHED_HANDSHAKES
from groupcomm.protocol import messages as m
from groupcomm.transport import liveness
from groupcomm.transport.links.handshake import (
    MEETING,
    Connection,
    Greeted,
    Steps,
    connect,
    greet,
    prepared,
)
from groupcomm.transport.links.listener import Endpoint, Listener
from groupcomm.transport.routing.relay import Relay

TICKET_BYTES = 12  # in a greeting, the sender's `member_tag` follows the ticket
_LONGEST_HANDOVER_SECONDS = 60.0


def member_tag(contact: m.Contact) -> bytes:
    """Return a short id by which a relay recognises a member, whose address NAT may hide."""
    return zlib.crc32(contact.token.encode()).to_bytes(4)


class Invitation:
    """The state of a dialler's request that another task dial a meeting point."""

    is_heard = False  # the other task has said that it is coming
    arrival: Connection | None = None  # if it has come to the dialler's own listener


class Meetings:
    """Handles a task's three roles in meetings: inviter, invitee and meeting point."""

    def __init__(
        self,
        endpoint: Endpoint,
        listener: Listener,
        post: Callable[[m.Meet], None],
        wake: Callable[[], None],
    ) -> None:
        self._endpoint, self._listener, self.post, self._wake = endpoint, listener, post, wake
        self.relay = Relay()
        # Checks the two connections of a relayed link, each given with its member's `member_tag`.
        self.has_stalled: Callable[[list[tuple[bytes, Connection]]], bool] = lambda _: False
        self.patience = HANDSHAKE_SECONDS
        self._invitations: dict[bytes, Invitation] = {}
        self._early: dict[bytes, tuple[Greeted, Connection, float]] = {}  # the first of two to come
        self._arriving = threading.Lock()
        listener.handlers[MEETING], listener.tidy = self._receive, self._drop_unpaired

    def invite(self, task: str, at: str, ticket: bytes) -> Invitation:
        """Ask a task to dial the member `at` and show this ticket."""
        invitation = self._invitations[ticket] = Invitation()
        self.post(m.Meet(task, ticket, at))
        return invitation

    def withdraw(self, ticket: bytes) -> None:
        """Stop waiting for the task, and close its connection if that has not been taken."""
        with self._arriving:
            invitation = self._invitations.pop(ticket, None)
        if invitation and invitation.arrival:
            invitation.arrival.close()

    def go_to(self, place: m.Contact, ticket: bytes) -> tuple[Connection, Steps]:
        """Dial a meeting point. Returns the connection, and the steps that open it to the peer."""
        address = self._endpoint.address_of(place)
        connection = Connection(prepared(socket.socket(address.family)))

        def steps() -> Steps:
            yield from connect(connection, address)
            caller = ticket + member_tag(self._listener.contact)
            yield from greet(connection, place.token, self._endpoint.own, MEETING, caller)

        return connection, steps()

    def hear(self, meet: m.Meet) -> None:
        """Handle an invitation from another task, or the acknowledgement of this task's own."""
        if meet.contact:
            self.post(m.Meet(meet.task, meet.ticket))
            with contextlib.suppress(OSError):
                connection, steps = self.go_to(meet.contact, meet.ticket)
                connection.relay = meet.at * (meet.at != meet.task)
                self._listener.adopt(connection, steps)
        elif invitation := self._invitations.get(meet.ticket):
            invitation.is_heard = True

    def close(self) -> None:
        """Close every connection. The listener must have stopped."""
        for _, connection, _ in self._early.values():
            connection.close()
        self.relay.close(_LONGEST_HANDOVER_SECONDS)

    def _receive(self, greeted: Greeted, connection: Connection) -> None:
        """Accept a connection at this meeting point, and answer it once both ends have arrived."""
        ticket = greeted.caller[:TICKET_BYTES]
        with self._arriving:
            if invitation := self._invitations.get(ticket):
                greeted.answer()
                invitation.arrival = connection
        if invitation:
            self._wake()
        elif self.relay.is_full:
            connection.close()
        elif ticket not in self._early:
            self._early[ticket] = greeted, connection, time.monotonic() + HANDSHAKE_SECONDS
        else:
            first, other, _ = self._early.pop(ticket)
            with contextlib.ExitStack() as on_error:
                on_error.callback(other.close)
                for each, end in ((first, other), (greeted, connection)):
                    liveness.keep_alive(end.socket, self.patience)
                    each.answer()
                on_error.pop_all()
            legs = [
                (first.caller[TICKET_BYTES:], other),
                (greeted.caller[TICKET_BYTES:], connection),
            ]
            self.relay.splice(other, connection, has_stalled=partial(self.has_stalled, legs))

    def _drop_unpaired(self) -> bool:
        for ticket, (_, connection, deadline) in list(self._early.items()):
            if time.monotonic() < deadline and len(self._early) < MAX_UNFINISHED_HANDSHAKES:
                break
            del self._early[ticket]
            connection.close()
        return bool(self._early)
