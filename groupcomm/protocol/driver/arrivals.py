"""Holds a job's first launchers until all have come, so that no race decides their ranks.

A script often saves on rank 0, to that host's own disk, and must find the file in its next run.
"""

from groupcomm.config.names import natural_key
from groupcomm.protocol.messages import LauncherReport

_GATHER_SECONDS = 10.0  # after the latest arrival, those that are there go ahead without the rest


class Arrivals:
    """The launchers of one job that wait for their first ranks, until `patience` of silence."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._waiting: dict[str, tuple[LauncherReport, float]] = {}  # and when each was heard
        self._latest = 0.0

    def __contains__(self, launcher: str) -> bool:
        return launcher in self._waiting

    def __len__(self) -> int:
        return len(self._waiting)

    def forget_the_silent(self, now: float) -> None:
        """Stop holding launchers that seem to have ended."""
        waiting = self._waiting.items()
        self._waiting = {key: each for key, each in waiting if now < each[1] + self._patience}

    def forget(self, report: LauncherReport) -> None:
        """Stop holding a launcher that has got its ranks in another way."""
        self._waiting.pop(report.id, None)

    def turns(
        self, report: LauncherReport, unclaimed: int, now: float, *, is_patient: bool
    ) -> list[LauncherReport]:
        """Note a request, and return the launchers that get ranks now, in the order of their hosts.

        `unclaimed` counts the ranks that nobody has had. With `is_patient`, all must be asked for.
        """
        self._latest = self._latest if report.id in self._waiting else now
        self._waiting[report.id] = report, now
        reports = [each for each, _ in self._waiting.values()]
        has_time = is_patient or now < self._latest + _GATHER_SECONDS
        if report.place and has_time and sum(len(each.tasks) for each in reports) < unclaimed:
            return []
        self._waiting = {}
        return sorted(reports, key=lambda each: natural_key(each.place))
