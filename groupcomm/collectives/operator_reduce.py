"""The reduce of a configured operator, whose data keeps to the operator's edges."""

from typing import Any

from groupcomm.collectives.call import Abort, Attempt
from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.function_reduce import hand_down
from groupcomm.collectives.planner import Planner, Root
from groupcomm.collectives.program import Program
from groupcomm.collectives.reduce import ReduceCall
from groupcomm.errors import ArgumentError
from groupcomm.values.kernels import ELEMENTS
from groupcomm.values.operands import Operands
from groupcomm.values.serialization import SerializedValue, build, segments_of

NO_VALUE: Any = type("NoValue", (), {"__repr__": lambda self: "<no value>"})()


class OperatorReduce(ReduceCall):
    """A reduce whose root may give no value, and so first receives the shape from the others."""

    root: Root

    def __init__(self, operation: Operation, task: str) -> None:
        self._gives = operation.value is not NO_VALUE
        if operation.weight is not None and not self._gives:
            raise ArgumentError("weight= weighs the root's own value, and none was given")
        operation.value = operation.value if self._gives else 0
        super().__init__(operation, task)
        self.signature, self._weight = f"reduce({self.root})", operation.weight
        self._offer: tuple[str, bytes, float | None] | None = None
        if self._gives and callable(self.op):
            self._offer = ("", b"", None)
        elif self._gives:
            text = Operands(self.value, self.op, weighted=False).layout.text
            self._offer = (text, SerializedValue(self.value).description, self._weight)

    def attempt(self, planner: Planner) -> Attempt:
        yield (gather := planner.step(Kind.GATHER, self._offer, root=self.root_key(planner)))
        offers = gather.finish()
        terms = offers and self._read_offers(planner, offers)
        star = planner.star(self.route(planner))
        self.root_contributes, self._total = yield from hand_down(planner, star, terms)
        yield from super().attempt(planner)

    def _read_offers(self, planner: Planner, offers: list[Any]) -> tuple[bool, float | None]:
        given = {name: o for name, o in zip(planner.view.names, offers, strict=True) if o}
        if not given:
            raise Abort("membership", [], ["the reduce has no senders"])
        texts, descriptions, weights = zip(*given.values(), strict=True)
        if len(set(texts)) > 1:
            raise Abort("mismatch", given, [f"reduce({text}, {self.root})" for text in texts])
        if not self._gives and not callable(self.op):
            segments = segments_of(descriptions[0])
            self.value = build(descriptions[0], segments, [s.allocate() for s in segments])
        if all(weight is None for weight in weights):
            return self._gives, None
        return self._gives, sum(1.0 if weight is None else weight for weight in weights)

    def reduce_arrays(self, planner: Planner) -> Attempt:
        def program(_: int, route: int, size_class: int, halves: int) -> Program:
            tree = planner.reduce_tree(route, 1 << size_class >> 1, one_fold=bool(halves))
            planner.engine.picks[Kind.REDUCE] = tree.name
            return planner.reduce(tree, root_contributes=self.root_contributes)

        weight = None if self._total is None else 1.0 if self._weight is None else self._weight
        self.operands = Operands(self.value, self.op, weighted=weight is not None)
        self.operation = planner.step(
            Kind.REDUCE,
            self.value,
            argument=self.op,
            weight=weight,
            total_weight=self._total,
            programs=program,
            deferred=1 << len(ELEMENTS),  # Python's integers, which the engine would allreduce
        )
        yield from super().reduce_arrays(planner)
        yield from self.fold_integers(planner)
