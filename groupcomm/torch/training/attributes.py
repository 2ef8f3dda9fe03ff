"""Makes state of those plain attributes of modules that the program changes, such as a dropout's.

One that the batches set is a cache, and is left alone.
"""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from groupcomm.errors import ArgumentError
from groupcomm.log import warn_once
from groupcomm.torch import private
from groupcomm.torch.state.dict_watch import DictWatch
from groupcomm.torch.state.portable import Encoder
from groupcomm.torch.state.tensors import tensors_in

_OF_TORCH = frozenset(vars(nn.Module()))
_SCALARS = bool, int, float, str, type(None)
_CONTAINERS = list, dict, set
_LONGEST, _MOST_BYTES = 256, 1 << 20  # of a value whose first form is kept, to undo its change
_ABSENT = object()
Saved = dict[str, tuple[Any, ...]]  # by path: the value, or nothing if the attribute was deleted


class Attributes:
    """Watches the `roots` and all within them. With `only_simple`, only public scalars count."""

    def __init__(self, roots: Mapping[str, nn.Module], *, only_simple: bool) -> None:
        self._roots, self._only_simple = roots, only_simple
        self._modules: Mapping[str, nn.Module] = {}
        self._first: dict[str, Any] = {}
        self._changed: set[str] = set()
        self.caches: set[str] = set()  # with the buffers that the batches replace
        self._volatile: set[str] = set()  # modules whose tensors have been replaced
        self._counts: dict[str, deque[int]] = {}
        self._is_in_passes, self._changes = False, 0
        self._known: dict[str, tuple[Any, Any]] = {}
        self._scan()

    def _scan(self) -> list[str]:
        """Look at everything, and return the paths that differ from the last look."""
        before, modules, seen = self._known, self._modules, set[nn.Module]()
        named = (root.named_modules(seen, name) for name, root in self._roots.items())
        pairs = itertools.chain.from_iterable(named)
        self._modules = {path: m for path, m in pairs if not isinstance(m, torch.jit.ScriptModule)}
        dicts = (own for each in self._modules.values() for own in _dicts_of(each))
        self._dicts = DictWatch(dicts, ignored="training")
        places = [
            (f"{path}.{key}", own, key)
            for path, module in self._modules.items()
            for own in _dicts_of(module)
            for key in own
            if key not in _OF_TORCH
        ]
        buffers = {id(private.buffers_of(each)) for each in self._modules.values()}
        self._mutable = [
            own[key]
            for _, own, key in places
            if id(own) not in buffers and _contents(own[key]) is not None
        ]
        self._marks = self._read_marks()
        self._known = {
            path: (own[key], None if id(own) in buffers else _contents(own[key]))
            for path, own, key in places
        }
        changed = []
        for path in self._known.keys() | before.keys():
            (now, inside), (then, was_inside) = (
                each.get(path, (_ABSENT, None)) for each in (self._known, before)
            )
            owner = path.rpartition(".")[0]
            if owner not in self._modules or modules.get(owner) is not self._modules[owner]:
                self._first[path] = _keep(now)
            elif not (_is_same(now, then) and inside == was_inside):
                changed.append(path)
        return changed

    def _read_marks(self) -> list[Any]:
        return list(map(_contents, self._mutable))

    def note(self) -> None:
        """Find out what has changed since the last call."""
        if self._dicts.is_unchanged() and self._read_marks() == self._marks:
            return
        for path in self._scan():
            owner, _, key = path.rpartition(".")
            module, value = self._modules[owner], self._known.get(path, (_ABSENT,))[0]
            if isinstance(value, Tensor):
                self._volatile.add(owner)
            if self._is_in_passes and not key.startswith("_"):
                self._note_count(path, value)
            if self._is_in_passes or (isinstance(value, Tensor) and not value.is_leaf):
                self.caches.add(path)
            if path not in self.caches and key in vars(module) | self._deleted(path):
                self._changes += 1
                self._changed.add(path)
        self._changed -= self.caches

    def _note_count(self, path: str, value: Any) -> None:
        """A cache of a length may grow too, but not by the same amount each time."""
        if type(value) is int:
            (counts := self._counts.setdefault(path, deque(maxlen=5))).append(value)
            rises = {b - a for a, b in itertools.pairwise(counts)}
            if len(counts) == counts.maxlen and len(rises) == 1 and rises.pop() > 0:
                warn_once(
                    f"{path} counts something in the forward pass, so it differs with the number "
                    "of tasks and is not saved. If the result depends on it, make it a buffer"
                )

    def _deleted(self, path: str) -> dict[str, None]:
        first = self._first.get(path, _ABSENT)
        is_plain = path not in self._known and not isinstance(first, nn.Module | Tensor)
        return {path.rpartition(".")[2]: None} if is_plain else {}

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        """Surround forward passes, whose changes are caches."""
        self.note()
        self._is_in_passes = True
        try:
            yield
        finally:
            self.note()
            self._is_in_passes = False

    def count_changes(self) -> int:
        """Return a number that rises whenever the program changes an attribute."""
        self.note()
        return self._changes

    def find_carried_buffer(self) -> str:
        """Return a buffer that the passes replace by a number that they keep, as in dynamic RoPE.

        A cache that grows is no such buffer, as its values stay the same.
        """
        values = {path: self._known[path][0] for path in self.caches if path in self._known}
        keepers = {path.rpartition(".")[0] for path, value in values.items() if _is_number(value)}
        for path, value in values.items() if keepers else ():
            owner, _, key = path.rpartition(".")
            module = self._modules[owner]
            is_buffer = key in private.buffers_of(module) and not private.is_persistent(module, key)
            first = self._first.get(path, _ABSENT)
            is_alike = is_buffer and _are_alike_tensors(value, first)
            if owner in keepers and is_alike and not torch.equal(value, first.to(value.device)):
                return path
        return ""

    def list_uncompared(self) -> set[str]:
        """Return what may differ between tasks, as after a forward pass on the main one alone."""
        return self.caches | {
            path
            for path in self._changed
            if not isinstance(self._known.get(path, (_ABSENT,))[0], _SCALARS)
            or path.rpartition(".")[0] in self._volatile
        }

    def collect(self) -> Saved:
        """Return the attributes that the program has changed, as far as they can be saved."""
        if not self._is_in_passes:
            self.note()
        values = {path: self._known.get(path, ())[:1] for path in sorted(self._changed)}
        return {path: value for path, value in values.items() if self._can_save(path, value)}

    def _can_save(self, path: str, value: tuple[Any, ...]) -> bool:
        if self._only_simple and path.rpartition(".")[2].startswith("_"):
            return False
        if all(isinstance(each, _SCALARS) for each in value):
            return True
        try:
            is_plain = not self._only_simple and bool(Encoder().encode(value, path))
        except ArgumentError:
            return False
        # A list of a module's own parameters, as an RNN keeps one, must stay that.
        return is_plain and not any(isinstance(t, nn.Parameter) for t in tensors_in(value).values())

    def apply(self, saved: Saved) -> None:
        """Make the attributes those that `collect` gave, and undo any other change."""
        for path in self.collect().keys() - saved.keys():
            first = self._first.get(path, _ABSENT)
            self._set(path, () if first is _ABSENT else (_keep(first),))
        for path, value in saved.items():
            self._set(path, value)
        self._scan()
        self._changed = {path for path in saved if path.rpartition(".")[0] in self._modules}

    def _set(self, path: str, value: tuple[Any, ...]) -> None:
        owner, _, key = path.rpartition(".")
        own = vars(self._modules[owner]) if owner in self._modules else {}
        if not value:
            own.pop(key, None)
        elif _are_alike_tensors(own.get(key), value[0]):
            own[key].data.copy_(value[0])  # it may be a view of a weight
        else:
            own[key] = value[0]


def _dicts_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module), private.buffers_of(module)


def _contents(value: Any) -> Any:
    """Return what changes when a value is changed in place, or None if that is not watched."""
    if isinstance(value, Tensor):
        return private.write_count(value)
    if type(value) not in _CONTAINERS:
        return None
    items = value.values() if isinstance(value, dict) else value
    return len(value) if len(value) > _LONGEST else [*map(id, items)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, Tensor) and not value.dim())


def _keep(value: Any) -> Any:
    if type(value) is Tensor and not (value.is_sparse or value.is_meta):
        return value.detach().clone() if value.nbytes <= _MOST_BYTES else value
    return copy.copy(value) if type(value) in _CONTAINERS else value


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _SCALARS) and one == other)


def _are_alike_tensors(one: Any, other: Any) -> bool:
    are_tensors = type(one) is Tensor and type(other) is Tensor
    return are_tensors and (one.shape, one.dtype) == (other.shape, other.dtype)
