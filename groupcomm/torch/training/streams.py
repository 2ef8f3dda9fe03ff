"""Cuts an `IterableDataset` into numbered micro-batches. Every task reads all of it, in order.

A *mark* holds the stream's own state at some example, so that a newcomer or a resumed run can start
there. Such a state may leave things out, as a shuffle buffer's does, so a mark also describes the
examples that follow it, and is used only if they come again.
"""

import copy
import io
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.log import warn_once
from groupcomm.torch.state.portable import Encoder, decode
from groupcomm.torch.training.health.summaries import Summary, describe, find_difference
from groupcomm.torch.training.seeds import (
    derive_seed,
    drawing_from,
    get_draws,
    seed_generators,
    set_draws,
)

_PROOF_EXAMPLES = 8
_FREE_SECONDS, _SHARE_OF_TIME = 0.5, 0.005  # for marks: beyond that, some steps get none


class _Mark(NamedTuple):
    position: int
    state: Any
    draws: Any  # of the global generators, which the stream has to itself
    following: list[Summary]


class StreamBatches:
    """Holds the examples from `forget_before` on, since a step may come again."""

    def __init__(
        self, dataset: Any, sizes: tuple[int, int], seed: int, collate_fn: Any, repeatable: bool
    ) -> None:
        self.dataset, self._collate_fn, self._is_repeatable = dataset, collate_fn, repeatable
        self._global_batch, self._micro_batch = sizes
        self.offset = 0  # in examples
        self._has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        with drawing_from(get_draws()):
            seed_generators(derive_seed(seed, "stream"))
            self._draws = get_draws()
        self._examples: Iterator[Any] | None = None
        self._held: deque[Any] = deque()
        self._read = self.needed = 0  # the positions of the next example, and of the first to hold
        self._origin: _Mark | None = None
        self._marks: deque[_Mark] = deque()
        self._offered: _Mark | None = None
        self._next_mark = time.monotonic() - _FREE_SECONDS / _SHARE_OF_TIME

    def position_of(self, step: int) -> int:
        """Return the number of a step's first example."""
        return self.offset + step * self._global_batch

    def count(self, step: int) -> int:
        """Read a step's examples, and return how many batches they make."""
        start = self.position_of(step)
        self.read(start, start + self._global_batch)
        return -(-min(max(self._read - start, 0), self._global_batch) // self._micro_batch)

    def indices(self, step: int, batch: int) -> list[int]:
        """Return the numbers of a batch's examples."""
        start = self.position_of(step) + batch * self._micro_batch
        return list(range(start, start + self._micro_batch))

    def __call__(self, step: int, batch: int) -> Any:
        start = self.indices(step, batch)[0] - self._read + len(self._held)
        examples = list(itertools.islice(self._held, start, start + self._micro_batch))
        if self._collate_fn:  # which may change them
            return self._collate_fn(copy.deepcopy(examples))
        return default_collate(examples)

    def describe_start(self, step: int) -> Summary:
        """Return a summary of a step's first example, which must be alike on all tasks."""
        return describe(self._held[self.position_of(step) - self._read + len(self._held)])

    def forget_before(self, position: int) -> None:
        """Let go of the examples that no step will need again."""
        self.needed = position
        while self._held and self._read - len(self._held) < position:
            self._held.popleft()
        while len(self._marks) > 1 and self._is_usable(self._marks[1], position):
            self._marks.popleft()

    def read(self, start: int, stop: int) -> None:
        """Make sure that the examples from `start` to `stop` are held, as far as there are any."""
        self.needed = min(self.needed, start)
        is_gone = start < self._read - len(self._held)
        offered, self._offered = self._offered, None
        if not (is_gone or stop > self._read):
            return
        with drawing_from(self._draws):
            self._origin = self._origin or self._make_mark()
            if offered and (is_gone or self._read < offered.position) and offered.position <= start:
                is_gone = not self._go_to(offered)
                if is_gone:
                    warn_once(
                        "the stream's state_dict does not bring the same examples back, as with "
                        "a shuffle buffer, so the stream is read again from its start"
                    )
            if is_gone and not self._go_to(self._origin):
                raise ConfigError(
                    "the stream must be read again, and it starts with other examples: have its "
                    "__iter__ begin anew, and seed any generator of its own in there"
                )
            self._read_up_to(stop)
            self._draws = get_draws()

    def _go_to(self, mark: _Mark) -> bool:
        if self._has_state:
            self.dataset.load_state_dict(copy.deepcopy(mark.state))
        self._examples, self._held, self._marks = None, deque(), deque()
        self._read, again = mark.position, mark._replace(following=[])
        set_draws(mark.draws)
        self._marks.append(again)
        self._read_up_to(mark.position + len(mark.following))
        pairs = itertools.zip_longest(mark.following, again.following, fillvalue=Summary())
        return not (self._is_repeatable and any(itertools.starmap(find_difference, pairs)))

    def _read_up_to(self, stop: int) -> None:
        while self._read < stop:
            if self._is_mark_due():
                began = time.monotonic()
                self._marks.append(self._make_mark())
                self._next_mark += (time.monotonic() - began) / _SHARE_OF_TIME
            self._examples = iter(self.dataset) if self._examples is None else self._examples
            try:
                example = next(self._examples)
            except StopIteration:
                self._examples = iter(())
                return
            except Exception as error:
                error.add_note(f"groupcomm: the stream has raised this at its example {self._read}")
                raise
            for mark in (self._origin, *itertools.islice(reversed(self._marks), 1)):
                if mark and self._read == mark.position + len(mark.following) < (
                    mark.position + _PROOF_EXAMPLES
                ):
                    mark.following.append(describe(example))
            self._read += 1
            if self._read > self.needed:
                self._held.append(example)

    def _is_mark_due(self) -> bool:
        is_at_step = not (self._read - self.offset) % self._global_batch
        if not (self._has_state and is_at_step and self._read + self._global_batch >= self.needed):
            return False
        is_last_done = not self._marks or len(self._marks[-1].following) == _PROOF_EXAMPLES
        return is_last_done and self._read > 0 and time.monotonic() >= self._next_mark

    def _make_mark(self) -> _Mark:
        state = copy.deepcopy(self.dataset.state_dict()) if self._has_state else None
        return _Mark(self._read, state, get_draws(), [])

    @staticmethod
    def _is_usable(mark: _Mark, position: int) -> bool:
        return mark.position <= position and len(mark.following) == _PROOF_EXAMPLES

    def export_mark(self, position: int) -> bytes:
        """Return the last mark up to this position, or nothing if none can be saved."""
        usable = [mark for mark in list(self._marks) if self._is_usable(mark, position)]
        if not (usable and self._has_state):
            return b""
        try:
            encoded = Encoder().encode(tuple(usable[-1]), "the stream's state_dict")
        except ArgumentError as error:
            warn_once(f"{error}, so a newcomer or a resumed run reads the stream from its start")
            return b""
        torch.save(encoded, file := io.BytesIO())
        return file.getvalue()

    def offer_mark(self, data: bytes) -> None:
        """Take what `export_mark` gave, for the next `read` to start from if that spares any."""
        if data and self._has_state:
            self._offered = _Mark(*decode(torch.load(io.BytesIO(data), weights_only=True)))
