"""Reduces sparse tensors, by adding them in rank order so that all tasks get the same bits."""

import torch
from torch import Tensor

Entries = tuple[Tensor, Tensor, list[int]]


def entries_of(tensor: Tensor) -> Entries:
    """Return a sparse tensor's indices, values and shape, on the host, for an allgather."""
    merged = tensor.detach().coalesce().cpu()
    return merged.indices(), merged.values(), list(tensor.shape)


def add_up(gathered: list[Entries], *, mean: bool) -> Tensor:
    """Return the sum, or the mean, of the gathered tensors."""
    parts = [torch.sparse_coo_tensor(*entries, check_invariants=True) for entries in gathered]
    total = sum(parts[1:], parts[0]).coalesce()
    return total / len(parts) if mean else total
