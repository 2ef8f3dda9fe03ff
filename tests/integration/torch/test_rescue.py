"""Survivors with no majority save the last committed state, and go on waiting."""

import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from groupcomm import DriverUnavailable
from groupcomm.torch import Elastic, ElasticSampler, LocalSGD
from groupcomm.torch.elastic.step_start import StepStart
from groupcomm.torch.rescue import (
    MidStep,
    _Busy,
    clear_unfinished_rescues,
    rescuing_name,
    sole_writer,
)
from groupcomm.torch.state.checkpoints import Checkpoints
from groupcomm.torch.state.entries import Entries
from groupcomm.torch.state.storage import Storage
from tests import slow
from tests.cluster import caught, command, die, freeze, until
from tests.torch_tasks import data, network, stock_world, weights
from tests.training_jobs import STEPS, end_the_job, job, named, start_impatient_drivers


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".folder-id")


@pytest.mark.parametrize(
    ("kind", "backend", "point", "step"),
    [
        ("replicated", "groupcomm", "stepped", 4),
        slow("replicated", "groupcomm", "backward", 3),
        slow("replicated", "groupcomm", "between", 4),
        slow("replicated", "groupcomm", "logging", 3),
        slow("replicated", "gloo", "forward", 3),
        slow("fsdp", "gloo", "backward", 3),
        slow("hsdp", "groupcomm", "stepped", 3),
    ],
)
def test_training_saves_and_both_the_survivors_and_a_resumed_run_end_right(
    cluster, tmp_path, kind, backend, point, step
):
    """Under FSDP each of the two survivors has half of the shards, with its mirror."""
    folder, aside = tmp_path / "checkpoints", tmp_path / "aside"
    rescue = folder / f"rescue-{step:09}{'.pt' * (kind == 'replicated')}"
    gone = ("w1", "w3") if kind == "fsdp" else ("w2", "w3")
    late = {"schedules_late": True, "logs": point == "logging"} if kind == "replicated" else {}
    faults = {(task, point, 3): freeze for task in gone}
    start_impatient_drivers(cluster)
    train = job(kind, faults, backend=backend, checkpoints=folder, checkpoint_every=2, **late)
    workers = [w for i, w in enumerate(cluster.start(4, train, join=named)) if f"w{i}" not in gone]
    until(rescue.exists)
    assert command("evict", *gone, "--driver", cluster.address).returncode == 0
    found = [worker.result()[0] for worker in workers]
    assert names(folder) == [rescue.name, *(f"step-{n:09}{rescue.suffix}" for n in (4, 6))]
    end_the_job(cluster)
    aside.mkdir()
    rescue.rename(aside / rescue.name)
    ((resumed, attempts, _),) = cluster.run(
        1, job("replicated" if rescue.suffix else "fsdp", checkpoints=aside), join=named
    )
    assert list(attempts) == list(range(step, STEPS))
    ((right, *_),) = cluster.run(1, job("replicated"), join=named)
    for each in *found, resumed:
        assert np.allclose(each, right, rtol=0, atol=1e-6 if kind != "replicated" else 1e-12)


def elastic_job(folder, point=None, local=False, logs=False):
    def task(group):
        def reach(here):
            if (here, elastic.step) == (point, 3) and group.rank:
                freeze()

        model, log = network(normalised=True), {"begun": 0}
        inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.0 if local else 0.5)
        optimizer = LocalSGD(inner, 2) if local else inner
        scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
        sampler = ElasticSampler(examples := TensorDataset(torch.arange(6 * 3)), 1)
        parts = {"optimizer": optimizer, "scheduler": scheduler, "log": log, "sampler": sampler}
        elastic = Elastic(model, checkpoints=folder, **parts)
        first = elastic.step
        for _ in elastic.batches(DataLoader(examples, batch_sampler=sampler)):
            log["begun"] += 1
            optimizer.zero_grad()
            loss = elastic(data(elastic.step, group.rank)).square().mean()
            reach("forward")
            loss.backward()
            optimizer.step()
            reach("stepped")
            if logs:
                dist.all_reduce(loss.detach())
            scheduler.step()
        return first, log["begun"], [*weights(model), *model[1].running_mean.tolist()]

    return task


@pytest.mark.parametrize(
    ("point", "local", "step"),
    [slow("forward", False, 3), ("stepped", False, 3), slow("forward", True, 2)],
)
def test_elastic_saves_the_state_between_two_steps(cluster, tmp_path, point, local, step):
    folder = tmp_path / "checkpoints"
    start_impatient_drivers(cluster)
    workers = cluster.start(
        3, elastic_job(folder, point, local, point == "stepped"), join=stock_world
    )
    workers[1]._await_stop()
    (folder / f"step-{step:09}.pt").write_text("damaged")
    until((folder / f"rescue-{step:09}.pt").exists)
    end_the_job(cluster)
    resumed, *_ = cluster.run(3, elastic_job(folder, local=local), join=stock_world)
    right, *_ = cluster.run(3, elastic_job(tmp_path / "other", local=local), join=stock_world)
    assert resumed[:2] == (step, 6) and np.allclose(resumed[2], right[2], rtol=0, atol=1e-12)


def test_a_rescue_is_packed_by_one_task_and_never_from_half_a_step(tmp_path):
    folder, model = Checkpoints(Storage(tmp_path).open()), network()
    state = Entries({"model": model})
    start = StepStart(state, list(model.parameters()), copies_all=False)
    with sole_writer(tmp_path), pytest.raises(_Busy):
        folder.rescue(1, pytest.fail)
    assert folder.rescue(1, state.snapshot) and not folder.rescue(1, pytest.fail)
    torch.nn.init.zeros_(model[0].weight)
    assert isinstance(caught(start.recall, has_stepped=False), MidStep)


def test_what_a_step_changes_in_place_before_its_wait_is_taken_back_or_refused():
    class Counter:
        def __init__(self):
            self.seen = torch.zeros(1)

        def state_dict(self):
            return {"seen": self.seen}

        load_state_dict = None

    counter, extra = Counter(), {"losses": [0.5] * 1000, "by": {"a": [1]}, "big": torch.ones(10**6)}
    state = Entries({"model": network(), "counter": counter, "extra": extra})
    start = StepStart(state, [], copies_all=False)
    counter.seen.add_(8), extra["losses"].append(0.1), extra["by"]["a"].append(2)
    saved = start.recall(has_stepped=False).assemble()["state"]
    assert saved["counter"]["seen"] == 0 and saved["extra"]["by"] == {"a": [1]}
    assert len(saved["extra"]["losses"]) == 1000
    extra["big"].add_(1)
    assert isinstance(caught(start.recall, has_stepped=False), MidStep)


def test_the_wait_ends_at_the_timeout_and_a_lone_dead_driver_costs_no_step(cluster, tmp_path):
    def task(group):
        model = network()
        elastic = Elastic(model, checkpoints=tmp_path / "checkpoints")
        for step in elastic.steps(5):
            if (step, group.rank) == (3, 1):
                os.kill(driver, 9), die()
            elastic(data(step)).sum().backward()

    cluster.start_daemon()
    driver = cluster.daemon.pid
    survivor, _ = cluster.start(2, task, join=stock_world, timeout=2.5)
    assert isinstance(caught(survivor.result), DriverUnavailable)
    assert names(tmp_path / "checkpoints") == ["rescue-000000003.pt"]


@pytest.mark.slow
def test_a_survivor_saves_when_the_leading_driver_goes_too_and_fails_later(cluster, tmp_path):
    def task(group):
        elastic = Elastic(network(), checkpoints=tmp_path / "checkpoints")
        for step in elastic.steps(5):
            if step == 3 and group.rank:
                os.kill(leader, signal.SIGSTOP), freeze()
            elastic(data(step)).sum().backward()

    start_impatient_drivers(cluster)
    leader = cluster.drivers[0].pid
    survivor, *_ = cluster.start(3, task, join=stock_world, timeout=20)
    until((tmp_path / "checkpoints/rescue-000000003.pt").exists)
    assert not survivor.pipe.poll(1)  # it is still waiting
    assert isinstance(caught(survivor.result), DriverUnavailable)


def test_only_an_abandoned_rescue_of_an_earlier_step_is_deleted(tmp_path):
    kept = [rescuing_name(5), ".rescuing-notes", "rescue-4"]
    for name in (rescuing_name(4), *kept):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, 0))
    (live := tmp_path / rescuing_name(4)).mkdir()
    before = names(tmp_path)
    with sole_writer(tmp_path):  # as by a writer that has stalled
        clear_unfinished_rescues(tmp_path, 5)
    assert names(tmp_path) == before
    clear_unfinished_rescues(tmp_path, 5)
    assert names(tmp_path) == sorted([*kept, live.name])


def test_an_entry_that_cannot_be_read_keeps_no_other_abandoned_rescue(tmp_path):
    dangling = [rescuing_name(4) for _ in range(10)]
    for name in dangling:
        (tmp_path / name).symlink_to("gone")
        (abandoned := tmp_path / rescuing_name(4)).touch()
        os.utime(abandoned, (0, 0))
    clear_unfinished_rescues(tmp_path, 5)
    assert names(tmp_path) == sorted(dangling)
