"""A coordinator's sessions, one after another: with `rejoin`, a new one follows each lost one."""

import atexit
import contextlib
import math
import sys
import threading
import time
from concurrent.futures import Future, wait
from functools import partial

from groupcomm.errors import GroupCommError, GroupShutdown, Retired
from groupcomm.log import log
from groupcomm.protocol.messages import SITE
from groupcomm.rounds.coordinator.session import CoordinatorSession
from groupcomm.rounds.rejoining import join_again, may_rejoin
from groupcomm.runtime.session import describe
from groupcomm.transport.messages.framing import TICK_SECONDS, Patience
from groupcomm.transport.resources import start_thread

_LAST_REJOIN_SECONDS = 30.0


class CoordinatorSessions:
    """Holds the current session. It rejoins on a thread, even while the program is busy."""

    def __init__(self, first: CoordinatorSession, *, rejoin: bool) -> None:
        self.last = first
        self._next: Future[None] | None = None
        self._give_up_at = math.inf
        self._starting = threading.Lock()
        if rejoin:
            self._watch(first)
            atexit.register(self._at_exit)

    def current(self, patience: Patience = lambda: None) -> CoordinatorSession:
        """Return the session. After an outage, wait for the next one."""
        if not self.last.ended:
            self._start_rejoining(self.last)
        while future := self._next:
            if wait([future], TICK_SECONDS).done:
                future.result()
            patience()
        return self.last

    def close(self, error: str = "") -> None:
        """End the run. An evicted coordinator rejoins first, since only a member can do that."""
        atexit.unregister(self._at_exit)
        if error or self._give_up_at < math.inf or (self.last.ended and not self._next):
            self._give_up_at = 0.0
            self.last.close(error)
            return
        self._give_up_at = time.monotonic() + _LAST_REJOIN_SECONDS
        try:
            while True:
                (session := self.current()).close()
                if not (session.rejoins and may_rejoin(session)):
                    return
                self._start_rejoining(session)
        except (GroupCommError, Retired):
            task = self.last.commit_state.task
            log.warning(f"{task} is out of the group, and cannot tell its sites that the run ends")
            self.last.unreached = self.last.report_unreached()

    def _at_exit(self) -> None:
        self.close(describe(getattr(sys, "last_value", None)))

    def _watch(self, session: CoordinatorSession) -> None:
        def on_outage() -> None:
            with contextlib.suppress(GroupCommError):  # the next call tries again
                if not session.ended:
                    self._start_rejoining(session)

        session.rejoins, session.on_outage = True, on_outage

    def _start_rejoining(self, old: CoordinatorSession) -> None:
        with self._starting:
            if old is self.last and old.rejoins and may_rejoin(old) and not self._next:
                future = Future[None]()
                start_thread("groupcomm-rejoining", partial(self._rejoin, old, future))
                self._next = future

    def _rejoin(self, old: CoordinatorSession, future: Future[None]) -> None:
        def patience() -> None:
            if old.commit_state.retiring:
                raise Retired(old.commit_state.exit_code)
            if time.monotonic() >= self._give_up_at:
                raise GroupShutdown(f"task {old.commit_state.task} has left the group")

        count = sum(each.role == SITE for each in old.commit_state.newest.members)
        try:
            with self._starting:  # wait until `_next` is set, before the old session closes
                pass
            old.close()
            new = join_again(old, lambda settings: CoordinatorSession(settings, old.port, patience))
            with new.news:  # a driver that has lost the group gets it back task by task
                new.news.wait_for(lambda: len(new.sites()) >= count, new.heartbeat_timeout)
            new.inherit(old)
            self._watch(new)
            with self._starting:
                self.last, self._next = new, None
            if time.monotonic() >= self._give_up_at:
                new.close("it was closed while it rejoined")
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)
