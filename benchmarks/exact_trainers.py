"""Both Trainers, in exact runs of 200 steps: undisturbed, and through each of their faults."""

import contextlib
import functools
import importlib
import itertools
import os
import tempfile
import threading

import lightning
import torch
import transformers

from benchmarks.tables import table
from groupcomm import Retired
from groupcomm.torch import digest
from tests.cluster import caught, die, own_cluster
from tests.exact_jobs import TEXTS, make_model
from tests.integration.trainers import jobs

STEPS, TASKS = 200, 3
ROWS = [{"input_ids": row, "labels": row} for row in TEXTS]
SETTINGS = {"GROUPCOMM_EXACT": "1", "GROUPCOMM_STEP_TIMEOUT": "10", "OMP_NUM_THREADS": "1"}


def with_transformers(model, strike, resumes):
    Trainer = importlib.import_module("groupcomm.transformers").Trainer
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    quiet = {"disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments("run", use_cpu=True, **sizes, **quiet)
    trainer = Trainer(model, arguments, train_dataset=ROWS)
    trainer.remove_callback(transformers.PrinterCallback)
    model.register_forward_hook(lambda *_: strike(trainer.state.global_step))
    trainer.train(resumes or None)


def with_lightning(model, strike, resumes):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            strike(self.global_step)
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-3)

    module = Module()
    module.model = model
    saving = lightning.pytorch.callbacks.ModelCheckpoint("run", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = importlib.import_module("groupcomm.lightning").Trainer(
        accelerator="cpu", max_steps=STEPS, gradient_clip_val=1.0, callbacks=[saving], **quiet
    )
    loader = torch.utils.data.DataLoader(ROWS, 2, shuffle=True)
    trainer.fit(module, loader, ckpt_path="last" if resumes else None)


def script(train, name, dtype, faults=(), resumes=False):
    """`faults` maps a task and a step to what happens in that step's first forward pass."""
    lightning.seed_everything(0, verbose=False)
    model, pending, task = make_model(name, dtype), dict(faults), os.environ["GROUPCOMM_TASK"]
    train(model, lambda step: pending.pop((task, step), lambda: None)(), resumes)
    return digest(model)


@contextlib.contextmanager
def exact_job(folder):
    with own_cluster("trainers", folder) as cluster:
        cluster.environment = SETTINGS
        yield cluster


def run_through_faults(job, folder):
    """A kill, a newcomer, a hang and a preemption, and then a resume."""
    faults = {("w0", 20): die, ("w1", 40): jobs.admit}
    faults |= {("w2", 70): lambda: threading.Event().wait()}
    faults |= {("w1", 100): jobs.notice, ("w3", 100): jobs.notice}
    with exact_job(folder) as cluster:
        _, host, _ = jobs.start(cluster, work := functools.partial(job, faults), TASKS)
        for worker in jobs.add_newcomer(cluster, work, host, 3), host:
            assert isinstance(caught(worker.result), Retired)
    with exact_job(folder) as cluster:
        return jobs.run(cluster, functools.partial(job, resumes=True), tasks=TASKS)


def rows():
    trainers = {"transformers": with_transformers, "lightning": with_lightning}
    for trainer, *model in itertools.product(
        trainers, ("llama", "mixtral"), ("float32", "bfloat16")
    ):
        job = functools.partial(script, trainers[trainer], *model)
        with tempfile.TemporaryDirectory() as folder, exact_job(folder) as cluster:
            calm = set(jobs.run(cluster, job, tasks=TASKS))
        with tempfile.TemporaryDirectory() as folder:
            disturbed = set(run_through_faults(job, folder))
        yield trainer, *model, *(", ".join(d[:16] for d in each) for each in (calm, disturbed))
        assert len(calm | disturbed) == 1


def main():
    headings = ["Trainer", "model", "type", "undisturbed", "through faults"]
    table(f"The digests of exact runs of {STEPS} steps", headings, rows())


if __name__ == "__main__":
    main()
