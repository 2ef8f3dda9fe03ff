"""Serves a task's links for `send` and `recv` whenever the callers do not, on one thread.

So two tasks can send to each other at once, and a posted `irecv` or `isend` needs no thread.
"""

import contextlib
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from groupcomm.config.limits import REMEMBERED_TASKS
from groupcomm.native import native
from groupcomm.protocol.messages import Member, Stall, View
from groupcomm.transport import liveness
from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.links.handshake import MESSAGES, Connection, Greeted
from groupcomm.transport.links.listener import Listener, identity
from groupcomm.transport.links.shared_memory import Arena, open_message_arena
from groupcomm.transport.messages.framing import TICK_SECONDS
from groupcomm.transport.messages.peer import CLOSING, Peer, Recheck
from groupcomm.transport.resources import start_thread
from groupcomm.transport.routing.routes import AnyDial, Routes

_SOON_SECONDS = 0.004
_FINISH_SECONDS = 2.0  # how long a task that has left still takes a message that has begun


class PendingCall(Protocol):
    """A `send` or a `recv` that could not end at once."""

    call: str
    names: tuple[str, ...]
    peers: tuple[Peer, ...]
    tag: int | None  # None for a send
    since: float

    def step(self) -> bool:
        """Check the call's progress, and return whether it has ended."""


class Messenger:
    """Owns a task's links for `send` and `recv`, and the thread that serves them.

    `outboxes` and `inboxes` cache each peer's queues by rank and by name, for the fast path.
    """

    def __init__(
        self, listener: Listener, routes: Routes, on_failure: Callable[[str], None]
    ) -> None:
        self.outboxes: dict[int | str, Any] = {}
        self.inboxes: dict[int | str, Any] = {}
        self.routes_forgotten = 0
        self.activity = native.Event()  # set whenever a message has come or gone
        self.departed: deque[Peer] = deque()  # whose messages may still be claimed
        self.is_closing = False  # read without limit, so that no sender waits for this task
        self._listener, self._routes, self._on_failure = listener, routes, on_failure
        self._peers: dict[bytes, Peer] = {}
        self._waits: set[PendingCall] = set()
        self._waited = 0.0
        self._wakeup, self._closed = Wakeup(), False
        self._thread: threading.Thread | None = None
        self._scheduled: deque[Peer] = deque()
        self._posted: deque[PendingCall] = deque()
        # These belong to the thread.
        self._poll = select.poll()
        self._polled: dict[int, Peer] = {}
        self._descriptors: dict[Peer, list[int]] = {}
        self._queues: dict[int | None, dict[tuple[Peer, ...], deque[PendingCall]]] = {}
        self._watched: set[Peer] = set()  # to check on a timer, as well as by polling
        listener.handlers[MESSAGES], listener.handlers[CLOSING] = self._accept, self._hear_closing

    def start(self) -> None:
        """Start the thread."""
        self._thread = start_thread("groupcomm-messages", self._serve)

    def peer(self, view: View, member: Member) -> Peer:
        """Return the `Peer` for this member."""
        peer = self._find(identity(view.group_id, member))
        if not peer.name:
            peer.member, peer.is_remote = member, self._routes.is_remote(member)
        peer.name = member.name
        return peer

    def peers(self) -> list[Peer]:
        """Return every `Peer`, including those of former members."""
        return list(self._peers.copy().values())

    def open(self, view: View, member: Member, task: str) -> Peer:
        """Return the `Peer` for this member, set up so that `task` can send to it."""
        peer, me = self.peer(view, member), identity(view.group_id, view.members[view.ranks[task]])
        peer.dial = peer.dial or partial(self._dial, member, me)
        return peer

    def forget_routes(self) -> None:
        """Make the next `send` and `recv` look their peers up again."""
        self.routes_forgotten += 1
        self.outboxes.clear()
        self.inboxes.clear()

    def begin(self, wait: PendingCall, *, posted: bool = False) -> None:
        """Register a wait, so that its links are served. The thread completes a `posted` one."""
        self._waits.add(wait)
        for peer in wait.peers:
            if wait.tag is not None:
                peer.waits.add(wait)
            else:
                peer.retry_at = 0.0
        if posted:
            self._posted.append(wait)
        self._scheduled.extend(wait.peers)
        self._wakeup.ring()
        if posted and self._closed:
            self._end_posted()

    def end(self, wait: PendingCall) -> None:
        """Undo `begin`."""
        self._waits.discard(wait)
        for peer in wait.peers:
            peer.waits.discard(wait)
        if not self._waits:
            self._waited += time.monotonic() - wait.since

    def mark_gone(self, peer: Peer, *, graceful: bool) -> None:
        """Record that the peer has left the group. What it has sent can still be received."""
        self.departed.append(peer)
        peer.is_lost, peer.gone_at = not graceful, time.monotonic()
        self.forget_routes()
        self._schedule(peer)
        if len(self.departed) > REMEMBERED_TASKS:
            earlier = list(self.departed)[:-1]
            idle = (p for p in earlier if not (p.inbox.queues or p.incoming or p.unconfirmed))
            if oldest := next(idle, None):
                self.departed.remove(oldest)
                del self._peers[next(k for k, p in self._peers.copy().items() if p is oldest)]

    def look_at_links(self) -> None:
        """Have the thread check every link for stalls, and for messages in shared memory."""
        for peer in self.peers():
            if peer.connections():
                self._schedule(peer)

    def ask_for_receipts(self, peers: Iterable[Peer]) -> None:
        """Have these peers read all that was sent to them, and look for their receipts."""
        for peer in peers:
            peer.wants_receipt = True
            self._schedule(peer)

    def hear_stall(self, view: View, stall: Stall) -> None:
        """Record a stall that a relay or a sender has reported on one of this task's links."""
        others = set(stall.ends) - {self._routes.task}
        if len(others) == 1 and (name := others.pop()) in view.ranks:
            peer = self.peer(view, view.members[view.ranks[name]])
            if stall.messages:
                peer.cut_off = stall
            else:
                peer.stall = stall

    def note_lost(self, names: Iterable[str]) -> None:
        """Note that a call has told the program of these tasks' loss."""
        for peer in self.peers():
            if peer.name in names:
                peer.written_when_lost = peer.outbox.written

    def drop_relay(self, name: str) -> None:
        """Hang up the links through a lost member. If it is frozen, they would never break."""
        for peer in self._peers.copy().values():
            for connection in peer.connections():
                if connection.relay == name:
                    connection.hang_up()

    def bytes_by_peer(self) -> dict[str, tuple[int, int]]:
        """Return the bytes sent and received, by name."""
        totals: dict[str, tuple[int, int]] = {}
        for peer in self._peers.copy().values():
            sent, received = totals.get(peer.name, (0, 0))
            totals[peer.name] = sent + peer.outbox.nbytes, received + peer.inbox.nbytes
        return totals

    def seconds_waited(self) -> float:
        """Return the time that finished waits have taken."""
        peers = self._peers.copy().values()
        return (
            self._waited + float(sum(p.inbox.waited_ns + p.outbox.waited_ns for p in peers)) / 1e9
        )

    def oldest_wait(self) -> PendingCall | None:
        """Return the wait that has lasted longest, if there is any."""
        return min(self._waits.copy(), key=lambda wait: wait.since, default=None)

    def close(self) -> None:
        """Stop the thread and close every link. Posted calls fail in a last step."""
        self._closed = True
        self._wakeup.ring()
        if self._thread:
            self._thread.join()
        for peer in self._peers.copy().values():
            peer.close()
        self._end_posted()
        self._wakeup.close()

    def _find(self, key: bytes) -> Peer:
        return self._peers.get(key) or self._peers.setdefault(
            key, Peer(self.activity, self._routes)
        )

    def _dial(self, member: Member, caller: bytes, purpose: int) -> tuple[AnyDial, Arena | None]:
        with contextlib.ExitStack() as on_error:
            needs_arena = purpose == MESSAGES and self._listener.is_local(member.contact)
            arena = open_message_arena() if needs_arena else None
            if arena:
                on_error.callback(arena.close)
            dial = self._routes.dial(member, purpose, caller, arena)
            on_error.pop_all()
        return dial, arena

    def _schedule(self, peer: Peer) -> None:
        self._scheduled.append(peer)
        self._wakeup.ring()

    def _accept(self, greeted: Greeted, connection: Connection) -> None:
        peer = self._find(greeted.caller)
        if peer.inbox.fault:
            connection.close()
            return
        # Record the link before answering, so that no recv can miss a message that was sent.
        peer.unanswered = connection
        peer.incoming.append(connection)
        try:
            liveness.keep_alive(connection.socket, self._routes.meetings.patience)
            greeted.answer()
        except OSError:
            connection.hang_up()
        peer.unanswered = None
        self._schedule(peer)

    def _hear_closing(self, greeted: Greeted, connection: Connection) -> None:
        peer = self._find(greeted.caller)
        peer.is_closing = True
        self._schedule(peer)
        greeted.answer()
        connection.close()

    def _end_posted(self) -> None:
        self._file_posted()
        self._step_queues(list(self._queues))

    def _serve(self) -> None:
        try:
            self._take_turns()
            self._finish_reading()
        except BaseException as error:
            self._on_failure(f"its thread for send and recv failed: {error!r}")

    def _take_turns(self) -> None:
        self._poll.register(self._wakeup, select.POLLIN)
        turns: dict[Recheck, set[Peer]] = {Recheck.AT_ONCE: set(), Recheck.SOON: set()}
        next_soon = next_tick = 0.0
        while not self._closed:
            due, turns[Recheck.AT_ONCE] = turns[Recheck.AT_ONCE], set()
            needs_tick = self._queues or self._watched
            rest = _SOON_SECONDS if turns[Recheck.SOON] else TICK_SECONDS if needs_tick else None
            ready = self._poll.poll(0 if due else rest and 1000 * rest)
            due.update(self._polled[number] for number, _ in ready if number in self._polled)
            self._wakeup.clear()
            due.update(self._scheduled.popleft() for _ in range(len(self._scheduled)))
            tags = self._file_posted()
            if (now := time.monotonic()) >= next_soon:
                due |= turns[Recheck.SOON]
                turns[Recheck.SOON], next_soon = set(), now + _SOON_SECONDS
            if now >= next_tick:  # a `recv` may have read a message before this thread woke for it
                due.update(p for p in self._watched if p.inbox.owes_receipt or p.retry_at)
            for peer in due:
                self._serve_peer(peer, turns)
                tags |= peer.inbox.queues.keys() & self._queues.keys()
            self.activity.set()
            if now >= next_tick or any(peer.gone for peer in due):
                tags, next_tick = set(self._queues), now + TICK_SECONDS
            self._step_queues([*tags, None])

    def _serve_peer(self, peer: Peer, turns: dict[Recheck, set[Peer]]) -> None:
        for number in self._descriptors.pop(peer, ()):
            self._poll.unregister(number)
            del self._polled[number]
        is_last = self.is_closing
        for need in (peer.read(is_last=is_last), peer.confirm(at_once=is_last), peer.write()):
            if isinstance(need, Recheck):
                turns[need].add(peer)
            elif need:
                self._poll.register(*need)
                self._polled[need[0]] = peer
                self._descriptors.setdefault(peer, []).append(need[0])
        peer.ask_for_receipt()
        is_watched = peer.retry_at or (peer.incoming and not peer.incoming[0].maps)
        (self._watched.add if is_watched else self._watched.discard)(peer)

    def _finish_reading(self) -> None:
        """Confirm all that has come, so that its senders do not take it for lost."""
        deadline, peers = time.monotonic() + _FINISH_SECONDS, self.peers()
        while peers and time.monotonic() < deadline:
            moving = [peer for peer in peers if peer.read(is_last=True) is Recheck.AT_ONCE]
            for peer in peers:
                peer.confirm(at_once=True)
            peers = [peer for peer in peers if peer in moving or peer.is_finishing()]
            time.sleep(0 if moving or not peers else _SOON_SECONDS)

    def _file_posted(self) -> set[int | None]:
        waits = [self._posted.popleft() for _ in range(len(self._posted))]
        for wait in waits:
            self._queues.setdefault(wait.tag, {}).setdefault(wait.peers, deque()).append(wait)
        return {wait.tag for wait in waits}

    def _step_queues(self, tags: list[int | None]) -> None:
        """Complete the posted calls that are ready, in order for each tag and set of peers."""
        for tag in tags:
            queues = self._queues.get(tag, {})
            for peers, queue in list(queues.items()):
                while queue and queue[0].step():
                    self.end(queue.popleft())
                if not queue:
                    del queues[peers]
            if not queues:
                self._queues.pop(tag, None)
