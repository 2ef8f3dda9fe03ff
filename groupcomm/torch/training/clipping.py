"""Clips a step's gradients by their norm, whichever of them are sharded."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from groupcomm.errors import ArgumentError
from groupcomm.torch.state.sharding import is_shard, local, local_values
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.whole_tensors import whole_of


@torch.no_grad()
def clip_by_norm(
    parameters: Iterable[Tensor], max_norm: float, generation: Generation, *, is_exact: bool
) -> Tensor:
    """Return the Euclidean norm that the gradients had. An exact run takes it of whole tensors."""
    if not (isinstance(max_norm, int | float) and max_norm >= 0):
        raise ArgumentError(f"max_norm must be a number from 0 up, not {max_norm!r:.200}")
    gradients = [each.grad for each in parameters if each.grad is not None]
    squares = [[torch.zeros((), dtype=torch.float64, device=generation.device)] for _ in range(2)]
    for gradient in gradients:
        values = local_values(whole_of(gradient) if is_exact else gradient)
        wide = torch.promote_types(values.dtype, torch.float32)
        norm = torch.linalg.vector_norm(values, dtype=wide).to(generation.device, torch.float64)
        squares[is_shard(gradient) and not is_exact].append(norm.square())
    of_wholes, of_shards = (torch.stack(each).sum() for each in squares)
    if len(squares[1]) > 1:
        dist.all_reduce(of_shards, group=generation.mesh.get_group("shard"))
    norm = (of_wholes + of_shards).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch's own
    for values in map(local, gradients) if max_norm < math.inf else ():
        values.mul_(factor.to(values.device))
    return norm
