"""The C kernels and the NumPy ones give the same bits, so tasks with and without C can mix."""

import numpy as np
import pytest

from groupcomm.collectives.engine import Kind, Status
from groupcomm.collectives.program import NEVER, Instruction, Opcode
from groupcomm.errors import ConfigError
from groupcomm.native import native
from groupcomm.values import kernels
from groupcomm.values.leaves import foreign_dtype
from tests.engines import begin, lone_engine


def dtype_of(element):
    return foreign_dtype(element, 2) if element == "bfloat16" else np.dtype(element)


def in_c(sources, element, fold, scales, divisor):
    """Runs a program that folds the shares of one array into the first share of its result."""
    count = len(sources)
    code = [
        Instruction(Opcode.ROUND, width=count + 1),
        Instruction(Opcode.MERGE, count, width=count, scale=divisor),
        *(Instruction(Opcode.LOCAL, index, scale=scale) for index, scale in enumerate(scales)),
    ]
    blocks = [*((0, index) for index in range(count)), (1, 0)]
    program = native.Program("fold", code, blocks, count, 1 << 20, 2, NEVER)
    value = np.concatenate(sources).view(dtype_of(element))
    operation = begin(lone_engine(), Kind.ALLREDUCE, program, value, fold)
    assert operation.advance(True) == Status.DONE
    return operation.finish().view(np.uint8)[: len(sources[0])]


def meaningful(element, fold):
    dtype = dtype_of(element)
    try:
        return kernels.result_dtype(dtype, fold, weighted=False) == dtype
    except ConfigError:
        return False


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("element", kernels.ELEMENTS)
def test_c_and_numpy_agree_on_random_bits(element, count):
    draw = np.random.default_rng(count)
    sources = list(draw.integers(0, 2 if element == "bool" else 256, (count, 16 * 9001), np.uint8))
    scales = tuple(0.5**index for index in range(count))
    for fold in (fold for fold in kernels.FOLDS if meaningful(element, fold)):
        expected = np.empty_like(sources[0])
        kernels.merge(expected, sources, element, fold, scales, 0.75)
        assert in_c(sources, element, fold, scales, 0.75).tobytes() == expected.tobytes(), fold


@pytest.mark.parametrize("element", ["float16", "float32", "float64"])
@pytest.mark.parametrize("fold", ["sum", "prod", "min", "mean"])
def test_every_nan_comes_out_as_one(element, fold):
    pairs = np.array([[np.nan, -np.nan], [-np.nan, np.nan], [1, -np.nan]] * 37, element)
    sources = list(pairs.T.copy().view(np.uint8))
    found = in_c(sources, element, fold, (0.5, 0.5), 1.0)
    assert found.tobytes() == np.full(len(pairs), np.nan, element).tobytes()


@pytest.mark.parametrize("element", kernels.HALVES)
def test_every_16_bit_float_survives_the_trip_through_float32(element):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    back = in_c([every, every], element, "max", (1.0, 1.0), 1.0)
    np.testing.assert_array_equal(kernels.widen(back, element), kernels.widen(every, element))


@pytest.mark.parametrize("element", ["float16", "float32", "float64"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_sum_that_is_not_finite_is_counted(element, count):
    largest = np.finfo(element).max
    for value, rises in (largest / 4, False), (largest, True), (-np.inf, True), (np.nan, True):
        source = np.zeros(1000, element)
        source[777], before = value, native.count_sums_not_finite()
        in_c([source.view(np.uint8)] * count, element, "sum", [1.0] * count, 1.0)
        assert (native.count_sums_not_finite() > before) == rises
