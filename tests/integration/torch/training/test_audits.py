"""An exact run repairs a flipped bit before it has an effect, and finds a faulty device."""

import os

import pytest
import torch

from groupcomm import FailedAudit, StateDiverged
from groupcomm.torch.state.sharding import local
from tests import slow
from tests.cluster import command, die
from tests.exact_jobs import alone, job
from tests.integration.torch.training.test_checkpoints import collect_warnings, steps_in
from tests.training_jobs import end_the_job, hold, named


def right():
    return alone(name="llama", dtype="float32")


def miscompute(who, steps):
    def scale(task, point, step, loss):
        if point == "forward" and task in who and step.number in steps:
            loss.register_hook(lambda gradient: gradient * (1 + 1e-6 * (1 + who.index(task))))

    return scale


def with_warnings(work):
    def run(task):
        warnings = collect_warnings()
        return work(task)[0], warnings

    return run


@pytest.mark.parametrize(
    ("kind", "tasks", "faulty", "every"),
    [slow("replicated", 3, 0, 1), ("fsdp", 3, 1, 4), slow("hsdp", 4, 3, 1)],
)
def test_a_task_with_slightly_wrong_gradients_is_evicted(cluster, kind, tasks, faulty, every):
    fault = miscompute([f"w{faulty}"], range(3, 9))
    work = with_warnings(job(kind, every_time=fault, audit=1, snapshot_every=every))
    workers = cluster.start(tasks, work, join=named)
    with pytest.raises(FailedAudit, match="no earlier step is in doubt"):
        workers.pop(faulty).result()
    found, warnings = zip(*(each.result() for each in workers), strict=True)
    assert set(found) == {right()}
    assert any(f"w{faulty} has got another gradient" in each for each in warnings[0])
    assert cluster.faults() == [("audit", f"w{faulty}")]


def test_with_nobody_to_settle_it_the_run_saves_and_stops(cluster, tmp_path):
    options = {"audit": 1, "checkpoints": tmp_path / "saved"}
    work = job("replicated", every_time=miscompute(["w1"], [3]), **options)
    for worker in cluster.start(2, work, join=named):
        with pytest.raises(StateDiverged, match=r"no other task can settle.*has saved step 3"):
            worker.result()
    end_the_job(cluster)
    assert cluster.run(2, job("replicated", **options), join=named)[0][0] == right()


def flip(where, point):
    def strike(task, reached, step, _):
        if (task, reached, step.number) == ("w0", point, 3) and not os.environ.get("FLIPPED"):
            os.environ["FLIPPED"], weight = "1", step.optimizer.param_groups[0]["params"][-1]
            tensor = weight if where == "weight" else step.optimizer.state[weight]["exp_avg"]
            local(tensor.data).view(torch.int32)[0, 0] ^= 1

    return strike


@pytest.mark.parametrize(
    ("kind", "tasks", "where", "point"),
    [
        ("replicated", 3, "weight", "forward"),
        slow("replicated", 3, "moment", "stepped"),
        ("hsdp", 4, "moment", "stepped"),
        slow("hsdp", 4, "weight", "between"),
    ],
)
def test_a_flipped_bit_is_repaired_before_it_has_an_effect(cluster, kind, tasks, where, point):
    work = with_warnings(job(kind, every_time=flip(where, point)))
    found, warnings = zip(*cluster.run(tasks, work, join=named), strict=True)
    assert set(found) == {right()} and any("differ" in each for each in warnings[0])


@pytest.mark.slow
def test_a_flipped_shard_costs_no_neighbour_its_place(cluster):
    def strike(task, point, step, _):
        if (task, point, step.number) == ("w1", "forward", 3) and not os.environ.get("FLIPPED"):
            os.environ["FLIPPED"] = "1"
            local(step.optimizer.param_groups[0]["params"][1].data).view(torch.int32)[0, 1] ^= (
                1 << 20
            )

    results = cluster.run(4, job("hsdp", every_time=strike, audit=1), join=named)
    assert {found for found, _ in results} == {right()}


@pytest.mark.slow
def test_a_replay_after_an_eviction_repairs_the_steps_in_doubt(cluster):
    options = {"steps": 24, "snapshot_every": 30}
    work = job("fsdp", every_time=miscompute(["w1"], range(1, 99)), audit=0.04, **options)
    assert cluster.run(3, work, [1], join=named)[0][0] == alone(24)


@pytest.mark.parametrize("kind", ["replicated", slow("fsdp")])
def test_a_newcomer_must_match_to_the_bit(cluster, kind):
    work = job(kind, {("w0", "between", 1): hold}, every_time=miscompute(["w1"], range(9)))
    (member,) = cluster.start(1, work, join=named)
    member.event()
    newcomer = cluster.spawn("w1", work, join=named)
    member.say()
    with pytest.raises(StateDiverged, match="another gradient than w0"):
        newcomer.result()
    assert member.result()[0] == right()


def test_every_replayed_step_must_match_to_the_bit(cluster, tmp_path):
    options = {"snapshot_every": 5, "checkpoints": tmp_path / "saved"}
    work = job("fsdp", {("w1", "forward", 9): die}, 12, miscompute(["w1"], [5]), **options)
    with pytest.raises(StateDiverged, match=r"the replay of step [678] has the loss"):
        cluster.run(2, work, [1], join=named)
    assert steps_in(tmp_path / "saved") == [5]


SCRIPT = """
import os, torch
from groupcomm.torch import Training

def build(mesh):
    model = torch.nn.Linear(8, 8)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

training = Training(build, lambda *_: torch.randn(4, 8), global_batch=24, micro_batch=4, audit=0.1)
for step in training.steps(200):
    with step:
        for x in step.batches:
            is_faulty = os.environ["GROUPCOMM_TASK"] == "w1" and step.number >= 50
            step.backward(step.model(x).square().mean() * (1.001 if is_faulty else 1))
        step.optimizer.step()
"""


@pytest.mark.slow
def test_the_launcher_does_not_bring_a_faulty_task_back(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = command("run", "-n", 3, "--exact", "--respawn", tmp_path / "job.py")
    assert done.returncode == 0 and "it has failed an audit, so it is not started" in done.stderr
    assert "in doubt, as its last clean audit was in step 4" in done.stderr
