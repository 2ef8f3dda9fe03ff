"""The engine's slow path: takes calls through faults and long waits, and leaves the group."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.executor import Executor, Fixed, Policy
from groupcomm.collectives.safe_point import EngineCalls, SafePoints
from groupcomm.config.names import TRANSIENT_PREFIX
from groupcomm.errors import ArgumentError, GroupCommError, GroupShutdown, OutOfGroup, Retired
from groupcomm.interruptions import is_interruption, is_shared
from groupcomm.log import WarningSchedule, log
from groupcomm.protocol.messages import View
from groupcomm.runtime import exits
from groupcomm.runtime.membership import Membership
from groupcomm.runtime.session import describe
from groupcomm.runtime.settings import check_on_failure, check_timeout
from groupcomm.transport.descriptors import AfterFork
from groupcomm.transport.resources import start_bare_thread, start_thread

_CALLBACK_LOOK_SECONDS = 0.001


class Dispatcher:
    """A task's Python side of the engine, which calls the methods under "For the engine"."""

    def __init__(self, membership: Membership) -> None:
        self.membership, self.engine = membership, membership.links.engine
        self._commit_state = commit_state = membership.commit_state
        self._policy = membership.settings.policy
        # The loss that ends a transient group is expected, and its task's main group reports it.
        self._is_quiet = membership.settings.group.startswith(TRANSIENT_PREFIX)
        self._executor = Executor(
            commit_state, membership.links, membership.settings.tuning, time.monotonic, log.warning
        )
        self._executor.reports_losses = not self._is_quiet
        self.safe_points = SafePoints(commit_state)
        self.view = self.engine.shown = commit_state.view  # what the user sees
        self.on_new_view: Callable[[View], None] = lambda _: None  # it is given the old one
        # It surrounds the slow path of a blocking call, and so any long wait in one.
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        self.before_close: list[Callable[[], object]] = []
        self._ranks_are_fixed = False
        self._held: Fixed | None = None  # until `release_ranks`
        if membership.settings.restart_id:
            self.fix_members("its ranks are fixed, so the job will be restarted")
        self._reason: str | None = None  # once the task is out, why it failed, if it did
        self._leaving = threading.RLock()
        self._cut_short: list[Operation] = []  # unfinished calls whose futures have yet to fail
        self._callback: tuple[int, float, WarningSchedule] | None = None  # its call and its start
        self.engine.dispatcher, membership.on_tick = self, self._watch_callbacks
        self._choose_path()
        self._after_fork = AfterFork(self._disown)
        exits.register(self._at_exit)

    @property
    def ended(self) -> BaseException | None:
        """What every call raises, once the task is out."""
        ended: BaseException | None = self.engine.ended
        return ended

    def check_open(self) -> None:
        """Raise if the task is out."""
        if ended := self.engine.ended:
            raise ended.with_traceback(None)

    def fix_members(self, reason: str, *, keeps_ranks: bool = True) -> None:
        """From now on, any change of members makes every call raise `MembershipChanged`.

        With `keeps_ranks`, the user goes on seeing the ranks as they are now.
        """
        self._ranks_are_fixed |= keeps_ranks
        if not self._policy.fixed:
            self._policy = replace(self._policy, fixed=Fixed(self.view, reason))

    def set_timeout(self, seconds: float) -> None:
        """Change the timeout of the calls that give none."""
        self._policy = replace(self._policy, timeout=seconds)

    def hold_ranks(self, reason: str) -> None:
        """As `fix_members`, until `release_ranks`."""
        self._held, self._executor.reports_losses = Fixed(self.view, reason), False

    def release_ranks(self) -> None:
        """Undo `hold_ranks`, and no other fixing. The next call shows the members as they are."""
        self._held, self._executor.reports_losses = None, not self._is_quiet
        self._choose_path()

    def reach_safe_point(self, begin: Callable[[View], EngineCalls]) -> Any:
        """Make the calls of a safe point, which `begin` starts from the view that the user sees."""
        self.check_open()
        self.membership.has_safe_points = True
        if self.safe_points.sees_next_call:
            self.engine.drain()
        requests = begin(self.view)
        try:
            request = next(requests)
            while True:
                try:
                    result = self.engine.call(*request)
                except GroupCommError as error:
                    if not is_shared(error):
                        raise
                    request = requests.throw(error)
                else:
                    request = requests.send(result)
        except StopIteration as stop:
            return stop.value
        finally:
            self._choose_path()

    # For the engine

    def resume(self, operation: Operation) -> Any:
        """Go on with the call that the engine could not end alone, and return its result."""
        try:
            if self.engine.detour:
                name = Kind(operation.kind).name.lower()
                if request := self.safe_points.before_call(name, operation.timeout):
                    self._execute(self.engine.operation(*request))
            return self._execute(operation)
        except BaseException as error:
            if self.ended and not is_interruption(error):
                raise self.ended from None  # and not what closing its links under it has caused
            self.safe_points.note_error()
            if not (operation.is_blocking or self._is_quiet):  # nobody may ever look at the future
                log.warning(f"a non-blocking call raised {describe(error) or repr(error)}")
            raise
        finally:
            self._choose_path()

    def show(self, view: View) -> None:
        """Make this the view that the user sees."""
        if view is not self.view and (
            view.version == self.view.version or not (self._ranks_are_fixed or self._held)
        ):
            old, self.view = self.view, view
            self.engine.shown = view
            self.membership.messenger.forget_routes()
            self.on_new_view(old)

    def start_server(self) -> None:
        """Start the thread that advances non-blocking calls."""
        start_bare_thread(self.engine.serve)

    def abandon(self, error: BaseException) -> None:
        """Leave the group after an error that the others do not share."""
        left = GroupShutdown(f"task {self._commit_state.task} left the group after {error!r}")
        self._end(error if isinstance(error, OutOfGroup | Retired) else left, describe(error))
        self._leave()

    def _execute(self, operation: Operation) -> Any:
        steps = self._executor.execute(operation, self._read_policy(operation))
        with self.waiting() if operation.is_blocking else nullcontext():
            try:
                while True:
                    next(steps)
            except StopIteration as stop:
                return stop.value

    def _read_policy(self, operation: Operation) -> Policy:
        policy = self._policy
        if self._held and not policy.fixed:
            policy = replace(policy, fixed=self._held)
        try:
            if operation.timeout is not None:
                policy = replace(policy, timeout=check_timeout(operation.timeout))
            if operation.on_failure is not None:
                policy = replace(policy, on_failure=check_on_failure(operation.on_failure))
        except ArgumentError as error:
            return replace(policy, refusal=error)
        return policy

    def _choose_path(self) -> None:
        fixed = self._policy.fixed or self._held
        broken = fixed is not None and fixed.view.version != self._commit_state.view.version
        self.engine.detour = broken or self.safe_points.sees_next_call

    def _watch_callbacks(self) -> None:
        """Warn of a future's callback that blocks later calls, and leave at the timeout."""
        engine, now, task = self.engine, time.monotonic(), self._commit_state.task
        if not (engine.in_callback and (held := engine.first)):
            self._callback = None
            return
        if not self._callback or self._callback[0] != engine.begun:
            self._callback = engine.begun, now, WarningSchedule()
        _, since, warnings = self._callback
        problem = f"a future's callback has held up its calls for {now - since:.0f} s"
        if now - since >= self._read_policy(held).timeout:
            self._end(GroupShutdown(f"task {task} left the group, as {problem}"), problem)
            start_thread("groupcomm-leaving", self._leave)
        elif warnings.is_due(now - since):
            log.warning(f"on {task}, {problem}")

    # Leaving

    def close(self, error: str = "", *, drain: bool = True) -> None:
        """Leave the group. With no `error`, the calls that have been started may end first."""
        engine = self.engine
        if drain and not self.ended and not error:
            self._drain()
            for finish in self.before_close:
                finish()
        self._end(GroupShutdown(f"task {self._commit_state.task} has left the group"), error)
        # In a signal handler, the interrupted call does the leaving when it unwinds.
        if engine.owner != threading.get_ident() or engine.in_callback:
            self._leave()

    def _drain(self) -> None:
        """Wait for the calls that were started, for their callbacks, and for what those start."""
        engine, me = self.engine, threading.get_ident()
        engine.drain()
        deadline = time.monotonic() + self._policy.timeout
        while engine.owner != me and not self.ended and time.monotonic() < deadline:
            is_serving, first = engine.owner and engine.owner == engine.server, engine.first
            if not (is_serving or (first and not first.is_blocking)):
                break
            time.sleep(_CALLBACK_LOOK_SECONDS)

    def _end(self, ending: BaseException, reason: str) -> None:
        if not self.ended:
            self._reason = reason
            self._cut_short += self.engine.end(ending)
        self.membership.messenger.forget_routes()
        self.membership.wakeup.ring()

    def _leave(self) -> None:
        with self._leaving:
            if self._reason is not None:
                self.membership.leave(self._reason)
                self._reason = None
        exits.unregister(self._at_exit)
        while cut_short := self._cut_short[:1]:
            del self._cut_short[:1]
            cut_short[0].watcher()

    def _disown(self) -> None:
        self.engine.disown(
            GroupShutdown("a forked process cannot use its parent's group: join anew")
        )
        self._reason, self._leaving = None, threading.RLock()
        self.membership.messenger.forget_routes()
        exits.unregister(self._at_exit)

    def _at_exit(self) -> None:
        self.membership.exiting = True
        self.close(describe(exits.uncaught_error()))
