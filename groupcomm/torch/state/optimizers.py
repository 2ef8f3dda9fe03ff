"""Saves and restores what an optimizer keeps outside its `state_dict`.

Many published ones count their steps in an attribute, or wrap another optimizer whose moments they
leave out. These *extras* are the attributes with tensors, and the plain ones that have changed.
"""

import contextlib
import copy
import functools
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from groupcomm.torch import private
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.tensors import IMMUTABLE, digest_each, leaves_of, tensors_in

EXTRAS = "groupcomm_extras"  # their key in the optimizer's state
_PARAMETER = "groupcomm:parameter:"  # and its number
_PARAMETER_ID = "groupcomm:id:"  # the same, for its `id`
_KEPT = "groupcomm:kept"  # loading it keeps the present value, as it must for a function
_VALUE_TYPES = IMMUTABLE | {torch.Size, torch.dtype}
_USUAL_ATTRIBUTES = private.OPTIMIZER_ATTRIBUTES | {"state", "param_groups"}
_LEAST_ADDRESS = 1 << 32
_first_values: "weakref.WeakKeyDictionary[Optimizer, dict[str, Any]]" = weakref.WeakKeyDictionary()


def adopt(optimizer: Optimizer) -> None:
    """Note its plain attributes as they were built. Some, such as a rank, are each task's own."""
    private.enable_step_hooks(optimizer)
    if optimizer not in _first_values:
        values = _Attributes(optimizer).encode_all().items()
        _first_values[optimizer] = {path: _KEPT if tensors_in(v) else v for path, v in values}


def list_extras(optimizer: Optimizer, state: Any = None) -> dict[str, Any]:
    """Return the extras by their paths, with no copy of a tensor. `state` is the `state_dict`."""
    if _is_plain(optimizer):
        return {}
    first = _first_values.get(optimizer, {})

    @functools.cache
    def list_saved() -> set[int]:
        return set(map(id, tensors_in(state or optimizer.state_dict()).values()))

    def is_extra(path: str, value: Any) -> bool:
        if tensors := tensors_in(value).values():
            return not list_saved().issuperset(map(id, tensors))
        return digest_each(leaves_of(value)) != digest_each(leaves_of(first.get(path, _KEPT)))

    return {p: v for p, v in _Attributes(optimizer).encode_all().items() if is_extra(p, v)}


def with_extras(optimizer: Optimizer, state: Any, *, is_prepared: bool = False) -> Any:
    """Return the optimizer's `state_dict` with its extras. A prepared one hides its tensors."""
    if not isinstance(state, dict):
        return state
    extras = list_extras(optimizer, None if is_prepared else state)
    return state | {EXTRAS: extras} if extras else state


def load_with_extras(optimizer: Optimizer, state: Any) -> None:
    """Undo `with_extras`, and any change of an attribute since then."""
    extras = state.get(EXTRAS, {}) if isinstance(state, dict) else {}
    attributes, first = _Attributes(optimizer), _first_values.get(optimizer, {})
    for path in list_extras(optimizer).keys() - extras.keys():
        if path in first:
            attributes.put(path, first[path])
        else:
            attributes.delete(path)
    with attributes.keeping_containers():
        optimizer.load_state_dict({k: state[k] for k in state if k != EXTRAS} if extras else state)
    for path, value in extras.items():
        attributes.put(path, value)


def _is_plain(optimizer: Optimizer) -> bool:
    return vars(optimizer).keys() <= _USUAL_ATTRIBUTES and private.has_plain_state_dict(optimizer)


class _Attributes:
    """Those of an optimizer and of the ones that it wraps, with numbers in place of parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._owners = {"": optimizer}
        self._filled: set[int] = set()  # the addresses of the tensors that `put` has written
        self._add_wrapped("", optimizer)
        groups = (g for each in self._owners.values() for g in getattr(each, "param_groups", ()))
        self._parameters = list({id(p): p for group in groups for p in group["params"]}.values())
        self._numbers = {id(p): number for number, p in enumerate(self._parameters)}
        # The values keep these ids from being used again.
        self._weights = {id(storage): storage for storage in map(_storage_of, self._parameters)}

    def _add_wrapped(self, path: str, optimizer: Optimizer) -> None:
        for key, value in vars(optimizer).items():
            parts = value.values() if isinstance(value, dict) else value
            is_container = isinstance(value, dict | list | tuple)
            for number, part in enumerate(parts if is_container else [value]):
                if isinstance(part, Optimizer) and part not in self._owners.values():
                    own = f"{path}{key}.{number}." if is_container else f"{path}{key}."
                    self._owners[own] = part
                    self._add_wrapped(own, part)

    def encode_all(self) -> dict[str, Any]:
        """Return each attribute, but for torch's own and for what every `state_dict` has."""
        outer = self._owners[""]
        covered = {"param_groups"} | ({"state"} if private.has_plain_state_dict(outer) else set())
        skipped = {id(vars(outer)[key]) for key in covered & vars(outer).keys()}
        return {
            path + key: self._encode(value)
            for path, owner in self._owners.items()
            for key, value in vars(owner).items()
            if key not in private.OPTIMIZER_ATTRIBUTES and id(value) not in skipped
        }

    def _encode(self, value: Any) -> Any:
        if type(value) is int and value in self._numbers:
            return f"{_PARAMETER_ID}{self._numbers[value]}"
        if id(value) in self._numbers:
            return f"{_PARAMETER}{self._numbers[id(value)]}"
        if _is_value(value):
            return copy.copy(value)
        if isinstance(value, Tensor):
            storage = _storage_of(value)
            is_view = storage is not None and id(storage) in self._weights
            return _KEPT if is_view or isinstance(value, nn.Parameter) else value
        if isinstance(value, dict):
            encoded = {self._encode(key): self._encode(part) for key, part in value.items()}
            if all(map(_is_portable_key, encoded)):
                return Counter(encoded) if type(value) is Counter else encoded
        elif type(value) is tuple:
            return tuple(map(self._encode, value))
        elif type(value) in (list, deque):
            return _refill(copy.copy(value), list(map(self._encode, value)))
        return _KEPT

    def _decode(self, value: Any, present: Any) -> Any:
        """Containers and tensors are filled in place, as other objects may share them."""
        if isinstance(value, str) and value.startswith((_PARAMETER, _PARAMETER_ID)):
            parameter = self._parameters[int(value.rpartition(":")[2])]
            return parameter if value.startswith(_PARAMETER) else id(parameter)
        if isinstance(value, dict):
            target = present if isinstance(present, dict) else type(value)()
            pairs = ((self._decode(key, None), part) for key, part in value.items())
            return _refill(target, {k: self._decode(part, target.get(k)) for k, part in pairs})
        if type(value) in (list, tuple, deque):
            old = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
            parts = [self._decode(part, old.get(number)) for number, part in enumerate(value)]
            if type(value) is tuple:
                return tuple(parts)
            return _refill(present if type(present) is type(value) else copy.copy(value), parts)
        if isinstance(value, Tensor) and self._may_fill(present, value):
            self._filled.add(present.data_ptr())
            present.data.copy_(value)
            return present
        if isinstance(value, str) and value == _KEPT:
            return present
        return value if isinstance(value, Tensor) else copy.copy(value)

    def _may_fill(self, present: Any, value: Tensor) -> bool:
        if not (type(present) is type(value) is Tensor and self._encode(present) is present):
            return False
        is_alike = (present.shape, present.dtype) == (value.shape, value.dtype)
        is_dense = present.layout == value.layout == torch.strided and present.is_contiguous()
        return is_alike and is_dense and present.data_ptr() not in self._filled

    def _locate(self, path: str) -> tuple[dict[str, Any], str]:
        key = path.rpartition(".")[2]
        return vars(self._owners[path.removesuffix(key)]), key

    def put(self, path: str, value: Any) -> None:
        """Set an attribute to what `encode_all` has given."""
        own, key = self._locate(path)
        own[key] = self._decode(value, own.get(key))

    def delete(self, path: str) -> None:
        own, key = self._locate(path)
        del own[key]

    @contextlib.contextmanager
    def keeping_containers(self) -> Iterator[None]:
        """torch loads into new lists and dicts, which would part a wrapper from what it wraps."""
        before = [
            (vars(owner), key, vars(owner)[key])
            for owner in self._owners.values()
            for key in ("state", "param_groups")
            if key in vars(owner) and len(self._owners) > 1
        ]
        yield
        for own, key, old in before:
            new, own[key] = own[key], old
            if new is not old:
                is_groups = key == "param_groups" and len(new) == len(old)
                _refill(old, list(map(_refill, old, new)) if is_groups else new)


def _is_value(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    parts = value if type(value) in (set, frozenset) else [value]
    return all(type(each) in _VALUE_TYPES for each in parts)


def _is_portable_key(key: Any) -> bool:
    """Another process has other addresses, so a dict that goes by them is left to its owner."""
    if type(key) is tuple:
        return all(map(_is_portable_key, key))
    return _is_value(key) and key != _KEPT and not (type(key) is int and key >= _LEAST_ADDRESS)


def _refill(container: Any, contents: Any) -> Any:
    if container is not contents:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)
    return container


def _storage_of(tensor: Tensor) -> object:
    with contextlib.suppress(RuntimeError):  # a sparse tensor has none
        return local(tensor).untyped_storage()
    return None
