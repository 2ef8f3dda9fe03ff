"""Delays a job's first rank assignment until all launchers are there, so that ranks are stable.

A script often saves on rank 0, to that host's own disk, and must find the file in its next run.
"""

from groupcomm.config.names import natural_key
from groupcomm.protocol.messages import LauncherReport

_GATHER_SECONDS = 10.0  # how long after the latest arrival to wait for further launchers


class Arrivals:
    """The launchers of one job that wait for their first ranks.

    A launcher is dropped after `patience` seconds without a report.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._waiting: dict[str, tuple[LauncherReport, float]] = {}  # with its time
        self._latest = 0.0

    def __contains__(self, launcher: str) -> bool:
        return launcher in self._waiting

    def __len__(self) -> int:
        return len(self._waiting)

    def forget_silent(self, now: float) -> None:
        """Drop the launchers that have stopped reporting."""
        waiting = self._waiting.items()
        self._waiting = {key: each for key, each in waiting if now < each[1] + self._patience}

    def forget(self, report: LauncherReport) -> None:
        """Stop holding a launcher that has got its ranks in another way."""
        self._waiting.pop(report.id, None)

    def release(
        self, report: LauncherReport, unclaimed: int, now: float, *, is_patient: bool
    ) -> list[LauncherReport]:
        """Record a request for ranks, and return the launchers to assign now, in host order.

        `unclaimed` counts the ranks that were never assigned. The result is empty until that many
        are requested or, unless `is_patient`, until no launcher has arrived for a while.
        """
        self._latest = self._latest if report.id in self._waiting else now
        self._waiting[report.id] = report, now
        reports = [each for each, _ in self._waiting.values()]
        has_time = is_patient or now < self._latest + _GATHER_SECONDS
        if report.place and has_time and sum(len(each.tasks) for each in reports) < unclaimed:
            return []
        self._waiting = {}
        return sorted(reports, key=lambda each: natural_key(each.place))
