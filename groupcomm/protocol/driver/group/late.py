"""Finds the members of a training run that the others have waited for beyond its limits.

Each task says once a second whether it waits for the others, in whichever backend. A task that
waits is never late, and one that works is late only once another has waited for the whole limit.
"""

from collections.abc import Collection

from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.messages import LATE
from groupcomm.protocol.task_state import TaskState

ANSWER_SECONDS = 2.5  # in which every task that waits has said so
_NOTICE_SECONDS = 5.0  # the limit between tasks that are all about to be stopped


def note_wait(task: Task, now: float) -> bool:
    """Take in a task's latest report. Return whether its wait calls for `find_late`."""
    step = task.vitals.step
    if step.waited:
        task.last_waited = now
    limit = min(step.limit, _NOTICE_SECONDS) if task.state is TaskState.RETIRING else step.limit
    if not limit or step.waited < limit:
        task.impatient_since = None
    elif task.impatient_since is None:
        task.impatient_since = now
    return task.impatient_since is not None and now >= task.impatient_since + ANSWER_SECONDS


def find_late(members: Collection[Task], waiter: Task, now: float) -> dict[Task, str]:
    """Return the members to evict for keeping `waiter` waiting, each with the reason."""
    step = waiter.vitals.step
    working = (t for t in members if t.reachable and t.last_waited < now - ANSWER_SECONDS)
    late = [task for task in working if _is_past_limit(task, waiter, now)]
    staying = {task.name for task in members if task.reachable} - {task.name for task in late}
    if any(staying.isdisjoint(holders.split()) for holders in step.holders):
        return {}  # their state would be lost, and they may yet come
    return dict.fromkeys(late, f"{LATE}, as {waiter.name} has waited {step.waited:.0f} s for it")


def _is_past_limit(task: Task, waiter: Task, now: float) -> bool:
    step = waiter.vitals.step
    if step.waited >= step.timeout:
        return True
    have_notice = task.state is waiter.state is TaskState.RETIRING
    limit = min(step.limit, _NOTICE_SECONDS) if have_notice else step.limit
    # A task that holds the GIL sends no reports, so only the waiter can say where they are.
    is_silent = now - task.reported_at >= max(limit / 2, ANSWER_SECONDS)
    is_in_step = bool(step.in_step) if is_silent else task.vitals.step.in_step >= limit
    return step.waited >= limit and is_in_step
