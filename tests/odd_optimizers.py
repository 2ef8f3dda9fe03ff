"""Optimizers that keep state where their `state_dict` does not look, as many published ones do."""

import time
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.optim import SGD, Adam, Optimizer


class Counting(SGD):
    """It also has attributes that differ between tasks."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.count, self.owner = 0, id(self)

    def step(self):
        assert self.owner == id(self)
        self.count, self.ended = self.count + 1, time.monotonic()
        self.history = [*getattr(self, "history", [1.0]), 0.9**self.count][-2:]
        self.rank = torch.tensor(dist.is_initialized() and dist.get_rank())
        self.param_groups[0]["lr"] = 0.3 * self.history[0] / self.count
        super().step()


class Aliasing(SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state["written"] = state["read"] = torch.zeros_like(parameter)
            state["written"].mul_(0.9).add_(parameter.grad)
            parameter.sub_(0.1 * state["read"])


class Lookahead(Optimizer):
    """It calls no `Optimizer.__init__`, and saves only what it wraps."""

    def __init__(self, parameters):
        self.inner, self.count, self.state = Adam(parameters, 0.05), 0, defaultdict(dict)
        self.param_groups = self.inner.param_groups
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["slow"] = parameter.detach().clone()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for parameter in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            parameter.copy_(self.state[parameter]["slow"].lerp_(parameter, 0.5))


class Wrapping(Optimizer):
    """As SAM does, it saves nothing of what it wraps. That is in a list here."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.wrapped = [Adam(self.param_groups)]

    def step(self):
        self.wrapped[0].step()


ODD_OPTIMIZERS = [Counting, Aliasing, Lookahead, Wrapping]
