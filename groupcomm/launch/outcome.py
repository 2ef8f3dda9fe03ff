"""Works out a launcher's exit code and its last lines from the ways in which its tasks ended."""

import math
import queue
from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeAlias

from groupcomm.config.names import SUBGROUP_PREFIX
from groupcomm.config.progress import printable, show_cost, show_incident, show_progress
from groupcomm.launch.terminal import say
from groupcomm.protocol.messages import COORDINATOR

_SAME_MOMENT_SECONDS = 1.0
_LISTED_FAULTS = 5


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


def has_retired(groups: Mapping[str, Any]) -> bool:
    """Whether a group's last members retired, and so left its work unfinished."""
    return any(group["outcome"] == "retired" for group in groups.values())


def say_if_unfinished(groups: Mapping[str, Any], *, preempted: bool = False) -> None:
    """Say if the job retired."""
    unstarted = preempted and not any(group["version"] for group in groups.values())
    if unstarted or has_retired(groups):
        say("the last tasks retired, so the work is unfinished: start the job again to resume it")


def summarize_run(run: Mapping[str, Any] | None, *, has_failed: bool, restarts: int) -> None:
    """Say how far a training run has come, and what its faults have cost."""
    if not (run and (run["shows_progress"] or run["faults"])):
        return
    reached = show_progress({**run, "seconds_left": None, "faults": 0})
    ending = "has failed, and last reported" if has_failed else "ends at"
    since = f" since restart {restarts}" * bool(restarts) + " before that" * has_failed
    say(f"the run {ending} {reached}: {show_cost(run)}{since}")
    faults = [each for each in run["incidents"] if each["is_fault"]]
    costliest = sorted(faults, key=lambda each: each["seconds"])[-_LISTED_FAULTS:]
    for each in sorted(costliest, key=lambda each: each["time"]):
        say(f"  {printable(show_incident({**each, 'is_open': False}))}")
    if (more := run["faults"] - len(costliest)) > 0:
        say(f"  and {more} more")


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
        # A group that the lost task was never in tells something only if it began after the loss.
        lost_at = _left_at(groups, lost.name, -math.inf)
        own = [group for group in groups if _last_call(group, lost.name) >= 0]
        telling = own + [group for group in groups if not own or _began_at(group) > lost_at]
        calls = [[_last_call(group, task.name) for task in (survivor, lost)] for group in telling]
        if any(mine > theirs for mine, theirs in calls):
            return True
        # A task that merely ends later does not make up for another's final save. Only in rounds,
        # or with nothing but messages, is there no other sign that the work went on.
        if max((theirs for _, theirs in calls), default=-1) != 0:
            return False
        ends = [survivor.ended, lost.ended]
        if not lost.killed:
            ends = [
                _left_at(groups, survivor.name, -math.inf),
                _left_at(groups, lost.name, math.inf),
            ]
        later = ends[0] > ends[1] + _SAME_MOMENT_SECONDS
        return later and all(mine == theirs for mine, theirs in calls)

    clean = [task for task in tasks if not (task.code or _gave_up(groups, task.name))]
    failed = (task for task in tasks if task.code)
    return next((lost.code for lost in failed if not any(outlasted(t, lost) for t in clean)), 0)


def last_peers(clean: Collection[str], groups: Mapping[str, Any]) -> set[str]:
    """Return the tasks that ended the work together with these, which have finished cleanly.

    There are none if the work has gone on without these, and none in rounds. If these
    gave up at a loss, then every task of their group counts.
    """
    peers, dropped = set[str](), set[str]()
    has_given_up = all(_gave_up(list(groups.values()), task) for task in clean)
    for group_name, group in groups.items():
        tasks = {name: each for name, each in group["tasks"].items() if not each["earlier_run"]}
        own = max((_last_call(group, task) for task in clean), default=-1)
        is_rounds = any(each["role"] for each in tasks.values())
        if own < 0 or is_rounds or group_name.startswith(SUBGROUP_PREFIX):
            continue
        if has_given_up:
            return {*tasks}
        if any(max(each["latest_call"], each["last_call"] or 0) > own for each in tasks.values()):
            continue
        for task in tasks:
            was_last = _last_call(group, task) >= own or task in group["members"]
            (peers if was_last else dropped).add(task)
    return peers - dropped


def _gave_up(groups: list[Any], name: str) -> bool:
    """Whether a task left its last group as failed, as one with fixed ranks does after a loss."""
    own = [group for group in groups if name in group["tasks"]]
    last = max(own, key=lambda group: _left_at([group], name, -math.inf), default=None)
    return bool(last and last["tasks"][name]["state"] == "failed")


def _began_at(group: Any) -> float:
    return min((event["time"] for event in group["timeline"]), default=-math.inf)


def _left_at(groups: list[Any], name: str, unknown: float) -> float:
    events = (event for group in groups for event in group["timeline"])
    return max((event["time"] for event in events if event.get("task") == name), default=unknown)


def _last_call(group: Any, name: str) -> float:
    """A member that the group never went on without counts as its very last."""
    task = group["tasks"].get(name)
    if task is None or task["earlier_run"]:
        return -1
    if task["last_call"] is None and not task["acknowledged"]:  # it never got in
        if task["role"] or not task["predecessor"]:
            return -1
        task = task | task["predecessor"]
    if task["role"]:  # rounds have no calls, and their coordinator decides how the run ends
        return float("inf" if task["role"] == COORDINATOR else 0)
    return float("inf" if task["last_call"] is None else task["last_call"])
