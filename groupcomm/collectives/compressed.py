"""An allreduce that sends floats with lossy compression.

Each task sums one share of everyone's coded values and codes the sum. All, that task too, then
decode the same bytes. So they get the same bits, and in a group of any size a value is coded twice.

Across regions, each side of the slow links first sums its own values exactly, and only the sides'
gateways take shares.
"""

from typing import Any

import numpy as np

from groupcomm.algorithms import moves, regional
from groupcomm.collectives.call import Attempt
from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.planner import Planner
from groupcomm.collectives.reduce import ReduceCall
from groupcomm.config.names import check_choice
from groupcomm.errors import ArgumentError
from groupcomm.values.compression import BLOCK, CODES
from groupcomm.values.kernels import ELEMENTS, HALVES, narrow, widen
from groupcomm.values.leaves import NO_BYTES, Array, raw

_PIECE_BLOCKS = 4096  # 4 MiB of floats: in shorter bursts, TCP does not find the link's rate


class CompressedAllreduce(ReduceCall):
    """The engine packs and weights the floats, and Python compresses and sums them."""

    def __init__(self, operation: Operation, task: str, compress: Any) -> None:
        self._code, op = CODES[check_choice("compress", compress, CODES)], operation.argument
        if op not in ("sum", "mean"):
            raise ArgumentError(f"compress= goes with op='sum' or op='mean', not with {op!r:.200}")
        super().__init__(operation, task)
        self.signature = f"{self.signature[:-1]}, compress={compress})"
        self._elements = ("float32", "float64", *(HALVES if compress == "int8" else ()))
        operation.whole = False

    def reduce_arrays(self, planner: Planner) -> Attempt:
        coded = self._elements if planner.size > 1 else ()
        self.operation.deferred = sum(1 << ELEMENTS.index(element) for element in coded)
        yield self.operation
        for element, source, result in self.operation.deferred_segments():
            planner.engine.picks[Kind.ALLREDUCE] = "compressed"
            yield from self._reduce_segment(planner, ELEMENTS[element], source, result)

    def _reduce_segment(
        self, planner: Planner, element: str, source: Array, result: Array
    ) -> Attempt:
        sides = planner.cached("sides", lambda: regional.sides(planner.placement.regions))
        shares = len(sides) or planner.size
        unit, itemsize = shares * BLOCK, 2 if element in HALVES else np.dtype(element).itemsize
        piece = -(-_PIECE_BLOCKS // shares) * unit
        workspace = planner.cached("coding", lambda: np.empty((4, piece), np.float32))
        for start in range(0, len(source), piece * itemsize):
            values = widen(source[start : start + piece * itemsize], element)
            target = result[start : start + piece * itemsize]
            padded, *buffers = workspace[:, : -(-len(values) // unit) * unit]
            total = padded[: len(values)]
            total[:], padded[len(values) :] = values, 0
            if sides:
                yield from self._reduce_across(planner, sides, padded, buffers)
            else:
                yield from self._reduce_piece(planner, padded, buffers)
            if element in HALVES:
                target[:] = narrow(total, element)
            else:
                target.view(element)[:] = total

    def _reduce_piece(self, planner: Planner, values: Array, buffers: list[Array]) -> Attempt:
        code, rank, size = self._code, planner.rank, planner.size
        share = len(values) // size
        share_bytes = share // BLOCK * code.bytes_per_block
        spare, outgoing, incoming = buffers[0], *(raw(b)[: size * share_bytes] for b in buffers[1:])
        rows = incoming.reshape(size, -1)
        in_turns = planner.compile("coded", 0, lambda: moves.alltoall(rank, size, in_turns=True))
        ring = planner.compile(
            "coded", 1, lambda: moves.allgather_ring(rank, planner.placement.ranks)
        )
        code.encode(values, outgoing, spare)
        yield (step := planner.step(Kind.ALLTOALL, outgoing.reshape(size, -1), in_turns, out=rows))
        step.finish()
        code.decode(incoming, values)
        with np.errstate(all="ignore"):
            if self.op == "mean" and self.operation.weight is None:
                values /= size
            total = values.reshape(size, share).sum(axis=0, out=spare[:share])
        code.encode(total, outgoing[:share_bytes], values[:share])
        yield (step := planner.step(Kind.ALLGATHER, outgoing[:share_bytes], ring, out=rows))
        step.finish()
        code.decode(incoming, values)

    def _reduce_across(
        self,
        planner: Planner,
        sides: list[regional.RegionHosts],
        values: Array,
        buffers: list[Array],
    ) -> Attempt:
        code, rank, count = self._code, planner.rank, len(sides)
        gateways = sorted(side.hosts[0][0] for side in sides)
        own = next(side for side in sides if any(rank in host for host in side.hosts))
        chain = planner.cached("own side", lambda: regional.inner_tree(own, fanout=1))
        sums, spare, coded = buffers[0], buffers[1], raw(buffers[2])
        coded = coded[: len(values) // BLOCK * code.bytes_per_block]
        if self.op == "mean" and self.operation.weight is None:
            with np.errstate(all="ignore"):
                values /= planner.size
        up = planner.reduce(chain)
        step = planner.step(Kind.REDUCE, values, up, argument="sum", root=chain.root, out=sums)
        yield step
        step.finish()
        mine = NO_BYTES
        if rank in gateways:
            code.encode(sums, coded, spare)
            rows = dict(zip(gateways, coded.reshape(count, -1), strict=True))
            shares = [rows.get(peer, NO_BYTES) for peer in range(planner.size)]
            among = planner.compile(
                "coded", 2, lambda: moves.alltoall_among(rank, planner.size, gateways)
            )
            yield (step := planner.step(Kind.ALLTOALL, shares, among))
            code.decode(np.concatenate(step.finish()), values)
            share, mine = len(values) // count, coded[: len(coded) // count]
            with np.errstate(all="ignore"):
                total = values.reshape(count, share).sum(axis=0, out=sums[:share])
            code.encode(total, mine, spare[:share])
        yield (step := planner.step(Kind.ALLGATHER, mine))
        gathered = step.finish()
        code.decode(np.concatenate([gathered[gateway] for gateway in gateways]), values)
