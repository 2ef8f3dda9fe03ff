"""Keeps a task from leaving before the messages that it has sent have arrived."""

import time

from groupcomm.config.names import listing
from groupcomm.errors import PeerLost
from groupcomm.log import WarningSchedule, log
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.protocol.task_state import Dismissal
from groupcomm.runtime import exits
from groupcomm.transport.messages.messenger import Messenger
from groupcomm.transport.messages.peer import Peer

_LOOK_SECONDS = 0.005
_FAILING_SECONDS = 1.0  # a task that has failed must not hold up the others' healing


class Delivery:
    """Waits for the receipts of a task's last messages. It implements the messenger's `Wait`."""

    call = "close()"
    tag: int | None = None
    names: tuple[str, ...] = ()
    peers: tuple[Peer, ...] = ()
    since = 0.0

    def __init__(
        self, messenger: Messenger, commit_state: CommitState, timeout: float, patience: float
    ) -> None:
        self._messenger, self._commit_state = messenger, commit_state
        self._timeout, self._patience = timeout, patience
        self._has_waited = False
        self._loss: PeerLost | None = None  # until it has been raised

    def step(self) -> bool:
        """Do nothing: only posted calls are stepped, and this is never one."""
        return True

    def wait(self, *, has_failed: bool = False) -> None:
        """Wait for the receipts, once, and log which messages have none."""
        if not self._has_waited:
            self._has_waited = True
            self._name_missing(self._await_receipts(has_failed), has_failed)

    def raise_loss(self) -> None:
        """Raise `PeerLost`, once, if messages were lost and the program has not been told."""
        loss, self._loss = self._loss, None
        if loss:
            raise loss

    def fail_at_exit(self, *, is_exiting: bool) -> None:
        """Make the process exit with a failure if messages were lost and nobody is told."""
        if is_exiting:
            self._set_exit_code()
        elif self._loss:
            exits.register(self._set_exit_code)

    def _await_receipts(self, has_failed: bool) -> dict[Peer, int]:
        """Return how many messages each receiver lacks."""
        messenger, state = self._messenger, self._commit_state
        due = {peer: peer.outbox.written + peer.outbox.unwritten for peer in messenger.peers()}
        failures = {peer: peer.failures for peer in due}
        self.since, warnings = time.monotonic(), WarningSchedule()
        linked_at = dict.fromkeys(due, self.since)

        def is_awaited(peer: Peer) -> bool:
            # Without the driver, a receiver's death shows only in that no link to it opens.
            if peer.is_linked or (state.connected and not state.dismissed):
                linked_at[peer] = now
            is_hopeless = peer.failures > failures[peer] or now > linked_at[peer] + self._patience
            return bool(peer.outbox.unwritten or peer.unconfirmed) and not is_hopeless

        now, messenger.is_closing = self.since, True
        self.peers = tuple(due)
        try:
            messenger.begin(self)
            while peers := tuple(filter(is_awaited, self.peers)):
                self.peers, self.names = peers, tuple(peer.name for peer in peers)
                is_brief = has_failed or self._is_expelled()
                if now - self.since >= (_FAILING_SECONDS if is_brief else self._timeout):
                    break
                if warnings.is_due(now - self.since):
                    log.warning(
                        f"{state.task} has waited {now - self.since:.0f} s for its messages to "
                        f"arrive at {listing(self.names)}"
                    )
                messenger.ask_for_receipts(peers)
                time.sleep(_LOOK_SECONDS)
                now = time.monotonic()
        finally:
            messenger.end(self)
        return {p: p.unconfirmed + max(count - p.outbox.written, 0) for p, count in due.items()}

    def _name_missing(self, missing: dict[Peer, int], has_failed: bool) -> None:
        state, unknown = self._commit_state, {}
        for peer in filter(missing.get, missing):
            count = "message" if missing[peer] == 1 else f"{missing[peer]} messages"
            waited = f"no receipt came in {time.monotonic() - self.since:.0f} s"
            text = f"the last {count} from {state.task} to {peer.name} may not have arrived: "
            log.warning(text := text + str(peer.failure or waited))
            has_healed = peer.is_lost and peer.member not in state.view.members
            if not (has_healed or peer.written_when_lost == peer.outbox.written):
                unknown[peer.name] = text
        if unknown and not (has_failed or self._is_expelled()):
            self._loss = PeerLost("; ".join(unknown.values()), listing(unknown))

    def _is_expelled(self) -> bool:
        dismissed = self._commit_state.dismissed
        return bool(dismissed and dismissed.kind != Dismissal.RETIRED)

    def _set_exit_code(self) -> None:
        if self._loss:
            exits.fail()
