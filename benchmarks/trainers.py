"""A step of groupcomm's two Trainers, beside the stock classes on Gloo."""

import functools
import importlib
import itertools
import logging
import statistics
import time

import lightning
import torch
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment

from benchmarks.tables import cell, table
from tests.integration.trainers.jobs import apart

TURNS, STEPS, WARM_UP, BATCH, LENGTH = 3, 12, 2, 2, 32
MODELS = {"0.1 million": (64, 1), "23 million": (512, 5)}


def llama(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=4 * width, num_attention_heads=8, **sizes)
    rows = torch.randint(4 * width, (1000, LENGTH), generator=torch.Generator().manual_seed(0))
    return transformers.LlamaForCausalLM(config), [{"input_ids": r, "labels": r} for r in rows]


def with_transformers(Trainer, model, rows, tick, _, shards=False):
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            tick()

    arguments = transformers.TrainingArguments(
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        fsdp=shards and Trainer is not transformers.Trainer,  # the stock class cannot, on the CPU
    )
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()


def with_lightning(Trainer, model, rows, tick, tasks):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def on_train_batch_end(self, *_):
            tick()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    quiet |= {
        "enable_model_summary": False,
        "plugins": [LightningEnvironment()] * (Trainer is lightning.Trainer),
    }
    trainer = Trainer(accelerator="cpu", devices=tasks, strategy="ddp", max_steps=STEPS, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(rows, BATCH))


def step_times(module, train, size, tasks):
    logging.disable(logging.WARNING)
    ticks, Trainer = [], importlib.import_module(module).Trainer
    train(Trainer, *llama(*size), lambda: ticks.append(time.perf_counter()), tasks)
    return [(later - earlier) * 1e3 for earlier, later in itertools.pairwise(ticks[WARM_UP:])]


def rows():
    frameworks = {
        "transformers": with_transformers,
        "lightning": with_lightning,
        "transformers, ours with FSDP2": functools.partial(with_transformers, shards=True),
    }
    for (name, train), (label, size), tasks in itertools.product(
        frameworks.items(), MODELS.items(), (2, 4)
    ):
        package = name.partition(",")[0]
        times = {f"groupcomm.{package}": [], package: []}
        for _, (module, found) in itertools.product(range(TURNS), times.items()):
            found += apart(functools.partial(step_times, module, train, size, tasks), tasks)
        ours, stock = (
            {"median": statistics.median(t), "least": min(t), "most": max(t)}
            for t in times.values()
        )
        yield name, label, tasks, cell(ours), cell(stock), f"{stock['median'] / ours['median']:.2f}"


if __name__ == "__main__":
    headings = "Trainer", "parameters", "tasks", "groupcomm's", "stock, on Gloo", "times as fast"
    table("A step, ms", headings, list(rows()))
