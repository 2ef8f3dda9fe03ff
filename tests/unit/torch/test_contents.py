"""A step's small snapshot is what a fresh look at the state would give, whatever changes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from groupcomm.torch.state.snapshot import CPU, Snapshot
from groupcomm.torch.state.tensors import are_same, tensors_in
from groupcomm.torch.training.state import RunState


def step(model, optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def add_group(model, optimizer):
    model.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": list(model[-1].parameters())})


CHANGES = [
    step,
    add_group,
    lambda model, _: model[0].bias.requires_grad_(not model[0].bias.requires_grad),
    lambda model, _: model[0].register_buffer("extra", torch.rand(2), persistent=False),
    lambda model, _: model[1].running_mean.add_(1),
    lambda model, _: setattr(model[1], "running_var", torch.rand(2)),
    lambda model, _: setattr(model[1].running_var, "data", torch.rand(2)),
    lambda model, _: setattr(model[1], "eps", model[1].eps * 2),
    lambda model, _: model.train(not model.training),
    lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.rand(()).item()),
    lambda _, optimizer: optimizer.state.clear(),
    lambda _, optimizer: [each.update(count=len(each)) for each in optimizer.state.values()],
    lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    lambda _, optimizer: [s.update(exp_avg=s["exp_avg"] + 1) for s in optimizer.state.values()],
    lambda _, optimizer: optimizer.state.update({p: dict(s) for p, s in optimizer.state.items()}),
    lambda _, optimizer: [
        each.setdefault("history", []).append(torch.rand(2)) for each in optimizer.state.values()
    ],
]


def as_lists(snapshot):
    leaves = Snapshot.take(snapshot.assemble()).leaves(sharded=False)
    return {path: v.tolist() if isinstance(v, torch.Tensor) else v for path, v in leaves.items()}


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(CHANGES), max_size=8))
def test_the_template_and_the_list_of_moments_are_never_stale(changes):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    state = RunState({"model": model, "optimizer": optimizer}, None, CPU, False)
    for change in [lambda *_: None, *changes]:
        change(model, optimizer)
        small = state.small_snapshot(lambda tensor, _: isinstance(tensor, nn.Parameter))
        assert as_lists(small) == as_lists(state.snapshot())
        moments = tensors_in(list(optimizer.state.values())).values()
        assert are_same(moments, state.optimizer_contents("optimizer").moments)
