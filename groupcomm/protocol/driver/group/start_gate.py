"""Decides when enough tasks have come for a group to start, and in which order they are ranked."""

from collections.abc import Iterable, Mapping

from groupcomm.config.job import GroupSpec
from groupcomm.config.names import natural_key
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Task


def shortfall(
    group: str, spec: GroupSpec, queue: Mapping[str, Task], never_coming: frozenset[str]
) -> int:
    """Return how many more tasks must arrive before the group starts."""
    hellos = [task.hello for task in queue.values() if task.hello]
    needed = [spec.min_tasks or 1, *(hello.min_tasks for hello in hellos)]
    if successor := find_successor(queue):
        needed.append(len({*queue, *(set(successor.awaited) - never_coming)}))
    # A launcher's task count does not apply to a named group that has its own `min_tasks`.
    elif group == "default" or spec.min_tasks is None:
        needed += [hello.launched - len(never_coming) for hello in hellos if hello.role != m.SITE]
    return max(0, max(needed) - len(hellos))


def find_successor(queue: Mapping[str, Task]) -> m.Hello | None:
    """Return the hello that names the most tasks of the group that this one follows, if any."""
    hellos = (task.hello for task in queue.values() if task.hello and task.hello.follows)
    return max(hellos, key=lambda hello: len(hello.awaited), default=None)


def in_rank_order(newcomers: Iterable[Task]) -> list[Task]:
    """Sort tasks into rank order: first those that ask for a rank, and then the rest by name."""

    def place(task: Task) -> tuple[bool, int, tuple[list[str | int], str]]:
        rank = task.hello.rank if task.hello else -1
        return rank < 0, rank, natural_key(task.name)

    return sorted(newcomers, key=place)
