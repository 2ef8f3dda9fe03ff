"""Tells whether the state lies between two steps, in the part of the loop's body after `with step`.

A program may change its state there, as with `if step.committed: scheduler.step()`. If it is cut
short, its state is whole only once it has made all the changes that it makes there in any step.
That cannot be told of tensors, as an update of them may be half done.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from groupcomm.torch.state.entries import state_of
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.tensors import Fingerprint, either, leaves_of
from groupcomm.torch.training.contents import ModuleContents, list_moments
from groupcomm.torch.training.replay import Replay, is_left_out
from groupcomm.torch.training.state import RunState

_LONGEST = 64  # of a longer container, only the length and the ends are watched
_TENSORS = "its weights or other tensors"
_Marks = dict[str, Any]  # by path: what changes when a plain value does


class LateChanges:
    """Learns what the program changes between a commit and the next step."""

    def __init__(self) -> None:
        self._first: _Marks | None = None  # at this task's first commit
        self._at_commit: _Marks | None = None  # until the next step
        self._fingerprint: Fingerprint | None = None
        self._replay: Replay | None = None
        self._always: set[str] | None = None
        self._ever: set[str] = set()
        self._changes_tensors: Any = False  # it may be on a device, where reading it needs a wait
        self.modes: list[bool] = []  # at the commit, as an evaluation may be cut short too

    @property
    def is_open(self) -> bool:
        """Whether the program is past a commit, and has not come to the next step."""
        return self._at_commit is not None

    @property
    def has_seen_any(self) -> bool:
        """Whether the program has ever changed its state after `with step`."""
        return bool(self._ever or self._changes_tensors)

    def note_commit(self, state: RunState, replay: Replay | None) -> None:
        """Begin to watch. A run that may `replay` watches its large tensors already."""
        self._replay = replay
        # A sharded model's modules hold other parameters after a forward pass.
        self._contents = state.contents()
        self._at_commit, self._fingerprint = self._mark(state, self._contents)
        self._state, self.modes = weakref.ref(state), self._contents.modes()
        self._first = self._first or self._at_commit

    def note_next_step(self, state: RunState | None) -> None:
        """Learn from the body that has ended, unless the state was replaced meanwhile."""
        if self._at_commit is not None and self._fingerprint and state and state is self._state():
            marks, fingerprint = self._mark(state, state.contents())
            changed = _differing(self._at_commit, marks)
            self._ever |= changed
            self._always = changed if self._always is None else self._always & changed
            have_changed = fingerprint.differs(self._fingerprint)
            self._changes_tensors = either(have_changed, self._changes_tensors)
        self._at_commit = None

    def release(self) -> None:
        """Let go of the model's memory."""
        self._fingerprint, self._contents, self._replay = None, ModuleContents({}), None

    def find_doubt(self, state: RunState) -> str:
        """Return a part of the state that may be only half way to the next step, if any is."""
        if self._at_commit is None or self._first is None:
            return ""
        if self._always is None or not self._fingerprint or state is not self._state():
            return "its state"
        now, fingerprint = self._mark(state, state.contents())
        if self._replay and (not (watch := self._replay.watch) or watch.may_have_changed()):
            return _TENSORS
        if self._changes_tensors or fingerprint.differs(self._fingerprint):
            return _TENSORS
        doubts = _differing(self._at_commit, now) ^ self._ever
        if any(isinstance(state.parts.get(name), LRScheduler) for name in self._always):
            doubts -= state.optimizers.keys()  # whose rates follow it
        # A scheduler that has never stepped may be waiting for this step, as for an epoch's end.
        schedulers = {n for n, part in state.parts.items() if isinstance(part, LRScheduler)}
        busy = {path.partition(".")[0] for path in _differing(self._first, now)}
        return min(doubts | (schedulers - busy), default="")

    def _mark(self, state: RunState, contents: ModuleContents) -> tuple[_Marks, Fingerprint]:
        marks: _Marks = {"attributes": state.attributes.count_changes()}
        tensors: list[Tensor] = []
        moments: list[Tensor] = []
        for name, part in state.parts.items():
            if isinstance(part, Optimizer):
                groups = ([v for k, v in g.items() if k != "params"] for g in part.param_groups)
                marks[name] = repr(_mark_value(list(groups), []))
                moments += [] if self._replay else list_moments(part)
            elif isinstance(part, LRScheduler) and "last_epoch" in vars(part):
                marks[name] = part.last_epoch
            elif not isinstance(
                part, nn.Module | torch.GradScaler
            ):  # whose state would need a wait
                state_dict = state_of(part)
                is_short = isinstance(state_dict, Mapping) and len(state_dict) <= _LONGEST
                items = state_dict.items() if is_short else [("", state_dict)]
                marks |= {
                    f"{name}.{key}": repr(_mark_value(value, tensors)) for key, value in items
                }
        caches = state.attributes.caches
        watched = self._contents if state.is_sharded else contents
        tensors += watched.plain if self._replay else watched.parameters
        tensors += (buffer for path, (*_, buffer) in contents.buffers.items() if path not in caches)
        tensors = list(itertools.filterfalse(is_left_out, tensors)) if self._replay else tensors
        return marks, Fingerprint([*tensors, *moments], map(local, tensors), self._fingerprint)


def _differing(one: _Marks, other: _Marks) -> set[str]:
    if one == other:
        return set()
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def _mark_value(value: Any, tensors: list[Tensor]) -> Any:
    """Return the plain values, and add the tensors to the list."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.is_cpu and not value.dim():
            return value.item()
        return tensors.append(value)
    if isinstance(value, Mapping):
        value = list(value.values()) if len(value) <= _LONGEST else [len(value)]
    elif hasattr(value, "__dict__") and not isinstance(value, list | tuple):
        value = list(leaves_of(value).values())
    if not isinstance(value, list | tuple | deque):
        return value
    watched = value if len(value) <= _LONGEST else (len(value), value[0], value[-1])
    return [_mark_value(each, tensors) for each in watched]
