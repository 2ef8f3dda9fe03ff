"""How long a newcomer to a `Training` with 1 GB of state holds the members up, and its memory."""

import logging
import os
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.speed_task import peak_mib, reset_peak
from benchmarks.tables import cell, figure, table
from groupcomm.torch import Training, group_of
from tests.cluster import own_cluster, tell, until
from tests.training_jobs import named

WIDTH, LAYERS_IN_ALL, TURNS = 2048, 60, 5  # 60 such matrices are 1 GB
ARRIVAL, STEPS = 4, 9


def build(is_frozen):
    """Either all is trained, and two thirds of the state are moments, or nearly nothing is."""
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS_IN_ALL // (1 if is_frozen else 3))]
    model = nn.Sequential(*layers)
    model[:-1].requires_grad_(not is_frozen)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained, fused=True)}


def train(task, is_frozen):
    """Return the seconds before each step and in it, its peak of memory, and a broadcast's time."""
    logging.getLogger("groupcomm").setLevel(logging.ERROR)
    reset_peak()
    sizes = {"global_batch": 2, "micro_batch": 1}
    training = Training(lambda _: build(is_frozen), lambda *_: torch.ones(1, WIDTH), **sizes)
    job = group_of()
    waits, steps, peaks, ended = {}, {}, {}, time.perf_counter()
    for step in training.steps(STEPS):
        began = time.perf_counter()
        with step:
            for inputs in step.batches:
                step.backward(step.model(inputs).square().mean())
            step.optimizer.step()
        waits[step.number], steps[step.number] = began - ended, time.perf_counter() - began
        peaks[step.number] = peak_mib()
        reset_peak()
        if step.number == ARRIVAL - 1:
            tell()
            until(lambda: job.topology_changes().joined)
        ended = time.perf_counter()
    return waits, steps, peaks, time_a_broadcast()


def time_a_broadcast():
    """The receiver gives no `out`, so it gets a new array."""
    group, times = group_of(), []
    data = np.ones(LAYERS_IN_ALL * WIDTH * WIDTH, np.float32) if group.rank == 0 else None
    for _ in range(3):
        dist.barrier()
        began = time.perf_counter()
        received = group.broadcast(data, out=data)
        times.append(time.perf_counter() - began)
        del received
    return statistics.median(times)


def admit_one(is_frozen):
    with own_cluster() as cluster:
        (member,) = cluster.start(1, lambda task: train(task, is_frozen), join=named)
        member.event()
        newcomer = cluster.spawn("n0", lambda task: train(task, is_frozen), join=named)
        (waits, steps, _, broadcast), (_, _, peaks, _) = member.result(), newcomer.result()
    later = range(ARRIVAL + 2, STEPS)
    steady = statistics.median(waits[number] + steps[number] for number in later)
    return {
        "held": waits[ARRIVAL] + steps[ARRIVAL] - steady,
        "broadcast": broadcast,
        "joining": peaks[ARRIVAL],
        "steady": max(peaks[number] for number in later),
    }


def rows():
    for is_frozen in (False, True):
        turns = [admit_one(is_frozen) for _ in range(TURNS)]
        found = {name: [turn[name] for turn in turns] for name in turns[0]}
        middle = {name: statistics.median(values) for name, values in found.items()}
        held, broadcast = (
            cell(
                {
                    "median": middle[n] * 1e3,
                    "least": min(found[n]) * 1e3,
                    "most": max(found[n]) * 1e3,
                }
            )
            for n in ("held", "broadcast")
        )
        yield (
            "frozen weights" if is_frozen else "weights and moments",
            *(held, broadcast, f"{middle['held'] / middle['broadcast']:.2f}"),
            *(figure(middle["joining"]), figure(middle["steady"])),
            f"{middle['joining'] / middle['steady']:.2f}",
        )


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    times = ["held up, ms", "broadcast, ms", "ratio"]
    memory = ["joining MiB", "steady MiB", "ratio"]
    table("A newcomer to a run with 1 GB of state", ["state", *times, *memory], rows())


if __name__ == "__main__":
    main()
