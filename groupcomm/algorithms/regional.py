"""Schedules for a network of regions, which are fast inside and joined by slow links.

A region's first task is its *gateway*. A slow host hangs off a fast one as a leaf, so its link
carries a value once each way.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from groupcomm.algorithms import trees
from groupcomm.algorithms.reductions import ring_steps
from groupcomm.algorithms.schedule import (
    INPUT,
    OUTPUT,
    SCRATCH,
    Block,
    Merge,
    Schedule,
    Send,
    Source,
    Step,
    take,
)
from groupcomm.algorithms.trees import Tree

NAME = "regional"
CHAIN_BYTES = 256 << 10
Host = tuple[int, ...]
_FANOUT = 2
_SLOW_HOSTS_EACH = 4  # a slow link has at most a quarter of a fast one's rate
_MOST_BLOCKS = 16  # fewer leave a slow link idle at both ends, and each one waits for its latency


class RegionHosts(NamedTuple):
    """A region's ranks by host: at least one fast host, and any slow ones."""

    hosts: tuple[Host, ...]
    slow: tuple[Host, ...] = ()


Regions = Sequence[RegionHosts]


def among(regions: Regions, ranks: Collection[int]) -> tuple[RegionHosts, ...]:
    """Return the regions with only these ranks, or none if no slow link is left between them."""

    def keep(hosts: Sequence[Host]) -> tuple[Host, ...]:
        return tuple(filter(None, (tuple(r for r in host if r in ranks) for host in hosts)))

    parts = [(keep(region.hosts), keep(region.slow)) for region in regions]
    kept = [
        RegionHosts(fast, slow) if fast else RegionHosts(slow)
        for fast, slow in parts
        if fast or slow
    ]
    return tuple(kept) if len(kept) > 1 or any(region.slow for region in kept) else ()


def sides(regions: Regions) -> list[RegionHosts]:
    """Return the parts that only slow links join: each region's fast hosts, and each slow host."""
    slow = (RegionHosts((host,)) for region in regions for host in region.slow)
    return [*(RegionHosts(region.hosts) for region in regions), *slow]


def inner_tree(region: RegionHosts, first: int = -1, fanout: int = _FANOUT) -> Tree:
    """Return a tree of one region. `first` is its root, if that is on a fast host here."""
    hosts = [sorted(host, key=lambda rank: rank != first) for host in region.hosts]
    hosts.sort(key=lambda host: host[0] != first)
    fast = trees.over_hosts(NAME, hosts, fanout)
    leaves: dict[int, int] = {}
    for index, (leader, *followers) in enumerate(region.slow):
        leaves[leader] = hosts[index // _SLOW_HOSTS_EACH % len(hosts)][0]
        leaves |= dict.fromkeys(followers, leader)
    return Tree(NAME, [*fast.order, *leaves], fast.parents | leaves)


def tree(regions: Regions, root: int, nbytes: int) -> Tree:
    """Return a tree that enters each region once. A large value passes along a chain of them."""
    inner = sorted((inner_tree(r, root) for r in regions), key=lambda t: root not in t.depths)
    fanout = 1 if nbytes >= CHAIN_BYTES else len(inner)
    edges = [*trees.heap(NAME, [each.root for each in inner], fanout).parents.items()]
    neighbours = defaultdict(list)
    for child, parent in (*edges, *(edge for each in inner for edge in each.parents.items())):
        neighbours[child].append(parent)
        neighbours[parent].append(child)
    order, parents = [root], dict[int, int]()
    for rank in order:
        below = [peer for peer in neighbours[rank] if peer != parents.get(rank)]
        parents |= dict.fromkeys(below, rank)
        order += below
    return Tree(NAME, order, parents)


class Pipeline(NamedTuple):
    """How an allreduce is cut: into `waves` of `width` blocks, which cross together."""

    waves: int
    width: int  # one block if the gateways exchange it, or else one for each place in their ring

    @classmethod
    def suiting(cls, regions: Regions, nbytes: int, slice_bytes: int) -> "Pipeline":
        """Return the pipeline for an array. A small one is exchanged whole, to save round trips."""
        count = len(regions)
        width = count if count > 2 and nbytes * (count - 1) > slice_bytes // 4 else 1
        return cls(max(1, min(nbytes // slice_bytes, _MOST_BLOCKS) // width), width)


def allreduce(rank: int, regions: Regions, pipeline: Pipeline) -> Schedule:
    """Fold each block up to the gateways, across them, and down again.

    In each round one wave goes up while the one before it crosses, and an earlier one goes down.
    """
    inner = [inner_tree(region) for region in regions]
    own = next(each for each in inner if rank in each.depths)
    height, total = max(each.height for each in inner), sum(len(each.order) for each in inner)
    depth, children, width = own.depths[rank], own.children[rank], pipeline.width
    period = max(1, 2 * width - 2)
    space = OUTPUT if children else INPUT  # where this task's partial sum lies
    steps: list[Step] = []
    for wave in range(pipeline.waves):
        keys, crossing = range(wave * width, (wave + 1) * width), height + width - 1 + wave * period
        for turn, key in enumerate(keys):
            result, up = Block(OUTPUT, key), height - depth + wave * period + turn
            down = crossing + period * (len(inner) > 1) + turn + depth
            if children:
                below = (Source(child, own.sizes[child]) for child in children)
                steps.append(Merge(up - 1, result, (Source(Block(INPUT, key)), *below)))
                steps.append(Send(down, result, children))
            if depth:
                steps.append(Send(up, Block(space, key), (own.parents[rank],)))
                steps.append(take(down - 1, result, own.parents[rank], total))
        if not depth and len(inner) > 1:
            cross = _ring if width > 1 else _exchange
            steps += cross(inner, inner.index(own), space, keys, crossing)
    return tuple(steps)


def _exchange(inner: list[Tree], place: int, space: str, keys: range, first: int) -> list[Step]:
    mine, own = Block(space, keys[0]), inner[place]
    sources = (Source(mine if each is own else each.root, len(each.order)) for each in inner)
    peers = tuple(each.root for each in inner if each is not own)
    return [Send(first, mine, peers), Merge(first, Block(OUTPUT, keys[0]), tuple(sources))]


def _ring(inner: list[Tree], place: int, space: str, keys: range, first: int) -> list[Step]:
    parts = [len(each.order) for each in inner]
    return ring_steps([each.root for each in inner], parts, place, space, keys, first)


def _ranks(side: RegionHosts) -> list[int]:
    """Return each host's first rank and then the rest, so that neighbours use different links."""
    return list(inner_tree(side).order)


def _proxies(regions: Regions, rank: int) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """Return the rank's side and, for each other side, its *proxy* there and that one's turn.

    A side's tasks take turns to stand for the ranks of the other sides, in rank order.
    """
    own, proxies = [], {}
    for number, side in enumerate(map(_ranks, sides(regions))):
        if rank in side:
            own = side
        else:
            turn, place = divmod(rank - sum(peer < rank for peer in side), len(side))
            proxies[number] = side[place], turn
    return own, proxies


def _remote_ranks(own: list[int], size: int) -> list[tuple[int, int, int]]:
    """Return each rank of the other sides, with its proxy on this one and that proxy's turn."""
    ranks = sorted(set(range(size)) - set(own))
    return [(rank, own[i % len(own)], i // len(own)) for i, rank in enumerate(ranks)]


def allgather(rank: int, regions: Regions, size: int) -> Schedule:
    """A block crosses to its proxy on each other side, which passes it on there."""
    own, proxies = _proxies(regions, rank)
    mine, near = Block(INPUT, rank), tuple(peer for peer in own if peer != rank)
    steps: list[Step] = [
        Send(0, mine, (*(proxy for proxy, _ in proxies.values()), *near)),
        *(take(0, Block(OUTPUT, peer), mine if peer == rank else peer) for peer in own),
    ]
    for origin, proxy, turn in _remote_ranks(own, size):
        block = Block(OUTPUT, origin)
        if proxy == rank:
            steps += [take(0, block, origin), Send(1 + turn, block, near)]
        else:
            steps.append(take(1 + turn, block, proxy))
    return tuple(steps)


def reduce_scatter(rank: int, regions: Regions, size: int) -> Schedule:
    """A share is folded at its owner's proxy on each other side, and crosses from there."""
    own, proxies = _proxies(regions, rank)
    result, parts = Block(OUTPUT, rank), len(own)

    def everyone(key: int) -> tuple[Source, ...]:
        return tuple(Source(Block(INPUT, key) if peer == rank else peer) for peer in own)

    steps: list[Step] = [Send(0, Block(INPUT, peer), (peer,)) for peer in own if peer != rank]
    steps.append(Merge(0, result, everyone(rank)))
    for owner, proxy, turn in _remote_ranks(own, size):
        partial = Block(SCRATCH, owner)
        if proxy == rank:
            steps.append(Merge(1 + 2 * turn, partial, everyone(owner)))
            steps.append(Send(2 + 2 * turn, partial, (owner,)))
        else:
            steps.append(Send(1 + 2 * turn, Block(INPUT, owner), (proxy,)))
    arrivals, counts = defaultdict(list), [sum(map(len, side.hosts)) for side in sides(regions)]
    for number, (proxy, turn) in proxies.items():
        arrivals[turn].append(Source(proxy, counts[number]))
    for turn, sources in sorted(arrivals.items()):
        steps.append(Merge(2 + 2 * turn, result, (Source(result, parts), *sources)))
        parts += sum(source.parts for source in sources)
    return tuple(steps)
