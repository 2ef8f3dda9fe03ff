"""The coordinator's I/O: its session with the driver, and its connections to the sites."""

import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from groupcomm.collectives.watchdog import NOTICE_SECONDS
from groupcomm.config.names import listing, natural_key
from groupcomm.log import WarningSchedule, log
from groupcomm.protocol import messages as m
from groupcomm.protocol.codec import Garbled
from groupcomm.protocol.driver.group.rounds_rules import PUSHES_MISSED
from groupcomm.protocol.driver.status import LISTED_LATE
from groupcomm.rounds.aggregation import Reply, Result
from groupcomm.rounds.coordinator.bodies import Slots, StoredBody
from groupcomm.rounds.coordinator.late_replies import LateReplies
from groupcomm.rounds.coordinator.link_threads import LinkThreads
from groupcomm.rounds.coordinator.pollers import Work
from groupcomm.rounds.coordinator.reports import Reports
from groupcomm.rounds.coordinator.round import Loss
from groupcomm.rounds.coordinator.site_connection import SiteConnection
from groupcomm.rounds.messages import RequestHeader, Tag, link_key
from groupcomm.rounds.participant import Participant
from groupcomm.rounds.plan import RoundPlan
from groupcomm.rounds.push.backlog import QueuedMessage
from groupcomm.rounds.push.pushes import Push, Pushes
from groupcomm.rounds.push.slices import SLICED_BYTES, Slices, size_of
from groupcomm.rounds.rejoining import may_rejoin
from groupcomm.runtime.settings import Settings
from groupcomm.runtime.vitals import Figures
from groupcomm.transport import liveness
from groupcomm.transport.keys import SITE_ID_BYTES, site_id, site_link_key
from groupcomm.transport.links.handshake import (
    MESSAGES,
    SITE,
    Credentials,
    Greeted,
    Refused,
)
from groupcomm.transport.messages import framing
from groupcomm.transport.messages.framing import Head
from groupcomm.transport.resources import start_thread
from groupcomm.values.serialization import SerializedValue

_DELIVERY_SECONDS = 10.0
_HANG_UP_SECONDS = 0.5
_DRAIN_SECONDS = 0.25
_CHAIN_UPDATE_SECONDS = 0.02
_OF_PUSHES = Tag.PROGRESS, Tag.BAD_SOURCE, Tag.RECEIVED, Tag.UNREAD, Tag.TAKEN, Tag.TOLD


class CoordinatorSession(Participant):
    """Sends requests to the sites, and queues their replies and losses for the running round.

    This is the `Exchange` that real rounds use. The condition `news` guards all of its state.
    """

    role = m.COORDINATOR
    rejoins = False
    on_outage: Callable[[], object] | None = None  # called when an outage has got this task evicted

    def __init__(
        self, settings: Settings, port: int, patience: framing.Patience = lambda: None
    ) -> None:
        self.port = port
        self._connections: dict[bytes, SiteConnection] = {}
        self._sites: dict[str, SiteConnection] = {}
        self._slots, self._late = Slots(), LateReplies()
        self._events: deque[tuple[float, Reply | Loss]] = deque()
        self._request_id, self._name, self._sent_at = 0, "", 0.0
        self._departed = [0, 0]  # the bytes sent to former sites, and received from them
        self._targets: Collection[str] = ()
        self._awaited: set[SiteConnection] = set()
        # Sites that have left, whose last reply may be on the way, and how long to wait for it.
        self._leaving: dict[SiteConnection, tuple[float, Loss]] = {}
        self._check: Callable[[], None] = lambda: None
        self._pushes = Pushes(self.now, lambda: self.commit_state.newest)
        self._is_updating_chains = self._has_hung_up = False
        self._revoked: set[bytes] = set()  # the ids of sites' own secrets
        self.reports = Reports()
        self.unreached: tuple[str, ...] = ()  # by the last push, once the session is closed
        super().__init__(settings, patience)
        with self.news:  # the control thread may not have got to the welcome's sites yet
            self._apply_view(self.commit_state.newest, {})

    def _listen(self) -> m.Contact:
        endpoint = self.endpoint
        if self.port:
            endpoint = replace(endpoint, ports=range(self.port, self.port + 1))
        self._threads = LinkThreads(self._resources, self._slots.answer)
        self._resources.callback(self._hang_up)
        listener = self._open_listener(endpoint, self._credentials)
        for kind in (MESSAGES, SITE):
            listener.handlers[kind] = lambda greeted, link: self._accept(greeted, link.socket)
        listener.start()
        return listener.contact

    def _credentials(self, epoch: int, caller: bytes) -> Credentials:
        """Return the credentials for an incoming link. A site's own secret gives its own key."""
        own, site = self.endpoint.own, caller[:SITE_ID_BYTES]
        if epoch != SITE:
            return own
        if site in self._revoked:
            raise Refused("its secret is revoked")
        return own.with_key(site_link_key(own.key, site))

    # The round's thread

    def begin_round(self, name: str, check: Callable[[], None]) -> None:
        """Start a round. `check` is called while it waits, and raises if it must stop."""
        with self.news:
            self._late.begin_round(name)
            self._check = check

    def now(self) -> float:
        return time.monotonic()

    def sites(self) -> tuple[str, ...]:
        with self.news:
            linked = (site for site, connection in self._sites.items() if not connection.lost)
            return tuple(sorted(linked, key=natural_key))

    def send(self, values: Mapping[str, Any], header: RequestHeader, deadline: float) -> None:
        copies = _copy_each(values)
        with self.news:
            self._request_id, self._sent_at = self._request_id + 1, self.now()
            self._name, self._targets = header.name, frozenset(values)
            self._late.issue(self._request_id, self._sent_at)
            for site, serialized in copies.items():
                if (connection := self._sites.get(site)) and not connection.lost:
                    self._awaited.add(connection)
                    connection.post(
                        QueuedMessage(
                            self._request_id, Tag.VALUE, None, serialized, header, deadline
                        )
                    )
                else:
                    reason = connection.lost if connection else "it is not a site of the group"
                    self._events.append((0.0, Loss(site, reason)))

    def push(self, value: Any, plan: RoundPlan, header: RequestHeader, *, to_all: bool) -> None:
        targets = plan.targets or ()
        serialized = SerializedValue(value)  # first, so that a bad value costs no earlier push
        self._await_room(header.name)
        copies = (
            _copy_each({site: plan.values.get(site, value) for site in targets})
            if plan.values
            else {}
        )
        with self.news:
            readers = self._readers(targets, to_all and not copies)
            self._pushes.drop_replaced(header, readers)
        forwarders = sum(each.forwards for each in readers)
        may_get_more = header.retain and bool(forwarders or not readers)
        content: Callable[[str], SerializedValue] | Slices = copies.__getitem__
        if not copies and size_of(serialized) >= SLICED_BYTES:
            content = Slices.of(serialized, with_digests=forwarders > 1 or may_get_more)
        elif not copies:
            copy = SerializedValue(serialized.copy())
            content = lambda _: copy  # noqa: E731
        nbytes = sum(map(size_of, {id(each): each for each in copies.values()}.values()))
        nbytes, only = nbytes or size_of(serialized), None if to_all else targets
        with self.news:
            self._request_id += 1
            push = Push(self._request_id, header, plan.timeout, content, nbytes, only)
            self._pushes.add(push, self._readers(targets, to_all and not copies))
            self._pushes.note_missed_while_away(push)
            self._pushes.note_absent(header.name, {*targets} - self._sites.keys())

    def _await_room(self, name: str) -> None:
        """Wait until slow readers have taken enough of the earlier pushes."""
        started, warnings = self.now(), WarningSchedule()
        with self.news:
            while slow := self._pushes.awaited(name):
                if warnings.is_due(waited := self.now() - started):
                    log.warning(f"the push {name!r} has waited {waited:.0f} s for {listing(slow)}")
                self.news.wait(framing.TICK_SECONDS)
                self.check_open()
                self._check()
                self._expire_leavers()

    def _readers(self, targets: Collection[str], to_all: bool) -> list[SiteConnection]:
        """Return a push's recipients, including sites whose link is down. They get it later."""
        return [
            self._sites[site]
            for site in (self._sites if to_all else dict.fromkeys(targets))
            if site in self._sites
        ]

    def await_pushes(self) -> None:
        """Wait until every push has arrived or has stopped making progress."""
        started, warnings = self.now(), WarningSchedule()
        with self.news:
            while not self.commit_state.dismissed:
                self._expire_leavers()
                if not (moving := listing(self._pushes.lacking()[0])):
                    return
                if warnings.is_due(waited := self.now() - started):
                    log.warning(f"a push has been on its way to {moving} for {waited:.0f} s")
                self.news.wait_for(self._pushes.have_all_arrived, framing.TICK_SECONDS)

    def report_unreached(self) -> tuple[str, ...]:
        """Warn of the sites that have not got their pushes, and return them."""
        with self.news:
            lacking = self._lacking()
            self._pushes.clear_unreached()
        if lacking:
            log.warning(f"the last push did not reach {listing(lacking)}")
        return lacking

    def _lacking(self) -> tuple[str, ...]:
        with self.news:
            return tuple(sorted(chain(*self._pushes.lacking()), key=natural_key))

    def is_out_by_outage(self) -> bool:
        """Whether a round has failed because an outage got this coordinator evicted.

        The sites may hang up before the coordinator learns of its eviction, so this waits briefly
        for the driver.
        """
        state = self.commit_state
        if self._sites and not self.sites() and not state.dismissed:
            started = self.now()
            while not (state.dismissed or self.sites() or self.ended):
                started = started if state.connected else self.now()
                if self.now() > started + _DRAIN_SECONDS * 4:
                    break
                self._check()
                self._wait_until(lambda: bool(state.dismissed), framing.TICK_SECONDS)
        return may_rejoin(self)

    def inherit(self, old: "CoordinatorSession") -> None:
        """Take over the pushes and the figures of this task's earlier session."""
        self.reports = old.reports
        with self.news:
            absent = old._sites.keys() - self._sites.keys()
            self._pushes.inherit_losses(old._pushes, self._sites.values(), absent)
            for push, owed in old._pushes.unfinished():
                self._request_id += 1
                again = replace(push, number=self._request_id, owed={}, holders=set(), chains=None)
                readers = self._readers(owed, to_all=False)
                if push.header.retain:
                    readers = self._readers(push.only or (), push.only is None)
                self._pushes.add(again, readers)
                self._pushes.note_absent(push.header.name, owed - self._sites.keys())

    def next(self, until: float, max_age: int) -> Reply | Loss | None:
        with self.news:
            while True:
                self.check_open()
                self._check()
                self._expire_leavers()
                if max_age and (late := self._late.take(max_age, self._targets)):
                    return late
                if self._events:
                    return self._events.popleft()[1] if self._events[0][0] <= until else None
                if (rest := until - self.now()) <= 0:
                    return None
                self.news.wait(rest)

    def why_silent(self, site: str) -> str:
        connection = self._sites.get(site)
        return (
            ", and it has no link to the coordinator" if connection and not connection.link else ""
        )

    def finish(self, abort: str | None, *, accept_late: bool) -> None:
        with self.news:
            if abort is not None:
                self._late.void(self._request_id)
                notice = QueuedMessage(self._request_id, Tag.ABORT, abort)
            else:
                notice = QueuedMessage(self._request_id, Tag.OVER)
            for connection in () if abort is None and accept_late else self._awaited:
                connection.post(notice)
            self._awaited, self._targets = set(), ()
            unread, self._events = self._events, deque()
        for _, event in unread:
            if isinstance(event, Reply) and isinstance(event.body, StoredBody):
                self._keep_late(event.site, self._request_id, event.body)

    def _expire_leavers(self) -> None:
        """Stop waiting for the last reply of departed sites whose link or time has run out."""
        for connection, (limit, loss) in list(self._leaving.items()):
            if self.now() >= limit or not connection.link:
                del self._leaving[connection]
                connection.hang_up()
                self._pushes.remove_reader(connection)
                self._report(connection, loss)

    def _finish_with_peers(self, error: str) -> None:
        self._send_reports()
        if not error:
            self.await_pushes()
        is_coming_back = self.rejoins and may_rejoin(self) and not error
        self.unreached = self._lacking() if is_coming_back else self.report_unreached()
        if error or self.commit_state.dismissed:
            return
        with self.news:
            self._pushes.give_up()
            connections = list(self._sites.values())
        ends_the_run = not self.commit_state.retiring
        if ends_the_run and self.unreached:  # so that the driver tells those that have no link
            missing = dict.fromkeys(self.unreached, "a push did not reach it")
            self.reports.add("close", PUSHES_MISSED, Result(None, missing=missing), self.now())
            self._send_reports()
        for connection in connections if ends_the_run else ():
            connection.post(QueuedMessage(self._request_id + 1, Tag.END))
        # A reader that gets no END cannot know that it has all its pushes.
        started, must_know = self.now(), ends_the_run and self._pushes.has_pushed
        for connection in connections:
            is_awaited = ends_the_run and connection.site not in self.unreached
            limit = _DELIVERY_SECONDS if is_awaited else _HANG_UP_SECONDS
            connection.await_delivery(started + limit, even_unlinked=must_know)
        # Closing first could reset a link, and discard what its site has not yet read.
        hung_up = self.now() + _HANG_UP_SECONDS
        for connection in connections if ends_the_run else ():
            connection.await_hang_up(hung_up)

    def _hang_up(self) -> None:
        with self.news:
            for connection in (*self._connections.values(), *self._leaving):
                connection.hang_up()
            self._late, self._has_hung_up = LateReplies(), True

    # Other threads

    def _update_chains(self) -> None:
        """Keep the forwarding chains up to date, on a thread, while any push is being forwarded."""
        while True:
            with self.news:
                if self._has_hung_up or not self._pushes.is_forwarding:
                    self._is_updating_chains = False
                    return
                self._pushes.advance()
            time.sleep(_CHAIN_UPDATE_SECONDS)

    def _send_reports(self) -> None:
        for report in self.reports.take(self.now()):
            self.commit_state.post(report)

    def _count(self) -> Figures:
        self._send_reports()
        with self.news:
            connections = self._sites.values()
            sent = self._departed[0] + sum(connection.sent for connection in connections)
            received = self._departed[1] + sum(connection.received for connection in connections)
            figures = Figures(self._request_id, sent, received, busy=bool(self._targets))
            if not self._awaited or self.now() - self._sent_at < NOTICE_SECONDS:
                return figures
            late = sorted((connection.site for connection in self._awaited), key=natural_key)[
                :LISTED_LATE
            ]
            return figures._replace(waiting_in=f"round {self._name!r}", waiting_for=tuple(late))

    def _hear(self, message: m.ToTask | None) -> None:
        if isinstance(message, m.Welcome | m.Verdict | m.Revocations):
            left = message.left if isinstance(message, m.Verdict) else ()
            with self.news:
                self._apply_view(self.commit_state.newest, {gone.task: gone for gone in left})
        super()._hear(message)
        if isinstance(message, m.Dismissed) and self.on_outage and may_rejoin(self):
            self.on_outage()

    def _apply_view(self, view: m.View, left: dict[str, m.Departure]) -> None:
        """Bring the connections into line with the members that the driver has announced."""
        sites = (each for each in view.members if each.role == m.SITE)
        keys = {
            link_key(view, each): each
            for each in sites
            if not self._disconnect_if_revoked(view, each)
        }
        self._expire_leavers()
        for key, connection in list(self._connections.items()):
            if key not in keys and (connection.site or not connection.link):
                del self._connections[key]
                self._remove_site(connection, left.get(connection.site))
        for key, member in keys.items():
            connection = self._sites[member.name] = self._connection_for(key)
            if not connection.site:
                connection.site, connection.forwards = member.name, bool(member.contact.port)
                self._pushes.greet(connection, is_new=True)

    def _disconnect_if_revoked(self, view: m.View, site: m.Member) -> bool:
        """Disconnect the site if it is revoked, even before a verdict. Returns whether it is."""
        revocation = self.commit_state.revoked.get(site.name)
        if not revocation or site.serial > revocation.serial:
            return False
        self._revoked.add(site_id(site.name, site.serial))
        if connection := self._connections.pop(link_key(view, site), None):
            self._remove_site(connection, m.Departure(site.name, "it was revoked", False))
            connection.hang_up()
        return True

    def _remove_site(self, connection: SiteConnection, departure: m.Departure | None) -> None:
        reason = departure.reason if departure else "it is no longer in the group"
        if departure and not departure.graceful:
            log.warning(f"the rounds go on without {connection.site}: {reason}")
        self._sites.pop(connection.site, None)
        self._departed = [
            self._departed[0] + connection.sent,
            self._departed[1] + connection.received,
        ]
        self._late.forget(connection.site)
        graceful = departure and departure.graceful
        limit = self.now() + (_DELIVERY_SECONDS if graceful else _DRAIN_SECONDS)
        self._leaving[connection] = limit, Loss(connection.site, reason)
        connection.abandon()
        self._pushes.note_departure(connection, may_return=not graceful)

    def _connection_for(self, key: bytes) -> SiteConnection:
        if key not in self._connections:
            self._connections[key] = SiteConnection(self._threads, self._receive, self._lose)
        return self._connections[key]

    def _accept(self, greeted: Greeted, link: socket.socket) -> None:
        liveness.keep_alive(link, self.heartbeat_timeout)
        greeted.answer()
        with self.news:
            if greeted.epoch == SITE and greeted.caller not in self._connections:
                self._drop_unmatched_links(greeted.caller[:SITE_ID_BYTES])
            connection = self._connection_for(greeted.caller)
            if connection.link:
                self._lose(connection, "its connection broke")
            had_link = connection.link or connection.lost
            connection.hang_up()
            if had_link:
                self._pushes.greet(connection, is_new=False)
            connection.attach(link)

    def _drop_unmatched_links(self, site: bytes) -> None:
        """Close a site's links that match no member, so that it cannot accumulate them."""
        for key, connection in list(self._connections.items()):
            if key.startswith(site) and not connection.site:
                self._connections.pop(key).hang_up()

    def _lose(self, connection: SiteConnection, reason: str) -> None:
        with self.news:
            if connection in self._leaving:
                self._pushes.remove_reader(connection)
            elif self._sites.get(connection.site) is connection:
                self._pushes.unlink(connection)
            _, loss = self._leaving.pop(connection, (0.0, Loss(connection.site, reason)))
            self._report(connection, loss)

    def _report(self, connection: SiteConnection, event: Reply | Loss) -> bool:
        """Pass a site's reply or loss to the round. Returns False if none waits for that site."""
        if connection not in self._awaited:
            return False
        self._awaited.remove(connection)
        self._events.append((self.now(), event))
        self.news.notify_all()
        return True

    def _receive(self, connection: SiteConnection, link: socket.socket, head: Head) -> Work[None]:
        if head.description and head.tag != Tag.REPLY:
            raise Garbled("a value in a message that is not a reply")
        if head.tag in _OF_PUSHES:
            self._hear_of_push(connection, head, head.header)
            return
        if head.tag != Tag.REPLY:
            reason = str(head.header)
            with self.news:
                if head.number == self._request_id:
                    self._report(connection, Loss(connection.site, reason, head.tag == Tag.ABORT))
            return
        late = head.number != self._request_id or connection not in self._awaited
        body = StoredBody(head)
        yield from body.read(link, self._slots, self._threads, late=late)
        with self.news:
            if head.number == self._request_id and self._report(
                connection, Reply(connection.site, body, 0, self.now() - self._sent_at)
            ):
                self._late.supersede(connection.site)
                return
        keep = partial(self._keep_late, connection.site, head.number, body)
        if body.holds_slot:
            yield from self._threads.slow.call(link, keep)
        else:
            keep()

    def _hear_of_push(self, connection: SiteConnection, head: Head, content: Any) -> None:
        with self.news:
            if head.tag == Tag.UNREAD:
                with connection.backlog() as backlog:
                    backlog.note_unread(content)
            elif head.tag == Tag.TAKEN:
                self._pushes.note_taken(connection, head.number, str(content))
            elif head.tag == Tag.TOLD:
                self._pushes.note_told(connection, head.number, str(content))
            else:
                self._pushes.hear(connection, head.number, head.tag, content)
            if not self._is_updating_chains and self._pushes.is_forwarded(head.number):
                start_thread("groupcomm-pushes", self._update_chains)
                self._is_updating_chains = True
            if head.tag == Tag.RECEIVED:
                self.news.notify_all()

    def _keep_late(self, site: str, request_id: int, body: StoredBody) -> None:
        try:
            body.set_aside()
        except OSError as error:
            log.warning(f"a late reply from {site} was dropped: {error}")
            return
        with self.news:
            if site in self._sites:
                self._late.keep(site, request_id, body, self.now())
                self.news.notify_all()


def _copy_each(values: Mapping[str, Any]) -> dict[str, SerializedValue]:
    """Copy each distinct value, as the caller may change it while a slow site is still reading."""
    distinct = {id(value): value for value in values.values()}
    copies = {key: SerializedValue(SerializedValue(each).copy()) for key, each in distinct.items()}
    return {site: copies[id(value)] for site, value in values.items()}
