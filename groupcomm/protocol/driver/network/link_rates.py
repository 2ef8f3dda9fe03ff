"""The measured rates of links between machines, and the clusters that the machines form.

One driver's groups all share them, so a machine is measured once, however many groups it is in.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

from groupcomm.config.limits import MAX_TASKS

GAP = 4  # a link is slow if others have this many times its rate
FAST = 600e6  # bytes a second; above this a probe is limited by the CPU, so rates count as equal
_MOST_LINKS = 32 * MAX_TASKS

Pair = tuple[str, str]


def pair_of(one: str, other: str) -> Pair:
    """Return the key of the link between two machines, or two tasks."""
    return (one, other) if one < other else (other, one)


@dataclass(eq=False)
class Cluster:
    """Machines joined by links of similar rates, with the best rates inside and to the outside."""

    machines: list[str]
    inside: float = 0.0
    outside: float = 0.0

    @property
    def is_region(self) -> bool:
        """Whether its machines are much closer to each other than to any other."""
        return self.inside > GAP * self.outside


class LinkRates:
    """The measured links. `rates` has bytes a second by pair, and 0 where a probe failed."""

    def __init__(self) -> None:
        self.rates: dict[Pair, float] = {}
        self._clusters: dict[str, Cluster] | None = None

    def record(self, pair: Pair, rate: float) -> None:
        """Note a link's rate."""
        if len(self.rates) >= _MOST_LINKS:
            self.forget({machine for known in self.rates for machine in known})
        self.rates[pair], self._clusters = rate, None

    def forget(self, machines: set[str]) -> None:
        """Forget these machines' links, so that they are measured again."""
        self.rates = {pair: rate for pair, rate in self.rates.items() if machines.isdisjoint(pair)}
        self._clusters = None

    def needing_probes(self, machines: Collection[str], partners: int) -> set[str]:
        """Return the machines that need more probes.

        Those have fewer than `partners` measured links, or no measured path to the first machine.
        """
        neighbours = defaultdict(list)
        for one, other in self.rates:
            neighbours[one].append(other)
            neighbours[other].append(one)
        reached = set(edge := list(islice(machines, 1)))
        for machine in edge:
            edge += (others := set(neighbours[machine]) - reached)
            reached |= others
        return {
            each for each in machines if each not in reached or len(neighbours[each]) < partners
        }

    def cluster_of(self, machine: str) -> Cluster:
        """Return the machine's cluster, in which it may be alone."""
        if self._clusters is None:
            self._clusters = _cluster(self.rates)
        return self._clusters.get(machine) or self._clusters.setdefault(machine, Cluster([machine]))

    def grouped(self, machines: Iterable[str]) -> tuple[list[list[str]], list[str]]:
        """Return the machines of each region, largest first, and those that are in none."""
        regions: dict[Cluster, list[str]] = {}
        loose: list[str] = []
        for machine in machines:
            cluster = self.cluster_of(machine)
            (regions.setdefault(cluster, []) if cluster.is_region else loose).append(machine)
        return sorted(regions.values(), key=len, reverse=True), loose

    def expected(self, pair: Pair) -> float:
        """Return a link's rate as it was measured, or else as the clusters suggest it."""
        one, other = map(self.cluster_of, pair)
        likely = one.inside if one is other else min(one.outside, other.outside)
        return min(self.rates.get(pair) or likely, FAST)

    def among(self, machines: Collection[str]) -> dict[Pair, float]:
        """Return the measured links that have both ends among these machines."""
        links = self.rates.items()
        return {pair: r for pair, r in links if r and pair[0] in machines and pair[1] in machines}


def _cluster(rates: dict[Pair, float]) -> dict[str, Cluster]:
    """Merge machines into clusters, fastest link first, skipping links that are slow for them.

    One fast link is enough to belong, because noise only ever makes a link seem slower.
    """
    clusters = {machine: Cluster([machine]) for machine in {end for pair in rates for end in pair}}
    refused = []
    for pair in sorted(filter(rates.get, rates), key=rates.__getitem__, reverse=True):
        large, small, rate = clusters[pair[0]], clusters[pair[1]], min(rates[pair], FAST)
        if large is small:
            continue
        if (best := max(large.inside, small.inside, rate)) > GAP * rate:
            refused.append((pair, rate))
            continue
        if len(large.machines) < len(small.machines):
            large, small = small, large
        large.machines += small.machines
        large.inside = best
        clusters.update(dict.fromkeys(small.machines, large))
    for (one, other), rate in reversed(refused):
        clusters[one].outside = clusters[other].outside = rate
    return clusters
