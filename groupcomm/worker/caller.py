"""Runs a task's calls one at a time: a repeated call straight in C, any other by the conductor."""

import atexit
import sys
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from groupcomm.core.messages import Dismissed, View
from groupcomm.engine.call import Call, Repeat
from groupcomm.engine.conductor import Conductor, Policy, Steps
from groupcomm.engine.moving import Alltoall
from groupcomm.engine.replay import Replay, hand_over, prepare_repeat
from groupcomm.engine.safe_point import Misstep, SafePoints
from groupcomm.errors import (
    ArgumentError,
    ConfigError,
    GroupCommError,
    GroupShutdown,
    OutOfGroup,
    Retired,
)
from groupcomm.log import log
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.native import DECLINED, load
from groupcomm.worker.membership import Membership
from groupcomm.worker.settings import check_on_failure, check_timeout

_REPEATS = 512
_ndarray = np.ndarray


class _AfterFork:
    def __init__(self, caller: "Caller") -> None:
        self.close = caller.disown


class Caller:
    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self._ledger = ledger = membership.ledger
        self._busy = membership.busy
        self._policy = membership.settings.policy
        self.conductor = Conductor(
            ledger, membership.links, membership.settings.tuning, time.monotonic, log.warning
        )
        self.safe_points = SafePoints(self.conductor)
        self.view = ledger.view  # what the user sees
        self.ended: BaseException | None = None
        self._pump: Any = membership.links.pump
        self._repeats: dict[Hashable, Repeat] = {}
        self._after_fork = close_on_fork(_AfterFork(self))
        atexit.register(self._at_exit)

    def call(
        self, kind: Any, value: Any, out: Any, argument: Any, timeout: Any, on_failure: Any
    ) -> Any:
        """`kind(view, task, value, out, argument)` is the call."""
        try:
            if type(value) is _ndarray:
                if out is None:
                    key: Any = (kind, argument, value.dtype, value.shape)
                elif type(out) is _ndarray:
                    key = (
                        kind,
                        argument,
                        value.dtype,
                        value.shape,
                        out.dtype,
                        out.shape,
                        out is value,
                    )
                else:
                    key = None
            else:
                key = _other_key(kind, value, out, argument)
            repeat = self._repeats.get(key)
        except TypeError:
            key = repeat = None
        if repeat is None or not (
            timeout is on_failure is None or _acceptable(timeout, on_failure)
        ):
            return self.exclusively(
                self._conduct, kind, value, out, argument, timeout, on_failure, key
            )

        ledger = self._ledger
        if not self._busy.acquire(False):
            raise self._contended()
        try:
            if not ledger.attention:
                result = out if repeat.staging is None else repeat.staging
                if result is None and repeat.shape is not None:
                    result = np.empty(repeat.shape, repeat.dtype)
                number = ledger.returned
                if type(value) is list:
                    status = self._pump.run(
                        repeat.program.native,
                        repeat.tag + number,
                        True,
                        result,
                        None,
                        repeat.extra,
                        *value,
                    )
                else:
                    status = self._pump.run(
                        repeat.program.native,
                        repeat.tag + number,
                        True,
                        result,
                        value,
                        repeat.extra,
                    )
                if not status:
                    if repeat.kept is not None:
                        ledger.kept = (number + 1, repeat.kept)
                    ledger.returned = number + 1
                    return hand_over(repeat, result, out)
                if status != DECLINED:
                    self.membership.links.status = status
                    return self._conduct(
                        kind, value, out, argument, timeout, on_failure, key, (repeat, result)
                    )
            return self._conduct(kind, value, out, argument, timeout, on_failure, key)
        except BaseException as error:
            self._leave_if_fatal(error)
            raise
        finally:
            self._busy.release()
            if ledger.attention:
                self._answer()

    def exclusively(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._busy.acquire(False):
            raise self._contended()
        try:
            return function(*arguments)
        except BaseException as error:
            self._leave_if_fatal(error)
            raise
        finally:
            self._busy.release()
            if self._ledger.attention:
                self._answer()

    def _answer(self) -> None:
        if not self.ended:
            self._ledger.answer_if_idle()

    def _contended(self) -> BaseException:
        return self.ended or ConfigError(
            "two threads are calling this group at once; its calls have one order, "
            "so take turns, or give each thread a group of its own"
        )

    def _conduct(
        self,
        kind: Any,
        value: Any,
        out: Any,
        argument: Any,
        timeout: Any,
        on_failure: Any,
        key: Hashable,
        under_way: tuple[Repeat, Any] | None = None,
    ) -> Any:
        def prepare(view: View) -> Call:
            call: Call = kind(view, self._ledger.task, value, out, argument)
            return Replay(call, *under_way, out) if under_way else call

        self.check_open()
        self.safe_points.begin(getattr(kind, "func", kind).kind)
        entry = self._ledger.view
        result = self.drive(
            lambda policy: self.conductor.conduct(prepare, policy), timeout, on_failure
        )
        if key and self._pump and self._ledger.view is entry:
            self._remember(key, prepare_repeat(self.conductor, in_place=out is value is not None))
        self.conductor.completed = None  # it holds the user's arrays
        return result

    def drive(self, start: Callable[[Policy], Steps], timeout: Any, on_failure: Any) -> Any:
        self.check_open()
        routes = self.conductor.routes
        steps = start(self._read_policy(timeout, on_failure))
        try:
            while True:
                next(steps)
        except StopIteration as stop:
            return stop.value
        finally:
            self.view = self._ledger.view
            if routes is not self.conductor.routes or routes.staging.take_regrown():
                self._repeats.clear()

    def _read_policy(self, timeout: Any, on_failure: Any) -> Policy:
        policy = self._policy
        try:
            if timeout is not None:
                policy = replace(policy, timeout=check_timeout(timeout))
            if on_failure is not None:
                policy = replace(policy, on_failure=check_on_failure(on_failure))
        except ArgumentError as error:
            return replace(policy, refusal=error)
        return policy

    def _remember(self, key: Hashable, repeat: Repeat | None) -> None:
        if repeat is None:
            return
        load(repeat.program)
        if len(self._repeats) >= _REPEATS:
            self._repeats.clear()
        self._repeats[key] = repeat

    def check_open(self) -> None:
        if self.ended:
            raise self.ended.with_traceback(None)

    def _leave_if_fatal(self, error: BaseException) -> None:
        """After any error that the others do not share, this task is out of step with them."""
        shared = isinstance(error, GroupCommError) and not isinstance(error, OutOfGroup | Misstep)
        if shared or self.ended:
            return
        ending = error if isinstance(error, OutOfGroup | Retired) else None
        self._end(
            ending or GroupShutdown(f"task {self._ledger.task} left the group after {error!r}"),
            describe(error),
        )

    def close(self, error: str = "") -> None:
        if self.ended:
            return
        ending = GroupShutdown(f"task {self._ledger.task} has left the group")
        if self._busy.acquire(False):
            try:
                self._end(ending, error)
            finally:
                self._busy.release()
        else:
            # A call is running, on another thread or under a signal handler. It will end and leave.
            self._ledger.receive(Dismissed("left", "it closed the group"))
            self.membership.bell.ring()

    def _end(self, ending: BaseException, error: str) -> None:
        self.disown(ending)
        self.membership.leave(error)

    def disown(self, ending: BaseException | None = None) -> None:
        self.ended = (
            self.ended
            or ending
            or GroupShutdown("a forked process cannot use its parent's group: join anew")
        )
        self._repeats.clear()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        self.close(describe(getattr(sys, "last_value", None)))


def describe(error: BaseException | None) -> str:
    """Why a task failed, or nothing if this is a clean end."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _acceptable(timeout: Any, on_failure: Any) -> bool:
    good_timeout = timeout is None or (type(timeout) in (int, float) and timeout > 0)
    return good_timeout and (
        on_failure is None or (type(on_failure) is str and on_failure in ("heal", "raise"))
    )


def _other_key(kind: Any, value: Any, out: Any, argument: Any) -> Hashable:
    if value is None:
        given = None
    elif kind is Alltoall and type(value) is list and all(type(row) is _ndarray for row in value):
        given = tuple([(row.dtype, row.shape) for row in value])
    else:
        return None
    if out is None:
        return kind, argument, given
    return (kind, argument, given, out.dtype, out.shape) if type(out) is _ndarray else None
