"""Tells whether the state lies between two steps, in the part of the loop's body after `with step`.

A program may change its state there, as with `if step.committed: scheduler.step()`. If it is cut
short, its state is whole only once it has made all the changes that it makes there in any step.
"""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from groupcomm.torch import private
from groupcomm.torch.state.entries import state_of
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.tensors import leaves_of
from groupcomm.torch.training.state import RunState

_LONGEST = 64  # of a longer container, only the length and the ends are watched
_Marks = dict[str, Any]  # by path: what changes when the value does


class LateChanges:
    """Learns what the program changes between a commit and the next step."""

    def __init__(self) -> None:
        self._first: _Marks | None = None  # at this task's first commit
        self._at_commit: _Marks | None = None  # until the next step
        self._always: set[str] | None = None
        self.ever: set[str] = set()
        self.modes: list[bool] = []  # at the commit, as an evaluation may be cut short too

    @property
    def is_open(self) -> bool:
        """Whether the program is past a commit, and has not come to the next step."""
        return self._at_commit is not None

    def note_commit(self, state: RunState) -> None:
        """Begin to watch."""
        self._at_commit, self.modes = _mark(state), state.modes()
        self._state = weakref.ref(state)
        self._first = self._first or self._at_commit

    def note_next_step(self, state: RunState | None) -> None:
        """Learn from the body that has ended, unless the state was replaced meanwhile."""
        if self._at_commit is not None and state and state is self._state():
            changed = _differing(self._at_commit, _mark(state))
            self.ever |= changed
            self._always = changed if self._always is None else self._always & changed
        self._at_commit = None

    def find_doubt(self, state: RunState) -> str:
        """Return a part of the state that may be only half way to the next step, if any is."""
        if self._at_commit is None or self._first is None:
            return ""
        if self._always is None or state is not self._state():
            return "its state"
        now = _mark(state)
        doubts = _differing(self._at_commit, now) ^ self.ever
        # Weights that come and go, as for an evaluation of their average, may not be back yet.
        doubts |= self.ever & {"model", *(state.modules.keys() - self._always)}
        if any(isinstance(state.parts.get(name), LRScheduler) for name in self._always):
            doubts -= state.optimizers.keys()  # whose rates follow it
        # An entry that has never changed may be waiting for this step, as for an epoch's end.
        busy = {path.partition(".")[0] for path in _differing(self._first, now)}
        others = state.parts.keys() - state.modules.keys() - state.optimizers.keys()
        doubts |= {n for n in others - busy if not isinstance(state.parts[n], torch.GradScaler)}
        return min(doubts, default="")


def _differing(one: _Marks, other: _Marks) -> set[str]:
    if one == other:
        return set()
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def _mark(state: RunState) -> _Marks:
    marks: _Marks = {"attributes": state.attributes.count_changes()}
    for name, part in state.parts.items():
        if isinstance(part, nn.Module):
            parameters, buffers = private.list_parameters([part]), part.buffers()
            # An update through `.data` is not counted, but it reaches all parameters.
            ends = [_mark_tensor(each) for each in (*parameters[:1], *parameters[-1:])]
            marks[name] = ends, sum(map(private.write_count, parameters))
            marks[f"{name}'s buffers"] = sum(map(private.write_count, buffers))
        elif isinstance(part, Optimizer):
            groups = ([v for k, v in g.items() if k != "params"] for g in part.param_groups)
            marks[name] = repr([[_mark_value(value) for value in group] for group in groups])
        elif isinstance(part, LRScheduler) and "last_epoch" in vars(part):
            marks[name] = part.last_epoch
        elif not isinstance(part, torch.GradScaler):  # whose state is on the device
            state_dict = state_of(part)
            is_short = isinstance(state_dict, Mapping) and len(state_dict) <= _LONGEST
            items = state_dict.items() if is_short else [("", state_dict)]
            marks |= {f"{name}.{key}": repr(_mark_value(value)) for key, value in items}
    return marks


def _mark_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _mark_tensor(value)
    if isinstance(value, Mapping):
        value = list(value.values()) if len(value) <= _LONGEST else [len(value)]
    if not isinstance(value, list | tuple | deque):
        return leaves_of(value) if hasattr(value, "__dict__") else value
    watched = value if len(value) <= _LONGEST else (len(value), value[0], value[-1])
    return [_mark_value(each) for each in watched]


def _mark_tensor(tensor: Tensor) -> tuple[int, str]:
    """A device's values would need a wait, so there only the count of the writes is watched."""
    values = local(tensor)
    is_readable = values.is_cpu and type(values) in (Tensor, nn.Parameter) and not values.is_sparse
    if not (is_readable and values.numel()):
        return private.write_count(tensor), ""
    return private.write_count(tensor), repr(values.detach().as_strided((), ()).item())
