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
from groupcomm.torch.state.intercepting import BeforeUse, address_of
from groupcomm.torch.state.optimizers import list_extras
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.tensors import Fingerprint, are_same, summarize, tensors_in
from groupcomm.torch.state.undo import UndoPoint
from groupcomm.torch.training.state import LARGE_BYTES, RunState

_MOST_CALLS = 10_000  # between two steps: inspecting more would cost more than reading the state
CHANGE_BETWEEN_STEPS = (
    "the program has changed sharded, large or optimizers' tensors between two steps, and a "
    "replay would miss that: make the change inside `with step`, or leave snapshot_every at 1"
)


class Replay:
    """One task's records, by the step that each one begins."""

    def __init__(self) -> None:
        self.records: dict[int, Snapshot] = {}
        self.watch: BetweenSteps | None = None  # from a commit until the next step begins
        self._latest: BetweenSteps | None = None

    def reach(self, snapshot_step: int) -> int:
        """Return the step up to which the records can take a run from its snapshot."""
        step = snapshot_step
        while step + 1 in self.records:
            step += 1
        return step

    def forget_before(self, step: float = math.inf) -> None:
        """Drop the records of earlier steps, or else all."""
        self.records = {number: each for number, each in self.records.items() if number >= step}

    def start_watching(self, state: RunState) -> None:
        """From this commit on, notice changes to what the records leave out."""
        self.watch = self._latest = BetweenSteps(state, self._latest)

    def stop_watching(self) -> None:
        """Undo `start_watching`, and let go of the model."""
        if self.watch:
            self.watch.stop()
        self.watch = self._latest = None

    def end_watch(self) -> bool:
        """At the start of a step, return whether the large tensors have changed since the last."""
        assert self.watch
        self.watch.stop()
        has_changed, self.watch = self.watch.has_changed(), None
        return has_changed

    def begin_step(self, state: RunState, step: int) -> None:
        """Make the step's record or, in a replay, go back to it."""
        live = state.small_snapshot(_is_large)
        if record := self.records.get(step):
            with torch.no_grad():
                state.restore(record, keeps_snapshot=True, left_out=live.left_out)
        else:
            self.records[step] = UndoPoint(live).snapshot
            self.records[step].left_out.clear()  # which would keep a replaced model alive


class BetweenSteps:
    """Watches the large tensors. It reads their values only if the program works on one of them."""

    def __init__(self, state: RunState, earlier: "BetweenSteps | None") -> None:
        self._state, (weights, moments) = state, list_large(state)
        self._tensors = weights + moments
        # Another thread's writes pass no call that is seen. A device's samples would need a wait.
        self._sampled: list[Tensor] = (
            earlier._sampled
            if earlier and are_same(self._tensors, earlier._tensors)
            else [part for part in map(local, weights) if part.is_cpu]
        )
        self._fingerprint: Fingerprint = self._take_fingerprint(
            earlier._fingerprint if earlier else None
        )
        self._summaries: list[Tensor] | None = None
        self.has_differed = False  # at a `stop_early`, where the mirrors keep what they find
        self._shared = self._fingerprint.list_shared_with_numpy()
        self._shared_summaries = _summarize(self._shared)
        self._mode = BeforeUse(self._tensors, lambda _: self._summarize(), _MOST_CALLS)

    def _take_fingerprint(self, earlier: Fingerprint | None) -> Fingerprint:
        return Fingerprint(self._tensors, self._sampled, earlier)

    def _looks_untouched(self) -> bool:
        is_same = self._take_fingerprint(self._fingerprint).matches(self._fingerprint)
        return is_same and all(map(torch.equal, _summarize(self._shared), self._shared_summaries))

    def may_have_changed(self) -> bool:
        """As `has_changed`, for any thread, while the program may be at work."""
        if self._summaries is None:
            return not self._looks_untouched()
        return not all(map(torch.equal, _summarize(self._tensors), self._summaries))

    def stop(self) -> None:
        """Stop looking at the program's calls."""
        self._mode.stop()

    def stop_early(self) -> None:
        """As `stop`, in the middle of the loop's body. `has_changed` still covers all of that."""
        self.stop()
        has_changed = self.has_changed()
        self.has_differed |= has_changed
        if self._summaries is None and not has_changed:
            self._summaries = _summarize(self._tensors)

    def _summarize(self) -> None:
        if self._summaries is None and self._looks_untouched():
            self._summaries = _summarize(self._tensors)

    def has_changed(self) -> bool:
        """After `stop`, return whether any of them differs from what it was at the commit."""
        weights, moments = list_large(self._state)
        pairs = zip(now := weights + moments, self._tensors, strict=False)
        is_same = are_same(now, self._tensors) or all(
            new is old or (address_of(new) or -1) == address_of(old) for new, old in pairs
        )
        if not is_same or len(now) != len(self._tensors):  # as after an assignment
            self._summarize()
        if self._summaries is None:
            return not self._looks_untouched()
        new = _summarize(now)
        return len(new) != len(self._summaries) or not all(map(torch.equal, new, self._summaries))


def tolerance(epsilon: float) -> float:
    """Return the share by which rounding may change a loss that comes from the same weights."""
    return max(1e-10, min(1000 * epsilon, max(epsilon, 1e-3)))


def describe_difference(step: int, loss: float, recorded: float, relative: float) -> str:
    """Return the start of a message, unless a replayed step's loss is close to the recorded one."""
    is_close = math.isclose(loss, recorded, rel_tol=relative, abs_tol=relative / 100)
    if is_close or not (math.isfinite(loss) or math.isfinite(recorded)):
        return ""
    new, old = (f"{each:.{9 if relative else 17}g}" for each in (loss, recorded))
    return f"the replay of step {step} has the loss {new}, where it first had {old}"


def _is_large(tensor: Tensor, path: str) -> bool:
    """Small plain parameters are recorded, as programs clamp such ones between steps."""
    return (
        tensor.layout == torch.strided
        and tensor.nbytes > LARGE_BYTES
        and "_extra_state" not in path
    )


def list_large(state: RunState) -> tuple[list[Tensor], list[Tensor]]:
    """Return what a record leaves out, with the optimizers' tensors apart, and make no record."""
    contents = state.contents()
    own: list[Any] = [*contents.plain, *(buffer for *_, buffer in contents.buffers.values())]
    moments: list[Tensor] = []
    for name, part in state.parts.items():
        if isinstance(part, Optimizer):
            moments += state.optimizer_contents(name).moments
            own += tensors_in(list_extras(part)).values()
        elif not isinstance(part, nn.Module):
            own += tensors_in(state_of(part)).values()
    return [*contents.sharded, *filter(is_left_out, own)], moments


def is_left_out(tensor: Tensor) -> bool:
    """Return whether a tensor that is no optimizer's is watched, and not recorded."""
    return type(tensor) is DTensor or _is_large(tensor, "")


def _summarize(tensors: list[Tensor]) -> list[Tensor]:
    summaries: dict[torch.device, list[Tensor]] = {}
    for piece in Snapshot.take([local(t).detach() for t in tensors]).pieces if tensors else ():
        summaries.setdefault(piece.device, []).append(summarize(piece))
    return [torch.cat(parts) for parts in summaries.values()]
