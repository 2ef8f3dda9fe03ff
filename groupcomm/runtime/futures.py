"""The futures of non-blocking calls."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from groupcomm.collectives.engine import Engine, Operation
from groupcomm.errors import CollectiveTimeout
from groupcomm.interruptions import CannotContinue, is_interruption
from groupcomm.runtime.api import guarded

_BASE = concurrent.futures.Future
_new = object.__new__
_attaching = threading.RLock()


class _Lock(type(_attaching)):  # type: ignore[misc]
    """In place of the base class's `Condition`, which Ctrl-C can leave held. Nobody waits on it."""

    def notify_all(self) -> None:
        pass


class Starter:
    """Starts a group's futures, and makes sure that timing does not decide their order.

    A callback runs at once on a task whose future is done, and later on the others. So each start
    gets the place that it would have if all callbacks ran at once, and the places must rise.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._start = engine, engine.start
        self._steps = 0
        self._latest: tuple[int, ...] = ()
        self.callbacks: list[Future] = []  # whose callbacks are running, the innermost last

    @guarded
    def start(self, *call: Any) -> "Future":
        """Start a call."""
        place = self.next_place()
        if in_program := len(place) == 1:
            self._latest = place  # before the call is queued, as a callback may come at any time
        future = _new(Future)  # this spares a small call the frame of an `__init__`
        future._operation, future._starter = self._start(*call), self
        if in_program:
            return future
        if place < self._latest:
            raise CannotContinue(
                "a future's callback started a call after another future had been started, so "
                "the tasks might pair the wrong calls: wait for the callback's call first"
            )
        self._latest = max(place, self._latest)
        return future

    def next_place(self) -> tuple[int, ...]:
        """Return the place of what this thread does now."""
        self._steps += 1
        if self.callbacks and self._engine.owner == threading.get_ident():
            return *self.callbacks[-1]._place, self._steps
        return (self._steps,)


class Future(concurrent.futures.Future[Any]):
    """A call that has been started. It cannot be cancelled, since the other tasks make it too.

    The base class's lock and lists cost more than a small call does. They are made only once
    something needs them, as a callback or `concurrent.futures.wait` does.
    """

    _engine = property(attrgetter("_operation.engine"))  # for `guarded`

    _place: tuple[int, ...] = ()  # of its first callback
    _operation: Operation
    _starter: Starter

    @property
    def members(self) -> tuple[str, ...]:
        """The tasks that the result is made of. This waits for the call."""
        self.exception()
        names: tuple[str, ...] = self._operation.view.names
        return names

    @guarded
    def result(self, timeout: float | None = None) -> Any:
        """Wait for the call, and return its result or raise its error."""
        operation = self._operation
        if timeout is None and operation.wait(None) and operation.view is operation.engine.shown:
            error = operation.error
        else:
            error = self._await(timeout)
        if error:
            raise error
        return operation.result

    @guarded
    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the call. The group's `members` catch up with it, unless this is a callback."""
        return self._await(timeout)

    def _await(self, timeout: float | None) -> BaseException | None:
        operation = self._operation
        if not operation.wait(timeout):
            raise CollectiveTimeout(f"the call was not done within {timeout} s; it goes on")
        if operation.view is not operation.engine.shown and (
            operation.engine.server != threading.get_ident()
        ):
            self._catch_up()
        error: BaseException | None = operation.error
        return error

    def _catch_up(self) -> None:
        engine, view = self._operation.engine, self._operation.view
        if view.epoch > engine.shown.epoch:
            engine.dispatcher.show(view)

    def _then(self, function: Callable[[], object]) -> None:
        """Add a callback that takes its place now, and sees the members that the call had."""

        def run(_: object) -> None:
            self._catch_up()
            function()

        self._place = ()
        self.add_done_callback(run)

    def done(self) -> bool:
        """Return whether the call has ended."""
        return self._operation.finished or ("_condition" in vars(self) and super().done())

    def running(self) -> bool:
        """Return whether the call has yet to end."""
        return not self.done()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Have the function called with this future, once the call has ended."""
        self._place = self._place or self._starter.next_place()
        with self._condition:
            if not super().done():
                vars(self)["_done_callbacks"].append(fn)
                return
        try:
            fn(self)
        except Exception as error:
            if is_interruption(error):  # which the base class would drop
                raise
            logging.getLogger("concurrent.futures").exception("a future's callback raised")

    def _peek(self) -> tuple[Any, tuple[str, ...]]:
        """Return a finished call's result and members. The group's `members` do not catch up."""
        return _BASE.result(self), self._operation.view.names

    def __getattr__(self, name: str) -> Any:
        if name != "_condition":
            raise AttributeError(f"a future has no attribute {name!r}")
        with _attaching:
            if name not in vars(self):
                self._attach()
        return vars(self)[name]

    def _attach(self) -> None:
        base: concurrent.futures.Future[Any] = _BASE()
        base.set_running_or_notify_cancel()
        try:
            vars(self).update(vars(base), _condition=_Lock())
            self._watch()
        except BaseException:  # such as Ctrl-C, after which the future must still complete
            if "_condition" in vars(self):
                self._watch()
            raise

    def _watch(self) -> None:
        operation = self._operation
        if not operation.watch(self._on_end) and operation.finished and not super().done():
            self._complete()

    def _on_end(self) -> None:
        # Only a pending call gets this callback. A finished one completes on the caller's thread,
        # where the base class would drop a signal handler's error that struck in the callback.
        vars(self)["_done_callbacks"].insert(0, lambda _: self._operation.publish())
        running = self._starter.callbacks
        try:
            self._starter.callbacks = [*running, self]
            self._complete()
        finally:
            self._starter.callbacks = running

    def _complete(self) -> None:
        operation = self._operation
        if operation.error:
            self.set_exception(operation.error)
        else:
            self.set_result(operation.result)
