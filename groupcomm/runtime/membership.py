"""A task's place in a group that makes collective calls, and the links behind it."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from groupcomm.collectives.watchdog import NOTICE_SECONDS
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.status import LISTED_LATE
from groupcomm.runtime.delivery import Delivery
from groupcomm.runtime.session import DriverSession
from groupcomm.runtime.settings import Settings
from groupcomm.runtime.vitals import Figures, add_up
from groupcomm.transport.addresses import Address
from groupcomm.transport.control.driver_relay import DriverRelay
from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.epoch_links import EpochLinks
from groupcomm.transport.links.handshake import PROBE
from groupcomm.transport.links.listener import Listener
from groupcomm.transport.links.shared_memory import open_arena
from groupcomm.transport.messages.framing import Patience
from groupcomm.transport.messages.messenger import Messenger
from groupcomm.transport.routing.meetings import Meetings
from groupcomm.transport.routing.probes import answer_probe, start_probe
from groupcomm.transport.routing.routes import Routes

_HANDOVER_SECONDS = 2.0  # how long a task that leaves goes on relaying to the driver


class Membership(DriverSession):
    """A session with a listener, the links for collectives, and those for `send` and `recv`."""

    def __init__(self, settings: Settings, patience: Patience = lambda: None) -> None:
        self._delivery: Delivery | None = None
        self._known: dict[str, m.Member] = {}
        self.on_tick: Callable[[], None] = lambda: None  # the control thread calls it each second
        self.on_departure: Callable[[], None] = lambda: None  # and this when any member is out
        self._parts: list[Membership] = []  # in the job's subgroups and transient groups
        self._of_ended_parts, self._parts_lock = Figures(), threading.RLock()
        self._on_leaving: Callable[[], None] = lambda: None
        self.waited_elsewhere: Callable[[], float] = float  # for another backend, in all
        super().__init__(settings, patience)
        self.links = EpochLinks(
            self.commit_state, self.listener, self._routes, self.wakeup, self.heartbeat_timeout
        )
        self._routes.meetings.patience = self.heartbeat_timeout
        self._resources.callback(self.links.close)
        self._figures = self._count
        self._delivery = Delivery(
            self.messenger, self.commit_state, settings.policy.timeout, self.heartbeat_timeout
        )

    @property
    def delivery(self) -> Delivery:
        """The wait for the messages that this task has sent."""
        assert self._delivery
        return self._delivery

    def leave(self, error: str = "") -> None:
        """Leave once the messages that this task has sent have arrived, or cannot."""
        try:
            if delivery := self._delivery:
                delivery.wait(has_failed=bool(error))
                state = self.commit_state
                if not (state.dismissed and state.exit_code):  # it retires with a failure anyway
                    delivery.fail_at_exit(is_exiting=self.exiting)
        finally:
            try:
                self._on_leaving()
            finally:
                super().leave(error)

    def add_part(self, part: "Membership") -> None:
        """Count an internal group's figures with this one's."""
        with self._parts_lock:
            self._parts.append(part)
        part._on_leaving = partial(self._end_part, part)

    def _end_part(self, part: "Membership") -> None:
        figures = Figures(*part._count_own()[:4])
        with self._parts_lock:
            if part in self._parts:
                self._parts.remove(part)
                self._of_ended_parts = add_up([self._of_ended_parts, figures])

    def _count(self) -> Figures:
        """Count the internal groups too, as the job's tasks make most of their calls in those."""
        self.on_tick()
        self.messenger.look_at_links()
        totals = [self._count_own(), Figures(waited=self.waited_elsewhere())]
        with self._parts_lock:
            ended, parts = self._of_ended_parts, self._parts[:]
        totals += [ended, *(part._count_own() for part in parts)]
        return add_up(totals)._replace(links=self.links.vitals())

    def _count_own(self) -> Figures:
        commit_state, messenger = self.commit_state, self.messenger
        traffic = [*self.links.bytes_by_peer().values(), *messenger.bytes_by_peer().values()]
        sent, received = map(sum, zip((0, 0), *traffic, strict=True))
        assert commit_state.welcome
        calls = commit_state.returned - commit_state.welcome.settled
        waited, now = self.links.seconds_waited() + messenger.seconds_waited(), time.monotonic()
        figures = Figures(calls, sent, received, waited, commit_state.in_call)
        if wait := messenger.oldest_wait():
            figures = figures._replace(waited=waited + now - wait.since, busy=True)
            if now - wait.since >= NOTICE_SECONDS:
                return figures._replace(waiting_in=wait.call, waiting_for=wait.names[:LISTED_LATE])
        return figures

    def _listen(self) -> m.Contact:
        settings, keep = self.settings, self._resources
        self.wakeup = keep.enter_context(contextlib.closing(Wakeup()))
        arena = open_arena(settings.host_label) if settings.shared_memory else None
        if arena:
            keep.callback(arena.close)
        self.listener = Listener(self.endpoint, arena, self.wakeup.ring)
        self.listener.on_failure = self._give_up
        self._routes = self._open_routes()
        self.messenger = Messenger(self.listener, self._routes, self._give_up)
        keep.callback(self.messenger.close)
        keep.callback(self.listener.close)
        self.messenger.start()
        self.listener.start()
        return self.listener.contact

    def _open_routes(self) -> Routes:
        endpoint, listener, driver = self.endpoint, self.listener, self._driver_address
        meetings = Meetings(endpoint, listener, self._post, self.wakeup.ring)
        routes = Routes(self.settings.task, endpoint, listener, meetings)
        routes.view = lambda: self.commit_state.newest
        listener.handlers[PROBE] = answer_probe
        # A driver on loopback is opened to other hosts only if it checks who they are.
        if not driver.is_loopback or (
            endpoint.own.key and not Address(endpoint.bind, 0).is_loopback
        ):
            relay = DriverRelay(
                listener,
                lambda: self._control.driver,
                self._reaches_driver_itself,
                lambda: meetings.patience,
            ).relay
            self._resources.callback(relay.close, _HANDOVER_SECONDS)
        self._resources.callback(meetings.close)
        return routes

    def _post(self, message: m.ToDriver) -> None:
        self.commit_state.post(message)

    def _reaches_driver_itself(self) -> bool:
        state = getattr(self, "commit_state", None)
        return bool(state and state.connected and not (state.relay or state.dismissed))

    def _find_relays(self) -> dict[str, Address]:
        members = {member.contact.machine: member for member in self.commit_state.newest.members}
        members.pop(self.endpoint.machine, None)
        return {each.name: self.endpoint.address_of(each.contact) for each in members.values()}

    def _give_up(self, reason: str) -> None:
        """A background thread cannot go on. The others heal at once, and the next call raises."""
        self.commit_state.receive(m.Dismissed("helpless", reason))
        self.commit_state.leave(reason)
        self._hear(self.commit_state.dismissed)

    def _hear(self, message: m.ToTask | None) -> None:
        if isinstance(message, m.Meet) and message.stall:
            self._routes.stalls.note(message.stall)
            self.messenger.hear_stall(self.commit_state.newest, message.stall)
        elif isinstance(message, m.Meet):
            self._routes.meetings.hear(message)
        if isinstance(message, m.Probe):
            start_probe(self._routes.dial, message, self._post)
        if isinstance(message, m.Fence | m.Verdict | m.Dismissed):
            self.wakeup.ring()
        if isinstance(message, m.Verdict):
            for gone in message.left:
                if not gone.graceful:
                    self.messenger.drop_relay(gone.task)
                if member := self._known.pop(gone.task, None):
                    peer = self.messenger.peer(self.commit_state.newest, member)
                    self.messenger.mark_gone(peer, graceful=gone.graceful)
        if isinstance(message, m.Welcome | m.Verdict):
            self._known = {member.name: member for member in self.commit_state.newest.members}
        if isinstance(message, m.Dismissed):
            self.messenger.forget_routes()
        if isinstance(message, m.Dismissed) or (isinstance(message, m.Verdict) and message.left):
            self.on_departure()
        super()._hear(message)
