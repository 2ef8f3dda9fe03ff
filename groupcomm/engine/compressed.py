"""An allreduce that sends floats in a lossy code.

Each task sums one share of everyone's coded values and codes the sum. All, that task too, then
decode the same bytes. So they get the same bits, and in a group of any size a value is coded twice.
"""

from typing import Any

import numpy as np

from groupcomm.algorithms import moves
from groupcomm.algorithms.schedule import INPUT, Block, Schedule
from groupcomm.core.messages import View
from groupcomm.core.names import check_choice
from groupcomm.engine.call import Attempt
from groupcomm.engine.program import Arithmetic, Program, Run, Span, lay_out
from groupcomm.engine.reducing import Allreduce
from groupcomm.engine.routes import INPUT_BUFFER, RESULT_BUFFER, Routes
from groupcomm.errors import ArgumentError
from groupcomm.values.compression import BLOCK, CODES
from groupcomm.values.kernels import HALVES, narrow, widen
from groupcomm.values.leaves import Array, raw
from groupcomm.values.packing import Segment

_PIECE_BLOCKS = 1024  # few enough that coding stays in the cache


class CompressedAllreduce(Allreduce):
    def __init__(
        self, view: View, task: str, value: Any, out: Any, op: Any, weight: Any, compress: Any
    ) -> None:
        self._code = CODES[check_choice("compress", compress, CODES)]
        if op not in ("sum", "mean"):
            raise ArgumentError(f"compress= goes with op='sum' or op='mean', not with {op!r:.200}")
        super().__init__(view, task, value, out, op, weight)
        self.signature = f"{self.signature[:-1]}, compress={compress})"
        self._elements = ("float32", "float64", *(HALVES if compress == "int8" else ()))

    def _reduce_segment(
        self, routes: Routes, segment: Segment, arithmetic: Arithmetic, source: Array, result: Array
    ) -> Attempt:
        element = arithmetic.element
        if element not in self._elements or routes.size == 1:
            yield from super()._reduce_segment(routes, segment, arithmetic, source, result)
            return
        routes.picks[self.kind] = "compressed"
        step = -(-_PIECE_BLOCKS // routes.size) * routes.size * BLOCK * segment.dtype.itemsize
        for start in range(0, segment.nbytes, step):
            values = widen(raw(source)[start : start + step], element)
            target = raw(result)[start : start + step]
            padded = np.zeros(
                -(-len(values) // (routes.size * BLOCK)) * routes.size * BLOCK, np.float32
            )
            padded[: len(values)] = values
            yield from self._reduce_piece(routes, padded, mean=arithmetic.fold == "mean")
            total = padded[: len(values)]
            target[:] = narrow(total.astype(np.float64) if element == "float64" else total, element)

    def _reduce_piece(self, routes: Routes, values: Array, *, mean: bool) -> Attempt:
        code, size = self._code, routes.size
        outgoing = code.encode(values)
        incoming, share_bytes = np.empty_like(outgoing), len(outgoing) // size
        yield Run(_program(routes, "alltoall", share_bytes), (incoming, outgoing))
        shares = code.decode(incoming).reshape(size, -1)
        with np.errstate(all="ignore"):
            total = (shares / np.float32(size) if mean else shares).sum(axis=0)
        yield Run(_program(routes, "allgather", share_bytes), (incoming, code.encode(total)))
        values[:] = code.decode(incoming)


def _program(routes: Routes, kind: str, share_bytes: int) -> Program:
    def span_of(block: Block) -> Span:
        offset = block.key % routes.size * share_bytes
        if block.space == INPUT:
            return Span(INPUT_BUFFER, offset if kind == "alltoall" else 0, share_bytes)
        return Span(RESULT_BUFFER, offset, share_bytes)

    def make() -> Program:
        plan = moves.alltoall if kind == "alltoall" else moves.allgather_direct
        schedule: Schedule = plan(routes.rank, routes.size)
        return Program(lay_out(schedule, span_of, routes.slice_bytes))

    return routes.cached(("coded", kind, share_bytes), make)
