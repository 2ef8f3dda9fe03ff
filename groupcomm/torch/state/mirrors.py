"""Keeps a sharded model's committed state in host memory: on its own task, and on a *mirror*."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from groupcomm.integration import copy_past_cache
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.state.snapshot import CPU, Shard, Snapshot, TensorSpec, byte_spans
from groupcomm.torch.state.tensors import Fingerprint, as_bytes, summarize

_CHUNK_BYTES = 16 << 20


class _Chunk(NamedTuple):
    """One exchange of a transfer, as one task sees it."""

    nbytes: int  # that it sends
    parts: list[tuple[int, slice, slice]]  # a piece's number, its bytes, and their place in here


class Mirrors:
    """One task's copies of the last snapshot.

    `keepers` gives, for each rank in `group` whose shard needs a mirror, the rank that keeps it.
    Tensors under the `unsampled` paths are watched by their write counters alone.
    """

    committed: Snapshot  # this task's own shard, with the skeleton and the whole pieces

    def __init__(
        self,
        group: Any,
        device: torch.device,
        keepers: Mapping[int, int],
        unsampled: tuple[str, ...],
    ) -> None:
        self._group, self._device, self.keepers = group, device, keepers
        self._unsampled, self._fingerprint = unsampled, Fingerprint(())
        self.held: dict[int, Snapshot] = {}  # the sharded pieces of its own shard and of others'
        self._incoming: dict[int, Snapshot] = {}
        self._staging: Tensor | None = None
        self._plan: tuple[list[TensorSpec], list[_Chunk]] = [], []
        self._sent: list[int] | None = None  # the pieces' numbers, unless all were sent
        self._summaries: dict[int, Tensor] = {}  # of the frozen pieces, as the mirrors have them
        self._new_summaries: dict[int, Tensor] = {}

    def find_unchanged(
        self, live: Snapshot, frozen: set[int], await_device: Callable[[], None]
    ) -> list[int]:
        """Return the numbers of the sharded pieces that need no new copy.

        Only those at the `frozen` addresses can be such, and all of their bytes are looked at.
        """
        own, held = live.sharded_part(), self.held.get(live.shard.number)
        pieces = enumerate(own.pieces if frozen else ())
        new = {n: summarize(p) for n, p in pieces if p.data_ptr() in frozen or not p.numel()}
        self._new_summaries = new
        known = [n for n in new if n in self._summaries] if held and held.specs == own.specs else []
        if not known:
            return []
        flags = torch.stack([(new[n] == self._summaries[n]).all() for n in known])
        await_device()
        return [number for number, is_same in zip(known, flags.tolist(), strict=True) if is_same]

    def send(self, live: Snapshot, unchanged: set[int]) -> None:
        """Exchange the new shards, which count only after `commit`. All the tasks call this."""
        own, rank, total = live.sharded_part(), self._group.rank(), live.shard.total
        numbers = [number for number in range(len(own.specs)) if number not in unchanged]
        specs = [own.specs[number] for number in numbers]
        # A mirror must copy a part into its place, whereas it takes over a whole shard as it is.
        is_part = 2 * sum(each.nbytes for each in specs) < sum(each.nbytes for each in own.specs)
        self._sent, specs = (numbers, specs) if is_part else (None, own.specs)
        if not self.keepers:
            return
        pieces = [own.pieces[number] for number in numbers] if is_part else own.pieces
        rooms = {
            each: self._room(self._incoming, specs, Shard(each, total))
            for each, keeper in self.keepers.items()
            if keeper == rank
        }
        if self._device == CPU and isinstance(self._group, ProcessGroup):  # which needs no packing
            ranks = range(self._group.size())
            sent = [pieces * (each == self.keepers.get(rank)) for each in ranks]
            out = [rooms[each].pieces if each in rooms else [] for each in ranks]
            self._group.group.alltoall(sent, out=out)
            return
        if self._plan[0] != specs:
            self._plan = specs, self._plan_chunks(specs, total)
        self._send_in_chunks(list(map(as_bytes, pieces)), rooms)

    def _send_in_chunks(self, data: list[Tensor], rooms: dict[int, Snapshot]) -> None:
        if self._staging is None:
            self._staging = torch.zeros(2, _CHUNK_BYTES, dtype=torch.uint8, device=self._device)
        keeper, finishes = self.keepers.get(self._group.rank()), []
        for number, (nbytes, parts) in enumerate(self._plan[1]):
            chunk, span = self._staging[number % 2, :nbytes], _span_of(number)
            for piece, source, target in parts:
                chunk[target] = data[piece][source]
            targets = {n: room.buffer[span] for n, room in rooms.items() if room.buffer is not None}
            finishes.append(self._start_exchange(chunk, keeper, targets))
            if number:  # the chunk before goes to the host while this one is on its way
                finishes.pop(0)()
        for finish in finishes:
            finish()

    def _plan_chunks(self, specs: list[TensorSpec], total: int) -> list[_Chunk]:
        rank = self._group.rank()
        # No shard is longer than the first.
        count = -(-byte_spans(specs, Shard(0, total))[1] // _CHUNK_BYTES)
        spans, nbytes = byte_spans(specs if rank in self.keepers else [], Shard(rank, total))
        chunks = [_Chunk(len(range(nbytes)[_span_of(number)]), []) for number in range(count)]
        for piece, span in enumerate(spans):
            for number in range(span.start // _CHUNK_BYTES, -(-span.stop // _CHUNK_BYTES)):
                start = number * _CHUNK_BYTES
                low, high = max(span.start, start), min(span.stop, start + _CHUNK_BYTES)
                source = slice(low - span.start, high - span.start)
                chunks[number].parts.append((piece, source, slice(low - start, high - start)))
        return chunks

    def _start_exchange(
        self, chunk: Tensor, keeper: int | None, targets: dict[int, Tensor]
    ) -> Callable[[], None]:
        ranks, rooms = range(self._group.size()), list(targets.values())
        sent = [len(chunk) * (rank == keeper) for rank in ranks]
        received = [len(targets.get(rank, ())) for rank in ranks]
        is_direct = len(rooms) == 1 and chunk.is_cpu
        landing = rooms[0] if is_direct else chunk.new_empty(sum(received))
        work = dist.all_to_all_single(landing, chunk, received, sent, self._group, async_op=True)

        def finish() -> None:
            work.wait()
            if rooms and not is_direct:
                parts = landing.split_with_sizes(list(map(len, rooms)))
                for room, part in zip(rooms, parts, strict=True):
                    room.copy_(part, non_blocking=True)

        return finish

    def commit(self, live: Snapshot) -> None:
        """Make the state that `send` has mirrored the one to go back to."""
        for number in list(self._incoming):
            if self._sent is not None:
                for place, piece in zip(self._sent, self._incoming[number].pieces, strict=True):
                    self.held[number].pieces[place].copy_(piece)
                continue
            earlier, self.held[number] = self.held.get(number), self._incoming.pop(number)
            if earlier:
                self._incoming[number] = earlier
        self._keep(live, self._sent)
        self._summaries = self._new_summaries

    def catch_up(self, live: Snapshot, *, exactly: bool, is_checked: bool = False) -> bool:
        """Take in what the program has changed between steps. True if a mirror is now stale.

        With `is_checked`, the sharded pieces are known to have the committed values.
        """
        old, new = self.held[live.shard.number], live.sharded_part()
        fingerprint = self._take_fingerprint(new)
        is_same = new.specs == old.specs and (is_checked or fingerprint.matches(self._fingerprint))
        if is_same and exactly:  # a fingerprint may miss a write through `.data`
            pairs = zip(new.pieces, old.pieces, strict=True)
            is_same = all(torch.equal(as_bytes(now).cpu(), as_bytes(then)) for now, then in pairs)
        if is_same:
            self.committed = live.with_sharded_part(old, copies_rest=True)
            self._fingerprint = fingerprint
        else:
            self._keep(live)
            self._summaries = {}
        return not is_same

    def free_spare_memory(self) -> None:
        """Let go of all but the committed shards, before a rebuild."""
        self._incoming, self._staging, self._fingerprint = {}, None, Fingerprint(())

    def _keep(self, live: Snapshot, numbers: list[int] | None = None) -> None:
        new = live.sharded_part()
        own = self._room(self.held, new.specs, live.shard)
        has_one_thread = torch.get_num_threads() == 1
        for number in range(len(new.pieces)) if numbers is None else numbers:
            room, piece = own.pieces[number], new.pieces[number]
            if not (has_one_thread and copy_past_cache(room, piece)):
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
        return Fingerprint([*part.owners, *part.pieces], sampled, self._fingerprint)


def _span_of(chunk: int) -> slice:
    return slice(chunk * _CHUNK_BYTES, (chunk + 1) * _CHUNK_BYTES)


def digest_specs(live: Snapshot) -> int:
    """Return a hash of the sharded tensors' names, types and shapes, which all tasks must share."""
    return _digest(tuple(live.sharded_part().specs))


@functools.lru_cache(maxsize=1)
def _digest(specs: tuple[TensorSpec, ...]) -> int:
    return zlib.crc32(repr(specs).encode())


def checksum(live: Snapshot) -> int:
    """Return a sum of the sharded pieces' bytes."""
    return sum(int(as_bytes(piece).sum()) for piece in live.sharded_part().pieces)
