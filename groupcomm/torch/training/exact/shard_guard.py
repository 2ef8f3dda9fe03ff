"""Makes the program's work on sharded tensors exact, and refuses what cannot be made so."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.state.intercepting import address_of
from groupcomm.torch.state.sharding import is_shard
from groupcomm.torch.training.contents import list_moments
from groupcomm.torch.training.replay import list_large
from groupcomm.torch.training.state import RunState
from groupcomm.torch.training.whole_tensors import (
    as_on_whole_tensors,
    gathers,
    is_local,
    list_leaves,
)


class ShardGuard:
    """Wraps torch's operators. During a step of the optimizers, it follows the shards' memory."""

    def __init__(self, state: RunState) -> None:
        self._state, self._mode = state, private.AroundOperators(self)
        self._addresses: set[int | None] = set()  # of the shards, and of what is made from them
        self._hooks = [
            each.register_step_pre_hook(self._begin) for each in state.optimizers.values()
        ]
        self._hooks += [
            each.register_step_post_hook(self._end) for each in state.optimizers.values()
        ]

    def start(self, *, is_in_step: bool) -> None:
        """Outside the step it gathers nothing, as the main task may be alone in logging a norm."""
        self._is_in_step, self._inexact = is_in_step, None
        self._mode.remove()
        self._mode.add()

    def stop(self) -> None:
        """Undo `start`."""
        self._mode.remove()

    def release(self) -> None:
        """Take the hooks off the optimizers too."""
        self.stop()
        while self._hooks:
            self._hooks.pop().remove()

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        tensors = [*parameters, *(each.grad for each in parameters), *list_moments(optimizer)]
        self._name = type(optimizer).__name__
        self._addresses = set(map(address_of, filter(is_shard, tensors))) - {None, 0}

    def _end(self, *_: Any) -> None:
        self._addresses = set()

    def _is_inexact(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
        is_inexact = gathers(operator, arguments, keywords)
        self._inexact = operator if is_inexact else self._inexact
        is_used = self._inexact and operator is not torch.ops.aten.zero_.default
        written = private.list_written(operator, arguments, keywords) if is_used else []
        targets = {address_of(each) for each in list_leaves(written) if isinstance(each, Tensor)}
        state = (
            itertools.chain(self._state.parameters(), *list_large(self._state)) if targets else ()
        )
        if not (targets - {None, 0}).isdisjoint(map(address_of, state)):
            raise ConfigError(
                f"the program calls {self._inexact} on a sharded tensor outside `with step`, where "
                "that is not exact, and then changes a weight or a moment: do both inside the block"
            )
        return is_inexact

    def __call__(self, operator: Any, *arguments: Any, **keywords: Any) -> Any:
        plain = _list_plain([*arguments, *keywords.values()]) if self._addresses else []
        shard = next((each for each in plain if address_of(each) in self._addresses), None)
        if shard is not None and not is_local(operator, shard, keywords):
            raise ConfigError(
                f"{self._name} calls {operator} on its own shard, so the bits would depend on the "
                "number of tasks: use an optimizer that works on the DTensors, without to_local()"
            )
        if not self._is_in_step and self._is_inexact(operator, arguments, keywords):
            return operator(*arguments, **keywords)
        result = as_on_whole_tensors(operator, *arguments, **keywords)
        if self._addresses:
            given = set(map(address_of, plain)) if shard is None else set()
            made = set(map(address_of, _list_plain([result]))) - given - {None, 0}
            # Memory that a temporary has had may come again for another tensor.
            (self._addresses.difference_update if shard is None else self._addresses.update)(made)
        return result


def _list_plain(values: list[Any]) -> list[Tensor]:
    return [t for t in list_leaves(values) if isinstance(t, Tensor) and not isinstance(t, DTensor)]
