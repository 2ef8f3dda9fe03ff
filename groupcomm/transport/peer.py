"""The two one-way links over which a task exchanges messages with one other."""

import errno
import select
import time
from collections import deque
from collections.abc import Callable
from enum import Enum

from groupcomm.collectives.engine import Status
from groupcomm.native import IS_COMPILED, native
from groupcomm.transport import liveness
from groupcomm.transport.handshake import Connection
from groupcomm.transport.relay import HELD_BYTES
from groupcomm.transport.resources import shortage
from groupcomm.transport.routes import AnyDial
from groupcomm.transport.shared_memory import Arena

# Beyond this much that one task has sent and nobody has claimed, its next send waits for a recv.
UNCLAIMED_BYTES = 256 << 20
_NO_LIMIT = 2**64 - 1
_HUNG_UP = getattr(select, "POLLRDHUP", 0)


class Turn(Enum):
    """When a link needs attention again, if polling its socket will not say."""

    AT_ONCE = 0
    SOON = 1


# What a link waits for: a turn, or a descriptor and its poll events, or nothing.
Need = Turn | tuple[int, int] | None


class Peer:
    """Any thread may use `inbox` and `outbox`. Only the messenger's thread moves them on."""

    def __init__(self, activity: object, patience: Callable[[], float]) -> None:
        self._patience = patience
        self.name = ""  # a link may come before the view that names its sender
        self.inbox, self.outbox = native.Inbox(activity), native.Outbox()
        self.incoming: deque[Connection] = deque()  # the first is being read
        self.dial: Callable[[], tuple[AnyDial, Arena | None]] | None = None
        self.waits: set[object] = set()
        self.is_remote = False  # it is on another machine, so a new link makes up for an old one
        self.on_stall: Callable[[], None] = lambda: None
        self.gone = False
        self.is_cut = False  # it did not say goodbye, so its link may never close
        self.failure: Exception | None = None  # why the last messages to it were given up
        self._is_reading = False
        self._dialling: AnyDial | None = None
        self._outgoing: Connection | None = None
        self._arena: Arena | None = None
        self._last_break = -1  # how many bytes had been sent then

    def connections(self) -> list[Connection]:
        """Return the open links."""
        return [*self.incoming.copy(), *filter(None, [self._outgoing])]

    def read(self) -> Need:
        """Keep the messages that have come."""
        inbox = self.inbox
        while self.incoming:
            connection, wanted = self.incoming[0], bool(self.waits)
            attended, inbox.attended = inbox.attended, False
            # A socket would wake this thread for each message that a `recv` is about to read.
            if inbox.busy or (attended and not connection.maps and not wanted):
                return Turn.SOON
            self._is_reading = self._is_reading or inbox.attach(connection)
            limit = _NO_LIMIT if wanted or self.is_cut else UNCLAIMED_BYTES
            status = Status.BROKEN if inbox.fault else inbox.drain(limit, wanted)
            if status in (Status.MOVED, Status.DECLINED):
                return Turn.AT_ONCE if status == Status.MOVED else Turn.SOON
            is_replaced = self.is_remote and len(self.incoming) > 1
            if status == Status.BLOCKED and not (self.is_cut or is_replaced):
                return connection.socket.fileno(), select.POLLIN
            if not inbox.attach(None):
                return Turn.SOON
            self._is_reading = False
            self.incoming.popleft().close()
        return None

    def write(self) -> Need:
        """Send what is queued, over a new link if need be."""
        outbox = self.outbox
        if outbox.busy:
            return Turn.SOON
        if self.gone:
            return self._give_up(ConnectionError("it is no longer in the group"))
        if not self._outgoing:
            return self._connect()
        connection = self._outgoing
        if self.is_remote and not connection.maps:
            is_silent = liveness.unanswered_seconds(connection.socket) > liveness.STALL_SECONDS
            if is_silent := is_silent and IS_COMPILED:
                self.on_stall()
            if is_silent or (not outbox.pending and _has_hung_up(connection)):
                return Turn.AT_ONCE if self._hang_up() else Turn.SOON
        status = outbox.flush()
        if status == Status.MOVED:
            return Turn.AT_ONCE
        if status == Status.BROKEN:
            if outbox.nbytes == self._last_break:
                return self._give_up(ConnectionError("its link broke"))
            self._last_break = outbox.nbytes
            return Turn.AT_ONCE if self._hang_up() else Turn.SOON
        if connection.maps:
            return connection.socket.fileno(), select.POLLIN
        if status == Status.BLOCKED:
            return connection.socket.fileno(), select.POLLOUT
        return (connection.socket.fileno(), _HUNG_UP) if self.is_remote else None

    def close(self) -> None:
        """Let go of both links, once no other thread is using them."""
        self.outbox.cancel()
        while not (self._hang_up() and self.inbox.attach(None)):
            time.sleep(0.001)
        while self.incoming:
            self.incoming.popleft().close()
        self.inbox.queues.clear()

    def _connect(self) -> Need:
        if not (self.dial and (self._dialling or self.outbox.pending)):
            return None
        try:
            if not self._dialling:
                self._dialling, self._arena = self.dial()
            if not self._dialling.step():
                if not self._dialling.needs_clock:
                    return next((link.fileno(), events) for link, events in self._dialling.polls())
                if self._dialling.unanswered_seconds() < self._patience():
                    return Turn.SOON
                raise OSError(errno.EHOSTUNREACH, "no route leads to it, direct or relayed")
            liveness.keep_alive(self._dialling.connection.socket, self._patience())
        except OSError as error:
            own = shortage(error, f"open a link to {self.name}")
            return self._give_up(own or ConnectionError(f"its link broke ({error})"))
        self._outgoing, self._dialling = self._dialling.connection, None
        self.outbox.keeps_copies = self.is_remote
        self.outbox.relayed_bytes = HELD_BYTES * bool(self._outgoing.relay)
        self.outbox.attach(self._outgoing, self._arena.memory if self._arena else None)
        return Turn.AT_ONCE

    def _give_up(self, failure: Exception) -> Need:
        self.failure, self._last_break = failure, -1
        self.outbox.cancel()
        return None if self._hang_up() else Turn.SOON

    def _hang_up(self) -> bool:
        if not self.outbox.detach():
            return False
        for held in (self._outgoing, self._dialling, self._arena):
            if held:
                held.close()
        self._outgoing = self._dialling = self._arena = None
        return True


def _has_hung_up(connection: Connection) -> bool:
    poll = select.poll()
    poll.register(connection.socket, _HUNG_UP)
    return bool(poll.poll(0))
