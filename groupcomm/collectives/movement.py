"""The calls that only move values: broadcast, scatter, gather, allgather and alltoall."""

import operator
from collections.abc import Mapping
from typing import Any

from groupcomm.algorithms.schedule import even_counts
from groupcomm.collectives.call import Abort, Attempt, NativeCall, read_order
from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.planner import Planner, Root
from groupcomm.errors import ArgumentError
from groupcomm.protocol.messages import View
from groupcomm.values import shares
from groupcomm.values.tree import OutMismatch


class MoveCall(NativeCall):
    """A call whose receivers learn the values' shapes from the senders."""

    def attempt(self, planner: Planner) -> Attempt:
        try:
            yield from super().attempt(planner)
        except OutMismatch as unfit:
            root = self.root
            if not root or root.task == planner.task or self.operation.kind == Kind.GATHER:
                raise
            tasks = root.task, planner.task
            raise Abort("mismatch", tasks, [unfit.result, unfit.out]) from unfit


class Scatter(MoveCall):
    """A scatter. Its argument is None, or `counts` and `order`. Each view has new shares."""

    root: Root

    def __init__(self, operation: Operation, task: str) -> None:
        super().__init__(operation, task)
        self._order: list[str] | None = None
        self._counts: list[int] | None = None
        if task != self.root.task:
            return
        counts, order = operation.argument or (None, None)
        self._length = shares.length(operation.value)
        if order is not None:
            self._order = read_order(operation.entry, order)
            if self.root.operator and task in self._order:
                raise ArgumentError(f"order names the root {task}, which takes no share")
        if counts is not None:
            self._order = self._takers(operation.entry) if self._order is None else self._order
            self._counts = _read_counts(counts, len(self._order), self._length)
        if self._order == [] and self._length:
            raise ArgumentError("order is empty, so the items would go to nobody")

    def _takers(self, view: View) -> list[str]:
        return [name for name in view.names if not (self.root.operator and name == self.root.task)]

    def attempt(self, planner: Planner) -> Attempt:
        if planner.task == self.root.task:
            order = self._takers(planner.view) if self._order is None else self._order
            if gone := [name for name in order if name not in planner.view.ranks]:
                raise Abort("membership", gone, ["counts or order give them a share"])
            if self._length and not order:
                raise Abort("membership", [], ["the scatter has no receivers"])
            counts = self._counts or even_counts(self._length, len(order) or 1)
            *parts, nothing = shares.cut(self.operation.value, [*counts, 0])
            share_of = dict(zip(order, parts, strict=False))
            self.operation.shares = [share_of.get(name, nothing) for name in planner.view.names]
        yield from super().attempt(planner)


def _read_counts(counts: Any, takers: int, total: int) -> list[int]:
    try:
        numbers = [operator.index(count) for count in counts]
    except TypeError:
        raise ArgumentError(f"counts must list whole numbers, not {counts!r:.200}") from None
    if len(numbers) != takers or sum(numbers) != total or min(numbers, default=0) < 0:
        raise ArgumentError(
            f"counts must have one entry, 0 or more, for each of {takers} tasks, "
            f"and add up to the {total} items, not {numbers!r:.200}"
        )
    return numbers


class Gather(MoveCall):
    """A gather. On an operator's root, which gives no value, its argument holds the `order`."""

    root: Root

    def __init__(self, operation: Operation, task: str) -> None:
        super().__init__(operation, task)
        self._arranges = operation.argument is not None
        (order,), operation.argument = operation.argument or (None,), None
        self._order = None if order is None else read_order(operation.entry, order)

    def attempt(self, planner: Planner) -> Attempt:
        self._names = planner.view.names
        return super().attempt(planner)

    def finish(self) -> Any:
        values = super().finish()
        if not self._arranges:
            return values
        by_name = dict(zip(self._names, values, strict=True))
        del by_name[self.root.task]
        return [by_name.get(name) for name in (by_name if self._order is None else self._order)]


class Alltoall(MoveCall):
    """An alltoall. It has one value for each rank, and so cannot heal."""

    def __init__(self, operation: Operation, task: str) -> None:
        super().__init__(operation, task)
        values, size = operation.value, len(operation.entry.names)
        if isinstance(values, Mapping | str | bytes) or shares.length(values) != size:
            raise ArgumentError(f"alltoall takes a list of {size} values, one for each rank")
        operation.shares = [values[rank] for rank in range(size)]

    def attempt(self, planner: Planner) -> Attempt:
        if gone := [name for name in self.operation.entry.names if name not in planner.view.ranks]:
            raise Abort("membership", gone, ["alltoall has a value for each rank"])
        yield from super().attempt(planner)
