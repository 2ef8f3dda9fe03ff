"""With `snapshot_every`, a loss takes a sharded run back to its last snapshot, and it replays."""

import itertools
import os
import signal
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from groupcomm import ConfigError, StateDiverged, StateLost
from groupcomm.errors import Retired
from groupcomm.torch.state import mirrors
from groupcomm.torch.state.storage import Storage
from groupcomm.torch.training import mirroring, transaction
from tests.cluster import caught, die
from tests.integration.torch.training.test_checkpoints import collect_warnings, steps_in
from tests.integration.torch.training.test_faults import NOTICES, TOLERANCE, check
from tests.training_jobs import (
    DATA,
    STEPS,
    entries,
    flat,
    hold,
    job,
    named,
    network,
    shard,
    training,
)


def replaying(kind, faults=None, every=4, **options):
    return job(kind, faults, schedules_late=True, snapshot_every=every, **options)


def loop(run, steps, inside=lambda _: None, after=lambda _: None, scale=lambda: 1):
    for step in run.steps(steps):
        with step:
            for x, y in step.batches:
                step.backward(nn.functional.mse_loss(step.model(x), y) * scale())
            step.optimizer.step()
            inside(step)
        if step.committed:
            after(step)
    return flat(run.state_dict()).numpy()


def dies_at(task, victim, number):
    return lambda step: (task, step.number) == (victim, number) and die()


@pytest.mark.parametrize(("kind", "backend"), [("fsdp", "gloo"), ("hsdp", "groupcomm")])
def test_kills_in_a_snapshot_and_in_its_replay_repeat_no_side_effect(cluster, kind, backend):
    faults = {("w3", "mirroring", 3): die, ("w1", "repeating", 1): die}
    results = cluster.run(5, replaying(kind, faults, backend=backend), [1, 3], join=named)
    check(results)
    _, seen, led = results[0]
    assert (seen[0], seen[2]) == (3, 2) and seen[STEPS - 1] == 1
    assert [number for number, _ in led] == list(range(STEPS))


def test_a_kill_in_the_write_of_a_checkpoint(cluster, tmp_path):
    def die_in_the_checkpoint():
        Storage.rename = lambda *_: die()

    faults = {("w1", "between", 1): die_in_the_checkpoint}
    work = replaying("fsdp", faults, checkpoints=tmp_path / "saved", checkpoint_every=2)
    check(cluster.run(3, work, [1], join=named))
    assert not list((tmp_path / "saved").glob(".unfinished*"))
    assert steps_in(tmp_path / "saved")[-1] == STEPS


def test_an_arrival_and_a_retirement_replay_nothing(cluster):
    faults = {("w0", "between", 1): hold}
    faults["w1", "forward", 3] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    work = replaying("fsdp", faults, every=100)
    founders = cluster.start(2, work, join=named, environment=NOTICES)
    founders[0].event()
    newcomer = cluster.spawn("n0", work, join=named)
    cluster.await_state("n0", "waiting")
    founders[0].say()
    assert isinstance(caught(founders[1].result), Retired)
    check(results := [founders[0].result(), newcomer.result()])
    assert results[0][1] == dict.fromkeys(range(STEPS), 1)


def test_a_replacement_takes_part_in_the_replay(cluster):
    work = replaying("fsdp", {("w0", "forward", 3): die}, min_tasks=2)
    victim, survivor = cluster.start(2, work, join=named)
    victim.process.join()
    check(results := [cluster.spawn("n0", work, join=named).result(), survivor.result()])
    assert list(results[0][1]) == list(range(STEPS))


def test_a_replacement_that_is_left_alone_repeats_no_side_effect(cluster):
    faults = {("w0", "forward", 3): die, ("w1", "repeating", 1): die}
    work = replaying("hsdp", faults, shard_size=1, min_tasks=2)
    founders = cluster.start(2, work, join=named)
    founders[0].process.join()
    first = cluster.spawn("n0", work, join=named)
    founders[1].process.join()
    check(results := [cluster.spawn("n1", work, join=named).result(), first.result()])
    assert [number for number, _ in results[1][2]] == [3, 4, 5]


@pytest.mark.parametrize("how", ["in place", "one element", "local moments", "new moments"])
def test_a_change_of_shards_between_steps_is_saved_and_raises(cluster, tmp_path, how):
    @torch.no_grad()
    def change(step):
        weight = step.model[0].weight
        moments = step.optimizer.state[weight]
        if step.number == 1 and how == "one element":
            weight.data.clamp_(max=weight.full_tensor().max().item() - 1e-3)
        elif step.number == 1 and how == "new moments":
            moments["exp_avg"] = torch.zeros_like(weight)
        elif step.number == 1:
            (weight if how == "in place" else moments["exp_avg"].to_local()).mul_(0.5)

    def work(_, every=4, folder=tmp_path):
        return loop(training("fsdp", snapshot_every=every, checkpoints=folder), 4, after=change)

    for worker in cluster.start(2, work, join=named):
        error = caught(worker.result)
        assert isinstance(error, ConfigError) and "inside `with step`" in str(error)
    assert steps_in(tmp_path) == [2]
    right = cluster.run(1, lambda _: work("", 1, None), join=named)[0]
    np.testing.assert_allclose(cluster.run(2, work, join=named)[0], right, rtol=0, atol=1e-9)


@pytest.mark.parametrize("how", ["data", "NumPy"])
def test_with_a_snapshot_in_every_step_a_change_of_one_value_outlives_a_loss(cluster, how):
    def work(task):
        def inside(step):
            shard = step.model[0].weight.to_local().data
            kept[:] = [shard.numpy() if how == "NumPy" else shard]
            dies_at(task, "w1", 2)(step)

        def after(step):
            if step.number == 1 and task == "w0":
                kept[0][0, 1] = 5

        kept = []
        return loop(training("fsdp"), 4, inside, after)

    (right,), (found,) = cluster.run(1, work, join=named), cluster.run(2, work, [1], join=named)
    assert right.max() > 4
    np.testing.assert_allclose(found, right, rtol=0, atol=1e-9)


@pytest.mark.parametrize("loss_in", ["the next step", "an evaluation"])
def test_a_change_of_one_value_between_two_loops_outlives_a_loss(cluster, loss_in):
    def work(task):
        def score(model, batch):
            return die() if task == "w1" else model(batch[0]).sum()

        def inside(step):
            kept[:] = [step.model[0].weight.to_local().data]

        run, kept = training("fsdp"), []
        loop(run, 2, inside)
        if task == "w0":
            kept[0][0, 1] = 5
        if loss_in == "an evaluation":
            run.evaluate(score, DATA)
        return loop(run, 4, dies_at(task, "w1", 2))

    (right,), (found,) = cluster.run(1, work, join=named), cluster.run(2, work, [1], join=named)
    assert right.max() > 4
    np.testing.assert_allclose(found, right, rtol=0, atol=1e-9)


def test_a_process_that_is_forked_between_steps_is_not_watched(cluster):
    def work(_):
        def after(_):
            if not (child := os.fork()):
                os._exit(torch._C._len_torch_function_stack())
            counts[:] = torch._C._len_torch_function_stack(), os.waitpid(child, 0)[1]

        counts = []
        loop(training("fsdp"), 1, after=after)
        return counts

    assert cluster.run(1, work, join=named) == [[1, 0]]


def test_a_run_that_leaves_its_weights_alone_does_not_read_them_between_steps(cluster, tmp_path):
    def work(_):
        def after(step):
            watch = run._run.replica.replay.watch
            has_read.append(bool(watch._summaries or watch._shared))

        run, has_read = training("hsdp", checkpoints=tmp_path, checkpoint_every=2), []
        loop(run, 6, after=after)
        return has_read

    assert cluster.run(4, work, join=named) == [[False] * 6] * 4


@pytest.mark.parametrize("every", [1, 4])
def test_a_program_can_free_its_optimizers_state_after_the_loop(cluster, every):
    def work(_):
        optimizers = []
        run = training("fsdp", snapshot_every=every)
        loop(run, 3, inside=lambda step: optimizers.append(step.optimizer))
        moments = [weakref.ref(each["exp_avg"]) for each in optimizers[-1].state.values()]
        optimizers[-1].state.clear()
        return [each() is None for each in moments]

    assert cluster.run(2, work, join=named) == [[True] * 6] * 2


@pytest.mark.parametrize("how", ["assigned", "through NumPy"])
def test_a_change_that_passes_no_call_of_torchs_raises_too(cluster, how):
    def work(_):
        def inside(step):
            kept[:] = [step.model[0].weight.to_local().detach().numpy(), torch.ones(300_000)]

        def after(step):
            if how == "assigned":
                step.state["log"]["bank"] = kept[1]
            else:
                kept[0][0, 1] += 0.01

        def build(mesh):
            return entries(shard(network(), mesh, "fsdp")) | {"log": {"bank": torch.zeros(300_000)}}

        kept = []
        return caught(loop, training("fsdp", build, snapshot_every=4), 4, inside, after)

    assert "between two steps" in str(cluster.run(1, work, join=named)[0])


def test_a_step_that_depends_on_a_variable_of_the_scripts_saves_and_stops(cluster, tmp_path):
    def work(task):
        run, done = training("fsdp", snapshot_every=3, checkpoints=tmp_path), []
        loop(run, 6, dies_at(task, "w2", 5), done.append, lambda: 1 + 1e-6 * len(done))

    for worker in cluster.start(3, work, join=named)[:2]:
        error = caught(worker.result)
        assert isinstance(error, StateDiverged) and "the replay of step 3" in str(error)
    assert steps_in(tmp_path) == [3]


def test_rounding_buffers_and_small_plain_parameters_raise_no_alarm(cluster):
    def work(task):
        def build(mesh):
            model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))
            model.scale = nn.Parameter(torch.ones(()))
            return entries(fully_shard(model, mesh=mesh, ignored_params={model.scale}))

        run = training("fsdp", build, snapshot_every=4)
        for step in run.steps(6):
            with step, torch.autocast("cpu", torch.bfloat16):
                for x, y in step.batches:
                    step.backward(
                        (step.model(x.float()) * step.model.scale - y.float()).square().mean()
                    )
                step.optimizer.step()
                dies_at(task, "w2", 3)(step)
            if step.committed:
                step.model.scale.data.fill_(step.number + 2)
                step.state["log"]["begun"] += 1
        state = run.state_dict()
        return state["model"]["scale"].item(), state["log"]["begun"]

    assert cluster.run(3, work, [2], join=named) == [(7, 6)] * 2


@pytest.mark.parametrize("number", [1, 2])
def test_an_evaluation_goes_on_through_a_loss_only_after_a_snapshot(cluster, tmp_path, number):
    def work(task):
        def evaluate(step):
            dies_at(task, "w2", number)(step)
            assert run.evaluate(lambda _, batch: len(batch[0]), DATA) == len(DATA)

        run = training("fsdp", snapshot_every=2, checkpoints=tmp_path)
        loop(run, 4, after=evaluate)

    for worker in cluster.start(3, work, join=named)[:2]:
        if number == 1:
            worker.result()
        else:
            error = caught(worker.result)
            assert isinstance(error, StateLost) and "divides their interval" in str(error)
    assert steps_in(tmp_path) == [4 if number == 1 else 2]


def test_weights_may_be_read_between_steps_and_swapped_for_an_evaluation(cluster):
    def work(task, every=4):
        def after(step):
            weight = step.model[0].weight
            with torch.no_grad():
                assert weight.full_tensor().norm() and step.model(DATA[:2][0]).norm()
            if step.number in (1, 3):
                kept = weight.detach().clone()
                weight.data.mul_(0)
                assert not run.evaluate(lambda *_: weight.to_local().abs().sum(), DATA)
                weight.data.copy_(kept)

        run = training("fsdp", snapshot_every=every)
        return loop(run, 7, dies_at(task, "w2", 5), after)

    found, right = (cluster.run(n, work, [2], join=named)[0] for n in (3, 1))
    np.testing.assert_allclose(found, right, rtol=0, atol=1e-9)


def test_a_later_loop_never_replays_the_steps_of_an_earlier_one(cluster):
    def work(task):
        run, numbers = training("fsdp", snapshot_every=10), []
        kept = run.steps(100)
        for step in kept:
            with step:
                for x, _ in step.batches:
                    step.backward(step.model(x).sum())
            if step.number == 2:
                break
        loop(run, 6, lambda step: (numbers.append(step.number), dies_at(task, "w1", 4)(step)))
        return numbers

    assert cluster.run(2, work, [1], join=named) == [[3, 4, 3, 4, 5]]


def test_a_model_that_reads_the_buffers_it_writes_replays_alike_on_fewer_tasks(cluster):
    def centre(module, inputs):
        module.mean.lerp_(inputs[0].mean(), 0.5)
        return inputs[0] - module.mean

    def work(task):
        def build(mesh):
            model = network()
            model.register_buffer("mean", torch.zeros((), dtype=torch.float64))
            model.register_forward_pre_hook(centre)
            return entries(shard(model, mesh, "fsdp"))

        run = training("fsdp", build, snapshot_every=5, buffers={"mean": "mean"})
        return loop(run, 5, dies_at(task, "w2", 3))

    found, right = (cluster.run(n, work, [2], join=named)[0] for n in (3, 1))
    np.testing.assert_allclose(found, right, rtol=0, atol=1e-9)


def test_a_replay_warns_where_it_cannot_tell_the_cause_of_another_loss(cluster):
    def work(task):
        def inside(step):
            done.append(dies_at(task, "w2", 3)(step))
            step.optimizer.param_groups[0]["lr"] = 0.05
            step.model[0].weight.data.mul_(1 - 0.1 / len(done))

        warnings, done = collect_warnings(), []
        loop(training("fsdp", snapshot_every=5), 5, inside)
        return warnings

    first, *_ = [each for each in cluster.run(3, work, [2], join=named)[0] if "replay" in each]
    assert "step 2 has" in first and "amplified" in first


def test_a_run_says_once_which_interval_would_make_mirroring_cheap(cluster):
    def work(_):
        warnings = collect_warnings()
        mirroring.time = transaction.time = SimpleNamespace(monotonic=itertools.count().__next__)
        loop(training("fsdp"), 20)  # in each, three of seven ticks pass in mirroring
        return warnings

    (advice,), other = cluster.run(2, work, join=named)
    assert "takes 43% of" in advice and "snapshot_every=40 " in advice and not other


@pytest.mark.parametrize(
    ("kind", "backend"), [("fsdp", "groupcomm"), ("fsdp", "gloo"), ("hsdp", "groupcomm")]
)
def test_frozen_shards_are_copied_only_when_they_have_changed(cluster, kind, backend):
    def work(task, kind=kind):
        def build(mesh):
            model = nn.Sequential(nn.Linear(5, 700), nn.Linear(700, 5), network()).double()
            model[:2].requires_grad_(False)
            return entries(shard(model, mesh, kind))

        def inside(step):
            if step.number == 3:  # one element, which no sample and no counter shows
                step.model[0].weight.data.add_(mask(step.model[0].weight))
            dies_at(task, "w1", 5)(step)

        def mask(weight):
            whole = torch.zeros(700, 5).double()
            whole[303, 2] = 1
            if kind == "replicated":
                return whole
            return torch.distributed.tensor.distribute_tensor(
                whole, weight.device_mesh, weight.placements, src_data_rank=None
            )

        def commit(self, live, usual=mirrors.Mirrors.commit):
            counts.append(self._sent and len(self._sent))
            usual(self, live)

        counts, mirrors.Mirrors.commit, mirrors._CHUNK_BYTES = [], commit, 256
        return loop(training(kind, build, backend=backend), 7, inside), counts

    weights, counts = cluster.run(4, work, [1], join=named)[0]
    right, _ = cluster.run(1, lambda _: work("", "replicated"), join=named)[0]
    np.testing.assert_allclose(weights, right, rtol=0, atol=TOLERANCE)
    assert counts[2] == counts[3] == counts[5] == 18 and counts[4] in (19, None)
