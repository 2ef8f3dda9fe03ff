"""Keeps a sharded model's committed state in host memory, and moves it between tasks.

A *shard* is one task's part of every sharded tensor, packed into one buffer. The *skeleton* is the
rest of the state, which all tasks have, with a mark in the place of each sharded tensor.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from groupcomm.config.names import listing
from groupcomm.errors import MembershipChanged
from groupcomm.group import Group
from groupcomm.torch.state.entries import Collected
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.layout import Layout
from groupcomm.torch.training.state import RunState, rows_of, sharded_axis
from groupcomm.torch.training.tensors import Fingerprint, as_bytes, local, map_tensors

_MARK = "__dtensor__"  # holds an entry's number or, if every task has all of the tensor, its values
_CHUNK_BYTES = 16 << 20
_ALIGNMENT = 16


class Entry(NamedTuple):
    """A sharded tensor, as a whole."""

    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int

    def rows(self, count: int, index: int) -> range:
        """Return the rows that are in one of `count` shards."""
        return rows_of(self.shape[self.axis], count, index)

    def shape_in(self, count: int, index: int) -> tuple[int, ...]:
        """Return the shape of its part in that shard."""
        return *self.shape[: self.axis], len(self.rows(count, index)), *self.shape[self.axis + 1 :]


class Capture:
    """The live state, taken apart. `parts` are the sharded tensors' own, and no copies."""

    def __init__(self, state: RunState) -> None:
        self.entries: list[Entry] = []
        self.parts: list[Tensor] = []
        self._tensors: list[DTensor] = []
        self._of_optimizers = tuple(f"state.{name}." for name in state.optimizers)

        def take(tensor: Tensor, path: str) -> Any:
            if not isinstance(tensor, DTensor):
                return tensor.detach().clone()
            axis = sharded_axis(tensor, state.mesh, path.removeprefix("state."))
            if axis is None:
                return {_MARK: local(tensor).detach().clone()}
            self.entries.append(Entry(path, tuple(tensor.shape), tensor.dtype, axis))
            self._tensors.append(tensor)
            self.parts.append(local(tensor).detach())
            return {_MARK: len(self.entries) - 1}

        self.skeleton: Collected = map_tensors(state.collect(), take)
        self.skeleton["entries"] = list(map(tuple, self.entries))

    def digest(self) -> int:
        """Return a hash of the sharded tensors' names, types and shapes."""
        return zlib.crc32(repr(self.skeleton["entries"]).encode())

    def fingerprint(self) -> Fingerprint:
        """Return what shows whether the sharded tensors are changed later."""
        pairs = zip(self.entries, self._tensors, strict=True)
        sampled = (t for entry, t in pairs if not entry.path.startswith(self._of_optimizers))
        return Fingerprint(self._tensors, sampled)


def entries_of(skeleton: Collected) -> list[Entry]:
    """Return the sharded tensors that a skeleton has marks for."""
    return [Entry(*fields) for fields in skeleton["entries"]]


def fill_in(value: Any, sharded: Callable[[int], Any], whole: Callable[[Tensor], Any]) -> Any:
    """Return a copy of a skeleton, with what the functions give in place of its marks."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict) and _MARK in value:
            return (whole if isinstance(value[_MARK], Tensor) else sharded)(value[_MARK])
        if isinstance(value, dict):
            for key, part in value.items():
                value[key] = walk(part)
        elif type(value) in (list, tuple) or hasattr(value, "_make"):
            return getattr(value, "_make", type(value))(map(walk, value))
        return value

    return walk(map_tensors(value, lambda tensor, _: tensor.clone()))


def distribute(part: Tensor, mesh: DeviceMesh, entry: Entry | None = None) -> DTensor:
    """Return the DTensor of which this is the task's part or, with no `entry`, all."""
    inner = Shard(entry.axis) if entry else Replicate()
    whole = torch.empty(entry.shape if entry else part.shape, device="meta")
    placements = [*[Replicate()] * (mesh.ndim - 1), inner]
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


def _spans(entries: list[Entry], count: int, index: int) -> tuple[list[range], int]:
    spans, end = [], 0
    for entry in entries:
        nbytes = math.prod(entry.shape_in(count, index)) * entry.dtype.itemsize
        spans.append(range(end, end + nbytes))
        end += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
    return spans, end


class Packed:
    """One of `count` shards. `parts` are views of `flat`."""

    def __init__(
        self, entries: list[Entry], count: int, index: int, *, pinned: bool = False
    ) -> None:
        self.entries, self.count, self.index = entries, count, index
        self.spans, nbytes = _spans(entries, count, index)
        # NumPy asks for huge pages, which spares most of the faults of a buffer's first use.
        self.flat = torch.from_numpy(np.empty(nbytes + 1, np.uint8))[:nbytes]
        if pinned:
            self.flat = self.flat.pin_memory()
        self.parts = [
            self.flat[span.start : span.stop].view(entry.dtype).view(entry.shape_in(count, index))
            for entry, span in zip(entries, self.spans, strict=True)
        ]

    def copy_into(self, wholes: list[Tensor]) -> None:
        """Copy each part to its place in the whole tensor, as far as those are given."""
        for entry, whole, part in zip(self.entries, wholes, self.parts, strict=False):
            rows = entry.rows(self.count, self.index)
            whole.narrow(entry.axis, rows.start, len(rows)).copy_(part)

    def overlap(self, count: int, index: int) -> Iterator[Tensor]:
        """Yield views of what this shard has in common with one of another cut."""
        for entry, part in zip(self.entries, self.parts, strict=True):
            own, other = entry.rows(self.count, self.index), entry.rows(count, index)
            start, stop = max(own.start, other.start), min(own.stop, other.stop)
            if start < stop and part.numel():
                yield part.narrow(entry.axis, start - own.start, stop - start)


class Shards:
    """The shards that this task has of the last step that committed: its own, and its mirrors."""

    def __init__(
        self, capture: Capture, generation: Generation, mirrors: Mapping[int, int]
    ) -> None:
        self._generation, self._mirrors = generation, mirrors
        self._count, self.index = (
            generation.layout.shard_size,
            generation.rank % generation.layout.shard_size,
        )
        self.held: dict[int, Packed] = {}
        self._incoming: dict[int, Packed] = {}
        self._staging: Tensor | None = None
        self.skeleton, self._fingerprint = capture.skeleton, capture.fingerprint()

    def _room(self, pool: dict[int, Packed], entries: list[Entry], index: int) -> Packed:
        if index not in pool or pool[index].entries != entries:
            pool.pop(index, None)
            pinned = self._generation.device.type == "cuda"
            pool[index] = Packed(entries, self._count, index, pinned=pinned)
        return pool[index]

    def send_to_mirrors(self, capture: Capture) -> None:
        """Exchange the new shards, which count only after `commit`. All the tasks call this."""
        generation, entries = self._generation, capture.entries
        if not self._mirrors:
            return
        ends = {rank: _spans(entries, self._count, rank) for rank in self._mirrors}
        sources = [rank for rank, keeper in self._mirrors.items() if keeper == generation.rank]
        rooms = [self._room(self._incoming, entries, rank).flat for rank in sources]
        keeper = self._mirrors.get(generation.rank)
        spans, nbytes = ([], 0) if keeper is None else ends[generation.rank]
        pieces = [(span, as_bytes(part)) for span, part in zip(spans, capture.parts, strict=False)]
        if self._staging is None:
            self._staging = torch.zeros(_CHUNK_BYTES, dtype=torch.uint8, device=generation.device)
        for start in range(0, max(end for _, end in ends.values()), _CHUNK_BYTES):
            chunk = self._staging[: max(0, min(_CHUNK_BYTES, nbytes - start))]
            for span, data in pieces:
                low, high = max(span.start, start), min(span.stop, start + _CHUNK_BYTES)
                if low < high:
                    chunk[low - start : high - start] = data[low - span.start : high - span.start]
            targets = {
                r: room[start : start + _CHUNK_BYTES]
                for r, room in zip(sources, rooms, strict=True)
            }
            self._exchange(chunk, keeper, targets)

    def _exchange(self, chunk: Tensor, keeper: int | None, targets: dict[int, Tensor]) -> None:
        ranks, rooms = range(self._generation.size), list(targets.values())
        sent = [len(chunk) * (rank == keeper) for rank in ranks]
        received = [len(targets.get(rank, ())) for rank in ranks]
        is_direct = len(rooms) == 1 and chunk.is_cpu
        landing = rooms[0] if is_direct else chunk.new_empty(sum(received))
        dist.all_to_all_single(landing, chunk, received, sent, self._generation.data)
        if rooms and not is_direct:
            for room, part in zip(
                rooms, landing.split_with_sizes(list(map(len, rooms))), strict=True
            ):
                room.copy_(part, non_blocking=True)

    def commit(self, capture: Capture) -> None:
        """Make what was captured, and has reached its mirrors, the state to go back to."""
        for index in list(self._incoming):
            earlier, self.held[index] = self.held.get(index), self._incoming.pop(index)
            if earlier:
                self._incoming[index] = earlier
        self._keep_own(capture)

    def _keep_own(self, capture: Capture) -> None:
        own = self._room(self.held, capture.entries, self.index)
        for room, part in zip(own.parts, capture.parts, strict=True):
            room.copy_(part, non_blocking=True)
        self.skeleton, self._fingerprint = capture.skeleton, capture.fingerprint()

    def catch_up(self, capture: Capture, *, exactly: bool) -> bool:
        """Take in what the program has changed between steps. True if a mirror is now stale."""
        same = capture.entries == self.held[self.index].entries
        if same and exactly:  # a fingerprint may miss a write through `.data`
            pairs = zip(self.held[self.index].parts, capture.parts, strict=True)
            same = all(torch.equal(as_bytes(old), as_bytes(new).cpu()) for old, new in pairs)
        if same and capture.fingerprint().matches(self._fingerprint):
            self.skeleton = capture.skeleton
            return False
        self._keep_own(capture)
        return True

    def free_spare_memory(self) -> None:
        """Let go of all but the committed shards, before a rebuild."""
        self._incoming, self._staging = {}, None


def reshard(
    group: Group,
    held: Mapping[int, Packed],
    holders: list[list[str]],
    entries: list[Entry],
    layout: Layout,
) -> Packed | None:
    """Return this task's shard in the new layout. Its pieces come straight from their holders.

    `holders` lists, for each old shard, the tasks that have it. All of the group call this.
    """

    def source(old: int, task: str) -> str:
        names = holders[old]
        return task if task in names else names[layout.tasks.index(task) % len(names)]

    # A vote of the layout's tasks passes over the loss of a holder that is not among them.
    if lost := tuple(sorted(set(layout.tasks).union(*holders) - set(group.members))):
        raise MembershipChanged(f"the shards cannot move without {listing(lost)}", lost)
    me, count = group.task, layout.shard_size
    own = Packed(entries, count, layout.shard_of(me)) if me in layout.tasks else None
    sent: dict[str, list[Tensor]] = {name: [] for name in group.members}
    rooms: dict[str, list[Tensor]] = {name: [] for name in group.members}
    for old in range(len(holders)):
        for task in layout.tasks if me in holders[old] else ():
            if source(old, task) == me:
                sent[task] += held[old].overlap(count, layout.shard_of(task))
        if own:
            rooms[source(old, me)] += own.overlap(len(holders), old)
    group.alltoall(list(sent.values()), out=list(rooms.values()), on_failure="raise")
    return own


def gather(
    group: Group,
    held: Mapping[int, Packed],
    holders: list[list[str]],
    entries: list[Entry],
    *,
    keep: bool,
) -> list[Tensor]:
    """Return the whole tensors, or with no `keep` nothing. All of the group call this."""
    wholes = [torch.empty(e.shape, dtype=e.dtype, device="cpu") for e in entries if keep]
    for index, (holder, *_) in enumerate(holders):
        shard = held[index] if holder == group.task else Packed(entries, len(holders), index)
        group.broadcast(shard.flat, root=holder, out=shard.flat)
        shard.copy_into(wholes)
    return wholes
