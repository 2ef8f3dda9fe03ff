"""A site's sessions, one after another: with `rejoin`, a new one follows each that is lost."""

import threading
import time
from concurrent.futures import Future, wait
from functools import partial

from groupcomm.errors import GroupShutdown, OutOfGroup, Retired
from groupcomm.rounds.rejoining import join_again, may_rejoin
from groupcomm.rounds.site.coordinator_link import CoordinatorLink
from groupcomm.rounds.site.request import Request
from groupcomm.runtime.settings import Settings
from groupcomm.transport.messages.framing import TICK_SECONDS
from groupcomm.transport.resources import start_thread


class SiteSessions:
    """Holds the current session. It rejoins on a thread, so that `poll` never blocks on that."""

    def __init__(self, settings: Settings, options: dict[str, bool]) -> None:
        self._options, self.task = options, settings.task
        self._link = CoordinatorLink(settings, lambda: None, None, **options)
        self._next: Future[CoordinatorLink] | None = None
        self._is_draining = False  # the run has ended while the site was out of the group
        self._is_closed, self._closing = False, threading.RLock()

    @property
    def has_ended(self) -> bool:
        """Whether the site has left for good."""
        return bool(self._link.ended) and not self._next

    @property
    def exhausted(self) -> bool:
        """Whether no more requests will come."""
        inbox = self._link.inbox
        has_more = self._is_draining and (inbox or inbox.has_loss)
        return self._link.exhausted and not (self._next or has_more)

    def take(self, seconds: float) -> Request | None:
        """Return the newest request, or None after this many seconds or once the run is over."""
        deadline = time.monotonic() + seconds
        while not self._is_draining and self._has_rejoined(deadline):
            try:
                return self._link.take(max(0.0, deadline - time.monotonic()))
            except OutOfGroup:
                if self._is_closed or not (self._options["rejoin"] and may_rejoin(self._link)):
                    raise
                self._next = Future()
                start_thread("groupcomm-rejoining", partial(self._rejoin, self._next))
        if self._is_draining:
            if self._link.inbox:
                return self._link.inbox.take().request
            self._link.inbox.report_loss()
        return None

    def show_progress(self) -> None:
        """Tell the coordinator that this site is making progress, though it takes no push."""
        self._link.show_progress()

    def retire(self, exit_code: int) -> None:
        """Leave before the next request."""
        self._link.retire(exit_code)

    def close(self, error: str = "") -> None:
        """Leave the group, or stop trying to come back."""
        with self._closing:
            self._is_closed, self._is_draining, self._next = True, False, None
        self._link.close(error)

    def _has_rejoined(self, deadline: float) -> bool:
        while future := self._next:
            if self._link.commit_state.retiring:
                self.close()
                raise Retired(self._link.commit_state.exit_code)
            rest = max(0.0, deadline - time.monotonic())
            if wait([future], min(rest, TICK_SECONDS)).done:
                self._next = None
                if isinstance(future.exception(), GroupShutdown):
                    self._link.inbox.end_run(is_confirmed=False)  # it has ended meanwhile
                    self._is_draining = True
                    return False
                future.result()
            elif not rest:
                return False
        return True

    def _rejoin(self, future: Future[CoordinatorLink]) -> None:
        def patience() -> None:
            if self._is_closed:
                raise GroupShutdown(f"task {self.task} has left the group")

        try:
            link = join_again(
                self._link,
                lambda new: CoordinatorLink(new, patience, self._link.inbox, **self._options),
            )
        except BaseException as error:
            future.set_exception(error)
            return
        with self._closing:
            if self._is_closed:
                link.close()
            self._link = link
            future.set_result(link)
