"""The I/O that the driver's state machine asks the server to carry out."""

from dataclasses import dataclass
from typing import Any

from groupcomm.protocol.messages import Revocation, ToTask
from groupcomm.protocol.records import GroupRecord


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
