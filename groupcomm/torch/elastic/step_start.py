"""Remembers `Elastic`'s state at a safe point, so that a rescue holds no part of the next step."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from groupcomm.torch import private, rescue
from groupcomm.torch.elastic.local_sgd import LocalSGD
from groupcomm.torch.state.entries import Collected, TrainingState

_SMALL_BYTES = 1 << 20
_SHORT = 200  # a longer container is a history, which grows, but whose entries stay as they are


class StepStart:
    """Has all but the weights, the moments and other large tensors, which it only watches.

    With `copies_all`, it has everything.
    """

    def __init__(self, state: TrainingState, watched: list[nn.Parameter], copies_all: bool) -> None:
        self._state, self._parts, self._watched = state, state.parts, list[Tensor](watched)
        self._saved: dict[str, Any] = {}
        self._whole = _copy_if_small(state.collect()) if copies_all else None
        for name, part in state.parts.items():
            if isinstance(part, nn.Module):
                buffers = part.named_buffers(remove_duplicate=False)
                self._saved[name] = {key: buffer.detach().clone() for key, buffer in buffers}
            elif isinstance(part, Optimizer | LocalSGD):
                self._saved[name] = [_options(group) for group in part.param_groups]
            else:
                self._saved[name] = self._copy(
                    part if isinstance(part, dict) else part.state_dict()
                )
        self._writes = list(map(private.write_count, self._watched))

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.numel() * value.element_size() > _SMALL_BYTES:
            self._watched.append(value)
            return value
        if isinstance(value, Tensor):
            return value.detach().clone()
        copied = copy.copy(value)
        if isinstance(value, dict | list) and len(value) <= _SHORT:
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                copied[key] = self._copy(part)
        return tuple(map(self._copy, value)) if type(value) is tuple else copied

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
