"""What a Trainer's run does to the script's own objects: it leaves no trace, and accepts any."""

import gc
import importlib
import threading

import lightning
import psutil
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from tests.cluster import tell_warnings
from tests.integration.trainers import jobs


def with_transformers():
    Trainer, model = importlib.import_module("groupcomm.transformers").Trainer, jobs.llama()
    quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments("run", use_cpu=True, max_steps=1, **quiet)

    def make():
        return Trainer(model=model, args=arguments, train_dataset=jobs.texts(16))

    kept = make()
    return model, lambda turn: (kept if turn % 2 else make()).train()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch, _):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def with_lightning():
    Trainer, model = importlib.import_module("groupcomm.lightning").Trainer, Module()
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)

    def make():
        return Trainer(accelerator="cpu", devices=2, max_steps=1, enable_model_summary=False, **off)

    def fit(turn):
        kept.fit_loop.epoch_loop.max_steps = kept.global_step + 1
        (kept if turn % 2 else make()).fit(model, DataLoader(torch.ones(8, 2), 2))

    kept = make()
    return model, fit


@pytest.mark.parametrize("set_up", [with_transformers, with_lightning])
@pytest.mark.slow
def test_twenty_runs_leave_no_hooks_buffers_or_sockets(cluster, set_up):
    def script():
        (model, train), counts = set_up(), []
        for turn in range(20):
            train(turn)
            if turn in (3, 19):
                gc.collect()
                tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
                threads = sum("rescue" not in each.name for each in threading.enumerate())
                counts.append((tensors, threads, psutil.Process().num_fds()))
        hooks = [each._post_accumulate_grad_hooks for each in model.parameters()]
        hooks += [{**m._forward_hooks, **m._forward_pre_hooks} for m in model.modules()]
        return counts, any(hooks)

    for (early, late), has_hooks in jobs.run(cluster, script, tasks=2):
        assert early == late and not has_hooks


class Projector:
    """As GaLore's optimizers keep in their state."""


class WithObjects(torch.optim.SGD):
    def step(self, closure=None):
        self.state[self.param_groups[0]["params"][0]]["projector"] = Projector()
        return super().step(closure)


def test_an_optimizer_whose_state_cannot_be_sent_trains_on_without_newcomers(cluster):
    def script():
        tell_warnings()
        Trainer, model = importlib.import_module("groupcomm.transformers").Trainer, jobs.llama()
        arguments = transformers.TrainingArguments(
            "run", use_cpu=True, max_steps=3, save_strategy="no"
        )
        parts = {
            "train_dataset": jobs.texts(16),
            "optimizers": (WithObjects(model.parameters()), None),
        }
        return Trainer(model=model, args=arguments, **parts).train().global_step

    (worker,) = jobs.start(cluster, script, tasks=1)
    assert "will admit no newcomers" in worker.event() and worker.result() == 3
