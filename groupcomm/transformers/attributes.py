"""Keeps what a subclass's training step stores on the trainer, such as a counter, for each rank.

Under the stock class each rank has a trainer of its own. Here one trainer computes the batches of
several ranks, and computes some twice.
"""

from collections.abc import Iterable
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from groupcomm.transformers import private

_SIMPLE = bool, int, float, str, type(None)
_MOST_ENTRIES, _TABLE = 256, "<a dict>"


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
        """An entry of a dict has the dict's name, a dot and its key."""
        found = dict[str, Any]()
        for name, value in private.list_own_attributes(self._trainer):
            if _is_number(value):
                found[name] = _copy(value)
            elif _is_table(value):
                found |= {name: _TABLE} | {f"{name}.{key}": _copy(v) for key, v in value.items()}
        return found | private.completions_of(self._trainer)

    def begin_step(self) -> None:
        """A value that was set between the steps, as by a callback, holds for all ranks."""
        self._start = self._read()
        for name, value in list(self.of_ranks.get(0, {}).items()):
            if _is_number(value) and not _is_same(value, self._start.get(name)):
                for own in self.of_ranks.values():
                    own.pop(name, None)

    def begin_attempt(self) -> None:
        """Forget what an earlier attempt has set."""
        self._pending[-1] = self._list_changes({})  # of a batch that was cut short
        self._set({})
        self._pending = {}

    def enter(self, rank: int) -> None:
        """Give the trainer a rank's values, before one of its batches."""
        self._set(self._pending.get(rank, self.of_ranks.get(rank, {})))

    def _set(self, values: dict[str, Any]) -> None:
        tables = *self._pending.values(), *self.of_ranks.values()
        wanted = self._start | _on(values, self._trainer.args.device)
        own = vars(self._trainer)
        for path in sorted({path for each in tables for path in each}):  # a dict before its entries
            name, _, key = path.partition(".")
            table, key = (own.get(name), key) if key else (own, name)
            if not isinstance(table, dict):
                continue
            if path not in wanted:  # another rank's batch has made it
                table.pop(key, None)
            elif not _is_same(wanted[path], _TABLE):
                table[key] = _copy(wanted[path])
            elif not isinstance(table.get(key), dict):
                table[key] = {}

    def leave(self, rank: int) -> dict[str, Any]:
        """Return what the batch has left, for `commit`."""
        own = self._list_changes(self._pending.get(rank, self.of_ranks.get(rank, {})))
        self._pending[rank] = own
        return _on(own, "cpu")

    def _list_changes(self, known: dict[str, Any]) -> dict[str, Any]:
        start = self._start
        return {
            name: value
            for name, value in self._read().items()
            if name in known or name not in start or not _is_same(value, start[name])
        }

    def commit(self, batches: Iterable[tuple[int, dict[str, Any]]]) -> None:
        """Take over what the step's batches have left, given in order and with their ranks."""
        left = self.of_ranks | dict(batches)
        paths = {path for own in left.values() for path in own} & self._start.keys()
        # A rank that has not changed a value must not get rank 0's in the next step.
        unchanged = _on({path: self._start[path] for path in sorted(paths)}, "cpu")
        self.of_ranks = {rank: unchanged | own for rank, own in left.items()}
        self._pending = {}
        self.enter(0)

    def take_over(self, of_ranks: dict[int, dict[str, Any]]) -> None:
        """Start from a member's values, or from a checkpoint's."""
        self.of_ranks, self._start = of_ranks, self._read()
        self.enter(0)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.equal(other.to(one.device))
    return one is other or (type(one) in _SIMPLE and type(other) in _SIMPLE and one == other)


def _is_number(value: Any) -> bool:
    """Text and None count too. A tensor that an optimizer may hold does not."""
    if type(value) is Tensor:
        return not (value.ndim or (value.requires_grad and value.is_leaf))
    return type(value) in _SIMPLE


def _is_table(value: Any) -> bool:
    is_small = isinstance(value, dict) and len(value) <= _MOST_ENTRIES
    return is_small and all(k and isinstance(k, str) and _is_number(v) for k, v in value.items())


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _on(values: dict[str, Any], device: Any) -> dict[str, Any]:
    return dict(send_to_device(values, device)) if values else values
