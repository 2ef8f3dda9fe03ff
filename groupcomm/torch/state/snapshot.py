"""`Snapshot`: the one form in which a run's state is copied, sent to other tasks and stored.

It has a *skeleton*, which is the nested state with a `Slot` in the place of each dense tensor, and
this task's *piece* of each of those tensors. A piece of a sharded tensor is a run of rows, whose
offset follows from the snapshot's `Shard`. Any other piece is the whole tensor.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from groupcomm.torch.devices import host_memory
from groupcomm.torch.state.tensors import TensorProxy, leaves_of, map_tensors

CPU = torch.device("cpu")
_ALIGNMENT = 16  # of the pieces in one buffer, in bytes
_HUGE_PAGE_BYTES = 4 << 20


class Shard(NamedTuple):
    """One of `total` equal cuts through every sharded tensor."""

    number: int = 0
    total: int = 1

    def rows(self, length: int) -> range:
        """Return this shard's part of an axis, as `torch.chunk` cuts it."""
        each = -(-length // self.total)
        return range(min(self.number * each, length), min((self.number + 1) * each, length))


WHOLE = Shard()


class TensorSpec(NamedTuple):
    """One of the state's tensors, as a whole."""

    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int | None = None  # along which it is sharded
    is_distributed: bool = False  # it is a DTensor, whether sharded or not
    is_on_accelerator: bool = False
    order: tuple[int, ...] = ()  # of its axes in memory, unless it is contiguous

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _shape_in_memory(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order) or self.shape

    def shape_in(self, shard: Shard) -> tuple[int, ...]:
        """Return the shape of a shard's piece."""
        if self.axis is None:
            return self.shape
        rows = shard.rows(self.shape[self.axis])
        return *self.shape[: self.axis], len(rows), *self.shape[self.axis + 1 :]

    def in_memory_order(self, piece: Tensor) -> Tensor:
        """Return a view of the piece that is contiguous, unless the piece has gaps."""
        return piece.permute(self.order) if self.order else piece

    def from_memory_order(self, values: Tensor) -> Tensor:
        """Undo `in_memory_order`. Fused optimizers need moments with their parameters' strides."""
        axes = range(len(self.order))
        return values.permute([self.order.index(axis) for axis in axes]) if axes else values

    def view_of(self, data: Tensor) -> Tensor:
        """Return the whole tensor, as a view of so many bytes."""
        return self.from_memory_order(data.view(self.dtype).view(self._shape_in_memory))

    def allocate(self, device: torch.device) -> Tensor:
        """Return room for the whole tensor."""
        if device.type == "cpu" and self.nbytes >= _HUGE_PAGE_BYTES:
            return self.view_of(host_memory(self.nbytes, CPU))
        room = torch.empty(self._shape_in_memory, dtype=self.dtype, device=device)
        return self.from_memory_order(room)


@dataclass
class LocalPart(TensorProxy):
    """A DTensor, as its part on this task. With no `axis`, every task has all of it."""

    values: Tensor
    shape: tuple[int, ...]
    axis: int | None


@dataclass
class Slot(TensorProxy):
    """Says how to make one of the skeleton's tensors from the pieces."""

    piece: int = -1
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None  # shape, strides and offset
    # A tensor subclass has no piece, but a class, the slots of its inner tensors, and the rest of
    # the arguments of `__tensor_unflatten__`.
    subclass: tuple[Any, ...] | None = None
    requires_grad: bool = False
    is_parameter: bool = False
    attributes: dict[str, Any] | None = None


@dataclass
class Prepared(TensorProxy):
    """A part of a state that was taken apart before, and all of whose tensors were left out."""

    skeleton: Any
    left_out: "LeftOut"


_LEFT_OUT = Slot()  # stands for a tensor that the snapshot lacks
LeftOut = dict[str, Tensor]  # by path
# Returns a DTensor's spec and piece, and None for any other tensor.
Split = Callable[[Tensor, str], tuple[TensorSpec, Tensor] | None]


@dataclass(frozen=True)
class Snapshot:
    """A state, or one shard of it. `pieces` has an entry for each of the `specs`."""

    skeleton: Any
    specs: list[TensorSpec]
    pieces: list[Tensor]
    shard: Shard = WHOLE
    buffer: Tensor | None = None  # that holds all the sharded pieces, if one does
    # Of live state: the tensor that each piece belongs to, on which torch counts the writes.
    owners: list[Tensor] = field(default_factory=list)
    left_out: LeftOut = field(default_factory=dict)  # of live state too

    @classmethod
    def take(
        cls,
        state: Any,
        shard: Shard = WHOLE,
        split: Split = lambda *_: None,
        *,
        longest: float = math.inf,
        leaves_out: Callable[[Tensor, str], bool] | None = None,
    ) -> "Snapshot":
        """Take nested state apart. The pieces share the state's memory, and the rest is copied."""
        finder, left_out = _PieceFinder(split), LeftOut()

        def slot_for(tensor: Tensor | Prepared, path: str) -> Any:
            if isinstance(tensor, Prepared):
                left_out.update(tensor.left_out)
                return tensor.skeleton
            if leaves_out and leaves_out(tensor, path):
                left_out[path] = tensor
                return _LEFT_OUT
            return finder.slot_for(tensor, path)

        skeleton = map_tensors(state, slot_for, longest=longest)
        found = finder.without_aliases()
        specs, pieces = [each.spec for each in found], [each.values for each in found]
        return cls(skeleton, specs, pieces, shard, None, [each.owner for each in found], left_out)

    @classmethod
    def allocate(cls, specs: list[TensorSpec], shard: Shard, device: torch.device) -> "Snapshot":
        """Return room on the host for sharded pieces only, which are to come from the device."""
        spans, nbytes = byte_spans(specs, shard)
        buffer = host_memory(nbytes, device)
        pieces = [
            buffer[span.start : span.stop].view(spec.dtype).view(spec.shape_in(shard))
            for spec, span in zip(specs, spans, strict=True)
        ]
        return cls(None, specs, pieces, shard, buffer)

    def assemble(
        self, place: Callable[[int, str], Any] | None = None, left_out: LeftOut | None = None
    ) -> Any:
        """Return the nested state. `place` gives what stands for a numbered piece at a path."""
        give = place or (lambda number, _: self.pieces[number])
        live = self.left_out if left_out is None else left_out
        detached: dict[int, Tensor] = {}  # so that a tensor in two places stays one

        def fill(slot: Slot | Tensor, path: str) -> Any:
            if not (isinstance(slot, Slot) and slot == _LEFT_OUT):
                return _fill(give, slot, path)
            return detached.setdefault(id(live[path]), live[path].detach())

        return map_tensors(self.skeleton, fill)

    def leaves(self, *, sharded: bool) -> dict[str, Any]:
        """Return, by path, the sharded pieces, or else all other dense tensors and plain values."""
        found, waiting = {}, list(leaves_of(self.skeleton).items())
        for path, leaf in waiting:
            if isinstance(leaf, Slot) and leaf.subclass:
                waiting += leaves_of(leaf.subclass[1], path).items()
            elif isinstance(leaf, Slot) and (self.specs[leaf.piece].axis is not None) == sharded:
                found[path] = _fill(lambda number, _: self.pieces[number], leaf, path).detach()
            elif not (sharded or isinstance(leaf, Slot) or _is_special(leaf)):
                found[path] = leaf
        return found

    def list_piece_specs(self) -> list[TensorSpec]:
        """Return the specs, with the pieces' own shapes."""
        return [spec._replace(shape=spec.shape_in(self.shard)) for spec in self.specs]

    def clone_on_host(self, rooms: dict[TensorSpec, Tensor] | None = None) -> "Snapshot":
        """Return a copy that no later step changes, and take any of the `rooms` that fit."""
        pieces, rooms = [], rooms or {}
        for spec, piece in zip(self.list_piece_specs(), self.pieces, strict=True):
            pieces.append((rooms.pop(spec) if spec in rooms else spec.allocate(CPU)).copy_(piece))
        return Snapshot(self.skeleton, self.specs, pieces, self.shard)

    def copy_to_host(self, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return the state of these entries, or else of all, with each tensor alone on the CPU."""

        def copy(number: int, _: str) -> Tensor:
            # Sharded pieces are whole only once they have been gathered into new memory.
            return self.pieces[number].to(CPU, copy=self.specs[number].axis is None)

        def detach(tensor: Tensor, _: str) -> Tensor:
            return tensor.detach().cpu() if tensor.requires_grad or not tensor.is_cpu else tensor

        entries = self.skeleton["state"]
        named = replace(self, skeleton={name: entries[name] for name in names or entries})
        state: dict[str, Any] = map_tensors(named.assemble(copy), detach)
        return state

    @property
    def nbytes(self) -> int:
        """The size of the pieces."""
        return sum(piece.nbytes for piece in self.pieces)

    def with_entries(self, **entries: Any) -> "Snapshot":
        """Return this snapshot with more entries, which hold no tensors, at its top level."""
        return replace(self, skeleton=self.skeleton | entries)

    def sharded_part(self, names: Sequence[str] = ()) -> "Snapshot":
        """Return the sharded pieces of these entries, or else of all. Tasks list them alike."""
        paths = tuple(f"state.{name}." for name in names) or ("",)
        specs = enumerate(self.specs)
        numbers = [n for n, spec in specs if spec.axis is not None and spec.path.startswith(paths)]
        kept, pieces = [self.specs[n] for n in numbers], [self.pieces[n] for n in numbers]
        owners = [self.owners[number] for number in numbers] if self.owners else []
        return Snapshot(None, kept, pieces, self.shard, self.buffer, owners)

    def with_sharded_part(self, other: "Snapshot", *, copies_rest: bool = False) -> "Snapshot":
        """Return this snapshot with another one's sharded pieces, as `sharded_part` lists them."""
        theirs, pieces = deque(zip(other.specs, other.pieces, strict=True)), []
        for spec, piece in zip(self.specs, self.pieces, strict=True):
            if theirs and spec == theirs[0][0]:
                pieces.append(theirs.popleft()[1])
            else:
                pieces.append(piece.clone() if copies_rest else piece)
        assert not theirs
        return Snapshot(self.skeleton, self.specs, pieces, other.shard, other.buffer)

    def overlap(self, other: Shard) -> list[Tensor]:
        """Return views of the rows that the sharded pieces have in common with another shard."""
        views = []
        for spec, piece in zip(self.specs, self.pieces, strict=True):
            if spec.axis is not None:
                length = spec.shape[spec.axis]
                own, theirs = self.shard.rows(length), other.rows(length)
                start, stop = max(own.start, theirs.start), min(own.stop, theirs.stop)
                if start < stop and piece.numel():
                    views.append(piece.narrow(spec.axis, start - own.start, stop - start))
        return views

    def copy_overlap_from(self, other: "Snapshot") -> None:
        """Copy the rows that both snapshots have."""
        for own, theirs in zip(self.overlap(other.shard), other.overlap(self.shard), strict=True):
            own.copy_(theirs)


def byte_spans(specs: list[TensorSpec], shard: Shard) -> tuple[list[range], int]:
    """Return where a shard's pieces lie in one buffer, and that buffer's length."""
    spans, end = [], 0
    for spec in specs:
        nbytes = math.prod(spec.shape_in(shard)) * spec.dtype.itemsize
        spans.append(range(end, end + nbytes))
        end += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
    return spans, end


def _fill(place: Callable[[int, str], Any], slot: Slot | Tensor, path: str) -> Any:
    if isinstance(slot, Tensor):
        return _clone(slot)
    if slot.subclass:
        kind, slots, *arguments = slot.subclass
        inner = {name: _fill(place, each, path) for name, each in slots.items()}
        tensor = kind.__tensor_unflatten__(inner, *arguments)
    else:
        tensor = place(slot.piece, path)
    if slot.view:
        shape, strides, offset = slot.view
        tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
    if slot.is_parameter:
        tensor = nn.Parameter(tensor, slot.requires_grad)
    elif slot.requires_grad or slot.attributes:
        tensor = tensor.detach().requires_grad_(slot.requires_grad)
    if slot.attributes:
        vars(tensor).update(slot.attributes)
    return tensor


class _Found(NamedTuple):
    slot: Slot
    spec: TensorSpec
    values: Tensor
    owner: Tensor


class _PieceFinder:
    """Gives each tensor of a state a slot, and collects the pieces."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._found: list[_Found] = []
        self._sharded: dict[int, _Found] = {}  # by the owner's id

    def slot_for(self, tensor: Tensor | LocalPart, path: str, owner: Tensor | None = None) -> Any:
        """Return a slot or, for a tensor that cannot be cut into plain memory, a copy."""
        if isinstance(tensor, LocalPart):
            spec = TensorSpec(path, tensor.shape, tensor.values.dtype, tensor.axis, True)
            return self._add_sharded(spec, tensor.values, tensor.values)
        is_plain, owner = type(tensor) in (Tensor, nn.Parameter), tensor if owner is None else owner
        if not is_plain and (piece := self._split(tensor, path)):
            return self._add_sharded(*piece, tensor)
        slot = Slot(
            requires_grad=tensor.requires_grad, is_parameter=isinstance(tensor, nn.Parameter)
        )
        if is_plain:
            if not _is_dense(tensor):
                return _clone(tensor)
            shape, order = tuple(tensor.shape), _memory_order(tensor)
            slot.attributes = dict(vars(tensor)) or None
            spec = TensorSpec(path, shape, tensor.dtype, None, False, not tensor.is_cpu, order)
            self._found.append(_Found(slot, spec, tensor.detach(), owner))
            return slot
        if not hasattr(tensor, "__tensor_flatten__"):
            return _clone(tensor)
        names, context = tensor.__tensor_flatten__()
        slots = {n: self.slot_for(getattr(tensor, n), f"{path}.{n}", owner) for n in names}
        slot.subclass = type(tensor), slots, context, tuple(tensor.shape), tensor.stride()
        return slot

    def _add_sharded(self, spec: TensorSpec, values: Tensor, owner: Tensor) -> Slot:
        """A tensor has one piece in each entry, and a parameter one for each of its names."""
        known = self._sharded.get(id(owner))
        is_alias = known and known.spec.path.split(".")[:2] == spec.path.split(".")[:2]
        if not (known and is_alias) or isinstance(owner, nn.Parameter):
            known = self._sharded[id(owner)] = _Found(Slot(), spec, values, owner)
            self._found.append(known)
        return known.slot

    def without_aliases(self) -> list[_Found]:
        """Number the pieces. A tensor that lies inside another, as a tied weight does, has none.

        A sharded tensor shares its piece only with itself, as an empty shard would hide an alias.
        """
        plain = (f for f in self._found if not f.spec.is_distributed and f.values.numel())
        bases: dict[int, _Found] = {}  # by the id of an alias's slot
        base = None
        for each in sorted(plain, key=lambda f: (f.values.data_ptr(), -f.values.nbytes)):
            if base and _lies_inside(each.values, base.values):
                bases[id(each.slot)] = base
            else:
                base = each
        kept = [each for each in self._found if id(each.slot) not in bases]
        for number, each in enumerate(kept):
            each.slot.piece = number
        for slot, _, values, _ in self._found:
            if base := bases.get(id(slot)):
                offset = (values.data_ptr() - base.values.data_ptr()) // values.itemsize
                slot.piece = base.slot.piece
                if not _is_same(values, base.values):
                    slot.view = tuple(values.shape), values.stride(), offset
        return kept


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not (
        is_special or tensor.is_conj() or tensor.is_neg()
    )


def _is_special(value: Any) -> bool:
    return isinstance(value, Tensor) and not (type(value) is Tensor and _is_dense(value))


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return ()
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _is_same(one: Tensor, other: Tensor) -> bool:
    return (one.data_ptr(), one.shape, one.stride()) == (
        other.data_ptr(),
        other.shape,
        other.stride(),
    )


def _lies_inside(inner: Tensor, outer: Tensor) -> bool:
    """`inner` does not start before `outer`."""
    offset, size = inner.data_ptr() - outer.data_ptr(), outer.nbytes
    if offset >= size or (inner.dtype, inner.device) != (outer.dtype, outer.device):
        return False
    last = sum(
        (length - 1) * step for length, step in zip(inner.shape, inner.stride(), strict=True)
    )
    is_covered = offset + last * inner.itemsize < size and offset % inner.itemsize == 0
    return _is_same(inner, outer) or (outer.is_contiguous() and is_covered)


def _clone(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    vars(clone).update(vars(tensor) | vars(clone))
    return clone
