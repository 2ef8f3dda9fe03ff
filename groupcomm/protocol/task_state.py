"""The states that the driver gives a task, and the legal moves between them.

The values are stored in the driver's state and shown by `groupcomm status`, so they cannot change.
"""

from enum import StrEnum


class TaskState(StrEnum):
    """Where one incarnation of a task is in its life."""

    WAITING = "waiting"  # it has said hello, and is not yet a member
    RUNNING = "running"
    RETIRING = "retiring"  # it is a member until the next safe point
    FINISHED = "finished"
    FAILED = "failed"
    EVICTED = "evicted"


_ENDED = frozenset({TaskState.FINISHED, TaskState.FAILED, TaskState.EVICTED})

# An ended task never moves again: if its name comes back, that is a new incarnation.
TRANSITIONS: dict[TaskState, frozenset[TaskState]] = {
    TaskState.WAITING: _ENDED | {TaskState.RUNNING},
    TaskState.RUNNING: _ENDED | {TaskState.RETIRING},
    TaskState.RETIRING: _ENDED,
    TaskState.FINISHED: frozenset(),
    TaskState.FAILED: frozenset(),
    TaskState.EVICTED: frozenset(),
}


class LinkState(StrEnum):
    """What the driver knows of its connection to a task."""

    UP = "up"
    SILENT = "silent"  # heartbeats have stopped, but the task may be alive
    CLOSED = "closed"  # it was closed or reset, by the task's end or by something on the way


class Dismissal(StrEnum):
    """Why the driver put a task out of its group. The task gets this as `Dismissed.kind`."""

    LEFT = "left"
    RETIRED = "retired"
    SHUTDOWN = "shutdown"
    CLOSED = "closed"  # the coordinator of its rounds ended the run
    EVICTED = "evicted"
    REVOKED = "unauthenticated"  # an operator has revoked its secret
    RESTART = "restart"  # its launcher will start it again
    STATE_LOST = "state_lost"  # the members that it waited for died
    FORGOTTEN = "forgotten"  # it lost its place in the queue, and may say hello again


_GRACEFUL = (Dismissal.LEFT, Dismissal.RETIRED, Dismissal.SHUTDOWN, Dismissal.CLOSED)


def state_after(dismissal: Dismissal, *, failed: bool) -> TaskState:
    """Return the state in which a dismissed task ends."""
    if failed:
        return TaskState.FAILED
    return TaskState.FINISHED if dismissal in _GRACEFUL else TaskState.EVICTED
