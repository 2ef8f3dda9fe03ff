"""The two one-way links over which a task exchanges messages with one other."""

import contextlib
import errno
import select
import time
from collections import deque
from collections.abc import Callable
from enum import Enum

from groupcomm.collectives.engine import Status
from groupcomm.interruptions import ignoring_socket_errors
from groupcomm.native import native
from groupcomm.protocol.messages import Member, Stall
from groupcomm.transport import liveness
from groupcomm.transport.links.handshake import MESSAGES, Connection
from groupcomm.transport.links.shared_memory import Arena
from groupcomm.transport.resources import shortage
from groupcomm.transport.routing.routes import AnyDial, Routes

# Beyond this much that one task has sent and nobody has claimed, its next send waits for a recv.
UNCLAIMED_BYTES = 256 << 20
_NO_LIMIT = 2**64 - 1
_OVERHEAD_BYTES = 512  # what an unclaimed message counts for, beyond its length
# In place of an epoch: a link that only says that its dialler is closing, and wants receipts.
CLOSING = 2**64 - 16
_MOST_LINK_FAILURES = 5
_RETRY_SECONDS = 0.2
_LAST_RECEIPT_SECONDS = 0.5  # how long to wait for a receipt after a receiver's death


class Recheck(Enum):
    """When to serve a link again, in cases where polling its socket would not show the need."""

    AT_ONCE = 0
    SOON = 1


# What a link waits for: a `Recheck`, or a descriptor and its poll events, or nothing.
Need = Recheck | tuple[int, int] | None


class Peer:
    """The message queues and links to one other task.

    Any thread may use `inbox` and `outbox`. Only the messenger's thread calls `read`, `confirm` and
    `write`.
    """

    def __init__(self, activity: object, routes: Routes) -> None:
        self._routes = routes
        self.name = ""  # a link may come before the view that names its sender
        self.member: Member | None = None
        self.inbox, self.outbox = native.Inbox(activity), native.Outbox()
        self.incoming: deque[Connection] = deque()  # the first is being read
        self.unanswered: Connection | None = None  # still in its handshake, so it takes no receipt
        self.dial: Callable[[int], tuple[AnyDial, Arena | None]] | None = None
        self.waits: set[object] = set()
        self.inbox.waits = self.waits
        self.is_remote = False  # on another machine, so unconfirmed messages are resent
        self.gone_at = 0.0
        self.is_lost = False  # it died or was evicted, so its link may never close
        self.is_closing = False  # it is closing, so `UNCLAIMED_BYTES` does not apply
        self.wants_receipt = False
        self.failure: Exception | None = None  # why the last messages to it were given up
        self.failures = 0
        self.written_when_lost = -1  # how many had been sent when a call last raised `PeerLost`
        self.stall: Stall | None = None  # the last one on the way to it
        self.cut_off: Stall | None = None  # its report that it has no route to this task
        self.retry_at = 0.0
        self._is_reading = False
        self._dialling: AnyDial | None = None
        self._announcing: AnyDial | None = None
        self._has_announced = False
        self._outgoing: Connection | None = None
        self._arena: Arena | None = None
        self._link_failures: list[float] = []  # when links have failed, since the last receipt
        self._read_to_end = 0  # how many had been sent when it closed a link with nothing unread

    @property
    def gone(self) -> bool:
        """Whether the peer is out of the group."""
        return bool(self.gone_at)

    @property
    def is_linked(self) -> bool:
        """Whether the outgoing link is open."""
        return self._outgoing is not None

    @property
    def unconfirmed(self) -> int:
        """How many of the messages that were sent to it are not known to have arrived."""
        # A receiver that dies at once sends no receipt. While it lives, a proxy may have hung up.
        implied = self._read_to_end if self.is_lost or not self.is_remote else 0
        confirmed = max(self.outbox.confirmed, implied)
        return int(self.outbox.written - confirmed)

    def connections(self) -> list[Connection]:
        """Return the open links."""
        return [*self.incoming.copy(), *filter(None, [self._outgoing])]

    def read(self, *, is_last: bool) -> Need:
        """Move newly arrived messages into the inbox. With `is_last`, this task is closing."""
        inbox = self.inbox
        while self.incoming:
            connection, wanted = self.incoming[0], bool(self.waits) or is_last
            attended, inbox.attended = inbox.attended, False
            # A socket would wake this thread for each message that a `recv` is about to read.
            if inbox.busy or (attended and not connection.maps and not wanted):
                return Recheck.SOON
            self._is_reading = self._is_reading or inbox.attach(connection)
            limit = _NO_LIMIT if wanted or self.is_lost or self.is_closing else UNCLAIMED_BYTES
            status = Status.BROKEN if inbox.fault else inbox.drain(limit, wanted)
            if status in (Status.MOVED, Status.DECLINED):
                return Recheck.AT_ONCE if status == Status.MOVED else Recheck.SOON
            is_replaced = self.is_remote and len(self.incoming) > 1
            if status == Status.BLOCKED and not (self.is_lost or is_replaced):
                return connection.socket.fileno(), select.POLLIN
            if not inbox.attach(None):
                return Recheck.SOON
            self._is_reading = False
            self.incoming.popleft().close()
        return None

    def confirm(self, *, at_once: bool) -> Need:
        """Send the peer a receipt with the number of its messages that have arrived."""
        inbox = self.inbox
        if inbox.fault or not inbox.owes_receipt:
            return None
        if self.incoming[0] is not self.unanswered:
            inbox.confirm(at_once)
        return Recheck.SOON if inbox.owes_receipt else None

    def write(self) -> Need:
        """Send what is queued, over a new link if need be, and read the receipts."""
        outbox, connection, patience = self.outbox, self._outgoing, self._routes.meetings.patience
        if outbox.busy:
            return Recheck.SOON
        is_open = connection is not None and self._read_receipts()
        if self.gone:
            deadline = self.gone_at + (_LAST_RECEIPT_SECONDS if self.is_lost else patience)
            if is_open and self.unconfirmed and time.monotonic() < deadline:
                return Recheck.SOON
            return self._give_up(ConnectionError("it is no longer in the group"))
        if not connection:
            return self._connect()
        if self.is_remote and liveness.has_stalled(
            connection.socket, len(self._link_failures), patience
        ):
            self.stall, is_open = self._routes.report_stall(self.name, connection), False
        if not is_open:
            return self._replace_link()
        status = outbox.flush()
        if status == Status.MOVED:
            return Recheck.AT_ONCE
        if status == Status.BROKEN:
            if not self._read_receipts():
                return self._replace_link()
            return Recheck.AT_ONCE if self._hang_up() else Recheck.SOON  # a message was cut short
        is_full = status == Status.BLOCKED and not connection.maps
        return connection.socket.fileno(), select.POLLIN | select.POLLOUT * is_full

    def ask_for_receipt(self) -> None:
        """Prompt the peer to read and confirm all that this task has sent, even past its limit."""
        outbox, connection, is_wanted = self.outbox, self._outgoing, self.wants_receipt
        self.wants_receipt = False
        if not (is_wanted and connection and self.dial):
            return
        with ignoring_socket_errors():
            if connection.maps:
                connection.socket.send(b"\0")
        may_be_full = outbox.nbytes + _OVERHEAD_BYTES * outbox.written >= UNCLAIMED_BYTES
        if may_be_full and not self._has_announced:
            announcing, self._announcing = self._announcing, None
            with contextlib.ExitStack() as closing, ignoring_socket_errors():
                announcing = announcing or self.dial(CLOSING)[0]
                closing.callback(announcing.close)
                self._has_announced = announcing.step()
                if self._has_announced:
                    announcing.connection.close()
                else:
                    self._announcing = announcing
                    closing.pop_all()

    def is_finishing(self) -> bool:
        """Whether an incoming message, or the receipt for one, is still in transit."""
        inbox = self.inbox
        if inbox.fault or not self.incoming:
            return False
        is_unacknowledged = self.is_remote and liveness.unacknowledged_bytes(
            self.incoming[0].socket
        )
        return bool(inbox.is_mid_message or inbox.owes_receipt or is_unacknowledged)

    def close(self) -> None:
        """Let go of both links, once no other thread is using them."""
        self.outbox.cancel(True)
        if self._announcing:
            self._announcing.close()
        while not (self._hang_up() and self.inbox.attach(None)):
            time.sleep(0.001)
        while self.incoming:
            self.incoming.popleft().close()
        self.inbox.queues.clear()

    def _read_receipts(self) -> bool:
        """Return whether the link is still open."""
        before, is_open = self.outbox.confirmed, self.outbox.read_receipts()
        if self.outbox.confirmed > before:
            self._link_failures, self.stall = [], None
        return bool(is_open)

    def _replace_link(self) -> Need:
        if not self._hang_up():
            return Recheck.SOON
        if not (self.outbox.pending or self.unconfirmed):
            return None
        now, failed_at = time.monotonic(), self._link_failures
        self.retry_at = now + _RETRY_SECONDS * len(failed_at)
        failed_at.append(now)
        patience = self._routes.meetings.patience * self.is_remote
        if len(failed_at) >= _MOST_LINK_FAILURES and now >= failed_at[0] + patience:
            return self._give_up(ConnectionError(str(self.stall or "its link keeps breaking")))
        return Recheck.AT_ONCE

    def _connect(self) -> Need:
        if time.monotonic() < self.retry_at:
            return None
        self.retry_at, patience = 0.0, self._routes.meetings.patience
        if not (self.dial and (self._dialling or self.outbox.pending or self.unconfirmed)):
            return None
        try:
            if not self._dialling:
                self._dialling, self._arena = self.dial(MESSAGES)
            if not self._dialling.step():
                if not self._dialling.needs_clock:
                    return next((link.fileno(), events) for link, events in self._dialling.polls())
                if self._dialling.unanswered_seconds() < patience:
                    return Recheck.SOON
                raise OSError(errno.EHOSTUNREACH, "no route leads to it, direct or relayed")
            liveness.keep_alive(self._dialling.connection.socket, patience)
        except OSError as error:
            own = shortage(error, f"open a link to {self.name}")
            return self._give_up(own or ConnectionError(f"its link broke ({error})"))
        self._outgoing, self._dialling = self._dialling.connection, None
        self.outbox.keeps_copies = self.is_remote
        self.outbox.is_relayed = bool(self._outgoing.relay)
        self.outbox.attach(self._outgoing, self._arena.memory if self._arena else None)
        return Recheck.AT_ONCE

    def _give_up(self, failure: Exception) -> Need:
        """Fail the sends that wait. Earlier ones are still retried, unless the peer is gone."""
        self.failure, self._link_failures = failure, []
        self.outbox.cancel(self.gone)
        if not self._hang_up():
            return Recheck.SOON
        self.retry_at = (
            0.0 if self.gone else time.monotonic() + _MOST_LINK_FAILURES * _RETRY_SECONDS
        )
        if self.is_remote and self.unconfirmed and not self.gone:
            ends = self._routes.task, self.name
            path = self.stall.path if self.stall else ends
            self._routes.stalls.report(Stall(ends, path, self.outbox.written))
        self.failures += 1
        return None

    def _hang_up(self) -> bool:
        outbox, link = self.outbox, self._outgoing
        written, is_direct = outbox.written, link and not (link.relay or outbox.pending)
        if link and is_direct and liveness.was_read_to_end(link.socket):
            self._read_to_end = written
        if not outbox.detach():
            return False
        for held in (self._outgoing, self._dialling, self._arena):
            if held:
                held.close()
        self._outgoing = self._dialling = self._arena = None
        return True
