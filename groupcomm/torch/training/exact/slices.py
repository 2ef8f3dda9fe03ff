"""Cuts a gradient into one slice for each task, and puts a task's shard together from slices."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from groupcomm.torch.state.sharding import local


class Slicing:
    """Each of the parameter's shards is cut once more, for the replicas that have that shard.

    All slices have the same `length`, and end in zeros where the tensor has too few elements.
    """

    def __init__(self, parameter: nn.Parameter, tasks: int) -> None:
        self._parameter, self._axis, self.shards = parameter, 0, 1
        if isinstance(parameter, DTensor) and isinstance(inner := parameter.placements[-1], Shard):
            self._axis, self.shards = inner.dim, parameter.device_mesh.shape[-1]
        self.replicas, rows = tasks // self.shards, (*parameter.shape, 1)[self._axis]
        self._shard_length = -(-rows // self.shards) * (parameter.numel() // max(1, rows))
        self.length = -(-self._shard_length // self.replicas)

    def cut(self, gradient: Tensor) -> Tensor:
        """Return the whole gradient's slices, by replica and by shard."""
        flat = (gradient.movedim(self._axis, 0) if self._axis else gradient).reshape(-1)
        shards = _pad(flat, self.shards * self._shard_length).view(self.shards, self._shard_length)
        slices = _pad(shards, self.replicas * self.length)
        return slices.view(self.shards, self.replicas, self.length).transpose(0, 1)

    def join(self, slices: Tensor) -> Tensor:
        """Return the parameter's gradient in new memory, given a row from each replica."""
        parameter, like = self._parameter, local(self._parameter)
        shape = like.movedim(self._axis, 0).shape if self._axis else like.shape
        flat = slices.to(like.device, copy=True, memory_format=torch.contiguous_format).view(-1)
        values = flat[: math.prod(shape)].view(shape)
        values = values.movedim(0, self._axis) if self._axis else values
        if values.stride() != like.stride():  # as fused optimizers need
            values = torch.empty_like(like).copy_(values)
        if not isinstance(parameter, DTensor):
            return values
        place = parameter.device_mesh, parameter.placements
        return DTensor.from_local(values, *place, shape=parameter.shape, stride=parameter.stride())


def _pad(values: Tensor, length: int) -> Tensor:
    missing = length - values.shape[-1]
    return nn.functional.pad(values, (0, missing)) if missing else values
