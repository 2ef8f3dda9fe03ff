"""Lossy codes for float32, for slow links. Each codes a whole number of blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from groupcomm.values.kernels import narrow, widen
from groupcomm.values.leaves import Array

BLOCK = 256
_INT8_BLOCK = np.dtype([("scale", "<f4"), ("steps", "i1", BLOCK)])


class Code(NamedTuple):
    bytes_per_block: int
    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]


def _to_int8(values: Array) -> Array:
    """Steps of 1/127 of the block's largest magnitude. A NaN or an infinity spoils its block."""
    blocks = values.reshape(-1, BLOCK)
    coded = np.empty(len(blocks), _INT8_BLOCK)
    with np.errstate(all="ignore"):
        largest = np.abs(blocks).max(axis=1)
        scales = np.maximum(largest / np.float32(127), np.finfo(np.float32).tiny)
        coded["scale"] = np.where(np.isfinite(largest), scales, np.nan)
        steps = blocks / scales[:, None]
        coded["steps"] = np.rint(steps, out=steps)
    return coded.view(np.uint8)


def _from_int8(data: Array) -> Array:
    coded = data.view(_INT8_BLOCK)
    values = coded["steps"].astype(np.float32)
    values *= coded["scale"][:, None]
    return values.reshape(-1)


CODES = {
    "bfloat16": Code(
        2 * BLOCK, lambda values: narrow(values, "bfloat16"), lambda data: widen(data, "bfloat16")
    ),
    "int8": Code(_INT8_BLOCK.itemsize, _to_int8, _from_int8),
}
