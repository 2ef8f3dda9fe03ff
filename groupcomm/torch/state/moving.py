"""Moves snapshots between tasks over the data plane. All of the job's members make these calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from groupcomm.config.names import listing
from groupcomm.errors import MembershipChanged
from groupcomm.group import Group
from groupcomm.integration import GroupHandle
from groupcomm.torch.state.description import describe, read_description
from groupcomm.torch.state.snapshot import CPU, WHOLE, Shard, Snapshot, TensorSpec

_CALL_BYTES = 128 << 20  # which bounds the host memory that a device's tensors pass through
Holders = Sequence[Sequence[str]]  # for each shard, the tasks that have it
Held = Mapping[int, Snapshot]  # this task's shards, by their numbers


def send(
    job: GroupHandle,
    snapshot: Snapshot | None,
    source: str,
    takers: Sequence[str],
    device: torch.device,
    room_for: Callable[[TensorSpec], Tensor] | None = None,
) -> Snapshot | None:
    """Return, on the takers, the skeleton and the whole pieces of the source's snapshot.

    A taker receives each piece straight into the tensor that `room_for` gives, or else on the host.
    """
    if not takers:
        return None
    own, received = snapshot if job.task == source else None, None
    batches = list(_batches(own)) if own else []
    count = job.group.broadcast(len(batches), root=source)
    description = job.transfer(own and describe(own), source, takers)
    if job.task in takers:
        received = read_description(description, device)
        for number, spec in enumerate(received.specs):
            if spec.axis is None:
                received.pieces[number] = room_for(spec) if room_for else spec.allocate(CPU)
        batches = list(_batches(received))
    for parts in batches or [[]] * count:
        if own:
            staged = [part.cpu() for part in parts]
            job.transfer(staged, source, takers, out=staged)
            continue
        staged = [part if part.is_cpu else torch.empty_like(part, device=CPU) for part in parts]
        job.transfer(None, source, takers, out=staged or None)
        for part, values in zip(parts, staged, strict=True):
            if part is not values:
                part.copy_(values)
    return received


def _batches(snapshot: Snapshot) -> Iterator[list[Tensor]]:
    """Cut the whole pieces into flat runs, with about `_CALL_BYTES` in each list."""
    batch, nbytes = list[Tensor](), 0
    for spec, piece in zip(snapshot.specs, snapshot.pieces, strict=True):
        if spec.axis is not None or not piece.numel():
            continue
        flat = spec.in_memory_order(piece.data).reshape(-1)  # with a write counter of its own
        for part in flat.split(_CALL_BYTES // flat.itemsize):  # type: ignore[no-untyped-call]
            batch.append(part.contiguous())
            if (nbytes := nbytes + part.nbytes) >= _CALL_BYTES:
                yield batch
                batch, nbytes = [], 0
    if batch:
        yield batch


def reshard(
    group: Group,
    held: Held,
    holders: Holders,
    like: Snapshot | None,
    wanted: Mapping[str, Shard],
    names: Sequence[str] | None = None,
) -> Snapshot | None:
    """Return the sharded pieces that `wanted` gives this task, straight from their holders.

    `like` is any snapshot of the same state, which only tasks in `wanted` need. With `names`, which
    may be empty for all entries, the pieces are whole, and each gets memory of its own.
    """
    places = {task: place for place, task in enumerate(wanted)}

    def source(old: int, task: str) -> str:
        names = holders[old]
        return task if task in names else names[places[task] % len(names)]

    # The vote before this call has passed over the loss of a holder that is not in `wanted`.
    if lost := tuple(sorted(set(wanted).union(*holders) - set(group.members))):
        raise MembershipChanged(f"the shards cannot move without {listing(lost)}", lost)
    me, own = group.task, None
    if like and me in wanted and names is None:
        own = Snapshot.allocate(like.sharded_part().specs, wanted[me], CPU)
    elif like and me in wanted and names is not None:
        specs = like.sharded_part(names).specs
        own = Snapshot(None, specs, [spec.allocate(CPU) for spec in specs], WHOLE)
    held = {number: shard.sharded_part(names or ()) for number, shard in held.items()}
    sent: dict[str, list[Tensor]] = {name: [] for name in group.members}
    rooms: dict[str, list[Tensor]] = {name: [] for name in group.members}
    for old in range(len(holders)):
        for task, shard in wanted.items() if me in holders[old] else ():
            if source(old, task) == me:
                sent[task] += held[old].overlap(shard)
        if own:
            rooms[source(old, me)] += own.overlap(Shard(old, len(holders)))
    group.alltoall(list(sent.values()), out=list(rooms.values()), on_failure="raise")
    return own
