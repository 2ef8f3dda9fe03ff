"""Sees a call through when the engine cannot end it alone: after a long wait, or a fault.

This is the commit rule, for one task:

1. Attempt the call. When this task holds its result, run the closing round.
2. Return once the closing round shows that every member holds it.
3. On any trouble, stop, report to the driver and wait. The verdict says whether the call stands,
   runs again in a new view, or raises on every task.
"""

import hashlib
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

from groupcomm.collectives.call import Abort, Attempt, Call
from groupcomm.collectives.engine import Kind, Operation, Status
from groupcomm.collectives.failures import dismissal_error, error_for
from groupcomm.collectives.kinds import make_call
from groupcomm.collectives.links import LinkFault, Links, LinkStalled
from groupcomm.collectives.planner import Planner, Tuning
from groupcomm.collectives.watchdog import Watchdog
from groupcomm.config.names import listing
from groupcomm.errors import ArgumentError, DriverUnavailable
from groupcomm.interruptions import ends_membership
from groupcomm.protocol.messages import Admission, Failure, Verdict, View
from groupcomm.protocol.task.commit_state import CommitState

Steps = Generator[None, None, Any]

# Past a call's timeout, how long a driver that seems to be there may take over its verdict.
VERDICT_SECONDS = 5.0
MAX_SIGNATURE = 16 << 10


@dataclass(frozen=True)
class Fixed:
    """The members that every call needs, and why it cannot do without any of them."""

    view: View
    reason: str


@dataclass(frozen=True)
class Policy:
    """How long a call may wait, and what a loss or a late task does to it."""

    timeout: float
    on_failure: str = "heal"
    on_timeout: str = "raise"
    refusal: ArgumentError | None = None  # the call's own timeout or on_failure was wrong
    fixed: Fixed | None = None


class _Stopped(Exception):
    """The driver has something to say, or the time is up."""


class _Refused(Call):
    """Stands in for a call with bad arguments, which still takes its number."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def attempt(self, planner: Planner) -> Attempt:
        raise self.error

    def finish(self) -> None:
        raise self.error


def _sign(signature: str, tuning: Tuning) -> tuple[str, int]:
    """Return the signature as the driver gets it, and the base of its messages' tags."""
    if tuning != Tuning():
        signature += f" with {tuning}"
    digest = hashlib.blake2b(signature.encode(errors="replace"), digest_size=8).digest()
    if len(signature) > MAX_SIGNATURE:
        signature = f"{signature[:MAX_SIGNATURE]}... (digest {digest.hex()})"
    return signature, int.from_bytes(digest) >> 2


class Executor:
    """Its methods are generators, which yield whenever they have waited a while."""

    def __init__(
        self,
        commit_state: CommitState,
        links: Links,
        tuning: Tuning,
        clock: Callable[[], float],
        warn: Callable[[str], None],
    ) -> None:
        self.commit_state, self.engine = commit_state, links.engine
        self._links, self._tuning, self._clock, self._warn = links, tuning, clock, warn
        self.reports_losses = True
        self._enter_view()

    def execute(self, operation: Operation, policy: Policy) -> Steps:
        """Run an operation's call from wherever the engine has left it, and return its result."""
        if operation.error and ends_membership(operation.error):
            raise operation.error
        call: Call
        try:
            task = self.commit_state.task
            call = _Refused(policy.refusal) if policy.refusal else make_call(operation, task)
        except Exception as error:
            if ends_membership(error):
                raise
            call = _Refused(error)
        signature = call.signature and _sign(call.signature, self._tuning)[0]
        watch = Watchdog(
            self.commit_state, self._links, self._clock, self._warn, signature, policy.timeout
        )
        try:
            yield from self._commit(call, signature, operation.entry, policy, watch)
        finally:
            watch.end()
        return call.finish()

    def _commit(
        self, call: Call, signature: str, entry: View, policy: Policy, watch: Watchdog
    ) -> Steps:
        commit_state = self.commit_state
        number = commit_state.returned + 1
        cause = call.error if isinstance(call, _Refused) else None
        while True:
            verdict = self._apply_verdicts(number, watch)
            if verdict:
                self._obey(verdict, call, number, cause)
                return
            grounds: dict[str, Any] = {"admission": call.admission}
            try:
                self._check_losses(entry, policy)
                if not call.admission:
                    yield from self._attempt(call, number, watch)
                    return
            except (_Stopped, LinkStalled):
                grounds["broken"] = self._names(self._links.suspects())
            except LinkFault as fault:
                grounds["broken"] = self._names({fault.peer, *self._links.suspects()})
            except Abort as abort:
                grounds["failure"] = abort.failure
            except Exception as error:
                if self.engine.ended or ends_membership(error):
                    raise
                cause = error
                text = f"{type(error).__name__}: {error}"[:2000].encode(errors="replace").decode()
                grounds["failure"] = Failure("failed", (commit_state.task,), (text,))
            call.under_way = None
            yield from self._await_verdict(grounds | {"signature": signature}, policy, watch)

    def _apply_verdicts(self, number: int, watch: Watchdog) -> Verdict | None:
        """Catch up with the driver. Return the verdict that decides this call, if there is one."""
        commit_state = self.commit_state
        if commit_state.dismissed:
            raise dismissal_error(commit_state)
        while verdict := commit_state.next_verdict():
            if verdict.committed < number:
                self._enter(verdict)
                watch.moved()
            if verdict.settled >= number:
                return verdict
            if verdict.left:
                watch.deadline = self._clock() + watch.timeout
        return None

    def _enter_view(self) -> None:
        view, engine = self.commit_state.view, self.engine
        self.planner = planner = Planner(view, self.commit_state.task, self._tuning, engine)
        limits = planner.shortcut_bytes, planner.eager_bytes
        place, salt = (planner.rank, planner.size), _sign("", self._tuning)[1]
        arguments = view, view.epoch, *place, planner.routes, planner.program, *limits, salt
        self._links.enter(view, partial(engine.enter, *arguments))

    def _enter(self, verdict: Verdict) -> None:
        self._enter_view()
        for gone in verdict.left:
            if self.reports_losses and not gone.graceful and self.planner.rank == 0:
                self._warn(f"the group goes on without {gone.task}: {gone.reason}")

    def _obey(self, verdict: Verdict, call: Call, number: int, cause: Exception | None) -> None:
        if verdict.committed == number and verdict.result:
            call.adopt(verdict.result)
        self.commit_state.returned = number
        if verdict.committed < number and verdict.failure:
            cause = None if isinstance(cause, Abort) else cause
            if isinstance(cause, ArgumentError):
                raise cause
            raise error_for(verdict.failure, call.signature) from cause

    def _check_losses(self, entry: View, policy: Policy) -> None:
        view, needed = self.commit_state.view, policy.fixed
        if not needed and policy.on_failure == "raise":
            needed = Fixed(entry, "on_failure is 'raise'")
        if needed and view.version != needed.view.version:
            lost = (name for name in needed.view.names if name not in view.ranks)
            raise Abort("membership", lost, [needed.reason])

    def _attempt(self, call: Call, number: int, watch: Watchdog) -> Steps:
        if self.commit_state.attention and not call.under_way:
            raise _Stopped  # a report may already have been made for this task
        tag, attempt = _sign(call.signature, self._tuning)[1], call.attempt(self.planner)
        operation = next(attempt, None)
        while operation:
            if operation is not call.under_way:
                operation.tag = 0 if operation.whole else tag
                operation.restart()
            try:
                yield from self._run(operation, watch)
            except ArgumentError as error:
                attempt.throw(error)
            operation = next(attempt, None)
        if self.commit_state.returned < number:
            root = call.root_key(self.planner)
            closing = self.planner.step(Kind.BARRIER, None, root=root, tag=tag, whole=True)
            closing.restart()
            yield from self._run(closing, watch)

    def _run(self, operation: Operation, watch: Watchdog) -> Steps:
        while True:
            # A fenced task first takes what has already arrived, which may well end the call.
            fenced = self.commit_state.attention
            status = self._links.advance(operation, wait=not fenced)
            if status == Status.DONE:
                return
            if status in (Status.BROKEN, Status.MISMATCH):
                raise LinkFault(self.engine.culprit)
            if status == Status.DECLINED:
                raise ArgumentError("the value or the arguments were changed during the call")
            if fenced or watch.expired():
                raise _Stopped
            yield

    def _await_verdict(self, grounds: dict[str, Any], policy: Policy, watch: Watchdog) -> Steps:
        commit_state = self.commit_state
        awaited = self._absent(grounds["admission"]) if grounds["admission"] else watch.awaited()
        watch.wanted = listing(awaited) if grounds["admission"] else ""
        give_up = math.inf
        while not commit_state.has_verdict():
            if self.engine.ended:
                raise self.engine.ended
            if watch.expired():
                give_up = min(give_up, self._clock() + VERDICT_SECONDS)
                if not commit_state.connected or self._clock() > give_up:
                    why = f": {commit_state.shortage}" * bool(commit_state.shortage)
                    raise DriverUnavailable(
                        f"task {commit_state.task} is out: its call needs the driver's verdict, "
                        f"and the driver did not answer within {policy.timeout:g} s{why}"
                    )
                grounds["failure"] = Failure("timeout", awaited, (f"{policy.timeout:g}",))
                grounds["evict_late"] = policy.on_timeout == "evict"
            commit_state.stop(**grounds)
            self._links.idle()
            yield

    def _absent(self, admission: Admission) -> tuple[str, ...]:
        present = {*self.commit_state.view.names, *self.commit_state.pending.joining}
        short = admission.count - len(present)
        absent = tuple(name for name in admission.names if name not in present)
        return absent or ((f"{short} more",) if short > 0 else ())

    def _names(self, ranks: Any) -> tuple[str, ...]:
        return tuple(self.commit_state.view.names[rank] for rank in sorted(ranks))
