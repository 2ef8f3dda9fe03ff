"""Both Trainers on the pretend accelerator, under srun's variables, with a kill and a newcomer."""

import contextlib
import functools
import importlib
import os

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from tests import accelerator, slow
from tests.accelerator import NAME
from tests.cluster import die
from tests.integration.trainers import jobs
from tests.training_jobs import end_the_job, named

TASKS, STEPS = 2, 6
INPUTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
ROWS = [{"x": x, "labels": x.sum(0, keepdim=True).sin()} for x in INPUTS]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def with_transformers(on_cpu, strike, resume):
    Trainer = importlib.import_module("groupcomm.transformers").Trainer
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 2, "save_steps": 4}
    arguments = transformers.TrainingArguments("run", use_cpu=on_cpu, learning_rate=0.05, **sizes)
    index, model = arguments.local_process_index, Network()
    trainer = Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:5])
    model.register_forward_hook(lambda *_: strike(trainer.state.global_step))
    trainer.train(resume_from_checkpoint=resume and "run/checkpoint-4")
    is_first = trainer.is_local_process_zero()
    assert is_first == arguments.should_log == trainer.accelerator.is_local_main_process
    assert is_first == trainer.is_world_process_zero()
    return model, {index, arguments.local_process_index}, trainer.evaluate()["eval_loss"]


class Pretend(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        torch.accelerator.set_device_index(device)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, index) for index in range(devices)]


def with_lightning(on_cpu, strike, resume):
    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            strike(self.global_step)
            self.log("loss", loss := self.model(**batch)["loss"], sync_dist=True)
            return loss

        def validation_step(self, batch, _):
            self.log("held_out", self.model(**batch)["loss"], sync_dist=True, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

    module = Module()
    module.model = Network()
    trainer = importlib.import_module("groupcomm.lightning").Trainer(
        accelerator="cpu" if on_cpu else Pretend(),
        max_steps=STEPS,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(".", "4", every_n_train_steps=4)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    index, loaders = trainer.local_rank, (DataLoader(ROWS, 2), DataLoader(ROWS[:5]))
    trainer.fit(module, *loaders, ckpt_path=resume and "4.ckpt")
    return module, {index, trainer.local_rank}, trainer.callback_metrics["held_out"].item()


def spawn(cluster, framework, number, on_cpu=False, faults=(), resume=None, **variables):
    folder = cluster.folder

    def script(_):
        if not on_cpu:
            accelerator.install()
        pending = dict(faults)
        with contextlib.chdir(folder):
            model, indices, loss = framework(
                on_cpu, lambda n: pending.pop(n, lambda: None)(), resume
            )
        if not on_cpu:
            assert accelerator.contexts() == [*indices] == [int(os.environ["SLURM_LOCALID"])]
        return [*nn.utils.parameters_to_vector(model.parameters()).tolist(), loss]

    place = {"SLURM_PROCID": number, "SLURM_LOCALID": number + 2, "SLURM_NTASKS": TASKS}
    environment = {name: str(value) for name, value in (place | variables).items()}
    return cluster.spawn(f"w{number}", script, environment, join=named)


@pytest.mark.parametrize("framework", [slow(with_transformers), with_lightning])
def test_a_kill_a_newcomer_and_a_resume_leave_no_trace(cluster, framework):
    start = functools.partial(spawn, cluster, framework)
    expected, _ = (worker.result() for worker in [start(n, on_cpu=True) for n in range(TASKS)])
    end_the_job(cluster)
    (cluster.folder / "4.ckpt").unlink(missing_ok=True)

    start(0, faults={1: die})
    survivor = start(1, faults={2: jobs.admit})
    survivor.event()
    newcomer = start(2, GROUPCOMM_REPLACEMENT=1)
    survivor.say()
    for worker in survivor, newcomer:
        assert worker.result() == pytest.approx(expected, abs=1e-5)
    end_the_job(cluster)

    for worker in [start(number, resume=True) for number in range(TASKS)]:
        assert worker.result() == pytest.approx(expected, abs=1e-5)
