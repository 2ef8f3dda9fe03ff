"""Has a group's tasks measure their links, in rounds with at most one probe for each machine.

A new machine is first measured against a few others, which shows whether there are regions. Then
it is compared with each region that it has not met. So the work grows with the machines times the
regions. A survey runs while the tasks wait for the driver, so no traffic of theirs disturbs it.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from groupcomm.config.limits import MAX_TASKS
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.outbox import GroupOutbox
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.network.link_rates import LinkRates, Pair, pair_of
from groupcomm.protocol.driver.network.regions import has_labels

ROUND_SECONDS = 4.0
SURVEY_SECONDS = 15.0
_ALL_PAIRS_UP_TO = 6
_RANDOM_PARTNERS, _FEWEST_PARTNERS = 2, 3
_MOST_FAILURES = 2
_MOST_MEASURED_ALONE = 3
_MOST_REGIONS = 32  # that a machine is compared with
_MOST_LOOSE = 8  # machines that are in no region, and are still compared with each other


@dataclass
class _Round:
    """The running probes. A link's two directions are measured in turn, as they interfere."""

    number: int
    ends: float
    found: dict[Pair, list[float]]
    awaited: dict[Task, Task] = field(default_factory=dict)


class Prober:
    """Runs one round of probes at a time."""

    def __init__(self, outbox: GroupOutbox) -> None:
        self._outbox, self._round = outbox, _Round(0, 0.0, {})

    def start(self, pairs: Iterable[tuple[Task, Task]], now: float) -> None:
        """Begin a round, in place of any other."""
        self._round = current = _Round(self._round.number + 1, now + ROUND_SECONDS, {})
        for task, peer in pairs:
            current.found[pair_of(task.machine, peer.machine)] = []
            self._ask(task, peer)

    def _ask(self, task: Task, peer: Task) -> None:
        self._round.awaited[task] = peer
        self._outbox.send([task], m.Probe(self._round.number, peer.member))

    def hear(self, task: Task, measured: m.Measured) -> None:
        """Record a task's measurement, and then ask for the opposite direction."""
        current = self._round
        if measured.number == current.number and (peer := current.awaited.pop(task, None)):
            rates = current.found[pair_of(task.machine, peer.machine)]
            if measured.rate > 0:
                rates.append(measured.rate)
            if measured.rate > 0 and len(rates) == 1:
                self._ask(peer, task)

    def results(self, now: float) -> dict[Pair, float] | None:
        """Return each link's rate in its slower direction and end the round, or None until then."""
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
        self._alone: list[Pair] | None = None
        self._failures: Counter[str] = Counter()
        self._ends = 0.0
        self.tried: set[str] = set()  # the machines of the last survey, whatever it has found

    @property
    def is_running(self) -> bool:
        """Whether tasks are measuring."""
        return bool(self._tasks)

    def covers(self, tasks: list[Task], now: float, also: Iterable[Pair] = ()) -> bool:
        """Whether the tasks' links are known. If not, start measuring them and the `also` pairs."""
        if self.is_running:
            return False
        found = {task.machine: task for task in reversed(tasks) if task.machine and task.reachable}
        if found.keys() <= self.tried or has_labels(task.member for task in tasks):
            return True
        new = self._links.needing_probes(found, min(len(found) - 1, _FEWEST_PARTNERS))
        order = sorted(found, key=lambda machine: _by_address(found[machine]))
        wanted = [*_first_partners(order, new), *also]
        self._tasks = {machine: found[machine] for machine in order if new}
        self._wanted, self._alone = list(dict.fromkeys(wanted)), None
        self.tried, self._failures, self._ends = set(found), Counter(), now + SURVEY_SECONDS
        self._next_round(now, is_first=True)
        return not self.is_running

    def advance(self, now: float) -> None:
        """Begin the next round if this one is over."""
        if now >= self._ends:
            self.stop()
        if self.is_running and (results := self._prober.results(now)) is not None:
            for pair, rate in results.items():
                # One success outweighs any number of failures, so the machine stays in the survey.
                self._failures.update(dict.fromkeys(pair, -MAX_TASKS if rate else 1))
                if rate or all(self._tasks[machine].reachable for machine in pair):
                    self._links.record(pair, max(rate, self._links.rates.get(pair, 0.0)))
            self._next_round(now)

    def stop(self) -> None:
        """End the survey, with the results so far."""
        self._tasks = {}

    def _next_round(self, now: float, *, is_first: bool = False) -> None:
        self._tasks = tasks = {
            machine: task
            for machine, task in self._tasks.items()
            if task.reachable and self._failures[machine] < _MOST_FAILURES
        }
        known = self._links.rates
        self._wanted = [p for p in self._wanted if p not in known and tasks.keys() >= {*p}]
        pairs = list(_disjoint(self._wanted) if self._wanted else self._comparisons())
        if pairs := pairs or ([] if is_first else self._next_alone()):
            self._prober.start(((tasks[one], tasks[other]) for one, other in pairs), now)
        else:
            self.stop()

    def _next_alone(self) -> list[Pair]:
        """Return a slow link to measure again alone, as concurrent probes may have shared it."""
        if self._alone is None:
            cluster_of, crossing = self._links.cluster_of, {}
            for pair in self._links.among(self._tasks):
                if len(clusters := frozenset(map(cluster_of, pair))) > 1:
                    crossing[clusters] = pair
            self._alone = list(crossing.values())[:_MOST_MEASURED_ALONE]
        self._alone = [pair for pair in self._alone if self._tasks.keys() >= {*pair}]
        return [self._alone.pop()] if self._alone else []

    def _comparisons(self) -> Iterator[Pair]:
        """Yield disjoint pairs that link regions, or lone machines, not yet measured together."""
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
    """A sort key that puts neighbouring addresses together, as they are likely to be close."""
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
