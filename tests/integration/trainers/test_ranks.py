"""Virtual ranks: a run keeps its global batch on any number of tasks, and across a resume."""

import functools
import json
import shutil

import pytest
import torch
import torch.distributed.nn

from groupcomm import CollectiveTimeout, ConfigError
from tests import ROOT, slow
from tests.cluster import caught, tell_warnings
from tests.integration.trainers import jobs
from tests.integration.trainers import test_lightning as lightning_tests
from tests.integration.trainers import test_transformers as transformers_tests
from tests.integration.trainers.jobs import assert_same_weights, killed
from tests.training_jobs import end_the_job

BOTH = pytest.mark.parametrize("own", [transformers_tests, lightning_tests], ids=["hf", "pl"])


def resuming(own):
    return {"resume": True if own is transformers_tests else "last"}


@BOTH
def test_one_task_trains_as_three_would_and_newcomers_need_not_be_told(cluster, own):
    script = own.job(faults={"w0": [("end", 2, jobs.admit)]})
    (first,) = jobs.start(cluster, script, 1, GROUPCOMM_VIRTUAL_RANKS=3)
    first.event()
    newcomer = jobs.spawn(cluster, script, 1, tasks=2)
    first.say()
    own.check([first.result(), newcomer.result()], own.stock())


@BOTH
@pytest.mark.parametrize("tasks", [1, slow(2), slow(4)])
def test_the_same_command_goes_on_after_a_preemption_on_other_tasks(cluster, own, tasks):
    jobs.preempt(cluster, own.job, "forward", 4, **resuming(own))
    for result in jobs.run(cluster, own.job(**resuming(own)), tasks=tasks):
        assert_same_weights(result["weights"], own.stock()["weights"])
        assert result["ends"][-3:] == [6, 7, 8] and len(result["ends"]) <= 4
    if own is lightning_tests:
        (version,) = (cluster.folder / "lightning_logs").iterdir()
        assert len((version / "metrics.csv").read_text().splitlines()) > 8
        assert not list(cluster.folder.glob("groupcomm_last*"))


@pytest.mark.slow
def test_a_stock_checkpoint_tells_its_ranks_or_the_resume_says_what_it_assumes(cluster):
    own = transformers_tests
    jobs.apart(own.job(module=own.STOCK), folder=cluster.folder)
    resumed = own.job(resume="run/checkpoint-3", change=lambda *_: tell_warnings())
    assert_same_weights(jobs.run(cluster, resumed, tasks=1)[0]["weights"], own.stock()["weights"])
    end_the_job(cluster)
    by_hand = own.job(resume="run/checkpoint-3", gradient_accumulation_steps=6)
    assert jobs.run(cluster, by_hand, tasks=1)[0]["ends"] == [4, 5, 6, 7, 8]
    end_the_job(cluster)
    for file in cluster.folder.glob("run/checkpoint-3/rng_state_*"):
        file.unlink()
    assert "assumes 1" in jobs.start(cluster, resumed, 1)[0].event()


def test_a_script_may_make_up_for_fewer_tasks_but_not_change_the_global_batch(cluster):
    own = transformers_tests
    jobs.preempt(cluster, own.job, "forward", 4)
    record = cluster.folder / "run/checkpoint-5/groupcomm_run.json"
    assert json.loads(record.read_text())["virtual_ranks"] == 3
    shutil.copy(ROOT / "tests/fixtures/trainer-record-1.json", record)

    def attempts():
        errors = [caught(own.script, resume=True, gradient_accumulation_steps=5)]
        text = record.read_text()
        record.write_text(text.replace('"format":1', '"format":2'))
        errors.append(caught(own.script, resume=True))
        record.write_text(text)
        return errors, own.script(resume=True, gradient_accumulation_steps=6)

    (((changed, later), result),) = jobs.run(cluster, attempts, tasks=1)
    assert isinstance(changed, ConfigError) and "repeat or miss" in str(changed)
    assert isinstance(later, ConfigError) and "later release" in str(later)
    assert result["ends"] == [6, 7, 8]
    assert result["losses"][:7] == pytest.approx(own.stock()["losses"][:7], abs=1e-5)


@BOTH
@pytest.mark.slow
def test_a_replacement_does_not_need_the_checkpoint_that_the_run_began_from(cluster, own):
    jobs.preempt(cluster, own.job, "forward", 1)
    (saved,) = [*cluster.folder.glob("run/checkpoint-2"), *cluster.folder.rglob("last.ckpt")]
    script = own.job(resume=str(saved), faults={"w0": [("end", 4, jobs.admit)]})
    workers = jobs.start(cluster, script, 2)
    workers[0].event()
    saved.rename(cluster.folder / "gone")
    workers.append(jobs.spawn(cluster, script, 2, GROUPCOMM_REPLACEMENT=1))
    workers[0].say()
    for worker in workers:
        assert_same_weights(worker.result()["weights"], own.stock()["weights"])


def contrast(loss):
    """A term of the loss that reads all ranks' batches, in their order."""
    losses = torch.stack(torch.distributed.nn.all_gather(loss))
    return loss + (losses * torch.arange(3)).square().mean() / 50


def with_contrast(Trainer, _):
    class Own(Trainer):
        def compute_loss(self, model, *arguments, **keywords):
            loss = super().compute_loss(model, *arguments, **keywords)
            return contrast(loss) if model.training else loss

    return Own


class WithContrast(lightning_tests.Module):
    def loss(self, batch):
        return contrast(super().loss(batch))


def gathering(own):
    return {"change": with_contrast} if own is transformers_tests else {"kind": WithContrast}


@BOTH
@pytest.mark.parametrize("point", ["forward", slow("end")])
def test_a_step_with_its_own_collectives_saves_and_waits_for_a_replacement(cluster, own, point):
    script = own.job(faults={"w0": killed(point, 2)}, **gathering(own))
    victim, *workers = jobs.start(cluster, script)
    victim.process.join()
    workers.append(jobs.spawn(cluster, script, 0, GROUPCOMM_REPLACEMENT=1))
    for worker in workers:
        assert_same_weights(
            worker.result()["weights"], own.stock(**gathering(own))["weights"], 1e-5
        )


@BOTH
@pytest.mark.slow
def test_with_no_replacement_it_fails_and_the_same_command_goes_on(cluster, own):
    def impatient(script):
        from groupcomm.torch.frameworks.job import the_job

        __import__(own.OURS)
        the_job().world.handle.set_timeout(8)
        return script()

    settings = gathering(own) | resuming(own)
    script = functools.partial(impatient, own.job(faults={"w2": killed("forward", 2)}, **settings))
    error = caught(jobs.start(cluster, script)[0].result)
    assert isinstance(error, CollectiveTimeout) and "saved step 2" in str(error)
    end_the_job(cluster)
    result, *_ = jobs.run(cluster, own.job(**settings))
    assert_same_weights(result["weights"], own.stock(**gathering(own))["weights"], 1e-5)
    assert 1 not in result["ends"]
