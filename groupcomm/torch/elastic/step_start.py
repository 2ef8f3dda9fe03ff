"""Remembers `Elastic`'s state at a safe point, so that a rescue holds no part of the next step."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from groupcomm.torch import rescue
from groupcomm.torch.elastic.local_sgd import LocalSGD
from groupcomm.torch.state.entries import Entries, state_of
from groupcomm.torch.state.snapshot import Snapshot, TensorSpec
from groupcomm.torch.state.undo import Keep, UndoPoint

_SMALL_BYTES = 1 << 20
_SHORT = 200  # a longer container is a history, which grows, but whose entries stay as they are


class StepStart:
    """Copies all but the weights, the moments and other large tensors, which it only watches.

    With `copies_all`, it copies everything if that is cheap.
    """

    def __init__(self, state: Entries, watched: list[nn.Parameter], copies_all: bool) -> None:
        self._state, self._whole = state, None
        if copies_all and (live := state.snapshot()).nbytes <= rescue.MOST_COPIED_BYTES:
            self._whole = UndoPoint(live).snapshot
            return
        buffers = {
            n: dict(m.named_buffers(remove_duplicate=False)) for n, m in state.modules.items()
        }
        others = {n: _light_state(part) for n, part in state.parts.items() if n not in buffers}
        self._buffers = UndoPoint(Snapshot.take(buffers), also_watched=watched)
        self._others = UndoPoint(Snapshot.take(others, longest=_SHORT), _copy_if_small)

    def recall(self, *, has_stepped: bool) -> Snapshot:
        """Return the state as it was, with local SGD's last averaged weights."""
        if self._whole:
            return self._whole
        if has_stepped or not (self._buffers.is_intact() and self._others.is_intact()):
            raise rescue.MidStep(self._state.settled)
        collected, parts = self._state.collect(), self._state.parts
        states, anchors = collected["state"], dict[Tensor, Tensor]()
        for part in parts.values():
            if isinstance(part, LocalSGD) and part._anchors_agree:
                anchors.update(zip(part._parameters, part._anchors, strict=True))
        for name, buffers in self._buffers.snapshot.assemble().items():
            named = parts[name].named_parameters(remove_duplicate=False)
            earlier = buffers | {key: anchors[p].to(p.dtype) for key, p in named if p in anchors}
            states[name].update((k, value) for k, value in earlier.items() if k in states[name])
        for name, saved in self._others.snapshot.assemble().items():
            if not isinstance(parts[name], Optimizer | LocalSGD):
                states[name] = saved
                continue
            state = states[name]
            if isinstance(parts[name], LocalSGD):
                state["steps_alone"], state = 0, state["inner"]
            for group, options in zip(state["param_groups"], saved, strict=False):
                group.update(options)
        return Snapshot.take(collected).with_entries(step=self._state.settled)


def _light_state(part: Any) -> Any:
    """Return an optimizer's options, without its moments, and any other entry's whole state."""
    if not isinstance(part, Optimizer | LocalSGD):
        return state_of(part)
    return tuple({k: v for k, v in group.items() if k != "params"} for group in part.param_groups)


def _copy_if_small(_: TensorSpec, piece: Tensor) -> Keep:
    return Keep.COPY if piece.nbytes <= _SMALL_BYTES else Keep.WATCH
