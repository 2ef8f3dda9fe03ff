"""Keeps what a subclass's training step stores on the trainer, such as a counter, for each rank.

Under the stock class each rank has a trainer of its own. Here one trainer computes the batches of
several ranks, and computes some twice.
"""

import pickle
from collections.abc import Iterable
from typing import Any

from accelerate.utils import send_to_device

from groupcomm.transformers import private

_SIMPLE = bool, int, float, str, type(None)


class RankAttributes:
    """Between steps, the trainer has rank 0's values."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.of_ranks: dict[int, dict[str, Any]] = {}  # all that their batches have ever set
        self._start: dict[str, Any] = {}
        self._pending: dict[int, dict[str, Any]] = {}

    @property
    def are_used(self) -> bool:
        """Whether a rank's batches must follow each other on one task."""
        return any(self.of_ranks.values())

    def _read(self) -> dict[str, Any]:
        own = vars(self._trainer).items()
        simple = {name: value for name, value in own if type(value) in _SIMPLE}
        return simple | private.completions_of(self._trainer)

    def begin_step(self) -> None:
        """A value that was set between the steps, as by a callback, holds for all ranks."""
        self._start = self._read()
        for name, value in list(self.of_ranks.get(0, {}).items()):
            if type(value) in _SIMPLE and self._start.get(name) != value:
                for own in self.of_ranks.values():
                    own.pop(name, None)

    def begin_attempt(self) -> None:
        """Forget what an earlier attempt has set."""
        self._pending = {}
        vars(self._trainer).update(self._start)

    def enter(self, rank: int) -> None:
        """Give the trainer a rank's values, before one of its batches."""
        known = self._pending.get(rank, self.of_ranks.get(rank, {}))
        vars(self._trainer).update(self._start | _on(known, self._trainer.args.device))

    def leave(self, rank: int) -> bytes:
        """Return what the batch has left, for `commit`."""
        known, start = self._pending.get(rank, self.of_ranks.get(rank, {})), self._start
        self._pending[rank] = own = {
            name: value
            for name, value in self._read().items()
            if name in known or name not in start or not _is_same(value, start[name])
        }
        return pickle.dumps(_on(own, "cpu")) if own else b""

    def commit(self, batches: Iterable[tuple[int, bytes]]) -> None:
        """Take over what the step's batches have left, given in order and with their ranks."""
        self.of_ranks |= {rank: pickle.loads(left) for rank, left in dict(batches).items() if left}
        self._pending = {}
        self.enter(0)

    def state_dict(self) -> bytes:
        """Return what a newcomer needs."""
        return pickle.dumps(self.of_ranks)

    def load_state_dict(self, state: bytes) -> None:
        """Undo `state_dict`."""
        self.of_ranks, self._start = pickle.loads(state), {}
        self.enter(0)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in _SIMPLE and one == other)


def _on(values: dict[str, Any], device: Any) -> dict[str, Any]:
    return dict(send_to_device(values, device)) if values else values
