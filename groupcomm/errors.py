"""Every error that groupcomm raises. Each has a sentence for people and fields for programs."""

from collections.abc import Mapping
from typing import Any


class GroupCommError(Exception):
    """The base of all of groupcomm's errors."""


class ConfigError(GroupCommError):
    """A setting, a job file or the way that the library was called is wrong."""


class ArgumentError(ConfigError, ValueError, TypeError):
    """An argument of a call has the wrong type or value."""


class RoleError(ConfigError, AttributeError):
    """An operator's handle was asked for the other role's method."""


class AuthenticationError(GroupCommError):
    """The job's secret is wrong or missing."""


class RootLost(GroupCommError):
    """The call's root was lost before the call committed. The group is still usable."""

    def __init__(self, message: str, root: str = "") -> None:
        super().__init__(message)
        self.root = root


class PeerLost(GroupCommError):
    """The other end of a `send` or `recv` is gone, or out of reach. The group is still usable."""

    def __init__(self, message: str, task: str = "") -> None:
        super().__init__(message)
        self.task = task


class MembershipChanged(GroupCommError):
    """Tasks were lost, and the call could not or must not heal. The group is still usable."""

    def __init__(self, message: str, lost: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.lost = lost


class CollectiveMismatch(GroupCommError):
    """Tasks made different calls; `calls` has each one's. The group is still usable."""

    def __init__(self, message: str, calls: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.calls = dict(calls or {})
        self.tasks = tuple(self.calls)


class CollectiveTimeout(GroupCommError, TimeoutError):
    """The call gave up on `tasks`, which had not arrived. The group is still usable."""

    def __init__(self, message: str, tasks: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.tasks = tasks


class CollectiveFailed(GroupCommError):
    """The call raised `cause` on `task`. The group is still usable."""

    def __init__(self, message: str, task: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.task = task
        self.cause = cause


class StateDiverged(GroupCommError):
    """A run's state, or a step's result, is not what it must be. The run has stopped."""


class BadBatch(GroupCommError):
    """A micro-batch has failed on several tasks, so the run has saved its state and stopped.

    It is number `batch` of `step`. `indices` are its examples', if the dataset has any.
    """

    def __init__(
        self, message: str, step: int = -1, batch: int = -1, indices: tuple[Any, ...] = ()
    ) -> None:
        super().__init__(message)
        self.step = step
        self.batch = batch
        self.indices = indices


class DeviceFailed(GroupCommError):
    """This task's accelerator has stopped working, so the process must end."""


class FailedAudit(DeviceFailed):
    """This task has computed another gradient than two others, so its device is not to be used."""


class TooFewReplies(GroupCommError):
    """A round ended short of its `min_responses`. `result` is made of what did arrive."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class RoundAborted(GroupCommError):
    """`task`, a site or the coordinator, called the round off. The next round can go ahead."""

    def __init__(self, message: str, task: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.task = task
        self.reason = reason


class OutOfGroup(GroupCommError):
    """This task is no longer a member, and must join again to go on."""

    @property
    def reason(self) -> str:
        return str(self)


class Evicted(OutOfGroup):
    """The driver removed this task. `by_operator` says whether `groupcomm evict` ordered that."""

    def __init__(self, message: str = "", by_operator: bool = False) -> None:
        super().__init__(message)
        self.by_operator = by_operator


class GroupShutdown(OutOfGroup):
    """The group has ended, or this task has left it."""


class StateLost(OutOfGroup):
    """Every task that held the group's state died."""


class DriverUnavailable(OutOfGroup):
    """The driver was needed and did not answer."""


class Retired(SystemExit):
    """This task retired at a safe point. Uncaught, it ends the process with its `code`."""

    def __init__(self, code: int = 0) -> None:
        super().__init__(code)
