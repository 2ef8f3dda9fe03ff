"""Has a group's tasks measure their links, in rounds in which no machine has two partners.

A new machine is first measured against a few others, which shows whether there are regions. Then
it is compared with each region that it has not met. So the work grows with the machines times the
regions. A survey runs while the tasks wait for the driver, so no traffic of theirs disturbs it.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from groupcomm.protocol import messages as m
from groupcomm.protocol.link_rates import LinkRates, Pair, pair_of
from groupcomm.protocol.outbox import GroupOutbox
from groupcomm.protocol.regions import has_labels
from groupcomm.protocol.roster import Task

ROUND_SECONDS = 2.5
SURVEY_SECONDS = 15.0
_ALL_PAIRS_UP_TO = 6
_RANDOM_PARTNERS = 2
_MOST_REGIONS = 32  # that a machine is compared with
_MOST_LOOSE = 8  # machines that are in no region, and are still compared with each other


@dataclass
class _Round:
    """The probes that are under way. Each link is measured in both directions at once."""

    number: int
    ends: float
    found: dict[Pair, list[float]]
    awaited: dict[Task, Pair] = field(default_factory=dict)


class Prober:
    """Runs one round of probes at a time."""

    def __init__(self, outbox: GroupOutbox) -> None:
        self._outbox, self._round = outbox, _Round(0, 0.0, {})

    def start(self, pairs: Iterable[tuple[Task, Task]], now: float) -> None:
        """Begin a round, in place of any other."""
        self._round = current = _Round(self._round.number + 1, now + ROUND_SECONDS, {})
        for ends in pairs:
            pair = pair_of(*(task.machine for task in ends))
            current.found[pair] = []
            for task, peer in (ends, ends[::-1]):
                current.awaited[task] = pair
                self._outbox.send([task], m.Probe(current.number, peer.member))

    def hear(self, task: Task, measured: m.Measured) -> None:
        """Take a task's answer."""
        current = self._round
        if measured.number == current.number and (pair := current.awaited.pop(task, None)):
            current.found[pair] += [measured.rate] * (measured.rate > 0)

    def results(self, now: float) -> dict[Pair, float] | None:
        """Return each link's slower direction, once, or None while answers are awaited."""
        current = self._round
        if now < current.ends and any(task.reachable for task in current.awaited):
            return None
        self._round = _Round(current.number, 0.0, {})
        return {pair: min(rates, default=0.0) for pair, rates in current.found.items()}


class Survey:
    """Measures the machines that are new to the driver."""

    def __init__(self, links: LinkRates, prober: Prober) -> None:
        self._links, self._prober = links, prober
        self._tasks: dict[str, Task] = {}  # one for each machine, while the survey runs
        self._wanted: list[Pair] = []
        self._ends = 0.0

    @property
    def is_running(self) -> bool:
        """Whether tasks are measuring."""
        return bool(self._tasks)

    def covers(self, tasks: list[Task], now: float, also: Iterable[Pair] = ()) -> bool:
        """Whether the tasks' links are known. If not, begin to measure them, and `also` these."""
        if self.is_running:
            return False
        found = {task.machine: task for task in reversed(tasks) if task.machine and task.reachable}
        new = found.keys() - self._links.surveyed
        if len(found) < 2 or not new or has_labels(task.member for task in tasks):
            return True
        order = sorted(found, key=lambda machine: _by_address(found[machine]))
        self._tasks, self._ends = (
            {machine: found[machine] for machine in order},
            now + SURVEY_SECONDS,
        )
        wanted = [*_first_partners(order, new), *(pair for pair in also if found.keys() >= {*pair})]
        self._wanted = list(dict.fromkeys(wanted))
        self._next_round(now)
        return not self.is_running

    def advance(self, now: float) -> None:
        """Begin the next round if this one is over."""
        if self.is_running and (results := self._prober.results(now)) is not None:
            for pair, rate in results.items():
                if rate or all(self._tasks[machine].reachable for machine in pair):
                    self._links.record(pair, rate)
            self._next_round(now)

    def _next_round(self, now: float) -> None:
        self._tasks = tasks = {machine: t for machine, t in self._tasks.items() if t.reachable}
        known = self._links.rates
        self._wanted = [p for p in self._wanted if p not in known and tasks.keys() >= {*p}]
        pairs = list(_disjoint(self._wanted) if self._wanted else self._comparisons())
        if pairs and now < self._ends:
            self._prober.start(((tasks[one], tasks[other]) for one, other in pairs), now)
        else:
            self._links.surveyed.update(tasks)
            self._tasks = {}

    def _comparisons(self) -> Iterator[Pair]:
        """Yield disjoint links between regions, or loose machines, that have not yet met."""
        regions, loose = self._links.grouped(self._tasks)
        units = [*regions, *([machine] for machine in loose)]
        number = {machine: index for index, unit in enumerate(units) for machine in unit}
        met = {(number.get(one), number.get(other)) for one, other in self._links.rates}
        most = min(_MOST_REGIONS, len(units) if len(loose) <= _MOST_LOOSE else len(regions))
        for index, unit in enumerate(units):
            for larger in range(min(index, most)):
                if unit and units[larger] and met.isdisjoint(((index, larger), (larger, index))):
                    yield pair_of(unit.pop(), units[larger].pop())


def _by_address(task: Task) -> tuple[list[str], str]:
    """Machines with neighbouring addresses are likely to be close."""
    return [part.zfill(4) for part in task.member.contact.host.split(".")], task.machine


def _first_partners(machines: list[str], new: set[str]) -> Iterator[Pair]:
    draw, count = random.Random(0), len(machines)
    for index, machine in enumerate(machines):
        if machine in new:
            partners = machines
            if count > _ALL_PAIRS_UP_TO:
                neighbours = machines[index - 1], machines[(index + 1) % count]
                partners = [*neighbours, *draw.sample(machines, _RANDOM_PARTNERS)]
            yield from (pair_of(machine, other) for other in partners if other != machine)


def _disjoint(pairs: list[Pair]) -> Iterator[Pair]:
    busy: set[str] = set()
    for pair in pairs:
        if busy.isdisjoint(pair):
            busy.update(pair)
            yield pair
