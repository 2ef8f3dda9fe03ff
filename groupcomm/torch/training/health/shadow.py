"""Describes a batch in a few numbers, so that two tasks can see whether they have the same one."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupcomm.torch.state.tensors import as_bytes, leaves_of

# By path: what must be equal, and some sums that may differ by a share of the first of them.
Summary = dict[str, tuple[str, Sequence[float]]]


class Observation(NamedTuple):
    """What one task has found in the micro-batch that a newcomer computes too."""

    data: Summary
    losses: Sequence[float]
    hardware: str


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


def compare_losses(own: Observation, other: Observation, share: float) -> str:
    """Return how the losses differ by more than `share`, if they do and that means anything."""
    if own.hardware != other.hardware:
        if not own.hardware.startswith("cpu"):  # other kinds of GPU draw other random numbers
            return ""
        share = max(share, 1e-2)
    pairs = zip(own.losses, other.losses, strict=False)
    is_close = all(
        math.isclose(a, b, rel_tol=share, abs_tol=share / 100) or not math.isfinite(b)
        for a, b in pairs
    )
    # A program may pass over a stand-in.
    if is_close and len(own.losses) in (0, len(other.losses)):
        return ""
    mine, theirs = (" + ".join(f"{x:.9g}" for x in each.losses) or "none" for each in (own, other))
    return f"the loss {mine}, and not {theirs}"
