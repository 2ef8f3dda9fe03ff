"""The coordinator's I/O: its session with the driver, and its connections to the sites."""

import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from groupcomm.collectives.watchdog import NOTICE_SECONDS
from groupcomm.config.names import natural_key
from groupcomm.log import log
from groupcomm.protocol import messages as m
from groupcomm.protocol.status import LISTED_LATE
from groupcomm.rounds.aggregation import Reply
from groupcomm.rounds.bodies import Slots, StoredBody
from groupcomm.rounds.late_replies import LateReplies
from groupcomm.rounds.messages import RequestHeader, Tag, link_key
from groupcomm.rounds.participant import Participant
from groupcomm.rounds.round import Loss
from groupcomm.rounds.site_connection import QueuedMessage, SiteConnection
from groupcomm.runtime.settings import Settings
from groupcomm.runtime.vitals import Figures
from groupcomm.transport import framing, liveness
from groupcomm.transport.framing import Head
from groupcomm.transport.handshake import MESSAGES, Greeted
from groupcomm.transport.listener import Listener
from groupcomm.values.serialization import SerializedValue

_DELIVERY_SECONDS = 10.0
_HANG_UP_SECONDS = 0.5
_DRAIN_SECONDS = 0.25
_NOTHING = SerializedValue(None)


class CoordinatorSession(Participant):
    """Sends requests to the sites, and queues their replies and losses for the running round.

    This is the `Exchange` that real rounds use. The condition `news` guards all of its state.
    """

    role = m.COORDINATOR

    def __init__(self, settings: Settings, port: int) -> None:
        self._port = port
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
        super().__init__(settings)

    def _listen(self) -> m.Contact:
        keep, endpoint = self._resources, self.endpoint
        endpoint = replace(endpoint, machine="", region="")  # rounds have no regions
        if self._port:
            endpoint = replace(endpoint, ports=range(self._port, self._port + 1))
        listener = Listener(endpoint, None, lambda: None)
        keep.callback(self._hang_up)
        keep.callback(listener.close)
        listener.handlers[MESSAGES] = lambda greeted, link: self._accept(greeted, link.socket)
        listener.start()
        return listener.contact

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

    def send(
        self, targets: Collection[str], header: RequestHeader, value: Any, deadline: float
    ) -> None:
        # A slow site may still be reading it when the caller has gone on to change the value.
        serialized = SerializedValue(SerializedValue(value).copy())
        with self.news:
            self._request_id, self._sent_at = self._request_id + 1, self.now()
            self._name, self._targets = header.name, frozenset(targets)
            self._late.issue(self._request_id)
            for site in targets:
                if (connection := self._sites.get(site)) and not connection.lost:
                    self._awaited.add(connection)
                    connection.post(
                        QueuedMessage(self._request_id, Tag.VALUE, serialized, header, deadline)
                    )
                else:
                    reason = connection.lost if connection else "it is not a site of the group"
                    self._events.append((0.0, Loss(site, reason)))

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
                notice = QueuedMessage(self._request_id, Tag.ABORT, SerializedValue(abort))
            else:
                notice = QueuedMessage(self._request_id, Tag.OVER, _NOTHING)
            for connection in () if abort is None and accept_late else self._awaited:
                connection.post(notice)
            self._awaited, self._targets = set(), ()
            unread, self._events = self._events, deque()
        for _, event in unread:
            if isinstance(event, Reply) and isinstance(event.body, StoredBody):
                self._keep_late(event.site, self._request_id, event.body)

    def _expire_leavers(self) -> None:
        for connection, (limit, loss) in list(self._leaving.items()):
            if self.now() >= limit or not connection.link:
                del self._leaving[connection]
                connection.hang_up()
                self._report(connection, loss)

    def _say_goodbye(self, error: str) -> None:
        connections = list(self._sites.values())
        if not error and not self.commit_state.retiring and not self.commit_state.dismissed:
            for connection in connections:
                connection.post(QueuedMessage(0, Tag.END, _NOTHING))
            delivered = self.now() + _DELIVERY_SECONDS
            for connection in connections:
                connection.await_delivery(delivered)
            # Closing first could reset a link, and discard what its site has not yet read.
            hung_up = self.now() + _HANG_UP_SECONDS
            for connection in connections:
                connection.await_hang_up(hung_up)

    def _hang_up(self) -> None:
        with self.news:
            for connection in (*self._connections.values(), *self._leaving):
                connection.hang_up()
            self._late = LateReplies()

    # Other threads

    def _count(self) -> Figures:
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
        if isinstance(message, m.Welcome | m.Verdict):
            left = message.left if isinstance(message, m.Verdict) else ()
            with self.news:
                self._apply_view(self.commit_state.newest, {gone.task: gone for gone in left})
        super()._hear(message)

    def _apply_view(self, view: m.View, left: dict[str, m.Departure]) -> None:
        """Bring the connections into line with the members that the driver has announced."""
        keys = {link_key(view, each): each.name for each in view.members if each.role == m.SITE}
        self._expire_leavers()
        for key, connection in list(self._connections.items()):
            if key not in keys and (connection.site or not connection.link):
                del self._connections[key]
                self._remove_site(connection, left.get(connection.site))
        for key, name in keys.items():
            self._sites[name] = self._connection_for(key)
            self._sites[name].site = name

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

    def _connection_for(self, key: bytes) -> SiteConnection:
        if key not in self._connections:
            self._connections[key] = SiteConnection(self._receive, self._lose)
        return self._connections[key]

    def _accept(self, greeted: Greeted, link: socket.socket) -> None:
        liveness.keep_alive(link, self.heartbeat_timeout)
        greeted.answer()
        with self.news:
            connection = self._connection_for(greeted.caller)
            if connection.link:
                self._lose(connection, "its connection broke")
            connection.attach(link)

    def _lose(self, connection: SiteConnection, reason: str) -> None:
        with self.news:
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

    def _receive(self, connection: SiteConnection, link: socket.socket, head: Head) -> None:
        if head.tag != Tag.REPLY:
            reason = str(framing.read_body(link, head)())
            with self.news:
                if head.number == self._request_id:
                    self._report(connection, Loss(connection.site, reason, head.tag == Tag.ABORT))
            return
        late = head.number != self._request_id or connection not in self._awaited
        body = StoredBody(link, head, self._slots, late=late)
        with self.news:
            if head.number == self._request_id and self._report(
                connection, Reply(connection.site, body)
            ):
                self._late.supersede(connection.site)
                return
        self._keep_late(connection.site, head.number, body)

    def _keep_late(self, site: str, request_id: int, body: StoredBody) -> None:
        try:
            body.set_aside()
        except OSError as error:
            log.warning(f"a late reply from {site} was dropped: {error}")
            return
        with self.news:
            if site in self._sites:
                self._late.keep(site, request_id, body)
                self.news.notify_all()
