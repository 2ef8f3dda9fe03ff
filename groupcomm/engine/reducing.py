"""The calls that fold values: allreduce, reduce, reduce_scatter and barrier."""

import math
from collections.abc import Generator
from numbers import Real
from typing import Any

import numpy as np

from groupcomm.algorithms import reductions
from groupcomm.algorithms.schedule import even_counts
from groupcomm.algorithms.trees import Tree
from groupcomm.core.job import OPS
from groupcomm.core.messages import View
from groupcomm.core.names import check_choice
from groupcomm.engine.call import Abort, Attempt, Call, Repeat, RootedCall, read_root
from groupcomm.engine.folding import INTEGER_FOLDS, Function, fold_up, hand_down
from groupcomm.engine.mover import move
from groupcomm.engine.moving import gather_route
from groupcomm.engine.program import (
    NO_ARITHMETIC,
    Arithmetic,
    Fold,
    Pass,
    Program,
    Round,
    Run,
    Span,
)
from groupcomm.engine.routes import RESULT_BUFFER, Routes
from groupcomm.errors import ArgumentError
from groupcomm.values import shares
from groupcomm.values.destination import Destination, match
from groupcomm.values.kernels import HALVES, rescale
from groupcomm.values.leaves import Array, dtype_name, raw
from groupcomm.values.operands import Operands
from groupcomm.values.packing import Segment, unpack
from groupcomm.values.parcel import Parcel, build, segments_of

NO_VALUE: Any = type("NoValue", (), {"__repr__": lambda self: "<no value>"})()
_NOTHING = np.empty(0, np.uint8)
_KEPT_BUFFER = 2


class ReducingCall(Call):
    """Subclasses say where the result goes, with `_program` and `_fold`."""

    _gets_result = True

    def __init__(self, value: Any, out: Any, op: Any, weight: Any, where: str = "") -> None:
        self._value, self._out, self._op = value, out, op
        self._weight = None if weight is None else read_weight(weight, op)
        self._function: Function | None = op if callable(op) else None
        self._result: Any = None
        self._integers: list[Any] = []
        if self._function:
            Parcel(value)
            self._shape = "any value"
            op = getattr(op, "__name__", type(op).__name__)
        else:
            check_choice("op", op, OPS)
            self._read_operands(value)
            self._shape = self._operands.layout.text
        weighted = ", weighted" if weight is not None else ""
        self.signature = f"{self.kind}({self._shape}, op={op}{weighted}{where})"

    def _read_operands(self, value: Any) -> None:
        self._operands = Operands(value, self._op, weighted=self._weight is not None)
        self._targets: list[Array] | None = None
        if self._out is not None and self._gets_result:
            self._targets = self._operands.targets(self._out)

    def _program(self, routes: Routes, segment: Segment, arithmetic: Arithmetic) -> Program:
        raise NotImplementedError

    def _fold(self, routes: Routes, value: Any, function: Function) -> Generator[Run, None, Any]:
        raise NotImplementedError

    def attempt(self, routes: Routes) -> Attempt:
        total, self.shortcut = 0.0, None
        if self._weight is not None:
            weights = np.array([self._weight, 0.0])
            _, program = routes.allreduce(1, 8, Arithmetic("float64", "sum"))
            yield Run(program, (weights[1:], weights[:1]))
            total = float(weights[1])
        yield from self._reduce(routes, routes.size, total)

    def _reduce(self, routes: Routes, contributors: int, total_weight: float) -> Attempt:
        if self._function:
            self._result = yield from self._fold(routes, self._value, self._function)
            if self._out is not None and self._gets_result:
                self._pairs = list(match(self._out, self._result))
            return
        operands, layout = self._operands, self._operands.layout
        fold, factor, divisor = self._op, self._weight, 1.0
        if factor is not None and fold == "mean":
            if not 0 < total_weight < math.inf:
                raise ArgumentError(f"the weights of a mean add up to {total_weight}")
            # Dividing by a power of two is exact, and keeps the sum within range.
            divisor, exponent = math.frexp(total_weight)
            fold, factor = "sum", math.ldexp(factor, -exponent)
        self._buffers = self._result_buffers(routes)
        for segment, buffer in zip(layout.segments, self._buffers, strict=True):
            source = self._contribution(segment, buffer, factor)
            arithmetic = Arithmetic(dtype_name(segment.dtype), fold, contributors)
            yield from self._reduce_segment(routes, segment, arithmetic, source, buffer)
            if divisor != 1:
                rescale(buffer, 1.0, divisor)
        if layout.integers:
            pairwise = INTEGER_FOLDS[self._op]
            own = [operands.arrays[index] for index in layout.integers]
            totals = yield from self._fold(routes, own, lambda a, b: list(map(pairwise, a, b)))
            self._integers = [t / contributors if self._op == "mean" else t for t in totals or ()]

    def _reduce_segment(
        self, routes: Routes, segment: Segment, arithmetic: Arithmetic, source: Array, result: Array
    ) -> Attempt:
        self._last_program = self._program(routes, segment, arithmetic)
        yield Run(self._last_program, (raw(result), raw(source)))

    def _result_buffers(self, routes: Routes) -> list[Array]:
        segments = self._operands.layout.segments
        if not self._gets_result:
            return [_NOTHING] * len(segments)
        if self._targets is None:
            return [segment.allocate() for segment in segments]
        routes.staging.rewind()
        self._destination = Destination(
            self._targets, segments, self._operands.arrays, routes.staging
        )
        return self._destination.buffers

    def _contribution(self, segment: Segment, result: Array, factor: float | None) -> Array:
        """The input if it can be sent as it is. Else it is prepared where the result will go."""
        arrays = self._operands.arrays
        if factor is None and (ready := segment.ready(arrays)) is not None:
            return ready
        buffer = segment.fill(result if self._gets_result else segment.allocate(), arrays)
        if factor == 0:
            raw(buffer)[:] = 0  # even a NaN, such as the mean of an empty batch
        elif factor is not None:
            rescale(buffer, factor)
        return buffer

    def finish(self) -> Any:
        if not self._gets_result:
            return None
        if self._function and self._out is not None:
            for target, array in self._pairs:
                target[...] = array
            return self._out
        if self._function:
            return self._result
        if self._targets is not None:
            self._destination.deliver()
            return self._out
        layout = self._operands.layout
        parts = unpack(layout.segments, self._buffers)
        parts.update(zip(layout.integers, self._integers, strict=True))
        return self._operands.result(parts)

    def repeat(self, routes: Routes) -> Repeat | None:
        value = self._value
        if self._function or self._weight is not None or type(value) is not np.ndarray:
            return None
        if self._operands.layout.segments[0].dtype != value.dtype:
            return None
        repeat = Repeat(self._last_program, pick=routes.picks[self.kind])
        if self._gets_result:
            repeat.shape, repeat.dtype = self._buffers[0].shape, value.dtype
        if closing := self.closing(routes):
            ending = closing.parts
        else:
            repeat.extra = repeat.kept = routes.kept[: value.nbytes]
            keep = Fold(
                Span(_KEPT_BUFFER, 0, value.nbytes),
                (Span(RESULT_BUFFER, 0, value.nbytes),),
                (1,),
                1,
            )
            ending = (Pass([Round([], [keep])], routes.shortcut_bytes, 1, NO_ARITHMETIC),)
        repeat.program = Program(*self._last_program.parts, *ending, exclusive=True)
        return repeat


def read_weight(weight: Any, op: Any) -> float:
    if op not in ("sum", "mean"):
        raise ArgumentError(f"weight= goes with op='sum' or op='mean', not with {op!r:.200}")
    if getattr(weight, "shape", None) == ():
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ArgumentError(f"weight must be a finite number, 0 or more, not {weight!r:.200}")
    return float(weight)


class Allreduce(ReducingCall):
    kind = "allreduce"

    def __init__(
        self, view: View, task: str, value: Any, out: Any, op: Any, weight: Any = None
    ) -> None:
        super().__init__(value, out, op, weight)

    def _program(self, routes: Routes, segment: Segment, arithmetic: Arithmetic) -> Program:
        routes.picks[self.kind], program = routes.allreduce(
            segment.length, segment.dtype.itemsize, arithmetic
        )
        layout = self._operands.layout
        simple = len(layout.segments) == 1 and not layout.integers and self._weight is None
        small = segment.nbytes <= routes.shortcut_bytes
        self.shortcut = raw(self._buffers[0]) if simple and small else None
        return program

    def _fold(self, routes: Routes, value: Any, function: Function) -> Generator[Run, None, Any]:
        result = yield from fold_up(routes, routes.named_tree("binomial", 0), value, function)
        return (yield from hand_down(routes, routes.tree(0, 0), result))


class Reduce(ReducingCall, RootedCall):
    kind = "reduce"
    _root_contributes = True

    def __init__(
        self,
        view: View,
        task: str,
        value: Any,
        out: Any,
        arguments: tuple[Any, Any],
        weight: Any = None,
    ) -> None:
        op, root = arguments
        self.root = read_root(view, root)
        self._gets_result = task == self.root.task
        super().__init__(value, out, op, weight, f", {self.root}")

    def attempt(self, routes: Routes) -> Attempt:
        self.root.rank(routes)
        return super().attempt(routes)

    def _tree(self, routes: Routes, nbytes: int, element: str = "") -> Tree:
        return self.root.star(routes) if element in HALVES else self.root.tree(routes, nbytes)

    def _program(self, routes: Routes, segment: Segment, arithmetic: Arithmetic) -> Program:
        tree = self._tree(routes, segment.nbytes, arithmetic.element)
        routes.picks[self.kind] = tree.name
        return routes.reduce(tree, segment.nbytes, arithmetic)

    def _fold(self, routes: Routes, value: Any, function: Function) -> Generator[Run, None, Any]:
        tree = self.root.configured_tree(routes) or routes.named_tree(
            "binomial", self.root.rank(routes)
        )
        return fold_up(routes, tree, value, function, root_contributes=self._root_contributes)


class OperatorReduce(Reduce):
    """The root may give nothing, and so not know the shape: it first hears what will come."""

    def __init__(
        self,
        view: View,
        task: str,
        value: Any,
        out: Any,
        arguments: tuple[Any, Any],
        weight: Any = None,
    ) -> None:
        self._gives = value is not NO_VALUE
        super().__init__(view, task, value if self._gives else 0, None, arguments, weight)
        self._given_weight = self._weight
        self.signature = f"reduce({self.root})"
        self._offer: tuple[str, bytes, float | None] | None = None
        if self._gives and self._function:
            self._offer = ("", b"", None)
        elif self._gives:
            text = Operands(value, self._op, weighted=False).layout.text
            self._offer = (text, Parcel(value).description, self._weight)

    def attempt(self, routes: Routes) -> Attempt:
        tree = self.root.star(routes)
        offers = yield from move(routes, gather_route(routes, tree), {routes.rank: self._offer})
        terms = self._read_offers(routes, offers) if self._gets_result else None
        self._root_contributes, total_weight = yield from hand_down(routes, tree, terms)
        if not self._function:
            own = 1.0 if self._given_weight is None else self._given_weight
            self._weight = None if total_weight is None else own
            self._read_operands(self._value)
        yield from self._reduce(routes, routes.size - (not self._root_contributes), total_weight)

    def _read_offers(self, routes: Routes, offers: dict[int, Any]) -> tuple[bool, float | None]:
        given = {routes.view.names[rank]: offer for rank, offer in offers.items() if offer}
        if not given:
            raise Abort("membership", [], ["the reduce has no senders"])
        texts, descriptions, weights = zip(*given.values(), strict=True)
        if len(set(texts)) > 1:
            raise Abort("mismatch", given, [f"reduce({text}, {self.root})" for text in texts])
        if not self._gives and not self._function:
            segments = segments_of(descriptions[0])
            self._value = build(
                descriptions[0], segments, [segment.allocate() for segment in segments]
            )
        if all(weight is None for weight in weights):
            return self._gives, None
        return self._gives, sum(1.0 if weight is None else weight for weight in weights)

    def _contribution(self, segment: Segment, result: Array, factor: float | None) -> Array:
        return super()._contribution(segment, result, factor) if self._gives else _NOTHING

    def repeat(self, routes: Routes) -> None:
        return None


class ReduceScatter(Allreduce):
    """One array is folded share by share. Any other value is allreduced, and then cut."""

    kind = "reduce_scatter"

    def __init__(self, view: View, task: str, value: Any, out: Any, op: Any) -> None:
        self._length = shares.length(value)
        super().__init__(view, task, value, None, op)
        self._share_out = out
        self._one_array = not self._function and hasattr(value, "shape")
        if out is not None and not self._one_array:
            raise ArgumentError("reduce_scatter takes out= only for one array and a built-in op")

    def attempt(self, routes: Routes) -> Attempt:
        self._counts, self._rank = even_counts(self._length, routes.size), routes.rank
        if not self._one_array:
            yield from super().attempt(routes)
            return
        whole, (segment,) = self._operands, self._operands.layout.segments
        share = Operands(
            shares.cut(self._value, self._counts)[self._rank], self._op, weighted=False
        )
        routes.staging.rewind()
        if self._share_out is None:
            self._buffers = [share.layout.segments[0].allocate()]
        else:
            targets = share.targets(self._share_out)
            self._destination = Destination(
                targets, share.layout.segments, whole.arrays, routes.staging
            )
            self._buffers = self._destination.buffers
        row_bytes = segment.nbytes // (self._length or 1)
        arithmetic = Arithmetic(dtype_name(segment.dtype), self._op, routes.size)

        def make() -> Program:
            schedule = reductions.reduce_scatter(routes.rank, routes.size)
            lengths = [count * row_bytes for count in self._counts]
            return routes.fold_program(schedule, lengths, arithmetic, own_block=True)

        self._last_program = routes.cached((self.kind, self._length, row_bytes, arithmetic), make)
        routes.picks[self.kind] = "direct"
        yield Run(self._last_program, (raw(self._buffers[0]), raw(segment.packed(whole.arrays))))

    def finish(self) -> Any:
        if not self._one_array:
            whole = super().finish()
            return shares.cut(whole, even_counts(shares.length(whole), len(self._counts)))[
                self._rank
            ]
        if self._share_out is None:
            return self._operands.result({0: self._buffers[0]})
        self._destination.deliver()
        return self._share_out


class Barrier(Call):
    kind = "barrier"
    signature = "barrier()"

    def __init__(self, *_: object) -> None:
        pass

    def attempt(self, routes: Routes) -> Attempt:
        yield from ()

    def repeat(self, routes: Routes) -> Repeat:
        return Repeat(routes.closing())
