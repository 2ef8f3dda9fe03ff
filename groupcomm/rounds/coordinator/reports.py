"""Keeps the last rounds' figures until the coordinator's next report to the driver."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.membership import REMEMBERED_ROUNDS
from groupcomm.rounds.aggregation import Result

_LISTED_SITES, _REASON_CHARACTERS = 1000, 200


class Reports:
    """A queue of round summaries, which one thread may add to while another takes."""

    def __init__(self) -> None:
        self._rounds: deque[tuple[float, int, str, str, Result]] = deque(maxlen=REMEMBERED_ROUNDS)
        self._count = 0

    def add(self, name: str, outcome: str, result: Result, now: float) -> None:
        """Note a round that has just ended. Its value is not kept."""
        self._count += 1
        missing, times = dict(result.missing), dict(result.times)
        figures = Result(None, 0, result.contributors, missing, {}, {}, times, result.duration)
        self._rounds.append((now, self._count, name, outcome, figures))

    def take(self, now: float) -> Iterator[m.RoundReport]:
        """Yield the rounds that have not been reported."""
        while True:
            try:
                ended, number, name, outcome, result = self._rounds.popleft()
            except IndexError:
                return
            missing = (
                m.Attendance(_text(site), missing=_text(reason) or "no reason was given")
                for site, reason in islice(result.missing.items(), _LISTED_SITES)
            )
            present = (
                m.Attendance(_text(site), result.times.get(site, 0.0))
                for site in result.contributors[:_LISTED_SITES]
            )
            counts = len(result.contributors), len(result.missing)
            sites = *present, *missing
            yield m.RoundReport(name, number, result.duration, outcome, *counts, sites, now - ended)


def _text(given: object) -> str:
    return str(given)[:_REASON_CHARACTERS].encode(errors="replace").decode()
