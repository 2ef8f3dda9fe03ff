"""Makes a task a member of the job: the process group that heals, and that carries the votes."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from _groupcomm_torch import NAME
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.integration import read_job_store
from groupcomm.runtime.schedulers import read_placement
from groupcomm.torch import private
from groupcomm.torch.backend.placeholder import Placeholder
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.training.generation import make_default

_REPLICAS = "groupcomm/training/replicas"  # in the job's store; 0 for a sharded model
_ANNOUNCING_SECONDS = 3.0


def join_job() -> ProcessGroup:
    """Return the group of all the job's tasks. It is made unless the program has done that."""
    if not dist.is_initialized():
        named = os.environ.get("GROUPCOMM_DRIVER") or os.environ.get("MASTER_ADDR")
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        options: dict[str, Any] = {} if named or read_placement().tasks > 1 else alone
        dist.init_process_group(NAME, **options)
    if not isinstance(dist.group.WORLD, ProcessGroup):
        raise ConfigError(
            "groupcomm makes the process groups itself, but the program has made a "
            f"{dist.get_backend()} one: drop init_process_group, and give Training a backend or "
            "import groupcomm's Trainer before anything else makes a group"
        )
    dist.group.WORLD.start_healing()
    return dist.group.WORLD


def rejoin_job(evicted: ProcessGroup) -> ProcessGroup:
    """Join as a newcomer, and put the new group in the evicted one's place in torch."""
    job, store = ProcessGroup(evicted.handle.join_again(), None, -1), DriverStore()
    store.handle, name = job.handle, evicted.group_name
    private.unlist_process_group(evicted)
    private.list_process_group(job, name, NAME, store, [])
    make_default(job)
    return job


def forget_job(job: ProcessGroup) -> None:
    """Take the group out of torch, once the task has left it."""
    if dist.group.WORLD is job:
        dist.destroy_process_group()


def announce_replicas(job: ProcessGroup, count: int) -> None:
    """Tell future newcomers whether the model is replicated, and can be built before joining."""
    with contextlib.suppress(DriverUnavailable, ConfigError):  # they can still build it afterwards
        job.handle.use_store("set", _REPLICAS, b"%d" % count, timeout=_ANNOUNCING_SECONDS)


@contextlib.contextmanager
def mesh_before_joining(device: torch.device) -> Iterator[DeviceMesh | None]:
    """Give a newcomer to a replicated run a mesh that keeps no member waiting, and others None."""
    if dist.is_initialized() or not (replicas := int(read_job_store(_REPLICAS) or 0)):
        yield None
        return
    placeholder = Placeholder(replicas, replicas + 1)  # type: ignore[call-arg]
    placeholder.install()
    try:
        yield DeviceMesh.from_group(placeholder, device.type, mesh_dim_names=("shard",))
    finally:
        placeholder.remove()
