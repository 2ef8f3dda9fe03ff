"""One task of a small language model's training, written for each of three ways to survive a loss.

All three cut the global batch alike, and seed dropout by the step and the micro-batch. So with no
fault they compute the same weights, and any distance comes from how they recover.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

TASKS, MICRO_BATCH, LENGTH, TOKENS = 3, 16, 32, 64
CHECKPOINT_EVERY = 20
WAY, FOLDER, STEPS = (*sys.argv[1:4], "", "", "")[:3]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(TOKENS, 64), nn.Embedding(LENGTH, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(64, TOKENS)
        self.double()

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, dtype=torch.float64)
        hidden = self.layers(self.embedding(tokens) + self.positions.weight, mask, is_causal=True)
        return self.head(hidden)


def build(_=None):
    torch.manual_seed(0)
    model = Model()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-3)}


def loss_of(model, step, index):
    """The text is a Markov chain, in which each token has four likely successors."""
    torch.manual_seed(step * TASKS + index)
    tokens = [torch.randint(TOKENS, [MICRO_BATCH])]
    for _ in range(LENGTH):
        tokens.append((5 * tokens[-1] + 7 * torch.randint(4, [MICRO_BATCH])) % TOKENS)
    text = torch.stack(tokens, 1)
    return cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def report(step, loss):
    with open(Path(FOLDER, "steps"), "a") as log:
        print(time.monotonic(), step, loss, os.getpid(), file=log)


def save(name, value):
    unfinished = Path(FOLDER, f"unfinished-{os.getpid()}")
    torch.save(value, unfinished)
    unfinished.replace(Path(FOLDER, name))


def with_groupcomm():
    from groupcomm.torch import Training

    training = Training(build, lambda _, index: index, global_batch=TASKS, micro_batch=1)
    for step in training.steps(int(STEPS)):
        with step:
            for index in step.batches:
                step.backward(loss_of(step.model, step.number, index))
            step.optimizer.step()
        if step.committed:
            report(step.number, step.loss)
    return training.state_dict()["model"]


def with_torchrun():
    # torchrun keeps its store across restarts, where Gloo would find the addresses of dead ranks.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    state, first = build(), 0
    if Path(FOLDER, "last.pt").exists():
        first, saved = torch.load(Path(FOLDER, "last.pt"))
        for name, part in state.items():
            part.load_state_dict(saved[name])
    model = DistributedDataParallel(state["model"])
    for step in range(first, int(STEPS)):
        state["optimizer"].zero_grad()
        (loss := loss_of(model, step, rank)).backward()
        state["optimizer"].step()
        report(step, loss.item())
        if rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            save("last.pt", (step + 1, {name: part.state_dict() for name, part in state.items()}))
    dist.destroy_process_group()
    return state["model"].state_dict()


def with_torchft():
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    state, rank, timeout = build(), int(os.environ["REPLICA"]), timedelta(seconds=2)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout=timeout)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=lambda saved: [state[name].load_state_dict(saved[name]) for name in state],
        state_dict=lambda: {name: part.state_dict() for name, part in state.items()},
        min_replica_size=TASKS - 1,
        timeout=timedelta(seconds=10),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"w{rank}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    )
    # torchft's DDP wrapper fails an assertion when Gloo reports a loss, so the manager averages.
    parameters = list(state["model"].parameters())
    optimizer = torchft.Optimizer(manager, state["optimizer"])
    while (step := manager.current_step()) < int(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(state["model"], step, rank)).backward()
        gradients = [parameter.grad for parameter in parameters]
        manager.allreduce(flat := nn.utils.parameters_to_vector(gradients)).wait()
        nn.utils.vector_to_parameters(flat, gradients)
        optimizer.step()
        if manager.current_step() == step + 1:
            report(step, loss.item())
    return state["model"].state_dict()


if __name__ == "__main__":
    save(
        "weights.pt",
        {"groupcomm": with_groupcomm, "torchrun": with_torchrun, "torchft": with_torchft}[WAY](),
    )
