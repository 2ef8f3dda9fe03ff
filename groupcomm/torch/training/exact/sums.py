"""Adds up an exact step's gradients in the order of the batches, whichever tasks compute them.

Each task adds up one slice of every gradient, in float64, and gets that slice of each batch's from
the task that has computed it. So every element sees the same additions on any number of tasks.
"""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.backend import sparse
from groupcomm.torch.state.sharding import local_values
from groupcomm.torch.state.tensors import digest_each
from groupcomm.torch.training.exact.exchanges import GradientExchange
from groupcomm.torch.training.exact.slices import Slicing
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.gradients import BUCKET_BYTES, IN_BUCKET

_UNEVEN_PASSES = (
    "the tasks make their forward and backward passes in different orders, so an exact run cannot "
    "add the gradients in one order: make the same passes in every batch, and give weight=0 to a "
    "loss that should not count"
)
_ON_SHARDS = (
    "a sharded parameter has got a gradient outside its module's forward pass, which an exact run "
    "cannot add in order: compute that part of the loss in there, or use weight decay"
)
_IN_PARTS = (
    "a sharded module gets its gradient in several parts in one backward pass, so the bits would "
    "depend on the sharding: give use_reentrant=False to its activation checkpointing"
)


class OrderedSums:
    """Stands in for `GradientSums`, and takes the sharded parameters' gradients too.

    A batch's first backward pass is added to the other batches' first, and so on. Parameters go by
    their numbers, in which the plain ones come first.
    """

    def __init__(
        self, plain: list[nn.Parameter], sharded: list[nn.Parameter], generation: Generation
    ) -> None:
        self._plain, self.parameters, self._generation = plain, plain + sharded, generation
        self._numbers = {id(parameter): n for n, parameter in enumerate(self.parameters)}
        self._slicings = [Slicing(each, generation.size) for each in self.parameters]
        self._totals: dict[tuple[int, int], Tensor] = {}  # by the pass and the parameter
        self._buffers: dict[str, Tensor] = {}

    def begin(self, exchanges: Sequence[GradientExchange]) -> None:
        """Start a step."""
        self.begin_batch(-1, is_stand_in=True, is_observed=False)  # a task may compute none
        self._exchanges, self._used = deque(exchanges), set[tuple[int, int]]()
        self._sparse: list[tuple[int, int, int, sparse.Entries]] = []
        self.digests: dict[int, int] = {}  # of the observed batches' gradients

    def begin_batch(self, number: int, *, is_stand_in: bool, is_observed: bool) -> None:
        """Start on a batch. One that `is_observed` gets a digest, unless it has no gradient."""
        self._batch, self._is_stand_in, self._pass = number, is_stand_in, 0
        self._held: dict[tuple[int, int], Tensor] = {}
        self._reduced: set[tuple[int, int]] = set()
        self._parts: dict[str, int] | None = {} if is_observed else None

    def begin_pass(self, number: int) -> None:
        """Start on one of the batch's backward passes, which count from 0."""
        self._hold_gradients()
        self._pass = number

    def held(self) -> Iterable[Tensor]:
        """Return the plain parameters' gradients of this batch's earlier passes."""
        return self._held.values()

    def _hold_gradients(self) -> None:
        found = {n: p.grad for n, p in enumerate(self._plain) if p.grad is not None}
        self._observe(found)
        for number, gradient in found.items():
            self._plain[number].grad = None
            if gradient.is_sparse and not self._is_stand_in:
                self._sparse.append((self._pass, self._batch, number, sparse.entries_of(gradient)))
            elif not self._is_stand_in:
                self._held[self._pass, number] = gradient

    def _observe(self, gradients: Mapping[int, Tensor]) -> None:
        if self._parts is not None:
            leaves = {f"{self._pass}.{n}": local_values(each) for n, each in gradients.items()}
            self._parts |= digest_each(leaves)

    def add_sharded(
        self, parameters: Sequence[tuple[Tensor, Tensor]], passes: int, *, is_muted: bool
    ) -> None:
        """Take the gradients that FSDP is about to reduce, after so many `passes` of all tasks.

        Each sharded parameter comes with its whole.
        """
        wholes = {self._numbers[id(sharded)]: whole for sharded, whole in parameters}
        real = {n: w.grad for n, w in wholes.items() if w.grad is not None and not is_muted}
        for whole in wholes.values():
            whole.grad = None
        if not self._reduced.isdisjoint(keys := [(self._pass, number) for number in real]):
            raise ConfigError(_IN_PARTS)
        if real and passes != self._pass and not self._is_stand_in:
            raise ConfigError(_UNEVEN_PASSES)
        self._reduced.update(keys)
        self._observe(real)
        if self._exchanges:  # the batches that come after the last one are all stand-ins
            types = {n: whole.dtype for n, whole in wholes.items() if whole.requires_grad}
            self._add(self._exchanges[0], passes, types, real)

    def end_batch(self, stage: int) -> None:
        """Make the exchanges of this and earlier stages that need no later batch of this task's."""
        self._hold_gradients()
        if self._parts:
            self.digests[self._batch] = zlib.crc32(repr(sorted(self._parts.items())).encode())
        self._parts, sendable = None, (None, None if self._is_stand_in else self._batch)
        while self._exchanges and (first := self._exchanges[0]).stage <= stage:
            if first.batch not in sendable:
                break
            self._add_plain(self._exchanges.popleft())
        self._held = {}

    def _add_plain(self, exchange: GradientExchange) -> None:
        if not self._plain:
            return
        own = self._held if exchange.batch is not None else {}
        told = self._generation.world.group.allgather(list(own))
        keys = sorted({key for each in told for key in each})
        for number_of_pass in sorted({each for each, _ in keys}):
            numbers = [number for each, number in keys if each == number_of_pass]
            gradients = {number: own.get((number_of_pass, number)) for number in numbers}
            types = {n: private.gradient_type(self._plain[n]) for n in numbers}
            self._add(exchange, number_of_pass, types, gradients)

    @torch.no_grad()
    def _add(
        self,
        exchange: GradientExchange,
        number_of_pass: int,
        types: Mapping[int, torch.dtype],
        gradients: Mapping[int, Tensor | None],
    ) -> None:
        """A missing gradient goes as zeros. They change no bit, as no total is ever -0."""
        size, ranks = self._generation.size, sorted(exchange.senders)
        for dtype, numbers, lengths in self._cut(types):
            length = sum(lengths)
            sent = self._room("sent", dtype, size * (exchange.batch is not None), length)
            places = sent.split_with_sizes(lengths, dim=1) if len(sent) else ()
            for number, place in zip(numbers, places, strict=False):
                if (gradient := gradients.get(number)) is None:
                    place.zero_()
                else:
                    slices = self._slicings[number].cut(gradient)
                    place.view(slices.shape).copy_(slices)
            rows = sent if size == 1 else self._room("received", dtype, len(ranks), length)
            if size > 1:
                counts = [int(rank in ranks) for rank in range(size)], [int(len(sent) > 0)] * size
                dist.all_to_all_single(_real(rows), _real(sent), *counts, self._generation.data)
            wide = self._room("wide", torch.promote_types(dtype, torch.float64), 1, length)[0]
            totals = [self._total(number_of_pass, number, wide) for number in numbers]
            parts = wide.split_with_sizes(lengths)
            for sender in exchange.senders:
                wide.copy_(rows[ranks.index(sender)])
                private.add_each(totals, parts)

    def _total(self, number_of_pass: int, number: int, like: Tensor) -> Tensor:
        if (key := (number_of_pass, number)) not in self._totals:
            self._totals[key] = like.new_empty(self._slicings[number].length)
        if key not in self._used:
            self._used.add(key)
            self._totals[key].zero_()
        return self._totals[key]

    def _cut(self, types: Mapping[int, torch.dtype]) -> Iterator[tuple[Any, list[int], list[int]]]:
        """Yield buckets of parameters: each one's type, their numbers and their slices' lengths."""
        for dtype in dict.fromkeys(types.values()):
            buckets, nbytes = list[list[int]](), BUCKET_BYTES
            for number in (n for n in types if types[n] == dtype):
                if nbytes >= BUCKET_BYTES:
                    buckets, nbytes = [*buckets, []], 0
                buckets[-1].append(number)
                nbytes += self.parameters[number].numel() * dtype.itemsize
            for numbers in buckets:
                yield dtype, numbers, [self._slicings[number].length for number in numbers]

    def _room(self, role: str, dtype: torch.dtype, rows: int, length: int) -> Tensor:
        nbytes = rows * length * dtype.itemsize
        if role not in self._buffers or len(self._buffers[role]) < nbytes:
            device = self._generation.device
            self._buffers[role] = torch.empty(max(16, nbytes), dtype=torch.uint8, device=device)
        return self._buffers[role][:nbytes].view(dtype).view(rows, length)

    @torch.no_grad()
    def send_the_rest(self) -> bytes:
        """Give each parameter its summed gradient, and return which plain ones have any."""
        while self._exchanges:
            self._add_plain(self._exchanges.popleft())
        if any(parameter.grad is not None for parameter in self.parameters[len(self._plain) :]):
            raise ConfigError(_ON_SHARDS)
        totals: dict[int, Tensor] = {}
        for key in sorted(self._used):
            total = self._totals[key]
            totals[key[1]] = totals[key[1]].add_(total) if key[1] in totals else total
        for is_cut in False, True:
            self._share(
                {n: t for n, t in totals.items() if (self._slicings[n].shards > 1) == is_cut}
            )
        self._add_sparse()
        return bytes(IN_BUCKET * (parameter.grad is not None) for parameter in self._plain)

    def _share(self, totals: Mapping[int, Tensor]) -> None:
        """Round the slices, and give them to all replicas. All are of the same kind of slicing."""
        generation = self._generation
        types = {n: private.gradient_type(self.parameters[n]) for n in totals}
        for dtype, numbers, lengths in self._cut(types):
            replicas = self._slicings[numbers[0]].replicas
            rows = own = self._room("sent", dtype, 1, sum(lengths))
            private.copy_each([*own[0].split_with_sizes(lengths)], [totals[n] for n in numbers])
            if replicas > 1:
                is_all = replicas == generation.size
                group = generation.data if is_all else generation.mesh.get_group("replicate")
                rows = self._room("received", dtype, replicas, sum(lengths))
                private.all_gather_rows(_real(rows), _real(own), group)
            for number, slices in zip(numbers, rows.split_with_sizes(lengths, dim=1), strict=True):
                self.parameters[number].grad = self._slicings[number].join(slices)

    def _add_sparse(self) -> None:
        told = self._generation.world.group.allgather(self._sparse) if self._plain else []
        entries: dict[int, list[sparse.Entries]] = {}
        for *_, number, own in sorted((e for each in told for e in each), key=lambda e: e[:3]):
            entries.setdefault(number, []).append(own)
        for number, parts in entries.items():
            parameter, self._sparse = self._plain[number], []
            total = sparse.add_up(parts, mean=False).to(parameter.device)
            parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)

    @torch.no_grad()
    def finish(self, _: bytes, factor: float) -> None:
        """Make each plain parameter's gradient `factor` times the sum."""
        for parameter in self._plain if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values
