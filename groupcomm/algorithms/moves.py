"""Schedules that only move data.

A block's key is the rank that it comes from or, in a scatter, goes to. Every schedule carries a
block from its sender's INPUT to its receivers' OUTPUT, through SCRATCH on the way.
"""

from collections.abc import Sequence

from groupcomm.algorithms.schedule import (
    INPUT,
    OUTPUT,
    SCRATCH,
    Block,
    Schedule,
    Send,
    Step,
    others,
    take,
)
from groupcomm.algorithms.trees import Tree


def broadcast(rank: int, tree: Tree, *, copy_at_root: bool = True) -> Schedule:
    if rank not in tree.depths:
        return ()
    depth, children = tree.depths[rank], tree.children[rank]
    mine, result = Block(INPUT, tree.root), Block(OUTPUT, tree.root)
    if rank == tree.root:
        return (Send(0, mine, children), *([take(0, result, mine)] if copy_at_root else []))
    return take(depth - 1, result, tree.parents[rank]), Send(depth, result, children)


def scatter(rank: int, tree: Tree) -> Schedule:
    steps: list[Step] = [take(0, Block(OUTPUT, rank), Block(INPUT, rank))] * (rank == tree.root)
    depth = tree.depths[rank]
    for key, turn, child in _passing(rank, tree):
        block = Block(INPUT if rank == tree.root else OUTPUT if key == rank else SCRATCH, key)
        first = turn * tree.height
        if rank != tree.root:
            steps.append(take(first + depth - 1, block, tree.parents[rank]))
        if child is not None:
            steps.append(Send(first + depth, block, (child,)))
    return tuple(steps)


def gather(rank: int, tree: Tree) -> Schedule:
    steps: list[Step] = [take(0, Block(OUTPUT, rank), Block(INPUT, rank))] * (rank == tree.root)
    rise = tree.height - tree.depths[rank]
    for key, turn, child in _passing(rank, tree):
        block = Block(OUTPUT if rank == tree.root else INPUT if key == rank else SCRATCH, key)
        first = turn * tree.height
        if child is not None:
            steps.append(take(first + rise - 1, block, child))
        if rank != tree.root:
            steps.append(Send(first + rise, block, (tree.parents[rank],)))
    return tuple(steps)


def _passing(rank: int, tree: Tree) -> list[tuple[int, int, int | None]]:
    """Each block that passes `rank`, its turn within its branch, and the child on its path."""
    turns = {
        key: turn for top in tree.children[tree.root] for turn, key in enumerate(tree.subtree(top))
    }
    below = [
        (key, turns[key], child) for child in tree.children[rank] for key in tree.subtree(child)
    ]
    return [*below] if rank == tree.root else [(rank, turns[rank], None), *below]


def allgather_direct(rank: int, size: int) -> Schedule:
    mine, peers = Block(INPUT, rank), others(rank, size)
    receives = (take(0, Block(OUTPUT, peer), peer) for peer in peers)
    return Send(0, mine, peers), take(0, Block(OUTPUT, rank), mine), *receives


def allgather_ring(rank: int, ring: tuple[int, ...]) -> Schedule:
    place, size = ring.index(rank), len(ring)
    steps: list[Step] = [take(0, Block(OUTPUT, rank), Block(INPUT, rank))]
    for hop in range(size - 1):
        outgoing = Block(OUTPUT if hop else INPUT, ring[place - hop])
        steps.append(Send(hop, outgoing, (ring[(place + 1) % size],)))
        steps.append(take(hop, Block(OUTPUT, ring[place - hop - 1]), ring[place - 1]))
    return tuple(steps)


def alltoall(rank: int, size: int, *, in_turns: bool = False) -> Schedule:
    """What goes to a peer has that peer's key, and what comes from it has `size` more.

    `in_turns`, a task sends to one peer and hears from one at a time, so flows share no link.
    """
    peers = others(rank, size)
    return (
        *(Send((peer - rank) % size * in_turns, Block(INPUT, peer), (peer,)) for peer in peers),
        take(0, Block(OUTPUT, size + rank), Block(INPUT, rank)),
        *(
            take((rank - peer) % size * in_turns, Block(OUTPUT, size + peer), peer)
            for peer in peers
        ),
    )


def alltoall_among(rank: int, size: int, ranks: Sequence[int]) -> Schedule:
    """As `alltoall`, for one of these ranks alone."""
    sends = (Send(0, Block(INPUT, peer), (peer,)) for peer in ranks if peer != rank)
    origins = {peer: Block(INPUT, rank) if peer == rank else peer for peer in ranks}
    return *sends, *(take(0, Block(OUTPUT, size + peer), of) for peer, of in origins.items())


def hop(rank: int, sender: int, receiver: int) -> Schedule:
    if rank == sender:
        return (Send(0, Block(INPUT, sender), (receiver,)),)
    return (take(0, Block(OUTPUT, sender), sender),)
