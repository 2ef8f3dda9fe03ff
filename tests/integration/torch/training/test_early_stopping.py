"""A run that leaves its loop with `break` keeps its steps, and stays stopped."""

import pytest
from torch.nn.functional import mse_loss

from groupcomm.torch.state.checkpoints import Checkpoints
from tests.cluster import die, until
from tests.training_jobs import end_the_job, entries, flat, named, network, shard, training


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
