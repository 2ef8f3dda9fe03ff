"""Arrays and tensors as NumPy arrays, and back. torch and JAX are imported only to rebuild one.

A type that NumPy lacks, such as bfloat16, is held as a record with one field of that name.
"""

import importlib
import sys
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from groupcomm.errors import ArgumentError
from groupcomm.native import IS_COMPILED, native

Array = NDArray[Any]
NO_BYTES = np.empty(0, np.uint8)
_FOREIGN = "groupcomm."

# What a part of a value is, as a description and csrc/tree.h number it.
Node = IntEnum(
    "Node",
    "NONE FALSE TRUE INT BIG_INT FLOAT COMPLEX STR BYTES LIST TUPLE DICT ORDERED "
    "NUMPY TORCH JAX SCALAR OTHER",
    start=0,
)


class Leaf(NamedTuple):
    """An array's kind, type and shape."""

    flavour: str  # numpy, torch, jax; in a reduction also scalar, number and integer
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@cache
def foreign_dtype(name: str, itemsize: int) -> np.dtype[Any]:
    """Return the record type that stands for a type that NumPy lacks."""
    return np.dtype([(_FOREIGN + name, f"u{itemsize}")])


def foreign_name(dtype: np.dtype[Any]) -> str | None:
    names = dtype.names
    return names[0].removeprefix(_FOREIGN) if names and names[0].startswith(_FOREIGN) else None


@lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the type's name as users know it."""
    return foreign_name(dtype) or dtype.name


def describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    """Return a type and a shape as error messages show them."""
    return f"{dtype_name(dtype)}{list(shape)}"


def as_array(value: Any) -> tuple[str, Array] | None:
    """Return an array's or a tensor's flavour and an array over its memory, or else None."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return "torch", _tensor_as_array(torch, value)
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise ArgumentError("a masked array would lose its mask: pass its data and mask apart")
        if value.dtype.hasobject or value.dtype.kind == "T":
            raise ArgumentError(f"an array of dtype {value.dtype} cannot be sent: pass a list")
        flavour, array = "numpy", np.asarray(value)
    elif (jax := sys.modules.get("jax")) is not None and isinstance(value, jax.Array):
        if any(device.platform != "cpu" for device in value.devices()):
            raise ArgumentError(f"a JAX array must be on the CPU, not on {value.devices()}")
        flavour, array = "jax", np.asarray(value)
    elif hasattr(type(value), "__dlpack__"):
        flavour, array = "numpy", np.from_dlpack(value)
    else:
        return None
    if array.dtype.isbuiltin == 2:
        array = array.view(foreign_dtype(array.dtype.name, array.itemsize))
    return flavour, array


def awaited(tensor: Any) -> Any:
    """Return the plain tensor in the result of a functional collective, and any other as it is."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def _tensor_as_array(torch: Any, tensor: Any) -> Array:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise ArgumentError(
            f"a tensor must be dense and on the CPU, not {layout} on {tensor.device}"
        )
    tensor, dtype = awaited(tensor), dtype_for(tensor.dtype)
    is_ordinary = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    storage = tensor.untyped_storage()
    if tensor.numel() and not (storage.nbytes() and tensor.data_ptr()):  # `numpy()` gives garbage
        raise ArgumentError(
            f"this {type(tensor).__name__} has no memory of its own: pass a DTensor's local or "
            "full tensor, and unshard a parameter that FSDP has freed"
        )
    is_plain = is_ordinary and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
    if is_plain and not tensor.numel():
        return np.empty(tensor.shape, dtype)
    if is_plain and tensor.is_contiguous():
        # Unlike `numpy()`, this leaves the tensor's storage free to be resized.
        array: Array = native.array_at(tensor.data_ptr(), dtype, tensor.shape, storage)
        return array
    if dtype.names is None:
        return cast(Array, tensor.numpy(force=True))
    bits = tensor.detach().resolve_conj().resolve_neg()
    return cast(Array, bits.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(dtype))


_ordinary_dtypes: dict[Any, np.dtype[Any]] = {}


@cache
def dtype_for(dtype: Any) -> np.dtype[Any]:
    """Return NumPy's type for torch's, and let the engine convert such tensors by itself."""
    name = str(dtype).removeprefix("torch.")
    known = name in np.sctypeDict and np.dtype(name).isbuiltin == 1
    found = np.dtype(name) if known else foreign_dtype(name, dtype.itemsize)
    # A complex tensor may be lazily conjugated, and a quantized one has more than its bytes.
    if IS_COMPILED and not (dtype.is_complex or name.startswith("q")):
        torch, _ordinary_dtypes[dtype] = sys.modules["torch"], found
        exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        kinds = torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, exchange
        native.know_tensors(*kinds, _ordinary_dtypes, torch.autograd.graph.increment_version)
    return found


def restore(flavour: str, array: Array) -> Any:
    """Undo `as_array`. An array or a tensor shares the array's memory."""
    foreign = foreign_name(array.dtype)
    if flavour == "torch":
        torch = sys.modules.get("torch") or importlib.import_module("torch")
        if foreign:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, foreign))
        return torch.from_numpy(array)
    if foreign:
        array = array.view(getattr(importlib.import_module("ml_dtypes"), foreign))
    if flavour == "jax":
        jax = importlib.import_module("jax")
        return jax.device_put(array, jax.devices("cpu")[0])
    if flavour == "numpy":
        return array
    return array[()] if flavour == "scalar" else array.item()


def raw(array: Array) -> Array:
    """Return the bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else NO_BYTES
