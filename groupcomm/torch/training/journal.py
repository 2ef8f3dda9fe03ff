"""Records how far a run has come, its incidents, and what those have cost.

Every task that trains keeps one, and a rebuild gives all of them a member's. So the record lasts
for as long as any task does. One thread writes it, and another may read it at any time.
"""

import math
import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from groupcomm.integration import (
    MOST_INCIDENTS,
    MOST_POINTS,
    Curve,
    Departure,
    Incident,
    IncidentKind,
    Mark,
    RunReport,
    Totals,
)

_MOST_CHARACTERS, _MOST_TASKS = 400, 32  # in one incident
_RECENT_STEPS = 9
_PACE_SECONDS = 600.0  # the time left goes by the pace over between this long and twice that
_CAUSES = IncidentKind.BAD_BATCH, IncidentKind.AUDIT  # for which a task then leaves


class _Point(NamedTuple):
    """Sums over consecutive steps, up to `step`."""

    step: int
    steps: int
    seconds: float
    losses: int  # that are finite
    loss: float

    def plus(self, later: "_Point") -> "_Point":
        sums = self.steps + later.steps, self.seconds + later.seconds
        return _Point(later.step, *sums, self.losses + later.losses, self.loss + later.loss)


@dataclass
class _Figures:
    """The plain part of a journal. Moments are on its own clock."""

    step: int = 0
    furthest: int = 0  # which is beyond `step` in a replay
    loss: tuple[float, ...] = ()
    began: float | None = None  # the first attempt
    stepped_at: float = 0.0
    recent: tuple[float, ...] = ()  # the last steps' times
    paces: tuple[tuple[int, float], ...] = ()  # earlier steps, each with the useful time till then
    pace: float = 0.0
    stride: int = 1  # of the curve
    since: float | None = None  # the start of what is being timed
    wasted_seconds: float = 0.0  # since the last new step
    wasted_steps: int = 0
    checkpoint: tuple[int, float] | None = None
    snapshot: tuple[int, float] | None = None


class Journal:
    """An incident is open until the run makes a step that it had not made before.

    Its cost is the time of the failed attempts, the rebuilds and the replays until then. Incidents
    that are open together share that, and an arrival or a retirement yields it to the faults.
    """

    def __init__(self) -> None:
        self.steps = 0  # in all, or 0 if that is not known
        self.tasks: tuple[str, ...] = ()  # that train
        self.slow_task, self.shows_progress = "", False
        self._origin, self._figures, self._totals = time.monotonic(), _Figures(), Totals()
        self._points: list[_Point] = []
        self._incidents: list[Incident] = []
        self._is_open = self._is_preparing = False
        self._subjects: dict[object, Incident] = {}  # the open ones that may be reworded

    def _now(self) -> float:
        return time.monotonic() - self._origin

    # Steps

    def begin_attempt(self) -> None:
        """Start to time an attempt at a step."""
        own = self._figures
        own.since = now = self._now()
        if own.began is None:
            own.began = own.stepped_at = now

    def waste_attempt(self) -> None:
        """Count the attempt as lost."""
        self._waste()
        self._figures.wasted_steps += 1

    def begin_preparing(self) -> None:
        """Start to time what the tasks do together between two attempts."""
        self._figures.since, self._is_preparing = self._now(), True

    def end_preparing(self) -> None:
        """Count that time as lost, if an incident is open."""
        if self._is_open:
            self._waste()
        self._figures.since, self._is_preparing = None, False
        if 0 < self.steps <= self._figures.step:  # so no new step will close them
            self.close_incidents()

    def _waste(self) -> None:
        own = self._figures
        since, own.since = own.since, None
        if since is not None and own.began is not None:
            own.wasted_seconds += self._now() - since

    def commit(self, step: int, loss: float | None) -> None:
        """Note that so many steps are done."""
        own, now = self._figures, self._now()
        if step <= own.step:  # an optimizer such as L-BFGS makes several attempts that stand
            return
        own.step, own.loss = step, () if loss is None else (loss,)
        if step <= own.furthest:
            self.waste_attempt()
            return
        self.close_incidents()
        seconds, own.stepped_at, own.furthest = now - own.stepped_at, now, step
        own.recent = (*own.recent[1 - _RECENT_STEPS :], seconds)
        self._note_pace(step, now - self._totals.seconds)
        is_finite = loss is not None and math.isfinite(loss)
        self._add_point(_Point(step, 1, seconds, int(is_finite), loss if loss and is_finite else 0))

    def close_incidents(self) -> None:
        """Settle the cost of the open incidents, as the run has got past them."""
        if self._is_open:
            self._incidents, self._totals = self._share_cost(0.0, is_open=False)
            self._is_open, self._subjects = False, {}
        own = self._figures
        own.wasted_seconds, own.wasted_steps, own.since = 0.0, 0, None

    def _note_pace(self, step: int, useful: float) -> None:
        own = self._figures
        if own.paces:
            own.pace = (useful - own.paces[0][1]) / (step - own.paces[0][0])
        if not own.paces or useful - own.paces[-1][1] >= _PACE_SECONDS:
            own.paces = (*own.paces[-1:], (step, useful))

    def _add_point(self, point: _Point) -> None:
        points, own = self._points, self._figures
        if points and points[-1].steps < own.stride:
            points[-1] = points[-1].plus(point)
        elif len(points) < MOST_POINTS:
            points.append(point)
        else:
            own.stride *= 2
            self._points = [*map(_Point.plus, points[::2], points[1::2]), point]

    def go_on_from(self, step: int) -> None:
        """Note the step that the run is at, after a resume or a rebuild. Its pace may change."""
        own = self._figures
        own.step, own.furthest, own.paces = step, max(step, own.furthest), ()
        if step and own.began is None:
            self.note_checkpoint(step)

    def note_checkpoint(self, step: int) -> None:
        """Note that a checkpoint has just been completed."""
        self._figures.checkpoint = step, self._now()

    def note_snapshot(self, step: int) -> None:
        """Note that the mirrors have just got the state."""
        self._figures.snapshot = step, self._now()

    # Incidents

    def note(
        self, kind: IncidentKind, tasks: Sequence[str], reason: str, subject: object = None
    ) -> None:
        """Open an incident. It takes the place of an open one of the same kind and `subject`."""
        incident = self._make_incident(kind, tasks, reason)
        earlier = self._subjects.get((kind, subject))
        if subject is not None:
            self._subjects[kind, subject] = incident
        self._open(incident, earlier)

    def note_departure(self, gone: Departure, *, is_newcomer: bool, waited: float) -> None:
        """Note a task's going, which the run may have `waited` for before it came to prepare."""
        if not (kind := gone.classify(is_newcomer=is_newcomer)):
            return
        own = self._figures
        if kind is IncidentKind.HANG and not (own.wasted_steps or own.began is None):
            own.wasted_seconds = max(own.wasted_seconds, waited)
        for cause in reversed(self._incidents) if kind is IncidentKind.ERROR else ():
            if cause.kind in _CAUSES and gone.task in cause.tasks and cause.step >= own.step - 1:
                sequel = f", so {gone.task} has left" * (cause.kind == IncidentKind.BAD_BATCH)
                self._open(replace(cause, reason=cause.reason + sequel, is_open=True), cause)
                return
        incident = self._make_incident(kind, [gone.task], gone.reason)
        self._open(replace(incident, incarnation=gone.incarnation), None)

    def _make_incident(self, kind: IncidentKind, tasks: Sequence[str], reason: str) -> Incident:
        text = reason[:_MOST_CHARACTERS].encode(errors="replace").decode()
        step = self._figures.step
        return Incident(kind.value, tuple(tasks[:_MOST_TASKS]), text, step, self._now())

    def _open(self, incident: Incident, earlier: Incident | None) -> None:
        # Only a hang makes the tasks wait before they know of it. Other waits were for their work.
        is_first = self._is_preparing and not (self._is_open or self._figures.wasted_steps)
        if is_first and incident.kind != IncidentKind.HANG:
            self._figures.since = self._now()
        if earlier in self._incidents:
            self._incidents = [incident if each is earlier else each for each in self._incidents]
        else:
            self._incidents = [*self._incidents[1 - MOST_INCIDENTS :], incident]
            self._totals = replace(self._totals, faults=self._totals.faults + incident.is_fault)
        self._is_open = True

    def _share_cost(self, more: float, *, is_open: bool) -> tuple[list[Incident], Totals]:
        """Return the incidents and the totals with the cost so far, and so many seconds more."""
        own, incidents, totals = self._figures, self._incidents[:], self._totals
        places = [place for place, each in enumerate(incidents) if each.is_open]
        payers = [place for place in places if incidents[place].is_fault] or places
        seconds, steps = own.wasted_seconds + more, own.wasted_steps
        for place in places:
            each, share = incidents[place], (place in payers) / len(payers)
            cost = each.seconds + seconds * share, each.steps + steps * (place == payers[0])
            incidents[place] = replace(each, seconds=cost[0], steps=cost[1], is_open=is_open)
        if not places:
            return incidents, totals
        return incidents, Totals(totals.faults, totals.seconds + seconds, totals.steps + steps)

    # Reading

    def report(self) -> RunReport:
        """Return the run as it is now."""
        own, now, points = replace(self._figures), self._now(), self._points[:]
        is_timing = own.since is not None and own.began is not None and self._is_open
        more = now - (own.since or 0.0) if is_timing else 0.0
        incidents, totals = self._share_cost(more, is_open=True)
        elapsed = (now if self._is_open else own.stepped_at) - (own.began or 0.0)
        left = max(0, self.steps - own.step) * own.pace if self.steps and own.pace else -1.0
        curve = Curve(
            tuple(each.step for each in points),
            tuple(each.loss / each.losses if each.losses else math.nan for each in points),
            tuple(each.seconds / each.steps for each in points),
        )
        return RunReport(
            now=now,
            step=own.step,
            steps=self.steps,
            loss=own.loss,
            step_seconds=statistics.median(own.recent or [0.0]),
            seconds_left=left,
            stepped_at=own.stepped_at,
            useful_share=max(0.0, 1 - totals.seconds / elapsed) if elapsed > 0 else 1.0,
            checkpoint=own.checkpoint and Mark(*own.checkpoint),
            snapshot=own.snapshot and Mark(*own.snapshot),
            totals=totals,
            incidents=tuple(incidents),
            curve=curve,
            slow_task=self.slow_task,
            shows_progress=self.shows_progress,
        )

    def report_if_main(self, task: str, members: Collection[str]) -> RunReport | None:
        """As `report`, but only one of the members gets anything."""
        main = next((each for each in self.tasks if each in members), "")
        return self.report() if main == task else None

    def export(self) -> tuple[Any, ...]:
        """Return all of it as plain values, for `adopt`."""
        parts = astuple(self._figures), astuple(self._totals), [*map(tuple, self._points)]
        return self._now(), *parts, [*map(astuple, self._incidents)]

    def adopt(self, exported: Sequence[Any]) -> None:
        """Take another task's record in place of this one's."""
        now, figures, totals, points, incidents = exported
        adopted = [Incident(*each) for each in incidents]
        self._origin, self._figures = time.monotonic() - now, _Figures(*figures)
        self._totals, self._points = Totals(*totals), [_Point(*each) for each in points]
        self._incidents, self._is_open = adopted, any(each.is_open for each in adopted)
        self._subjects = {
            key: next((new for new in adopted if new.is_open and new.reason == old.reason), old)
            for key, old in self._subjects.items()
        }
