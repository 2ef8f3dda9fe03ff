"""What the driver stores of a group. `proto/control.proto` has the same fields."""

from dataclasses import dataclass

from groupcomm.protocol.messages import Leave, Member, Verdict, View


@dataclass(frozen=True)
class TaskRecord:
    """A task, as it is stored. `state` and `dismissal` hold the values of `task_state`'s enums."""

    member: Member
    session: str
    state: str
    reason: str
    dismissal: str
    by_operator: bool = False


@dataclass(frozen=True)
class GroupRecord:
    """What a restarted driver needs to resume a group. Tasks resend the rest when they reconnect.

    `farewell` is the `Leave` of the task that left after completing the most calls. If the group
    has ended, `ending` is the `Dismissal` to give tasks that arrive afterwards.
    """

    name: str
    view: View
    verdict: Verdict | None
    tasks: tuple[TaskRecord, ...]
    farewell: Leave
    forgotten_incarnation: int
    ending: str
    timeline: str = ""  # as JSON
