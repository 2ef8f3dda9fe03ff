"""How long a step is held up while a checkpoint of 1 GB goes to a store that takes 10 s for it."""

import io
import itertools
import logging
import os
import statistics
import tempfile
import time

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks.tables import table
from benchmarks.training_step import in_cluster
from groupcomm.torch import Training

WIDTH, LAYERS, STORE_SECONDS = 4000, 16, 10  # 1.02 GB
DEVICE_SECONDS, CHECKPOINT_EVERY, STEPS = 0.1, 120, 2 * 120 + 100


class SlowFile(io.FileIO):
    bytes_a_second = 0

    def write(self, data):
        due = time.monotonic() + len(data) / self.bytes_a_second
        written = super().write(data)
        time.sleep(max(0, due - time.monotonic()))
        return written


class SlowStore(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("slow://"))

    def _open(self, path, mode="rb", **options):
        return SlowFile(path, mode) if "w" in mode else super()._open(path, mode, **options)


def train(sharded, tasks, folder):
    """Most weights are frozen and unused, so steps are even. A sleep stands for a GPU's work."""

    def build(mesh):
        frozen = nn.ModuleList(nn.Embedding(WIDTH, WIDTH) for _ in range(LAYERS))
        model = nn.Linear(8, 8)
        frozen.requires_grad_(False)
        for module in (*frozen, model) if sharded else ():
            fully_shard(module, mesh=mesh)
        return {
            "model": model,
            "frozen": frozen,
            "optimizer": torch.optim.AdamW(model.parameters()),
        }

    logging.getLogger("groupcomm").setLevel(logging.ERROR)
    fsspec.register_implementation("slow", SlowStore)
    SlowFile.bytes_a_second = LAYERS * WIDTH**2 * 4 / STORE_SECONDS / (tasks if sharded else 1)
    options = {"checkpoint_every": CHECKPOINT_EVERY, "snapshot_every": 20}
    training = Training(
        build,
        torch.eye(8),
        global_batch=8,
        micro_batch=4,
        checkpoints=f"slow://{folder}",
        **options,
    )
    ends = []
    for step in training.steps(STEPS + 1):
        with step:
            for x in step.batches:
                step.backward(step.model(x).square().mean())
            time.sleep(DEVICE_SECONDS)
            step.optimizer.step()
        ends.append(time.monotonic())
        if step.number == STEPS - 1:
            break
    # The first snapshots, long before the first checkpoint, take the mirrors' memory.
    return [later - earlier for earlier, later in itertools.pairwise(ends)][CHECKPOINT_EVERY // 2 :]


def time_a_copy():
    state, times = [torch.ones(WIDTH, WIDTH) for _ in range(LAYERS)], []
    for _ in range(5):
        began = time.monotonic()
        copy = [tensor.clone() for tensor in state]
        times.append(time.monotonic() - began)
        del copy
    return statistics.median(times)


def rows():
    for sharded in False, True:
        with tempfile.TemporaryDirectory() as folder:
            work = lambda _, sharded=sharded: train(sharded, 2, folder)  # noqa: E731
            steps = in_cluster(2, work, lambda workers: [each.result() for each in workers])[0]
            assert len([name for name in os.listdir(folder) if name.startswith("step-")]) == 2
        copy = in_cluster(1, lambda _: time_a_copy(), lambda workers: workers[0].result())
        usual, held_up = statistics.median(steps), max(steps) - statistics.median(steps)
        times = (f"{1e3 * seconds:.0f}" for seconds in (usual, held_up, copy))
        yield "FSDP2" if sharded else "replicated", *times, f"{held_up / copy:.2f}"


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    headings = ["model", "a step", "the longest hold-up", "a copy of the state", "ratio"]
    table("Two checkpoints of 1 GB, in ms", headings, rows())


if __name__ == "__main__":
    from benchmarks import checkpoints  # so that the tasks import the store's class by its name

    checkpoints.main()
