"""Remembers `Elastic`'s state at a safe point, so that a rescue holds no part of the next step."""

from typing import Any

from torch import GradScaler, Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from groupcomm.torch import private, rescue
from groupcomm.torch.local_sgd import LocalSGD
from groupcomm.torch.sampler import ElasticSampler
from groupcomm.torch.training_state import Collected, TrainingState


class StepStart:
    """Has the buffers, the schedules and the dicts' entries, or with `copies_all` everything."""

    def __init__(self, state: TrainingState, watched: list[nn.Parameter], copies_all: bool) -> None:
        self._state, self._parts, self._watched = state, state.parts, watched
        self._writes = list(map(private.write_count, watched))
        self._saved: dict[str, Any] = {}
        self._whole = _copy_if_small(state.collect()) if copies_all else None
        for name, part in state.parts.items():
            if isinstance(part, nn.Module):
                buffers = part.named_buffers(remove_duplicate=False)
                self._saved[name] = {key: buffer.detach().clone() for key, buffer in buffers}
            elif isinstance(part, Optimizer | LocalSGD):
                self._saved[name] = [_options(group) for group in part.param_groups]
            elif isinstance(part, LRScheduler | ElasticSampler | GradScaler | dict):
                self._saved[name] = dict(part) if isinstance(part, dict) else part.state_dict()

    def recall(self, *, has_stepped: bool) -> Collected:
        """Return the state as it was, with local SGD's last averaged weights."""
        if self._whole:
            return self._whole
        if has_stepped or self._writes != list(map(private.write_count, self._watched)):
            raise rescue.MidStep(self._state.settled)
        collected = self._state.collect()
        collected["step"] = self._state.settled
        states, anchors = collected["state"], dict[Tensor, Tensor]()
        for part in self._parts.values():
            if isinstance(part, LocalSGD) and part._anchors_agree:
                anchors.update(zip(part._parameters, part._anchors, strict=True))
        for name, saved in self._saved.items():
            part, state = self._parts[name], states[name]
            if isinstance(part, nn.Module):
                named = part.named_parameters(remove_duplicate=False)
                earlier = saved | {key: anchors[p].to(p.dtype) for key, p in named if p in anchors}
                state.update((key, value) for key, value in earlier.items() if key in state)
            elif isinstance(part, Optimizer | LocalSGD):
                if isinstance(part, LocalSGD):
                    state["steps_alone"], state = 0, state["inner"]
                for group, options in zip(state["param_groups"], saved, strict=False):
                    group.update(options)
            else:
                states[name] = saved
        return collected


def _copy_if_small(state: Collected) -> Collected | None:
    from groupcomm.torch.training.tensors import count_bytes, map_tensors  # DTensor loads slowly

    is_small = count_bytes(state) <= rescue.MOST_COPIED_BYTES
    return map_tensors(state, lambda tensor, _: tensor.detach().clone()) if is_small else None


def _options(group: dict[str, Any]) -> dict[str, Any]:
    options = ((key, value) for key, value in group.items() if key != "params")
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in options}
