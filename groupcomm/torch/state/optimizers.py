"""Saves and restores what an optimizer keeps outside its `state_dict`.

Many published ones count their steps in an attribute, or wrap another optimizer whose moments they
leave out. These *extras* are the attributes with tensors, and the plain ones that have changed.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from groupcomm.torch import private
from groupcomm.torch.state.sharding import local
from groupcomm.torch.state.tensors import tensors_in

EXTRAS = "groupcomm_extras"  # their key in the optimizer's state
_PARAMETER = "groupcomm:parameter:"  # and its number
_KEPT = "groupcomm:kept"  # in place of a value that is no state, such as a function
_SCALARS = bool, int, float, complex, str, bytes, type(None), np.generic
_first_values: "weakref.WeakKeyDictionary[Optimizer, dict[str, Any]]" = weakref.WeakKeyDictionary()


def adopt(optimizer: Optimizer) -> None:
    """Note its plain attributes as they were built. Some, such as a rank, are each task's own."""
    private.enable_step_hooks(optimizer)
    if optimizer not in _first_values:
        values = _Attributes(optimizer).encode_all().items()
        _first_values[optimizer] = {path: _KEPT if tensors_in(v) else v for path, v in values}


def list_extras(optimizer: Optimizer) -> dict[str, Any]:
    """Return them by their paths. Their tensors are the optimizer's own, and no copies."""
    if _is_plain(optimizer):
        return {}
    values, first = _Attributes(optimizer).encode_all(), _first_values.get(optimizer, {})
    tensors = {path: set(map(id, tensors_in(value).values())) for path, value in values.items()}
    saved = tensors_in(optimizer.state_dict()).values() if any(tensors.values()) else ()
    known = set(map(id, saved))
    return {
        path: value
        for path, value in values.items()
        if (tensors[path] - known if tensors[path] else value != first.get(path, _KEPT))
    }


def with_extras(optimizer: Optimizer, state: Any) -> Any:
    """Add them to the optimizer's `state_dict`."""
    extras = list_extras(optimizer) if isinstance(state, dict) else {}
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
    with contextlib.nullcontext() if _is_plain(optimizer) else attributes.keeping_containers():
        optimizer.load_state_dict({k: state[k] for k in state if k != EXTRAS} if extras else state)
    for path, value in extras.items():
        attributes.put(path, value)


def _is_plain(optimizer: Optimizer) -> bool:
    has_no_more = vars(optimizer).keys() <= private.OPTIMIZER_ATTRIBUTES | {"state", "param_groups"}
    return has_no_more and private.has_plain_state_dict(optimizer)


class _Attributes:
    """Those of an optimizer and of the ones that it wraps, with numbers in place of parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._owners = {"": optimizer}
        self._filled: set[int] = set()  # the addresses of the tensors that `put` has written
        self._add_wrapped("", optimizer)
        groups = (g for each in self._owners.values() for g in getattr(each, "param_groups", ()))
        self._parameters = list({id(p): p for group in groups for p in group["params"]}.values())
        self._numbers = {id(p): number for number, p in enumerate(self._parameters)}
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
        covered = {"param_groups", *["state"] * private.has_plain_state_dict(outer)}
        skipped = {id(vars(outer)[key]) for key in covered & vars(outer).keys()}
        return {
            path + key: self._encode(value)
            for path, owner in self._owners.items()
            for key, value in vars(owner).items()
            if key not in private.OPTIMIZER_ATTRIBUTES and id(value) not in skipped
        }

    def _encode(self, value: Any) -> Any:
        if isinstance(value, _SCALARS):
            return value
        if id(value) in self._numbers:
            return f"{_PARAMETER}{self._numbers[id(value)]}"
        if isinstance(value, Tensor):
            storage = _storage_of(value)
            is_view = storage is not None and id(storage) in self._weights
            return _KEPT if is_view or isinstance(value, nn.Parameter) else value
        if isinstance(value, dict):
            if all(isinstance(key, _SCALARS) or id(key) in self._numbers for key in value):
                return {self._encode(key): self._encode(part) for key, part in value.items()}
        elif type(value) in (list, tuple, deque):
            return (tuple if type(value) is tuple else list)(map(self._encode, value))
        return _KEPT

    def _decode(self, value: Any, present: Any) -> Any:
        """Containers and tensors are filled in place, as other objects may share them."""
        if isinstance(value, str) and value.startswith(_PARAMETER):
            return self._parameters[int(value.removeprefix(_PARAMETER))]
        if isinstance(value, dict):
            target = present if isinstance(present, dict) else {}
            pairs = ((self._decode(key, None), part) for key, part in value.items())
            return _refill(target, {k: self._decode(part, target.get(k)) for k, part in pairs})
        if isinstance(value, list | tuple):
            old = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
            parts = [self._decode(part, old.get(number)) for number, part in enumerate(value)]
            is_mutable = isinstance(present, list | deque)
            return _refill(present, parts) if is_mutable else type(value)(parts)
        if isinstance(value, Tensor) and self._may_fill(present, value):
            self._filled.add(present.data_ptr())
            present.data.copy_(value)
            return present
        return present if isinstance(value, str) and value == _KEPT else value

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
            if key in vars(owner)
        ]
        yield
        for own, key, old in before:
            new, own[key] = own[key], old
            if new is not old:
                is_groups = key == "param_groups" and len(new) == len(old)
                _refill(old, list(map(_refill, old, new)) if is_groups else new)


def _refill(container: Any, contents: Any) -> Any:
    if container is not contents:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)
    return container


def _storage_of(tensor: Tensor) -> object:
    with contextlib.suppress(RuntimeError):  # a sparse tensor has none
        return local(tensor).untyped_storage()
    return None
