"""A step of `Training` on one GPU, beside a plain loop and stock FSDP2."""

import functools
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.tables import table
from groupcomm.torch import Training
from tests.cluster import own_cluster
from tests.gpu import DEVICE, as_host
from tests.training_jobs import named

WARM_UP, STEPS = 20, 40  # so that the time covers two whole intervals of 20 steps
WIDTH, LAYERS, BATCH, LENGTH, TOKENS = 1024, 24, 16, 1024, 1000


def build(mesh, is_sharded):
    with torch.device(DEVICE):
        layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True, norm_first=True)
        layers = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), layers, nn.Linear(WIDTH, TOKENS))
    for part in (*layers.layers, model) if is_sharded else ():
        fully_shard(part, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-4, fused=True)}


def batch(*_):
    return torch.randint(TOKENS, [BATCH, LENGTH])


def loss_of(model, tokens):
    with torch.autocast(DEVICE, torch.bfloat16):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def stock_steps(is_sharded):
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    model, optimizer = build(init_device_mesh(DEVICE, (1,)), is_sharded).values()
    while True:
        optimizer.zero_grad()
        loss_of(model, batch().to(DEVICE, non_blocking=True)).backward()
        optimizer.step()
        yield


def training_steps(is_sharded, every):
    own = functools.partial(build, is_sharded=is_sharded)
    training = Training(own, batch, global_batch=BATCH, micro_batch=BATCH, snapshot_every=every)
    for step in training.steps(10**6):
        with step:
            for tokens in step.batches:
                step.backward(loss_of(step.model, tokens))
            step.optimizer.step()
        yield


def milliseconds(make_steps, *arguments):
    def work(_):
        steps, ends = make_steps(*arguments), []
        for count in WARM_UP, STEPS:
            for _ in range(count):
                next(steps)
            torch.get_device_module(DEVICE).synchronize()
            ends.append(time.perf_counter())
        return 1e3 * (ends[1] - ends[0]) / STEPS

    with own_cluster() as cluster:
        return cluster.run(1, work, environment=as_host(0), join=named)[0]


def rows():
    stock = functools.cache(milliseconds)
    for is_sharded, every in (False, 1), (True, 20), (True, 1):
        theirs, ours = (
            stock(stock_steps, is_sharded),
            milliseconds(training_steps, is_sharded, every),
        )
        name = f"FSDP2, `snapshot_every={every}`" if is_sharded else "replicated"
        yield name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"


if __name__ == "__main__":
    headings = ["model on one GPU", "Training", "stock", "ratio"]
    table("A step of a transformer with 304 million parameters, ms", headings, rows())
