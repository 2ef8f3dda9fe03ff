"""Whatever strikes a `Training`, it ends with the weights of a run in one process.

These show each mechanism with real processes and tensors. The simulator has the orderings.
"""

import functools
import gc
import os
import shutil
import signal
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import groupcomm
from groupcomm.config.names import TRANSIENT_PREFIX
from groupcomm.errors import Retired
from groupcomm.integration import GroupHandle
from groupcomm.protocol.messages import Command
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.state.storage import Storage
from tests import ROOT, slow
from tests.cluster import (
    caught,
    die,
    freeze,
    hear,
    own_cluster,
    tell,
    tell_warnings,
    until,
)
from tests.training_jobs import KINDS, STEPS, flat, hold, job, named, network, training

# torch 2.9's own clip_grad_norm_ adds its epsilon to each shard's norm.
TOLERANCE = 1e-9 if torch.__version__ >= "2.13" else 1e-6
each_kind = pytest.mark.parametrize("kind", KINDS)
both_kinds = pytest.mark.parametrize("kind", ["replicated", "fsdp"])


@functools.cache
def undisturbed():
    with own_cluster() as cluster:
        return cluster.run(1, job("replicated"), join=named)[0]


def check(results):
    weights, _, losses = undisturbed()
    for found, _, _ in results:
        np.testing.assert_allclose(found, weights, rtol=0, atol=TOLERANCE)
    led = [entry for _, _, entries in results for entry in entries]
    assert len({number for number, _ in led}) == len(led), "a side effect happened twice"
    assert all(loss == pytest.approx(losses[number][1], abs=TOLERANCE) for number, loss in led)


@each_kind
def test_with_no_fault_each_step_runs_once(cluster, kind):
    results = cluster.run(3, job(kind), join=named)
    check(results)
    once = dict.fromkeys(range(STEPS), 1)
    assert [seen for _, seen, _ in results] == [once, once, {} if kind == "hsdp" else once]
    assert len(results[0][2]) == STEPS


@each_kind
@pytest.mark.parametrize("backend", ["groupcomm", "gloo"])
def test_kills_in_each_pass_and_after_the_optimizer(cluster, kind, backend):
    faults = {("w0", "forward", 1): die, ("w3", "backward", 2): die, ("w1", "stepped", 4): die}
    results = cluster.run(5, job(kind, faults, backend=backend), [0, 1, 3], join=named)
    check(results)
    _, seen, _ = results[0]
    assert (seen[1], seen[2], seen[4]) == (2, 2, 1 if kind == "replicated" else 2)


@pytest.mark.parametrize(
    ("backend", "point"),
    [("groupcomm", "connecting"), slow("gloo", "connecting"), ("groupcomm", "resharding")],
)
def test_a_kill_while_mirroring_and_another_during_the_rebuild(cluster, backend, point):
    faults = {("w0", "mirroring", 2): die, ("w2", point, 2): die}
    check(cluster.run(4, job("fsdp", faults, backend=backend), [0, 2], join=named))


def test_the_store_of_a_generation_that_was_given_up_fails_as_a_backend_does(cluster):
    old = f"{TRANSIENT_PREFIX}old"

    def work(group):
        store = DriverStore()
        store.handle = handle = GroupHandle(
            replace(group._dispatcher.membership.settings, group=old)
        )
        handle.close()
        return isinstance(caught(store.check, ["key"]), RuntimeError)

    assert cluster.run(1, work) == [True]


@pytest.mark.parametrize(
    ("kind", "backend"),
    [slow("replicated", "gloo"), ("fsdp", "groupcomm"), slow("hsdp", "groupcomm")],
)
def test_a_frozen_task_is_left_behind_and_comes_back(cluster, kind, backend):
    cluster.embed_driver(heartbeat_timeout=4)
    faults = {("w1", "backward", 1): freeze, ("w0", "between", 3): hold}
    workers = cluster.start(3, job(kind, faults, backend=backend), join=named)
    workers[0].event()
    workers[1].thaw()
    cluster.await_state("w1", "waiting")
    workers[0].say()
    results = [worker.result() for worker in workers]
    check(results)
    assert kind == "hsdp" or STEPS - 1 in results[1][1]


@pytest.mark.parametrize(
    ("kind", "backend"), [("replicated", "groupcomm"), ("fsdp", "gloo"), slow("hsdp", "groupcomm")]
)
def test_newcomers_take_over_from_all_the_founders(cluster, kind, backend):
    faults = {("w0", "between", 1): hold, ("w0", "forward", 4): die, ("w1", "forward", 5): die}
    work = job(kind, faults, backend=backend)
    founders = cluster.start(2, work, join=named)
    founders[0].event()
    newcomers = [cluster.spawn(name, work, join=named) for name in ("n0", "n1")]
    for name in ("n0", "n1"):
        cluster.await_state(name, "waiting")
    founders[0].say(2)
    check([worker.result() for worker in newcomers])


def retire():
    os.kill(os.getpid(), signal.SIGTERM)


NOTICES = {"GROUPCOMM_PREEMPTION_CODE": "0"}


def test_tasks_that_retire_together_hand_their_shards_over(cluster):
    faults = {(task, "forward", 2): retire for task in ("w0", "w1", "w2")}
    workers = cluster.start(5, job("fsdp", faults), join=named, environment=NOTICES)
    assert all(isinstance(caught(worker.result), Retired) for worker in workers[:3])
    results = [worker.result() for worker in workers[3:]]
    check(results)
    assert set(results[0][1].values()) == {1}


def test_a_notice_that_comes_after_the_handover_does_not_release_its_task(cluster):
    def retire_in_the_release():
        release = GroupHandle.release

        def late(handle, *arguments, **keywords):
            GroupHandle.release = release
            tell(), hear()
            release(handle, *arguments, **keywords)

        GroupHandle.release = late

    faults = {("w0", "forward", 2): retire, ("w3", "forward", 2): retire_in_the_release}
    workers = cluster.start(4, job("fsdp", faults), join=named, environment=NOTICES)
    workers[3].event()
    for rank in (1, 2):  # a shard and its mirror
        workers[rank].signal(signal.SIGTERM)
        cluster.await_state(f"w{rank}", "retiring")
    workers[3].say()
    check([workers[3].result()])


@both_kinds
def test_a_preempted_job_resumes_at_another_size(cluster, kind, tmp_path):
    faults = {(f"w{rank}", "forward", 2): retire for rank in range(4)}
    work = job(kind, faults, checkpoints=tmp_path / "saved")
    for worker in cluster.start(4, work, join=named, environment=NOTICES):
        assert isinstance(caught(worker.result), Retired)
    assert cluster.status()["outcome"] == "retired"
    results = cluster.run(3, job(kind, checkpoints=tmp_path / "saved"), join=named)
    check(results)
    assert list(results[0][1]) == [3, 4, 5]
    if kind != "replicated":
        state = {"model": network().state_dict()}
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(state, checkpoint_id=tmp_path / "saved" / f"step-{STEPS:09}", no_dist=True)
        assert np.array_equal(flat(state).numpy(), results[0][0])


@pytest.mark.parametrize(("every", "goal"), [(2, "the checkpoint of step 2"), slow(5, "its start")])
def test_with_every_copy_of_a_shard_lost_it_goes_back_and_says_so(cluster, tmp_path, every, goal):
    faults = {("w1", "stepped", 3): die, ("w2", "stepped", 3): die}
    work = job("fsdp", faults, checkpoints=tmp_path, checkpoint_every=every)
    workers = cluster.start(4, work, join=named, before=tell_warnings)
    until(lambda: f"goes back from step 3 to {goal}" in workers[0].event())
    (weights, seen, _), _ = (workers[rank].result() for rank in (0, 3))
    np.testing.assert_allclose(weights, undisturbed()[0], rtol=0, atol=TOLERANCE)
    assert seen[2] == 2


def test_without_a_checkpoint_that_is_an_error(cluster):
    faults = {("w1", "stepped", 3): die, ("w2", "stepped", 3): die}
    error = caught(cluster.start(4, job("fsdp", faults), join=named)[0].result)
    assert isinstance(error, groupcomm.StateLost) and "every copy of shard 1 of 4" in str(error)


def test_a_whole_host_may_be_lost(cluster):
    work = job("fsdp", {("w0", "stepped", 3): die, ("w1", "stepped", 3): die})
    workers = [
        cluster.spawn(f"w{rank}", work, {"GROUPCOMM_HOST": host}, min_tasks=4, join=named)
        for rank, host in enumerate("aabb")
    ]
    check([worker.result() for worker in workers[2:]])


@both_kinds
def test_the_successor_writes_the_checkpoint_of_a_main_task_that_died(cluster, kind, tmp_path):
    def die_in_the_checkpoint():
        Storage.rename = lambda *_: die()

    faults = {("w0", "between", 3): die_in_the_checkpoint}
    work = job(kind, faults, checkpoints=tmp_path / "saved", checkpoint_every=4)
    check(cluster.run(3, work, [0], join=named))
    names = sorted(path.stem for path in (tmp_path / "saved").iterdir())
    assert names[0] == ".folder-id" and names[-1] == "step-000000006"
    assert names[1:-1] in ([], ["step-000000004"], ["step-000000005"])  # where the run had got to


def test_with_too_few_tasks_it_pauses_until_one_comes(cluster):
    work = job("replicated", {("w0", "forward", 2): die}, min_tasks=2)
    survivor = cluster.start(2, work, join=named, before=tell_warnings)[1]
    until(lambda: "at step 2 for 2 tasks" in survivor.event())
    check([cluster.spawn("n0", work, join=named).result(), survivor.result()])


def test_a_newcomer_that_comes_too_late_exits_in_steps(cluster):
    work = job("replicated", {("w0", "between", STEPS - 1): hold})
    (founder,) = cluster.start(1, work, join=named)
    founder.event()
    latecomer = cluster.spawn("n0", work, join=named)
    cluster.await_state("n0", "waiting")
    founder.say()
    check([founder.result()])
    error = caught(latecomer.result)
    assert isinstance(error, SystemExit) and error.code == 0 and "in steps" in error.__notes__[0]


def test_the_driver_forgets_the_groups_that_a_loss_has_ended(cluster):
    faults = {("w0", "forward", 1): die, ("w1", "between", 3): hold}
    survivor = cluster.start(2, job("fsdp", faults), join=named)[1]
    survivor.event()
    assert len(cluster.driver._obey(Command("status", lists_internal=True))["groups"]) == 2


def test_a_rebuild_frees_the_old_model_at_once(cluster):
    def work(task):
        gc.disable()
        run, first = training("fsdp"), []
        for step in run.steps(3):
            with step:
                for x, _ in step.batches:
                    step.backward(step.model(x).sum())
                step.optimizer.step()
                if step.number == 0:
                    tensors = [*step.model.parameters()]
                    tensors += [step.optimizer.state[each]["exp_avg"] for each in tensors]
                    first = [weakref.ref(each.to_local().untyped_storage()) for each in tensors]
                    del tensors
                if (task, step.number) == ("w1", 1):
                    die()
        return [each() is None for each in first]

    assert cluster.run(2, work, [1], join=named) == [[True] * 12]


@both_kinds
def test_a_checkpoint_of_format_1_resumes_and_a_damaged_one_is_passed_over(cluster, kind, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / f"training-{kind}-1", tmp_path / "saved")
    (whole,) = folder.iterdir()
    damaged = whole.with_name(whole.name.replace("3", "5"))
    (shutil.copytree if whole.is_dir() else shutil.copy)(whole, damaged)
    os.truncate(damaged / "__1_0.distcp" if whole.is_dir() else damaged, 100)
    results = cluster.run(3, job(kind, checkpoints=folder), join=named)
    check(results)
    assert list(results[0][1]) == [3, 4, 5]
