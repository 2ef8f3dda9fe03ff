"""Makes DistributedDataParallel's gradient the survivors' mean, in the very step of a loss.

DDP divides by the world's size before it sums, bucket by bucket. So each wrapper gets a
communication hook, which averages, and leaves the buckets untouched until the last one is through:
those from before a loss are then averaged again. A hook of the user's takes its place.
"""

import statistics
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from groupcomm.errors import MembershipChanged
from groupcomm.runtime.api import Collectives
from groupcomm.torch import private, rescue
from groupcomm.torch.backend import sparse
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.backend.staging import HostStaging, has_streams, host_like, in_host_memory
from groupcomm.torch.scope import Scope

_REPLICAS = Scope(replicas=True)
_averagers: weakref.WeakKeyDictionary[Any, "_Averager"] = weakref.WeakKeyDictionary()  # by reducer


def install() -> None:
    private.around_ddp(
        lambda ddp: isinstance(ddp.process_group, ProcessGroup),
        new_reducer=_add_averager,
        own_calls=_among_replicas,
        forward=_among_replicas,
        shadow_step=_shadow_step,
        final_sync=_final_sync,
    )
    private.on_comm_hook(_take_users_hook)


def _add_averager(ddp: Any) -> None:
    # torch leaves these uninitialized, and a rank that joins before its first step sends them.
    private.usage_counts(ddp).zero_()
    averager = _averagers[ddp.reducer] = _Averager(ddp)
    private.register_comm_hook(ddp, averager, _Averager.take)


def _take_users_hook(reducer: Any, state: object, hook: Callable[..., Any]) -> bool:
    averager = _averagers.get(reducer)
    if averager is None or averager.users_hook:
        return False  # torch refuses a second hook
    averager.users_hook = partial(hook, state)
    return True


def _among_replicas(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with _REPLICAS.entered():
        return usual(*arguments, **keywords)


def _shadow_step(usual: Callable[..., Any], ddp: Any) -> None:
    averager = _averagers[ddp.reducer]
    averager.has_inputs = False
    private.usage_counts(ddp).clamp_(max=1)  # joined ranks send the last sum, which would overflow
    try:
        _among_replicas(usual, ddp)
    finally:
        averager.has_inputs = True


def _final_sync(usual: Callable[..., Any], ddp: Any, *arguments: Any, **keywords: Any) -> None:
    """Only a rank that trained to the end will do as the source, so a loss means choosing anew."""
    while True:
        version = ddp.process_group.group.version
        try:
            with Scope(strict=True).entered():
                usual(ddp, *arguments, **keywords)
        except MembershipChanged:
            if ddp.process_group.group.version == version:
                raise
        else:
            return


@dataclass
class _Bucket:
    gradients: Tensor
    value: Any
    mean: Any  # None for sparse gradients
    promise: torch.futures.Future[Tensor] | None = None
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
        if self.promise:
            self.promise.set_result(
                mean if in_host_memory(self.gradients) else self.gradients.copy_(mean)
            )


class _Averager:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)  # its reducer holds this object, out of the collector's sight
        self.users_hook: Callable[[Any], torch.futures.Future[Tensor]] | None = None
        self.has_inputs = True
        self._buckets: list[_Bucket] = []
        self._means: dict[int, Tensor] = {}

    def take(self, given: Any) -> torch.futures.Future[Tensor]:
        if self.users_hook:
            return self.users_hook(given)
        ddp: Any = self._ddp()
        gradients, index = given.buffer(), given.index()
        if index == 0:
            self._buckets = []  # an error may have cut the last step short
        ddp.process_group.check_losses()
        promise: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=[gradients.device] if has_streams(gradients) else None
        )
        if gradients.is_sparse:
            bucket = _Bucket(gradients, sparse.entries_of(gradients), None, promise)
        else:
            mean = self._means.get(index)
            if mean is None or (mean.shape, mean.dtype) != (gradients.shape, gradients.dtype):
                mean = self._means[index] = host_like(gradients)
            bucket = _Bucket(gradients, HostStaging().read(gradients), mean, promise)
        self._buckets.append(bucket)
        # With that option, the last bucket may never come.
        if given.is_last() or ddp.skip_all_reduce_unused_params:
            self._finish(ddp.process_group, counts_inputs=not private.divides_by_all(ddp))
        else:
            bucket.call = bucket.start(ddp.process_group.group.nonblocking)
        return promise

    def _finish(self, process_group: ProcessGroup, *, counts_inputs: bool) -> None:
        group, buckets, self._buckets = process_group.group, self._buckets, []
        if counts_inputs:  # its mean is the share of the ranks that have inputs
            flag = torch.tensor([float(self.has_inputs)], dtype=torch.float64, device="cpu")
            buckets.append(_Bucket(flag, flag, None))
        with rescue.waiting():
            results = [bucket.call and bucket.call.result() for bucket in buckets]
        for bucket in buckets:
            bucket.members = bucket.call.members if bucket.call else ()
        while stale := [i for i, bucket in enumerate(buckets) if bucket.members != group.members]:
            results[stale[-1]] = buckets[stale[-1]].start(group)
            buckets[stale[-1]].members = group.members
        process_group.averaged_by = group.members
        scales = process_group.gradient_scales
        kept = statistics.fmean(scales[name] for name in group.members) if scales else 1.0
        if counts_inputs:
            kept *= results[-1].item()
        for bucket, result in zip(buckets, results, strict=True):
            bucket.deliver(result, kept or 1.0)
