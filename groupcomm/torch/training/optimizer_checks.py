"""Checks that all tasks have stepped their optimizers alike, without which replicas would drift."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from groupcomm.errors import CollectiveMismatch, ConfigError
from groupcomm.torch.state.optimizers import list_extras
from groupcomm.torch.state.tensors import tensors_in

# The steps of each optimizer, the learning rates, and a hash of which parameters have state.
OptimizerReport = tuple[dict[str, int], str, int]
# By its path: the shape and some values of each plain tensor that is kept for a sharded parameter.
PlainState = dict[str, tuple[tuple[int, ...], list[float]]]
_SAMPLES = 64
_ROUNDING = 2e-2  # in bfloat16 and on different kinds of device


def check_optimizers(reports: dict[str, OptimizerReport]) -> None:
    """Raise `CollectiveMismatch` unless the tasks' reports of one step agree."""
    calls = {
        task: ", ".join(f"{count} of {name}.step()" for name, count in sorted(steps.items()))
        or "none"
        for task, (steps, *_) in reports.items()
    }
    if len(examples := {made: task for task, made in calls.items()}) > 1:
        cases = "; ".join(f"{task} made {made}" for made, task in examples.items())
        raise CollectiveMismatch(
            f"the tasks disagree on stepping an optimizer: {cases}. Decide by what all have alike, "
            "such as step.number, step.loss or the gradients",
            calls,
        )
    rates = {task: own for task, (_, own, _) in reports.items()}
    if len(set(rates.values())) > 1:
        one, other, *_ = sorted(set(rates.values()))
        raise CollectiveMismatch(
            f"the tasks' learning rates differ, as {one} and {other}: "
            "set them by what all have alike, such as step.loss",
            rates,
        )
    if len({owners for *_, owners in reports.values()}) > 1:
        raise CollectiveMismatch(
            "the tasks' optimizers keep state for different parameters, as a distributed Muon or "
            "ZeRO does, and a lost task would take its part with it: use the optimizer's form for "
            "a single device"
        )


def describe_plain_state(optimizers: Mapping[str, Optimizer]) -> PlainState:
    """Return what `check_plain_state` compares."""
    found: PlainState = {}
    for name, optimizer in optimizers.items():
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        own = {
            n: optimizer.state.get(p) for n, p in enumerate(parameters) if isinstance(p, DTensor)
        }
        extras = tensors_in({name: list_extras(optimizer)} if own else {})
        # A number there may be a statistic of this task's shard.
        found_here = tensors_in({name: own}) | {p: t for p, t in extras.items() if t.dim()}
        for path, tensor in found_here.items():
            if type(tensor) is Tensor and tensor.layout == torch.strided:
                found[path] = tuple(tensor.shape), _sample(tensor)
    return found


def _sample(tensor: Tensor) -> list[float]:
    stride = tensor.numel() // _SAMPLES + 1
    values = tensor.flatten()[::stride].tolist() if tensor.dim() else [tensor.item()]
    return [float(each.real) if math.isfinite(each.real) else 0.0 for each in values]


def check_plain_state(states: list[PlainState]) -> None:
    """Raise unless all tasks have these tensors alike, since a rebuild gives all one task's."""
    for path, (shape, own) in states[0].items():
        for other_shape, other in (each.get(path, (shape, own)) for each in states[1:]):
            if shape != other_shape or math.dist(own, other) > _ROUNDING * math.hypot(*own):
                raise ConfigError(
                    f"the optimizer's state {path} is a plain tensor that differs between the "
                    "tasks, so a lost task would take its own with it: keep the state of a sharded "
                    "parameter as a DTensor, as torch.zeros_like(parameter) gives it"
                )
