"""A batch that raises, kills or gives a NaN is told from a faulty task, and no step is lost."""

import math
import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn

from groupcomm import BadBatch, DeviceFailed, StateDiverged
from groupcomm.torch.state.sharding import local
from tests import slow
from tests.cluster import caught, die
from tests.integration.torch.training.test_checkpoints import collect_warnings, steps_in
from tests.integration.torch.training.test_faults import both_kinds, each_kind
from tests.training_jobs import (
    DATA,
    STEPS,
    end_the_job,
    entries,
    flat,
    named,
    network,
    shard,
    training,
)

mostly_replicated = pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
BAD_STEP, BAD_ROWS = 2, (44, 45, 46, 47)  # its second micro-batch


def program(kind, in_batch=None, before_optimizer=None, after=None, build=None, **options):
    """`in_batch(task, step, is_bad)` may return a factor for the loss."""

    def work(task):
        run = training(kind, build, shuffle=False, **options)
        for step in run.steps(STEPS):
            with step:
                for x, y in step.batches:
                    is_bad = step.number == BAD_STEP and x[0, 0] == DATA[BAD_ROWS[0]][0][0]
                    factor = in_batch and in_batch(task, step, is_bad)
                    step.backward(nn.functional.mse_loss(step.model(x), y) * (factor or 1))
                if not (before_optimizer and before_optimizer(step)):
                    step.optimizer.step()
                step.state["log"]["begun"] += 1
                if not after:
                    step.state["scheduler"].step()
            if step.committed and after:
                after(step)
        return flat(run.state_dict()).numpy()

    return work


def outcomes(cluster, tasks, work):
    found = []
    for worker in cluster.start(tasks, work, join=named):
        try:
            found.append(worker.result())
        except Exception as error:
            found.append(error)
    faults = cluster.faults()
    end_the_job(cluster)
    cluster.last_faults = faults
    return found


def assert_right(cluster, found, work=None):
    (right,) = outcomes(cluster, 1, work or program("replicated"))
    assert found
    for each in found:
        np.testing.assert_allclose(each, right, rtol=0, atol=1e-9)


def poison(_, __, is_bad):
    if is_bad:
        raise MemoryError("too long")


def nan_in_batch(_, __, is_bad):
    return math.nan if is_bad else 1


@pytest.mark.parametrize(("kind", "every"), [("replicated", 1), ("fsdp", 5), slow("hsdp", 1)])
def test_a_batch_that_raises_everywhere_saves_and_stops(cluster, tmp_path, kind, every):
    saving = {"checkpoints": tmp_path / "saved", "snapshot_every": every}
    errors = outcomes(cluster, 5, program(kind, poison, **saving))
    assert {type(each) for each in errors} == {MemoryError, BadBatch}
    for error in errors:
        text = " ".join([str(error), *error.__notes__[:-1]])
        assert "micro-batch 1 of step 2 (examples 44, 45, 46, 47)" in text
        assert not isinstance(error, BadBatch) or error.indices == BAD_ROWS
    assert steps_in(tmp_path / "saved") == [BAD_STEP]
    assert_right(cluster, outcomes(cluster, 2, program(kind, **saving)))


@each_kind
def test_a_task_that_is_alone_in_raising_leaves(cluster, kind):
    def broken_disk(task, step, _):
        if (task, step.number) == ("w0", BAD_STEP):
            raise OSError("its disk")

    error, *found = outcomes(cluster, 3, program(kind, broken_disk))
    assert isinstance(error, OSError) and "works on another task" in str(error.__notes__)
    assert cluster.last_faults == [("bad batch", "w0")]
    assert_right(cluster, found)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("replicated", nan_in_batch),
        ("fsdp", poison),
        slow("replicated", poison),
        slow("fsdp", nan_in_batch),
    ],
)
def test_a_skipped_batch_leaves_the_mean_of_the_others(cluster, kind, fault):
    def without_it(_, step, is_bad):
        return 1e-300 if is_bad else 5 / 4 if step.number == BAD_STEP else 1

    work = program(kind, fault, on_bad_batch="skip")
    found = [*outcomes(cluster, 3, work), *outcomes(cluster, 1, work)]
    assert_right(cluster, found, program("replicated", without_it))


def test_the_warning_has_the_message_of_an_error_in_a_loaders_worker(cluster):
    def load(step, batch):
        if (step, batch) == (1, 1):
            raise OSError("file 77 is truncated")
        return DATA[:4]

    def work(task):
        multiprocessing.set_start_method("fork", force=True)  # as in a script
        said = collect_warnings()
        program("replicated", dataset=load, num_workers=1, on_bad_batch="skip")(task)
        return said

    (said,) = cluster.run(1, work, join=named)
    assert "file 77 is truncated" in said[0]


def test_a_broken_task_and_a_passing_error_condemn_no_batch(cluster):
    def work(task):
        def fail(_, step, __):
            if step.number == BAD_STEP and (task == "w0" or (task == "w1" and once and once.pop())):
                raise OSError(task)

        once = [True]
        return program("replicated", fail, on_bad_batch="skip")(task)

    error, found = outcomes(cluster, 2, work)
    assert isinstance(error, OSError)
    assert_right(cluster, [found])


def test_an_error_that_all_tasks_have_once_stops_nothing(cluster):
    def work(task):
        once = [BAD_STEP]
        return program("fsdp", lambda _, s, __: s.number in once and once.pop() / 0)(task)

    assert_right(cluster, outcomes(cluster, 3, work))


def test_the_last_task_saves_before_a_batch_that_has_cost_another(cluster, tmp_path):
    def ruin_the_device(task, step, is_bad):
        if is_bad:
            step._run.replica.settle = lambda *_, **__: die()
            task == "w0" and die()
            raise RuntimeError("device-side assert")

    outcomes(cluster, 2, program("replicated", ruin_the_device, checkpoints=tmp_path / "saved"))
    assert steps_in(tmp_path / "saved") == [BAD_STEP]


def test_steps_with_nans_are_not_replayed_for_ever(cluster):
    def skips(step):
        return step.number in (1, 3)

    work = program("fsdp", lambda _, s, __: math.nan if skips(s) else 1, skips, snapshot_every=9)
    assert_right(cluster, outcomes(cluster, 2, work), program("replicated", None, skips))


def test_a_nan_that_only_a_second_optimizer_sees_loses_no_state(cluster, tmp_path):
    def build(_):
        made = entries(network())
        made["model"].extra = nn.Parameter(torch.ones(()))
        second = torch.optim.SGD([made["model"].extra], 0.0)
        made["optimizer"].register_step_post_hook(lambda *_: second.step())
        return made | {"second": second}

    def spoil(_, step, is_bad):
        return step.backward(step.model.extra * math.nan) if is_bad else None

    saving = {"build": build, "checkpoints": tmp_path / "saved"}
    assert all(
        type(each) is BadBatch
        for each in outcomes(cluster, 2, program("replicated", spoil, **saving))
    )
    resumed = outcomes(cluster, 1, program("replicated", **saving))
    assert steps_in(tmp_path / "saved") == [BAD_STEP, STEPS]
    assert_right(cluster, resumed, program("replicated", build=build))


def test_skipping_does_not_hide_a_program_that_always_raises(cluster):
    work = program("replicated", lambda *_: 1 / 0, on_bad_batch="skip")
    assert all(isinstance(each, ZeroDivisionError) for each in outcomes(cluster, 2, work))


@pytest.mark.parametrize(("kind", "tasks"), [("replicated", 4), ("replicated", 2), slow("fsdp", 5)])
def test_a_batch_that_kills_its_tasks_costs_no_step(cluster, tmp_path, kind, tasks):
    def kill(_, step, is_bad):
        return is_bad and not step.is_stand_in and die()

    found = outcomes(cluster, tasks, program(kind, kill, checkpoints=tmp_path / "saved"))
    errors = [each for each in found if not isinstance(each, EOFError)]
    assert len(errors) == max(tasks - 3, 0) and steps_in(tmp_path / "saved") == [BAD_STEP]
    assert all(each.indices == BAD_ROWS and "killed 3 tasks" in str(each) for each in errors)


def test_deaths_in_different_batches_of_one_step_stop_nothing(cluster):
    def work(task):
        def kill(_, step, __):
            batches.append(step.number)
            return batches.count(BAD_STEP) == {"w1": 1, "w4": 2, "w3": 3}.get(task) and die()

        batches = []
        return program("replicated", kill)(task)

    found = outcomes(cluster, 5, work)
    assert_right(cluster, [found[0], found[2]])


@pytest.mark.parametrize(("kind", "backend"), [("replicated", "groupcomm"), ("fsdp", "gloo")])
def test_a_task_that_gives_nans_is_passed_over_and_leaves_the_second_time(cluster, kind, backend):
    def faulty(task, step, _):
        return math.inf if task == "w1" and step.number in (1, 3) else 1

    first, error, last = outcomes(cluster, 3, program(kind, faulty, backend=backend))
    assert isinstance(error, DeviceFailed)
    assert_right(cluster, [first, last])


@both_kinds
@pytest.mark.parametrize("tasks", [slow(1), 3])
def test_an_optimizer_does_not_step_on_a_nan(cluster, tmp_path, kind, tasks):
    saving = {"checkpoints": tmp_path / "saved"}
    for error in outcomes(cluster, tasks, program(kind, nan_in_batch, **saving)):
        assert (error.step, error.indices) == (BAD_STEP, BAD_ROWS) and "not finite" in str(error)
    assert steps_in(tmp_path / "saved") == [BAD_STEP]
    assert_right(cluster, outcomes(cluster, 1, program(kind, **saving)))


@mostly_replicated
def test_a_program_that_skips_such_steps_itself_goes_on(cluster, kind):
    found = outcomes(cluster, 3, program(kind, nan_in_batch, lambda step: math.isnan(step.loss)))
    assert_right(cluster, found, program("replicated", None, lambda step: step.number == BAD_STEP))


@both_kinds
def test_weights_that_are_not_finite_displace_no_checkpoint(cluster, tmp_path, kind):
    def spoil(step):
        step.model[0].bias.data.mul_(math.nan if step.number == 3 else 1)

    saving = {"checkpoints": tmp_path / "saved", "checkpoint_every": 2, "keep_checkpoints": 1}
    for error in outcomes(cluster, 2, program(kind, None, spoil, **saving)):
        assert isinstance(error, StateDiverged) and "model.0.bias is not finite" in str(error)
    assert steps_in(tmp_path / "saved") == [2]


def test_a_weight_that_is_infinite_by_design_is_no_fault(cluster, tmp_path):
    def build(_):
        model = network()
        model.mask = nn.Parameter(torch.tensor([-math.inf, 0.0]))
        return entries(model)

    work = program("replicated", build=build, checkpoints=tmp_path / "saved")
    assert all(isinstance(each, np.ndarray) for each in outcomes(cluster, 2, work))


def fail_at(step, number=3):
    if step.number == number:
        raise KeyError("typo")


def swap_weights(step):
    if step.number == 3:
        local(step.model[3].weight.data).zero_()


def keep_moment(step):
    step.optimizer.state[step.model[0].bias]["exp_avg"].mul_(1)


def schedule(step):
    step.state["scheduler"].step()


@both_kinds
@pytest.mark.parametrize(
    ("place", "saved"),
    [
        ({"before_optimizer": fail_at}, [3]),
        ({"after": lambda step: (schedule(step), fail_at(step))}, [4]),
        slow({"after": lambda step: (fail_at(step), schedule(step))}, []),
        ({"after": lambda step: (schedule(step), swap_weights(step), fail_at(step))}, []),
        slow({"after": lambda step: (schedule(step), fail_at(step), keep_moment(step))}, []),
    ],
)
def test_an_error_on_all_tasks_saves_what_lies_between_two_steps(
    cluster, tmp_path, kind, place, saved
):
    saving = {"checkpoints": tmp_path / "saved"}
    errors = outcomes(cluster, 3, program(kind, **place, **saving))
    assert all(isinstance(each, KeyError) for each in errors)
    assert steps_in(tmp_path / "saved") == saved
    assert_right(cluster, outcomes(cluster, 2, program(kind, **saving)))


@mostly_replicated
def test_a_logger_that_fails_on_each_main_task_in_turn_costs_no_step(cluster, tmp_path, kind):
    def log(step):
        if step.is_main and step.number >= 2:
            raise OSError("the server is down")
        schedule(step)

    saving = {"checkpoints": tmp_path / "saved"}
    errors = outcomes(cluster, 3, program(kind, after=log, **saving))
    assert all(isinstance(each, OSError) for each in errors)
    assert steps_in(tmp_path / "saved")[-1] == 4
    assert_right(cluster, outcomes(cluster, 1, program(kind, **saving)))


@pytest.mark.parametrize(("kind", "saved"), [("replicated", []), ("fsdp", [3])])
def test_an_error_inside_the_optimizer_saves_no_half_step(cluster, tmp_path, kind, saved):
    def work(task):
        def build(mesh):
            made = entries(shard(network(), mesh, kind))
            made["optimizer"].register_step_post_hook(lambda *_: 1 / (3 - made["log"]["begun"]))
            return made

        warnings = collect_warnings()
        error = caught(program(kind, build=build, checkpoints=tmp_path / "saved"), task)
        return error, warnings

    (error, warnings), _ = outcomes(cluster, 2, work)
    assert isinstance(error, ZeroDivisionError) and steps_in(tmp_path / "saved") == saved
    assert ("saves nothing, since step 3 had begun" in str(warnings)) == (not saved)
