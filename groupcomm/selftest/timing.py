"""Times a step of one model under stock DDP and FSDP2, and under `Training`."""

import itertools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from groupcomm.selftest.devices import stock_backend, training_backend
from groupcomm.torch import Training

_WARM_UP, _STEPS = 3, 13
_WIDTH, _LAYERS, _MICRO_BATCH = 512, 4, 64


def time_stock(device: torch.device, folder: Path) -> dict[str, Any]:
    """Return the seconds of a step under DDP and FSDP2, in which groupcomm has no part."""
    backend, size = stock_backend(device), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        backend,
        store=dist.FileStore(str(folder / "store"), size),
        rank=int(os.environ["RANK"]),
        world_size=size,
        device_id=None if device.type == "cpu" else device,
    )

    def steps(model: nn.Module) -> Iterator[None]:
        optimizer, batch = torch.optim.AdamW(model.parameters()), _make_batch()
        for _ in range(_STEPS):
            optimizer.zero_grad()
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
            yield

    replicated = _median_seconds(steps(DistributedDataParallel(_make_model().to(device))), device)
    sharded = _median_seconds(steps(_make_model(init_device_mesh(device.type, (size,)))), device)
    dist.barrier()
    dist.destroy_process_group()
    return {"backend": backend, "replicated": replicated, "FSDP2": sharded}


def time_training(device: torch.device) -> dict[str, Any]:
    """Return the seconds of the same steps under `Training`."""
    backend, batch = training_backend(device), _make_batch()

    def steps(*, sharded: bool) -> Iterator[None]:
        def build(mesh: DeviceMesh) -> dict[str, Any]:
            model = _make_model(mesh if sharded else None)
            return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

        training = Training(
            build,
            lambda step, index: batch,
            global_batch=int(os.environ["WORLD_SIZE"]) * _MICRO_BATCH,
            micro_batch=_MICRO_BATCH,
            backend=backend,
            device=device,
        )
        for step in training.steps(_STEPS):
            with step:
                for inputs in step.batches:
                    step.backward(step.model(inputs).square().mean())
                step.optimizer.step()
            yield

    replicated = _median_seconds(steps(sharded=False), device)
    sharded = _median_seconds(steps(sharded=True), device)
    return {"backend": backend, "replicated": replicated, "FSDP2": sharded}


def _make_model(mesh: DeviceMesh | None = None) -> nn.Module:
    layers = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(_LAYERS)]
    model = nn.Sequential(*layers)
    for module in (*layers, model) if mesh else ():
        fully_shard(module, mesh=mesh)
    return model


def _make_batch() -> torch.Tensor:
    return torch.randn(_MICRO_BATCH, _WIDTH)


def _median_seconds(steps: Iterator[None], device: torch.device) -> float:
    ends = []
    for _ in steps:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(ends[_WARM_UP - 1 :]))
