"""Rooted trees over ranks."""

from collections.abc import Sequence
from functools import cached_property


class Tree:
    """`order` lists every rank after its parent. A tree may span only some of a group."""

    def __init__(self, name: str, order: Sequence[int], parents: dict[int, int]) -> None:
        self.name = name
        self.order = tuple(order)
        self.root = order[0]
        self.parents = parents
        self.depths = {self.root: 0}
        children: dict[int, list[int]] = {rank: [] for rank in order}
        for rank in order[1:]:
            children[parents[rank]].append(rank)
            self.depths[rank] = self.depths[parents[rank]] + 1
        self.children = {rank: tuple(below) for rank, below in children.items()}
        self.height = max(self.depths.values())

    @cached_property
    def sizes(self) -> dict[int, int]:
        sizes = dict.fromkeys(self.order, 1)
        for rank in reversed(self.order[1:]):
            sizes[self.parents[rank]] += sizes[rank]
        return sizes

    def subtree(self, rank: int) -> list[int]:
        ranks = [rank]
        for reached in ranks:
            ranks.extend(self.children[reached])
        return ranks


def heap(name: str, order: Sequence[int], fanout: int) -> Tree:
    """Filled breadth first. A fan-out of 1 is a chain, and one of the whole size is flat."""
    parents = {rank: order[(i - 1) // fanout] for i, rank in enumerate(order) if i}
    return Tree(name, order, parents)


def binomial(order: Sequence[int]) -> Tree:
    """Every subtree is a contiguous run of `order`."""
    return Tree("binomial", order, {rank: order[i & (i - 1)] for i, rank in enumerate(order) if i})


def over_hosts(name: str, hosts: Sequence[Sequence[int]], fanout: int) -> Tree:
    """A heap of each host's first task, each with its host's other tasks as further children."""
    leaders = heap(name, [host[0] for host in hosts], fanout)
    followers = {rank: host[0] for host in hosts for rank in host[1:]}
    return Tree(name, [*leaders.order, *followers], leaders.parents | followers)
