"""The one interface through which `groupcomm.torch` and the Trainers reach the runtime.

It adds to `Group` what a framework needs and a program does not: the driver's newest view of the
members, fixed ranks, admissions one at a time, and groups within the job.
"""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import attrgetter
from typing import Any, NoReturn

from groupcomm.collectives.engine import Kind
from groupcomm.collectives.executor import Policy
from groupcomm.collectives.safe_point import Terms, admission_request, transfer_request
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.group import Group
from groupcomm.native import IS_COMPILED, native
from groupcomm.protocol.messages import (
    LATE,
    Admission,
    Command,
    Departure,
    StepVitals,
    StoreRequest,
    View,
)
from groupcomm.protocol.run_report import (
    MOST_INCIDENTS,
    MOST_POINTS,
    Curve,
    Incident,
    IncidentKind,
    Mark,
    RunReport,
    Totals,
)
from groupcomm.runtime import exits
from groupcomm.runtime.dispatcher import Dispatcher
from groupcomm.runtime.membership import Membership
from groupcomm.runtime.point_to_point import post_receive, post_send
from groupcomm.runtime.settings import Settings, read_settings
from groupcomm.transport.addresses import parse_drivers, show_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.keys import Keys, read_secret
from groupcomm.values.leaves import Array, dtype_for

__all__ = [
    "KINDS",
    "MOST_INCIDENTS",
    "MOST_POINTS",
    "Curve",
    "Departure",
    "GroupHandle",
    "Incident",
    "IncidentKind",
    "Mark",
    "Policy",
    "RunReport",
    "StepVitals",
    "Totals",
    "View",
    "copy_past_cache",
    "count_sums_not_finite",
    "dtype_for",
    "exits",
    "flat_array",
    "have_items",
    "is_job_under_way",
    "read_job_store",
]

KINDS = {kind.name.lower(): kind for kind in Kind}
_ASK_SECONDS = 5.0


class GroupHandle:
    """A task's membership of one group. Making it joins; `check` may raise to end that wait."""

    def __init__(self, settings: Settings, check: Callable[[], None] = lambda: None) -> None:
        self.settings, self.task = settings, settings.task
        self._membership = Membership(settings, check)
        self._state, self._dispatcher = self._membership.commit_state, Dispatcher(self._membership)
        self.group = Group(self._dispatcher)
        # These take a kind, and then value, out, op, root, weight, timeout and on_failure.
        self.call, self.start = self.group._call, self.group.nonblocking._call
        self._engine = self._dispatcher.engine
        assert self._state.welcome
        self.is_founder = self._state.welcome.admitted_by == "founding"

    # Who is in the group

    @property
    def view(self) -> View:
        """The members as the program sees them."""
        return self._dispatcher.view

    @property
    def newest_view(self) -> View:
        """The members as the driver last gave them, which the next call will show."""
        return self._state.newest

    @property
    def lost(self) -> tuple[str, ...]:
        """The tasks that have died or were evicted, in order."""
        return tuple(self._state.lost)

    @property
    def departures(self) -> Sequence[Departure]:
        """All who have gone before this task's latest call, in order."""
        return self._state.departures

    @property
    def has_met_change(self) -> bool:
        """Whether a call has met a change of members that fixed ranks hide from the program."""
        return self._state.view.version != self.view.version

    @property
    def has_pending_admission(self) -> bool:
        """Whether newcomers, or new regions, wait for `admit`."""
        return bool(self._state.pending.joining) or self._state.pending.refit

    # This task

    @property
    def calls_completed(self) -> int:
        """The number of the group's last call that has returned. It is alike on all members."""
        return self._state.returned

    @property
    def calls_begun(self) -> int:
        """A count that rises with each call that this task starts."""
        return int(self._dispatcher.engine.begun)

    @property
    def is_restarted_on_loss(self) -> bool:
        """Whether the launcher restarts all tasks after a loss, so that ranks never change."""
        return bool(self.settings.restart_id)

    @property
    def has_driver(self) -> bool:
        """Whether a driver answers this task."""
        return self._state.connected

    @property
    def can_heal(self) -> bool:
        """False while the only driver is away, or no driver on the list has a majority."""
        return not self._state.shortage if len(self.settings.drivers) > 1 else self.has_driver

    @property
    def is_retiring(self) -> bool:
        """Whether this task has had a preemption notice, or was told to retire."""
        return self._state.retiring

    @property
    def are_all_retiring(self) -> bool:
        """Whether every member is known to be retiring."""
        return self.is_retiring and {self.task, *self._state.pending.retiring}.issuperset(
            self.newest_view.names
        )

    @property
    def was_late(self) -> bool:
        """Whether the driver has put this task out because the others waited too long for it."""
        return (self.dismissal or "").startswith(LATE)

    @property
    def exit_code(self) -> int:
        """What the process is to exit with once it has retired."""
        return self._state.exit_code

    @property
    def dismissal(self) -> str | None:
        """Why the driver has put this task out, if it has."""
        return self._state.dismissed.reason if self._state.dismissed else None

    @property
    def ended(self) -> BaseException | None:
        """What every call raises, once the task is out."""
        return self._dispatcher.ended

    # Whether this thread runs a future's callback, where it cannot make a blocking call.
    is_in_callback = property(attrgetter("_engine.runs_callback"))

    def check_open(self) -> None:
        """Raise if the task is out."""
        self._dispatcher.check_open()

    # Callbacks

    def on_new_view(self, callback: Callable[[View], None]) -> None:
        """Call back with the old view whenever the program is shown a new one."""
        self._dispatcher.on_new_view = callback

    def on_departure(self, callback: Callable[[], None]) -> None:
        """Call back, on the control thread, as soon as any member is out."""
        self._membership.on_departure = callback

    def around_waits(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """Surround every long wait in a blocking call."""
        self._dispatcher.waiting = context

    def report_steps(self, read: Callable[[], StepVitals]) -> None:
        """Send the driver what `read` gives, once a second and from the control thread."""
        self._membership.step_vitals = read

    def report_run(
        self, read: Callable[[str, Collection[str]], RunReport | None], waited: Callable[[], float]
    ) -> None:
        """As `report_steps`, and once more as it leaves. `read` gets this task and the members.

        `waited` gives the seconds that the process has waited for another backend, in all.
        """
        state, membership, before = self._state, self._membership, waited()
        earlier = membership.waited_elsewhere()
        membership.run_report = lambda: read(state.task, state.newest.ranks)
        membership.waited_elsewhere = lambda: earlier + waited() - before

    def set_timeout(self, seconds: float) -> None:
        """Change the timeout of later calls, and of the groups that this one then joins."""
        policy = replace(self.settings.policy, timeout=seconds)
        self.settings = replace(self.settings, policy=policy)
        self._dispatcher.set_timeout(seconds)

    def before_close(self, callback: Callable[[], object]) -> None:
        """Call back before the task leaves with no error."""
        self._dispatcher.before_close.append(callback)

    # Fixed ranks

    def fix_members(self, reason: str, *, keeps_ranks: bool = True) -> None:
        """From now on, any change of members makes every call raise `MembershipChanged`."""
        self._dispatcher.fix_members(reason, keeps_ranks=keeps_ranks)

    def hold_ranks(self, reason: str) -> None:
        """As `fix_members`, until `release_ranks`."""
        self._dispatcher.hold_ranks(reason)

    def release_ranks(self) -> None:
        """Undo `hold_ranks`."""
        self._dispatcher.release_ranks()

    def refuse(self, lost: tuple[str, ...], reason: str) -> NoReturn:
        """Take the place of the current call, and make it raise `MembershipChanged` on all."""
        self.group._refuse(lost, reason)

    # Safe points. All members make each of these calls.

    def begin_safe_points(self) -> bool:
        """Promise that this task will reach safe points. Return whether it had done so before."""
        before, self._membership.has_safe_points = self._membership.has_safe_points, True
        return before

    def admit(self, label: str) -> None:
        """Let the waiting newcomers in. Their first call is the members' next one."""
        self.group._call(*admission_request(label, Admission(release=False)))

    def release(self, label: str, only: Sequence[str] = ()) -> None:
        """Let all retiring tasks go, with `Retired`, or `only` these if another member stays."""
        self._membership.send_run_report()  # as a task that has been released is no longer heard
        admission = Admission(admit=False, keep_last=bool(only), only=tuple(only))
        self.group._call(*admission_request(label, admission))

    def transfer(self, value: Any, source: str, takers: Sequence[str], out: Any = None) -> Any:
        """Broadcast the source's value to the takers only. Raises `RootLost` if it is lost."""
        return self.group._call(*transfer_request(value, source, list(takers))._replace(out=out))

    def sync(self, state: Any, wait_for: int | None) -> tuple[Any, bool]:
        """As `Group.sync`, but if all members are retiring none goes, and the flag says so."""
        state = self.group._sync(state, None, Terms(wait_for, keep_last=True))
        return state, self._dispatcher.safe_points.all_retiring

    # Messages and the store

    def post_send(self, value: Any, rank: int, tag: int) -> Future[Any]:
        """Start to send a value."""
        return post_send(self._dispatcher, value, rank, tag)

    def post_receive(self, sources: list[Any], tag: int) -> Future[Any]:
        """Start to receive from any of the sources. The result is the sender and the value."""
        return post_receive(self._dispatcher, sources, tag)

    def use_store(
        self,
        operation: str,
        key: str = "",
        value: bytes = b"",
        expected: bytes = b"",
        timeout: float | None = None,
    ) -> Any:
        """Make one request of the key-value store that the driver keeps for this group."""
        request = StoreRequest(operation, key, value, expected)
        return self._membership.use_store(request, timeout or self.settings.policy.timeout)

    # Other groups

    def join_subgroup(
        self, name: str, tasks: Sequence[str], policy: Policy, check: Callable[[], None]
    ) -> "GroupHandle":
        """Join a group of these members, in this order. This group's majority decides for it."""
        drivers, rank = show_drivers(self.settings.drivers) or None, tasks.index(self.task)
        settings = read_settings(drivers, name, self.task, len(tasks), policy, self.settings.secret)
        parent = self._membership.follower
        return self._join_part(
            replace(settings, rank=rank, replacement=False, parent=parent), check
        )

    def join_transient(
        self, name: str, rank: int, size: int, check: Callable[[], None]
    ) -> "GroupHandle":
        """Join a subgroup that a loss ends. Preemption and restarts are left to this group."""
        settings = replace(
            self.settings,
            group=name,
            min_tasks=size,
            launched=0,
            rank=rank,
            replacement=False,
            preemption_code=None,
            restart_id="",
            follows="",
            awaited=(),
            parent=self._membership.follower,
        )
        return self._join_part(settings, check)

    def _join_part(self, settings: Settings, check: Callable[[], None]) -> "GroupHandle":
        part = GroupHandle(settings, check)
        self._membership.add_part(part._membership)
        return part

    def join_again(self) -> "GroupHandle":
        """After an eviction, join the same group as a newcomer."""
        return GroupHandle(replace(self.settings, replacement=True, rank=-1))

    def continue_in(self, settings: Settings, *, of_all: bool) -> Settings:
        """Return the settings for a later group at this one's driver, which may be a standby.

        With `of_all`, that group waits for all of this one's tasks that are left.
        """
        settings = replace(settings, founds_at=self._membership.follower.current)
        if not of_all or settings.restart_id:
            return settings
        departed = (peer.name for peer in self._membership.messenger.departed.copy())
        awaited = tuple({*self.newest_view.names, *departed})
        follows = self.settings.group
        return replace(settings, min_tasks=0, launched=0, follows=follows, awaited=awaited)

    # Leaving

    def close(self, error: str = "", *, drain: bool = True) -> None:
        """Leave the group. With `drain` and no `error`, calls that are under way may end first."""
        self._dispatcher.close(error, drain=drain)

    def abandon(self, error: BaseException) -> None:
        """Leave the group after an error that the other members do not share."""
        self._dispatcher.abandon(error)


def count_sums_not_finite() -> int | None:
    """Return a number that rises when a sum that this process adds up has an infinity or a NaN.

    Some task of a group sees each such element of a result. Only the compiled engine counts.
    """
    return int(native.count_sums_not_finite()) if IS_COMPILED else None


def copy_past_cache(target: Any, source: Any) -> bool:
    """Copy a tensor that will not be read soon, which saves a third of the traffic.

    Return False, and do nothing, unless both are contiguous in host memory.
    """
    if (values := flat_array(source)) is None or (room := flat_array(target)) is None:
        return False
    native.copy_past_cache(room, values)
    return True


# Returns a flat array over a contiguous host tensor's memory, or None if that takes more care.
flat_array: Callable[[Any], Array | None] = native.flat_array if IS_COMPILED else lambda _: None
have_items: Callable[[tuple[Any, ...], tuple[Any, ...], str | None], bool] = native.have_items


def is_job_under_way() -> bool:
    """Whether the job that the environment names has members, whom joining would keep waiting."""
    status = _ask_driver(Command("status"))
    return bool(status and status["groups"].get("default", {}).get("members"))


def read_job_store(key: str) -> bytes | None:
    """Return a value from the job's store, without joining the job."""
    found = _ask_driver(Command("store", "default", store=StoreRequest("get", key)))
    return found[0] if found and found[0] else None


def _ask_driver(command: Command) -> Any:
    if not (address := os.environ.get("GROUPCOMM_DRIVER", "").strip()):
        return None
    keys = Keys(secret) if (secret := read_secret()) else None
    try:
        return ask(parse_drivers(address), command, _ASK_SECONDS, keys)
    except (DriverUnavailable, ConfigError):  # joining waits for the driver, or says what is wrong
        return None
