"""Works out a launcher's exit code and its last lines from the ways in which its tasks ended."""

import contextlib
import math
import queue
import sys
import threading
from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeAlias

from groupcomm.config.names import SUBGROUP_PREFIX
from groupcomm.protocol.messages import COORDINATOR

_SAME_MOMENT_SECONDS = 1.0
output_lock = threading.Lock()


class Launched(Protocol):
    """A task that a launcher has started. It puts itself in `Exits` when it has ended."""

    name: str
    placed: bool
    started: float
    ended: float
    code: int  # as a shell gives it
    killed: bool  # and not ended by its own doing
    ending: str

    def signal(self, number: int) -> None:
        """Send the task a signal."""

    def kill(self) -> None:
        """End the task at once."""


Exits: TypeAlias = "queue.SimpleQueue[Launched | None]"


def say(message: str) -> None:
    """Write one of the launcher's own lines to stderr."""
    with output_lock, contextlib.suppress(OSError):
        print(f"groupcomm: {message}", file=sys.stderr, flush=True)


def say_if_unfinished(groups: Mapping[str, Any], *, preempted: bool = False) -> None:
    """Say if the job retired, which an exit code of 0 would hide."""
    unstarted = preempted and not any(group["version"] for group in groups.values())
    if unstarted or any(group["outcome"] == "retired" for group in groups.values()):
        say("the last tasks retired, so the work is unfinished: start the job again to resume it")


def say_if_rank_0_was_lost(groups: Mapping[str, Any], code: int, failed: str = "") -> None:
    """Report the loss of rank 0. `failed` names it if this launcher has seen it fail."""
    for name, group in groups.items():
        # In rounds no rank has duties, and a torch subgroup's first task is not the job's.
        if name.startswith(SUBGROUP_PREFIX) or any(t["role"] for t in group["tasks"].values()):
            continue
        if lost := group["lost_rank_0"] or failed:
            sequel = (
                f"this launcher ends in failure, with exit code {code}"
                if code
                else "the others went on. That matters only if the script stores its rank and "
                "leaves work, such as saving, to rank 0. Training, Elastic and groupcomm's "
                "Trainers are not affected"
            )
            say(f"rank 0 ({lost}) was lost, and {sequel}")
            return


def exit_code(tasks: Collection[Launched], groups: list[Any]) -> int:
    """Return the code of the first failed task that no clean task went on without, or else 0."""

    def outlasted(survivor: Launched, lost: Launched) -> bool:
        calls = [[_last_call(group, task.name) for task in (survivor, lost)] for group in groups]
        if any(mine > theirs for mine, theirs in calls):
            return True
        ends = [survivor.ended, lost.ended]
        if not lost.killed and any(theirs >= 0 for _, theirs in calls):
            # A process that merely exits later does not make up for a final save that failed.
            ends = [
                _left_at(groups, survivor.name, -math.inf),
                _left_at(groups, lost.name, math.inf),
            ]
        later = ends[0] > ends[1] + _SAME_MOMENT_SECONDS
        return later and all(mine == theirs for mine, theirs in calls)

    clean = [task for task in tasks if not task.code]
    failed = (task for task in tasks if task.code)
    return next((lost.code for lost in failed if not any(outlasted(t, lost) for t in clean)), 0)


def _left_at(groups: list[Any], name: str, unknown: float) -> float:
    events = (event for group in groups for event in group["timeline"])
    return max((event["time"] for event in events if event.get("task") == name), default=unknown)


def _last_call(group: Any, name: str) -> float:
    """A member that the group never went on without counts as its very last."""
    task = group["tasks"].get(name)
    if task is None or (task["last_call"] is None and not task["acknowledged"]):
        return -1
    if task["role"]:  # rounds have no calls, and their coordinator decides how the run ends
        return float("inf" if task["role"] == COORDINATOR else 0)
    return float("inf" if task["last_call"] is None else task["last_call"])
