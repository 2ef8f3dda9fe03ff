"""Keeps replicas alike when a script freezes parameters in the middle of a step."""

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from groupcomm.group import Group
from groupcomm.torch import private
from groupcomm.torch.backend import sparse


class DroppedParameters:
    """Averages the gradients of parameters that were frozen, and so left out of the new wrapper.

    Such a parameter may hold a gradient from `no_sync`, or get one from an earlier forward pass.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._hooks: dict[nn.Parameter, RemovableHandle] = {}
        self._backward = -1

    def update(self, dropped: dict[nn.Parameter, bool]) -> None:
        """Watch the parameters that the wrapper loses, and forget those that it gains."""
        for parameter, is_dropped in dropped.items():
            if hook := self._hooks.pop(parameter, None):
                hook.remove()
            if is_dropped:
                parameter.requires_grad_(True)  # torch takes no hook on a frozen tensor
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._note)  # type: ignore[no-untyped-call]
                parameter.requires_grad_(False)

    def clear(self) -> None:
        """Forget them all, at the end of a step."""
        self.update(dict.fromkeys(self._hooks, False))

    def _note(self, parameter: torch.Tensor) -> None:
        if parameter.requires_grad and self._backward != private.backward_id():
            self._backward = private.backward_id()
            private.after_backward(self.average)

    @torch.no_grad()
    def average(self) -> None:
        """Replace their gradients by the members' mean. This is a collective call."""
        if not self._hooks:
            return
        own = [[p.grad is not None, p.grad is not None and p.grad.is_sparse] for p in self._hooks]
        kinds = self._group.allreduce(np.array(own), "or")
        for parameter, (used, is_sparse) in zip(self._hooks, kinds, strict=True):
            if not used:
                continue
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if is_sparse:
                entries = sparse.entries_of(
                    gradient if gradient.is_sparse else gradient.to_sparse(1)
                )
                mean = sparse.add_up(self._group.allgather(entries), mean=True)
                parameter.grad = mean.to(parameter.device)
            else:
                parameter.grad = gradient.copy_(self._group.allreduce(gradient.cpu(), "mean"))
