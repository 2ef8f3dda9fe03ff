"""Builds a training program from random parts, perhaps with a mistake, and runs it with faults.

It must end with the weights of one process, or else with a clear error and with checkpoints from
which the mended program reaches those weights. A program with no mistake must get no error.
"""

import copy
import itertools
import logging
import math
import os
import random
import signal
import threading
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from groupcomm.errors import Retired
from groupcomm.torch import Training
from groupcomm.torch.training.coordination import RunCoordinator
from tests.cluster import PATIENCE, Cluster, die
from tests.training_jobs import flat, hold, named

STEPS, GLOBAL_BATCH, MICRO_BATCH = 8, 12, 3
ROWS = torch.randn(120, 4, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
LAYERS = "dropout", "batch norm", "counts", "cache", "spectral norm"
STATE = "scheduler", "late scheduler", "totals", "attribute", "generator", "average", "evaluation"
OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, lr=0.02, eps=1e-4),
    "SGD": lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, lr=0.05, eps=1e-4),
}
DATA = "indexed", "function", "stream", "stateful stream"
# Each with the words of which an error's message must have one.
MISTAKES = {
    "no rule": ["needs a rule"],
    "own generator": ["asked twice"],
    "own batches in the state": ["totals.own"],
    "bad batch": ["micro-batch 1 of step"],
    "NaN batch": ["not finite"],
    "typo before the optimizer": ["typo"],
    "typo after the optimizer": ["typo"],
    "typo after the step": ["typo"],
    "edited newcomer": ["turned away"],
    "forgotten variable": ["turned away", "outside the state"],
    "flipped bit": ["differ in"],
}
FAULTS = (
    *["kill"] * 6,
    *["newcomer"] * 4,
    "retire",
    "retire",
    "raise",
    "raise",
    "NaN",
    "NaN",
    "hang",
)
# What a newcomer or a spare is told once the others have failed.
_SEQUELS = "its state is lost", "has waited", "this task is a spare"
_LEAVING = "kill", "retire", "raise", "hang"


class Counts(nn.Module):
    """Counts its inputs' signs, and reads the counts."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(6))

    def forward(self, x):
        shift = self.counts.clone() / 100
        self.counts += (x > 0).sum(0) * self.training
        return x - shift


class Cache(nn.Module):
    ramp = None

    def forward(self, x):
        if self.ramp is None:
            self.ramp, self.filled_at = torch.arange(6, dtype=x.dtype) / 6, os.getpid()
        return x + self.ramp


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (row + torch.rand(()) for row in ROWS)


class StatefulStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.state = {"read": 0}

    def __iter__(self):
        while self.state["read"] < len(ROWS):
            self.state["read"] += 1
            yield ROWS[self.state["read"] - 1]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@dataclass(frozen=True)
class Program:
    kind: str
    layers: tuple
    state: tuple
    optimizer: str
    data: str
    options: dict
    tasks: int = 1
    skips: bool = False  # it has a bad batch, and is meant to go on without it
    mistake: str = ""
    when: int = 0  # the step of the mistake
    faults: dict = field(default_factory=dict)  # by task and step

    def build(self, mesh):
        made = {"dropout": nn.Dropout(0.2), "batch norm": nn.BatchNorm1d(6), "counts": Counts()}
        made |= {"cache": Cache(), "spectral norm": nn.Linear(6, 6).double()}
        if self.kind == "replicated":
            nn.utils.parametrizations.spectral_norm(made["spectral norm"])
        middle = (made[name] for name in self.layers)
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *middle, nn.LeakyReLU(), nn.Linear(6, 4))
        entries = {"model": model.double()}
        if "average" in self.state:
            entries["average"] = copy.deepcopy(model).requires_grad_(False)
        for module in entries.values() if self.kind != "replicated" else ():
            fully_shard(module[0], mesh=mesh)
            fully_shard(module, mesh=mesh)
        entries["optimizer"] = optimizer = OPTIMIZERS[self.optimizer](model.parameters())
        if "scheduler" in self.state or "late scheduler" in self.state:
            entries["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        if "totals" in self.state:
            entries["totals"] = {"loss": 0.0, "own": 0.0}
        return entries | ({"noise": np.random.default_rng()} if "generator" in self.state else {})

    def dataset(self):
        own = np.random.default_rng(0)

        def function(*_):
            noise = own.normal() if self.mistake == "own generator" else 0
            return torch.randn(MICRO_BATCH, 4, dtype=torch.float64) + noise

        sources = ROWS[:50], function, Stream(), StatefulStream()
        return sources[DATA.index(self.data)]

    def run(self, task, folder):
        logging.getLogger("groupcomm").setLevel(logging.CRITICAL)
        if self.mistake:  # a spare that it leaves behind would wait ten minutes for other tasks
            pause = RunCoordinator._wait_for_more_tasks
            RunCoordinator._wait_for_more_tasks = lambda own, tasks, _: pause(own, tasks, True)
        rules = {} if self.mistake == "no rule" else {"*.counts": "sum"}
        sizes = {"global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH}
        options = sizes | self.options | {"on_bad_batch": "skip" if self.skips else "stop"}
        training = Training(
            self.build, self.dataset(), checkpoints=folder, buffers=rules, **options
        )
        faults, done = dict(self.faults), 0
        for step in training.steps(STEPS):
            fault = faults.get((task, step.number))
            if fault in ("newcomer", "retire"):
                del faults[task, step.number]
                hold() if fault == "newcomer" else os.kill(os.getpid(), signal.SIGTERM)
            counted = done if self.mistake == "forgotten variable" else step.number
            with step:
                self._make_step(step, task, fault, 1 + counted / 10)
            if step.committed:
                done += 1
                self._after_step(step, training)
        return flat(training.state_dict("model")).numpy()

    def _is_due(self, mistake, step):
        return self.mistake == mistake and step.number == self.when

    def _make_step(self, step, task, fault, scale):
        state, own = step.state, 0.0
        if "attribute" in self.state and step.number == 2:
            step.model[-2].negative_slope = 0.5
        for x in step.batches:
            is_second = self._is_second_batch(step)
            if fault in ("kill", "hang"):
                die() if fault == "kill" else threading.Event().wait()
            if fault == "raise":
                raise OSError("this task's disk")
            if (
                is_second
                and step.number == self.when
                and (self.skips or self.mistake == "bad batch")
            ):
                raise ValueError("a bad example")
            target = x + (state["noise"].normal() / 10 if "generator" in self.state else 0)
            is_nan = fault == "NaN" or (is_second and self._is_due("NaN batch", step))
            loss = (step.model(x) - target).square().mean() * (math.nan if is_nan else scale)
            step.backward(loss)
            own += x.sum().item()
        if self._is_due("typo before the optimizer", step):
            raise KeyError("typo")
        if self.mistake == "edited newcomer" and task.startswith("n"):
            step.optimizer.param_groups[0]["lr"] *= 2
        step.optimizer.step()
        if self._is_due("typo after the optimizer", step):
            raise KeyError("typo")
        if self._is_due("flipped bit", step) and task == "w1":
            step.model[0].bias.data.view(torch.int64)[0] ^= 1 << 53
        self._update_state(step, own)

    @staticmethod
    def _is_second_batch(step):
        return step._transaction.checks._current == 1

    def _update_state(self, step, own):
        state = step.state
        if "scheduler" in self.state:
            state["scheduler"].step()
        if "totals" in self.state:
            state["totals"]["loss"] += step.loss
            state["totals"]["own"] += own if self.mistake == "own batches in the state" else 0
        with torch.no_grad():
            pairs = state.get("average", nn.Module()).parameters(), step.model.parameters()
            for average, weight in zip(*pairs, strict=False):
                average.lerp_(weight, 0.5)

    def _after_step(self, step, training):
        if self._is_due("typo after the step", step):
            raise KeyError("typo")
        if "late scheduler" in self.state and "scheduler" not in self.state:
            step.state["scheduler"].step()
        if "evaluation" in self.state and step.number % 4 == 3:
            assert training.evaluate(lambda model, x: model(x).square().sum(), ROWS[:10]) > 0


def draw(seed):
    """Return a program, with the faults that will strike it."""
    chance = random.Random(seed)

    def some(names):
        return tuple(name for name in names if chance.random() < 0.4)

    kind = chance.choice(["replicated", "replicated", "fsdp", "hsdp"])
    mistake = chance.choice(list(MISTAKES)) if chance.random() < 0.45 else ""
    kind = "replicated" if mistake == "flipped bit" else kind
    options = {
        "checkpoint_every": chance.choice([4, 1000]),
        "snapshot_every": chance.choice([1, 4]),
    }
    options |= {"backend": chance.choice(["groupcomm", "groupcomm", "gloo"])}
    options |= {"shard_size": 2} if kind == "hsdp" else {}
    layers, state, data = some(LAYERS), some(STATE), chance.choice(DATA)
    layers += ("counts",) * (mistake == "no rule" and "counts" not in layers)
    state += ("totals",) * (mistake == "own batches in the state")
    data = "function" if mistake == "own generator" else data
    tasks, when = chance.randint(2, 4) + (kind == "hsdp"), chance.randrange(STEPS)
    # A flip in a later step would reach the others' weights, through its task's gradients.
    when = chance.choice([0, 1, 2, STEPS - 1]) if mistake == "flipped bit" else when
    host = f"w{chance.randrange(2)}"
    victims = chance.sample([f"w{n}" for n in range(tasks) if f"w{n}" != host], tasks - 1)
    victims, faults = (
        victims[kind == "hsdp" or mistake == "flipped bit" :],
        {},
    )  # each needs two tasks
    wanted = [chance.choice(FAULTS) for _ in range(chance.randint(0, 3))]
    wanted = ["newcomer"] * (mistake in ("edited newcomer", "forgotten variable")) + wanted
    for fault, step in zip(wanted, chance.sample(range(STEPS), len(wanted)), strict=True):
        if fault == "newcomer":
            faults[host, step] = fault
        elif victims and fault != "hang":
            faults[victims.pop(), step] = fault
        elif victims and step > 2 and not faults and not mistake:  # an earlier one is waited for
            faults[victims.pop(), step], options["step_timeout"] = fault, 2
            break
    skips = not mistake and "hang" not in faults.values() and chance.random() < 0.2
    optimizer = chance.choice(list(OPTIMIZERS))
    return Program(
        kind, layers, state, optimizer, data, options, tasks, skips, mistake, when, faults
    )


def run_tasks(program, folder, variables=None, preload="torch"):
    """Return what each task has ended with: its weights, its error, or None if it has died."""
    cluster = Cluster(None, preload)
    environment = {"GROUPCOMM_PREEMPTION_CODE": "0", "OMP_NUM_THREADS": "1"}
    try:
        cluster.embed_driver()

        def work(task):
            return program.run(task, folder)

        arguments = {"join": named, "environment": environment | (variables or {})}
        founders = cluster.start(program.tasks, work, **arguments)
        workers, outcomes = {f"w{rank}": each for rank, each in enumerate(founders)}, {}
        hosts = [task for (task, _), fault in program.faults.items() if fault == "newcomer"]
        for task in itertools.chain(hosts[:1], iter(lambda: min(workers, default=None), None)):
            worker = workers.pop(task)
            while task not in outcomes:
                assert worker.pipe.poll(PATIENCE), f"{task} hangs"
                try:
                    kind, value = worker.pipe.recv()
                except EOFError:
                    kind, value = "death", None
                if kind == "event":
                    name = f"n{len(cluster.workers)}"
                    workers[name] = cluster.spawn(name, work, **arguments)
                    worker.say()
                else:
                    outcomes[task] = value
        return outcomes
    finally:
        cluster.close()


def check(seed, folder):
    """Run a seed's program, and return whether it has "finished" or has "stopped" with an error."""
    program = draw(seed)
    mended = replace(program, mistake="", faults={})
    alone = {name: value for name, value in program.options.items() if name != "shard_size"}
    (right,) = run_tasks(replace(mended, tasks=1, options=alone), None).values()
    assert isinstance(right, np.ndarray), (program, right)
    outcomes = run_tasks(program, folder)
    victims = {task for (task, _), fault in program.faults.items() if fault in _LEAVING}
    errors = {
        task: " ".join([repr(each), *each.__notes__[:-1]])
        for task, each in outcomes.items()
        if isinstance(each, BaseException) and not isinstance(each, Retired)
    }
    words = MISTAKES.get(program.mistake, [])
    for task, text in errors.items():
        is_named = any(word in text for word in words)
        is_own = task in victims and "this task's disk" in text
        is_sequel = program.mistake and any(word in text for word in _SEQUELS)
        assert is_named or is_own or is_sequel, (program, task, outcomes[task].__notes__)
    assert all(each is not None or task in victims for task, each in outcomes.items()), program
    weights = [each for each in outcomes.values() if isinstance(each, np.ndarray)]
    has_finished = bool(weights)
    if not has_finished:
        assert any(word in text for word in words for text in errors.values()), (program, outcomes)
        weights = run_tasks(replace(mended, tasks=2), folder).values()
    for each in weights:
        assert isinstance(each, np.ndarray), (program, each)
        np.testing.assert_allclose(each, right, rtol=0, atol=1e-9, err_msg=f"{seed}: {program}")
    return "finished" if has_finished else "stopped"
