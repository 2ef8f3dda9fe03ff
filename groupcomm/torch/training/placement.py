"""Puts what `build` returned on the task's device. Every tensor stays the same object."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Adagrad, Optimizer

from groupcomm.errors import ArgumentError
from groupcomm.torch.state.entries import load_into, state_of
from groupcomm.torch.state.optimizers import list_extras
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.tensors import tensors_in


def move_to_device(
    parts: Mapping[str, Any], of_modules: Iterable[Tensor], device: torch.device
) -> None:
    """Move the modules' tensors, giving memory to those on the meta device, and then the rest."""
    for tensor in of_modules:
        if tensor.is_meta:
            _materialize(tensor, device)
        else:
            _move(tensor, device)
    for name, part in parts.items():
        if isinstance(part, Optimizer) and getattr(part, "state", None):
            _fill_meta_state(name, part, device)
            if device.type != "cpu":  # torch knows which of an optimizer's tensors must move
                load_into(part, part.state_dict())
        if device.type != "cpu" and not isinstance(part, nn.Module):
            state = list_extras(part) if isinstance(part, Optimizer) else state_of(part)
            for tensor in tensors_in(state).values():
                # A number mixes with any device's tensors, and a generator's state must stay.
                if tensor.dim() and tensor.dtype != torch.uint8:
                    _move(tensor, device)


def _move(tensor: Tensor, device: torch.device) -> None:
    if tensor.is_cpu and device.type != "cpu" and not isinstance(tensor, DTensor):
        tensor.data = tensor.data.to(device)


def _materialize(tensor: Tensor, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps the very objects that optimizers and tied weights refer to."""
    filled = torch.empty_like(tensor.detach(), device=device)
    local(filled).fill_(torch.nan if filled.is_floating_point() else 0)
    if isinstance(tensor, nn.Parameter):
        filled = nn.Parameter(filled, tensor.requires_grad)
    vars(filled).update(vars(tensor))
    torch.utils.swap_tensors(tensor, filled)  # type: ignore[no-untyped-call]


def _fill_meta_state(name: str, optimizer: Optimizer, device: torch.device) -> None:
    """A constructor that saw parameters on the meta device has made state with no values."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key in [
                k for k, each in state.items() if isinstance(each, Tensor) and each.is_meta
            ]:
                if not isinstance(optimizer, Adagrad):
                    raise ArgumentError(
                        f"{name} has made its {key!r} on the meta device, where it has no values: "
                        "give the model memory with to_empty() before you make the optimizer"
                    )
                value = group["initial_accumulator_value"] if key == "sum" else 0
                value = complex(value, value) if state[key].is_complex() else value
                state[key] = torch.full_like(state[key], value, device=device)
