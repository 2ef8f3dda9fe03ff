"""Takes a replicated model back to the start of a step that has not committed.

An ordinary step changes no weight before its gradients are agreed, so the weights need no copy.
They get one in steps of the other kind, just before the program can change them.
"""

from enum import IntEnum

import torch
from torch import GradScaler, Tensor, nn

from groupcomm.torch import private, rescue
from groupcomm.torch.state.intercepting import BeforeUse
from groupcomm.torch.state.snapshot import Snapshot, TensorSpec
from groupcomm.torch.state.tensors import Fingerprint
from groupcomm.torch.state.undo import Keep, UndoPoint
from groupcomm.torch.training.state import LARGE_BYTES, RunState

_MOST_CALLS = 200  # before the loop: inspecting more would cost about as much as a small copy


class _Copies(IntEnum):
    """What each step begins by copying. What it does not copy, it watches."""

    SMALL_STATE = 0  # all but the parameters and the optimizers' tensors
    WEIGHTS = 1  # the parameters too, but for large frozen ones
    ALL = 2


def _keep_on_host(*_: object) -> Keep:
    return Keep.COPY_TO_HOST


class Rollback:
    """Copies as little as the steps so far have shown to be enough.

    `only_buffers` is for steps that only compute gradients, which changes nothing else.
    """

    def __init__(self, state: RunState, only_buffers: bool = False) -> None:
        self._state, self._only_buffers = state, only_buffers
        self._level = _Copies.SMALL_STATE
        self.is_on_trial = True  # no step has yet shown whether the passes change the weights
        self._small: UndoPoint | None = None
        self._large: UndoPoint | None = None
        self._fingerprint = Fingerprint(())
        self._mode: BeforeUse | None = None

    @property
    def has_start(self) -> bool:
        """Whether a step's start is remembered."""
        return self._small is not None

    def release(self) -> None:
        """Free the copies."""
        self.stop_intercepting()
        self._small, self._large, self._fingerprint = None, None, Fingerprint(())

    def save(self) -> None:
        """Remember the state as it is now."""
        state, earlier, self._large = self._state, self._large, None
        if self._only_buffers:
            self._small = UndoPoint(Snapshot.take(state.buffers()), earlier=self._small)
            return
        small = state.small_snapshot(lambda tensor, _: isinstance(tensor, nn.Parameter))
        self._small = UndoPoint(small, earlier=self._small)
        self._fingerprint = self._take_fingerprint()
        if self._level or self.is_on_trial:
            self._copy_large(earlier)

    def _take_fingerprint(self) -> Fingerprint:
        assert self._small
        watched = self._small.snapshot.left_out.values()
        weights = (each for each in watched if type(each) is nn.Parameter)
        return Fingerprint(watched, weights, self._fingerprint)

    def _copy_large(self, earlier: UndoPoint | None = None) -> None:
        assert self._small
        left_out = self._small.snapshot.left_out
        parameters = (each for each in left_out.values() if isinstance(each, nn.Parameter))
        large = [p.detach() for p in parameters if not p.requires_grad and p.nbytes > LARGE_BYTES]
        frozen = {piece.data_ptr() for piece in Snapshot.take(large).pieces}
        moments = self._state.moment_paths

        def keep(spec: TensorSpec, piece: Tensor) -> Keep:
            if self._level is _Copies.ALL:
                return Keep.COPY
            if piece.data_ptr() in frozen or spec.path.startswith(moments):
                return Keep.SAMPLE
            return Keep.COPY if self._level else Keep.COPY_TO_HOST

        live = Snapshot.take(self._small.snapshot.assemble())
        self._large = UndoPoint(live, keep, earlier=earlier)

    def copy_all(self) -> None:
        """Keep this one step's start on the host, whatever the step goes on to change."""
        if self._small and not self._only_buffers and self.is_possible():
            self._large = UndoPoint(Snapshot.take(self.recall().assemble()), _keep_on_host)

    def intercept(self) -> None:
        """Until `stop_intercepting`, copy the weights as soon as the program works on them."""
        if self._small and not (self._only_buffers or self._level or self._mode):
            self._mode = BeforeUse(
                self._small.snapshot.left_out.values(), self._on_use, _MOST_CALLS
            )

    def stop_intercepting(self) -> None:
        """Undo `intercept`, which would slow the passes down."""
        if self._mode:
            self._mode.stop()
        self._mode = None

    def _on_use(self, tensor: Tensor | None) -> None:
        is_moment = not (tensor is None or isinstance(tensor, nn.Parameter))
        self._level = _Copies.ALL if is_moment else _Copies.WEIGHTS
        if is_moment or not self._large:
            self._copy_large()

    def is_possible(self) -> bool:
        """Return whether all that has changed since `save` was copied."""
        if self._large or not self._small:
            return bool(self._large and self._large.is_intact())
        return self._only_buffers or self._take_fingerprint().matches(self._fingerprint)

    def learn(self) -> None:
        """At a point from which the step might have been repeated, note what that would need."""
        if self._only_buffers or not self._small:
            return
        if self._large and not self._large.is_intact():
            self._level = _Copies.ALL
        elif not self._level and not (now := self._take_fingerprint()).matches(self._fingerprint):
            tensors = self._small.snapshot.left_out.values()
            pairs = zip(tensors, now.counts, self._fingerprint.counts, strict=True)
            are_weights = all(each.requires_grad for each, one, other in pairs if one != other)
            self._level = _Copies.WEIGHTS if are_weights else _Copies.ALL
        self.is_on_trial = False

    def expect_late_calls(self) -> None:
        """Copy all from now on if that is cheap, for a rescue after the optimizer's step."""
        if self._level < _Copies.ALL and self._state.snapshot().nbytes <= rescue.MOST_COPIED_BYTES:
            self._level = _Copies.ALL

    def recall(self) -> Snapshot:
        """Return the state at `save`, provided that going back `is_possible`."""
        assert self._small
        return (
            self._large.snapshot if self._large else Snapshot.take(self._small.snapshot.assemble())
        )

    @torch.no_grad()
    def restore(self) -> None:
        """Go back to the state at `save`."""
        assert self._small
        if self._only_buffers:
            self._state.set_buffers(self._small.snapshot.assemble())
            return
        self._state.restore(self.recall())
        self.release()  # dicts and optimizers have adopted the copies
        for part in self._state.parts.values():
            if isinstance(part, GradScaler):
                private.forget_unscaling(part)
