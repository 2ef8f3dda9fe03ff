"""`update_topology` and `sync`: a few ordinary calls, which involve the driver only when needed.

1. The members vote on whether anything waits.
2. If so, the driver admits newcomers, which take part from here on.
3. In a `sync`, the state goes from a holder to the tasks that lack it.
4. Only then are retiring tasks released, since one of them may be the last holder.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from groupcomm.algorithms import choice, trees
from groupcomm.algorithms.trees import Tree
from groupcomm.core.messages import Admission, View
from groupcomm.core.names import check_count, check_name, listing
from groupcomm.engine.call import Call, read_task
from groupcomm.engine.conductor import Conductor, Policy, Steps
from groupcomm.engine.moving import Allgather, Broadcast
from groupcomm.engine.reducing import Allreduce
from groupcomm.engine.routes import Routes
from groupcomm.errors import ConfigError, RootLost, StateLost
from groupcomm.values.state import export_state, import_state

# What a task's own state is worth.
_NEWCOMER, _FOUNDER, _HOLDER = 0, 1, 2


@dataclass(frozen=True)
class Changes:
    """Who joined and who left, and the group's version. False when nobody did."""

    version: int
    joined: tuple[str, ...] = ()
    left: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.joined or self.left)


class Misstep(ConfigError):
    """A newcomer cannot follow the members. It leaves, and they go on."""


class _Admit(Call):
    def __init__(self, label: str, admission: Admission, view: View) -> None:
        self.signature, self.admission = f"{label}, admitting", admission


class _StateTransfer(Broadcast):
    def __init__(self, task: str, state: Any, source: str, takers: list[str], view: View) -> None:
        value = export_state(state) if task == source else None
        super().__init__(view, task, value, None, source)
        self.signature = f"sync(), moving the state from {source}"
        self._takers, self._has_it = takers, task == source

    def _tree(self, routes: Routes, nbytes: int) -> Tree:
        ranks = routes.view.ranks
        order = [self.root.rank(routes), *(ranks[name] for name in self._takers if name in ranks)]
        if len(order) == routes.size:
            return super()._tree(routes, nbytes)
        return trees.heap(
            "state", order, len(order) if routes.placement.medium is choice.MEMORY else 2
        )


class SafePoints:
    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor
        self._ledger = conductor.ledger
        assert self._ledger.welcome
        self._welcome = self._ledger.welcome
        self._worth = _FOUNDER if self._welcome.admitted_by == "founding" else _NEWCOMER
        self._begun = False
        self._source: str | None = None

    @property
    def owes_sync(self) -> bool:
        """The members are waiting in `sync()` for this newcomer."""
        return not self._begun and self._welcome.admitted_by == "sync"

    def begin(self, call: str) -> bool:
        """Every collective passes here, unless it repeats one. True if it is this task's first."""
        first, self._begun = not self._begun, True
        admitted_by = self._welcome.admitted_by
        if first and admitted_by not in ("founding", call) and "sync" in (admitted_by, call):
            raise Misstep(
                f"task {self._ledger.task} was admitted by the members' {admitted_by}(), "
                f"so its first call cannot be {call}()"
            )
        return first

    def update_topology(self, wait_for: Any, policy: Policy) -> Steps:
        before, welcome = policy.entry or self._ledger.view, self._welcome
        first = self.begin("update_topology")
        if first and (welcome.admitted_by != "founding" or wait_for is None):
            return Changes(before.version, welcome.joined, welcome.left)
        yield from self._vote_and_admit("update_topology", wait_for, None, policy)
        after = self._ledger.view
        if after is before and not first:
            return Changes(after.version)
        known, stayed = set(() if first else before.members), set(after.members)
        joined = tuple(member.name for member in after.members if member not in known)
        left = tuple(member.name for member in before.members if member not in stayed)
        return Changes(after.version, joined, left)

    def sync(self, state: Any, wait_for: Any, source: Any, policy: Policy) -> Steps:
        newcomer = self.begin("sync") and self._welcome.admitted_by == "sync"
        self._source = None
        if not newcomer and not (yield from self._vote_and_admit("sync", wait_for, source, policy)):
            return state
        # From here on newcomers take part, to whom earlier losses mean nothing.
        policy = replace(policy, on_failure="heal")
        while True:
            ledger = self._ledger
            standing = (self._worth, self._source, ledger.retiring, ledger.connected)
            survey = partial(
                Allgather, task=ledger.task, value=standing, out=None, label="sync(), surveying"
            )
            standings = yield from self._conductor.conduct(survey, policy)
            worths, sources, retiring, connected = zip(*standings, strict=True)
            named = next(filter(None, sources), None)
            try:
                state = yield from self._move_state(state, worths, named, policy)
                break
            except RootLost:
                if named:
                    raise
        if any(retiring) and all(connected):
            yield from self._conductor.conduct(
                partial(_Admit, "sync()", Admission(admit=False)), policy
            )
        return state

    def _vote_and_admit(self, name: str, wait_for: Any, source: Any, policy: Policy) -> Steps:
        """True if the state may have to move."""
        ledger, with_state = self._ledger, name == "sync"
        admission, label = Admission(), f"{name}()"

        def vote(view: View) -> Call:
            nonlocal admission
            admission = _read_wait_for(wait_for)
            self._source = None if source is None else read_task(view, "source", source)
            waiting = bool(ledger.pending.joining or ledger.pending.retiring or ledger.retiring)
            lacking = with_state and (self._worth != _HOLDER or source is not None)
            ballot = np.array([waiting, not ledger.connected, lacking])
            call = Allreduce(view, ledger.task, ballot, None, "or")
            terms = {"wait_for": admission.count or admission.names, "source": self._source}
            call.kind = name
            call.signature = f"{name}({', '.join(f'{k}={v}' for k, v in terms.items() if v)})"
            return call

        waiting, offline, lacking = (yield from self._conductor.conduct(vote, policy)).tolist()
        members = ledger.view.ranks
        short = len(members) < admission.count or any(n not in members for n in admission.names)
        if not short and (offline or not waiting):
            return lacking
        admission = replace(admission, release=not lacking, with_state=with_state)
        yield from self._conductor.conduct(
            partial(_Admit, label, admission), replace(policy, on_failure="heal")
        )
        return True

    def _move_state(
        self, state: Any, worths: tuple[int, ...], named: str | None, policy: Policy
    ) -> Steps:
        task, names = self._ledger.task, self._ledger.view.names
        if not named and max(worths) == _NEWCOMER:
            raise StateLost(
                f"every task that held the state is gone; {listing(names)} never had it"
            )
        source = named or names[worths.index(max(worths))]
        standings = zip(names, worths, strict=True)
        takers = [n for n, worth in standings if n != source and (named or worth != _HOLDER)]
        if takers or source not in names:
            transfer = partial(_StateTransfer, task, state, source, takers)
            received = yield from self._conductor.conduct(transfer, policy)
            if task in takers:
                try:
                    state = import_state(state, received)
                except Exception as error:
                    raise Misstep(
                        f"task {task} could not load the state of {source}: {error}"
                    ) from error
        self._worth = _HOLDER
        return state


def _read_wait_for(wait_for: Any) -> Admission:
    if wait_for is None:
        return Admission()
    if isinstance(wait_for, str):
        wait_for = [wait_for]
    if isinstance(wait_for, Iterable):
        return Admission(names=tuple(sorted(check_name("wait_for", name) for name in wait_for)))
    return Admission(count=check_count("wait_for", wait_for))
