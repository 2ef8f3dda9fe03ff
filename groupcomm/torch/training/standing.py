"""What each member tells all the others between steps."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple, TypeVar

from groupcomm.torch.training.layout import Layout
from groupcomm.torch.training.run import RunProgress

T = TypeVar("T")


class Intent(StrEnum):
    """What a task's program is about to do, in the words of error messages."""

    START = "Training(...)"
    STEP = "the next step"
    REPEAT = "the repeat of a step"
    END = "the end of steps()"
    EVALUATE = "evaluate()"
    STATE_DICT = "state_dict()"


class Standing(NamedTuple):
    """One member's plans and means. From the same standings, all members decide alike."""

    intent: str
    until: int  # the end of the loop over steps that it is in, or -1
    is_behind: bool
    progress: RunProgress
    has_groups: bool  # those of the current generation, unbroken
    has_state: bool
    shards: tuple[int, ...]  # the one that it works on, and then its mirrors
    has_stale_mirror: bool
    is_retiring: bool
    sees_newcomers: bool
    has_driver: bool
    is_overdue: bool
    host: str
    settings: str

    @classmethod
    def received(cls, fields: tuple) -> "Standing":  # type: ignore[type-arg]
        """Undo the way over the wire, where named tuples become plain ones."""
        standing = cls(*fields)
        progress = RunProgress(*standing.progress)
        return standing._replace(progress=progress._replace(layout=Layout(*progress.layout)))


Standings = dict[str, Standing]


def holders_of_shards(standings: Standings, count: int) -> list[list[str]]:
    """Return, for each shard of the committed state, the tasks that have it."""
    kept = 1 if any(each.has_stale_mirror for each in standings.values()) else None
    holders: list[list[str]] = [[] for _ in range(count)]
    for task, standing in standings.items():
        for index in standing.shards[:kept]:
            holders[index].append(task)
    return holders


def turn_away_misfits(
    standings: Standings, own: str, values: dict[str, T], explain: Callable[[str, str], Exception]
) -> bool:
    """Return whether any task's value differs from the first member's.

    A newcomer with another value leaves, and founders who disagree all do. They raise what
    `explain` gives for that member and a misfit.
    """
    first = min(values, key=lambda task: standings[task].is_behind)
    misfits = [task for task, value in values.items() if value != values[first]]
    if own in misfits or not all(standings[task].is_behind for task in misfits):
        raise explain(first, own if own in misfits else misfits[0])
    return bool(misfits)
