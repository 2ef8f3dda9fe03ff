"""Sums the gradients of parameters that every task has whole, while the backward pass goes on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from groupcomm.errors import GroupCommError
from groupcomm.torch.backend import sparse
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.training.generation import Generation

BUCKET_BYTES = 16 << 20
# What a task has for a parameter: a part in its bucket, or a gradient that came after that left.
IN_BUCKET, LATE, LATE_AND_SPARSE = 1, 2, 4


@dataclass
class _SumBucket:
    flat: Tensor
    views: dict[int, Tensor]  # by the parameter's number
    awaited: set[int] = field(default_factory=set)


class GradientSums:
    """All tasks send the same buckets in the same order, each as soon as it looks complete.

    Nobody knows which backward pass is the last, or which parameters it will reach. So both are
    guessed from earlier steps, and whatever comes too late for its bucket is summed afterwards.
    """

    _generation: Generation

    def __init__(self, parameters: list[nn.Parameter], bucketed: list[int]) -> None:
        self._parameters, self.bucketed = parameters, bucketed
        self._buckets = [self._make_bucket(numbers) for numbers in self._cut(bucketed)]
        self._bucket_of = {number: b for b in self._buckets for number in b.views}
        self._expected = set(bucketed)
        self._sent: list[Any] = []
        self._error: Exception | None = None
        self._flags = bytearray(len(parameters))
        self.is_overlapping = self.is_calling = False
        self.is_in_use = False  # from `begin` to `finish`, so a collective may write the buckets

    def _cut(self, numbers: list[int]) -> list[list[int]]:
        cuts: list[list[int]] = []
        latest: dict[object, tuple[list[int], int]] = {}
        for number in reversed(numbers):  # about the order in which gradients come
            parameter = self._parameters[number]
            kind = parameter.dtype, parameter.device
            bucket, nbytes = latest.get(kind, ([], BUCKET_BYTES))
            if nbytes >= BUCKET_BYTES:
                bucket, nbytes = [], 0
                cuts.append(bucket)
            bucket.append(number)
            latest[kind] = bucket, nbytes + parameter.nbytes
        return cuts

    def _make_bucket(self, numbers: list[int]) -> _SumBucket:
        like = [torch.empty_like(self._parameters[number], device="meta") for number in numbers]
        lengths = [each.numel() for each in like]
        flat = self._parameters[numbers[0]].new_zeros(sum(lengths))
        parts = zip(numbers, flat.split_with_sizes(lengths), like, strict=True)
        return _SumBucket(flat, {n: part.as_strided(p.shape, p.stride()) for n, part, p in parts})

    def begin(self, generation: Generation, before_wait: Callable[[], None]) -> None:
        """Start a step. `before_wait` is called before each sum that waits for the other tasks."""
        self._generation, self._before_wait, self.is_in_use = generation, before_wait, True
        self._sent, self._flags, self._error = [], bytearray(len(self._parameters)), None
        for bucket in self._buckets:
            bucket.awaited = self._expected.intersection(bucket.views)

    def note_gradient(self, number: int) -> None:
        """A backward pass has added to this parameter's gradient."""
        if self.is_overlapping and (bucket := self._bucket_of.get(number)):
            bucket.awaited.discard(number)
            try:
                while not self._error and self._is_next_complete():
                    self._send_next()
            except GroupCommError as error:  # the program may have weights to put back first
                self._error = error

    def _is_next_complete(self) -> bool:
        return len(self._sent) < len(self._buckets) and not self._buckets[len(self._sent)].awaited

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket, group = self._buckets[len(self._sent)], self._generation.data
        is_direct = bucket.flat.is_cpu and isinstance(group, ProcessGroup) and group.size() > 1
        inputs = []
        for number, view in bucket.views.items():
            parameter = self._parameters[number]
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                inputs.append(torch.zeros_like(view) if is_direct else view.zero_())
                continue
            is_alike = type(gradient) is Tensor and gradient.dtype == view.dtype
            inputs.append(gradient if is_direct and is_alike else view.copy_(gradient))
            parameter.grad, self._flags[number] = None, IN_BUCKET
        # With nothing left to overlap, a blocking call spares the handover to another thread.
        async_op = self.is_overlapping and len(self._sent) + 1 < len(self._buckets)
        outputs = list(bucket.views.values())
        if not async_op:
            self._before_wait()
        self._sent.append(
            self._call(group.sum_into, outputs, inputs, async_op=async_op)
            if is_direct
            else self._call(dist.all_reduce, bucket.flat, group=group, async_op=async_op)
        )

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._generation.size == 1:
            return None
        self.is_calling = True
        try:
            return function(*arguments, **keywords)
        finally:
            self.is_calling = False

    def send_the_rest(self) -> bytes:
        """Finish the buckets, and return what this task has for each parameter."""
        if self._error:
            raise self._error
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for work in filter(None, self._sent):
            work.wait()
        for number, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                self._flags[number] |= LATE_AND_SPARSE if parameter.grad.is_sparse else LATE
        self._expected = {number for number in self.bucketed if self._flags[number]}
        return bytes(self._flags)

    def own_slices(self) -> list[Tensor]:
        """Return this task's part of each bucket, of as many parts as there are tasks."""
        rank, size = self._generation.rank, self._generation.size
        return [bucket.flat.tensor_split(size)[rank] for bucket in self._buckets]

    @torch.no_grad()
    def finish(self, flags: bytes, factor: float) -> None:
        """Make each gradient `factor` times the sum. `flags` is the `or` of all the tasks'."""
        for bucket in self._buckets if factor != 1 else ():
            bucket.flat.mul_(factor)
        for number, (parameter, flag) in enumerate(zip(self._parameters, flags, strict=True)):
            total = self._bucket_of[number].views[number] if flag & IN_BUCKET else None
            if flag & (LATE | LATE_AND_SPARSE):
                late = self._sum_late(parameter, is_sparse=not flag & LATE).mul_(factor)
                total = late if total is None else total.add_(late)
            parameter.grad = total
        self.is_in_use = False

    def _sum_late(self, parameter: nn.Parameter, *, is_sparse: bool) -> Tensor:
        own = parameter.grad
        if is_sparse:
            entries = None if own is None else sparse.entries_of(own)
            gathered = [each for each in self._generation.world.group.allgather(entries) if each]
            return sparse.add_up(gathered, mean=False).to(parameter.device)
        dense = torch.zeros_like(parameter) if own is None else own.to_dense()
        total = dense.contiguous()
        self._call(dist.all_reduce, total, group=self._generation.data)
        return dense.copy_(total)
