"""Keeps a program's references to its entries working when a rebuild replaces them.

In `step.state["scheduler"].step(training.evaluate(...))`, Python looks the scheduler up before the
evaluation, which may meet a loss and build a new one.
"""

import weakref
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from groupcomm.torch.state.tensors import tensors_in


class StaleReferences:
    """An old object shares its successor's attributes, and writes to an old dict are passed on.

    An old module has lost its parameters, so using it raises.
    """

    def __init__(self) -> None:
        self._objects: list[tuple[str, weakref.ref[Any]]] = []
        self._waiting: dict[str, dict[Any, Any]] = {}  # until the rebuild has succeeded
        self._dicts: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []  # and what each held

    def add(self, entries: dict[str, Any], *, is_current: bool) -> None:
        """Note entries that are about to be replaced."""
        for name, part in entries.items():
            if isinstance(part, dict) and is_current:
                self._waiting.setdefault(name, part)
            elif hasattr(part, "__dict__") and not isinstance(part, dict | nn.Module):
                self._objects.append((name, weakref.ref(part)))

    def forward(self, entries: dict[str, Any], keeps_values: bool) -> None:
        """Tie them to the new entries. `keeps_values` says that the state is still theirs."""
        self._objects = [(name, old) for name, old in self._objects if old() and name in entries]
        for name, reference in self._objects:
            if (part := reference()) is not None:
                part.__dict__ = entries[name].__dict__
        waiting, self._waiting = self._waiting, {}
        if not (keeps_values and entries):
            self._dicts = []
            return
        for name, old in waiting.items():
            entries[name].update({k: value for k, value in old.items() if not _is_sharded(value)})
            self._dicts.append((name, old, dict(old)))

    def pass_on_writes(self, entries: dict[str, Any]) -> None:
        """Copy what has been assigned in an old dict to the new one."""
        for name, old, known in self._dicts:
            changes = {
                k: value for k, value in old.items() if k not in known or known[k] is not value
            }
            entries[name].update(changes)
            known.update(changes)


def _is_sharded(value: Any) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors_in(value).values())
