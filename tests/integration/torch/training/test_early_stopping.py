"""A run that leaves its loop with `break` keeps its steps, and stays stopped."""

import pytest
from torch.nn.functional import mse_loss

from groupcomm.torch.state.checkpoints import Checkpoints
from tests.cluster import die, until
from tests.training_jobs import end_the_job, entries, flat, named, network, shard, training


def stop_after_three_steps(kind, folder, at_break=lambda task: None, after=lambda task: None):
    def build(mesh):
        return {**entries(shard(network(), mesh, kind)), "stop": {"now": False}}

    def work(task):
        run, made = training(kind, build, checkpoints=folder), []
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
    assert sorted(each.name for each in folder.iterdir()) == [".folder-id", "step-000000003.pt"]


def test_the_steps_outlive_a_main_task_that_dies_at_the_break(cluster, tmp_path):
    has_left = cluster.folder / "left"

    def at_break(task):
        if task == "w0":
            until(has_left.exists)  # so the other has taken it to be alive
            die()

    work = stop_after_three_steps("replicated", tmp_path, at_break, lambda _: has_left.touch())
    _, survivor = cluster.start(2, work, join=named)
    assert_stays_stopped(cluster, "replicated", tmp_path, survivor.result())
