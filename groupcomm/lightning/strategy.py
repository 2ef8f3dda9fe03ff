"""The strategy: the job's ranks as they are now, and collectives that go on after a loss."""

import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from groupcomm.config.names import listing
from groupcomm.errors import ArgumentError, ConfigError, DriverUnavailable, MembershipChanged
from groupcomm.integration import is_job_under_way, read_job_store
from groupcomm.log import log
from groupcomm.torch.devices import choose_device, local_index
from groupcomm.torch.frameworks.job import the_job

_REDUCTIONS: dict[str, Any] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}
_broadcasts = [0]  # of this process, before its first training


@functools.cache
def _own_device(device: torch.device | str) -> torch.device:
    return choose_device(None, device)


class _Environment(LightningEnvironment):
    def teardown(self) -> None:
        """Do nothing. Lightning's own would delete WORLD_SIZE, which later calls still need."""


class HealingStrategy(ParallelStrategy):
    """Trains data-parallel as tasks come and go. `world_size` is the number of virtual ranks."""

    strategy_name = "groupcomm"
    _is_preparing_data = False

    def __init__(self, backend: str | None, **parts: Any) -> None:
        super().__init__(cluster_environment=_Environment(), **parts)
        self.backend, self.num_nodes, self.has_gathered = backend, 1, False
        self.logged: list[Any] = []  # from the checkpoint that was loaded last
        self.evaluated = 1  # the batches that have fallen to this task in the current evaluation
        self.has_merged_metrics = False  # in that
        self.has_only_stand_ins = False  # so far, in the current evaluation
        self.evaluators: set[str] = set()  # whose own sums hold a part of the current evaluation

    @property
    def is_distributed(self) -> bool:
        """Whether Lightning is to put a DistributedSampler into the loaders."""
        module, job = self.lightning_module, the_job()
        return job.ranks > 1 or bool(module and job.size > 1 and module.trainer.predicting)

    @property
    def root_device(self) -> torch.device:
        """This task's device, by its number on the host."""
        devices = self.parallel_devices or [torch.device("cpu")]
        if devices[0].type == "cpu" or the_job().starting_size == 1:
            return devices[0]
        is_one_each = len(devices) == 1
        return _own_device(
            devices[0].type if is_one_each else devices[local_index() % len(devices)]
        )

    @property
    def world_size(self) -> int:
        """The number of virtual ranks."""
        return the_job().ranks

    @property
    def global_rank(self) -> int:
        """The task's rank among those that are there now."""
        return the_job().rank

    @property
    def local_rank(self) -> int:
        """The task's number on its host, which names its GPU and so never changes."""
        job = the_job()
        if not self._is_preparing_data:
            return job.local_index
        # The first task of a host prepares the data, also if it is a newcomer on a new host.
        is_on_new_host = not (job.world or os.environ.get("GROUPCOMM_REPLACEMENT"))
        return job.local_index if is_on_new_host else job.local_rank

    @contextlib.contextmanager
    def preparing_data(self) -> Iterator[None]:
        """Surround Lightning's choice of the tasks that call `prepare_data`."""
        self._is_preparing_data = True
        try:
            yield
        finally:
            self._is_preparing_data = False

    @property
    def node_rank(self) -> int:
        """The number of the task's host, which is 0 for the main task's."""
        return the_job().node_rank

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Split predictions among the present tasks, and other data among the virtual ranks."""
        job = the_job()
        if self.lightning_module and self.lightning_module.trainer.predicting and job.is_caught_up:
            return {"num_replicas": job.size, "rank": job.rank}
        return {"num_replicas": job.ranks, "rank": min(job.rank, job.ranks - 1)}

    def setup_environment(self) -> None:
        """Seed the generators again, as DDP does before the model's and the data's set-up."""
        super().setup_environment()
        if self.is_distributed:
            reset_seed()

    def model_to_device(self) -> None:
        """Move the model to this task's device."""
        assert self.model
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        """Wait for the other tasks."""
        the_job().gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return the source's object. The driver keeps those of the set-up, for newcomers."""
        job = the_job()
        values = job.gather(pickle.dumps(obj))
        value = values[min(src, len(values) - 1)]
        if not job.runs:
            _broadcasts[0] += 1
            value = _through_driver(f"groupcomm/broadcast/{_broadcasts[0]}", value)
        return pickle.loads(value)

    def _gather(self, tensor: Tensor, group: Any, *, is_own: bool) -> list[tuple[Tensor, int]]:
        """Return each task's tensor and weight. One that `is_own` may hold a task's own sums."""
        if group not in (None, dist.group.WORLD):
            raise ArgumentError("groupcomm's Trainer gathers over all tasks, and takes no group")
        job, self.has_gathered = the_job(), True
        weight = self.evaluated * (not self.has_only_stand_ins)
        told = job.gather((tensor.detach().cpu(), weight))
        if is_own and job.is_synchronized and (lost := self.evaluators - set(job.members())):
            raise MembershipChanged(
                f"{listing(sorted(lost))} was lost after its batches, so what the module has "
                "summed by itself would lack them in this evaluation. What validation_step gives "
                "to self.log or to torchmetrics outlives a loss",
                tuple(lost),
            )
        parts = [(part, weight) for part, weight in told if weight] or [(told[0][0], 1)]
        return [(part.to(tensor.device), weight) for part, weight in parts]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine the tasks' tensors, in place. After an evaluation, a mean is one over batches."""
        if not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in (*_REDUCTIONS, "mean", "avg"):
            raise ArgumentError(f"there is no reduction named {reduce_op!r}")
        told = self._gather(tensor, group, is_own=not self.has_merged_metrics)
        parts, weights = zip(*told, strict=True)
        if name in _REDUCTIONS:
            return tensor.detach().copy_(_REDUCTIONS[name](torch.stack(parts), 0))
        if len(set(weights)) > 1 and tensor.is_floating_point():
            return tensor.detach().copy_(
                torch.stack([p * w for p, w in told]).sum(0) / sum(weights)
            )
        return tensor.detach().copy_(torch.stack(parts).sum(0) / len(parts))

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Return whether all of the tasks say so, or any."""
        decisions = the_job().gather(bool(decision))
        return min(decisions) if all else max(decisions)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stack the tasks' tensors. Those of unequal lengths are joined, as if of one task."""
        if sync_grads and the_job().step:
            return super().all_gather(tensor, group, sync_grads)
        parts = [part for part, _ in self._gather(tensor, group, is_own=True)]
        is_even = len({part.shape for part in parts}) == 1
        return torch.stack(parts) if is_even else torch.cat(parts)[None]

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        """Save on the main task or, if that is lost meanwhile, on its successor."""
        save = self.checkpoint_io.save_checkpoint
        the_job().broadcast_from_main(
            lambda: save(checkpoint, filepath, storage_options=storage_options)
        )

    def on_predict_start(self) -> None:
        """Note who shares the predictions."""
        self._predictors = the_job().members()

    def on_predict_end(self) -> None:
        """Raise if a task has taken its predictions with it."""
        self.barrier()
        if lost := tuple(task for task in self._predictors if task not in the_job().members()):
            raise MembershipChanged(
                f"the predictions of {listing(lost)} were lost with it: call predict() again", lost
            )


def _through_driver(key: str, value: bytes) -> bytes:
    job = the_job()
    if job.is_caught_up:
        if job.is_main and job.world and job.world.handle.settings.drivers:
            with contextlib.suppress(DriverUnavailable, ConfigError):  # the newcomer will say so
                job.world.handle.use_store("set", key, value, timeout=3.0)
        return value
    if found := read_job_store(key):
        return found
    if is_job_under_way():  # or else it has come too late, and is about to exit
        log.warning("the driver has not kept the first tasks' broadcast, so this one uses its own")
    return value
