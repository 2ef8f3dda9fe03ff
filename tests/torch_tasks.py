"""What the tests of the torch backend share."""

import contextlib
import functools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from groupcomm.torch import enable_healing, group_of


@contextlib.contextmanager
def world(driver, task, timeout, min_tasks=1, heals=True):
    """In place of `groupcomm.join`, for `Cluster.spawn`."""
    os.environ |= {"GROUPCOMM_DRIVER": driver, "GROUPCOMM_TASK": task}
    sizes = {"rank": 0, "world_size": min_tasks, "timeout": timedelta(seconds=timeout)}
    if heals:
        enable_healing()
    dist.init_process_group("groupcomm", store=dist.HashStore(), **sizes)
    yield group_of()
    dist.destroy_process_group()


stock_world = functools.partial(world, heals=False)


def network(seed=0, normalised=False):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(16) if normalised else nn.Tanh()
    return nn.Sequential(nn.Linear(4, 16), middle, nn.Linear(16, 16), nn.Linear(16, 1)).double()


def data(*key):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(hash(key) % 2**31)).double()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).numpy()


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).numpy()
