"""A snapshot takes an optimizer back to any earlier step, with all that it keeps."""

import pytest
import torch
from torch import nn

from groupcomm.torch.state.entries import Entries
from groupcomm.torch.state.optimizers import EXTRAS
from tests.odd_optimizers import ODD_OPTIMIZERS, Counting, Lookahead


def make_entries(make):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    return Entries({"model": model, "optimizer": make(list(model.parameters()))})


def train(entries, steps):
    model, optimizer = entries.parts.values()
    for _ in range(steps):
        model.zero_grad()
        model(torch.eye(3)).square().sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return model.weight.tolist()


@pytest.mark.parametrize("make", ODD_OPTIMIZERS)
@pytest.mark.parametrize("step", [0, 1, 4])
@pytest.mark.parametrize("steps_of_taker", [0, 5])
def test_any_taker_goes_on_as_the_giver_would(make, step, steps_of_taker):
    giver, taker = make_entries(make), make_entries(make)
    train(giver, step)
    train(taker, steps_of_taker)
    taker.restore(giver.snapshot().clone_on_host())
    assert train(taker, 4) == train(make_entries(make), step + 4)


def test_torchs_own_optimizers_keep_their_usual_state():
    entries = make_entries(torch.optim.AdamW)
    torch.optim.lr_scheduler.StepLR(entries.parts["optimizer"], 2)
    train(entries, 2)
    assert entries.collect()["state"]["optimizer"].keys() == {"state", "param_groups"}


def test_a_state_with_no_extras_keeps_what_the_optimizer_loads_itself():
    class Saving(Counting):
        def state_dict(self):
            return super().state_dict() | {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    giver, taker = make_entries(Saving), make_entries(Saving)
    train(giver, 3)
    del (snapshot := giver.snapshot()).skeleton["state"]["optimizer"][EXTRAS]
    taker.restore(snapshot)
    assert taker.parts["optimizer"].count == 3


def test_what_it_shares_with_the_model_or_the_script_stays_shared():
    mask = torch.ones(2)

    def make(parameters):
        optimizer = Counting(parameters)
        optimizer.shared = [mask, parameters[0].data.view(-1), print]
        return optimizer

    entries = make_entries(make)
    before, saved = entries.parts["optimizer"].shared[:], entries.snapshot().clone_on_host()
    mask.zero_()
    entries.restore(saved)
    assert list(map(id, entries.parts["optimizer"].shared)) == list(map(id, before))
    assert mask.tolist() == [1, 1]


@pytest.mark.parametrize("hooks", ["none", "its own", "shared"])
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_wrapper_calls_a_step_hook_once(hooks, has_scheduler):
    def make(parameters):
        optimizer = Lookahead(parameters)
        for name, value in vars(optimizer.inner).items() if hooks != "none" else ():
            if name.endswith("_hooks"):
                setattr(optimizer, name, value if hooks == "shared" else value.copy())
        if has_scheduler:
            torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return optimizer

    entries, calls = Entries(make_entries(make).parts), []
    entries.parts["optimizer"].register_step_post_hook(lambda *_: calls.append(1))
    train(entries, 2)
    assert len(calls) == 2
