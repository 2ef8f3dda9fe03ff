"""A task's queue of calls. A blocking call runs on its caller's thread, any other on the server's.

An exception may strike between any two steps here. It then takes the task out of its group, which
ends every call, so the queue need not be repaired.
"""

import math
import os
import select
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import Lock, RLock, get_ident
from typing import Any

from groupcomm.collectives.engine import Kind, Status
from groupcomm.interruptions import is_shared
from groupcomm.log import log
from groupcomm.reference.event import Event
from groupcomm.reference.link import Link
from groupcomm.reference.operation import Operation
from groupcomm.reference.progress import Program, Progress, Steps
from groupcomm.reference.tree import hooks, tree_map

_TICK_SECONDS = 0.1


class Engine:
    """The dispatcher sees each call through, so `detour` changes nothing here."""

    dispatcher: Any = None
    shown: Any = None
    ended: BaseException | None = None
    owner = server = 0  # the threads that run the first call or its callbacks, and that serve
    begun = waited_ns = 0
    detour = in_callback = False

    def __init__(self, position: Any, wakeup: int, _arena: None) -> None:
        self.position, self._wakeup = position, wakeup
        self.picks: list[str | None] = [None] * Kind.CUSTOM
        self.progress, self.changed = Progress(), Event()
        self._queue: deque[Operation] = deque()
        self.settling, self._advancing = RLock(), RLock()
        self._blocking_call, self._has_server = Lock(), Lock()  # flags: nobody waits for these

    @property
    def runs_callback(self) -> bool:
        """Whether this thread is in the callback of a future."""
        return self.in_callback and self.owner == get_ident()

    # Links

    def enter(self, view: Any, _epoch: int, rank: int, size: int, *others: Any) -> None:
        """Begin an epoch. The earlier one's links go, with whatever is on its way."""
        self._check_open()
        self.view, self.rank, self.size, self.progress = view, rank, size, Progress()
        self.compile: Callable[..., Program]
        self.routes, self.compile, self.shortcut_bytes, self.eager_bytes, self.salt = others

    def attach(self, peer: int, connection: Any) -> None:
        """Use this connection as the link to a peer."""
        self._check_open()
        self.progress.links[peer] = Link(connection, peer)

    def traffic(self) -> dict[int, tuple[int, int]]:
        """Return the bytes sent to each peer and received from it, in this epoch."""
        links = self.progress.links.copy()
        return {peer: (link.bytes_sent, link.bytes_received) for peer, link in links.items()}

    def awaited(self) -> list[int]:
        """Return the peers that the current operation waits for."""
        return sorted({peer for peer, _ in self.progress.awaited})

    def advance(self, steps: Steps) -> Status:
        """Take an operation's next step. Once `end` has returned, none sends or commits."""
        with self._advancing:
            self._check_open()
            return next(steps, Status.DONE)

    def poll(self, timeout: Any) -> None:
        """Wait for an awaited link or a wake-up, for at most a tick."""
        progress, wanted = self.progress, {self._wakeup: select.POLLIN}
        for peer, events in progress.awaited:
            descriptor = progress.links[peer].descriptor
            wanted[descriptor] = wanted.get(descriptor, 0) | events
        poll, started = select.poll(), time.monotonic_ns()
        for descriptor, events in wanted.items():
            poll.register(descriptor, events)
        seconds = min(timeout, _TICK_SECONDS) if type(timeout) is float else _TICK_SECONDS
        ready = dict(poll.poll(1000 * seconds))
        self.waited_ns += time.monotonic_ns() - started
        with self._advancing, suppress(BlockingIOError):
            if self._wakeup in ready and not self.ended:
                os.read(self._wakeup, 4096)

    def close(self) -> None:
        """After `end`, let go of the links."""
        with self._advancing:
            self.progress = Progress()

    # Calls

    @property
    def first(self) -> Operation | None:
        """The oldest call that has not ended."""
        with suppress(IndexError):
            return self._queue[0]
        return None

    def operation(self, *arguments: Any) -> Operation:
        """Return a step of a call that Python runs. It takes what `call` does."""
        return Operation(self, *arguments)

    def call(self, *arguments: Any) -> Any:
        """Make a blocking call: (kind, value, out, argument, root, weight, timeout, on_failure)."""
        try:
            self._check_open()
            is_owner = self.owner == get_ident()
            if is_owner or not self._blocking_call.acquire(blocking=False):
                hooks.refuse(
                    "call in a callback" if is_owner and self.in_callback else "nested call"
                )
            try:
                operation = Operation(self, *arguments)
                operation.is_blocking = True
                self._queue.append(operation)
                self.wait_for(operation, math.inf)
            finally:
                self._blocking_call.release()
            if operation.view is not self.shown and not self.ended:
                self.dispatcher.show(operation.view)
            if operation.error:
                raise operation.error
            return operation.result
        except BaseException as error:
            self.leave_unless_shared(error)
            raise

    def start(self, kind: int, value: Any, out: Any, argument: Any, *others: Any) -> Operation:
        """Queue a call for the server. The caller may refill its containers at once."""
        own = _copy_containers(value)
        operation = Operation(self, kind, own, out, _copy_containers(argument), *others)
        operation.out = own if out is value else _copy_containers(out)
        self._check_open()
        if self._has_server.acquire(blocking=False):
            self.dispatcher.start_server()
        with self.settling:
            # A callback's call goes ahead of a blocking one, which on another task may come later.
            queue, in_callback = list(self._queue), self.runs_callback
            ahead = (at for at, each in enumerate(queue) if in_callback and each.is_blocking)
            self._queue.insert(next(ahead, len(queue)), operation)
        self.changed.set()
        self._check_open()
        return operation

    def wait_for(self, operation: Operation, deadline: float) -> bool:
        """Wait until the call has finished, and return False at the deadline."""
        try:
            while True:
                seen, first = self.changed.count, self.first
                if operation.finished:
                    return True
                if self.ended and not operation.is_settled:
                    self._settle(operation, None, self.ended)
                elif self.owner == get_ident():
                    if not (first and self.in_callback and not first.is_blocking):
                        hooks.refuse("nested call")
                    self._serve_first()
                elif first is operation and operation.is_blocking and not self.owner:
                    self._drive(operation)
                elif (rest := deadline - time.monotonic()) > 0:
                    self.changed.wait(seen, min(rest, _TICK_SECONDS))
                else:
                    return False
        except BaseException as error:
            self.leave_unless_shared(error)
            raise

    def drain(self) -> None:
        """Wait for the calls that have been started, unless a blocking call is under way."""
        in_own_call = self.owner == get_ident() and not self.in_callback
        if (queue := self._queue.copy()) and not (self._blocking_call.locked() or in_own_call):
            queue[-1].wait(None)

    def serve(self) -> None:
        """Run the non-blocking calls and their callbacks, until the task is out."""
        self.server = get_ident()
        while True:
            seen, first = self.changed.count, self.first
            if self.ended:
                break
            if first and not first.is_blocking and not self.owner:
                self._serve_first()
            else:
                del first  # its result must not outlive its future
                self.changed.wait(seen, 60)
        self.server = 0

    def _serve_first(self) -> None:
        with suppress(BaseException):  # the task is out, and the future has the error
            if operation := self.first:
                self._drive(operation)

    def _drive(self, operation: Operation) -> None:
        """Run the first call and then its watcher. Raise only what has taken the task out."""
        earlier = self.owner, self.in_callback
        try:
            self.owner, self.in_callback, self.begun = get_ident(), False, self.begun + 1
            if self._settle(operation, *self._execute(operation)) and operation.watcher:
                self.in_callback = True
                try:
                    operation.watcher()
                except BaseException as error:
                    log.warning(f"a future's callback raised {error!r}")
                operation.watcher, operation.finished = None, True
        finally:
            self.owner, self.in_callback = earlier
            self.changed.set()

    def _execute(self, operation: Operation) -> tuple[Any, BaseException | None]:
        try:
            self.position.in_call = True  # from here on, this thread answers a fence
            return self.dispatcher.resume(operation), None
        except BaseException as error:
            self.leave_unless_shared(error)
            if self.ended:
                raise
            return None, error
        finally:
            # A future that is kept must not keep the inputs.
            operation.release()
            operation.value = operation.out = operation.given_out = None
            operation.argument = operation.shares = None
            self.position.in_call = False
            if self.position.attention:
                self.position.answer_if_idle()

    def _settle(self, operation: Operation, result: Any, error: BaseException | None) -> bool:
        """Give the call its outcome, and return False if it already had one."""
        with self.settling:
            if operation.is_settled:
                return False
            operation.result, operation.error, operation.view = result, error, self.view
            operation.is_settled, operation.finished = True, not operation.watcher
            if self.first is operation:
                self._queue.popleft()
        return True

    # Leaving

    def _check_open(self) -> None:
        if self.ended:
            raise self.ended.with_traceback(None)

    def leave_unless_shared(self, error: BaseException) -> None:
        """After any error that the others do not share, this task is out of step with them."""
        try:
            if not is_shared(error):
                self.dispatcher.abandon(error)
        except BaseException as second:  # which must not keep the task in the group
            self.dispatcher.abandon(second)
            raise

    def end(self, error: BaseException) -> list[Operation]:
        """Fail every call, now and later, and return those whose watchers must be told."""
        self.ended, self.position.attention = self.ended or error, True
        with self._advancing:  # another thread may be about to commit
            ended = [each for each in self._queue.copy() if self._settle(each, None, self.ended)]
        self.changed.set()
        return [operation for operation in ended if operation.watcher]

    def disown(self, error: BaseException) -> None:
        """End in a forked child, where the parent's threads are gone and may have held a lock."""
        self.owner, self.settling, self._advancing, self.changed = 0, RLock(), RLock(), Event()
        for operation in self.end(error):
            operation.finished = True


def _copy_containers(value: Any) -> Any:
    try:
        return tree_map(value, lambda leaf: leaf)
    except Exception as error:
        if not is_shared(error):
            raise
        return value  # which is refused in its turn


def Guard(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method, so that an error that the others do not share ends its object's `_engine`."""

    def guarded(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except BaseException as error:
            # With no frame but this one, the arguments did not fit the method's signature.
            if not isinstance(error, TypeError) or getattr(error.__traceback__, "tb_next", None):
                self._engine.leave_unless_shared(error)
            raise

    return guarded
