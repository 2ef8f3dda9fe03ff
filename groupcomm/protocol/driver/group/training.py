"""Keeps a training run's last report and the stacks of its hung tasks, and describes them."""

import math
from typing import Any

from groupcomm.config.limits import MAX_STACK, MAX_TEXT
from groupcomm.protocol.messages import Member
from groupcomm.protocol.run_report import (
    MOST_INCIDENTS,
    MOST_POINTS,
    Incident,
    IncidentKind,
    Mark,
    RunReport,
)


class TrainingRecord:
    """Its size does not depend on the length of the run."""

    def __init__(self) -> None:
        self.report: RunReport | None = None
        self._origin = 0.0  # of the run's clock, on the driver's
        self._stacks: dict[tuple[str, int], str] = {}  # by task and incarnation

    def note_report(self, report: RunReport, now: float) -> None:
        """Take the report in place of the last one."""
        self.report, self._origin = report, now - report.now

    def note_stack(self, member: Member, stack: str) -> None:
        """Keep a task's stack until it gets further, as it is lost with the task otherwise."""
        self._stacks.pop(key := (member.name, member.incarnation), None)
        if stack:
            self._stacks[key] = stack[-MAX_STACK:]
        if len(self._stacks) > 2 * MOST_INCIDENTS:
            del self._stacks[next(iter(self._stacks))]

    def describe(self, now: float, *, is_over: bool, with_curve: bool) -> dict[str, Any] | None:
        """Return the run as the status shows it, or None if the group has reported none."""
        if not (report := self.report):
            return None
        curve, listed = report.curve, report.incidents[-MOST_INCIDENTS:]
        points = zip(curve.steps[:MOST_POINTS], curve.losses, curve.seconds, strict=False)
        return {
            "step": report.step,
            "steps": report.steps or None,
            "loss": _finite(report.loss[0]) if report.loss else None,
            "is_loss_finite": all(map(math.isfinite, report.loss)),
            "step_seconds": report.step_seconds or None,
            "seconds_left": report.seconds_left
            if report.seconds_left >= 0 and not is_over
            else None,
            "step_age": max(0.0, now - self._origin - report.stepped_at),
            "report_age": max(0.0, now - self._origin - report.now),
            "useful_share": report.useful_share,
            "checkpoint": self._describe_mark(report.checkpoint, now),
            "snapshot": self._describe_mark(report.snapshot, now),
            "faults": report.totals.faults,
            "lost_seconds": report.totals.seconds,
            "lost_steps": report.totals.steps,
            "incidents": [self._describe_incident(each, is_over) for each in listed],
            "curve": [(n, _finite(loss), _finite(each)) for n, loss, each in points if with_curve],
            "shows_progress": report.shows_progress,
        }

    def _describe_mark(self, mark: Mark | None, now: float) -> dict[str, Any] | None:
        if not mark:
            return None
        time = self._origin + mark.at
        return {"step": mark.step, "time": time, "age": max(0.0, now - time)}

    def _describe_incident(self, incident: Incident, is_over: bool) -> dict[str, Any]:
        hung = incident.tasks if incident.kind == IncidentKind.HANG else ()
        return {
            "kind": incident.kind,
            "is_fault": incident.is_fault,
            "tasks": incident.tasks,
            "reason": incident.reason[:MAX_TEXT],
            "step": incident.step,
            "time": self._origin + incident.at,
            "seconds": incident.seconds,
            "steps": incident.steps,
            "is_open": incident.is_open and not is_over,
            "stack": self._stacks.get((hung[0], incident.incarnation)) if hung else None,
        }


def _finite(number: float) -> float | None:
    """JSON has no NaN."""
    return number if math.isfinite(number) else None
