"""A DDP step on groupcomm and on Gloo, in turn in the same tasks. Start it with `groupcomm run`."""

import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, STEPS_A_TURN = 50, 5


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)), (32, 64)


def transformer():
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 7), nn.Linear(512, 10)), (2, 16, 512)


class Trainer:
    def __init__(self, build, group):
        torch.manual_seed(0)
        self.model, self._shape = build()
        self._wrapped = DistributedDataParallel(self.model, process_group=group)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        self._data = torch.Generator().manual_seed(dist.get_rank())
        self.milliseconds = []

    def take_turn(self):
        batches = torch.randn(STEPS_A_TURN, *self._shape, generator=self._data)
        dist.barrier()
        started = time.perf_counter()
        for batch in batches:
            self._optimizer.zero_grad()
            self._wrapped(batch).square().mean().backward()
            self._optimizer.step()
        self.milliseconds.append((time.perf_counter() - started) / STEPS_A_TURN * 1e3)

    def summary(self):
        warm = self.milliseconds[1:]
        return f"{statistics.median(warm):.3g} ({min(warm):.3g}-{max(warm):.3g})"


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("groupcomm")
    gloo = dist.new_group(backend="gloo")
    for build in (mlp, transformer):
        trainers = Trainer(build, None), Trainer(build, gloo)
        for _ in range(STEPS // STEPS_A_TURN):
            for trainer in trainers:
                trainer.take_turn()
        ours, theirs = (nn.utils.parameters_to_vector(t.model.parameters()) for t in trainers)
        if dist.get_rank() == 0:
            print(
                f"{build.__name__}, {len(ours):,} parameters, {dist.get_world_size()} tasks: "
                f"groupcomm {trainers[0].summary()} ms a step, Gloo {trainers[1].summary()}; "
                f"weights differ by at most {(ours - theirs).abs().max():.1e} after {STEPS} steps"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
