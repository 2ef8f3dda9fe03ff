"""Finds the members that `--evict-after` evicts: unreachable ones that block their group."""

from groupcomm.protocol.driver.group.membership import GroupMembership
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.task_state import LinkState


def overdue_members(group: GroupMembership, seconds: float, now: float) -> list[Task]:
    """Return the members that have blocked the group for this long by being unreachable.

    A group that is not blocked evicts its silent members by itself.
    """
    quorum, roster = group.quorum, group.roster
    is_stuck = quorum.shortage and not quorum.parent if quorum else not roster.any_reachable()
    members = roster.members.values() if is_stuck else ()
    absent = (task for task in members if task.link is not LinkState.UP)
    counted = (t for t in absent if (t.name not in quorum.excused if quorum else not t.dismissal))
    group.absent_since = {task: group.absent_since.get(task, now) for task in counted}
    return [task for task, since in group.absent_since.items() if now >= since + seconds]
