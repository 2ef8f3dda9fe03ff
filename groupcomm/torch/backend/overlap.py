"""Tells whether two tensors share memory, however their strides interleave them."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor

from groupcomm.values.leaves import Array, awaited

_MOST_CANDIDATES = 100_000  # the exact answer can take exponential time


def overlaps(one: Tensor, other: Tensor) -> bool:
    """Return whether any byte belongs to both tensors. If that is too hard to tell, assume so."""
    # A sparse result replaces its tensor's memory, so no view of the old memory sees it.
    if one.is_sparse or other.is_sparse or one.device != other.device:
        return False
    if not (one.numel() and other.numel()):
        return False
    try:
        return np.shares_memory(_addresses(one), _addresses(other), _MOST_CANDIDATES)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _addresses(tensor: Tensor) -> Array:
    """Return an array that lies where the tensor does. Never read it: that may be on a GPU."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (awaited(tensor).data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
