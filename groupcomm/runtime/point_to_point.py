"""The slow path of `send` and `recv`: resolving names, waiting, timeouts and errors.

After the first call to a peer, later ones use its cached queue directly, and come here only to
wait.
"""

import time
from concurrent.futures import Future
from functools import partial
from typing import Any

from groupcomm.collectives.call import read_task
from groupcomm.collectives.failures import dismissal_error
from groupcomm.config.names import listing
from groupcomm.errors import ArgumentError, CollectiveTimeout, ConfigError, PeerLost
from groupcomm.interruptions import CannotContinue
from groupcomm.log import WarningSchedule, log
from groupcomm.runtime.dispatcher import Dispatcher
from groupcomm.runtime.session import describe
from groupcomm.runtime.settings import check_timeout
from groupcomm.transport.messages.framing import TICK_SECONDS
from groupcomm.transport.messages.peer import Peer

MISSING: Any = object()
TAG_BITS = 64
_TAG_LIMIT = 1 << TAG_BITS - 1


def send(dispatcher: Dispatcher, value: Any, to: Any, tag: Any, timeout: Any) -> None:
    """Return once the value is on its way."""
    messenger = dispatcher.membership.messenger
    routes = messenger.routes_forgotten
    sending = _Sending(dispatcher, to, tag, timeout)
    outbox = sending.peers[0].outbox
    outbox.waiter = outbox.waiter or partial(_await_sent, dispatcher, sending.peers[0])
    _remember(dispatcher, messenger.outboxes, to, outbox, routes)
    outbox.send(value, tag, timeout)


def receive(dispatcher: Dispatcher, source: Any, tag: Any, timeout: Any) -> Any:
    """Return the next value that the source has sent with this tag."""
    messenger = dispatcher.membership.messenger
    routes = messenger.routes_forgotten
    receiving = _Receiving(dispatcher, [source], tag, timeout)
    if len(receiving.peers) == 1 and not receiving.peers[0].gone:
        _remember(dispatcher, messenger.inboxes, source, receiving.peers[0].inbox, routes)
    return receiving.block()[1]


def post_send(dispatcher: Dispatcher, value: Any, to: Any, tag: Any) -> Future[Any]:
    """Start a `send`, whose arrays must be left alone until the future is done."""
    sending = _Sending(dispatcher, to, tag, None)
    sending.message = sending.peers[0].outbox.post(value, tag)
    if sending.message.sent:
        sending.future.set_result(None)
        return sending.future
    return sending.post()


def post_receive(dispatcher: Dispatcher, sources: list[Any], tag: Any) -> Future[Any]:
    """Start a `recv` from any of the sources. The future gives the sender's name and the value."""
    return _Receiving(dispatcher, sources, tag, None).post()


def _remember(
    dispatcher: Dispatcher, boxes: dict[Any, Any], key: Any, box: Any, routes: int
) -> None:
    if type(key) in (int, str):
        boxes[key] = box
    if dispatcher.membership.messenger.routes_forgotten != routes:  # by another thread, meanwhile
        boxes.clear()


def _await_sent(dispatcher: Dispatcher, peer: Peer, message: Any, timeout: Any) -> None:
    sending = _Sending(dispatcher, peer, message.tag, timeout)
    sending.message = message
    sending.block()


class _Wait:
    """One `send` or `recv`, from the checks of its arguments to its result."""

    peers: tuple[Peer, ...]
    tag: int | None = None

    def __init__(
        self,
        dispatcher: Dispatcher,
        verb: str,
        argument: str,
        tasks: list[Any],
        tag: Any,
        timeout: Any,
    ) -> None:
        self._dispatcher, self._membership = dispatcher, dispatcher.membership
        self._messenger = self._membership.messenger
        self._check_open()
        if dispatcher.safe_points.owes_sync and not dispatcher.engine.first:
            try:
                dispatcher.safe_points.begin(verb)
            except CannotContinue as error:
                dispatcher.abandon(error)
                raise
        if not isinstance(tag, int) or not -_TAG_LIMIT <= tag < _TAG_LIMIT:
            raise ArgumentError(f"tag must be a whole number of at most 64 bits, not {tag!r:.200}")
        self.names = tuple(read_task(dispatcher.view, argument, task) for task in tasks)
        self.call = f"{verb}({argument}={listing(self.names)}, tag={tag})"
        default = self._membership.settings.policy.timeout
        self._timeout = default if timeout is None else check_timeout(timeout)
        self.since, self._warnings = time.monotonic(), WarningSchedule()
        self.future: Future[Any] = Future()

    def look(self) -> Any:
        """Return the call's result, or `MISSING`."""
        raise NotImplementedError

    def block(self) -> Any:
        """Wait for the result on this thread."""
        if (result := self.look()) is not MISSING:
            return result
        activity = self._messenger.activity
        try:
            self._messenger.begin(self)
            while True:
                seen = activity.count
                if (result := self._look_in_time()) is not MISSING:
                    return result
                activity.wait(seen, min(TICK_SECONDS, self._timeout))
        finally:
            self._messenger.end(self)

    def post(self) -> Future[Any]:
        """Leave the wait to the messenger's thread."""
        self._messenger.begin(self, posted=True)
        return self.future

    def step(self) -> bool:
        """Settle the future if the call has ended, and return whether it has."""
        try:
            if (result := self._look_in_time()) is MISSING:
                return False
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)
        return True

    def _lost(self, message: str) -> PeerLost:
        if not self._messenger.is_closing:  # or else `close` is about to raise it
            self._messenger.note_lost(self.names)
        return PeerLost(message, listing(self.names))

    def _check_open(self) -> None:
        self._dispatcher.check_open()
        if self._membership.commit_state.dismissed:
            raise dismissal_error(self._membership.commit_state)

    def _look_in_time(self) -> Any:
        if (result := self.look()) is not MISSING:
            return result
        self._check_open()
        waited = time.monotonic() - self.since
        if waited >= self._timeout:
            late, limit = listing(self.names), f"its timeout is {self._timeout:g} s"
            raise CollectiveTimeout(
                f"{self.call} timed out waiting for {late} ({limit})", self.names
            )
        if self._warnings.is_due(waited):
            log.warning(
                f"{self._membership.settings.task} has waited {waited:.0f} s in {self.call}"
            )
        return MISSING


class _Sending(_Wait):
    message: Any = None

    def __init__(self, dispatcher: Dispatcher, to: Any, tag: Any, timeout: Any) -> None:
        known = isinstance(to, Peer)
        super().__init__(dispatcher, "send", "to", [to.name if known else to], tag, timeout)
        view, (name,) = dispatcher.view, self.names
        if not known and name not in view.ranks:
            raise self._lost(f"cannot send to {name}: the group has no task of that name")
        task = self._membership.settings.task
        self.peers = (
            to if known else self._messenger.open(view, view.members[view.ranks[name]], task),
        )
        if not known and self.peers[0].gone:
            raise self._lost(f"cannot send to {name}: it is no longer in the group")

    def look(self) -> Any:
        if self.message.sent:
            return None
        if not self.message.cancelled:
            return MISSING
        self._check_open()
        (peer,) = self.peers
        if isinstance(peer.failure, ConfigError):
            raise peer.failure.with_traceback(None)
        raise self._lost(f"cannot send to {peer.name}: {peer.failure}")

    def step(self) -> bool:
        ended = super().step()
        if ended and not self.message.sent:
            self.message.cancelled = True
            if (error := self.future.exception()) and not self._messenger.is_closing:
                log.warning(f"a non-blocking {self.call} raised {describe(error)}")
        return ended

    def _look_in_time(self) -> Any:
        try:
            return super()._look_in_time()
        except CollectiveTimeout as error:
            if not self.message.was_written:
                raise
            raise CollectiveTimeout(
                f"{error}. The message has gone whole and may yet arrive: do not send it again",
                self.names,
            ) from None


class _Receiving(_Wait):
    """A `recv`. It reads a name's earlier incarnations first, so that no message is skipped."""

    def __init__(self, dispatcher: Dispatcher, sources: list[Any], tag: Any, timeout: Any) -> None:
        super().__init__(dispatcher, "recv", "source", sources, tag, timeout)
        self.tag, self._namesakes = tag, [self._holders(name) for name in self.names]
        self.peers = tuple(peer for holders in self._namesakes for peer in holders)

    def _holders(self, name: str) -> list[Peer]:
        view, messenger = self._dispatcher.view, self._messenger
        holders = [peer for peer in messenger.departed.copy() if peer.name == name]
        if name in view.ranks:
            current = messenger.peer(view, view.members[view.ranks[name]])
            holders = holders if current in holders else [*holders, current]
        if not holders:
            raise PeerLost(f"the group has no task named {name}", name)
        *earlier, last = holders
        return [*(p for p in earlier if p.incoming or p.inbox.queues or p.inbox.fault), last]

    def look(self) -> Any:
        more_may_come = False
        for holders in self._namesakes:
            for peer in holders:
                is_open = bool(peer.incoming) or not peer.gone  # read before the inbox is
                if (value := peer.inbox.take(self.tag, MISSING, False)) is not MISSING:
                    return peer.name, value
                if fault := peer.inbox.fault:
                    peer.inbox.fault = fault if peer is holders[-1] else None
                    self._lose(f"a message from it could not be read ({fault!r})")
                if (stall := peer.cut_off) and peer.inbox.number < stall.messages:
                    peer.cut_off = None  # the sender goes on trying, and says so again
                    self._lose(str(stall))
                more_may_come |= is_open
                if is_open:
                    break
        if not more_may_come:
            self._lose("it is no longer in the group")
        if starved := self._membership.listener.starved:
            raise starved.with_traceback(None)
        return MISSING

    def _lose(self, reason: str) -> None:
        self._check_open()
        raise self._lost(f"cannot receive from {listing(self.names)}: {reason}")
