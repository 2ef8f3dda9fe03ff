"""Serves any number of sockets from a fixed number of threads.

The work on a socket is a generator, which never blocks on it. It yields what it waits for: a poll
event, a `Future`, or any other key that is later given to `wake`.
"""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.messages.framing import NO_WAIT
from groupcomm.transport.resources import start_thread

T = TypeVar("T")
Work = Generator[object, None, T]
_TURN_SECONDS = 0.002  # after this long, work that could go on lets the rest have a turn
_EVENTS = select.POLLIN, select.POLLOUT


class _Running(NamedTuple):
    descriptor: int
    work: Work[Any]
    outcome: Future[Any]


class Poller:
    """One thread that advances generators in turn. Any thread may call its methods.

    It calls `tidy` before each wait, which returns the longest that the wait may last, or None.
    """

    def __init__(self, name: str, tidy: Callable[[], float | None]) -> None:
        self._tidy, self._poll = tidy, select.poll()
        self._ready: deque[_Running] = deque()
        self._waiting: dict[object, _Running] = {}  # by key, or by descriptor and event
        # No lock guards these, as a finalizer may call `wake` on a thread that is already in it.
        self._woken: deque[object] = deque()
        self._is_polling = self._is_stopping = False
        with ExitStack() as on_error:
            self._wakeup = Wakeup()
            on_error.callback(self._wakeup.close)
            self._poll.register(self._wakeup, select.POLLIN)
            self._thread = start_thread(name, self._serve)
            on_error.pop_all()

    def start(self, link: socket.socket, work: Work[T]) -> Future[T]:
        """Begin work on a socket. Only one generator at a time may read it, and one write to it."""
        outcome: Future[T] = Future()
        self._ready.append(_Running(link.fileno(), work, outcome))
        self._interrupt_poll()
        return outcome

    def wake(self, key: object) -> None:
        """Resume the generator that has yielded this key, if there is one."""
        self._woken.append(key)
        self._interrupt_poll()

    def close(self) -> None:
        """End the thread, and cancel its unfinished work."""
        self._is_stopping = True
        self._wakeup.ring()
        self._thread.join()
        self._wakeup.close()
        for running in (*self._ready, *self._waiting.values()):
            running.work.close()
            running.outcome.cancel()

    def _interrupt_poll(self) -> None:
        if self._is_polling:
            self._wakeup.ring()

    def _serve(self) -> None:
        while not self._is_stopping:
            self._wait()
            while self._woken:
                self._resume(self._woken.popleft())
            for _ in range(len(self._ready)):
                self._advance(self._ready.popleft())

    def _wait(self) -> None:
        seconds = self._tidy()
        self._is_polling = True  # before the queues are looked at, so that no addition is missed
        seconds = 0 if self._ready or self._woken else seconds
        found = self._poll.poll(None if seconds is None else seconds * 1000)
        self._is_polling = False
        for descriptor, events in found:
            if descriptor == self._wakeup.fileno():
                self._wakeup.clear()
                continue
            for event in _EVENTS:
                if events & (event | select.POLLERR | select.POLLHUP | select.POLLNVAL):
                    self._resume((descriptor, event))
            self._watch(descriptor)

    def _resume(self, key: object) -> None:
        if running := self._waiting.pop(key, None):
            self._ready.append(running)

    def _watch(self, descriptor: int) -> None:
        if events := sum(event for event in _EVENTS if (descriptor, event) in self._waiting):
            self._poll.register(descriptor, events)
        else:
            self._poll.unregister(descriptor)

    def _advance(self, running: _Running) -> None:
        end = time.monotonic() + _TURN_SECONDS
        try:
            while (awaited := next(running.work)) == NO_WAIT:
                if time.monotonic() > end:
                    self._ready.append(running)
                    return
        except StopIteration as done:
            running.outcome.set_result(done.value)
        except Exception as error:
            running.outcome.set_exception(error)
        else:
            self._suspend(running, awaited)

    def _suspend(self, running: _Running, awaited: object) -> None:
        if awaited in _EVENTS:
            self._waiting[running.descriptor, awaited] = running
            self._watch(running.descriptor)
            return
        self._waiting[awaited] = running
        if isinstance(awaited, Future):
            awaited.add_done_callback(self.wake)


class PollerPool:
    """Pollers that take turns to do work for another poller's generators."""

    def __init__(self, pollers: list[Poller]) -> None:
        self._turns = cycle(pollers)

    def run(self, link: socket.socket, work: Work[T]) -> Work[T]:
        """Have the next poller do the work, and wait for its result."""
        return result_of(next(self._turns).start(link, work))

    def call(self, link: socket.socket, function: Callable[[], T]) -> Work[T]:
        """As `run`, for a plain function."""

        def work() -> Work[T]:
            yield NO_WAIT
            return function()

        return self.run(link, work())


def result_of(future: Future[T]) -> Work[T]:
    """Wait for a future, and return its result or raise its error."""
    if not future.done():
        yield future
    return future.result()
