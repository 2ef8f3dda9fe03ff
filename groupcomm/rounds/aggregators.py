"""Combines replies of one shape. The built-in ops work in 64 bits and round once, at the end."""

import cmath
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from groupcomm.config.names import natural_key
from groupcomm.rounds.plan import Op
from groupcomm.values.kernels import narrow, widen
from groupcomm.values.leaves import Array, Leaf, as_array, dtype_name, restore
from groupcomm.values.operands import Operands, rebuild
from groupcomm.values.tree import tree_map

_PIECE = 1 << 15  # elements: temporary arrays stay in the cache


class Aggregator(Protocol):
    """Combines the replies of one round, as they arrive."""

    def add(self, site: str, value: Any, weight: float) -> None:
        """Take one site's reply."""

    def result(self) -> Any:
        """Return the combination of the replies so far, of which there must be at least one."""


def make_aggregator(op: Op, trim: float | None) -> Aggregator:
    """Return an aggregator for a built-in op, a user's function, or None."""
    if not isinstance(op, str):
        return _KeepAll(op)
    if op in ("mean", "sum"):
        return _RunningSum(op)
    return _TrimmedMean(trim if op == "trimmed_mean" else 0.5)


def shape_of(value: Any) -> str:
    """Describe a value's containers and array shapes, so that replies can be compared."""
    return "None" if value is None else Operands(value, "mean", weighted=True).layout.shapes


def is_finite(value: Any) -> bool:
    """Whether the value holds no NaN and no infinity."""
    return bool(tree_map(value, _is_finite_leaf, _all_hold))


def _all_hold(parts: dict[Any, bool] | list[bool]) -> bool:
    return all(parts.values() if isinstance(parts, dict) else parts)


def _is_finite_leaf(value: Any) -> bool:
    if isinstance(value, float | complex):
        return cmath.isfinite(value)
    found = as_array(np.asarray(value) if isinstance(value, np.generic) else value)
    if not found or "float" not in dtype_name(found[1].dtype).replace("complex", "float"):
        return True
    flat = found[1].reshape(-1)
    pieces = (_numbers(flat[piece]) for piece in _pieces(len(flat)))
    return all(piece.dtype.names or np.isfinite(piece).all() for piece in pieces)


class _KeepAll:
    """Keeps every reply, to pass them to the user's function or to return them by site."""

    def __init__(self, function: Callable[[list[Any], list[float]], Any] | None) -> None:
        self._function = function
        self._replies: dict[str, tuple[Any, float]] = {}

    def add(self, site: str, value: Any, weight: float) -> None:
        self._replies[site] = value, weight

    def result(self) -> Any:
        sites = sorted(self._replies, key=natural_key)
        values, weights = map(list, zip(*(self._replies[site] for site in sites), strict=True))
        if self._function:
            return self._function(values, weights)
        return dict(zip(sites, values, strict=True))


class _Flattener:
    """Flattens replies and rebuilds the result, widening each leaf's dtype to fit every reply."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._model: Any = None
        self._order: list[int] = []
        self.leaves: list[Leaf] = []

    def flatten(self, value: Any) -> list[Array]:
        if value is None:
            return []
        operands = Operands(value, self._op, weighted=self._op != "sum")
        layout = operands.layout
        leaves = [layout.leaves[index] for index in layout.order]
        if self._model is None:
            self._model, self._order, self.leaves = operands.model(), layout.order, leaves
        self.leaves = list(map(_wider, self.leaves, leaves))
        arrays = (operands.arrays[index] for index in layout.order)
        return [np.array([x], object) if isinstance(x, int) else x.reshape(-1) for x in arrays]

    def value(self, arrays: list[Array]) -> Any:
        if self._model is None:
            return None
        parts = dict(zip(self._order, map(_as_leaf, self.leaves, arrays), strict=True))
        return rebuild(self._model, (parts[index] for index in range(len(parts))))


class _RunningSum:
    """Computes the sum or the weighted mean, in memory that does not grow with the replies."""

    def __init__(self, op: str) -> None:
        self._form, self._mean = _Flattener(op), op == "mean"
        self._totals: list[Array] = []
        self._weight = 0.0

    def add(self, site: str, value: Any, weight: float) -> None:
        arrays = self._form.flatten(value)
        self._weight += weight
        for index, (array, leaf) in enumerate(zip(arrays, self._form.leaves, strict=True)):
            wide = _widest(leaf.dtype)
            if index == len(self._totals):
                self._totals.append(np.zeros(len(array), wide))
            total = self._totals[index] = self._totals[index].astype(wide, copy=False)
            for piece in _pieces(len(array)):
                part = _numbers(array[piece]).astype(wide)
                if self._mean:
                    part *= weight
                total[piece] += part

    def result(self) -> Any:
        if self._mean and self._weight:
            for total in self._totals:
                total /= self._weight
        return self._form.value(self._totals)


class _TrimmedMean:
    """Computes each element's trimmed mean. Trimming half at either end gives the median."""

    def __init__(self, trim: float | None) -> None:
        self._form, self._trim = _Flattener("mean"), trim
        self._replies: list[list[Array]] = []

    def add(self, site: str, value: Any, weight: float) -> None:
        self._replies.append(self._form.flatten(value))

    def result(self) -> Any:
        count = len(self._replies)
        wanted = max(1, count // 10) if self._trim is None else int(self._trim * count + 1e-9)
        cut = min(wanted, (count - 1) // 2)
        results = []
        for leaf, *arrays in zip(self._form.leaves, *self._replies, strict=True):
            wide = _widest(leaf.dtype)
            results.append(np.empty(len(arrays[0]), wide))
            for piece in _pieces(len(arrays[0])):
                rows = np.stack([_numbers(array[piece]) for array in arrays], axis=1, dtype=wide)
                rows.sort()
                results[-1][piece] = rows[:, cut : count - cut].mean(axis=1)
        return self._form.value(results)


def _pieces(length: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, length, _PIECE))


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.names) and dtype_name(dtype) == "bfloat16"


def _numbers(array: Array) -> Array:
    return widen(array, "bfloat16") if _is_bfloat16(array.dtype) else array


def _widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype({"b": "i8", "i": "i8", "u": "u8", "c": "c16", "O": "O"}.get(dtype.kind, "f8"))


def _wider(one: Leaf, other: Leaf) -> Leaf:
    if one.dtype == other.dtype:
        return one
    stand_ins = {"O": np.int64, "V": np.float32}  # for Python's integers and for bfloat16
    dtype = np.result_type(*(stand_ins.get(leaf.dtype.kind, leaf.dtype) for leaf in (one, other)))
    return Leaf(other.flavour if one.flavour == "integer" else one.flavour, dtype, one.shape)


def _as_leaf(leaf: Leaf, array: Array) -> Any:
    if _is_bfloat16(leaf.dtype):
        array = narrow(array.astype(np.float32), "bfloat16").view(leaf.dtype)
    elif leaf.dtype.kind in "biu":
        leaf = leaf._replace(dtype=array.dtype)  # a sum keeps its 64 bits, as NumPy's does
    return restore(leaf.flavour, array.astype(leaf.dtype, copy=False).reshape(leaf.shape))
