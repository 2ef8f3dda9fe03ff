"""Optimizers for slow links, with which tasks take several steps alone and then average."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import SGD, Optimizer

from groupcomm.config.names import check_count
from groupcomm.errors import ConfigError
from groupcomm.torch import rescue
from groupcomm.torch.backend.process_group import ProcessGroup, backend_of
from groupcomm.torch.private import UnscalingOptimizer


class LocalSGD(UnscalingOptimizer):
    """Wraps an optimizer, and averages its parameters over the members after `every` steps.

    `outer` makes an optimizer that takes the mean change since the last averaging as its
    (negative) gradient. `compress` is as for `allreduce`, and applies to that change.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        every: int,
        *,
        outer: Callable[[list[Tensor]], Optimizer] | None = None,
        compress: str | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.optimizer = optimizer
        self._every, self._compress = check_count("every", every), compress
        self._process_group = process_group
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._anchors = [_on_host(parameter).clone() for parameter in self._parameters]
        self._outer = (outer or partial(SGD, lr=1.0))(self._anchors)
        self._steps_alone = 0
        self._anchors_agree = False
        self._step_hooks: list[Callable[[], None]] = []
        _start_healing()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The inner optimizer's parameter groups."""
        return self.optimizer.param_groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as the inner optimizer does."""
        self.optimizer.zero_grad(set_to_none)

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        """Take a local step, and average with the other members if it is time to."""
        if not self._steps_alone:
            self._set_out()
        # A step that GradScaler skips still counts, or the tasks would average at different steps.
        loss = self.optimizer.step(*arguments, **keywords) if self._unscale() else None
        self._steps_alone += 1
        for hook in self._step_hooks:
            hook()
        if self._steps_alone >= self._every:
            self.synchronize()
        return loss

    @torch.no_grad()
    def _unscale(self) -> bool:
        """Do what GradScaler has left to this optimizer. Returns False after an overflow."""
        if getattr(self, "found_inf", False):
            return False
        if (scale := getattr(self, "grad_scale", None)) is not None:
            inverse = scale.double().reciprocal().float()
            gradients = (p.grad for group in self.param_groups for p in group["params"])
            for gradient in (gradient for gradient in gradients if gradient is not None):
                gradient.mul_(inverse.to(gradient.device))
        return True

    def _set_out(self) -> None:
        _start_healing()  # the world may be younger than this optimizer
        if sum(len(group["params"]) for group in self.param_groups) != len(self._parameters):
            raise ConfigError("parameters were added to the optimizer: wrap it again")
        if not self._anchors_agree:  # weights that were loaded since are no progress
            for anchor, parameter in zip(self._anchors, self._parameters, strict=True):
                anchor.copy_(_on_host(parameter))

    @torch.no_grad()
    def synchronize(self) -> None:
        """Average now, if any step has been taken since the last time. A collective call."""
        if not self._steps_alone:
            return
        backend = backend_of(self._process_group)
        pairs = list(zip(self._anchors, self._parameters, strict=True))
        changes = [anchor - _on_host(parameter) for anchor, parameter in pairs]
        if not self._anchors_agree:  # the tasks may have started from different weights
            backend.group.allreduce(self._anchors, "mean", out=self._anchors)
            self._anchors_agree = True
        means = backend.group.allreduce(changes, "mean", compress=self._compress)
        backend.averaged_by = backend.group.members
        rescue.note_change()
        for anchor, mean in zip(self._anchors, means, strict=True):
            anchor.grad = mean
        self._outer.step()
        self._outer.zero_grad()
        for anchor, parameter in pairs:
            parameter.copy_(anchor)
        self._steps_alone = 0

    def state_dict(self) -> dict[str, Any]:
        """Return both optimizers' state, and the weights as of the last averaging."""
        return {
            "inner": self.optimizer.state_dict(),
            "outer": self._outer.state_dict(),
            "anchors": self._anchors,
            "anchors_agree": self._anchors_agree,
            "steps_alone": self._steps_alone,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.optimizer.load_state_dict(state["inner"])
        self._outer.load_state_dict(state["outer"])
        for anchor, saved in zip(self._anchors, state["anchors"], strict=True):
            anchor.copy_(saved)
        self._anchors_agree, self._steps_alone = state["anchors_agree"], state["steps_alone"]


class DiLoCo(LocalSGD):
    """Local SGD whose outer optimizer is SGD with Nesterov momentum."""

    def __init__(
        self,
        optimizer: Optimizer,
        every: int,
        *,
        lr: float = 0.7,
        momentum: float = 0.9,
        compress: str | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        outer = partial(SGD, lr=lr, momentum=momentum, nesterov=momentum > 0)
        super().__init__(
            optimizer, every, outer=outer, compress=compress, process_group=process_group
        )


def _start_healing() -> None:
    if isinstance(dist.group.WORLD, ProcessGroup):
        dist.group.WORLD.start_healing()


def _on_host(parameter: Tensor) -> Tensor:
    """In at least single precision, so that small changes are not rounded away."""
    return parameter.detach().to("cpu", torch.promote_types(parameter.dtype, torch.float32))
