"""The interface to the decisions that differ between a group of collectives and one of rounds."""

from typing import Protocol

from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.messages import Hello


class GroupRules(Protocol):
    """Decides when a group's members change. See `CollectiveRules` and `RoundsRules`."""

    def role_holder(self, role: str) -> Task | None:
        """Return the task that has this role, if no second task may have it."""

    def lacks_a_role(self) -> bool:
        """Whether a required role, such as the coordinator's, is unfilled and blocks the start."""

    def reason_to_wait(self) -> str:
        """Return what keeps newcomers waiting, if it is particular to this kind of group."""

    def leave(self, task: Task, reason: str, *, failed: bool) -> None:
        """Dismiss a task that has asked to leave."""

    def reconnected(self, task: Task) -> None:
        """Take note that a member can be reached again."""

    def catch_up(self, task: Task, hello: Hello) -> None:
        """Send a member that has said hello again whatever it may have missed."""

    def settle(self, now: float) -> None:
        """Issue whatever verdict the events so far allow."""
