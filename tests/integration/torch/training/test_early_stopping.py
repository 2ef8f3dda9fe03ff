"""A run that leaves its loop with `break` keeps its steps, and stays stopped."""

import shutil
import sys
from types import SimpleNamespace

import pytest
from torch.nn.functional import mse_loss

from groupcomm.torch.state.checkpoints import Checkpoints
from tests.cluster import die, tell, until
from tests.training_jobs import end_the_job, entries, flat, job, named, network, shard, training


def nothing(task):
    pass


def names_in(folder):
    return sorted(each.name for each in folder.iterdir() if each.name != ".folder-id")


def stop_after_three_steps(kind, folder, at_break=nothing, after=nothing, **options):
    def build(mesh):
        return {**entries(shard(network(), mesh, kind)), "stop": {"now": False}}

    def work(task):
        run, made = training(kind, build, checkpoints=str(folder).format(task), **options), []
        for step in run.steps(100):
            if step.state["stop"]["now"]:
                at_break(task)
                break
            with step:
                for x, y in step.batches:
                    step.backward(mse_loss(step.model(x), y))
                step.optimizer.step()
                step.state["stop"]["now"] = step.number == 2
            made.append(step.number)
        after(task)
        return made, flat(run.state_dict()).tolist()

    return work


def assert_stays_stopped(cluster, kind, folder, result):
    made, weights = result
    assert made == [0, 1, 2]
    end_the_job(cluster)
    assert cluster.run(2, stop_after_three_steps(kind, folder), join=named) == [([], weights)] * 2


@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_a_run_that_keeps_its_reason_to_stop_in_the_state_stays_stopped(cluster, kind, tmp_path):
    result, _ = cluster.run(2, stop_after_three_steps(kind, tmp_path), join=named)
    assert_stays_stopped(cluster, kind, tmp_path, result)


@pytest.mark.parametrize("slower", ["w0", "w1"])
def test_a_break_leaves_one_checkpoint_whichever_task_is_slower(cluster, tmp_path, slower):
    began, has_saved = cluster.folder / "began", cluster.folder / "saved"

    def at_break(task):
        def write_last(*arguments, write=Checkpoints._write):
            began.touch()
            until(has_saved.exists)
            write(*arguments)

        if task == slower:
            Checkpoints._write = write_last
        else:
            until(began.exists)

    folder = tmp_path / "run"
    work = stop_after_three_steps("replicated", folder, at_break, lambda _: has_saved.touch())
    cluster.run(2, work, join=named)
    assert names_in(folder) == ["step-000000003.pt"]


def test_a_task_with_a_folder_of_its_own_leaves_an_ordinary_checkpoint(cluster, tmp_path):
    cluster.run(2, stop_after_three_steps("replicated", tmp_path / "of-{}"), join=named)
    assert names_in(tmp_path / "of-w0") == names_in(tmp_path / "of-w1") == ["step-000000003.pt"]


@pytest.mark.parametrize("every", [3, 1000])  # with 3, it dies in a background write
def test_the_steps_outlive_a_main_task_that_dies_in_its_last_write(cluster, tmp_path, every):
    has_left = cluster.folder / "left"

    def die_late(*_):
        until(has_left.exists)  # so the other has taken it to be alive
        die()

    def work(task):
        if task == "w0":
            Checkpoints._write = die_late
        options = {"after": lambda _: has_left.touch(), "checkpoint_every": every}
        return stop_after_three_steps("replicated", tmp_path, **options)(task)

    _, survivor = cluster.start(2, work, join=named)
    assert_stays_stopped(cluster, "replicated", tmp_path, survivor.result())


def test_the_second_task_leaves_the_last_room_to_the_main_one(cluster, tmp_path):
    has_left, folder = cluster.folder / "left", tmp_path / "run"

    def at_break(task):
        shutil.disk_usage = lambda _: SimpleNamespace(free=100)
        if task == "w0":
            until(has_left.exists)
            assert names_in(folder) == []

    work = stop_after_three_steps("replicated", folder, at_break, lambda _: has_left.touch())
    cluster.run(2, work, join=named)
    assert names_in(folder) == ["step-000000003.pt"]


def test_the_users_own_backups_are_neither_deleted_nor_resumed(cluster, tmp_path):
    copies = ["backup-000000002.pt", "backup-20270103.pt"]
    for name in copies:
        (tmp_path / name).write_text("the user's")
    cluster.run(2, job("replicated", steps=3, checkpoints=tmp_path), join=named)
    assert names_in(tmp_path) == [*copies, "step-000000003.pt"]


@pytest.mark.parametrize(
    ("spoilt", "folder", "every", "leave"),
    [
        ("w0", "run", 100, sys.exit),
        ("w1", "run", 100, sys.exit),
        ("w0", "run", 100, die),
        ("w0", "{}", 6, sys.exit),  # the other task saves the same step, in a folder of its own
    ],
)
def test_a_task_that_leaves_over_its_bad_state_is_not_resumed_from(
    cluster, tmp_path, spoilt, folder, every, leave
):
    def begin(task):
        own = tmp_path / folder.format(task)
        return own, training("replicated", checkpoints=own, checkpoint_every=every)

    def work(task):
        own, run = begin(task)
        for step in run.steps(100):
            with step:
                for x, y in step.batches:
                    step.backward(mse_loss(step.model(x), y))
                step.optimizer.step()
                step.state["scheduler"].step()
                if (task, step.number) == (spoilt, 5):
                    step.model[0].weight.data[0, 0] = 1e6
            if step.model[0].weight.abs().max() > 1e3:
                break
            if step.committed and step.number == 7:
                until((own / "step-000000007.pt").exists)
                die()
        tell([name[-4:] for name in names_in(own)])
        leave()

    def resume(task):
        step = next(steps := begin(task)[1].steps(100))
        found = step.number, step.model[0].weight.abs().max().item() < 1e3
        steps.close()
        return found

    workers = cluster.start(2, work, join=named)
    assert workers[int(spoilt[1])].event() == ["6.pt"]
    for worker in workers:
        worker.process.join()
    end_the_job(cluster)
    assert cluster.run(2, resume, join=named) == [(7, True)] * 2
