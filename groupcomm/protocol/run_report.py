"""What a training run's main task tells the driver once a second.

Each report is whole, so a driver that takes over needs no earlier one. Moments are seconds on the
run's own clock, as the hosts' clocks may differ.
"""

from dataclasses import dataclass
from enum import StrEnum

MOST_INCIDENTS, MOST_POINTS = 50, 256


class IncidentKind(StrEnum):
    """What has held a run up. `status.json` shows the values."""

    DEATH = "death"
    HANG = "hang"
    ERROR = "error"  # a task has left with one
    EVICTION = "eviction"  # by an operator
    BAD_BATCH = "bad batch"
    REPLICA = "replica"  # its state has differed from the others'
    AUDIT = "audit"
    TURNED_AWAY = "turned away"
    REPEAT = "repeat"  # the process groups have failed, though no task was lost
    ARRIVAL = "arrival"
    RETIREMENT = "retirement"


@dataclass(frozen=True)
class Incident:
    """One such event. `seconds` and `steps` are its cost, which may still rise while it is open."""

    kind: str
    tasks: tuple[str, ...]
    reason: str
    step: int
    at: float
    seconds: float = 0.0
    steps: int = 0
    is_open: bool = True
    incarnation: int = 0  # of a task that has gone

    @property
    def is_fault(self) -> bool:
        """Whether something has gone wrong, as opposed to a planned change of tasks."""
        return self.kind not in (IncidentKind.ARRIVAL, IncidentKind.RETIREMENT)


@dataclass(frozen=True)
class Mark:
    """The step of a checkpoint or a snapshot, and its moment."""

    step: int
    at: float


@dataclass(frozen=True)
class Totals:
    """The count of all faults and the cost of all incidents, with those no longer listed."""

    faults: int = 0
    seconds: float = 0.0
    steps: int = 0


@dataclass(frozen=True)
class Curve:
    """Means over runs of steps, each by the number of steps that are done at its end."""

    steps: tuple[int, ...] = ()
    losses: tuple[float, ...] = ()  # NaN where none was finite
    seconds: tuple[float, ...] = ()


@dataclass(frozen=True)
class RunReport:
    """How far the run has come. `steps` is 0 if there is no end in sight."""

    now: float
    step: int
    steps: int
    loss: tuple[float, ...]  # of the last step, if there is one. It need not be finite.
    step_seconds: float
    seconds_left: float  # or -1, if that is unknown
    stepped_at: float
    useful_share: float
    checkpoint: Mark | None
    snapshot: Mark | None
    totals: Totals
    incidents: tuple[Incident, ...]
    curve: Curve
    slow_task: str = ""  # that gets fewer batches for that reason
    shows_progress: bool = False  # so a launcher draws its bar
