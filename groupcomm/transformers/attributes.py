"""Keeps what a subclass's training step stores on the trainer, such as a counter, for each rank.

Under the stock class each rank has a trainer of its own. Here one trainer computes the batches of
several ranks, and computes some twice.
"""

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
        """Whether a rank's batches must follow each other on one task, or that is not yet known."""
        return not self.of_ranks or any(self.of_ranks.values())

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
        self._set({})
        self._pending = {}

    def enter(self, rank: int) -> None:
        """Give the trainer a rank's values, before one of its batches."""
        self._set(self._pending.get(rank, self.of_ranks.get(rank, {})))

    def _set(self, values: dict[str, Any]) -> None:
        own = vars(self._trainer)
        for name in {name for each in self._pending.values() for name in each} - self._start.keys():
            own.pop(name, None)  # another rank's batch has made it
        own.update(self._start | _on(values, self._trainer.args.device))

    def leave(self, rank: int) -> dict[str, Any]:
        """Return what the batch has left, for `commit`."""
        known, start = self._pending.get(rank, self.of_ranks.get(rank, {})), self._start
        self._pending[rank] = own = {
            name: value
            for name, value in self._read().items()
            if name in known or name not in start or not _is_same(value, start[name])
        }
        return _on(own, "cpu")

    def commit(self, batches: Iterable[tuple[int, dict[str, Any]]]) -> None:
        """Take over what the step's batches have left, given in order and with their ranks."""
        self.of_ranks |= dict(batches)
        self._pending = {}
        self.enter(0)

    def take_over(self, of_ranks: dict[int, dict[str, Any]]) -> None:
        """On a newcomer, start from a member's values."""
        self.of_ranks, self._start = of_ranks, {}
        self.enter(0)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in _SIMPLE and one == other)


def _on(values: dict[str, Any], device: Any) -> dict[str, Any]:
    return dict(send_to_device(values, device)) if values else values
