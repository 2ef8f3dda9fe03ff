"""Builds a script for either Trainer from the frameworks' own parts, and runs it with faults.

It must end with the weights of one undisturbed task that has as many virtual ranks. If it is
preempted, the same script goes on with another number of tasks.
"""

import contextlib
import importlib
import logging
import random
from dataclasses import dataclass, field, replace

import lightning
import numpy as np
import torch
import transformers
from lightning.pytorch import callbacks as own
from torch import nn
from torch.utils import data

from groupcomm import Retired
from tests.cluster import die
from tests.integration.trainers import jobs
from tests.random_programs import run_tasks

INPUTS = torch.randn(46, 4, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
ROWS = [
    {"x": x, "labels": x.sin(), "input_ids": torch.zeros(1 + n % 5)} for n, x in enumerate(INPUTS)
]
STEPS = 10
CALLBACKS = {
    "transformers": {
        "early stopping": lambda: transformers.EarlyStoppingCallback(3, 1e-3),
        "printer": transformers.PrinterCallback,
    },
    "lightning": {
        "early stopping": lambda: own.EarlyStopping("held_out", 1e-3, 3, strict=False),
        "finetuning": lambda: own.BackboneFinetuning(1, lambda _: 1.5),
        "pruning": lambda: own.ModelPruning("l1_unstructured", amount=0.1),
        "average": lambda: own.EMAWeightAveraging(decay=0.5),
        "accumulation": lambda: own.GradientAccumulationScheduler({1: 2}),
        "rates": own.LearningRateMonitor,
    },
}
LOADERS = {
    "transformers": ("random", "sequential", "group_by_length", "stream", "workers"),
    "lightning": ("random", "sequential", "weighted", "two", "reloaded", "workers"),
}
FAULTS = *["kill"] * 4, *["newcomer"] * 4, "retire", "raise", "NaN"


class Network(nn.Module):
    def __init__(self, layers):
        super().__init__()
        torch.manual_seed(0)
        made = {"dropout": nn.Dropout(0.2), "batch norm": nn.BatchNorm1d(6)}
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.Tanh()).double()
        self.head = nn.Sequential(*map(made.get, layers), nn.Linear(6, 4)).double()
        self.strike = lambda: 1

    def forward(self, x, labels, input_ids=None):
        scale = self.strike() if self.training else 1
        return {"loss": (self.head(self.backbone(x)) - labels).square().mean() * scale}


class Noisy(data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {"x": INPUTS[index] + torch.rand(()) / 10, "labels": ROWS[index]["labels"]}


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, random.sample(range(len(ROWS)), 44))


def collate(rows):
    return data.default_collate([{"x": row["x"], "labels": row["labels"]} for row in rows])


@dataclass(frozen=True)
class Script:
    framework: str
    layers: tuple
    callbacks: tuple
    loader: str
    accumulation: int
    is_sharded: bool
    ranks: int
    tasks: int = 1
    faults: dict = field(default_factory=dict)  # by task and step
    preempted_at: int | None = None

    def run(self, task, folder):
        logging.disable(logging.CRITICAL)
        Trainer = importlib.import_module(f"groupcomm.{self.framework}").Trainer
        model, faults = Network(self.layers), dict(self.faults)
        callbacks = [CALLBACKS[self.framework][name]() for name in self.callbacks]

        def in_step(step):
            if (fault := faults.get((task, step))) == "raise":
                raise OSError("this task's disk")
            return die() if fault == "kill" else torch.nan if fault == "NaN" else 1

        def after_step(step):
            if (fault := faults.get((task, step))) in ("newcomer", "retire"):
                del faults[task, step]
                jobs.admit() if fault == "newcomer" else jobs.notice()
            if step == self.preempted_at:
                jobs.notice()

        train = self._fit if self.framework == "lightning" else self._train
        with contextlib.chdir(folder), contextlib.redirect_stdout(None):
            state = train(Trainer, model, callbacks, in_step, after_step)
        return np.concatenate([state[name].double().flatten() for name in sorted(state)])

    def _train(self, Trainer, model, callbacks, in_step, after_step):
        class Faults(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                after_step(state.global_step)

        settings = {"max_steps": STEPS, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 4}
        settings |= {"learning_rate": 0.02, "adam_epsilon": 1e-3, "metric_for_best_model": "loss"}
        settings |= {"per_device_train_batch_size": 2, "remove_unused_columns": False}
        if self.loader == "workers":
            settings |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
            settings |= {"dataloader_multiprocessing_context": "fork"}
        elif self.loader != "stream":
            settings["train_sampling_strategy"] = self.loader
        arguments = transformers.TrainingArguments(
            "run",
            gradient_accumulation_steps=self.accumulation,
            fsdp=self.is_sharded,
            use_cpu=True,
            disable_tqdm=True,
            **settings,
        )
        rows = {"stream": Shuffled(), "group_by_length": ROWS}.get(self.loader, Noisy())
        trainer = Trainer(
            model, arguments, collate, rows, ROWS[:9], callbacks=[*callbacks, Faults()]
        )
        model.strike = lambda: in_step(trainer.state.global_step)
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model("final")
        return importlib.import_module("safetensors.torch").load_file("final/model.safetensors")

    def _fit(self, Trainer, model, callbacks, in_step, after_step):
        kind = self.loader

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                scale = in_step(self.global_step)
                batches = batch if kind == "two" else [batch]
                return sum(Network.forward(self, **each)["loss"] for each in batches) * scale

            def on_train_batch_end(self, *_):
                after_step(self.global_step)

            def validation_step(self, batch):
                self.log("held_out", Network.forward(self, **batch)["loss"], sync_dist=True)

            def train_dataloader(self):
                rows, options = Noisy(), {"shuffle": kind != "sequential"}
                if kind == "weighted":
                    options = {"sampler": data.WeightedRandomSampler(range(1, 47), 30)}
                elif kind == "workers":
                    options |= {"num_workers": 1, "persistent_workers": True}
                    options |= {"multiprocessing_context": "fork"}
                elif kind == "reloaded":
                    rows = data.Subset(rows, range(6 * self.current_epoch, len(rows)))
                loader = data.DataLoader(rows, 4, drop_last=True, **options)
                return (
                    [loader, data.DataLoader(Noisy(), 2, drop_last=True)]
                    if kind == "two"
                    else loader
                )

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(
                    [p for p in self.parameters() if p.requires_grad], 0.1, 0.5
                )
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

        module = Module()
        module.backbone, module.head, module.strike = model.backbone, model.head, lambda: 1
        trainer = Trainer(
            max_steps=STEPS,
            callbacks=callbacks,
            accumulate_grad_batches=self.accumulation,
            reload_dataloaders_every_n_epochs=int(kind == "reloaded"),
            enable_progress_bar=False,
        )
        held_out = data.DataLoader(ROWS[:9], 2, collate_fn=collate)
        trainer.fit(module, None, held_out, ckpt_path="last")
        return module.state_dict()


def draw(seed):
    """Return a script, with the faults that will strike it."""
    chance = random.Random(seed)

    def some(names):
        return tuple(name for name in names if chance.random() < 0.35)

    framework = chance.choice(list(CALLBACKS))
    callbacks, layers = some(CALLBACKS[framework]), some(["dropout", "batch norm"])
    if "pruning" in callbacks:  # beside which the stock class cannot run these either
        callbacks = tuple(name for name in callbacks if name != "average")
    accumulation = 1 if "accumulation" in callbacks else chance.randint(1, 2)
    is_sharded, tasks = framework == "transformers" and chance.random() < 0.5, chance.randint(2, 3)
    victims, faults = [f"w{number}" for number in range(tasks)], {}
    host = victims.pop(chance.randrange(tasks))
    for step in chance.sample(range(1, 6), chance.randint(0, 3)):
        if (fault := chance.choice(FAULTS)) == "newcomer":
            faults[host, step] = fault
        elif victims:
            faults[victims.pop(), step] = fault
    is_preempted = chance.random() < 0.5
    loader, ranks = chance.choice(LOADERS[framework]), chance.randint(1, 4)
    parts = framework, layers, callbacks, loader, accumulation, is_sharded, ranks, tasks
    return Script(*parts, faults, chance.choice([6, 7]) if is_preempted else None)


def _run(script, folder, *, tells_ranks=True):
    folder.mkdir(exist_ok=True)
    variables = {"WORLD_SIZE": script.tasks, "LOCAL_WORLD_SIZE": script.tasks}
    variables |= {"GROUPCOMM_VIRTUAL_RANKS": script.ranks} if tells_ranks else {}
    return run_tasks(
        script, folder, {name: str(value) for name, value in variables.items()}, preload="trainers"
    )


def check(seed, folder):
    """Run a seed's script, and return whether it has "finished" at once, or has "resumed"."""
    script = draw(seed)
    calm = replace(script, faults={}, preempted_at=None)
    (right,) = _run(replace(calm, tasks=1, is_sharded=False), folder / "calm").values()
    assert isinstance(right, np.ndarray), (script, right, right.__notes__)
    outcomes = _run(script, folder / "run")
    victims = {task for (task, _), fault in script.faults.items() if fault in ("kill", "raise")}
    for task, each in outcomes.items():
        is_own = task in victims and isinstance(each, OSError | None)
        assert is_own or isinstance(each, np.ndarray | Retired), (
            script,
            task,
            each and each.__notes__,
        )
    weights = [each for each in outcomes.values() if isinstance(each, np.ndarray)]
    if not (has_finished := bool(weights)):
        assert script.preempted_at, (script, outcomes)
        weights = _run(
            replace(calm, tasks=1 + seed % 3), folder / "run", tells_ranks=False
        ).values()
    for each in weights:
        assert isinstance(each, np.ndarray), (script, each.__notes__)
        np.testing.assert_allclose(each, right, rtol=0, atol=1e-9, err_msg=f"{seed}: {script}")
    return "finished" if has_finished else "resumed"
