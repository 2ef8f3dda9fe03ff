"""Compiles a schedule into a program, which the engine runs over blocks of any length."""

from collections import defaultdict
from enum import IntEnum
from typing import Any, NamedTuple

from groupcomm.algorithms.schedule import INPUT, OUTPUT, SCRATCH, Block, Merge, Schedule, Send
from groupcomm.native import native

Program = Any
NEVER = 1 << 62
_SPACES = INPUT, OUTPUT, SCRATCH


class Opcode(IntEnum):
    """What an instruction does. A round's sends and receives run together, and its merges last."""

    ROUND = 0  # `width` instructions follow, of which the first `peer` are sends
    SEND = 1  # the first of `width` sends of the same block; the rest have a width of 0
    RECEIVE = 2
    COPY = 3  # from the LOCAL that follows
    MERGE = 4  # folds the `width` sources that follow; `scale` is a mean's divisor
    LOCAL = 5
    REMOTE = 6  # a peer's message, as long as the merge's block


class Instruction(NamedTuple):
    """One step of a program. `block` is an index among the program's blocks."""

    step: Opcode
    block: int = 0
    peer: int = 0
    width: int = 0
    scale: float = 1.0


def compile_schedule(
    name: str,
    schedule: Schedule,
    slice_bytes: int,
    *,
    window: int = 2,
    shares: int = 1,
    contributors: int = 1,
    direct_bytes: int = NEVER,
) -> Program:
    """Return the program for a schedule.

    A `window` of slices may be in flight. A reduction cuts its array into `shares` blocks, and a
    mean is over `contributors`. A peer on this host reads a block of `direct_bytes` or more from
    the sender's own memory, where it can.
    """
    merges = [step for step in schedule if isinstance(step, Merge)]
    origins = (origin for step in merges for origin, _ in step.sources)
    blocks = sorted({*(s.block for s in schedule), *(o for o in origins if isinstance(o, Block))})
    index = {block: place for place, block in enumerate(blocks)}
    rounds: dict[int, tuple[list[Instruction], list[Instruction]]] = defaultdict(lambda: ([], []))
    for step in schedule:
        if not isinstance(step, Send):
            rounds[step.round][1].extend(_merge(step, index, contributors))
            continue
        for turn, peer in enumerate(step.peers):
            twins = 0 if turn else len(step.peers)
            rounds[step.round][0].append(Instruction(Opcode.SEND, index[step.block], peer, twins))
    code = []
    for _, (sends, rest) in sorted(rounds.items()):
        code += [Instruction(Opcode.ROUND, 0, len(sends), len(sends) + len(rest)), *sends, *rest]
    names = [(_SPACES.index(space), key) for space, key in blocks]
    return native.Program(name, code, names, shares, slice_bytes, window, direct_bytes)


def _merge(step: Merge, index: dict[Block, int], contributors: int) -> list[Instruction]:
    """A mean's partial sum of p parts is kept divided by the power of two at or above p.

    That is exact, and it cannot overflow. The last fold divides by what is left of the count.
    """
    target, parts = index[step.block], sum(source.parts for source in step.sources)
    sources = [
        Instruction(Opcode.LOCAL, index[origin], scale=scale)
        if isinstance(origin, Block)
        else Instruction(Opcode.REMOTE, target, origin, scale=scale)
        for origin, own_parts in step.sources
        for scale in [_power_above(own_parts) / _power_above(parts)]
    ]
    if len(sources) > 1:
        divisor = parts / _power_above(parts) if parts == contributors else 1.0
        return [Instruction(Opcode.MERGE, target, 0, len(sources), divisor), *sources]
    if sources[0].step == Opcode.REMOTE:
        return [sources[0]._replace(step=Opcode.RECEIVE)]
    return [Instruction(Opcode.COPY, target), *sources]


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()
