"""Each mistake in a program on `Training` gets an error that names it."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from groupcomm import CollectiveFailed, CollectiveMismatch, ConfigError
from tests.cluster import caught
from tests.training_jobs import (
    DATA,
    entries,
    hold,
    job,
    named,
    network,
    shard,
    training,
)

both_kinds = pytest.mark.parametrize("kind", ["replicated", "fsdp"])


def go_through(step):
    for x, y in step.batches:
        step.backward(mse_loss(step.model(x), y))


def outside_with(step, _):
    go_through(step)


def no_with(*_):
    pass


def leaving_early(step, _):
    with step:
        for x, y in step.batches:
            step.backward(mse_loss(step.model(x), y))
            break


def no_batches(step, _):
    with step:
        step.optimizer.step()


def plain_backward(step, _):
    with step:
        for x, y in step.batches:
            mse_loss(step.model(x), y).backward()


def stepping_in_the_loop(step, _):
    with step:
        for _ in step.batches:
            step.optimizer.step()


def stepping_alone(step, task):
    with step:
        go_through(step)
        if task == "w0":
            step.optimizer.step()


def mixed_weights(step, task):
    with step:
        for x, y in step.batches:
            step.backward(mse_loss(step.model(x), y), weight=1 if task == "w0" else None)


def zeroing_in_the_loop(step, _):
    with step:
        for x, y in step.batches:
            step.optimizer.zero_grad()
            step.backward(mse_loss(step.model(x), y))


def own_learning_rate(step, task):
    with step:
        go_through(step)
        step.optimizer.param_groups[0]["lr"] = int(task[1])


def own_optimizer_state(step, task):
    with step:
        go_through(step)
        step.optimizer.state[[*step.model.parameters()][int(task[1])]]["moment"] = 1.0


def an_error(step, _):
    with step:
        go_through(step)
        raise ZeroDivisionError("the program's own")


MISTAKES = {
    outside_with: (ConfigError, "outside `with step:`"),
    no_with: (ConfigError, "inside `with step:`"),
    leaving_early: (ConfigError, "left before its end"),
    no_batches: (ConfigError, "never made"),
    plain_backward: (ConfigError, "not loss.backward()"),
    stepping_in_the_loop: (ConfigError, "call it after the loop"),
    stepping_alone: (CollectiveMismatch, "w0 made 1 of optimizer.step(); w1 made none"),
    mixed_weights: (ConfigError, "give one in all calls"),
    zeroing_in_the_loop: (ConfigError, "leave out zero_grad()"),
    own_learning_rate: (CollectiveMismatch, "[0.0] and [1.0]"),
    own_optimizer_state: (CollectiveMismatch, "keep state for different parameters"),
    an_error: (ZeroDivisionError, "the program's own"),
}


@both_kinds
@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.__name__)
def test_a_mistake_in_a_step(cluster, kind, mistake):
    def work(task):
        for step in training(kind).steps(2):
            mistake(step, task)

    for worker in cluster.start(2, work, join=named):
        error, (expected, words) = caught(worker.result), MISTAKES[mistake]
        assert isinstance(error, expected) and words in str(error)


@both_kinds
@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: nn.Linear(5, 2), "[2, 5]"),
        (lambda: nn.Linear(5, 1).double(), "float64"),
        (lambda: nn.Linear(5, 1, bias=False), "model.bias"),
    ],
)
def test_builds_that_differ(cluster, kind, other, words):
    def work(task):
        make = other if task == "w1" else lambda: nn.Linear(5, 1)
        training(kind, lambda mesh: entries(shard(make(), mesh, kind)))

    for worker in cluster.start(2, work, join=named):
        error = caught(worker.result)
        assert isinstance(error, CollectiveMismatch) and words in str(error)


@pytest.mark.parametrize("options", [{"seed": 1}, {"build": lambda _: entries(network().float())}])
def test_a_newcomer_that_differs_leaves_and_the_run_goes_on(cluster, options):
    work = job("replicated", {("w0", "between", 1): hold})
    (founder,) = cluster.start(1, work, join=named)
    founder.event()
    misfit = cluster.spawn("n0", lambda _: training("replicated", **options), join=named)
    cluster.await_state("n0", "waiting")
    founder.say()
    assert isinstance(caught(misfit.result), CollectiveMismatch)
    assert len(founder.result()[2]) == 6


def test_a_collective_call_on_one_task_alone(cluster):
    def work(_):
        run = training("replicated")
        for step in run.steps(2):
            with step:
                go_through(step)
            if step.is_main:
                run.state_dict()

    error = caught(cluster.start(2, work, join=named)[0].result)
    assert isinstance(error, CollectiveMismatch) and "w0 is at state_dict()" in str(error)


def test_a_backend_that_keeps_failing_is_not_tried_for_ever(cluster):
    def work(task):
        class Failing(dist.ProcessGroup):
            def allreduce(self, *_):
                raise RuntimeError("no route")

        dist.Backend.register_backend("failing", lambda _, *rest: Failing(*rest[:2]), devices="cpu")
        job("replicated", backend="failing")(task)

    error = caught(cluster.start(2, work, join=named)[0].result)
    assert isinstance(error, CollectiveFailed) and "no route" in str(error)


def on_meta(_):
    with torch.device("meta"):
        return entries(network())


def stray_parameter(_):
    return {"model": network(), "optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}


def test_wrong_arguments(cluster):
    cases = {
        "cannot be cut": {"global_batch": 10},
        "did you mean 'num_workers'": {"numworkers": 1},
        "takes no batch_size": {"batch_size": 1},
        "a DataLoader is not": {"dataset": DataLoader(DATA)},
        "is empty": {"dataset": []},
        "did you mean 'gloo'": {"backend": "glo"},
        "has sharded nothing": {"shard_size": 1},
        "must return a dict": {"build": lambda _: network()},
        "give Training an init=": {"build": on_meta},
        "left model.0.weight unfilled": {"build": on_meta, "init": lambda _: None},
        "in none of the modules": {"build": stray_parameter},
        "cannot be saved": {"build": lambda _: {"model": network(), "more": {"f": lambda: 0}}},
    }

    def work(_):
        return [str(caught(training, "replicated", **options)) for options in cases.values()]

    for words, message in zip(cases, cluster.run(1, work, join=named)[0], strict=True):
        assert words in message


def test_with_no_launcher_it_trains_alone():
    script = "from tests.training_jobs import job; print(len(job('fsdp')('')[2]))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "6\n"
