"""`update_topology` and `sync`: a few ordinary calls, which involve the driver only when needed.

1. The members vote on whether anything waits.
2. If so, the driver admits newcomers, which take part from here on.
3. In a `sync`, the state goes from a holder to the tasks that lack it.
4. Only then are retiring tasks released, since one of them may be the last holder.

A `sync(wait_for=...)` that follows an error is a *detour*. The members may go from it to the `sync`
at the top of their loop, which a newcomer has just passed. So after a detour all tasks compare
their next calls, and the members skip that `sync` if it would tell the newcomer nothing new.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from groupcomm.algorithms import cost_model, regional, trees
from groupcomm.collectives.call import Attempt, Call, read_task
from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.kinds import custom, refusal
from groupcomm.collectives.movement import MoveCall
from groupcomm.collectives.planner import Planner
from groupcomm.collectives.program import Program
from groupcomm.config.limits import MAX_TASKS
from groupcomm.config.names import check_count, check_name, listing
from groupcomm.errors import ArgumentError, RootLost, StateLost
from groupcomm.interruptions import CannotContinue, ends_membership, is_interruption
from groupcomm.protocol.messages import Admission, View
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.values.state import digest_state, export_state, import_state

# Which task's state is used: that of the first task with the highest of these.
_NEWCOMER, _FOUNDER, _HOLDER = 0, 1, 2
# The bits of a ballot. A vote is their `or`, so `STAYING` alone means that nothing is to be done.
STAYING, _WAITING, _OFFLINE, _LACKING = 1, 2, 4, 8
PLAIN_SYNC = "sync()"


class EngineCall(NamedTuple):
    """The arguments of one call to the engine."""

    kind: Kind
    value: Any = None
    out: Any = None
    argument: Any = None
    root: str | None = None
    weight: None = None
    timeout: Any = None
    on_failure: Any = "heal"  # once newcomers take part, earlier losses must not fail a call


# Yields the calls to be made, and is sent each one's result or thrown its error.
EngineCalls = Generator[EngineCall, Any, Any]


class Terms(NamedTuple):
    """A safe point's arguments. With `keep_last`, nobody is released if all are retiring."""

    wait_for: Any = None
    source: Any = None
    timeout: Any = None
    on_failure: Any = None
    keep_last: bool = False


@dataclass(frozen=True)
class Changes:
    """Who joined and who left, and the group's version. False when nobody did."""

    version: int
    joined: tuple[str, ...] = ()
    left: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.joined or self.left)


class _Admit(Call):
    def __init__(self, label: str, admission: Admission, *_: object) -> None:
        self.signature, self.admission = f"{label}, admitting", admission


class _StateTransfer(MoveCall):
    def __init__(self, state: Any, takers: list[str], operation: Operation, task: str) -> None:
        self._source, self._takers = operation.root, takers
        if task == self._source:
            operation.value = export_state(state)
        super().__init__(operation, task)
        self.signature = operation.argument

    def attempt(self, planner: Planner) -> Attempt:
        def program(_: int, route: int, size_class: int, __: int) -> Program:
            ranks = planner.view.ranks
            order = [route, *(ranks[name] for name in self._takers if name in ranks)]
            if len(order) == planner.size:
                return planner.program(Kind.BROADCAST, route, size_class, 1)
            fanout = len(order) if planner.placement.medium is cost_model.MEMORY else 2

            def make() -> trees.Tree:
                if regions := regional.among(planner.placement.regions, set(order)):
                    return regional.tree(regions, route, regional.CHAIN_BYTES)
                return trees.heap("state", order, fanout)

            return planner.broadcast(planner.cached(("state", *order), make), copy_at_root=False)

        self.operation.programs = program
        return super().attempt(planner)


def admission_request(label: str, admission: Admission, timeout: Any = None) -> EngineCall:
    """Return the call in which the driver admits and releases tasks."""
    return EngineCall(Kind.CUSTOM, argument=partial(_Admit, label, admission), timeout=timeout)


def transfer_request(state: Any, source: str, takers: list[str], timeout: Any = None) -> EngineCall:
    """Return the call that gives the source's exported state to the takers, and to nobody else."""
    label = f"sync(), moving the state from {source}"
    transfer = custom(partial(_StateTransfer, state, takers), Kind.BROADCAST, label)
    return EngineCall(Kind.CUSTOM, argument=transfer, root=source, timeout=timeout)


class SafePoints:
    """One task's part in safe points. Its methods are generators of `EngineCall`s."""

    def __init__(self, commit_state: CommitState) -> None:
        self._commit_state = commit_state
        assert commit_state.welcome
        self._welcome = commit_state.welcome
        self._priority = _FOUNDER if self._welcome.admitted_by == "founding" else _NEWCOMER
        self._begun = False
        self._source: str | None = None
        self._undelivered: list[Any] = []  # the state that came, until a `sync` has returned it
        self._failed_at = 0  # the last call of the `sync` that did not return it
        self._after_error = False  # a call has raised since the last `sync`
        # Set if the last `sync` admitted tasks after an error: whether this task is one of them,
        # and a digest of the state. The tasks then compare their next calls.
        self._detour: tuple[bool, bytes] | None = None
        self.all_retiring = False  # as the last `sync` found, if it was to keep the last members

    @property
    def owes_sync(self) -> bool:
        """Whether the members are waiting in `sync()` for this newcomer."""
        return not self._begun and self._welcome.admitted_by == "sync"

    @property
    def sees_next_call(self) -> bool:
        """Whether the next call must pass through `before_call`."""
        return not self._begun or self._detour is not None

    def note_error(self) -> None:
        """Note that a call has raised on every task."""
        self._after_error, self._commit_state.is_steady = True, False

    def begin(self, call: str) -> bool:
        """Check that a newcomer's first call is the right one. Return whether this is the first."""
        first, self._begun = not self._begun, True
        admitted_by = self._welcome.admitted_by
        if first and admitted_by not in ("founding", call) and "sync" in (admitted_by, call):
            raise CannotContinue(
                f"task {self._commit_state.task} was admitted by the members' {admitted_by}(), "
                f"so its first call cannot be {call}()"
            )
        return first

    def before_call(self, call: str, timeout: Any) -> EngineCall | None:
        """Return the call that must come before this collective, if there is one."""
        self.begin(call)
        return self._compare_next_calls(timeout, is_sync=False, adds_nothing=False)

    def ballot(self) -> int:
        """Return this task's vote, leaving aside whether it lacks the state."""
        commit_state = self._commit_state
        ballot = _WAITING if commit_state.retiring else STAYING
        if commit_state.has_pending:
            ballot |= _WAITING
        return ballot if commit_state.connected else ballot | _OFFLINE

    def update_topology(self, before: View, terms: Terms) -> EngineCalls:
        """Return the `Changes` since the view that the user saw."""
        welcome, first = self._welcome, self.begin("update_topology")
        if first and (welcome.admitted_by != "founding" or terms.wait_for is None):
            return Changes(before.version, welcome.joined, welcome.left)
        if comparison := self.before_call("update_topology", terms.timeout):
            yield comparison
        yield from self._vote_and_admit("update_topology", before, terms)
        after = self._commit_state.view
        if after is before and not first:
            return Changes(after.version)
        known, stayed = set(() if first else before.members), set(after.members)
        joined = tuple(member.name for member in after.members if member not in known)
        left = tuple(member.name for member in before.members if member not in stayed)
        return Changes(after.version, joined, left)

    def sync(self, state: Any, before: View, terms: Terms, vote: int | None = None) -> EngineCalls:
        """Return the state. `vote` is the result of this safe point's vote, if that is past."""
        if self._undelivered and self._failed_at == self._commit_state.returned:
            (state,) = self._undelivered  # this is the retry of the call that brought it
        elif self._undelivered:
            self._undelivered, self._priority = [], _NEWCOMER
        self._commit_state.is_steady = False
        try:
            state = yield from self._sync(state, before, terms, vote)
        finally:
            self._failed_at = self._commit_state.returned
        self._undelivered, self._commit_state.is_steady = [], self._detour is None
        return state

    def _sync(self, state: Any, before: View, terms: Terms, vote: int | None) -> EngineCalls:
        newcomer = self.begin("sync") and self._welcome.admitted_by == "sync"
        detour, self._after_error = self._after_error and terms.wait_for is not None, False
        self._source, self.all_retiring = None, False
        if self._detour and (yield from self._skips_sync(state, terms)):
            return state
        if not (newcomer or (yield from self._vote_and_admit("sync", before, terms, vote))):
            return state
        state, was_detour = yield from self._share(state, newcomer, detour, terms)
        if was_detour:
            self._detour = newcomer, b"" if newcomer else digest_state(state)
        return state

    def _skips_sync(self, state: Any, terms: Terms) -> EngineCalls:
        assert self._detour
        newcomer, digest = self._detour
        same = not newcomer and terms.source is None and digest_state(state) == digest
        request = self._compare_next_calls(terms.timeout, is_sync=True, adds_nothing=same)
        assert request
        calls = yield request
        newcomers = [is_sync for is_new, is_sync, _ in calls if is_new]
        members = [adds_nothing for is_new, _, adds_nothing in calls if not is_new]
        return bool(newcomers) and not any(newcomers) and all(members)

    def _compare_next_calls(
        self, timeout: Any, *, is_sync: bool, adds_nothing: bool
    ) -> EngineCall | None:
        if not self._detour:
            return None
        own, self._detour = (self._detour[0], is_sync, adds_nothing), None
        return EngineCall(Kind.ALLGATHER, own, argument="sync(), going on", timeout=timeout)

    def _share(self, state: Any, newcomer: bool, detour: bool, terms: Terms) -> EngineCalls:
        """Move the state to those who lack it, and then release those who are retiring."""
        commit_state, timeout = self._commit_state, terms.timeout
        while True:
            standing = (self._priority, self._source, commit_state.retiring, commit_state.connected)
            own, label = (*standing, newcomer, detour), "sync(), surveying"
            standings = yield EngineCall(Kind.ALLGATHER, own, argument=label, timeout=timeout)
            priorities, sources, retiring, connected, newcomers, detours = zip(
                *standings, strict=True
            )
            named = next(filter(None, sources), None)
            try:
                state = yield from self._move_state(state, priorities, named, timeout)
                break
            except RootLost:
                if named:
                    raise
                self._after_error = False
        self.all_retiring = terms.keep_last and all(retiring)
        if any(retiring) and all(connected) and not self.all_retiring:
            release = Admission(admit=False, keep_last=terms.keep_last)
            yield admission_request("sync()", release, timeout)
        return state, any(newcomers) and any(detours)

    def _vote_and_admit(
        self, name: str, before: View, terms: Terms, vote: int | None = None
    ) -> EngineCalls:
        """Return whether the state may have to move."""
        with_state, admission = name == "sync", Admission()
        try:
            admission = _read_wait_for(terms.wait_for)
            source = terms.source
            self._source = None if source is None else read_task(before, "source", source)
        except Exception as error:
            if ends_membership(error):
                raise
            yield EngineCall(Kind.CUSTOM, argument=refusal(error), timeout=terms.timeout)
        if vote is None:
            lacks = with_state and (self._priority != _HOLDER or self._source is not None)
            given = {"wait_for": admission.count or admission.names, "source": self._source}
            label = f"{name}({', '.join(f'{k}={v}' for k, v in given.items() if v)})"
            ballot, options = self.ballot() | _LACKING * lacks, (terms.timeout, terms.on_failure)
            vote = yield EngineCall(Kind.VOTE, ballot, None, label, None, None, *options)
        members = self._commit_state.view.ranks
        short = len(members) < admission.count or any(n not in members for n in admission.names)
        if terms.keep_last and vote & _OFFLINE and not vote & STAYING:
            return True
        if not short and (vote & _OFFLINE or not vote & _WAITING):
            return bool(vote & _LACKING)
        admission = replace(
            admission, release=not vote & _LACKING, with_state=with_state, keep_last=terms.keep_last
        )
        yield admission_request(f"{name}()", admission, terms.timeout)
        return True

    def _move_state(
        self, state: Any, priorities: tuple[int, ...], named: str | None, timeout: Any
    ) -> EngineCalls:
        task, names = self._commit_state.task, self._commit_state.view.names
        if not named and max(priorities) == _NEWCOMER:
            raise StateLost(
                f"every task that held the state is gone; {listing(names)} never had it"
            )
        source = named or names[priorities.index(max(priorities))]
        standings = zip(names, priorities, strict=True)
        takers = [n for n, priority in standings if n != source and (named or priority != _HOLDER)]
        if takers or source not in names:
            received = yield transfer_request(state, source, takers, timeout)
            if task in takers:
                try:
                    state = import_state(state, received)
                except Exception as error:
                    if is_interruption(error):
                        raise
                    raise CannotContinue(
                        f"task {task} could not load the state of {source}: {error}"
                    ) from error
                self._undelivered = [state]
        self._priority = _HOLDER
        return state


def _read_wait_for(wait_for: Any) -> Admission:
    if wait_for is None:
        return Admission()
    if isinstance(wait_for, str):
        wait_for = [wait_for]
    if isinstance(wait_for, Iterable):
        names = [check_name("wait_for", name) for name in islice(wait_for, MAX_TASKS + 1)]
        if len(names) > MAX_TASKS:
            raise ArgumentError(f"wait_for can name at most {MAX_TASKS} tasks, as a group can have")
        return Admission(names=tuple(sorted(names)))
    return Admission(count=check_count("wait_for", wait_for))
