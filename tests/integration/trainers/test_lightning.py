"""Lightning's Trainer with a tiny Llama, beside the stock class on Gloo."""

import csv
import functools
import importlib
import os
import statistics

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from groupcomm import ConfigError, Retired
from groupcomm.torch.frameworks import saving
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.rescue import rescuing_name
from tests import slow
from tests.cluster import caught, hear, tell, until
from tests.integration.trainers import jobs
from tests.integration.trainers.jobs import as_arrays, assert_same_weights, killed, strike
from tests.training_jobs import end_the_job

STEPS = 8  # two epochs, each with a short last step
OURS, STOCK = "groupcomm.lightning", "lightning"
HELD_OUT = 11


class Module(lightning.LightningModule):
    def __init__(self, faults):
        super().__init__()
        self.model, self.faults = jobs.llama(tie_word_embeddings=True), faults
        self.total, self.kept = torchmetrics.SumMetric(), []
        self.ends, self.evaluations, self.epochs = [], [], []

    def at(self, point):
        strike(self.faults, point, self.global_step)

    def prepare_data(self):
        self.at("prepare")
        open("prepared", "a").close()

    def setup(self, stage):
        assert os.path.exists("prepared")
        self.founder = self.trainer.strategy.broadcast(os.getpid())

    def loss(self, batch):
        return self.model(**batch).loss

    def training_step(self, batch, _):
        self.at("forward")
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True, batch_size=2)
        return loss

    def on_train_batch_end(self, outputs, batch, number):
        assert outputs["loss"].isfinite() and "loss" in self.trainer.callback_metrics
        if self.global_step and self.global_step not in self.ends:
            self.ends.append(self.global_step)
            self.at("end")

    def on_train_epoch_end(self):
        self.epochs.append(self.trainer.callback_metrics["loss_epoch"].item())

    def validation_step(self, batch, _):
        self.at("eval")
        numbers = batch["input_ids"][:, 0]
        self.total.update(numbers)
        self.kept.append(numbers)
        self.log("total", self.total)
        self.log("mean", numbers.float().mean(), batch_size=len(numbers), sync_dist=True)

    def on_validation_epoch_end(self):
        self.seen = sorted(self.all_gather(torch.cat(self.kept)).flatten().tolist())
        self.kept.clear()

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            metrics = self.trainer.callback_metrics
            self.evaluations.append((metrics["total"].item(), metrics["mean"].item(), self.seen))

    def train_dataloader(self):
        return DataLoader(jobs.texts(37), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(jobs.texts(HELD_OUT), 2)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD((p for p in self.parameters() if p.requires_grad), 0.5, 0.5)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def script(module=OURS, faults=(), kind=Module, resume=None, callbacks=list, to=None, **settings):
    lightning.seed_everything(3)
    Trainer, model = importlib.import_module(module).Trainer, kind(dict(faults))

    class Saving(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **keywords):
            model.at("save")
            super().save_checkpoint(*arguments, **keywords)

    defaults = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    trainer = Trainer(
        accelerator="cpu",
        devices=3,
        strategy="ddp",
        logger=CSVLogger("."),
        log_every_n_steps=1,
        callbacks=[ModelCheckpoint(to, save_top_k=-1, save_last=bool(to)), *callbacks()],
        plugins=[Saving(), *[LightningEnvironment()] * (module == STOCK)],
        enable_model_summary=False,
        **defaults | settings,
    )
    trainer.fit(model, ckpt_path=resume)
    trainer.save_checkpoint("final.ckpt")
    return {
        "weights": as_arrays(torch.load("final.ckpt")["state_dict"]),
        "own": as_arrays(model.state_dict()),
        "is_main": trainer.is_global_zero,
        **{name: vars(model)[name] for name in ("ends", "evaluations", "epochs", "founder")},
    }


def job(**settings):
    return functools.partial(script, **settings)


@functools.cache
def stock(**settings):
    return jobs.apart(job(module=STOCK, **settings))


def check(results, expected, tolerance=1e-6):
    assert [result["is_main"] for result in results].count(True) == 1
    for result in results:
        assert_same_weights(result["weights"], expected["weights"], tolerance)
        assert_same_weights(result["own"], result["weights"], 0)
        assert result["founder"] == results[0]["founder"]
        assert result["ends"][1:] == expected["ends"][1 - len(result["ends"]) :]
        epochs = expected["epochs"][-len(result["epochs"]) :]
        assert result["epochs"] == pytest.approx(epochs, abs=10 * tolerance)
        assert result["evaluations"]
        for total, mean, seen in result["evaluations"]:
            assert (total, mean, seen) == (55, pytest.approx(5), list(range(HELD_OUT)))


def check_files(folder):
    (version,) = (folder / "lightning_logs").iterdir()
    names = sorted(os.listdir(version / "checkpoints"))
    assert names == ["epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt"]
    rows = csv.DictReader((version / "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows if row["loss_step"]] == list(range(STEPS))


@pytest.mark.parametrize(
    "faults",
    [
        {},
        {"w0": killed("forward", 2)},
        {"w0": killed("prepare", 0), "w2": killed("end", 5)},
        {"w0": killed("eval", 4), "w2": killed("eval", 8)},
        {"w0": killed("save", 4), "w1": killed("save", 8)},
    ],
    ids=["no fault", "rank 0", "two", "in evaluations", "in saves"],
)
def test_the_run_is_the_stock_classes(cluster, faults):
    results = jobs.run(cluster, job(faults=faults), without=[int(name[1]) for name in faults])
    check(results, stock())
    assert results[0]["ends"] == list(range(1, STEPS + 1))
    run = cluster.status()["training"]
    assert run["step"] == run["steps"] == len(run["curve"]) == STEPS and run["checkpoint"]
    first_epoch = statistics.fmean([loss for _, loss, _ in run["curve"][:4]], [2, 2, 2, 1])
    assert first_epoch == pytest.approx(stock()["epochs"][0], abs=1e-4)
    assert sorted(cluster.faults()) == [("death", name) for name in sorted(faults)]
    check_files(cluster.folder)


def test_newcomers_take_over_from_all_the_first_tasks(cluster):
    """The job has 3, 4, 3, 4 and then 2 tasks, and the second newcomer has rank 0's name."""
    faults = {
        "w0": [("end", 1, jobs.admit), *killed("forward", 4)],
        "w1": [("end", 5, jobs.admit), *killed("forward", 6)],
        "w2": killed("forward", 6),
    }
    first, second, _ = jobs.start(cluster, script := job(faults=faults))
    newcomers = (
        jobs.add_newcomer(cluster, script, first, 3),
        jobs.add_newcomer(cluster, script, second, 0),
    )
    check([newcomer.result() for newcomer in newcomers], stock())
    check_files(cluster.folder)


def test_a_newcomer_keeps_nobody_waiting_and_exits_if_it_is_too_late(cluster):
    class Slow(Module):
        def train_dataloader(self):
            tell("loading")
            hear()
            return super().train_dataloader()

    workers = jobs.start(cluster, job(faults={"w0": [("end", 1, lambda: [tell(), hear()])]}))
    workers[0].event()
    late = jobs.spawn(cluster, job(kind=Slow), 3, GROUPCOMM_REPLACEMENT=1)
    assert late.event() == "loading"
    workers[0].say()
    check([worker.result() for worker in workers], stock())
    late.say()
    assert isinstance(error := caught(late.result), Retired) and error.code == 0


@pytest.mark.parametrize(("module", "step"), [(OURS, 5), (OURS, 3), (STOCK, 3)])
def test_preemption_ends_in_a_checkpoint_that_either_class_resumes(cluster, module, step):
    """In the middle of an epoch, the stock class would start the epoch's examples over."""
    faults = {f"w{rank}": [("forward", step, jobs.notice)] for rank in range(3)}
    for worker in jobs.start(cluster, job(faults=faults)):
        assert isinstance(caught(worker.result), Retired)
    last = cluster.folder / "lightning_logs/version_0/checkpoints/last.ckpt"
    assert torch.load(last)["global_step"] == step + 1
    resumed = jobs.apart(job(module=module, resume=last), folder=cluster.folder)
    assert resumed["ends"][-1] == STEPS
    if module == OURS:
        assert_same_weights(resumed["weights"], stock()["weights"])


@pytest.mark.parametrize(
    ("point", "step", "callbacks"),
    [
        ("forward", 5, list),
        slow("forward", 4, list),
        slow("end", 5, list),
        slow("end", 4, list),
        slow("eval", 4, lambda: [EMAWeightAveraging(decay=0.5)]),
    ],
)
def test_a_survivor_with_no_majority_saves_and_a_resume_finds_that(cluster, point, step, callbacks):
    settings = {"to": "saved", "callbacks": callbacks}
    jobs.lose_the_majority(cluster, job, point, step, f"saved/last-rescue-{step}.ckpt", **settings)
    (abandoned := cluster.folder / "saved" / rescuing_name(step)).touch()
    os.utime(abandoned, (0, 0))
    resumed = jobs.apart(job(resume="last", **settings), folder=cluster.folder)
    assert not abandoned.exists()
    assert resumed["ends"][-1] == STEPS and resumed["ends"][0] >= step
    right = stock() if callbacks is list else stock(callbacks=callbacks)
    assert_same_weights(resumed["weights"], right["weights"])
    assert resumed["epochs"][-1] == pytest.approx(right["epochs"][-1], abs=1e-5)


class WithLora(Module):
    def __init__(self, faults):
        import peft

        super().__init__(faults)
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


class WithTwoLoaders(Module):
    """It has batch norm, a sampler that draws, and a loader that is gone through twice."""

    def __init__(self, faults):
        super().__init__(faults)
        self.norm = torch.nn.BatchNorm1d(8)

    def loss(self, batch):
        other = self.norm(batch["other"]["input_ids"] / 40)
        return super().loss(batch["text"]) + other[0].square().mean()

    def train_dataloader(self):
        sampler = WeightedRandomSampler(range(1, 38), 37)
        text = DataLoader(jobs.texts(37), 2, sampler=sampler)
        return {
            "text": text,
            "other": DataLoader(jobs.texts(24), 2, num_workers=1, multiprocessing_context="fork"),
        }


class WithGathersInSteps(Module):
    def training_step(self, batch, number):
        self.counter(1), self.trainer.log_dir
        return super().training_step(batch, number)

    def setup(self, stage):
        super().setup(stage)
        self.counter = torchmetrics.SumMetric()

    def validation_step(self, batch, number):
        super().validation_step(batch, number)
        self.kept[-1] = self.all_gather(self.kept[-1]).flatten()

    def on_validation_epoch_end(self):
        self.seen, self.kept = sorted(torch.cat(self.kept).tolist()), []


class WithPlateau(Module):
    def val_dataloader(self):
        return DataLoader(jobs.texts(HELD_OUT), 8)

    def on_after_backward(self):
        assert all(parameter.grad is not None for parameter in self.parameters())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "mean"}]


VARIANTS = {
    "lora": {"kind": WithLora, "accumulate_grad_batches": 1, "gradient_clip_val": 0.01},
    "bf16": {"precision": "bf16-mixed", "val_check_interval": 3},
    "two loaders": {"kind": WithTwoLoaders, "max_epochs": 1, "accumulate_grad_batches": 1},
    "gathers in steps": {"kind": WithGathersInSteps},
    "early stopping": {
        "kind": WithPlateau,
        "max_epochs": 9,
        "callbacks": lambda: [EarlyStopping("mean", min_delta=0.1, patience=3)],
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_scripts_survive_with_a_replacement(cluster, name):
    faults = {"w0": killed("forward", 1), "w1": [("end", 5, jobs.admit)]}
    script = job(faults=faults, **VARIANTS[name])
    _, *workers = jobs.start(cluster, script)
    workers.append(jobs.add_newcomer(cluster, script, workers[0], 0))
    results = [worker.result() for worker in workers]
    check(results, stock(**VARIANTS[name]), 5e-3 if name == "bf16" else 1e-5)


class Shifted(list):
    shift = 0

    def __getitem__(self, index):
        return {name: (row + self.shift) % 40 for name, row in super().__getitem__(index).items()}


class WithEpochHooks(Module):
    """Its weights decay at each epoch's start, and its data depends on when it was loaded."""

    def on_train_epoch_start(self):
        self.model.lm_head.weight.data *= 0.9
        self.trainer.optimizers[0].param_groups[0]["momentum"] *= 0.5

    def train_dataloader(self):
        def set_up(_):
            torch.utils.data.get_worker_info().dataset.shift = epoch + 1

        data, epoch = Shifted(jobs.texts(37)), self.current_epoch
        workers = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": set_up}
        return DataLoader(data, 2, sampler=DistributedSampler(data), **workers)


def test_a_newcomer_has_the_members_average_loader_and_weights_whatever_its_hooks_do(cluster):
    settings = {"kind": WithEpochHooks, "callbacks": lambda: [EMAWeightAveraging(decay=0.5)]}
    settings |= {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 2}
    faults = {"w0": killed("forward", 9), "w1": [("end", 5, jobs.admit), *killed("forward", 7)]}
    script = job(faults=faults | {"w2": killed("forward", 10)}, **settings)
    result = jobs.add_newcomer(cluster, script, jobs.start(cluster, script)[1], 3).result()
    assert_same_weights(result["weights"], stock(**settings)["weights"], 1e-5)


class WithCounts(Module):
    def setup(self, stage):
        self.founder, self.trained = 0, torchmetrics.SumMetric()

    def training_step(self, batch, number):
        self.trained.update(len(batch["labels"]))
        return super().training_step(batch, number)

    def on_train_epoch_end(self):
        self.epochs.append(self.trained.compute().item())
        self.trained.reset()

    def val_dataloader(self):
        return DataLoader(jobs.texts(2), 1)


def test_stand_ins_and_repeated_steps_count_nowhere(cluster):
    """One task has no batch to evaluate, and time alone says when that is."""
    faults = {"w1": killed("forward", 4)}
    script = job(kind=WithCounts, faults=faults, val_check_interval={"milliseconds": 100})
    for result in jobs.run(cluster, script, without=[1]):
        assert result["epochs"] == [39, 39]
        assert result["evaluations"] == [(1, 0.5, [0, 1])] * max(1, len(result["evaluations"]))


def test_an_epoch_that_is_resumed_in_its_middle_steps_a_plateau_scheduler(cluster):
    settings = VARIANTS["early stopping"]
    faults = {f"w{rank}": [("forward", 5, jobs.notice)] for rank in range(3)}
    for worker in jobs.start(cluster, job(faults=faults, **settings)):
        assert isinstance(caught(worker.result), Retired)
    last = cluster.folder / "lightning_logs/version_0/checkpoints/last.ckpt"
    resumed = jobs.apart(job(resume=last, **settings), folder=cluster.folder)
    assert_same_weights(resumed["weights"], stock(**settings)["weights"], 1e-5)


def test_each_of_several_loaders_counts_its_examples_once(cluster):
    """One has fewer examples than there are tasks, and rank 0 is lost after it."""

    class Tested(Module):
        def test_step(self, batch, _, dataloader_idx):
            strike(self.faults, "test", dataloader_idx)
            self.total.update(batch["input_ids"][:, 0] + 1)
            self.log("count", float(len(batch["labels"])), reduce_fx="sum")

        def on_test_epoch_end(self):
            self.log("total", self.total.compute())

    def test():
        from groupcomm.lightning import Trainer

        class Own(Trainer, lightning.Trainer):
            pass

        loaders = [DataLoader(jobs.texts(count), 2) for count in (2, 11)]
        return Own(logger=False).test(Tested({"w0": killed("test", 1)}), loaders)

    for result in jobs.run(cluster, test, without=[0]):
        assert result == [
            {"count/dataloader_idx_0": 2, "total": 69},
            {"count/dataloader_idx_1": 11, "total": 69},
        ]


def test_what_cannot_heal_is_refused_at_the_start(cluster):
    def refusals():
        from groupcomm.lightning import Trainer

        class Own(DataLoader):
            def __iter__(self):
                return reversed([*super().__iter__()])

        manual, stream, own = Module({}), Module({}), Module({})
        own.train_dataloader = lambda: Own(jobs.texts(4))
        manual.automatic_optimization = False
        stream.train_dataloader = lambda: iter(jobs.texts(4))
        errors = [caught(Trainer, strategy=name) for name in ("fsdp", "deepspeed_stage_2")]
        errors += [caught(Trainer(devices=2).fit, Module({}))]
        errors += [caught(Trainer(callbacks=[LearningRateFinder()]).fit, Module({}))]
        return errors + [caught(Trainer(max_steps=1).fit, each) for each in (manual, stream, own)]

    (errors,) = jobs.run(cluster, refusals, tasks=1)
    causes = (
        "--max-restarts",
        "Training",
        "run -n 2",
        "search",
        "its own optimizers",
        *["take over"] * 2,
    )
    for error, cause in zip(errors, causes, strict=True):
        assert isinstance(error, ConfigError) and cause in str(error)


@pytest.mark.slow
def test_a_notice_ends_an_evaluation_and_saves(cluster):
    def notice():
        saving._EVALUATION_SECONDS = 0
        jobs.notice()
        until(lambda: the_job().world.handle.are_all_retiring)

    faults = {f"w{rank}": [("eval", 4, notice)] for rank in range(jobs.TASKS)}
    for worker in jobs.start(cluster, job(faults=faults, to="saved")):
        with pytest.raises(Retired):
            worker.result()
    assert (cluster.folder / "saved" / "last-rescue-4.ckpt").exists()
    end_the_job(cluster)
    for result in jobs.run(cluster, job(to="saved", resume="last")):
        assert_same_weights(result["weights"], stock()["weights"])


def test_a_task_that_raises_early_in_a_step_leaves_and_the_others_go_on(cluster):
    workers = jobs.start(cluster, job(faults={"w1": [("forward", 2, lambda: 1 / 0)]}))
    assert isinstance(caught(workers[1].result), ZeroDivisionError)
    check([worker.result() for worker in workers[::2]], stock())
