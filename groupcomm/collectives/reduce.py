"""allreduce, reduce and reduce_scatter: their arguments, and what the engine cannot fold itself."""

import math
import operator
from numbers import Real
from typing import Any

from groupcomm.algorithms.schedule import even_counts
from groupcomm.algorithms.trees import Tree
from groupcomm.collectives.call import Attempt, NativeCall
from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.function_reduce import Function, fold_up, hand_down
from groupcomm.collectives.planner import Planner
from groupcomm.config.job import OPS
from groupcomm.config.names import check_choice
from groupcomm.errors import ArgumentError
from groupcomm.native import native
from groupcomm.values import shares
from groupcomm.values.operands import Operands
from groupcomm.values.tree import tree_map

_INTEGER_FOLDS: dict[str, Function] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class ReduceCall(NativeCall):
    """An allreduce or a reduce. Python handles a function as `op`, and integers beyond 64 bits."""

    root_contributes = True

    def __init__(self, operation: Operation, task: str) -> None:
        super().__init__(operation, task)
        self.value, self.op = operation.value, operation.argument
        if operation.weight is not None:
            operation.weight = read_weight(operation.weight, self.op)
        if callable(self.op):
            native.describe(self.value)
            shape, op = "any value", getattr(self.op, "__name__", type(self.op).__name__)
        else:
            op = check_choice("op", self.op, OPS)
            self.operands = Operands(self.value, op, weighted=operation.weight is not None)
            shape = self.operands.layout.text
        weighted = "" if operation.weight is None else ", weighted"
        where = f", {self.root}" if self.root else ""
        self.signature = f"{self.name}({shape}, op={op}{weighted}{where})"
        self._result: Any = None
        self._integers: dict[int, Any] = {}  # results by leaf, where Python has folded them

    def attempt(self, planner: Planner) -> Attempt:
        self._integers = {}
        if callable(self.op):
            yield from self._fold_with_function(planner)
            return
        yield from self.reduce_arrays(planner)
        if self.operation.overflowed:
            yield from self.fold_integers(planner)

    def reduce_arrays(self, planner: Planner) -> Attempt:
        """Run the engine's operation."""
        return super().attempt(planner)

    def fold_integers(self, planner: Planner) -> Attempt:
        """Fold the value's Python integers exactly."""
        layout, pairwise = self.operands.layout, _INTEGER_FOLDS[self.op]
        indexes = [index for index in layout.order if layout.leaves[index].flavour == "integer"]
        if indexes:
            own = [self.operands.arrays[index] for index in indexes]
            totals = yield from self._fold(planner, own, lambda a, b: list(map(pairwise, a, b)))
            count = planner.size - (not self.root_contributes)
            totals = [total / count if self.op == "mean" else total for total in totals or ()]
            self._integers = dict(zip(indexes, totals, strict=False))

    def _fold_with_function(self, planner: Planner) -> Attempt:
        self._result = yield from self._fold(planner, self.value, self.op)
        self._delivery, out = None, self.operation.given_out
        if out is not None and (not self.root or self.root.task == planner.task):
            alone = planner.cached("alone", lambda: Tree("copy", [planner.rank], {}))
            program = planner.broadcast(alone, copy_at_root=True)
            self._delivery = planner.step(
                Kind.BROADCAST, self._result, program, out=self.operation.out, inputs=self.value
            )
            self._delivery.given_out = out
            yield self._delivery

    def _fold(self, planner: Planner, value: Any, function: Function) -> Attempt:
        route = self.route(planner)
        tree = planner.configured_tree(route) or planner.fitted_tree(route, 0)
        tree = tree or planner.named_tree("binomial", route)
        contributes = self.root_contributes
        result = yield from fold_up(planner, tree, value, function, root_contributes=contributes)
        return result if self.root else (yield from hand_down(planner, planner.tree(0, 0), result))

    def finish(self) -> Any:
        if callable(self.op):
            return self._delivery.finish() if self._delivery else self._result
        result = super().finish()
        if not self._integers:
            return result
        indexes = iter(range(len(self.operands.arrays)))
        return tree_map(result, lambda leaf: self._integers.get(next(indexes), leaf))


def read_weight(weight: Any, op: Any) -> float:
    """Return a `weight` argument as a number."""
    if op not in ("sum", "mean"):
        raise ArgumentError(f"weight= goes with op='sum' or op='mean', not with {op!r:.200}")
    if getattr(weight, "shape", None) == ():
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ArgumentError(f"weight must be a finite number, 0 or more, not {weight!r:.200}")
    return float(weight)


class ReduceScatter(ReduceCall):
    """The engine folds one array share by share. Any other value is allreduced, and then cut."""

    def __init__(self, operation: Operation, task: str) -> None:
        shares.length(operation.value)
        super().__init__(operation, task)
        self._one_array = not callable(self.op) and hasattr(self.value, "shape")
        if operation.out is not None and not self._one_array:
            raise ArgumentError("reduce_scatter takes out= only for one array and a built-in op")

    def attempt(self, planner: Planner) -> Attempt:
        self._rank, self._size = planner.rank, planner.size
        if not self._one_array:
            self.operation = planner.step(Kind.ALLREDUCE, self.value, argument=self.op)
        return super().attempt(planner)

    def finish(self) -> Any:
        whole = super().finish()
        if self._one_array:
            return whole
        return shares.cut(whole, even_counts(shares.length(whole), self._size))[self._rank]
