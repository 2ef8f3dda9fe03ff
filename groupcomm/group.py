"""`join` and `Group`: what a training program calls."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from types import TracebackType
from typing import Any, NoReturn, Self, cast

from groupcomm.collectives.call import Abort
from groupcomm.collectives.engine import Kind
from groupcomm.collectives.executor import Policy
from groupcomm.collectives.kinds import refusal
from groupcomm.collectives.safe_point import PLAIN_SYNC, STAYING, Changes, EngineCall, Terms
from groupcomm.driver.server import Drivers
from groupcomm.runtime import point_to_point
from groupcomm.runtime.api import Collectives, Task, guarded, voting_first
from groupcomm.runtime.dispatcher import Dispatcher
from groupcomm.runtime.futures import Starter
from groupcomm.runtime.membership import Membership
from groupcomm.runtime.operators import Operator, open_operator
from groupcomm.runtime.point_to_point import MISSING, TAG_BITS
from groupcomm.runtime.session import describe
from groupcomm.runtime.settings import read_settings
from groupcomm.runtime.stats import Stats, collect_stats

_VOTE, _PLAIN_TERMS = Kind.VOTE, Terms()


def join(
    driver: Drivers | None = None,
    *,
    group: str = "default",
    task: str | None = None,
    min_tasks: int | None = None,
    timeout: float = 600.0,
    on_failure: str = "heal",
    on_timeout: str = "raise",
    secret: str | None = None,
) -> "Group":
    """Join a group, once `min_tasks` have come or, if it is running, at its next safe point.

    `driver`, `task`, `min_tasks` and `secret` default to GROUPCOMM_DRIVER and so on, and then to
    the scheduler's. `timeout` and `on_failure` are also the defaults of the group's calls.
    """
    settings = read_settings(
        driver, group, task, min_tasks, Policy(timeout, on_failure, on_timeout), secret
    )
    return Group(Dispatcher(Membership(settings)))


class Group(Collectives):
    """This task's place in a group. Get one from `join`.

    Every member makes the same collective calls in the same order. A call returns on every
    survivor or raises on every survivor, and its result is made of `members` as it reads then.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        engine, messenger = dispatcher.engine, dispatcher.membership.messenger
        super().__init__(engine, engine.call)
        self._dispatcher, self._commit_state = dispatcher, dispatcher.membership.commit_state
        self._safe_points = dispatcher.safe_points
        self._outboxes, self._inboxes = messenger.outboxes, messenger.inboxes
        dispatcher.before_close.append(dispatcher.membership.delivery.wait)
        self._nonblocking = Collectives(engine, Starter(engine).start)

    # A getter in Python would give Ctrl-C a place to strike that `guarded` does not cover.
    nonblocking = cast(
        Collectives,
        property(
            attrgetter("_nonblocking"),
            doc="The same collectives, returning a future at once. Leave their arrays alone.",
        ),
    )

    @property
    def task(self) -> str:
        """This task's name."""
        return self._commit_state.task

    @property
    def rank(self) -> int:
        """This task's place among the members, from 0."""
        return self._dispatcher.view.ranks[self._commit_state.task]

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._dispatcher.view.members)

    @property
    def version(self) -> int:
        """A number that rises with each change of members."""
        return self._dispatcher.view.version

    @property
    def members(self) -> tuple[str, ...]:
        """The tasks' names, in rank order."""
        return self._dispatcher.view.names

    def send(self, value: Any, to: Task, *, tag: int = 0, timeout: float | None = None) -> None:
        """Send a value to one task. This returns once it is on its way, not at the `recv`."""
        is_plain = timeout is None and (type(to) is int or type(to) is str) and type(tag) is int
        if is_plain and tag.bit_length() < TAG_BITS and (outbox := self._outboxes.get(to)):
            outbox.send(value, tag, None)
        else:
            point_to_point.send(self._dispatcher, value, to, tag, timeout)

    def recv(self, source: Task, *, tag: int = 0, timeout: float | None = None) -> Any:
        """Return the next value that `source` has sent with this tag."""
        is_plain = (type(source) is int or type(source) is str) and type(tag) is int
        is_patient = timeout is None or (type(timeout) in (int, float) and timeout >= 1)
        if is_plain and is_patient and tag.bit_length() < TAG_BITS:
            inbox = self._inboxes.get(source)
            if inbox and (value := inbox.take(tag, MISSING, True)) is not MISSING:
                return value
        return point_to_point.receive(self._dispatcher, source, tag, timeout)

    def topology_changes(self) -> Changes:
        """Return who waits to come or go, of which members may learn at different times."""
        commit_state, view = self._commit_state, self._dispatcher.view
        pending, staying = commit_state.pending, set(commit_state.newest.members)
        retiring = {*pending.retiring, *([commit_state.task] if commit_state.retiring else [])}
        left = tuple(m.name for m in view.members if m.name in retiring or m not in staying)
        return Changes(view.version, pending.joining, left)

    @guarded
    def update_topology(
        self,
        *,
        wait_for: int | Iterable[str] | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Changes:
        """Admit newcomers and release retiring tasks, which get `Retired`. All must call it."""
        terms = Terms(wait_for, None, timeout, on_failure)
        begin = partial(self._safe_points.update_topology, terms=terms)
        changes: Changes = self._dispatcher.reach_safe_point(begin)
        return changes

    @voting_first
    def sync(
        self,
        state: Any,
        *,
        wait_for: int | Iterable[str] | None = None,
        source: Task | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Do as `update_topology` does, give the members' state to newcomers, and return it.

        At the start all get rank 0's state, and with `source` all get that task's.
        """
        vote = None
        if self._commit_state.is_steady and wait_for is None and source is None:
            ballot = self._safe_points.ballot()
            vote = self._call(_VOTE, ballot, None, PLAIN_SYNC, None, None, timeout, on_failure)
            if vote == STAYING:
                return state
        return self._sync(state, vote, Terms(wait_for, source, timeout, on_failure))

    def retire(self, exit_code: int = 0) -> None:
        """Leave at the next safe point, with `Retired(exit_code)`. Safe in a signal handler."""
        self._dispatcher.membership.retire(exit_code)

    def operator(self, name: str) -> Operator:
        """Return this task's handle on one of the job's configured operators."""
        return open_operator(self._dispatcher, name)

    def stats(self) -> Stats:
        """Return what this task has sent, received and waited for so far."""
        return collect_stats(self._dispatcher)

    @guarded
    def close(self) -> None:
        """Leave once the sent messages have arrived, and raise `PeerLost` if some have not."""
        self._dispatcher.close()
        self._dispatcher.membership.delivery.raise_loss()

    @guarded
    def _sync(self, state: Any, vote: int | None, terms: Terms = _PLAIN_TERMS) -> Any:
        begin = partial(self._safe_points.sync, state, terms=terms, vote=vote)
        return self._dispatcher.reach_safe_point(begin)

    @guarded
    def _refuse(self, lost: tuple[str, ...], reason: str) -> NoReturn:
        """Take the place of the current call, and make it raise `MembershipChanged` on all."""
        self._call(*EngineCall(Kind.CUSTOM, argument=refusal(Abort("membership", lost, [reason]))))
        raise AssertionError("a refused call returned")

    def __enter__(self) -> Self:
        return self

    @guarded
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._dispatcher.close(describe(error))
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._dispatcher.membership.delivery.raise_loss()

    def __repr__(self) -> str:
        return f"<Group: {self.task} is rank {self.rank} of {self.size}, version {self.version}>"
