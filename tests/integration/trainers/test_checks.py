"""Both Trainers notice hangs, bad batches, NaNs, drifting replicas and edited newcomers."""

import importlib
import math
import os
import threading
from pathlib import Path

import lightning
import pytest
import torch
import transformers

from groupcomm import BadBatch, StateDiverged
from tests import slow
from tests.cluster import caught, die
from tests.integration.trainers import jobs
from tests.training_jobs import end_the_job

STEPS, BAD_ROW = 8, 25  # which is in step 4
ROWS = [{"x": torch.tensor([float(number)])} for number in range(48)]


class Line(torch.nn.Linear):
    def __init__(self, fault):
        super().__init__(1, 1, dtype=torch.float64)
        self.fault, self.step, self.gain = fault, 0, 1.0

    def forward(self, x):
        factor = self.fault(os.environ["GROUPCOMM_TASK"], self.step, BAD_ROW in x)
        return {
            "loss": (super().forward(x.double() / 48) - self.gain).square().mean() * (factor or 1)
        }

    def begin(self, step, between):
        self.step = step
        if step == 1:
            self.gain *= 2
        between(os.environ["GROUPCOMM_TASK"], step, self)


def with_transformers(line, between, resumes):
    class Events(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            line.begin(state.global_step, between)

    Trainer = importlib.import_module("groupcomm.transformers").Trainer
    settings = {"train_sampling_strategy": "sequential", "learning_rate": 0.1, "optim": "sgd"}
    arguments = transformers.TrainingArguments(
        "run", max_steps=STEPS, per_device_train_batch_size=2, use_cpu=True, **settings
    )
    Trainer(line, arguments, train_dataset=ROWS, callbacks=[Events()]).train(resumes or None)


def with_lightning(line, between, resumes):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = line

        def on_train_batch_start(self, *_):
            line.begin(self.global_step, between)

        def training_step(self, batch):
            return line(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint("run", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = importlib.import_module("groupcomm.lightning").Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        callbacks=[saving],
        use_distributed_sampler=False,
        **quiet,
    )
    sampler = torch.utils.data.DistributedSampler(ROWS, 3, trainer.global_rank % 3, shuffle=False)
    loader = torch.utils.data.DataLoader(ROWS, 2, sampler=sampler)
    trainer.fit(Module(), loader, ckpt_path="last" if resumes else None)


both = pytest.mark.parametrize("train", [with_transformers, with_lightning])


def job(train, fault=lambda *_: 1, between=lambda *_: None, resumes=False, limit=""):
    def script():
        os.environ["GROUPCOMM_STEP_TIMEOUT"] = limit
        torch.manual_seed(0)
        line = Line(fault)
        line.gain = 2.0 if resumes else 1.0  # the frameworks' checkpoints hold no attributes
        train(line, between, resumes)
        return [line.weight.item(), line.bias.item()]

    return script


def assert_right(train, found):
    right = jobs.apart(job(train))
    assert found and all(each == pytest.approx(right, abs=1e-9) for each in found)


def assert_resumes(cluster, train):
    (saved,) = Path(cluster.folder, "run").glob("[cl]*")
    assert saved.name in ("checkpoint-4", "last-rescue-4.ckpt")
    end_the_job(cluster)
    assert_right(train, jobs.run(cluster, job(train, resumes=True)))


@both
def test_a_hung_task_goes(cluster, train):
    def hang(task, step, _):
        return (task, step) == ("w1", 4) and threading.Event().wait()

    assert_right(train, jobs.run(cluster, job(train, hang, limit="1"), [1]))


@both
@pytest.mark.parametrize(
    "fault", [slow(lambda *a: 1 / (not a[2])), lambda *a: math.nan if a[2] else 1]
)
def test_a_bad_row_saves_and_stops(cluster, train, fault):
    errors = [caught(worker.result) for worker in jobs.start(cluster, job(train, fault))]
    assert BadBatch in map(type, errors) and {*map(type, errors)} <= {BadBatch, ZeroDivisionError}
    for error in errors:
        place = " ".join([str(error), *error.__notes__[:-1]]).partition("of step 4 (examples")[2]
        assert str(BAD_ROW) in place.partition(")")[0]
    assert_resumes(cluster, train)


@pytest.mark.slow
@both
def test_a_row_that_kills_its_tasks_costs_no_step(cluster, train):
    for worker in jobs.start(cluster, job(train, lambda *a: a[2] and die())):
        assert isinstance(caught(worker.result), EOFError)
    assert_resumes(cluster, train)


@both
def test_a_task_that_raises_leaves_and_one_that_gives_a_nan_stays(cluster, train):
    def fault(task, step, _):
        return math.nan if (task, step) == ("w0", 2) else 1 / ((task, step) != ("w1", 5))

    first, faulty, last = jobs.start(cluster, job(train, fault))
    assert isinstance(caught(faulty.result), ZeroDivisionError)
    assert_right(train, [first.result(), last.result()])


@pytest.mark.parametrize("train", [slow(with_transformers), with_lightning])
def test_an_error_in_a_callback_saves(cluster, train):
    for worker in jobs.start(cluster, job(train, between=lambda _, step, __: 1 / (step != 4))):
        assert isinstance(caught(worker.result), ZeroDivisionError)
    assert_resumes(cluster, train)


@both
def test_replicas_end_alike(cluster, train):
    def flip(task, step, line):
        line.bias.data += (task, step) == ("w1", STEPS - 1)

    first, *others = jobs.run(cluster, job(train, between=flip))
    assert others == [first, first]


@both
@pytest.mark.parametrize("is_edited", [False, slow(True)])
def test_a_newcomer_gets_changed_attributes_and_must_prove_itself(cluster, train, is_edited):
    def between(task, step, _):
        return (task, step) == ("w0", 3) and jobs.admit()

    script = job(train, lambda task, *_: 1 + (is_edited and task == "w3"), between)
    workers = jobs.start(cluster, script)
    newcomer = jobs.add_newcomer(cluster, script, workers[0], 3)
    if is_edited:
        error = caught(newcomer.result)
        assert isinstance(error, StateDiverged) and "gives it the loss" in str(error)
    assert_right(train, [each.result() for each in [*workers, *[newcomer] * (not is_edited)]])


@both
def test_a_main_task_that_leaves_over_its_bad_state_is_not_resumed_from(cluster, train):
    def spoil(task, step, line):
        if (task, step) == ("w0", 5):
            line.weight.data += 1e6
            raise OverflowError("a weight has run away")
        if step == 7:
            die()

    errors = [caught(worker.result) for worker in jobs.start(cluster, job(train, between=spoil))]
    assert [*map(type, errors)] == [OverflowError, EOFError, EOFError]
    end_the_job(cluster)
    assert_right(train, jobs.run(cluster, job(train, resumes=True)))
