"""Decides which calls stand after a fault, from the survivors' reports.

This is the driver's half of the commit rule. A task returns from a call only once every member
holds its result, or while it keeps a copy for those that do not. So the highest call that any task
returned from stands. No task has returned from the next one, and tasks stop when they report, so
that call can run again, or raise, on all of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from groupcomm.protocol.messages import Admission, Failure, Leave, Report


@dataclass
class Repair:
    """A recovery in progress: the reports received since the fence, and who has yet to report."""

    unanswered: set[str]
    reports: dict[str, Report] = field(default_factory=dict)
    overdue_at: float | None = None  # a call has timed out: wait for answers no longer than this
    is_measuring: bool = False  # only a survey of the links delays the verdict


@dataclass(frozen=True)
class Decision:
    """A repair's outcome: calls up to `committed` stand, and the next one runs again.

    With a `failure` that next call raises instead, and with an `admission` it is a safe point that
    is now complete. `result` is the committed call's result, if some survivor lacks it. `evict`
    names the late members to remove.
    """

    committed: int
    result: bytes
    failure: Failure | None = None
    admission: Admission | None = None
    evict: tuple[str, ...] = ()


NO_CALLS = Decision(0, b"")  # for a group that is just starting, or that runs rounds


def decide(
    reports: Mapping[str, Report], furthest_leave: Leave, unresponsive: Sequence[str]
) -> Decision:
    """Return the outcome that follows from the survivors' reports.

    `unresponsive` names the live members that did not report in time. `furthest_leave` counts as
    one more report, since a task that has left may have returned from a call that no other has.
    """
    committed, result = furthest([*reports.values(), furthest_leave])
    if all(report.returned == committed for report in reports.values()):
        result = b""
    inside = {task: r for task, r in reports.items() if r.call == committed + 1}
    failures = [report.failure for report in inside.values() if report.failure]
    timeouts = [failure for failure in failures if failure.kind == "timeout"]
    signatures = {task: report.signature for task, report in inside.items() if report.signature}

    if len(timeouts) < len(failures):
        return Decision(committed, result, next(f for f in failures if f.kind != "timeout"))
    if len(set(signatures.values())) > 1:
        mismatch = Failure("mismatch", tuple(signatures), tuple(signatures.values()))
        return Decision(committed, result, mismatch)
    admission = next((r.admission for r in inside.values() if r.admission), None)
    if not timeouts:
        return Decision(committed, result, admission=admission)
    # A task that is still in the committed call was held up by this repair, and is not late.
    idle = (task for task, report in reports.items() if not report.call)
    late = (*idle, *unresponsive)
    minority = 0 < 2 * len(late) < len(reports) + len(unresponsive)
    if minority and not admission and any(report.evict_late for report in inside.values()):
        return Decision(committed, result, evict=late)
    tasks = timeouts[0].tasks if admission else late or timeouts[0].tasks
    return Decision(committed, result, Failure("timeout", tasks, timeouts[0].details))


def furthest(reports: Sequence[Report | Leave]) -> tuple[int, bytes]:
    """Return the highest call that any task returned from, and its result if a task kept it."""
    return max((report.returned, report.result) for report in reports)
