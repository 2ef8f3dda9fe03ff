"""Opens a link to another machine by whichever route works: direct, dialled back, or relayed."""

import secrets
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice

from groupcomm.interruptions import is_socket_error
from groupcomm.protocol.messages import Member, Stall, View
from groupcomm.transport import liveness
from groupcomm.transport.links.handshake import PROBE, Connection, Dial, connect, greet, prepared
from groupcomm.transport.links.listener import Endpoint, Listener
from groupcomm.transport.links.shared_memory import Arena
from groupcomm.transport.resources import shortage
from groupcomm.transport.routing.meetings import TICKET_BYTES, Invitation, Meetings, member_tag
from groupcomm.transport.routing.stalls import Stalls

DIRECT = ""  # any other route has the name of the member at which the two ends meet
_TURN_SECONDS = 0.3  # before further routes are tried
_REDIAL_SECONDS = 0.8  # a new connection does not wait out the old one's back-off
_ATTEMPT_SECONDS = 2.5
_ROUTES_A_TURN = 2
_AVOID_SECONDS = 3.0  # how long, at most, a route that has stalled waits for a better one


class Routes:
    """Dials for one task. `taken` has the route of the last link to each task, by its name."""

    def __init__(
        self, task: str, endpoint: Endpoint, listener: Listener, meetings: Meetings
    ) -> None:
        self.task, self.endpoint, self.meetings, self._listener = task, endpoint, meetings, listener
        self.view: Callable[[], View] = lambda: View("")
        self.taken: dict[str, str] = {}
        self.stalls = Stalls(lambda: self.view(), meetings.post)
        meetings.has_stalled = self._has_leg_stalled

    def is_remote(self, peer: Member) -> bool:
        """Whether the peer is on another machine."""
        is_here = peer.contact.machine in ("", self._listener.contact.machine)
        return not (is_here or self._listener.is_local(peer.contact))

    def report_stall(self, peer: str, connection: Connection) -> Stall:
        """Report that this task's connection to the peer, or to its relay, has stalled."""
        self.stalls.report(stall := Stall((self.task, peer), (self.task, connection.relay or peer)))
        return stall

    def penalty(self, peer: str, route: str) -> int:
        """Return a route's number of recent stalls. The first on a direct route does not count."""
        if route in (DIRECT, self.task):
            return max(self.stalls.count(self.task, peer) - 1, 0)
        return max(self.stalls.count(self.task, route), self.stalls.count(route, peer))

    def dial(
        self, peer: Member, epoch: int, caller: bytes, arena: Arena | None = None
    ) -> "AnyDial":
        """Begin to open a link. A probe measures the link itself, and so takes no relay."""
        if not self.is_remote(peer):
            return self._listener.dial(peer.contact, epoch, caller, arena)
        return RoutedDial(self, peer, epoch, caller, [] if epoch == PROBE else self._relays(peer))

    def _has_leg_stalled(self, legs: list[tuple[bytes, Connection]]) -> bool:
        """Check both connections of a link that this task relays, and report a stalled one."""
        if not any(liveness.unanswered_seconds(leg.socket) for _, leg in legs):
            return False
        names = {member_tag(member.contact): member.name for member in self.view().members}
        ends = tuple(names.get(each, "a former member") for each, _ in legs)
        for name, (_, leg) in zip(ends, legs, strict=True):
            earlier = self.stalls.count(self.task, name)
            if liveness.has_stalled(leg.socket, earlier, self.meetings.patience):
                self.stalls.report(Stall(ends, (self.task, name)))
                return True
        return False

    def _relays(self, peer: Member) -> list[str]:
        """Return a possible relay on each third machine: known good ones first, then by hash."""
        ends, proven = (
            (peer.contact.machine, self._listener.contact.machine),
            {*self.taken.values()},
        )
        thirds = {m.contact.machine: m.name for m in self.view().members[::-1]}

        def preference(name: str) -> tuple[bool, bool, int]:
            spread = zlib.crc32(f"{self.task} {peer.name} {name}".encode())
            return self.taken.get(name) != DIRECT, name not in proven, spread

        return sorted(
            (name for machine, name in thirds.items() if machine not in ends), key=preference
        )


@dataclass(eq=False)
class _Attempt:
    """One try of one route. Once its `steps` are over, its connection leads to the peer."""

    route: str
    connection: Connection | None = None
    steps: Iterator[int] | None = None
    ticket: bytes = b""
    invitation: Invitation | None = None
    events: int = 0
    since: float = field(default_factory=time.monotonic)


class RoutedDial:
    """A `Dial` that tries several routes at once, and uses the first one that connects."""

    needs_clock = True  # it must be stepped now and then, whatever polling shows

    def __init__(
        self, routes: Routes, peer: Member, epoch: int, caller: bytes, relays: list[str]
    ) -> None:
        self._routes, self._peer, self._epoch, self._caller = routes, peer, epoch, caller
        last = routes.taken.get(peer.name)
        penalties = {route: routes.penalty(peer.name, route) for route in (routes.task, *relays)}
        detours = sorted(penalties, key=lambda route: (penalties[route], route != last))
        now, longest = time.monotonic(), min(_AVOID_SECONDS, routes.meetings.patience / 3)
        self._not_before = {
            route: now + longest * min((penalty - penalties[detours[0]]) / 2, 1)
            for route, penalty in penalties.items()
        }
        self._detours = cycle(detours)
        self._attempts: list[_Attempt] = []
        self._chosen: _Attempt | None = None
        self._is_direct_wrong = False  # something else answers at the peer's address
        self._next_direct = self._not_before[routes.task]
        self._next_turn = now + _TURN_SECONDS * (last not in detours)
        self._asked: Invitation | None = None
        self._asked_at = self._heard_at = 0.0
        self.connection: Connection

    def polls(self) -> list[tuple[socket.socket, int]]:
        """Return the sockets to poll, each with its events."""
        attempts = [self._chosen] if self._chosen else self._attempts
        return [(each.connection.socket, each.events) for each in attempts if each.connection]

    def unanswered_seconds(self) -> float:
        """Return how long every route has failed since the peer acknowledged an invitation."""
        return time.monotonic() - self._heard_at if self._heard_at and not self._chosen else 0.0

    def step(self) -> bool:
        """Advance the attempts, and return whether `connection` is open."""
        if not self._chosen:
            self._try_more(time.monotonic())
            self._chosen = next(filter(self._has_connected, list(self._attempts)), None)
            if not self._chosen:
                return False
            self._begin_handshake(self._chosen)
        chosen = self._chosen
        if self._advance(chosen):
            if self._epoch != PROBE:
                self._routes.taken[self._peer.name] = chosen.route
            self._attempts.remove(chosen)
            return True
        now = time.monotonic()
        if chosen in self._attempts and liveness.unanswered_seconds(self.connection.socket):
            self._routes.report_stall(self._peer.name, self.connection)
            self._drop(chosen)
        elif chosen not in self._attempts:
            self._is_direct_wrong |= chosen.route == DIRECT
        if chosen not in self._attempts:
            # A direct connection would win each race, and lose the same packet of its handshake.
            self._chosen, self._next_direct = None, max(self._next_direct, now + _ATTEMPT_SECONDS)
        elif now > chosen.since + 2 * _ATTEMPT_SECONDS:
            # The peer is busy, or something else accepted the connection. Try other routes.
            self._drop(chosen)
            self._chosen, self._heard_at, self._next_direct = None, 0.0, now + _ATTEMPT_SECONDS
        return False

    def close(self, *, reset: bool = False) -> None:
        """Give up."""
        for attempt in list(self._attempts):
            self._drop(attempt)

    def _try_more(self, now: float) -> None:
        if self._asked and self._asked.is_heard:
            if not self._heard_at:  # a peer that was busy starts dialling only now
                self._heard_at, self._next_turn = now, now + _TURN_SECONDS
            self._asked = None
        if now >= self._next_direct:
            self._next_direct = now + _REDIAL_SECONDS * (10 if self._is_direct_wrong else 1)
            self._start(DIRECT)
        # A peer that has not heard the last request is busy or cut off, and more would pile up.
        if now >= self._next_turn and not (self._asked and now < self._asked_at + _ATTEMPT_SECONDS):
            self._next_turn = now + _TURN_SECONDS
            ready = (route for route in self._detours if now >= self._not_before[route])
            for route in islice(ready, _ROUTES_A_TURN if self._asked_at else 1):
                if all(attempt.route != route for attempt in self._attempts):
                    self._start(route)

    def _start(self, route: str) -> None:
        routes, attempt = self._routes, _Attempt(route)
        if route == DIRECT:
            address = routes.endpoint.address_of(self._peer.contact)
            attempt.connection = Connection(prepared(socket.socket(address.family)))
            attempt.steps = connect(attempt.connection, address)
            self._attempts.append(attempt)
            return
        attempt.ticket, view = secrets.token_bytes(TICKET_BYTES), routes.view()
        if route != routes.task:
            if route not in view.ranks:
                return
            place = view.members[view.ranks[route]].contact
            attempt.connection, attempt.steps = routes.meetings.go_to(place, attempt.ticket)
            attempt.connection.relay = route
        self._attempts.append(attempt)
        attempt.invitation = routes.meetings.invite(self._peer.name, route, attempt.ticket)
        self._asked, self._asked_at = attempt.invitation, attempt.since

    def _has_connected(self, attempt: _Attempt) -> bool:
        if attempt.invitation and attempt.invitation.arrival and not attempt.steps:
            attempt.connection, attempt.invitation.arrival = attempt.invitation.arrival, None
            return True
        if attempt.steps and self._advance(attempt):
            return True
        if attempt in self._attempts and time.monotonic() > attempt.since + _ATTEMPT_SECONDS:
            self._drop(attempt)
        return False

    def _begin_handshake(self, chosen: _Attempt) -> None:
        for attempt in [each for each in self._attempts if each is not chosen]:
            self._drop(attempt)
        routes, self._asked = self._routes, None
        routes.meetings.withdraw(chosen.ticket)
        if chosen.route != DIRECT:  # the peer has come, so it is not busy
            self._heard_at = self._heard_at or time.monotonic()
        assert chosen.connection
        self.connection = chosen.connection
        self.connection.dialled = True
        liveness.keep_alive(self.connection.socket, routes.meetings.patience)
        greeting = self._peer.contact.token, routes.endpoint.own, self._epoch, self._caller
        chosen.steps = greet(self.connection, *greeting)

    def _advance(self, attempt: _Attempt) -> bool:
        """Return whether the attempt's steps are over. One that fails is dropped."""
        assert attempt.steps
        try:
            attempt.events = next(attempt.steps, 0)
        except OSError as error:
            if not is_socket_error(error) or shortage(error, ""):
                raise
            self._drop(attempt)
            return False
        return not attempt.events

    def _drop(self, attempt: _Attempt) -> None:
        self._attempts.remove(attempt)
        self._routes.meetings.withdraw(attempt.ticket)
        if attempt.connection:
            attempt.connection.close()


AnyDial = Dial | RoutedDial
