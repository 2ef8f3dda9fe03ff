"""Compares the state that tasks should have alike, and finds out who is right where they do not.

Tasks exchange digests. Only if those differ does one send its state, for the others to measure.
"""

import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupcomm.integration import GroupHandle
from groupcomm.torch.devices import describe_hardware
from groupcomm.torch.state import moving
from groupcomm.torch.state.entries import Entries
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.tensors import digest_each

_MOST_SOURCES = 3  # to try, where rounding makes all digests differ
# The share of a value by which one step's rounding may change it, by the bytes of its type.
_ROUNDING = {8: 1e-10, 4: 1e-5, 2: 3e-2}
_ON_OTHER_HARDWARE, _MOST_ROUNDING = 1e-3, 0.1
Leaves = dict[str, Any]  # by path


class Dispute(NamedTuple):
    """Some tasks have a part of the state otherwise than the `source`."""

    source: str
    takers: list[str]
    differences: dict[str, str]  # of those takers that differ by more than rounding
    has_majority: bool  # most of the proven tasks agree with the source
    repair: Callable[[], None] | None  # on a taker: makes its part the source's


class _Report(NamedTuple):
    shard: int
    digests: tuple[int, int]  # of what all tasks have, and of the shard
    hardware: str


class ComparisonMemory:
    """What one task remembers from one comparison to the next."""

    def __init__(self, *, is_exact: bool) -> None:
        self.is_exact = is_exact  # so no difference is one of rounding
        self.steps = 0  # since the state was known to be alike
        self.digests: dict[str, int] = {}  # of each value, as it was then
        self.one_sided: Counter[str] = Counter()  # how often only some tasks had changed a value


class Comparison:
    """All of the group's members make one. Those with no state to compare give no `entries`.

    What lies under a path that any task has `skipped` is left out.
    """

    def __init__(
        self,
        job: GroupHandle,
        entries: Entries | None,
        skipped: set[str],
        device: torch.device,
        memory: ComparisonMemory,
    ) -> None:
        self._skipped = skipped
        self._job, self._entries, self._device, self._memory = job, entries, device, memory
        self.live = entries.snapshot() if entries else None

    def find_disputes(self, proven: Collection[str], *, has_replicas: bool) -> list[Dispute]:
        """Compare. Shards are read only if the run `has_replicas` of them."""
        own, self._skipped = None, set().union(*self.gather(sorted(self._skipped)).values())
        if self.live:
            shard = self._select(self.live, True) if has_replicas else {}
            common, in_shard = digest_each(self._select(self.live, False)), digest_each(shard)
            self._earlier, self._memory.digests = self._memory.digests, common | in_shard
            digests = zlib.crc32(repr(common).encode()), zlib.crc32(repr(in_shard).encode())
            own = _Report(self.live.shard.number, digests, describe_hardware(self._device))
        reports = {task: _Report(*each) for task, each in self.gather(own).items() if each}
        self._is_mixed = len({each.hardware for each in reports.values()}) > 1
        circles = [(False, {task: each.digests[0] for task, each in reports.items()})]
        for number in sorted({each.shard for each in reports.values()}):
            circles += [(True, {t: r.digests[1] for t, r in reports.items() if r.shard == number})]
        return [
            self._settle(digests, [task for task in digests if task in proven], is_shard)
            for is_shard, digests in circles
            if len(set(digests.values())) > 1
        ]

    def gather(self, own: Any) -> dict[str, Any]:
        """Return each member's value. Raises if one is lost."""
        values = self._job.group.allgather(own, on_failure="raise")
        return dict(zip(self._job.group.members, values, strict=True))

    def _select(self, snapshot: Snapshot, is_shard: bool) -> Leaves:
        return {
            path: leaf
            for path, leaf in snapshot.leaves(sharded=is_shard).items()
            if self._skipped.isdisjoint(itertools.accumulate(path.split("."), "{}.{}".format))
        }

    def _settle(self, digests: Mapping[str, int], voters: list[str], is_shard: bool) -> Dispute:
        voters, me = voters or list(digests), self._job.task
        for digest, _ in Counter(digests[task] for task in voters).most_common(_MOST_SOURCES):
            source = next(task for task in voters if digests[task] == digest)
            takers = [task for task in digests if digests[task] != digest]
            received = (self._send_shard if is_shard else self._send_rest)(source, takers)
            found = ""
            if self.live and received:
                found = self._measure(*(self._select(s, is_shard) for s in (self.live, received)))
            differences = {task: text for task, text in self.gather(found).items() if text}
            if has_majority := 2 * len(differences.keys() & voters) < len(voters):
                break
        repair = functools.partial(self._repair, received, is_shard) if me in takers else None
        return Dispute(source, takers, differences, has_majority, repair)

    def _send_rest(self, source: str, takers: list[str]) -> Snapshot | None:
        return moving.send(self._job, self.live, source, takers, self._device)

    def _send_shard(self, source: str, takers: list[str]) -> Snapshot | None:
        own = self.live.sharded_part() if self.live else None
        sent = [piece.cpu() for piece in own.pieces] if own and self._job.task == source else None
        pieces = self._job.transfer(sent, source, takers)
        if not (self.live and own and self._job.task in takers):
            return None
        return self.live.with_sharded_part(replace(own, pieces=pieces))

    @torch.no_grad()
    def _repair(self, received: Any, is_shard: bool) -> None:
        assert self._entries
        own = self._entries.snapshot().sharded_part()
        if is_shard:
            for piece, right in zip(own.pieces, received.sharded_part().pieces, strict=True):
                piece.copy_(right)
        else:
            self._entries.restore(received.with_sharded_part(own), keeps_snapshot=True)

    def _measure(self, own: Leaves, other: Leaves) -> str:
        """Return the first value that differs by more than rounding, in words."""
        mine, theirs = digest_each(own), digest_each(other)
        self._memory.digests |= theirs
        for path in own | other:
            if mine.get(path) == theirs.get(path):
                continue
            if path in own and path in other:
                found = self._measure_leaf(own[path], other[path])
                if not found and self._is_one_sided(path, mine[path], theirs[path]):
                    found = "only some tasks change it"
            else:  # loading gives an optimizer's groups the defaults that they lack
                found = "" if ".param_groups." in path else "only some tasks have it"
            if found:
                return f"{path.removeprefix('state.')} ({found})"
        return ""

    def _is_one_sided(self, path: str, *digests: int) -> bool:
        """A slow average that only one task updates moves by less than rounding may."""
        self._memory.one_sided[path] += self._earlier.get(path) in digests and not self._is_mixed
        return self._memory.one_sided[path] > 1

    def _measure_leaf(self, own: Any, other: Any) -> str:
        if not all(isinstance(each, Tensor | float) for each in (own, other)):
            return "" if repr(own) == repr(other) else f"{own!r:.60} against {other!r:.60}"
        own, other = (_as_tensor(each) for each in (own, other))
        if own.shape != other.shape:
            return f"the shape {list(own.shape)} against {list(other.shape)}"
        share = 0.0
        if own.itemsize > 1 and (own.is_floating_point() or own.is_complex()):
            share = _ROUNDING[min(own.real.itemsize, max(2, other.real.itemsize))]
            share = max(share, _ON_OTHER_HARDWARE * self._is_mixed) * max(1, self._memory.steps)
        elif own.itemsize == 1 and self._is_mixed:  # quantized, so rounding may change any bit
            return ""
        wide = torch.complex128 if own.is_complex() else torch.float64
        own, other = own.flatten().to(wide), other.flatten().to(wide)
        typical = other.abs().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num(0, 0, 0).item()
        share = 0 if self._memory.is_exact else min(share, _MOST_ROUNDING)
        is_far = ~torch.isclose(own, other, rtol=share, atol=share * typical, equal_nan=True)
        if not is_far.any():
            return ""
        worst = ((own - other).abs().nan_to_num(math.inf) * is_far).nan_to_num(0).argmax()
        return f"{own[worst].item():.9g} against {other[worst].item():.9g}"


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    return torch.tensor(value, dtype=torch.float64, device="cpu")
