"""A task that hangs is evicted, and one that is slow gets fewer batches. The others stay."""

import ctypes
import os
import signal
import threading
from types import SimpleNamespace

import pytest

from groupcomm import BadBatch, Retired
from groupcomm.torch import devices
from groupcomm.torch.training.health import lateness
from tests import slow
from tests.cluster import caught, command, tell, until
from tests.integration.torch.training.test_checkpoints import steps_in
from tests.integration.torch.training.test_faults import NOTICES, both_kinds, check
from tests.torch_tasks import world
from tests.training_jobs import DATA, STEPS, end_the_job, job, named, training


def hang():
    threading.Event().wait()


def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(1000)


@pytest.mark.parametrize(
    ("kind", "backend", "tasks", "fault"),
    [
        ("replicated", "groupcomm", 2, hang),
        slow("replicated", "gloo", 3, hang_with_the_gil),
        slow("fsdp", "gloo", 3, hang),
        slow("hsdp", "groupcomm", 5, hang_with_the_gil),
    ],
)
def test_the_late_task_goes_and_the_step_comes_again(cluster, kind, backend, tasks, fault):
    work = job(kind, {("w1", "forward", 4): fault}, backend=backend, step_timeout=1)
    results = cluster.run(tasks, work, [1], join=named)
    check(results)
    assert results[0][1][4] == 2
    assert cluster.status()["tasks"]["w1"]["reason"].startswith("it is late")


def test_between_steps_too_it_is_the_late_task_that_goes(cluster):
    work = job("replicated", {("w0", "between", 1): hang})
    check(cluster.run(2, work, [0], join=world, timeout=8))
    assert cluster.status()["tasks"]["w0"]["reason"].startswith("it is late")


def test_first_steps_and_tasks_that_are_slow_alike_are_left_alone(cluster):
    def pause():
        threading.Event().wait(4.5)

    faults = {("w1", "forward", 1): pause, ("w0", "forward", 4): pause, ("w1", "forward", 4): pause}
    results = cluster.run(2, job("replicated", faults, step_timeout=0.5), join=named)
    check(results)
    assert all(seen == dict.fromkeys(range(STEPS), 1) for _, seen, _ in results)


@pytest.mark.slow
def test_tasks_that_all_hang_save_and_end_at_the_timeout(cluster, tmp_path):
    faults = {(task, "forward", 4): hang for task in ("w0", "w1")}
    work = job("replicated", faults, checkpoints=tmp_path / "saved")
    for worker in cluster.start(2, work, join=world, timeout=3):
        assert isinstance(caught(worker.result), EOFError)
    assert (tmp_path / "saved" / "rescue-000000004.pt").exists()


def test_a_batch_that_hangs_two_tasks_stops_the_run(cluster, tmp_path):
    def data(step, index):
        if (step, index) == (4, 1):
            hang()
        return DATA[:4]

    def work(task):
        lateness._FIRST_STEPS = 0  # or the second task would be given ten minutes
        return job("replicated", dataset=data, step_timeout=1, checkpoints=tmp_path / "saved")(task)

    outcomes = [caught(worker.result) for worker in cluster.start(3, work, join=named)]
    (error,) = [each for each in outcomes if not isinstance(each, EOFError)]
    assert isinstance(error, BadBatch) and "micro-batch 1 of step 4 has hung 2 tasks" in str(error)
    assert steps_in(tmp_path / "saved") == [4]


@pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
def test_a_notice_ends_the_wait_for_a_hung_task_and_saves(cluster, tmp_path, kind):
    faults = {("w1", "forward", 2): lambda: (tell(), hang())}
    work = job(kind, faults, checkpoints=tmp_path / "saved")
    workers = cluster.start(3, work, join=named, environment=NOTICES)
    workers[1].event()
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert all(isinstance(caught(worker.result), Retired) for worker in workers[::2])
    assert steps_in(tmp_path / "saved") == [2]


@both_kinds
def test_a_notice_ends_an_evaluation_and_saves(cluster, tmp_path, kind):
    def work(_):
        def score(model, batch):
            os.kill(os.getpid(), signal.SIGTERM)
            until(lambda: run._run.handle.are_all_retiring)
            scored.append(model(batch[0]))
            assert len(scored) == 1
            return 0

        run, scored = training(kind, checkpoints=tmp_path / "saved"), []
        for step in run.steps(STEPS):
            with step:
                for x, _ in step.batches:
                    step.backward(step.model(x).sum())
                step.optimizer.step()
                step.state["scheduler"].step()
                step.state["log"]["begun"] += 1
            if step.number == 2:
                run.evaluate(score, DATA)

    workers = cluster.start(2, work, join=named, environment=NOTICES)
    for worker in workers:
        with pytest.raises(Retired):
            worker.result()
    assert steps_in(tmp_path / "saved") == [3]


@both_kinds
def test_after_a_notice_a_program_that_is_busy_between_steps_is_saved(cluster, tmp_path, kind):
    def work(task):
        lateness._NOTICE_SECONDS = 0.5
        faults = {(task, "between", 2): lambda: (os.kill(os.getpid(), signal.SIGTERM), hang())}
        return job(kind, faults, checkpoints=tmp_path / "saved")(task)

    cluster.start(2, work, join=named, environment=NOTICES)
    until(lambda: steps_in(tmp_path / "saved") == [3])
    end_the_job(cluster)
    check(cluster.run(1, job(kind, checkpoints=tmp_path / "saved"), join=named))


def test_a_straggler_gets_fewer_batches_and_the_weights_stay_the_same(cluster):
    def work(task):
        def data(step, _):
            clock.now += 0.5 if task == "w1" else 0.1
            loads.append(step)
            return DATA[step : step + 4]

        clock, loads = SimpleNamespace(now=0.0), []
        devices.time = SimpleNamespace(perf_counter=lambda: clock.now)
        weights, *_ = job("replicated", steps=8, dataset=data, global_batch=48)(task)
        return weights, loads.count(1), loads.count(7)

    (right, *_), *_ = cluster.run(1, work, join=named)
    weights, early, late = zip(*cluster.run(3, work, join=named), strict=True)
    assert (early, late) == ((4, 4, 4), (6, 1, 5)) and abs(weights[0] - right).max() < 1e-9


SCRIPT = """
import ctypes, os, torch
from groupcomm.torch import Training

def stuck_loader(step, index):
    if (step, os.environ["GROUPCOMM_TASK"], os.environ["GROUPCOMM_REPLACEMENT"]) == (4, "w1", ""):
        ctypes.PyDLL(None).sleep(1000)
    return torch.ones(1)

build = lambda mesh: {"model": torch.nn.Linear(1, 1)}
for step in Training(build, stuck_loader, global_batch=2, micro_batch=1, min_tasks=2).steps(8):
    with step:
        for x in step.batches:
            step.backward(step.model(x).sum())
print("finished at", step.number)
"""


def test_the_launcher_shows_where_a_task_hangs_and_replaces_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"GROUPCOMM_STEP_TIMEOUT": "1"}
    done = command("run", "-n", 2, "--respawn", tmp_path / "train.py", env=environment)
    assert done.returncode == 0 and "[w1] finished at 7" in done.stdout
    assert "in stuck_loader" in done.stderr
