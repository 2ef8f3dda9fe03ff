"""Lightning's hooks, callbacks, metrics and loggers through a loss and a newcomer."""

import functools
import importlib

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, TensorDataset

from groupcomm import ConfigError, MembershipChanged
from tests import ROOT, slow
from tests.cluster import caught
from tests.integration.trainers import jobs
from tests.integration.trainers.jobs import as_arrays, assert_same_weights, killed

INPUTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


class Network(lightning.LightningModule):
    def __init__(self, faults):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.faults, self.seen = dict(faults), []

    def at(self, point):
        jobs.strike(self.faults, point, self.global_step)

    def training_step(self, batch):
        self.at("forward")
        self.log(
            "loss", loss := (self.head(self.backbone(batch[0]).tanh()) - batch[1]).abs().mean()
        )
        return loss

    def on_train_batch_end(self, *_):
        self.at("end")

    def train_dataloader(self):
        return DataLoader(TensorDataset(INPUTS, INPUTS.sin()), 2)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.2, 0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def script(kind=Network, make_callbacks=list, faults=(), resume=None, **settings):
    Trainer, module = importlib.import_module("groupcomm.lightning").Trainer, kind(faults)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = Trainer(max_epochs=4, callbacks=make_callbacks(), **quiet | settings)
    trainer.fit(module, ckpt_path=resume)
    return as_arrays(module.state_dict()), module.seen


def job(**settings):
    return functools.partial(script, **settings)


class Mixup(lightning.Callback):
    """Edits some batches only, by a count of its own and by chance."""

    calls = 0

    def on_train_batch_start(self, trainer, module, batch, number):
        self.calls += 1
        if torch.rand(()) < 0.5:
            batch[1] = batch[1].lerp(batch[1].flip(0), 1 / (1 + self.calls))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class EditsInPlace(Network):
    def on_train_batch_start(self, batch, number):
        self.seen.append(number)
        self.scale = batch[0].abs().mean()
        batch[1].mul_(0.5)

    def training_step(self, batch):
        return super().training_step(batch) * self.scale


class Curriculum(Network):
    """Its loader is made once, in the run's first epoch."""

    def train_dataloader(self):
        return DataLoader(TensorDataset(INPUTS, INPUTS * (1 + self.current_epoch)), 2)


class Thaws(Network):
    def on_train_start(self):
        self.backbone.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.requires_grad_(True)


class WithMetrics(Network):
    def __init__(self, faults):
        super().__init__(faults)
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()

    def training_step(self, batch):
        self.mean(batch[0]), self.all.update(batch[0][:, 0])
        return super().training_step(batch)

    def on_train_epoch_end(self):
        self.at("epoch")
        self.seen.append([self.mean.compute().item(), *self.all.compute().sort()[0].tolist()])
        self.mean.reset(), self.all.reset()


PROGRAMS = {
    "finetuning": {"make_callbacks": lambda: [callbacks.BackboneFinetuning(1, lambda _: 1.5)]},
    "pruning": {"make_callbacks": lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.1)]},
    "mixup": {"make_callbacks": lambda: [Mixup()], "accumulate_grad_batches": 2},
    "edits in place": {"kind": EditsInPlace},
    "curriculum": {"kind": Curriculum},
    "thaws": {"kind": Thaws},
}


@pytest.mark.parametrize("name", [*[*PROGRAMS][:3], *map(slow, [*PROGRAMS][3:])])
def test_a_kill_and_a_newcomer_leave_no_trace(cluster, name):
    weights, seen = jobs.apart(job(**PROGRAMS[name]), 2)
    admit = functools.partial(lambda left: left and left.pop()(), [jobs.admit])
    step = 7 if name == "mixup" else 14  # in the third epoch
    faults = {"w0": killed("forward", 4), "w1": [("end", step, admit)]}
    _, survivor = jobs.start(cluster, own := job(faults=faults, **PROGRAMS[name]), 2)
    newcomer = jobs.add_newcomer(cluster, own, survivor, 0)
    assert_same_weights(newcomer.result()[0], weights)
    assert survivor.result()[1] == seen


@pytest.mark.slow
def test_a_resume_keeps_what_was_unfrozen_after_the_start(cluster):
    jobs.preempt(cluster, job, "forward", 9, kind=Thaws)
    ((found, _),) = jobs.run(cluster, job(kind=Thaws, resume="last"), tasks=1)
    assert_same_weights(found, jobs.apart(job(kind=Thaws))[0])


@pytest.mark.slow
def test_the_extra_epoch_of_stochastic_weight_averaging_has_each_batch_once(cluster):
    class WithNorm(Network):
        def __init__(self, faults):
            super().__init__(faults)
            self.backbone = torch.nn.BatchNorm1d(4)

    averaging = functools.partial(callbacks.StochasticWeightAveraging, 0.01, 2, device=None)
    weights, _ = jobs.apart(job(kind=WithNorm, make_callbacks=lambda: [averaging()]), 1)
    assert weights["backbone.running_mean"] == pytest.approx(INPUTS.mean(0).numpy(), abs=1e-6)


def test_a_metric_of_training_keeps_the_part_of_each_lost_task(cluster):
    faults = {"w0": killed("forward", 2), "w1": [("end", 5, jobs.admit), *killed("epoch", 8)]}
    _, host, survivor = jobs.start(cluster, own := job(kind=WithMetrics, faults=faults))
    newcomer = jobs.add_newcomer(cluster, own, host, 0)
    right = pytest.approx([INPUTS.mean().item(), *INPUTS[:, 0].sort()[0].tolist()], abs=1e-6)
    assert survivor.result()[1] == [right] * 4 and newcomer.result()[1] == [right] * 3


class WithSchedule(WithMetrics):
    def on_train_start(self):
        self.scale = 0.0

    def on_train_epoch_start(self):
        self.scale = 1 / (1 + self.current_epoch)
        self.backbone.requires_grad_(self.current_epoch != 1)

    def training_step(self, batch):
        return super().training_step(batch) * self.scale


@pytest.mark.parametrize(
    "saved",
    [slow("last"), ROOT / "tests/fixtures/lightning-preempted-1.ckpt"],
    ids=["new", "stored"],
)
def test_a_resume_in_an_epoch_has_what_its_hooks_had_set_and_its_metrics(cluster, saved):
    weights, seen = jobs.apart(job(kind=WithSchedule))
    if saved == "last":
        jobs.preempt(cluster, job, "forward", 5, kind=WithSchedule)
    ((found, later),) = jobs.run(cluster, job(kind=WithSchedule, resume=saved), tasks=1)
    assert_same_weights(found, weights)
    assert later == [pytest.approx(each, abs=1e-6) for each in seen[1:]]


class UpdatesInHook(WithMetrics):
    training_step = Network.training_step

    def on_train_batch_end(self, outputs, batch, number):
        self.mean.update(batch[0]), self.all.update(batch[0][:, 0])


class LogsInHook(Network):
    def on_train_batch_end(self, outputs, batch, number):
        self.log("mean", batch[0].mean(), sync_dist=True)


class SumsByItself(Network):
    def validation_step(self, batch):
        self.seen.append(batch[0].mean())

    def on_validation_epoch_end(self):
        self.at("summing")
        self.log("mean", torch.stack(self.seen).mean(), sync_dist=True)
        self.seen = []

    def on_train_end(self):
        self.seen = self.trainer.callback_metrics["mean"].item()

    val_dataloader = Network.train_dataloader


@pytest.mark.slow
def test_a_metric_that_a_loss_would_make_wrong_saves_and_stops(cluster):
    assert jobs.apart(job(kind=UpdatesInHook), 2)[1][0][0] == pytest.approx(INPUTS.mean().item())
    _, survivor = jobs.start(
        cluster, job(kind=UpdatesInHook, faults={"w0": killed("forward", 2)}), 2
    )
    assert isinstance(error := caught(survivor.result), ConfigError) and "training_step" in str(
        error
    )
    assert list(cluster.folder.rglob("last-rescue-2.ckpt"))
    jobs.end_the_job(cluster)
    _, survivor = jobs.start(cluster, job(kind=LogsInHook, faults={"w0": killed("forward", 2)}), 2)
    assert isinstance(caught(survivor.result), ConfigError)
    jobs.end_the_job(cluster)
    _, survivor = jobs.start(
        cluster, job(kind=SumsByItself, faults={"w0": killed("summing", 6)}), 2
    )
    assert isinstance(caught(survivor.result), MembershipChanged)


@pytest.mark.slow
def test_a_mean_over_the_tasks_counts_each_batch_alike(cluster):
    (_, mean), _ = jobs.run(cluster, job(kind=SumsByItself, faults={"w0": killed("end", 2)}), [0])
    assert mean == pytest.approx(INPUTS.mean().item(), abs=1e-6)


@pytest.mark.parametrize("step", [7, slow(9)])
def test_tensorboard_has_one_whole_curve_after_a_kill_and_a_preemption(cluster, step):
    faults = {f"w{rank}": [("forward", step, jobs.notice)] for rank in (1, 2)}
    for worker in jobs.start(cluster, job(faults=faults | {"w0": killed("end", 3)}, resume="last")):
        caught(worker.result)
    jobs.end_the_job(cluster)
    jobs.run(cluster, job(resume="last"), tasks=1)
    (version,) = (cluster.folder / "lightning_logs").iterdir()
    assert jobs.list_steps(version, "loss") == list(range(16))


@pytest.mark.slow
def test_last_finds_the_checkpoint_of_a_job_that_has_vanished_and_no_other_jobs(cluster):
    faults = {"w0": killed("forward", 14)}
    caught(jobs.start(cluster, job(kind=EditsInPlace, faults=faults, resume="last"), 1)[0].result)
    jobs.end_the_job(cluster)
    other = lightning.pytorch.loggers.CSVLogger(".", "other")
    for settings, epochs in ({"logger": other}, 4), ({}, 3):
        ((_, seen),) = jobs.run(cluster, job(kind=EditsInPlace, resume="last", **settings), tasks=1)
        assert seen == [*range(12)] * epochs
        jobs.end_the_job(cluster)


@pytest.mark.slow
def test_modules_of_either_package_train_whatever_was_imported_first(cluster):
    def work():
        Trainer = importlib.import_module("groupcomm.lightning").Trainer
        early = Trainer(max_steps=2, barebones=True)
        old = importlib.import_module("pytorch_lightning")
        late = [Trainer(max_steps=2, callbacks=[old.callbacks.Timer()]), Trainer(max_steps=2)]
        for trainer, package in zip([early, *late], [old, old, lightning], strict=True):
            methods = {
                "training_step": lambda self, batch: self.line(batch).mean(),
                "configure_optimizers": lambda self: torch.optim.SGD(self.parameters()),
            }
            module = type("Own", (package.LightningModule,), methods)()
            module.line = torch.nn.Linear(4, 1)
            trainer.fit(module, DataLoader(INPUTS, 2))
        return [trainer.global_step for trainer in (early, *late)]

    assert jobs.run(cluster, work, tasks=2) == [[2, 2, 2]] * 2
