"""The tree along which a configured operator's data travels, and how it changes with the members.

Tasks sit at numbered positions, with the root at position 0. The parent of position i is (i - 1) //
fanout. A newcomer takes the next position and the last leaf fills a hole, so a change moves few
tasks whatever the group's size.

With a fixed layout, a task's parent is its nearest ancestor there that is present, or the root.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from groupcomm.config.job import OperatorSpec

VACANT = ""
EXPORT_FORMAT = 1


@dataclass(frozen=True)
class Edge:
    """One edge of a fixed layout."""

    parent: str
    child: str


@dataclass(frozen=True)
class Move:
    """Puts a task at a position of a topology."""

    position: int
    task: str


@dataclass(frozen=True)
class Rearrangement:
    """The changes to one operator's topology from one version of the group to the next."""

    operator: str
    size: int
    moves: tuple[Move, ...]


@dataclass(frozen=True)
class Topology:
    """One operator's tree at one version of the group."""

    operator: str
    spec: OperatorSpec
    positions: tuple[str, ...] = (VACANT,)
    layout: tuple[Edge, ...] = ()  # parents come before their children

    @property
    def has_root(self) -> bool:
        """Whether the operator's root is a member."""
        return self.positions[0] != VACANT

    @property
    def fanout(self) -> int:
        """The most children that a task can have. In a flat topology the root has them all."""
        return self.spec.fanout if self.spec.topology == "tree" else len(self.positions)

    @cached_property
    def _position_of(self) -> dict[str, int]:
        return {task: position for position, task in enumerate(self.positions)}

    @cached_property
    def parents(self) -> dict[str, str]:
        """The parent of each task but the root, in an order that puts a task after its parent."""
        positions = self.positions
        if not self.layout:
            return {task: positions[i // self.fanout] for i, task in enumerate(positions[1:])}
        stands_for, parents = {self.spec.root: positions[0]}, {}
        for edge in self.layout:
            stands_for[edge.child] = stands_for[edge.parent]
            if edge.child in self._position_of:
                parents[edge.child], stands_for[edge.child] = stands_for[edge.parent], edge.child
        return parents | {task: positions[0] for task in positions[1:] if task not in parents}

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {}
        for task, parent in self.parents.items():
            children.setdefault(parent, []).append(task)
        return children

    def role(self, task: str) -> str:
        """Return whether the task is a "sender" or a "receiver" of this operator."""
        root_sends = self.spec.kind in ("broadcast", "scatter")
        return "sender" if (task == self.spec.root) == root_sends else "receiver"

    def parent(self, task: str) -> str | None:
        """Return the task's parent, or None for the root and for the children of an absent root."""
        return self.parents.get(task) or None

    def children(self, task: str) -> tuple[str, ...]:
        """Return the task's children."""
        return tuple(self._children.get(task, ()))

    def plan(self, left: Collection[str], joined: Iterable[str]) -> Rearrangement:
        """Return the moves that take out the tasks that left and add those that joined."""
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
        """Return the topology that results from these moves."""
        positions = [*self.positions, *[VACANT] * len(change.moves)][: change.size]
        for move in change.moves:
            positions[move.position] = move.task
        return replace(self, positions=tuple(positions))
