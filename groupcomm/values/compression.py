"""Lossy codes for float32, for slow links. Each codes a whole number of blocks.

They write into the buffers that they are given: the page faults of temporary arrays would cost
more than the arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from groupcomm.values.leaves import Array

BLOCK = 256
_INT8_BLOCK = np.dtype([("scale", "<f4"), ("steps", "i1", BLOCK)])


class Code(NamedTuple):
    bytes_per_block: int
    encode: Callable[[Array, Array, Array], None]  # values, coded bytes, spare floats
    decode: Callable[[Array, Array], None]  # coded bytes, values


def _to_bfloat16(values: Array, data: Array, spare: Array) -> None:
    """To the nearest, with ties away from zero."""
    rounded = np.add(values.view(np.uint32), 0x8000, out=spare.view(np.uint32))
    np.right_shift(rounded, 16, out=data.view(np.uint16), casting="unsafe")
    if np.isnan(values.max()):
        data.view(np.uint16)[np.isnan(values)] = 0x7FC0


def _from_bfloat16(data: Array, values: Array) -> None:
    np.left_shift(data.view(np.uint16), 16, out=values.view(np.uint32), dtype=np.uint32)


def _to_int8(values: Array, data: Array, spare: Array) -> None:
    """Steps of 1/127 of the block's largest magnitude. A NaN or an infinity spoils its block."""
    blocks, steps, coded = (
        values.reshape(-1, BLOCK),
        spare.reshape(-1, BLOCK),
        data.view(_INT8_BLOCK),
    )
    # The bits of magnitudes sort as the magnitudes do, NaN last, and integers compare faster.
    largest = np.abs(blocks, out=steps).view(np.int32).max(axis=1).view(np.float32)
    with np.errstate(all="ignore"):
        scales = np.maximum(largest / np.float32(127), np.finfo(np.float32).tiny)
        coded["scale"] = np.where(np.isfinite(largest), scales, np.nan)
        coded["steps"] = np.rint(np.divide(blocks, scales[:, None], out=steps), out=steps)


def _from_int8(data: Array, values: Array) -> None:
    coded, blocks = data.view(_INT8_BLOCK), values.reshape(-1, BLOCK)
    blocks[...] = coded["steps"]
    blocks *= coded["scale"][:, None]


CODES = {
    "bfloat16": Code(2 * BLOCK, _to_bfloat16, _from_bfloat16),
    "int8": Code(_INT8_BLOCK.itemsize, _to_int8, _from_int8),
}
