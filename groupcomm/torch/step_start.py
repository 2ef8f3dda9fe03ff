"""Remembers the small parts of `Elastic`'s state, which a step may change before it commits."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from groupcomm.torch.local_sgd import LocalSGD
from groupcomm.torch.training_state import Collected


class StepStart:
    """Has the buffers, the schedules and the dicts' entries as of the last averaging."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts
        self._saved: dict[str, Any] = {}
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                buffers = part.named_buffers(remove_duplicate=False)
                self._saved[name] = {key: buffer.detach().clone() for key, buffer in buffers}
            elif isinstance(part, Optimizer | LocalSGD):
                self._saved[name] = [_options(group) for group in part.param_groups]
            elif isinstance(part, LRScheduler | dict):
                self._saved[name] = dict(part) if isinstance(part, dict) else part.state_dict()

    def take_back(self, collected: Collected) -> None:
        """Put those into a collected state, and for local SGD the last averaged weights too."""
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


def _options(group: dict[str, Any]) -> dict[str, Any]:
    options = ((key, value) for key, value in group.items() if key != "params")
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in options}
