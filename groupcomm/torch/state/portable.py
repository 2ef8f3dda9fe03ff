"""Puts state into a form that `torch.load(weights_only=True)` reads, and takes it out again.

NumPy's numbers and arrays, named tuples and a few of Python's containers become dicts that carry
a tag. They name no code but what `torch.serialization.add_safe_globals` has allowed, so loading a
checkpoint imports nothing, and runs nothing that torch would not.
"""

import copy
import copyreg
import inspect
import io
import pickle
import sys
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor
from torch.serialization import get_safe_globals

from groupcomm.errors import ArgumentError

_TAG = "__groupcomm__"
_SCALARS = {type(None), bool, float, complex, str, torch.dtype}
_DICTS = (dict, OrderedDict, Counter)
_LONGEST_INTEGER_BITS = 255 * 8 - 1  # torch reads no pickled integer of more than 255 bytes


class Encoder:
    """Encodes the parts of one state, and refuses whatever could not be loaded again.

    `tagged` tells whether any tag was needed, and `visited` how many values were looked at.
    """

    def __init__(self) -> None:
        self.tagged, self.visited = False, 0
        self._classes: set[type] = set()  # that are known to load
        self._dtypes: dict[int, torch.dtype] = {}  # by the address of a storage
        self._open: set[int] = set()  # the ids of the objects that are being taken apart

    def encode(self, value: Any, path: str) -> Any:
        """Return `value` in a form that loads, or raise an `ArgumentError` that names the place."""
        try:
            return self._encode(value, path)
        except RecursionError:
            raise ArgumentError(f"{path} contains itself, or is nested too deeply") from None

    def _encode(self, value: Any, path: str) -> Any:
        self.visited += 1
        kind = type(value)
        if _is_plain(value):
            return value
        if kind in (Tensor, torch.nn.Parameter):
            return self._encode_tensor(value, path)
        if kind in _DICTS:
            return self._encode_dict(value, path)
        if kind in (list, tuple):
            return kind(self._items(value, path))
        if kind is bytes:
            return self._tag("empty bytes")
        if kind is int:
            return self._tag("integer", hex(value))
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            data = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
            shape = value.shape if isinstance(value, np.ndarray) else None
            return self._tag("numpy", dtype_to_descr(value.dtype), shape, data)
        if _is_torch_result(kind):
            return self._tag("torch result", kind.__name__, self._items(value, path))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            names = kind.__module__, kind.__qualname__, value._fields
            return self._tag("named tuple", *names, self._items(value, path))
        if kind is deque:
            return self._tag("deque", self._items(value, path), value.maxlen)
        if kind is set and all(map(_is_plain, value)):
            return value
        if kind in (set, frozenset):
            return self._tag("set" if kind is set else "frozen set", self._items(value, path))
        if isinstance(value, type) and value in self._classes:
            return value
        if _load_error(value):
            return self._encode_object(value, path)
        if isinstance(value, type):
            self._classes.add(value)
        return value

    def _encode_tensor(self, tensor: Tensor, path: str) -> Tensor:
        if vars(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            _require_loadable(tensor, path)
            return tensor
        # torch refuses to save two views of one storage that have different types.
        address = tensor.untyped_storage().data_ptr()
        clashes = address and self._dtypes.setdefault(address, tensor.dtype) != tensor.dtype
        return tensor.detach().clone() if clashes else tensor

    def _encode_dict(self, value: Any, path: str) -> Any:
        encoded = copy.copy(value)  # a module's `state_dict` has attributes too
        if attributes := getattr(value, "__dict__", None):
            _require_loadable(attributes, f"an attribute of {path}")
        for key, part in value.items():
            encoded[key] = self._encode(part, f"{path}[{key!r}]")
        if _TAG not in value and all(map(_is_plain, value)):
            return encoded
        keys = [self._encode(key, f"a key of {path}") for key in value]
        if _TAG not in value and not self.tagged:
            return encoded
        if type(value) is Counter:
            return self._tag("counter", keys, list(encoded.values()))
        return self._tag("dict", keys, list(encoded.values()), type(value) is OrderedDict)

    def _encode_object(self, value: Any, path: str) -> Any:
        """Take apart, as pickle does, an object that torch allows but cannot load as it is."""
        if id(value) in self._open:
            raise RecursionError
        try:
            # A class or a function is pickled by its name, which a lambda lacks.
            reduced: Any = pickle.dumps(value) if _is_code(value) else value.__reduce_ex__(2)
        except Exception as error:
            raise ArgumentError(f"{path} cannot be saved or sent to a newcomer: {error}") from error
        if isinstance(reduced, str | bytes):
            raise _refusal(value, path)
        maker, arguments, *rest = reduced
        state, items, pairs = [*rest, None, None, None][:3]
        if bare := maker is copyreg.__newobj__:  # type: ignore[attr-defined]
            maker, *arguments = arguments
        if _load_error(maker):
            raise _refusal(value, path)
        self._open.add(id(value))
        arguments = [self._encode(each, f"a part of {path}") for each in arguments]
        if type(state) is dict and _TAG not in state and all(type(key) is str for key in state):
            state = {key: self._encode(part, f"{path}.{key}") for key, part in state.items()}
        else:
            state = self._encode(state, f"the state of {path}")
        contents = self._items(items or (), path), self._encode(dict(pairs or ()), path)
        self._open.remove(id(value))
        encoded = self._tag("object", maker, bare, arguments, state, *contents)
        _require_loadable(encoded, path)
        return encoded

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self._encode(item, f"{path}[{index}]") for index, item in enumerate(items)]

    def _tag(self, kind: str, *fields: Any) -> dict[str, Any]:
        self.tagged = True
        return {_TAG: kind, "fields": fields}


def _is_plain(value: Any) -> bool:
    """Whether this is a single value that torch loads as it is."""
    kind = type(value)
    if kind is int:
        return bool(value.bit_length() <= _LONGEST_INTEGER_BITS)
    return kind in _SCALARS or (kind is bytes and bool(value))


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)


def _is_torch_result(kind: Any) -> bool:
    """Whether this is a class such as that of `tensor.max(0)`."""
    known = isinstance(kind, type) and vars(torch.return_types).get(kind.__name__) is kind
    return known and issubclass(kind, tuple)


class Relocation(dict[Any, Any]):
    """A `map_location` that loads onto one device whatever was on any accelerator.

    It is a dict because torch loads no tensor subclass with a function in that place.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.has_moved_any = str(device), False

    def get(self, location: Any, _: Any = None) -> Any:
        """Return where to load what was saved from a device."""
        if str(location) in ("cpu", "meta"):
            return location
        self.has_moved_any = True
        return self._device


def decode(value: Any) -> Any:
    """Restore the value that `Encoder.encode` was given."""
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if type(value) not in _DICTS:
        return value
    if _TAG in value:
        return _revive(value[_TAG], *decode(value["fields"]))
    for key, part in value.items():
        value[key] = decode(part)
    return value


def _revive(kind: str, *fields: Any) -> Any:
    match kind, fields:
        case "numpy", (descr, shape, data):
            array = np.ndarray(shape or (), descr_to_dtype(descr), data.numpy().copy())
            return array[()] if shape is None else array
        case "named tuple", (module, name, names, items):
            return _named_tuple_class(module, name, names)._make(items)
        case "deque", (items, longest):
            return deque(items, longest)
        case "set", (items,):
            return set(items)
        case "frozen set", (items,):
            return frozenset(items)
        case "bytearray", (data,):
            return bytearray(data)
        case "empty bytes", ():
            return b""
        case "integer", (digits,):
            return int(digits, 16)
        case "torch result", (name, items) if _is_torch_result(vars(torch.return_types).get(name)):
            return getattr(torch.return_types, name)(items)
        case "counter", (keys, counts):
            return Counter(dict(zip(keys, counts, strict=True)))
        case "object", (maker, *_) if isinstance(maker, type) or maker in get_safe_globals():
            return _rebuild(*fields)
        case "dict", (keys, values, ordered):
            return (OrderedDict if ordered else dict)(zip(keys, values, strict=True))
    raise ArgumentError(f"the state holds a {kind!r}, which this release cannot read")


def _named_tuple_class(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The program's own class if it has one of that name and those fields, and else a like one."""
    alike = [
        kind
        for kind in _subclasses(tuple)
        if kind.__qualname__ == name and getattr(kind, "_fields", None) == fields
    ]
    current = getattr(sys.modules.get(module), name, None)
    if alike:  # the later of two is a subclass or a redefinition
        return max(reversed(alike), key=lambda kind: (kind is current, kind.__module__ == module))
    return namedtuple(name.rpartition(".")[2], fields, rename=True)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _rebuild(maker: Any, bare: bool, arguments: Any, state: Any, items: Any, pairs: Any) -> Any:
    """Put together, as pickle does, what `Encoder._encode_object` took apart."""
    value = maker.__new__(maker, *arguments) if bare else maker(*arguments)
    for item in items:
        value.append(item)
    for key, item in pairs.items():
        value[key] = item
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, item in slots.items():
            setattr(value, name, item)
    return value


def _load_error(value: Any) -> Exception | None:
    """Save and load a value, since only torch knows what a program has allowed it to load."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        decode(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:
        return error
    return None


def _require_loadable(value: Any, path: str) -> None:
    if error := _load_error(value):
        raise ArgumentError(
            f"{path} could not be loaded again, so it cannot be saved or sent to a newcomer"
        ) from error


def _refusal(value: Any, path: str) -> ArgumentError:
    named = _is_code(value)
    kind = value if named else type(value)
    name = f"{getattr(kind, '__module__', '')}.{kind.__qualname__}"
    return ArgumentError(
        f"{path} is {name if named else f'a {name}'}, which torch would not load, so it cannot be "
        "saved or sent to a newcomer: use tensors, NumPy values, named tuples and plain values, or "
        "torch.serialization.add_safe_globals"
    )
