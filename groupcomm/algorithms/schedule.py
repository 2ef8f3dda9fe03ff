"""A schedule is one task's part in a collective: its steps, each in a numbered round.

Rules, which the tests check symbolically:

- A message is sent and received in the same round, so no schedule relies on buffering.
- In a round, a task sends a peer at most one message.
- A step sees its blocks as they were when the round began.

Large blocks are cut into slices and the whole schedule runs once for each slice. That pipelines
trees and rings, and a scratch block need hold only one slice.
"""

from typing import NamedTuple

INPUT, OUTPUT, SCRATCH = "input", "output", "scratch"


class Block(NamedTuple):
    space: str
    key: int


class Source(NamedTuple):
    """A local block or a peer's message, which stands for `parts` tasks' contributions."""

    origin: Block | int
    parts: int = 1


class Send(NamedTuple):
    round: int
    block: Block
    peers: tuple[int, ...]


class Merge(NamedTuple):
    """Fold the sources, in order, into the block. With one source, a copy or a plain receive."""

    round: int
    block: Block
    sources: tuple[Source, ...]


Step = Send | Merge
Schedule = tuple[Step, ...]


def take(round: int, block: Block, origin: Block | int, parts: int = 1) -> Merge:
    return Merge(round, block, (Source(origin, parts),))


def others(rank: int, size: int) -> tuple[int, ...]:
    """Starting after `rank`, so that tasks do not all turn to the same peer first."""
    return tuple((rank + distance) % size for distance in range(1, size))


def even_counts(total: int, shares: int) -> list[int]:
    quotient, remainder = divmod(total, shares)
    return [quotient + (index < remainder) for index in range(shares)]
