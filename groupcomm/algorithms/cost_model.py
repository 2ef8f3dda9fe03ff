"""The cost model. It sees only what every task knows, so every task picks the same algorithm.

A cost is rounds x latency + messages x overhead + bytes through the busiest link / bandwidth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, log2
from typing import NamedTuple

from groupcomm.algorithms import moves, reductions, regional, trees
from groupcomm.algorithms.regional import RegionHosts
from groupcomm.algorithms.schedule import Schedule
from groupcomm.algorithms.trees import Tree

ALLREDUCES = ("exchange", "doubling", "direct", "ring", "two_level_doubling", "two_level_ring")
_SHARED_FOLD_BYTES = 32 << 10
TREES = ("flat", "binomial", "chain", "two_level_tree", "two_level_chain")
_CLOSING_FANOUT = 8


class Medium(NamedTuple):
    latency: float
    overhead: float
    bandwidth: float

    def seconds(self, rounds: float, messages: float, size: float) -> float:
        return rounds * self.latency + messages * self.overhead + size / self.bandwidth


MEMORY = Medium(latency=2e-6, overhead=0.1e-6, bandwidth=10e9)
NETWORK = Medium(latency=20e-6, overhead=8e-6, bandwidth=1.25e9)


@dataclass(frozen=True)
class Placement:
    """The ranks on each host. Tasks that cannot share memory count as a host each."""

    hosts: tuple[tuple[int, ...], ...]
    regions: tuple[RegionHosts, ...] = ()  # none, unless some links are much slower than the others

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @cached_property
    def crowd(self) -> int:
        return max(map(len, self.hosts))

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for host in self.hosts for rank in host)

    @property
    def medium(self) -> Medium:
        return MEMORY if len(self.hosts) == 1 else NETWORK

    @property
    def two_levels(self) -> bool:
        return 1 < len(self.hosts) < self.size


def allreduce_costs(placement: Placement, size: int) -> dict[str, float]:
    tasks, medium = placement.size, placement.medium
    # Between hosts, all the tasks of a host share its one link.
    shared = size * (placement.crowd if placement.two_levels else 1)
    costs = {
        "exchange": medium.seconds(1, tasks - 1, shared * (tasks - 1)),
        "doubling": _doubling_seconds(medium, tasks, shared),
        "direct": medium.seconds(2, 2 * (tasks - 1), 2 * shared * (tasks - 1) / tasks),
        "ring": _ring_seconds(medium, tasks, size),
    }
    if medium is NETWORK:
        # Many senders into one receiver overflow queues that a ring keeps short.
        costs["direct"] += medium.seconds(0, 0, shared / 8)
    else:
        # In these, each task folds the whole array, which in memory is a part of the time.
        for name in "exchange", "doubling":
            costs[name] += medium.seconds(0, 0, size / 4)
    if placement.two_levels:
        hosts, helpers = len(placement.hosts), placement.crowd - 1
        within = MEMORY.seconds(2, 2 * helpers, size * (helpers + 1))
        costs["two_level_doubling"] = within + _doubling_seconds(NETWORK, hosts, size)
        costs["two_level_ring"] = within + _ring_seconds(NETWORK, hosts, size)
    return costs


def _doubling_seconds(medium: Medium, tasks: int, size: int) -> float:
    rounds = tasks.bit_length() - 1 + (2 if tasks & (tasks - 1) else 0)
    return medium.seconds(rounds, rounds, rounds * size)


def _ring_seconds(medium: Medium, tasks: int, size: int) -> float:
    rounds = 2 * (tasks - 1)
    return medium.seconds(rounds, rounds, rounds * size / tasks)


def pick_allreduce(placement: Placement, size: int, *, one_fold: bool = False) -> str:
    """With `one_fold`, no partial result is stored: 16-bit floats are then rounded only once."""
    costs = allreduce_costs(placement, size)
    return min(("exchange", "direct") if one_fold else costs, key=costs.__getitem__)


def allreduce(name: str, rank: int, placement: Placement) -> tuple[Schedule, int]:
    """The schedule, and the number of blocks that it cuts the array into."""
    if name == "exchange":
        return reductions.exchange(rank, placement.size), 1
    if name == "direct":
        return reductions.direct(rank, placement.size), placement.size
    singly = [(rank,) for rank in placement.ranks]
    hosts = placement.hosts if name.startswith("two_level") else singly
    if name.endswith("ring"):
        return reductions.ring(rank, hosts), len(hosts)
    return reductions.doubling(rank, hosts), 1


def tree_costs(placement: Placement, size: int, slice_bytes: int) -> dict[str, float]:
    """Return each tree's time between hosts. A chain pays for its length on one slice only."""
    tasks, hosts, medium = placement.size, len(placement.hosts), placement.medium
    first_slice = min(size, slice_bytes)
    levels = ceil(log2(hosts))
    chain = medium.seconds(hosts - 1, hosts - 1, size + (hosts - 2) * first_slice)
    if placement.two_levels:
        tree = medium.seconds(levels, 2 * levels, 2 * size + 2 * levels * first_slice)
        return {"two_level_chain": chain, "two_level_tree": tree}
    return {
        "flat": medium.seconds(1, tasks - 1, size * (tasks - 1)),
        "binomial": medium.seconds(levels, levels, size * levels),
        "chain": chain,
    }


def pick_tree(placement: Placement, size: int, slice_bytes: int, *, folds: bool = False) -> str:
    """Return the cheapest tree for a broadcast or, if it `folds`, for a reduce."""
    if placement.medium is MEMORY:
        # All can read what one task wrote, but a root that folds everything works alone.
        if not folds or placement.size < 3 or size < _SHARED_FOLD_BYTES:
            return "flat"
        return "chain" if size >= placement.size * slice_bytes else "binomial"
    costs = tree_costs(placement, size, slice_bytes)
    return min(costs, key=costs.__getitem__)


def tree(name: str, root: int, placement: Placement) -> Tree:
    hosts = [_first(root, host) for host in placement.hosts]
    hosts.sort(key=lambda host: host[0] != root)
    if name.startswith("two_level"):
        return trees.over_hosts(name, hosts, 1 if name.endswith("chain") else 2)
    order = _first(root, range(placement.size))
    if name == "binomial":
        return trees.binomial(order)
    return trees.heap(name, order, 1 if name == "chain" else len(order))


def _first(root: int, ranks: Sequence[int]) -> list[int]:
    return sorted(ranks, key=lambda rank: rank != root)


def reduce_scatter(rank: int, placement: Placement, *, one_fold: bool) -> tuple[str, Schedule]:
    if placement.regions and not one_fold:
        return regional.NAME, regional.reduce_scatter(rank, placement.regions, placement.size)
    return "direct", reductions.reduce_scatter(rank, placement.size)


def allgather(rank: int, placement: Placement) -> tuple[str, Schedule]:
    if placement.regions:
        return regional.NAME, regional.allgather(rank, placement.regions, placement.size)
    if placement.medium is MEMORY or placement.size <= _CLOSING_FANOUT:
        return "direct", moves.allgather_direct(rank, placement.size)
    return "ring", moves.allgather_ring(rank, placement.ranks)


def closing(rank: int, placement: Placement) -> Schedule:
    """Return the schedule of the closing round, which shows that all tasks hold the result.

    Once any task has finished it, some other task can finish it with no further help. So a call
    that returned on a task that then died is not run again without that task.
    """
    if placement.size <= (_CLOSING_FANOUT if placement.medium is MEMORY else 3):
        return reductions.exchange(rank, placement.size)
    if placement.regions:
        return reductions.up_and_down(rank, regional.tree(placement.regions, 0, 0))
    return reductions.up_and_down(
        rank, trees.over_hosts("closing", placement.hosts, _CLOSING_FANOUT)
    )
