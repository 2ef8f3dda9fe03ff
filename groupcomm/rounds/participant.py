"""The part of a session that a coordinator and a site share: closing, retiring and forking."""

import atexit
import sys
import threading
from collections.abc import Callable
from dataclasses import replace

from groupcomm.collectives.failures import dismissal_error
from groupcomm.errors import GroupShutdown, Retired
from groupcomm.protocol import messages as m
from groupcomm.runtime.session import DriverSession, describe
from groupcomm.runtime.settings import Settings
from groupcomm.runtime.vitals import Figures
from groupcomm.transport.descriptors import AfterFork
from groupcomm.transport.links.handshake import PROBE, Credentials
from groupcomm.transport.links.listener import Endpoint, Listener
from groupcomm.transport.messages.framing import Patience
from groupcomm.transport.routing.probes import answer_probe, start_probe


class Participant(DriverSession):
    """A task's session in a group that runs rounds. Once closed, `ended` is the error to raise."""

    has_safe_points = True

    def __init__(self, settings: Settings, patience: Patience = lambda: None) -> None:
        self.ended: BaseException | None = None
        self._closing = threading.RLock()
        super().__init__(settings, patience)
        self._figures = self._count
        self._after_fork = AfterFork(self._disown)
        atexit.register(self._at_exit)

    def check_open(self) -> None:
        """Raise if this task has left the group, or the driver has dismissed it."""
        if self.ended:
            raise self.ended.with_traceback(None)
        if self.commit_state.dismissed:
            raise dismissal_error(self.commit_state)

    def retire_if_asked(self) -> None:
        """Leave and raise `Retired`, if the task has been asked to retire."""
        if self.commit_state.retiring and not self.ended:
            self.close()
            self.ended = Retired(self.commit_state.exit_code)
            raise self.ended

    def close(self, error: str = "") -> None:
        """Leave the group. An `error` tells the driver and the peers that the task failed."""
        with self._closing:
            if self.ended:
                return
            with self.news:
                self.ended = GroupShutdown(f"task {self.commit_state.task} has left the group")
                self.news.notify_all()
            try:
                self._finish_with_peers(error)
            finally:
                self.leave(error)
                atexit.unregister(self._at_exit)

    def _open_listener(
        self, endpoint: Endpoint, choose: Callable[[int, bytes], Credentials]
    ) -> Listener:
        """Return a listener that answers probes. `choose` gives the credentials of other links."""
        own = endpoint.own

        def credentials(epoch: int, caller: bytes) -> Credentials:
            return own if epoch == PROBE else choose(epoch, caller)

        endpoint = replace(endpoint, own=own._replace(choose=credentials))
        listener = self._listener = Listener(endpoint, None, lambda: None)
        self._resources.callback(listener.close)
        listener.handlers[PROBE] = answer_probe
        return listener

    def _hear(self, message: m.ToTask | None) -> None:
        if isinstance(message, m.Probe):
            dial, post = self._listener.dial, self.commit_state.post
            start_probe(lambda peer, *place: dial(peer.contact, *place), message, post)
        super()._hear(message)

    def _count(self) -> Figures:
        """Return the totals for the task's next report to the driver."""
        raise NotImplementedError

    def _finish_with_peers(self, error: str) -> None:
        """Finish the exchanges with peers, before the driver is told that this task is leaving."""
        raise NotImplementedError

    def _disown(self) -> None:
        self.ended = GroupShutdown("a forked process cannot use its parent's rounds: join anew")
        self._closing = threading.RLock()

    def _at_exit(self) -> None:
        self.close(describe(getattr(sys, "last_value", None)))
