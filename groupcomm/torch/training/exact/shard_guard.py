"""Makes the program's work on sharded tensors exact, and refuses what cannot be made so."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.state.intercepting import address_of
from groupcomm.torch.training.replay import list_moments
from groupcomm.torch.training.whole_tensors import (
    as_on_whole_tensors,
    gathers,
    is_local,
    list_leaves,
)


class ShardGuard:
    """Wraps torch's operators. During a step of the optimizers, it follows the shards' memory.

    Unless it `is_in_step`, it gathers nothing, as the main task may be alone in logging a norm.
    """

    def __init__(self, optimizers: Iterable[Optimizer], *, is_in_step: bool) -> None:
        self._is_in_step, self._inexact = is_in_step, None
        self._addresses: set[int | None] = set()  # of the shards, and of what is made from them
        self._hooks = [
            hook
            for each in optimizers
            for hook in (
                each.register_step_pre_hook(self._begin),
                each.register_step_post_hook(self._end),
            )
        ]

    def remove(self) -> None:
        """Take the hooks off the optimizers."""
        while self._hooks:
            self._hooks.pop().remove()

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        tensors = [*parameters, *(each.grad for each in parameters), *list_moments(optimizer)]
        self._name = type(optimizer).__name__
        self._addresses = set(map(address_of, filter(_is_shard, tensors))) - {None, 0}

    def _end(self, *_: Any) -> None:
        self._addresses = set()

    def _is_inexact(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
        is_inexact = gathers(operator, arguments, keywords)
        self._inexact = operator if is_inexact else self._inexact
        written = private.list_written(operator, arguments, keywords) if self._inexact else []
        if any(isinstance(each, nn.Parameter) or _is_shard(each) for each in list_leaves(written)):
            raise ConfigError(
                f"the program calls {self._inexact} on a sharded tensor outside `with step`, where "
                "that is not exact, and then changes such a tensor: do both inside the block"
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


def _is_shard(value: Any) -> bool:
    return isinstance(value, DTensor) and value.placements[-1].is_shard()


def _list_plain(values: list[Any]) -> list[Tensor]:
    return [t for t in list_leaves(values) if isinstance(t, Tensor) and not isinstance(t, DTensor)]
