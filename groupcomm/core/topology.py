"""An operator's topology: tasks at numbered positions, with the root at position 0.

The parent of position i is (i - 1) // fanout. A newcomer takes the next position and the last
leaf fills a hole, so a change moves few tasks whatever the group's size.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from groupcomm.core.job import OperatorSpec

VACANT = ""


@dataclass(frozen=True)
class Move:
    position: int
    task: str


@dataclass(frozen=True)
class Rearrangement:
    """What one version changes in a topology."""

    operator: str
    size: int
    moves: tuple[Move, ...]


@dataclass(frozen=True)
class Topology:
    operator: str
    spec: OperatorSpec
    positions: tuple[str, ...] = (VACANT,)

    @property
    def has_root(self) -> bool:
        return self.positions[0] != VACANT

    @property
    def fanout(self) -> int:
        return self.spec.fanout if self.spec.topology == "tree" else len(self.positions)

    @cached_property
    def _position_of(self) -> dict[str, int]:
        return {task: position for position, task in enumerate(self.positions)}

    def role(self, task: str) -> str:
        root_sends = self.spec.kind in ("broadcast", "scatter")
        return "sender" if (task == self.spec.root) == root_sends else "receiver"

    def parent(self, task: str) -> str | None:
        position = self._position_of[task]
        return (self.positions[(position - 1) // self.fanout] or None) if position else None

    def children(self, task: str) -> tuple[str, ...]:
        first = self._position_of[task] * self.fanout + 1
        return self.positions[first : first + self.fanout]

    def plan(self, left: Collection[str], joined: Iterable[str]) -> Rearrangement:
        positions = list(self.positions)
        for hole in sorted((self._position_of[task] for task in left), reverse=True):
            filler = positions.pop() if hole else VACANT
            if hole < len(positions):
                positions[hole] = filler
        for task in joined:
            if task == self.spec.root:
                positions[0] = task
            else:
                positions.append(task)
        moves = tuple(
            Move(position, task)
            for position, task in enumerate(positions)
            if self.positions[position : position + 1] != (task,)
        )
        return Rearrangement(self.operator, len(positions), moves)

    def rearranged(self, change: Rearrangement) -> "Topology":
        positions = [*self.positions, *[VACANT] * len(change.moves)][: change.size]
        for move in change.moves:
            positions[move.position] = move.task
        return replace(self, positions=tuple(positions))
