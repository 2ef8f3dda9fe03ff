"""The I/O that the driver's state machine asks for, and the records that it has stored."""

from dataclasses import dataclass
from typing import Any

from groupcomm.protocol.messages import Leave, Member, Revocation, ToTask, Verdict, View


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
    """All that a restarted driver needs of a group. Tasks repeat the rest when they reconnect.

    `farewell` is the `Leave` of the task that left after the most calls. `ending` is the dismissal
    for tasks that come too late, if the group has ended before.
    """

    name: str
    view: View
    verdict: Verdict | None
    tasks: tuple[TaskRecord, ...]
    farewell: Leave
    forgotten_incarnation: int
    ending: str
    timeline: str = ""  # as JSON


@dataclass(frozen=True)
class Store:
    """Write a group's record to disk. It must be durable before any later message is sent."""

    record: GroupRecord


@dataclass(frozen=True)
class StoreRevocation:
    """Write a revocation to disk. It outlasts the group's record."""

    group: str
    revocation: Revocation


@dataclass(frozen=True)
class Forget:
    """Delete a group's record, which is no longer needed."""

    group: str


@dataclass(frozen=True)
class SendMessage:
    """Send one message to each of these sessions."""

    sessions: tuple[str, ...]
    message: ToTask


@dataclass(frozen=True)
class Log:
    """Write an event to the driver's log."""

    level: str
    event: str
    fields: dict[str, Any]


Action = Store | StoreRevocation | Forget | SendMessage | Log
