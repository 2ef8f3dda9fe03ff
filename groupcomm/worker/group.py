"""`join` and `Group`: what a training program calls."""

from collections.abc import Callable, Iterable
from functools import partial
from types import TracebackType
from typing import Any, Self

from groupcomm.core.messages import Retire
from groupcomm.driver.server import Driver
from groupcomm.engine.conductor import Policy
from groupcomm.engine.moving import Allgather, Alltoall, Broadcast, Gather, Scatter
from groupcomm.engine.reducing import Allreduce, Barrier, Reduce, ReduceScatter
from groupcomm.engine.safe_point import Changes
from groupcomm.worker import letters
from groupcomm.worker.caller import Caller, describe
from groupcomm.worker.membership import Membership
from groupcomm.worker.operators import Operator, open_operator
from groupcomm.worker.settings import read_settings
from groupcomm.worker.stats import Stats, collect_stats

Op = str | Callable[[Any, Any], Any]
Task = int | str


def join(
    driver: str | Driver | None = None,
    *,
    group: str = "default",
    task: str | None = None,
    min_tasks: int | None = None,
    timeout: float = 600.0,
    on_failure: str = "heal",
    on_timeout: str = "raise",
) -> "Group":
    """Join a group, once `min_tasks` have come or, if it is running, at its next safe point.

    `driver`, `task` and `min_tasks` default to GROUPCOMM_DRIVER, GROUPCOMM_TASK and
    GROUPCOMM_MIN_TASKS. `timeout` and `on_failure` are also the defaults of the group's calls.
    """
    settings = read_settings(
        driver, group, task, min_tasks, Policy(timeout, on_failure, on_timeout)
    )
    return Group(Caller(Membership(settings)))


class Group:
    """This task's place in a group. Get one from `join`.

    Every member makes the same collective calls in the same order. A call returns on every
    survivor or raises on every survivor, and its result is made of `members` as it reads then.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller, self._call = caller, caller.call
        self._ledger = caller.membership.ledger

    @property
    def task(self) -> str:
        return self._ledger.task

    @property
    def rank(self) -> int:
        return self._caller.view.ranks[self._ledger.task]

    @property
    def size(self) -> int:
        return len(self._caller.view.members)

    @property
    def version(self) -> int:
        """Rises with each change of members."""
        return self._caller.view.version

    @property
    def members(self) -> tuple[str, ...]:
        """The tasks' names, in rank order."""
        return self._caller.view.names

    def allreduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Every task's value folded into one, with the same bits on all."""
        kind = Allreduce if weight is None else partial(Allreduce, weight=weight)
        return self._call(kind, value, out, op, timeout, on_failure)

    def reduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        root: Task = 0,
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """The folded value at the root, and None elsewhere."""
        kind = Reduce if weight is None else partial(Reduce, weight=weight)
        return self._call(kind, value, out, (op, root), timeout, on_failure)

    def broadcast(
        self,
        value: Any = None,
        *,
        root: Task = 0,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """The root's value. Other tasks need not give one, or know its shape."""
        return self._call(Broadcast, value, out, root, timeout, on_failure)

    def scatter(
        self,
        items: Any = None,
        *,
        root: Task = 0,
        counts: Iterable[int] | None = None,
        order: Iterable[Task] | None = None,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """A contiguous share of the root's items, as even as can be unless `counts` are given."""
        return self._call(Scatter, items, out, (root, counts, order), timeout, on_failure)

    def gather(
        self,
        value: Any,
        *,
        root: Task = 0,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """The values in rank order at the root, and None elsewhere."""
        return self._call(Gather, value, out, root, timeout, on_failure)

    def allgather(
        self,
        value: Any,
        *,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """The values in rank order."""
        return self._call(Allgather, value, out, None, timeout, on_failure)

    def reduce_scatter(
        self,
        value: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """This task's share, as `scatter` cuts it, of the folded value."""
        return self._call(ReduceScatter, value, out, op, timeout, on_failure)

    def alltoall(
        self,
        values: Any,
        *,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """`values[i]` goes to rank i. Returns what each rank sent here."""
        return self._call(Alltoall, values, out, None, timeout, on_failure)

    def barrier(self, *, timeout: float | None = None, on_failure: str | None = None) -> None:
        """Returns once every member has called it."""
        self._call(Barrier, None, None, None, timeout, on_failure)

    def send(self, value: Any, to: Task, *, tag: int = 0, timeout: float | None = None) -> None:
        """Returns once the value is on its way. It does not wait for the `recv`."""
        letters.send(self._caller, value, to, tag, timeout)

    def recv(self, source: Task, *, tag: int = 0, timeout: float | None = None) -> Any:
        """The next value that `source` sent with this tag."""
        return letters.receive(self._caller, source, tag, timeout)

    def topology_changes(self) -> Changes:
        """What this task knows to be waiting. Members may learn of it at different times."""
        ledger, view = self._ledger, self._caller.view
        pending, staying = ledger.pending, set(ledger.newest.members)
        retiring = {*pending.retiring, *([ledger.task] if ledger.retiring else [])}
        left = tuple(m.name for m in view.members if m.name in retiring or m not in staying)
        return Changes(view.version, pending.joining, left)

    def update_topology(
        self,
        *,
        wait_for: int | Iterable[str] | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Changes:
        """A safe point: admits newcomers and releases retiring tasks, which get `Retired`."""
        steps = partial(self._caller.safe_points.update_topology, wait_for)
        changes: Changes = self._caller.exclusively(self._caller.drive, steps, timeout, on_failure)
        return changes

    def sync(
        self,
        state: Any,
        *,
        wait_for: int | Iterable[str] | None = None,
        source: Task | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """`update_topology` that also gives the members' state to newcomers. Returns the state.

        At the start all get rank 0's state, and with `source` all get that task's.
        """
        steps = partial(self._caller.safe_points.sync, state, wait_for, source)
        return self._caller.exclusively(self._caller.drive, steps, timeout, on_failure)

    def retire(self) -> None:
        """Leave at the next safe point. Safe in a signal handler."""
        self._ledger.retiring = True
        self._ledger.post(Retire())

    def operator(self, name: str) -> Operator:
        """This task's handle on one of the job's configured operators."""
        return open_operator(self._caller, name)

    def stats(self) -> Stats:
        return collect_stats(self._caller)

    def close(self) -> None:
        """Leave now. The other members go on."""
        self._caller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._caller.close(describe(error))

    def __repr__(self) -> str:
        return f"<Group: {self.task} is rank {self.rank} of {self.size}, version {self.version}>"
