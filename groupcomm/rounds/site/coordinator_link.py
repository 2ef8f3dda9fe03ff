"""A site's I/O: its session with the driver, and its link to the current coordinator.

A site only makes outgoing connections, unless it forwards pushes.
A thread reads requests as they come, and puts them in the inbox.
"""

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from groupcomm.errors import CollectiveTimeout
from groupcomm.log import WarningSchedule, log
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.rounds_rules import PUSHES_MISSED
from groupcomm.rounds.messages import Manifest, RequestHeader, Tag, link_key
from groupcomm.rounds.participant import Participant
from groupcomm.rounds.push.transfers import Transfers
from groupcomm.rounds.rejoining import may_rejoin
from groupcomm.rounds.site.inbox import InboxEntry, RequestInbox
from groupcomm.rounds.site.request import Request
from groupcomm.runtime.settings import Settings
from groupcomm.runtime.vitals import Figures
from groupcomm.transport import liveness
from groupcomm.transport.links.handshake import MESSAGES, PUSH, SITE, Credentials, Dial, Refused
from groupcomm.transport.messages import framing
from groupcomm.values.serialization import SerializedValue

_REDIAL_SECONDS = 0.25
_CATCH_UP_SECONDS = 0.05


class CoordinatorLink(Participant):
    """Receives requests for a `Site`, and reconnects whenever the coordinator changes."""

    role = m.SITE

    def __init__(
        self,
        settings: Settings,
        patience: framing.Patience,
        earlier: RequestInbox | None,
        *,
        allow_pickle: bool,
        forward: bool,
        rejoin: bool,
    ) -> None:
        self._allow_pickle, self._forward, self._rejoin = allow_pickle, forward, rejoin
        self._transfers = Transfers(lambda: self.endpoint, self._tell, self._complete)
        self._link: socket.socket | None = None
        self._linked_to: m.Member | None = None
        self._writing = threading.Lock()
        self._reading = False
        self.inbox = RequestInbox(settings.task) if earlier is None else earlier
        self._has_rejoined = earlier is not None
        self._requests: weakref.WeakValueDictionary[int, Request] = weakref.WeakValueDictionary()
        self._last_request_id = 0
        self._trouble = ""
        self._unlinked_since, self._warnings = 0.0, WarningSchedule()
        self._dialling, self._cut_off_until = True, 0.0
        self.run_is_over = False
        self._sent = self._received = self._taken = 0
        self._waited, self._has_work = 0.0, False
        super().__init__(settings, patience)
        self._unlinked_since = time.monotonic()
        self._reader = threading.Thread(target=self._serve, name="groupcomm-site", daemon=True)
        self._reader.start()

    def _listen(self) -> m.Contact:
        if not self._forward:
            return super()._listen()
        listener = self._open_listener(self.endpoint, self._credentials)
        listener.handlers[PUSH] = self._transfers.accept
        listener.start()
        return listener.contact

    def _credentials(self, epoch: int, caller: bytes) -> Credentials:
        if epoch != PUSH:
            raise Refused("this reader only passes pushes on")
        return self._transfers.credentials(caller)

    # The user's thread

    @property
    def exhausted(self) -> bool:
        """Whether no more requests will come."""
        is_drained = not (self._dialling or self.inbox or self.inbox.has_loss)
        return bool(self.ended) or (self.run_is_over and is_drained)

    def take(self, seconds: float) -> Request | None:
        """Return the newest request, or None after this many seconds or once the run is over."""
        deadline = time.monotonic() + seconds
        while not self.ended:
            self.retire_if_asked()
            with self.news:
                if self.inbox:
                    # The reader may have been kept from the GIL, with newer requests waiting.
                    self.news.wait_for(self._caught_up, _CATCH_UP_SECONDS)
                if self.inbox:
                    entry = self.inbox.take()
                    self._taken, self._has_work = self._taken + 1, True
                    if entry.nbytes and self._link:
                        self._transfers.report(entry.number, Tag.TAKEN, entry.request.name)
                    return entry.request
                if self._dialling:
                    self._check_wait()
                    if (rest := deadline - time.monotonic()) <= 0:
                        return None
                    started, self._has_work = time.monotonic(), False
                    self.news.wait(min(rest, framing.TICK_SECONDS))
                    self._waited += time.monotonic() - started
                    continue
            try:
                if self.run_is_over:
                    self.inbox.report_loss()
                else:
                    self.check_open()
            finally:
                self.close()
        return None

    def show_progress(self) -> None:
        """Tell the coordinator that this site is making progress, though it takes no push."""
        self._transfers.report(0, Tag.TAKEN, "")

    def _count(self) -> Figures:
        traffic = self._sent + self._transfers.sent, self._received + self._transfers.received
        return Figures(self._taken, *traffic, self._waited, self._has_work)

    def _caught_up(self) -> bool:
        """Whether the reader's thread has handled every message that has arrived."""
        return not self._reading and not (self._link and framing.readable(self._link, 0))

    def _check_wait(self) -> None:
        """Warn while there is no coordinator, and raise once that has lasted for the timeout."""
        if self._link:
            return
        task, timeout = self.commit_state.task, self.settings.policy.timeout
        waited, trouble = time.monotonic() - self._unlinked_since, self._trouble
        is_cut_off = not self.commit_state.connected or bool(self.commit_state.shortage)
        if self._rejoin and is_cut_off:
            self._cut_off_until = time.monotonic()
        if min(waited, time.monotonic() - self._cut_off_until) >= timeout:
            raise CollectiveTimeout(f"{task} had no coordinator for {timeout:g} s: {trouble}")
        if self._warnings.is_due(waited):
            log.warning(f"{task} has waited {waited:.0f} s for a coordinator: {trouble}")

    def _answer(
        self,
        coordinator: m.Member,
        request_id: int,
        tag: Tag,
        header: object,
        value: SerializedValue | None = None,
    ) -> None:
        with self._writing:
            link = self._link
            if link is None or self._linked_to != coordinator:
                return
            try:
                patience = partial(self._patience, coordinator, link)
                self._sent += framing.write(link, request_id, tag, header, value, patience)
            except BaseException as error:
                framing.hang_up(link)  # nothing can be read after half a message
                if not isinstance(error, OSError):
                    raise

    def _tell(self, number: int, tag: Tag, content: Any) -> None:
        if self._linked_to:
            self._answer(self._linked_to, number, tag, content)

    def _finish_with_peers(self, error: str) -> None:
        self._transfers.flush_reports()
        if self._linked_to and self._last_request_id:
            self._answer(self._linked_to, self._last_request_id, Tag.FAIL, error or "it left")
        if link := self._link:
            # Keep reading: a close with unread bytes resets the link, and loses the last reply.
            framing.hang_up(link, socket.SHUT_WR)
        if self._reader is not threading.current_thread():
            self._reader.join(self.heartbeat_timeout)
        if link:
            framing.hang_up(link)

    # The reader's thread

    def _serve(self) -> None:
        commit_state = self.commit_state
        while not (self.ended or self.run_is_over or commit_state.dismissed):
            view = commit_state.newest
            self._trouble = "the group has none"
            if view.coordinator:
                self._connect(view, view.coordinator)
            with self.news:
                self.news.wait_for(partial(self._has_news, view), _REDIAL_SECONDS)
        with self.news:
            dismissed = commit_state.dismissed
            if self.run_is_over or (dismissed and dismissed.kind == "closed"):
                self.inbox.expects_pushes |= bool(dismissed and PUSHES_MISSED in dismissed.reason)
                self.inbox.end_run(is_confirmed=self.run_is_over)
                self.run_is_over = True
            elif self._rejoin and may_rejoin(self):
                self.inbox.discard()  # it keeps the pushes, which count as received
            else:
                self.inbox.clear()
            self._dialling = False
            self.news.notify_all()

    def _has_news(self, view: m.View) -> bool:
        commit_state = self.commit_state
        return bool(
            self.ended
            or self.run_is_over
            or commit_state.dismissed
            or commit_state.newest is not view
        )

    def _connect(self, view: m.View, coordinator: m.Member) -> None:
        address = self.endpoint.address_of(coordinator.contact)
        self._trouble = f"{coordinator.name} does not answer at {address}"
        try:
            own = view.members[view.ranks[self.commit_state.task]]
            place = SITE if own.serial else MESSAGES, link_key(view, own)
            dial = Dial(address, coordinator.contact.token, self.endpoint.own, *place)
            link = framing.connect(dial, partial(self._patience, coordinator, None))
            with contextlib.closing(link):
                self._read_requests(coordinator, link)
        except OSError as error:
            self._trouble += f" ({error})"
        except Exception as error:
            log.warning(f"a request from {coordinator.name} could not be read: {error!r}")

    def _patience(self, coordinator: m.Member, link: socket.socket | None) -> None:
        """Raise, to end a wait on the socket, if the coordinator or the link is gone."""
        dismissed = self.commit_state.dismissed
        if link and dismissed and dismissed.kind == "closed" and framing.readable(link, 0):
            return  # the dismissal came before the coordinator's last messages were read
        if (
            dismissed
            or self.commit_state.newest.coordinator != coordinator
            or (self.ended and not link)
        ):
            raise ConnectionAbortedError("it is gone")
        if link and liveness.unanswered_seconds(link) > self.heartbeat_timeout:
            raise ConnectionAbortedError("its link broke")

    def _read_requests(self, coordinator: m.Member, link: socket.socket) -> None:
        liveness.keep_alive(link, self.heartbeat_timeout)
        patience = partial(self._patience, coordinator, link)
        try:
            with self.news:
                self._link, self._linked_to = link, coordinator
                self._transfers.report(0, Tag.UNREAD, self.inbox.start_link(coordinator))
            while not self.run_is_over:
                if framing.readable(link, framing.TICK_SECONDS):
                    self._reading = True
                    self._read_message(coordinator, link, patience)
                else:
                    patience()
        finally:
            framing.hang_up(link)
            self._transfers.release()
            self._transfers.flush_reports()  # drops them: the next coordinator has its own numbers
            with self._writing, self.news:
                self.inbox.end_link()
                self._link, self._reading, self._last_request_id = None, False, 0
                self._unlinked_since, self._warnings = time.monotonic(), WarningSchedule()
                why = "the run is over" if self.run_is_over else "the coordinator was lost"
                for request in self._requests.values():
                    if request._header.wants_reply:
                        request._cancel_reason = request._cancel_reason or why
                self._requests.clear()
                self.news.notify_all()

    def _read_message(
        self, coordinator: m.Member, link: socket.socket, patience: framing.Patience
    ) -> None:
        head = framing.read_head(link, patience)
        content, arrived = head.header, time.monotonic()
        open_value = framing.read_body(link, head, patience)
        self._received += head.message_bytes
        if head.tag in (Tag.VALUE, Tag.MANIFEST):
            self._take_request(coordinator, head, open_value, arrived)
        elif head.tag == Tag.SLICE:
            self._transfers.take(head.number, content, open_value())
        elif head.tag == Tag.SOURCE:
            self._follow_source(head.number, content)
        elif head.tag == Tag.RELEASE:
            self._transfers.release(head.number)
        with self.news:
            request = self._requests.get(head.number)
            if head.tag == Tag.END:
                self.run_is_over = True
            elif head.tag == Tag.RELEASE:
                self.inbox.cancel(head.number)
            elif head.tag == Tag.MISSED:
                self._note_missed(head.number, *content)
            elif request and head.tag in (Tag.OVER, Tag.ABORT):
                request._cancel_reason = content or "the round has ended"
                if head.tag == Tag.ABORT:
                    self.inbox.discard(request)
            self._reading = False
            self.news.notify_all()

    def _take_request(
        self,
        coordinator: m.Member,
        head: framing.Head,
        open_value: Callable[[], Any],
        arrived: float,
    ) -> None:
        fields, seconds, nbytes, manifest = head.header
        number, header = head.number, RequestHeader(*fields)
        if not header.wants_reply and self.inbox.has_had(number, header.name):
            self._transfers.report(number, Tag.RECEIVED)  # the first receipt was lost with its link
            self._transfers.report(number, Tag.TAKEN, header.name)
            return
        if is_sliced := head.tag == Tag.MANIFEST:
            open_value = self._transfers.begin(number, Manifest(*manifest))
        answer, rest = (
            partial(self._answer, coordinator, number),
            seconds - (time.monotonic() - arrived),
        )
        request = Request(header, rest, open_value, answer, allow_pickle=self._allow_pickle)
        with self.news:
            self._requests[number], self._last_request_id = request, number
            self.inbox.add(InboxEntry(number, request, nbytes))
            if not is_sliced:
                self._complete(number)

    def _complete(self, number: int) -> None:
        with self.news:
            if self.inbox.complete(number):
                self._transfers.report(number, Tag.RECEIVED)
            self.news.notify_all()

    def _note_missed(self, number: int, name: str, was_away: bool) -> None:
        # A new process ignores pushes that an earlier process of the same name missed.
        is_own = not was_away or self._has_rejoined or self.inbox.expects_pushes
        if is_own and not self.inbox.has_had(number, name):
            self.inbox.miss(name)
        self._transfers.report(number, Tag.TOLD, name)

    def _follow_source(self, number: int, name: str | None) -> None:
        def find() -> m.Member | None:
            view = self.commit_state.newest
            return view.members[view.ranks[name]] if name in view.ranks else None

        # The coordinator may have heard of that reader a moment before this site does.
        if name and not self._wait_until(lambda: bool(find()), _REDIAL_SECONDS):
            self._transfers.report(number, Tag.BAD_SOURCE, name)
        self._transfers.fetch_from(number, find())
