"""`Training` on the pretend accelerator, with faults, beside one undisturbed task on the CPU."""

import functools
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from groupcomm import CollectiveFailed, ConfigError, DeviceFailed, MembershipChanged
from groupcomm.torch import Training
from groupcomm.torch.training import backends
from groupcomm.torch.training.health.state_checks import StateChecks
from tests import ROOT, accelerator, exact_jobs, odd_optimizers, slow
from tests.accelerator import backend
from tests.cluster import PATIENCE, die, freeze, own_cluster, until
from tests.torch_tasks import world
from tests.training_jobs import end_the_job, named, start_impatient_drivers

STEPS = 5
INPUTS = torch.randn(50, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True).sin())


def script(task, kind, faults=(), on_cpu=False, steps=STEPS, optimizer="AdamW", **options):
    """`faults` maps a task, a point and a step to what happens there, the first time only."""
    pending, now, attempts = dict(faults), [-1], []

    def reach(point):
        pending.pop((os.environ["GROUPCOMM_TASK"], point, now[0]), lambda: None)()

    if not on_cpu:
        accelerator.install()
        for point in "connect", "waiting", "call":
            backend.hooks.setdefault(point, functools.partial(reach, point))

    def build(mesh):
        layers = nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3), nn.Linear(3, 1)
        model = nn.Sequential(*layers).double()
        model[3].register_forward_hook(lambda *_: reach("forward"))
        model[3].register_full_backward_hook(lambda *_: reach("backward"))
        if kind != "replicated":
            for module in model[0], model[3], model:
                fully_shard(module, mesh=mesh)
            torch.rand_like(model[0].weight)  # a process's first draw on a DTensor is special
        made = (vars(odd_optimizers) | vars(torch.optim))[optimizer](model.parameters())
        tally = {"calls": torch.zeros((), device=mesh.device_type)}
        return {"model": model, "optimizer": made, "tally": tally}

    options = {"shard_size": 2 if kind == "hsdp" else None} | options
    training = Training(build, DATA, global_batch=16, micro_batch=4, **options)
    for step in training.steps(steps):
        now[0] = step.number
        attempts.append(step.number)
        with step:
            for x, y in step.batches:
                assert x.is_cpu == on_cpu
                step.backward(nn.functional.mse_loss(step.model(x), y))
            nn.utils.clip_grad_norm_(step.model.parameters(), 0.5)
            total = x.new_ones(1)
            dist.all_reduce(total)
            assert total.item() == dist.get_world_size()
            step.state["tally"]["calls"] += total[0] / dist.get_world_size()
            step.optimizer.step()
            reach("stepped")
    state = training.state_dict()
    score = training.evaluate(lambda model, batch: model(batch[0]).sum(), DATA, batch_size=25)
    assert state["tally"]["calls"].item() == steps
    weights = np.concatenate([*(each.flatten() for each in state["model"].values()), [score]])
    if not on_cpu:
        assert accelerator.contexts() == [int(os.environ["SLURM_LOCALID"])]
    return {"weights": weights, "attempts": attempts, "counts": accelerator.counts}


def spawn(cluster, number, job, join=named, **arguments):
    """As under srun. No task has device 0, so that a stray use of it shows."""
    environment = {"SLURM_LOCALID": str(number + 1)}
    if "min_tasks" not in arguments:
        environment["GROUPCOMM_REPLACEMENT"] = "1"
    return cluster.spawn(f"w{number}", job, environment, join=join, **arguments)


def start(cluster, count, job, **arguments):
    return [spawn(cluster, number, job, min_tasks=count, **arguments) for number in range(count)]


def job(kind, faults=(), **options):
    return functools.partial(script, kind=kind, faults=faults, **options)


@functools.cache
def undisturbed(**options):
    with own_cluster("trainers") as cluster:
        return start(cluster, 1, job("replicated", on_cpu=True, **options))[0].result()["weights"]


def check(workers, **options):
    results = [worker.result() for worker in workers]
    for result in results:
        np.testing.assert_allclose(result["weights"], undisturbed(**options), rtol=0, atol=1e-9)
    return results


@pytest.mark.parametrize(
    ("kind", "count", "point", "options"),
    [
        ("replicated", 3, "backward", {}),
        ("fsdp", 3, "forward", {}),
        ("hsdp", 4, "backward", {}),
        slow("replicated", 3, "stepped", {}),
        slow("replicated", 3, "call", {}),
        slow("replicated", 3, "backward", {"backend": "groupcomm", "device": accelerator.NAME}),
        slow("fsdp", 3, "backward", {}),
        slow("fsdp", 3, "stepped", {}),
        slow("fsdp", 3, "backward", {"backend": "groupcomm", "device": accelerator.NAME}),
        slow("hsdp", 4, "forward", {}),
        slow("hsdp", 4, "stepped", {}),
    ],
)
def test_a_kill_and_a_newcomer_leave_no_trace(cluster, kind, count, point, options):
    work = job(kind, {("w0", point, 2): die}, min_tasks=count, optimizer="Adagrad", **options)
    victim, *survivors = start(cluster, count, work)
    victim.process.join(PATIENCE)
    results = check([*survivors, spawn(cluster, count, work)], optimizer="Adagrad")
    assert kind == "replicated" or results[0]["counts"]["cache_flushes"]


def test_tensors_outside_an_optimizers_state_dict_go_to_the_device(cluster):
    work = job("replicated", {("w0", "backward", 1): die}, optimizer="Lookahead")
    check(start(cluster, 2, work)[1:], optimizer="Lookahead")


@pytest.mark.parametrize("kind", ["fsdp", slow("replicated"), slow("hsdp")])
def test_a_run_resumes_on_fewer_tasks(cluster, kind):
    more = 4 if kind == "hsdp" else 2
    options = {"checkpoints": cluster.folder / "checkpoints", "pin_memory": True}
    for worker in start(cluster, more, job(kind, steps=2, **options)):
        worker.result()
    end_the_job(cluster)
    results = check(start(cluster, more // 2, job(kind, **options)))
    assert results[0]["attempts"] == [2, 3, 4]


@pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
def test_a_task_dies_while_the_backend_connects(cluster, kind):
    waiting = cluster.folder / "waiting"
    cluster.environment["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(10 * PATIENCE)
    faults = {("w0", "waiting", step): waiting.touch for step in (-1, 0)}
    faults["w1", "connect", -1] = lambda: until(waiting.exists) and die()
    check(start(cluster, 3, job(kind, faults))[::2])


def test_nccls_variables_are_set_and_a_stuck_connection_is_aborted_in_the_end(cluster):
    def task(name):
        os.environ |= {
            "TORCH_NCCL_NONBLOCKING_TIMEOUT": "2",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        }
        script(name, "replicated", {("w1", "connect", -1): die}, steps=1)
        until(lambda: len(backend.communicators) == 1)
        return backend.communicators[0].variables

    assert start(cluster, 2, task)[0].result() == {
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": "2",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "NCCL_RUNTIME_CONNECT": "0",
        "NCCL_NVLS_ENABLE": "0",
    }


def test_no_abort_waits_for_a_kernel_in_another_communicator(cluster):
    stuck = cluster.folder / "stuck"

    def get_stuck():
        ones = torch.ones(1, device=accelerator.NAME)
        backend.communicators[1].allreduce([ones], dist.AllreduceOptions()).wait()
        stuck.touch()
        assert ones.item() == backend.GARBAGE

    faults = {("w0", "stepped", 1): get_stuck}
    faults["w1", "stepped", 1] = lambda: until(stuck.exists) and die()
    check(start(cluster, 2, job("hsdp", faults, shard_size=1))[:1])


def test_no_abort_comes_in_the_middle_of_a_call(cluster):
    calling, dying = cluster.folder / "calling", cluster.folder / "dying"

    def linger():
        backends._CALL_SECONDS = PATIENCE  # or a busy machine could make this call seem stuck
        calling.touch()
        until(dying.exists)
        threading.Event().wait(1)  # time for the news of the death

    def die_meanwhile():
        until(calling.exists)
        dying.touch()
        die()

    faults = {("w0", "call", 1): linger, ("w1", "forward", 1): die_meanwhile}
    check(start(cluster, 2, job("replicated", faults))[:1])


def test_a_backends_own_error_repeats_the_step(cluster):
    faults = {("w1", "forward", 2): lambda: backend.communicators[0].cut()}
    for result in check(start(cluster, 2, job("replicated", faults))):
        assert result["attempts"] == [0, 1, 2, 2, 3, 4]


def test_a_backend_that_always_fails_ends_the_run_and_is_named(cluster):
    def fail():
        raise dist.DistBackendError("the network is down")

    def task(name):
        backend.hooks["call"] = fail
        script(name, "replicated")

    for worker in start(cluster, 2, task):
        with pytest.raises(CollectiveFailed, match=r"pccl .* 3 times .* the network is down"):
            worker.result()


def hang_and_read():
    accelerator.hang()
    torch.ones(1, device=accelerator.NAME).item()


@pytest.mark.parametrize(
    ("kind", "point", "fault"),
    [
        ("replicated", "forward", accelerator.hang),
        slow("replicated", "forward", hang_and_read),
        slow("replicated", "stepped", accelerator.hang),
        slow("fsdp", "backward", accelerator.hang),
        slow("fsdp", "stepped", accelerator.hang),
    ],
)
def test_the_others_go_on_without_a_device_that_never_drains(cluster, kind, point, fault):
    work = job(kind, {("w1", point, 2): fault})
    first, broken, last = start(cluster, 3, work, join=world, timeout=12)
    check([first, last])
    with pytest.raises((DeviceFailed, EOFError)):
        broken.result()
    assert "does not finish its queued work" in str(cluster.status()["tasks"]["w1"])


@pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
def test_a_device_that_never_drains_is_late_at_the_limit_on_a_step(cluster, kind):
    work = job(kind, {("w1", "forward", 4): accelerator.hang}, step_timeout=2)
    first, _, last = start(cluster, 3, work)
    check([first, last])
    assert cluster.status()["tasks"]["w1"]["reason"].startswith("it is late")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_nan_on_one_device_leaves_no_trace(cluster, is_sharded):
    def work(task, victim):
        def build(mesh):
            model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
            model = fully_shard(model, mesh=mesh) if is_sharded else model
            return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}

        accelerator.install()
        training = Training(build, DATA, global_batch=16, micro_batch=4)
        for step in training.steps(4):
            with step:
                for x, y in step.batches:
                    scale = torch.nan if (task, step.number) == (victim, 2) else 1
                    step.backward(nn.functional.mse_loss(step.model(x), y) * scale)
                step.optimizer.step()
        return training.state_dict()["model"]["1.running_var"].tolist()

    (alone,) = (each.result() for each in start(cluster, 1, lambda task: work(task, "")))
    end_the_job(cluster)
    for worker in start(cluster, 2, lambda task: work(task, "w1")):
        assert worker.result() == pytest.approx(alone, abs=1e-12)


@pytest.mark.slow
def test_a_slow_task_is_not_taken_for_a_broken_device(cluster):
    faults = {("w1", "forward", 2): lambda: threading.Event().wait(6)}
    for result in check(start(cluster, 2, job("replicated", faults), join=world, timeout=12)):
        assert result["attempts"] == [*range(STEPS)]


def test_a_task_with_a_broken_device_fails_before_it_joins(cluster):
    def task(name):
        accelerator.install()
        torch.accelerator.set_device_index(1)
        accelerator.streams.current(torch.device(accelerator.NAME)).launch(lambda: 1 / 0)
        script(name, "replicated")

    with pytest.raises(DeviceFailed, match="pretend:1 cannot be used"):
        start(cluster, 1, task)[0].result()
    assert cluster.status() is None


@pytest.mark.parametrize(
    ("kind", "point", "step"),
    [("replicated", "stepped", 2), slow("replicated", "backward", 3), slow("fsdp", "backward", 3)],
)
def test_a_rescue_has_the_finished_steps_though_work_is_queued(cluster, kind, point, step):
    start_impatient_drivers(cluster)
    folder = cluster.folder / "checkpoints"
    start(cluster, 2, job(kind, {("w0", point, step): freeze}, checkpoints=folder))
    until(lambda: list(folder.glob("rescue-*")))
    end_the_job(cluster)
    assert check(start(cluster, 1, job(kind, checkpoints=folder)))[0]["attempts"] == [3, 4]


@pytest.mark.slow
def test_the_groups_are_closed_at_exit():
    text = f"""if True:
        import time, {__name__} as test
        test.backend.hooks["abort"] = lambda: time.sleep(1)  # as NCCL's takes its time
        test.script("w0", "fsdp", steps=1)
    """
    environment = os.environ | {"SLURM_LOCALID": "1", "GROUPCOMM_TASK": "w0"}
    subprocess.run([sys.executable, "-c", text], env=environment, cwd=ROOT, check=True)


@pytest.mark.parametrize("place", ["before the optimizer", "between steps"])
def test_an_aborted_collective_on_the_mesh_gives_the_program_no_garbage(cluster, place):
    def task(name):
        accelerator.install()
        meshes, totals = [], []

        def build(mesh):
            meshes.append(mesh)
            return {"model": nn.Linear(5, 1).double()}

        def add_up(here):
            if here == place and len(totals) == 1 and dist.get_world_size() == 2:
                if name == "w1":
                    until(called.exists) and die()
                total = torch.ones(1, device=accelerator.NAME)
                work = dist.all_reduce(total, group=meshes[0].get_group(), async_op=True)
                called.touch()
                work.wait()
                totals.append(total.item())

        for step in Training(build, DATA, global_batch=8, micro_batch=4).steps(2):
            with step:
                for x, _ in step.batches:
                    step.backward(step.model(x).sum())
                add_up("before the optimizer")
            totals.append(step.committed)
            add_up("between steps")
        return totals

    called = cluster.folder / "called"
    survivor, _ = start(cluster, 2, task)
    if place == "between steps":
        with pytest.raises(MembershipChanged):
            survivor.result()
    else:
        assert survivor.result() == [True, False, True]


@pytest.mark.parametrize(("kind", "count"), [("fsdp", 3), slow("hsdp", 5)])
def test_a_replay_leaves_no_trace(cluster, kind, count):
    work = job(kind, {("w0", "backward", 3): die}, snapshot_every=4)
    results = check(start(cluster, count, work)[1:])
    assert results[0]["attempts"] == [0, 1, 2, 3, 0, 1, 2, 3, 4]


def sharded_loop(after, **options):
    def build(mesh):
        model = fully_shard(nn.Sequential(nn.Linear(5, 64), nn.Linear(64, 1)).double(), mesh=mesh)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    accelerator.install()
    training = Training(build, DATA, global_batch=16, micro_batch=4, snapshot_every=20, **options)
    for step in training.steps(6):
        with step:
            for x, y in step.batches:
                step.backward(nn.functional.mse_loss(step.model(x), y))
            nn.utils.clip_grad_norm_(step.model.parameters(), 0.5)
            step.optimizer.step()
        after(step)


def test_a_step_with_no_snapshot_moves_no_tensor_to_the_host_and_waits_once(cluster):
    def work(_):
        marks, StateChecks.is_due = [], lambda *_: False  # a comparison between steps waits too
        sharded_loop(lambda _: marks.append(accelerator.counts.copy()), pin_memory=True)
        return [later - earlier for earlier, later in itertools.pairwise(marks[:-1])]

    for worker in start(cluster, 2, work):
        # Those bytes are the loss, and a sum that shows whether the gradient is finite.
        assert {(each["waits"], each["bytes_to_host"]) for each in worker.result()} == {(1, 16)}


def test_a_change_between_steps_stops_the_run(cluster):
    def work(_):
        sharded_loop(lambda step: step.number == 1 and step.model[0].bias.data.add_(1))

    for worker in start(cluster, 2, work):
        with pytest.raises(ConfigError, match="between two steps"):
            worker.result()


@pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
def test_a_checkpoint_from_the_background_resumes_on_the_device(cluster, kind):
    folder = cluster.folder / "checkpoints"
    check(start(cluster, 2, job(kind, checkpoints=folder, checkpoint_every=3)))
    (last,) = folder.glob("step-*5*")
    last.rename(folder / "aside")
    (result,) = check(start(cluster, 1, job(kind, checkpoints=folder)))
    assert result["attempts"] == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [("replicated", 3), ("fsdp", 3), ("hsdp", 4)])
def test_an_exact_run_has_one_digest_through_a_kill_and_audits(cluster, kind, count):
    faults = {("w0", "forward", 1): die}
    _, *survivors = start(
        cluster, count, exact_jobs.job(kind, faults, 3, backend="pretend", audit=0.2)
    )
    assert {each.result()[0][0] for each in survivors} == {exact_jobs.alone(3)[0]}
