"""Describes a batch in a few numbers, so that two tasks can see whether they have the same one."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from groupcomm.torch.state.tensors import as_bytes, leaves_of

# By path: what must be equal, and some sums that may differ by a share of the first of them.
Summary = dict[str, tuple[str, Sequence[float]]]


def describe(batch: Any) -> Summary:
    """Return a summary of all the values in a batch."""
    leaves = leaves_of(batch, "batch")
    tensors = {path: each for path, each in leaves.items() if isinstance(each, Tensor)}
    rest = [(path, each) for path, each in leaves.items() if path not in tensors]
    numbers = [each for _, each in rest if isinstance(each, float)]
    text = repr([pair for pair in rest if not isinstance(pair[1], float)])
    tensors["the batch's numbers"] = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    summary: Summary = {path: _describe_tensor(tensor) for path, tensor in tensors.items()}
    return summary | {"the batch's other values": (str(zlib.crc32(text.encode())), ())}


def _describe_tensor(tensor: Tensor) -> tuple[str, Sequence[float]]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return str(tensor.dtype), ()
    form, values = f"{tensor.dtype} {list(tensor.shape)}", tensor.detach().cpu()
    if not (values.is_floating_point() or values.is_complex()):
        return f"{form} {zlib.crc32(as_bytes(values).numpy().data)}", ()
    flat = values.flatten().real.double().nan_to_num(0, 0, 0)
    places = torch.arange(len(flat), dtype=torch.float64, device="cpu")
    share = 1e-5 if values.itemsize > 2 else 1e-3
    return form, [flat.abs().sum().item() * share, flat.sum().item(), (flat @ places.cos()).item()]


def find_difference(one: Summary, other: Summary) -> str:
    """Return the first path at which two batches differ by more than rounding, if there is one."""
    for path in one | other:
        (form, sums), (other_form, other_sums) = (each.get(path, ("", ())) for each in (one, other))
        gaps = (abs(a - b) for a, b in zip(sums[1:], other_sums[1:], strict=False))
        if form != other_form or any(gap > max(sums[0], other_sums[0]) for gap in gaps):
            return path
    return ""
