"""Makes a task a member of the job: the process group that heals, and that carries the votes."""

import os
from typing import Any

import torch.distributed as dist

from _groupcomm_torch import NAME
from groupcomm.errors import ConfigError
from groupcomm.runtime.schedulers import read_placement
from groupcomm.torch import private
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.training.generation import make_default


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
