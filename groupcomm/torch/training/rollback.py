"""Takes a replicated model back to the start of a step that has not committed."""

import torch
from torch import GradScaler, Tensor

from groupcomm.torch import private, rescue
from groupcomm.torch.state.snapshot import Snapshot, TensorSpec
from groupcomm.torch.state.undo import Keep, UndoPoint
from groupcomm.torch.training.state import RunState

_LARGE_BYTES = 1 << 20


class Rollback:
    """Copies the state at the start of each step, but for what no ordinary step changes that early.

    That is the optimizers' tensors and large frozen parameters, which are only watched. Once a step
    has been seen to change them before its gradients were agreed, they are copied too.
    `only_buffers` is for steps that only compute gradients, which changes nothing else.
    """

    def __init__(self, state: RunState, only_buffers: bool = False) -> None:
        self._state, self._only_buffers = state, only_buffers
        self._copies_all = only_buffers
        self.start: UndoPoint | None = None
        self._reserved: UndoPoint | None = None

    def reserve(self) -> None:
        """Take the memory for the copies now, so that the first `save` does not have to."""
        self.save()
        self._reserved, self.start = self.start, None

    def release(self) -> None:
        """Free the copies."""
        self.start = self._reserved = None

    def save(self) -> None:
        """Remember the state as it is now."""
        state, earlier, self._reserved = self._state, self.start or self._reserved, None
        live = Snapshot.take(state.buffers()) if self._only_buffers else state.snapshot()
        if self._copies_all:
            self.start = UndoPoint(live, earlier=earlier)
            return
        large = [p for p in state.parameters() if not p.requires_grad and p.nbytes > _LARGE_BYTES]
        frozen = {piece.data_ptr() for piece in Snapshot.take([p.detach() for p in large]).pieces}
        moments = tuple(f"{path}state." for path in state.optimizer_paths)

        def keep(spec: TensorSpec, piece: Tensor) -> Keep:
            if frozen and piece.data_ptr() in frozen:
                return Keep.SAMPLE
            return Keep.WATCH if spec.path.startswith(moments) else Keep.COPY

        self.start = UndoPoint(live, keep, earlier=earlier)

    def is_possible(self) -> bool:
        """Return whether all that has changed since `save` was copied."""
        return self.start is not None and self.start.is_intact()

    def learn(self) -> None:
        """Note, when a step's gradients are agreed, whether it could have been repeated."""
        self._copies_all = self._copies_all or not self.is_possible()

    def expect_late_calls(self) -> None:
        """Copy all from now on if that is cheap, for a rescue after the optimizer's step."""
        if not self._copies_all:
            self._copies_all = self._state.snapshot().nbytes <= rescue.MOST_COPIED_BYTES

    @torch.no_grad()
    def restore(self) -> None:
        """Go back to the state at `save`."""
        assert self.start
        if self._only_buffers:
            self._state.set_buffers(self.start.snapshot.assemble())
            return
        self._state.restore(self.start.snapshot)
        self.start = None  # dicts and optimizers have adopted its copies
        for part in self._state.parts.values():
            if isinstance(part, GradScaler):
                private.forget_unscaling(part)
