"""Decides which tasks train, in which order, and who keeps a copy of whose shard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A machine, and a host on it, of which containers and labels make several.
Host = tuple[str, str]


class Layout(NamedTuple):
    """The tasks that train, in rank order. Each run of `shard_size` of them is one replica."""

    tasks: tuple[str, ...] = ()
    shard_size: int = 0

    def shard_of(self, task: str) -> int:
        """Return the number of the shard that a task works on."""
        return self.tasks.index(task) % self.shard_size


def lay_out(candidates: Sequence[str], hosts: Mapping[str, Host], shard_size: int | None) -> Layout:
    """Fill as many replicas as possible, with the earliest candidates.

    Too few for one replica still get a layout, in which they can evaluate and save. A host's tasks
    are neighbours, so that a replica's traffic stays on it where it can.
    """
    size = min(shard_size or len(candidates), len(candidates))
    chosen = candidates[: len(candidates) // size * size]
    firsts: dict[object, int] = {}  # of each machine, and of each host
    keys = {
        task: (firsts.setdefault(hosts[task][0], rank), firsts.setdefault(hosts[task], rank))
        for rank, task in enumerate(chosen)
    }
    return Layout(tuple(sorted(chosen, key=keys.__getitem__)), size)


def assign_mirrors(layout: Layout, hosts: Mapping[str, Host]) -> dict[int, int]:
    """Return, by the rank of each task whose shard needs a mirror, the rank that keeps it.

    A mirror is on another machine if there is one, and else on another host. Other replicas serve
    if they are as far away.
    """
    places, size = [hosts[task] for task in layout.tasks], len(layout.tasks)
    machines = [machine for machine, _ in places]
    where = machines if len(set(machines)) > 1 else [host for _, host in places]
    crowds = Counter(where)
    stride = max(crowds.values()) if len(crowds) > 1 else 1
    mirrors = {}
    for rank in range(layout.shard_size):
        copies = where[rank :: layout.shard_size]
        if size == 1 or len(set(copies) if len(crowds) > 1 else copies) > 1:
            continue
        keeper = (rank + stride) % size
        if len(crowds) > 1 and where[keeper] == where[rank]:  # one host has most of the tasks
            others = [other for other in range(size) if where[other] != where[rank]]
            keeper = others[rank % len(others)]
        mirrors[rank] = keeper
    return mirrors
