"""Watches a stalled call: it tells the driver, then warns, and finally times out."""

import math
from collections.abc import Callable

from groupcomm.collectives.failures import shorten
from groupcomm.collectives.links import Links
from groupcomm.config.names import listing
from groupcomm.log import WarningSchedule
from groupcomm.protocol.messages import Waiting
from groupcomm.protocol.task.commit_state import CommitState

NOTICE_SECONDS = 1.0


class Watchdog:
    def __init__(
        self,
        commit_state: CommitState,
        links: Links,
        clock: Callable[[], float],
        warn: Callable[[str], None],
        signature: str,
        timeout: float,
    ) -> None:
        self._commit_state, self._links, self._clock, self._warn = commit_state, links, clock, warn
        self._signature = signature
        self._call = commit_state.returned + 1
        self.timeout = timeout
        self.deadline = clock() + timeout
        self.wanted = ""  # those that a safe point waits for
        self._told = False
        self._traffic = -1
        self.moved()

    def moved(self) -> None:
        self._still_since = self._clock()
        self._next_notice, self._warnings = NOTICE_SECONDS, WarningSchedule()

    def expired(self) -> bool:
        """Send any notice or warning that is due, and return whether the call has timed out."""
        now, traffic = self._clock(), self._links.traffic()
        if traffic != self._traffic:
            self._traffic = traffic
            self.moved()
        still = now - self._still_since
        if still >= self._next_notice:
            # The last notice before a warning asks the driver who is late.
            ask_at = self._warnings.next - NOTICE_SECONDS
            ask = still >= ask_at
            self._next_notice = math.inf if ask else ask_at
            self._tell(Waiting(self._commit_state.view.epoch, self._call, self._signature, ask))
        elif self._warnings.is_due(still):
            self._next_notice = self._warnings.next - NOTICE_SECONDS
            call = shorten(self._signature) or "a call"
            self._warn(
                f"{self._commit_state.task} has waited {still:.0f} s in {call} for {self._whom()}"
            )
        return now >= self.deadline

    def awaited(self) -> tuple[str, ...]:
        return tuple(
            self._commit_state.view.names[rank] for rank in sorted(self._links.engine.awaited())
        )

    def end(self) -> None:
        if self._told:
            self._tell(Waiting(self._commit_state.view.epoch, 0))

    def _tell(self, waiting: Waiting) -> None:
        self._told = True
        if self._commit_state.connected:
            self._commit_state.post(waiting)

    def _whom(self) -> str:
        commit_state = self._commit_state
        if self.wanted:
            return f"{self.wanted} to join"
        if commit_state.shortage and commit_state.fenced:
            return f"a verdict: {commit_state.shortage}"
        if (
            commit_state.connected
            and commit_state.late.call == self._call
            and commit_state.late.tasks
        ):
            return listing(commit_state.late.tasks)
        if commit_state.fenced:
            return (
                "the driver's verdict"
                if commit_state.connected
                else "the driver, which is out of reach"
            )
        return listing(self.awaited())
