"""Element-wise folds in NumPy. `csrc/kernels.c` gives the same bits, faster."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from groupcomm.errors import ArgumentError
from groupcomm.values.leaves import Array, dtype_name

ELEMENTS = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
FOLDS = ("sum", "prod", "min", "max", "and", "or", "xor", "mean")
HALVES = ("float16", "bfloat16")
_PARTS = {"complex64": "float32", "complex128": "float64"}

_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": lambda a, b: np.where((a < b) | np.isnan(a), a, b),
    "max": lambda a, b: np.where((a > b) | np.isnan(a), a, b),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def result_dtype(dtype: np.dtype[Any], op: str, *, weighted: bool) -> np.dtype[Any]:
    element = dtype_name(dtype)
    if element not in ELEMENTS:
        raise ArgumentError(f"values of dtype {element} cannot be reduced with op={op!r}")
    whole = dtype.kind in "biu"
    if (op in ("and", "or", "xor") and not whole) or (op in ("min", "max") and element in _PARTS):
        raise ArgumentError(f"op={op!r} has no meaning for {element}")
    if whole and (weighted or op == "mean"):
        return np.dtype(np.float64)
    return dtype if dtype.isnative else dtype.newbyteorder()


def merge(
    target: Array,
    sources: Sequence[Array],
    element: str,
    fold: str,
    scales: Sequence[float] = (),
    divisor: float = 1.0,
) -> None:
    """Fold bytes into bytes. A mean is the sum of each source times its scale, over the divisor."""
    if fold != "prod":
        element = _PARTS.get(element, element)
    function = _complex_product if element in _PARTS else _FUNCTIONS[fold]
    with np.errstate(all="ignore"):
        operands = [widen(source, element) for source in sources]
        if fold == "mean":
            operands = [x * x.dtype.type(scale) for x, scale in zip(operands, scales, strict=True)]
        total = operands[0]
        for operand in operands[1:]:
            total = function(total, operand)
        if fold == "mean":
            total = total / total.dtype.type(divisor)
        target[:] = narrow(total, element)


def _complex_product(a: Array, b: Array) -> Array:
    # Spelt out because NumPy's own may fuse the operations, and so round differently.
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product


def widen(data: Array, element: str) -> Array:
    if element == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(element).astype(np.float32) if element == "float16" else data.view(element)


def narrow(values: Array, element: str) -> Array:
    if element == "bfloat16":
        bits = values.view(np.uint32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        values = np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
    elif values.dtype.kind in "fc":
        part = _PARTS.get(element, element)
        values = values.view(part) if element in _PARTS else values
        values = np.where(np.isnan(values), np.nan, values).astype(part, copy=False)
    return values.view(np.uint8)
