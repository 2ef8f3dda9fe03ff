"""Optimizers that keep state where their `state_dict` does not look, as many published ones do."""

import time
from collections import Counter, defaultdict, deque

import numpy as np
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
        vars(self).setdefault("history", deque([np.ones(1)], maxlen=2)).append(np.full(1, 0.9))
        vars(self).setdefault("seen", Counter())[1] += 1
        self.rank = torch.tensor(dist.is_initialized() and dist.get_rank())
        self.param_groups[0]["lr"] = 0.6 * sum(self.history).item() / (self.count + self.seen[1])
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


class ById(SGD):
    """It saves one dict itself, which goes by addresses."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.momenta, self.counts = {}, {}

    def state_dict(self):
        return super().state_dict() | {"counts": list(self.counts.values())}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.counts = dict(zip(map(id, self.param_groups), state["counts"], strict=False))

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        count = self.counts[id(group)] = self.counts.get(id(group), 0) + 1
        for parameter in group["params"]:
            momentum = self.momenta.setdefault(id(parameter), torch.zeros_like(parameter))
            parameter.sub_(momentum.lerp_(parameter.grad, 0.5), alpha=0.1 / count)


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


ODD_OPTIMIZERS = [Counting, Aliasing, ById, Lookahead, Wrapping]
