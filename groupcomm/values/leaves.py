"""Arrays and tensors as NumPy arrays, and back. torch is imported only to rebuild a tensor.

A type that NumPy lacks, such as bfloat16, is held as a record with one field of that name.
"""

import importlib
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groupcomm.errors import ArgumentError

Array = NDArray[Any]
NO_BYTES = np.empty(0, np.uint8)
_FOREIGN = "groupcomm."


class Leaf(NamedTuple):
    flavour: str  # numpy, torch; in a reduction also scalar, number and integer
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def foreign_dtype(name: str, itemsize: int) -> np.dtype[Any]:
    return np.dtype([(_FOREIGN + name, f"u{itemsize}")])


def _foreign_name(dtype: np.dtype[Any]) -> str | None:
    names = dtype.names
    return names[0].removeprefix(_FOREIGN) if names and names[0].startswith(_FOREIGN) else None


def dtype_name(dtype: np.dtype[Any]) -> str:
    return _foreign_name(dtype) or dtype.name


def describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def as_array(value: object) -> tuple[str, Array] | None:
    """The flavour of an array or tensor, and an array over its memory. None for other values."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise ArgumentError("a masked array would lose its mask: pass its data and mask apart")
        if value.dtype.hasobject:
            raise ArgumentError(f"an array of dtype {value.dtype} cannot be sent: pass a list")
        array = np.asarray(value)
        if array.dtype.isbuiltin == 2:
            array = array.view(foreign_dtype(array.dtype.name, array.itemsize))
        return "numpy", array
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    if not value.is_cpu or value.layout != torch.strided:
        raise ArgumentError(
            f"a tensor must be dense and on the CPU, not {value.layout} on {value.device}"
        )
    tensor = value.detach().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name in np.sctypeDict and np.dtype(name).isbuiltin == 1:
        return "torch", tensor.numpy()
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return "torch", bits.numpy().view(foreign_dtype(name, tensor.itemsize))


def mark_written(tensor: Any) -> None:
    """So that autograd refuses a backward pass that needed the tensor's earlier values."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def restore(flavour: str, array: Array) -> Any:
    """The inverse of `as_array`. An array or tensor shares the array's memory."""
    foreign = _foreign_name(array.dtype)
    if flavour == "torch":
        torch = importlib.import_module("torch")
        if foreign:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, foreign))
        return torch.from_numpy(array)
    if foreign:
        array = array.view(getattr(importlib.import_module("ml_dtypes"), foreign))
    if flavour == "numpy":
        return array
    return array[()] if flavour == "scalar" else array.item()


def raw(array: Array) -> Array:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else NO_BYTES
