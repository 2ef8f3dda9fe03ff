"""Schedules that fold data. The array is cut into blocks whose keys count from 0.

Where several tasks compute the same block, they fold the same sources in the same order, so all
get the same bits. Blocks of no length make any allreduce a barrier.
"""

from collections.abc import Sequence
from itertools import accumulate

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
    others,
    take,
)
from groupcomm.algorithms.trees import Tree

_MINE, _RESULT = Block(INPUT, 0), Block(OUTPUT, 0)


def _everyone(rank: int, ranks: Sequence[int], mine: Block) -> tuple[Source, ...]:
    return tuple(Source(mine if peer == rank else peer) for peer in ranks)


def exchange(rank: int, size: int) -> Schedule:
    """One round: every task sends everything to every other. One block."""
    return Send(0, _MINE, others(rank, size)), Merge(
        0, _RESULT, _everyone(rank, range(size), _MINE)
    )


def reduce_scatter(rank: int, size: int) -> Schedule:
    """Task i ends with block i."""
    sends = (Send(0, Block(INPUT, peer), (peer,)) for peer in others(rank, size))
    return *sends, Merge(0, Block(OUTPUT, rank), _everyone(rank, range(size), Block(INPUT, rank)))


def direct(rank: int, size: int) -> Schedule:
    """Two rounds: task i folds block i, and sends it to all."""
    peers = others(rank, size)
    receives = (take(1, Block(OUTPUT, peer), peer, size) for peer in peers)
    return *reduce_scatter(rank, size), Send(1, Block(OUTPUT, rank), peers), *receives


def ring(rank: int, hosts: Sequence[Sequence[int]]) -> Schedule:
    """A ring of each host's first task, so that a host's data crosses its link once.

    There is a block for each host. With one task a host, this is the plain ring.
    """
    size = len(hosts)
    place = next(index for index, host in enumerate(hosts) if rank in host)
    host = hosts[place]
    steps = _fold_within(rank, host, blocks=size)
    if rank == host[0]:
        own = OUTPUT if len(host) > 1 else INPUT
        leaders, parts = [each[0] for each in hosts], [len(each) for each in hosts]
        steps += ring_steps(leaders, parts, place, own, range(size), first=size)
    return (*steps, *_spread_within(rank, hosts, host, blocks=size, first=3 * size))


def ring_steps(
    ranks: Sequence[int], parts: Sequence[int], place: int, space: str, keys: range, first: int
) -> list[Step]:
    """Allreduce one block for each of the ranks, round their ring, from round `first` on.

    Each rank stands for so many `parts`. The one at `place` has its own blocks in `space`.
    """
    size, steps = len(ranks), list[Step]()
    following, previous = ranks[(place + 1) % size], ranks[place - 1]
    carried = list(accumulate(parts[place - hop] for hop in range(1, size + 1)))
    for hop in range(2 * size - 2):
        outgoing, incoming = keys[(place - hop) % size], keys[(place - hop - 1) % size]
        steps.append(Send(first + hop, Block(OUTPUT if hop else space, outgoing), (following,)))
        if hop < size - 1:
            folded = Source(previous, carried[hop]), Source(Block(space, incoming), parts[place])
            steps.append(Merge(first + hop, Block(OUTPUT, incoming), folded))
        else:
            steps.append(take(first + hop, Block(OUTPUT, incoming), previous, carried[-1]))
    return steps


def doubling(rank: int, hosts: Sequence[Sequence[int]]) -> Schedule:
    """Recursive doubling among each host's first task. One block."""
    place = next(index for index, host in enumerate(hosts) if rank in host)
    host = hosts[place]
    levels = len(hosts).bit_length() - 1
    steps = _fold_within(rank, host, blocks=1)
    if rank == host[0]:
        own = _RESULT if len(host) > 1 else _MINE
        steps += _double(place, hosts, levels, own)
    return (*steps, *_spread_within(rank, hosts, host, blocks=1, first=levels + 3))


def _double(place: int, hosts: Sequence[Sequence[int]], levels: int, own: Block) -> list[Step]:
    width, total = 1 << levels, sum(map(len, hosts))
    # Hosts beyond a power of two hand their part to a partner, and get the result from it.
    if place >= width:
        partner = hosts[place - width][0]
        return [Send(1, own, (partner,)), take(levels + 2, _RESULT, partner, total)]
    steps: list[Step] = []
    if place + width < len(hosts):
        extra = hosts[place + width]
        sources = Source(own, len(hosts[place])), Source(extra[0], len(extra))
        steps += [Merge(1, _RESULT, sources), Send(levels + 2, _RESULT, (extra[0],))]
        own = _RESULT
    parts = [sum(map(len, hosts[index::width])) for index in range(width)]
    for level in range(levels):
        other = place ^ (1 << level)
        mine, theirs = Source(own, parts[place]), Source(hosts[other][0], parts[other])
        steps.append(Send(level + 2, own, (hosts[other][0],)))
        steps.append(Merge(level + 2, _RESULT, (mine, theirs) if place < other else (theirs, mine)))
        parts = [parts[index] + parts[index ^ (1 << level)] for index in range(width)]
        own = _RESULT
    return steps


def _fold_within(rank: int, host: Sequence[int], blocks: int) -> list[Step]:
    if rank != host[0]:
        return [Send(key, Block(INPUT, key), (host[0],)) for key in range(blocks)]
    if len(host) == 1:
        return []
    return [
        Merge(key, Block(OUTPUT, key), _everyone(rank, host, Block(INPUT, key)))
        for key in range(blocks)
    ]


def _spread_within(
    rank: int, hosts: Sequence[Sequence[int]], host: Sequence[int], blocks: int, first: int
) -> list[Step]:
    total = sum(map(len, hosts))
    if total == 1:
        return [take(0, _RESULT, _MINE)]
    if rank == host[0]:
        return [Send(first + key, Block(OUTPUT, key), tuple(host[1:])) for key in range(blocks)]
    return [take(first + key, Block(OUTPUT, key), host[0], total) for key in range(blocks)]


def reduce(rank: int, tree: Tree, *, root_contributes: bool = True) -> Schedule:
    """Up a tree, to its root. One block."""
    rise = tree.height - tree.depths[rank]
    sources = [Source(child, tree.sizes[child]) for child in tree.children[rank]]
    if rank == tree.root:
        own = [Source(_MINE)] if root_contributes else []
        return (Merge(max(rise - 1, 0), _RESULT, (*own, *sources)),)
    parent = (tree.parents[rank],)
    if not sources:
        return (Send(rise, _MINE, parent),)
    partial = Block(SCRATCH, 0)
    return Merge(rise - 1, partial, (Source(_MINE), *sources)), Send(rise, partial, parent)


def up_and_down(rank: int, tree: Tree) -> Schedule:
    """An allreduce along a tree's edges alone. One block."""
    depth = tree.depths[rank]
    down = Send(tree.height + depth + 1, _RESULT, tree.children[rank])
    if rank == tree.root:
        return *reduce(rank, tree), down
    result = take(tree.height + depth, _RESULT, tree.parents[rank], len(tree.order))
    return *reduce(rank, tree), result, down
