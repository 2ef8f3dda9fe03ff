"""Lets a sharded run compute the steps since its last snapshot again, as they were the first time.

The program's code under `if step.committed` does not run in a replay. So each step's *record* holds
the small state with which the step began, and the large tensors must not change between steps.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from groupcomm.torch.state.entries import state_of
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.tensors import Fingerprint, tensors_in
from groupcomm.torch.state.undo import UndoPoint
from groupcomm.torch.training.state import LARGE_BYTES, RunState

CHANGE_BETWEEN_STEPS = (
    "the program has changed sharded tensors, or an optimizer's state, between two steps, and a "
    "replay would miss that: make the change inside `with step`, or leave snapshot_every at 1"
)


class Replay:
    """One task's records, by the step that each one begins."""

    def __init__(self) -> None:
        self.records: dict[int, Snapshot] = {}
        self._at_commit: Fingerprint | None = None  # until the next step begins
        self._latest: Fingerprint | None = None
        self._flags: list[Tensor | bool] = []

    def reach(self, snapshot_step: int) -> int:
        """Return the step up to which the records can take a run from its snapshot."""
        step = snapshot_step
        while step + 1 in self.records:
            step += 1
        return step

    def forget_before(self, step: float = math.inf) -> None:
        """Drop the records of earlier steps, or else all."""
        self.records = {number: each for number, each in self.records.items() if number >= step}

    def watch(self, state: RunState) -> None:
        """From this commit on, notice changes to what the records leave out."""
        self._at_commit = self._latest = _take_fingerprint(state, self._latest)

    def stop_watching(self) -> None:
        """Undo `watch`, and let go of the model."""
        self._at_commit = self._latest = None

    @property
    def is_watching(self) -> bool:
        """Whether a step has committed, and the next has not begun."""
        return self._at_commit is not None

    def check(self, state: RunState, next_step: int | None) -> bool:
        """Return whether the large tensors are as they were at the commit, as far as is known.

        Before the `next_step`, also make its record, or in a replay go back to that.
        """
        assert self._at_commit
        live = state.small_snapshot(LARGE_BYTES)  # programs may clamp small plain parameters
        now = _take_fingerprint(state, self._latest)
        flags = now.compare_samples(self._at_commit)
        if now.counts != self._at_commit.counts or any(f for f in flags if _is_on_host(f)):
            return False
        on_device = (flag for flag in flags if isinstance(flag, Tensor) and not flag.is_cpu)
        self._flags += [flag.to("cpu", non_blocking=True) for flag in on_device]
        if next_step is None:
            return True
        self._at_commit = None
        if record := self.records.get(next_step):
            with torch.no_grad():
                state.restore(record, keeps_snapshot=True, left_out=live.left_out)
        else:
            self.records[next_step] = UndoPoint(live).snapshot
            self.records[next_step].left_out.clear()  # which would keep a replaced model alive
        return True

    def has_missed_a_change(self) -> bool:
        """Once the device has drained, return what `check` would have had to wait for."""
        flags, self._flags = self._flags, []
        return any(flags)


def find_divergence(step: int, loss: float, recorded: float, epsilon: float) -> str:
    """Return a message unless a replayed step's loss is the recorded one, to rounding."""
    relative = max(1e-10, min(1000 * epsilon, max(epsilon, 1e-3)))
    if math.isclose(loss, recorded, rel_tol=relative, abs_tol=relative / 100):
        return ""
    if not (math.isfinite(loss) or math.isfinite(recorded)):
        return ""
    return (
        f"the replay of step {step} has the loss {loss:.9g}, where it first had {recorded:.9g}, so "
        "the step depends on something outside the state, such as a variable of the script's, a "
        "random generator of its own or data that changes. Put that in build's dict, or leave "
        "snapshot_every at 1"
    )


def _take_fingerprint(state: RunState, earlier: Fingerprint | None) -> Fingerprint:
    """It covers what a record leaves out, and is quicker than finding that by way of a record."""
    parameters: list[Tensor] = [*state.parameters()]
    weights = [p for p in parameters if type(p) is DTensor or p.nbytes > LARGE_BYTES]
    others: list[Any] = [*state.buffers().values()]
    moments: list[Tensor] = []
    for part in state.parts.values():
        if isinstance(part, Optimizer):
            for value in (v for own in getattr(part, "state", {}).values() for v in own.values()):
                moments += [value] if isinstance(value, Tensor) else tensors_in(value).values()
        elif not isinstance(part, nn.Module):
            others += tensors_in(state_of(part)).values()
    weights += [each for each in others if type(each) is DTensor]
    parts = list(map(local, weights))
    return Fingerprint([*weights, *parts, *moments], parts, earlier)


def _is_on_host(flag: Tensor | bool) -> bool:
    return not isinstance(flag, Tensor) or flag.is_cpu
