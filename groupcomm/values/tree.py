"""The walk over nested values, and what the engine asks of Python on its way.

The engine knows the exact built-in types and plain NumPy arrays. It hands anything else to the
functions here, and leaves the wording of errors to them.
"""

import copy
import inspect
import json
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from groupcomm.config.limits import MAX_DESCRIPTION_BYTES, MAX_VALUE_BYTES
from groupcomm.config.units import show_bytes
from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.interruptions import is_interruption, is_shared
from groupcomm.native import native
from groupcomm.values import leaves
from groupcomm.values.leaves import Array, Node, as_array, foreign_dtype

MOVING, REDUCING, CONTAINERS, ARRAYS = range(4)  # what a walk is for
FLAVOURS = {Node.NUMPY: "numpy", Node.TORCH: "torch", Node.JAX: "jax", Node.SCALAR: "scalar"}
_NODES = {flavour: int(node) for node, flavour in FLAVOURS.items()}
_PLAIN_FORMS: list[tuple[Any, Node, Callable[[Any], Any]]] = [
    (int, Node.INT, int.__int__),
    (float, Node.FLOAT, float),
    (complex, Node.COMPLEX, complex),
    (str, Node.STR, str.__str__),
    (bytes | bytearray | memoryview, Node.BYTES, bytes),
]

# tree_map(value, on_leaf) returns the value's own containers around what `on_leaf` gives for each
# leaf. With a third argument, each container is what that gives for a plain dict or list of them.
tree_map: Callable[..., Any] = native.tree_map


class BadValue(ArgumentError):
    """The bytes describe no value, or one past the limits."""


class OutMismatch(ArgumentError):
    """`out` is not shaped like the result."""

    def __init__(self, path: str, out: str, result: str) -> None:
        super().__init__(path, out, result)
        self.out, self.result = f"out{path}={out}", f"value{path}={result}"

    def __str__(self) -> str:
        return "out{} is {}, but the result there is {}".format(*self.args)


_REFUSALS: dict[str, tuple[type[Exception], str]] = {
    "size": (BadValue, f"a value can have at most {show_bytes(MAX_VALUE_BYTES)}"),
    "description size": (
        BadValue,
        f"a value can have at most {show_bytes(MAX_DESCRIPTION_BYTES)} that are not in arrays",
    ),
    "garbled": (BadValue, "a value from another task cannot be read"),
    "lost messages": (BadValue, "its link broke, and earlier messages were lost"),
    "depth": (ArgumentError, "the value is nested more than 512 deep, or contains itself"),
    "changed": (ArgumentError, "one of the value's containers was changed during the call"),
    "key": (ArgumentError, "the value cannot be sent: an array or a tensor is a dict's key"),
    "text": (ArgumentError, "the value cannot be sent: a string in it has a lone surrogate"),
    "number for out": (
        ArgumentError,
        "out= takes arrays and tensors, and the value has a number in it",
    ),
    "no weights": (ArgumentError, "the weights of a mean add up to 0.0"),
    "infinite weights": (ArgumentError, "the weights of a mean add up to inf"),
    "nested call": (
        ConfigError,
        "two threads are calling this group at once, or a call was made inside another; "
        "its calls have one order, so take turns, or give each thread a group of its own",
    ),
    "call in a callback": (
        ConfigError,
        "a future's callback cannot make a blocking call on the same group",
    ),
}


def refuse(reason: str) -> NoReturn:
    """Raise the error that the engine knows by this short name."""
    kind, message = _REFUSALS[reason]
    raise kind(message)


def convert(value: Any, purpose: int) -> tuple[int, Any]:
    """Return the value's `Node`, and the built-in object or the NumPy array that stands for it."""
    if purpose != CONTAINERS and (found := _as_leaf(value, purpose)):
        return found
    if isinstance(value, list | tuple):
        return (Node.LIST, list(value)) if isinstance(value, list) else (Node.TUPLE, tuple(value))
    if isinstance(value, Mapping):
        return Node.ORDERED if isinstance(value, OrderedDict) else Node.DICT, dict(value.items())
    if purpose in (CONTAINERS, ARRAYS):
        return Node.OTHER, value
    for kind, node, plain in _PLAIN_FORMS[: 3 if purpose == REDUCING else None]:
        if isinstance(value, kind):
            return node, plain(value)
    if purpose == REDUCING:
        raise ArgumentError(
            f"a value of type {type(value).__name__} cannot be reduced: pass arrays, "
            "tensors, numbers, or dicts, lists and tuples of those, or give a function as op"
        )
    raise ArgumentError(
        f"a value of type {type(value).__name__} cannot be sent: use arrays, tensors, "
        "numbers, strings, bytes, None, dicts, lists and tuples"
    )


def _as_leaf(value: Any, purpose: int) -> tuple[int, Array] | None:
    scalar = isinstance(value, np.generic)
    found = as_array(np.asarray(value) if scalar else value)
    if found is None:
        return None
    flavour, array = found
    if purpose == REDUCING and not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return _NODES["scalar" if scalar else flavour], array


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    is_usual = dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG"
    return is_usual or bool(leaves.foreign_name(dtype))


def restore(node: Node, array: Array) -> Any:
    """Return an array that has arrived, as the kind of leaf that it was sent as."""
    if node in (Node.TORCH, Node.JAX) and not _is_numeric(array.dtype):
        raise BadValue(_REFUSALS["garbled"][1])
    return leaves.restore(FLAVOURS[node], array)


def _rebuild(template: Any, plain: Any) -> Any:
    """Give a plain dict or list the class of the container that it was made from."""
    kind: Any = type(template)
    if isinstance(template, tuple):
        has_own_arguments = inspect.isfunction(kind.__new__)  # as a named tuple has
        return tuple.__new__(kind, plain) if has_own_arguments else kind(plain)
    if not isinstance(template, dict | list):
        return plain
    # A subclass's constructor may take anything, so it is called only if the class is immutable.
    if (made := copy.copy(template)) is template:
        return kind(plain)
    for key, part in plain.items() if isinstance(plain, dict) else enumerate(plain):
        made[key] = part
    return made


def _as_target(out: Any, converted: Array | None) -> Array | None:
    """Return an array through which `out` can be written, or None if it is no array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(out, torch.Tensor):
        if out.is_conj() or out.is_neg():
            raise ArgumentError("out is a lazily conjugated or negated view")
        # So that autograd refuses a backward pass that needed the tensor's earlier values.
        torch.autograd.graph.increment_version(out)
        if converted is not None:
            return converted
    found = as_array(out)
    return found[1] if found else None


def _refuse_out(keys: list[Any], out: Any, result: Any) -> NoReturn:
    path = "".join(f"[{key!r}]" for key in keys)
    found = as_array(out)
    like = isinstance(result, np.ndarray) and found
    if not (like and found and (found[1].dtype, found[1].shape) == (result.dtype, result.shape)):
        raise OutMismatch(path, _outline(out), _outline(result))
    if not found[1].flags.writeable:
        raise ArgumentError(f"out{path} is read-only")
    raise ArgumentError(f"out{path} is an expanded view, whose elements share memory")


def _outline(value: Any) -> str:
    if found := as_array(value):
        dtype, shape = found[1].dtype, found[1].shape
        # The name leaves out the byte order and the fields, which may be all that differs.
        is_plain = leaves.foreign_name(dtype) or (dtype.isnative and not dtype.names)
        return leaves.describe(dtype, shape) + ("" if is_plain else f" with the dtype {dtype}")
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!r:.300}"
    if isinstance(value, list | tuple | range):
        return f"a list of {len(value)}"
    return f"of type {type(value).__name__}, not an array"


@lru_cache(maxsize=64)
def _encode_dtype(dtype: np.dtype[Any]) -> bytes:
    return json.dumps(dtype_to_descr(dtype)).encode()


def _decode_dtype(text: bytes) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = descr_to_dtype(_with_tuples(json.loads(text)))
    except Exception as error:
        if is_interruption(error):
            raise
        refuse("garbled")
    if dtype.hasobject or dtype.subdtype or dtype.kind == "T":
        refuse("garbled")
    return dtype


def _with_tuples(descr: Any) -> Any:
    """JSON has turned the tuples of a record's description into lists."""
    if isinstance(descr, str):
        return descr
    return [
        (name if isinstance(name, str) else tuple(name), _with_tuples(inner), *map(tuple, shape))
        for name, inner, *shape in descr
    ]


native.set_hooks(
    convert,
    restore,
    _rebuild,
    _as_target,
    _refuse_out,
    refuse,
    _encode_dtype,
    _decode_dtype,
    foreign_dtype("bfloat16", 2),
    is_shared,
    OrderedDict,
    deque,
)
