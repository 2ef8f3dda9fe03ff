"""A replicated step copies no weights unless it must, and is undone exactly all the same."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from groupcomm.torch.training import gradients
from groupcomm.torch.training import run as runs
from tests.cluster import die
from tests.training_jobs import entries, flat, named, network, training


def one_weight_before_the_loop(step, phase):
    if (step.number, phase) == (3, "before"):
        step.model[0].weight.data[1, 1] += 1


def above_the_block(step, phase):
    if (step.number, phase) == (3, "above"):
        step.model[0].weight.data = step.model[0].weight.data * 2


def through_numpy(step, phase):
    if (step.number, phase) == (3, "before"):
        with torch.device("cpu"):
            step.model[0].bias.detach().numpy()[3] = step.model[0].bias[3].item() + 1


def moments_are_dropped(step, phase):
    if phase == "before" and step.optimizer.state and step.number == 3:
        step.optimizer.state.clear()
        step.state["log"]["begun"] += 1


def moments_are_damped(step, phase):
    for moments in step.optimizer.state.values() if (step.number, phase) == (3, "before") else ():
        moments["exp_avg"].data.mul_(0.5)


def clamped_for_each_batch(step, phase):
    if step.number >= 2 and phase == "batch":
        step.model[0].weight.data.clamp_(-0.01, 0.01)


def under_a_transform(step, phase):
    if (step.number, phase) == (3, "before"):
        change = torch.vmap(torch.func.grad(torch.sin))(torch.ones(7))
        step.model[0].bias.data += change


def perturbed_for_each_batch(step, phase):
    if step.number >= 2 and phase in ("batch", "batch's end"):
        step.model[0].weight.data *= 2 if phase == "batch" else 0.5


def decayed_before_a_collective(step, phase):
    if phase == "after":
        step.model[0].weight.data *= 0.9
    elif phase == "last":
        dist.barrier()


def ordinary(step, phase):
    if phase == "before":
        step.model.train()
        step.optimizer.zero_grad()
        dist.all_reduce(torch.ones(1))
    elif phase == "after":
        nn.utils.clip_grad_norm_(step.model.parameters(), 0.5)


@pytest.mark.parametrize(
    "act",
    [
        one_weight_before_the_loop,
        above_the_block,
        through_numpy,
        moments_are_dropped,
        moments_are_damped,
        clamped_for_each_batch,
        under_a_transform,
        perturbed_for_each_batch,
        decayed_before_a_collective,
        ordinary,
    ],
)
def test_what_a_step_does_to_the_weights_is_undone(cluster, act):
    fatal = "after" if act is decayed_before_a_collective else "batch"

    def work(task):
        def reach(phase):
            assert (task, step.number, phase) != ("w1", 3, fatal) or die()
            act(step, phase)

        gradients._BUCKET_BYTES, run, copies = 1, training("replicated"), []
        for step in run.steps(5):
            reach("above")
            with step:
                reach("before")
                for x, y in step.batches:
                    reach("batch")
                    assert not torch.overrides.has_torch_function((x,))
                    step.backward(nn.functional.mse_loss(step.model(x), y))
                    reach("batch's end")
                copies.append(bool(runs._latest[0].replica.rollback._large))
                reach("after"), reach("last")
                step.optimizer.step()
        state = run.state_dict()
        return flat(state).numpy(), state["log"], copies

    ((weights, log, copies),) = cluster.run(2, work, [1], join=named)
    ((right, right_log, _),) = cluster.run(1, work, join=named)
    np.testing.assert_allclose(weights, right, rtol=0, atol=1e-9)
    assert log == right_log and (act is not ordinary or not any(copies[1:]))


def test_a_step_may_run_under_autocast_and_begin_with_a_compiled_function(cluster):
    def work(_):
        norm = torch.compile(lambda weight: weight.norm(), fullgraph=True, backend="eager")
        found = []
        teacher = nn.Linear(2, 2).half().requires_grad_(False)
        for step in training(
            "replicated", lambda _: entries(network()) | {"teacher": teacher}
        ).steps(3):
            with step, torch.autocast("cpu", torch.bfloat16):
                found.append(norm(step.model[0].weight) == step.model[0].weight.norm())
                for x, _ in step.batches:
                    step.backward(step.model(x).sum())
                step.optimizer.step()
        return all(found)

    assert cluster.run(1, work, join=named) == [True]
