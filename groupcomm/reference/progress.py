"""Runs a program over a task's links, one round of one slice at a time."""

import select
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, product

import numpy as np

from groupcomm.collectives.engine import Status
from groupcomm.collectives.links import LinkFault
from groupcomm.collectives.program import Instruction, Opcode
from groupcomm.reference.link import Link, Transfer
from groupcomm.values.leaves import Array

INPUT, OUTPUT, SCRATCH = range(3)
Steps = Iterator[Status]  # yields whenever it must wait, or has done a share of the work
Kernel = Callable[
    [Array, list[Array], list[float], float], None
]  # target, sources, scales, divisor


class Program:
    """One task's part in a collective, as collectives/program.py compiles it."""

    def __init__(
        self,
        name: str,
        code: list[Instruction],
        blocks: list[tuple[int, int]],
        shares: int,
        slice_bytes: int,
        window: int,
        _direct_bytes: int,
    ) -> None:
        self.name, self.blocks, self.shares, self.slice_bytes = name, blocks, shares, slice_bytes
        self.window = window
        starts = [(at + 1, step.width) for at, step in enumerate(code) if step.step == Opcode.ROUND]
        self.rounds = [code[start : start + width] for start, width in starts]
        self.peers = {
            s.peer for s in code if s.step in (Opcode.SEND, Opcode.RECEIVE, Opcode.REMOTE)
        }


class Progress:
    """The links of one epoch."""

    def __init__(self) -> None:
        self.links: dict[int, Link] = {}
        self.awaited: list[tuple[int, int]] = []  # peers, and the poll events that they lack

    def run(
        self,
        program: Program,
        blocks: list[Array],
        tag: int,
        kernel: Kernel | None = None,
        *,
        trim: bool = False,
    ) -> Steps:
        """Run the program over blocks of bytes. Without a kernel, empty blocks are no messages.

        With `trim`, a block that is written may get fewer bytes, and is then cut to that length.
        """
        while missing := program.peers - self.links.keys():
            self.awaited = [(peer, 0) for peer in missing]
            yield Status.UNCONNECTED
        size, window = program.slice_bytes, program.window
        starts = range(0, max([1, *map(len, blocks)]), size)
        # The extension has a window of slices in flight, which sets the order of a link's messages.
        for first in range(0, len(starts), window):
            for steps, start in product(program.rounds, starts[first : first + window]):
                parts = {
                    index: block[start : start + size]
                    for index, block in enumerate(blocks)
                    if start < len(block) or (kernel and not start)
                }
                yield from self._run_round(steps, parts, tag, kernel, trim)
                if trim:
                    blocks[:] = parts.values()
                if start // size % 2 and start != starts[-1]:
                    yield Status.MOVED

    def _run_round(
        self,
        steps: list[Instruction],
        parts: dict[int, Array],
        tag: int,
        kernel: Kernel | None,
        trim: bool,
    ) -> Steps:
        def receive(peer: int, rooms: dict[int, Array], key: int) -> Transfer[None]:
            found, length = yield from self.links[peer].read_header()
            if trim:
                rooms[key] = rooms[key][:length]
            if (found, length) != (tag, len(rooms[key])):
                raise LinkFault(peer)
            yield from self.links[peer].read_bytes(rooms[key])

        transfers: dict[tuple[int, int], list[Transfer[None]]] = defaultdict(list)
        operands: dict[int, Array] = {}
        present = [(at, step) for at, step in enumerate(steps) if step.block in parts]
        for at, (kind, block, peer, *_) in present:
            if kind == Opcode.SEND:
                transfers[peer, select.POLLOUT].append(self.links[peer].send(tag, parts[block]))
            elif kind == Opcode.RECEIVE:
                transfers[peer, select.POLLIN].append(receive(peer, parts, block))
            elif kind == Opcode.REMOTE:
                operands[at] = np.empty_like(parts[block])
                transfers[peer, select.POLLIN].append(receive(peer, operands, at))
            elif kind == Opcode.LOCAL:
                operands[at] = parts[block]
            elif kind == Opcode.COPY:
                source = parts[steps[at + 1].block]
                parts[block] = parts[block][: len(source)]
                parts[block][:] = source
        pending = {wait: chain(*in_turn) for wait, in_turn in transfers.items()}
        while pending := {wait: rest for wait, rest in pending.items() if next(rest, None)}:
            self.awaited = list(pending)
            yield Status.BLOCKED
        self.awaited = []
        for at, step in present:
            if step.step == Opcode.MERGE and kernel and len(parts[step.block]):
                sources = range(at + 1, at + 1 + step.width)
                scales = [steps[index].scale for index in sources]
                kernel(
                    parts[step.block], [operands[index] for index in sources], scales, step.scale
                )
