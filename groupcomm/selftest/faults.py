"""Trains one small model, first undisturbed, and then while tasks are killed and replaced."""

import os
import signal
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from groupcomm.group import Group
from groupcomm.selftest.devices import training_backend
from groupcomm.selftest.stages import (
    STEPS,
    count_kills,
    digest_file,
    reference_file,
    report,
    weights_file,
)
from groupcomm.torch import Training, group_of

_MICRO_BATCH, _SHARD_SIZE = 4, 2
_FIRST_KILL, _SECOND_KILL, _ARRIVAL = 1, 4, 7  # steps
_LOOK_SECONDS = 0.05


def train_reference(device: torch.device, folder: Path) -> dict[str, Any]:
    """Train with no fault. Then get the expected weights from plain torch, on the same batches."""
    training, seen = _make_training("reference", device), defaultdict(list)
    first_weights = training.state_dict()["model"]
    for step in training.steps(STEPS):
        with step:
            for inputs, targets in step.batches:
                noisy = _add_noise(inputs)
                seen[step.number].append((noisy.cpu(), targets.cpu()))
                step.backward(nn.functional.mse_loss(step.model(noisy), targets))
            step.optimizer.step()
    _save_weights(training, "reference", folder)
    shares = group_of().allgather(dict(seen))
    if training.is_main:
        model = _make_model().to_empty(device=device)
        model.load_state_dict(first_weights)
        optimizer = _make_optimizer(model)
        for number in range(STEPS):
            # A slow task may have been dealt no batch.
            batches = [batch for share in shares for batch in share.get(number, ())]
            inputs, targets = (torch.cat(parts).to(device) for parts in zip(*batches, strict=True))
            optimizer.zero_grad()
            loss: Any = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
        np.save(reference_file(folder), _flatten(model.state_dict()))
    training = _make_training("exact reference", device)
    for step in training.steps(STEPS):
        with step:
            for inputs, targets in step.batches:
                step.backward(nn.functional.mse_loss(step.model(_add_noise(inputs)), targets))
            step.optimizer.step()
    digest = training.digest()
    if training.is_main:
        digest_file(folder).write_text(digest)
    return {}


def train_with_kills(stage: str, device: torch.device, folder: Path) -> dict[str, Any]:
    """Train through the stage's kills, and return the steps that stood and that failed here."""
    tasks = int(os.environ["WORLD_SIZE"])
    training = _make_training(stage, device)
    job = group_of()
    numbers: dict[bool, list[int]] = {True: [], False: []}
    for step in training.steps(STEPS):
        is_first, is_last = dist.get_rank() == 0, dist.get_rank() == dist.get_world_size() - 1
        with step:
            for inputs, targets in step.batches:
                loss = nn.functional.mse_loss(step.model(_add_noise(inputs)), targets)
                if step.number == _FIRST_KILL and is_first:
                    _die_once(folder, stage, step.number)
                step.backward(loss)
            step.optimizer.step()
            if step.number == _SECOND_KILL and is_last and count_kills(stage, tasks) > 1:
                _die_once(folder, stage, step.number)
        numbers[step.committed].append(step.number)
        if step.committed and step.number == _ARRIVAL:
            _await_newcomers(job, tasks)
    _save_weights(training, stage, folder)
    return {"committed": numbers[True], "repeated": numbers[False], "digest": training.digest()}


def has_killed(folder: Path, stage: str) -> bool:
    """Return whether a task has died in the stage."""
    return any(folder.glob(f"{stage}-killed-*"))


def _die_once(folder: Path, stage: str, number: int) -> None:
    if not (mark := folder / f"{stage}-killed-{number}").exists():
        mark.touch()
        report(stage, dies=True)
        signal.raise_signal(signal.SIGKILL)


def _await_newcomers(job: Group, tasks: int) -> None:
    """The steps are so short that they would all be over before a newcomer has imported torch."""
    while job.size + len(job.topology_changes().joined) < tasks:
        time.sleep(_LOOK_SECONDS)


def _make_training(stage: str, device: torch.device) -> Training:
    def build(mesh: DeviceMesh) -> dict[str, Any]:
        model = _make_model()
        for module in (model[0], model[2], model) if stage in ("FSDP2", "HSDP", "exact") else ():
            fully_shard(module, mesh=mesh)
        return {"model": model, "optimizer": _make_optimizer(model)}

    def init(model: nn.Module) -> None:
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.3)

    inputs = torch.arange(800, dtype=torch.float64).view(100, 8).sin()
    batches = 2 * int(os.environ["WORLD_SIZE"]) + 1  # which do not divide evenly among the tasks
    return Training(
        build,
        TensorDataset(inputs, inputs[:, :3].square()),
        global_batch=batches * _MICRO_BATCH,
        micro_batch=_MICRO_BATCH,
        init=init,
        shard_size=_SHARD_SIZE if stage == "HSDP" else None,
        backend=training_backend(device),
        device=device,
        exact=stage.startswith("exact"),
    )


def _make_model() -> nn.Sequential:
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 3)).double()


def _make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # A large eps keeps Adam from hiding a gradient of the wrong scale, or amplifying rounding.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def _add_noise(inputs: Tensor) -> Tensor:
    """As dropout does, this draws from the device's generator, which must repeat with a step."""
    return inputs + 0.1 * torch.randn_like(inputs)


def _save_weights(training: Training, stage: str, folder: Path) -> None:
    file = weights_file(folder, stage, os.environ["GROUPCOMM_TASK"])
    np.save(file, _flatten(training.state_dict()["model"]))


def _flatten(weights: dict[str, Tensor]) -> np.ndarray:
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).cpu().numpy()
