"""A small training job with dropout, and ways to strike its tasks at chosen points."""

import contextlib
import os
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from groupcomm import MembershipChanged
from groupcomm.torch import Training
from groupcomm.torch.state import mirrors, moving
from groupcomm.torch.training import run as runs
from tests.cluster import hear, tell, until

STEPS = 6
KINDS = {"replicated": {}, "fsdp": {}, "hsdp": {"shard_size": 2}}
_generator = torch.Generator().manual_seed(1)
INPUTS = torch.randn(50, 5, generator=_generator, dtype=torch.float64)
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True).sin())


@contextlib.contextmanager
def named(driver, task, timeout, min_tasks=0):
    """In place of `groupcomm.join`, for `Cluster.spawn`: `Training` joins by itself."""
    os.environ |= {"GROUPCOMM_DRIVER": driver, "GROUPCOMM_TASK": task, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"GROUPCOMM_MIN_TASKS": str(min_tasks)} if min_tasks else {}
    yield task
    if dist.is_initialized():
        dist.destroy_process_group()


def start_impatient_drivers(cluster):
    """A list of drivers, which soon take frozen tasks for silent hosts."""
    cluster.start_drivers("--heartbeat-timeout", 2)


def end_the_job(cluster):
    """Kill its tasks and drivers, so that the next tasks start a new job."""
    cluster.close()
    cluster.__init__(cluster.folder)


def hold():
    """Wait for the test's word, and then until this task has heard of the newcomers too."""
    tell()
    count = hear() or 1
    until(lambda: len(runs._latest[0].group.topology_changes().joined) >= count)


def network(dropout=0.2):
    layers = nn.Linear(5, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, 3), nn.Linear(3, 1)
    return nn.Sequential(*layers).double()


def shard(model, mesh, kind):
    if kind != "replicated":
        for layer in model.children():
            if isinstance(layer, nn.Linear) and layer.out_features > 1:
                fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def entries(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "log": {"begun": 0}}


def training(kind, build=None, dataset=DATA, **options):
    build = build or (lambda mesh: entries(shard(network(), mesh, kind)))
    return Training(
        build,
        dataset,
        **{"global_batch": 20, "micro_batch": 4, "backend": "groupcomm", **KINDS[kind], **options},
    )


def flat(state):
    return torch.cat([tensor.flatten().double() for tensor in state["model"].values()])


def job(kind, faults=None, steps=STEPS, schedules_late=False, logs=False, **options):
    """`faults` maps a task, a point and a step to what happens there, the first time only.

    The job returns its weights, and the steps that were attempted and that it was main for.
    """

    def run(task):
        task = getattr(task, "task", task)  # `world` gives a group
        pending, seen, now = dict(faults or {}), Counter(), [-1]

        def reach(point):
            pending.pop((task, point, now[0]), lambda: None)()

        def build(mesh):
            reach("build")
            model = shard(network(), mesh, kind)
            model[3].register_forward_hook(lambda *_: reach("forward"))
            model[3].register_full_backward_hook(lambda *_: reach("backward"))
            return entries(model)

        def around(owner, name, point):
            usual = getattr(owner, name)
            setattr(owner, name, lambda *a, **k: (reach(point), usual(*a, **k))[1])

        around(mirrors.Mirrors, "send", "mirroring")
        around(moving, "reshard", "resharding")
        around(dist.device_mesh.DeviceMesh, "from_group", "connecting")
        run, led = training(kind, build, **options), []
        for step in run.steps(steps):
            now[0] = step.number
            seen[step.number] += 1
            if seen[step.number] > 1:
                reach("repeating")
            with step:
                step.state["log"]["begun"] += 1
                for x, y in step.batches:
                    step.backward(nn.functional.mse_loss(step.model(x), y))
                nn.utils.clip_grad_norm_(step.model.parameters(), 0.5)
                step.optimizer.step()
                reach("stepped")
                if not schedules_late:
                    step.state["scheduler"].step()
            if step.committed and logs:
                reach("logging")
                with contextlib.suppress(MembershipChanged):
                    dist.all_reduce(torch.ones(1))
            if step.committed and schedules_late:
                step.state["scheduler"].step()
            if step.committed and step.is_main:
                led.append((step.number, step.loss))
            reach("between")
        state = run.state_dict()
        assert state["log"] == {"begun": steps} and state["scheduler"]["last_epoch"] == steps
        return flat(state).numpy(), dict(seen), led

    return run
