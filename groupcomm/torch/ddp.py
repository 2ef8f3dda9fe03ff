"""Makes DistributedDataParallel's gradient the survivors' mean, in the very step of a loss.

DDP divides by the world's size before it sums, bucket by bucket. So each wrapper that has no
communication hook gets one, which averages, and leaves the buckets untouched until the last one
is through: those from before a loss are then averaged again.
"""

import functools
import statistics
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _register_comm_hook
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from groupcomm.torch import sparse
from groupcomm.torch.process_group import ProcessGroup
from groupcomm.torch.staging import Staging, host_like, in_host_memory
from groupcomm.worker.collectives import Collectives

_prepared: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


@functools.cache
def install() -> None:
    """At the first forward pass, since until then the user may register a hook of their own."""
    usual: Callable[..., Any] = DistributedDataParallel._pre_forward

    @_disable_dynamo  # it cannot trace a process group that is written in Python
    def with_hook(self: Any, *inputs: Any, **keywords: Any) -> Any:
        if self not in _prepared and torch.is_grad_enabled():
            _prepared.add(self)
            if hasattr(self, "reducer") and not self._get_ddp_logging_data().get("comm_hook"):
                # With that option, the last bucket may never come.
                averager = _Averager(self.process_group, self.skip_all_reduce_unused_params)
                _register_comm_hook(self.reducer, averager, _Averager.take)
        return usual(self, *inputs, **keywords)

    @functools.wraps(usual)
    def pre_forward(self: Any, *inputs: Any, **keywords: Any) -> Any:
        ours = not self._use_python_reducer and isinstance(self.process_group, ProcessGroup)
        return (with_hook if ours else usual)(self, *inputs, **keywords)

    DistributedDataParallel._pre_forward = pre_forward  # type: ignore[method-assign]


@dataclass
class _Bucket:
    gradients: Tensor
    value: Any
    mean: Any  # None for sparse gradients
    promise: torch.futures.Future[Tensor]
    members: tuple[str, ...] = ()
    call: Any = None

    def start(self, group: Collectives) -> Any:
        if self.gradients.is_sparse:
            return group.allgather(self.value)
        return group.allreduce(self.value, "mean", out=self.mean)

    def deliver(self, result: Any, divisor: float) -> None:
        mean = sparse.add_up(result, mean=True) if self.gradients.is_sparse else result
        if divisor != 1:
            mean /= divisor
        self.promise.set_result(
            mean if in_host_memory(self.gradients) else self.gradients.copy_(mean)
        )


class _Averager:
    def __init__(self, process_group: ProcessGroup, one_by_one: bool) -> None:
        self._process_group, self._one_by_one = process_group, one_by_one
        self._buckets: list[_Bucket] = []
        self._means: dict[int, Tensor] = {}

    def take(self, given: Any) -> torch.futures.Future[Tensor]:
        gradients, index = given.buffer(), given.index()
        promise: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=[gradients.device] if gradients.is_cuda else None
        )
        if gradients.is_sparse:
            bucket = _Bucket(gradients, sparse.entries_of(gradients), None, promise)
        else:
            mean = self._means.get(index)
            if mean is None or (mean.shape, mean.dtype) != (gradients.shape, gradients.dtype):
                mean = self._means[index] = host_like(gradients)
            bucket = _Bucket(gradients, Staging().read(gradients), mean, promise)
        self._buckets.append(bucket)
        if given.is_last() or self._one_by_one:
            self._finish()
        else:
            bucket.call = bucket.start(self._process_group.group.nonblocking)
        return promise

    def _finish(self) -> None:
        group, buckets, self._buckets = self._process_group.group, self._buckets, []
        results = [bucket.call and bucket.call.result() for bucket in buckets]
        for bucket in buckets:
            bucket.members = bucket.call.members if bucket.call else ()
        while stale := [i for i, bucket in enumerate(buckets) if bucket.members != group.members]:
            results[stale[-1]] = buckets[stale[-1]].start(group)
            buckets[stale[-1]].members = group.members
        self._process_group.averaged_by = group.members
        scales = self._process_group.gradient_scales
        kept = statistics.fmean(scales[name] for name in group.members) if scales else 1.0
        for bucket, result in zip(buckets, results, strict=True):
            bucket.deliver(result, kept or 1.0)
