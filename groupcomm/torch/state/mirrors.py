"""Keeps a sharded model's committed state in host memory: on its own task, and on a *mirror*."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from groupcomm.torch.state.snapshot import Shard, Snapshot, TensorSpec, byte_spans
from groupcomm.torch.state.tensors import Fingerprint, as_bytes

_CHUNK_BYTES = 16 << 20


class Mirrors:
    """One task's copies of the last step that committed.

    `keepers` gives, for each rank in `group` whose shard needs a mirror, the rank that keeps it.
    Tensors under the `unsampled` paths are watched by their write counters alone.
    """

    committed: Snapshot  # this task's own shard, with the skeleton and the whole pieces
    _fingerprint: Fingerprint

    def __init__(
        self,
        group: Any,
        device: torch.device,
        keepers: Mapping[int, int],
        unsampled: tuple[str, ...],
    ) -> None:
        self._group, self._device, self._keepers = group, device, keepers
        self._unsampled = unsampled
        self.held: dict[int, Snapshot] = {}  # the sharded pieces of its own shard and of others'
        self._incoming: dict[int, Snapshot] = {}
        self._staging: Tensor | None = None

    def send(self, live: Snapshot) -> None:
        """Exchange the new shards, which count only after `commit`. All the tasks call this."""
        if not self._keepers:
            return
        own, rank, total = live.sharded_part(), self._group.rank(), live.shard.total
        places = {each: byte_spans(own.specs, Shard(each, total)) for each in self._keepers}
        rooms = {
            each: self._room(self._incoming, own.specs, Shard(each, total)).buffer
            for each, keeper in self._keepers.items()
            if keeper == rank
        }
        spans, nbytes = places.get(rank, ([], 0))
        parts = [(span, as_bytes(piece)) for span, piece in zip(spans, own.pieces, strict=False)]
        if self._staging is None:
            self._staging = torch.zeros(_CHUNK_BYTES, dtype=torch.uint8, device=self._device)
        for start in range(0, max(end for _, end in places.values()), _CHUNK_BYTES):
            stop = start + _CHUNK_BYTES
            chunk = self._staging[: max(0, min(stop, nbytes) - start)]
            for span, data in parts:
                low, high = max(span.start, start), min(span.stop, stop)
                if low < high:
                    chunk[low - start : high - start] = data[low - span.start : high - span.start]
            targets = {each: room[start:stop] for each, room in rooms.items() if room is not None}
            self._exchange(chunk, self._keepers.get(rank), targets)

    def _exchange(self, chunk: Tensor, keeper: int | None, targets: dict[int, Tensor]) -> None:
        ranks, rooms = range(self._group.size()), list(targets.values())
        sent = [len(chunk) * (rank == keeper) for rank in ranks]
        received = [len(targets.get(rank, ())) for rank in ranks]
        is_direct = len(rooms) == 1 and chunk.is_cpu
        landing = rooms[0] if is_direct else chunk.new_empty(sum(received))
        dist.all_to_all_single(landing, chunk, received, sent, self._group)
        if rooms and not is_direct:
            parts = landing.split_with_sizes(list(map(len, rooms)))
            for room, part in zip(rooms, parts, strict=True):
                room.copy_(part, non_blocking=True)

    def commit(self, live: Snapshot) -> None:
        """Make the state that `send` has mirrored the one to go back to."""
        for number in list(self._incoming):
            earlier, self.held[number] = self.held.get(number), self._incoming.pop(number)
            if earlier:
                self._incoming[number] = earlier
        self._keep(live)

    def catch_up(self, live: Snapshot, *, exactly: bool) -> bool:
        """Take in what the program has changed between steps. True if a mirror is now stale."""
        old, new = self.held[live.shard.number], live.sharded_part()
        is_same = new.specs == old.specs and self._take_fingerprint(new).matches(self._fingerprint)
        if is_same and exactly:  # a fingerprint may miss a write through `.data`
            pairs = zip(new.pieces, old.pieces, strict=True)
            is_same = all(torch.equal(as_bytes(now).cpu(), as_bytes(then)) for now, then in pairs)
        if is_same:
            self.committed = live.with_sharded_part(old, copies_rest=True)
        else:
            self._keep(live)
        return not is_same

    def free_spare_memory(self) -> None:
        """Let go of all but the committed shards, before a rebuild."""
        self._incoming, self._staging = {}, None

    def _keep(self, live: Snapshot) -> None:
        new = live.sharded_part()
        own = self._room(self.held, new.specs, live.shard)
        for room, piece in zip(own.pieces, new.pieces, strict=True):
            room.copy_(piece, non_blocking=True)
        self.committed = live.with_sharded_part(own, copies_rest=True)
        self._fingerprint = self._take_fingerprint(new)

    def _room(self, pool: dict[int, Snapshot], specs: list[TensorSpec], shard: Shard) -> Snapshot:
        if shard.number not in pool or pool[shard.number].specs != specs:
            pool.pop(shard.number, None)  # before its successor takes memory
            pool[shard.number] = Snapshot.allocate(specs, shard, self._device)
        return pool[shard.number]

    def _take_fingerprint(self, part: Snapshot) -> Fingerprint:
        pairs = zip(part.specs, part.pieces, strict=True)
        sampled = (piece for spec, piece in pairs if not spec.path.startswith(self._unsampled))
        return Fingerprint([*part.owners, *part.pieces], sampled)


def digest_specs(live: Snapshot) -> int:
    """Return a hash of the sharded tensors' names, types and shapes, which all tasks must share."""
    return zlib.crc32(repr(live.sharded_part().specs).encode())


def checksum(live: Snapshot) -> int:
    """Return a sum of the sharded pieces' bytes."""
    return sum(int(as_bytes(piece).sum()) for piece in live.sharded_part().pieces)
