"""A value that is reduced element by element: its leaves, and its layout in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from groupcomm.config.limits import MAX_VALUE_BYTES
from groupcomm.values.kernels import result_dtype
from groupcomm.values.leaves import Leaf, Node, describe
from groupcomm.values.tree import FLAVOURS, REDUCING, convert, refuse, tree_map

_Part = tuple[str, str, list[int]]  # its text, that without the types, and its leaves' indexes


@dataclass(frozen=True)
class OperandLayout:
    """A value's structure. Two values can be reduced together if their `text` is equal."""

    text: str
    shapes: str  # the text without the types
    order: list[int]  # of the leaves, the same whatever the dicts' order
    leaves: list[Leaf]  # of the result, in the value's own order


class Operands:
    """Checks and flattens a value for `op`. `arrays` has its leaves, and any Python integers."""

    def __init__(self, value: object, op: str, *, weighted: bool) -> None:
        self._value, self._op, self._weighted = value, op, weighted
        self.arrays: list[Any] = []
        self._leaves: list[Leaf] = []
        text, shapes, order = tree_map(value, self._add_leaf, _join)
        self.layout = OperandLayout(text, shapes, order, self._leaves)
        sizes = (prod(filter(None, shape)) * dtype.itemsize for _, dtype, shape in self._leaves)
        if sum(sizes) > MAX_VALUE_BYTES:
            refuse("size")

    def model(self) -> Any:
        """Return the value's own containers, with a zero for each leaf."""
        return tree_map(self._value, lambda _: 0)

    def _add_leaf(self, value: Any) -> _Part:
        node, plain = convert(value, REDUCING)
        if node == Node.INT and not self._weighted:
            text, leaf = "int", Leaf("integer", np.dtype(object), ())
            plain = value if type(value) is bool else plain
        else:
            plain = np.asarray(float(plain) if node == Node.INT else plain)
            dtype = result_dtype(plain.dtype, self._op, weighted=self._weighted)
            text = describe(plain.dtype, plain.shape)
            leaf = Leaf(FLAVOURS.get(Node(node), "number"), dtype, plain.shape)
        self.arrays.append(plain)
        self._leaves.append(leaf)
        return text, f"shape {leaf.shape}", [len(self._leaves) - 1]


def _join(children: dict[Any, _Part] | list[_Part]) -> _Part:
    around = "[{}]" if isinstance(children, list) else "{{{}}}"
    if isinstance(children, dict):
        children = sorted((f"{k!r}: {a}", f"{k!r}: {b}", o) for k, (a, b, o) in children.items())
    text, shapes = (around.format(", ".join(str(part[i]) for part in children)) for i in (0, 1))
    return text, shapes, [index for *_, order in children for index in order]


def rebuild(template: Any, leaves: Iterator[Any]) -> Any:
    """Return the template's containers around these leaves."""
    return tree_map(template, lambda _: next(leaves))
