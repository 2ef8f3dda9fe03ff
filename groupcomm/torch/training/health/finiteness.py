"""Looks for infinities and NaNs, as quickly as the tensors can be read."""

from collections.abc import Iterable

import torch
from torch import Tensor

from groupcomm.torch.state.sharding import local_values
from groupcomm.torch.state.snapshot import Snapshot


def add_up(tensors: Iterable[Tensor | None], device: torch.device) -> Tensor:
    """Return a number on the device that is not finite if any element is not. It may overflow."""
    sums = [_sum(local_values(tensor)).to(device) for tensor in tensors if tensor is not None]
    return torch.stack(sums).sum() if sums else torch.zeros((), device=device)


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether this task's parts of the tensors are finite. It waits for their device."""
    values = [local_values(tensor) for tensor in tensors if tensor is not None]
    if not values or add_up(values, values[0].device).isfinite():
        return True
    return all(each.isfinite().all() for each in values)


def list_infinite_weights(snapshot: Snapshot) -> dict[str, bool]:
    """Return the paths of the trainable parameters that are not finite, and which have a NaN."""
    flags = snapshot.skeleton.get("requires_grad", {}).items()
    paths = {f"state.{name}.{key}" for name, own in flags for key in own if own[key]}
    pairs = zip(snapshot.specs, snapshot.pieces, strict=True)
    weights = {s.path: piece for s, piece in pairs if s.path in paths and piece.itemsize > 1}
    if are_finite(weights.values()):
        return {}
    return {path: bool(p.isnan().any()) for path, p in weights.items() if not are_finite([p])}


def _sum(values: Tensor) -> Tensor:
    total = values.sum(dtype=torch.float32 if values.dtype == torch.float16 else None)
    return total.abs().float()
