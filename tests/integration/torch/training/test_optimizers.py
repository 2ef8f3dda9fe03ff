"""What an optimizer keeps outside its `state_dict` is state too."""

import numpy as np
import pytest
import torch
from torch import nn

from groupcomm import ConfigError
from tests import slow
from tests.cluster import caught, die
from tests.odd_optimizers import Aliasing, ById, Counting, Lookahead, Wrapping
from tests.training_jobs import DATA, end_the_job, flat, hold, named, network, shard, training

STEPS = 10


def parts(model, make):
    optimizer = make(list(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def in_plain_torch(make):
    torch.manual_seed(0)
    model, optimizer, scheduler = parts(network(0), make).values()
    for step in range(STEPS):
        model.zero_grad()
        x, y = DATA[torch.arange(20 * step, 20 * step + 20) % 50]
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    return flat({"model": model.state_dict()}).numpy()


def job(kind, make, steps, faults, **options):
    def build(mesh):
        return parts(shard(network(0), mesh, kind), make)

    def work(task):
        run = training(kind, build, shuffle=False, **options)
        for step in run.steps(steps):
            with step:
                for x, y in step.batches:
                    step.backward(nn.functional.mse_loss(step.model(x), y))
                    faults.pop((task, step.number), lambda: None)()
                step.optimizer.step()
                step.state["scheduler"].step()
        return flat(run.state_dict()).numpy()

    return work


@pytest.mark.parametrize(
    ("kind", "every", "make"),
    [
        *(("fsdp", 4, make) for make in (Aliasing, Lookahead)),
        *(slow("fsdp", 4, make) for make in (ById, Counting, Wrapping)),
        *(("replicated", 1, make) for make in (ById, Counting)),
        *(slow("replicated", 1, make) for make in (Aliasing, Lookahead, Wrapping)),
    ],
)
def test_two_kills_a_newcomer_and_a_resume_leave_no_trace(cluster, kind, every, make):
    options = {"checkpoints": cluster.folder / "saved", "snapshot_every": every}
    faults = {("w0", 2): die, ("w2", 3): hold, ("w1", 5): die}
    work = job(kind, make, 7, faults, **options)
    *_, survivor = cluster.start(3, work, join=named)
    survivor.event()
    newcomer = cluster.spawn("n0", work, join=named)
    survivor.say()
    np.testing.assert_array_equal(survivor.result(), newcomer.result())
    end_the_job(cluster)
    (resumed,) = cluster.run(1, job(kind, make, STEPS, {}, **options), join=named)
    np.testing.assert_allclose(resumed, in_plain_torch(make), rtol=0, atol=1e-9)


def test_a_plain_copy_of_a_shard_is_refused(cluster):
    class Copying(Counting):
        def step(self):
            super().step()
            self.kept = self.param_groups[0]["params"][0].to_local().detach().clone()

    errors = cluster.run(2, lambda task: caught(job("fsdp", Copying, 2, {}), task), join=named)
    assert all(isinstance(each, ConfigError) and "optimizer.kept" in str(each) for each in errors)


def test_a_step_of_a_wrapper_inside_the_loop_over_batches_is_refused(cluster):
    def work(_):
        run = training("replicated", lambda _: parts(network(), Lookahead))
        for step in run.steps(1):
            with step:
                for _ in step.batches:
                    step.optimizer.step()

    (error,) = cluster.run(1, lambda task: caught(work, task), join=named)
    assert "inside the loop over step.batches" in str(error)
