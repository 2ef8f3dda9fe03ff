"""Keeps a newcomer's state safe from the hooks that it runs on its way to the members' step."""

from collections.abc import Iterable
from typing import Any

import torch

from groupcomm.torch.training.tensors import map_tensors


class Arrival:
    """The members have run those hooks already, so the state that came has their effect in it."""

    def __init__(self, model: torch.nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor in (*model.parameters(), *model.buffers()):
            self._keep(tensor)
        self._entries: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        for optimizer in optimizers:
            self._entries.append((optimizer.state, map_tensors({**optimizer.state}, self._keep)))
            for group in optimizer.param_groups:
                options = {key: value for key, value in group.items() if key != "params"}
                self._entries.append((group, map_tensors(options, self._keep)))

    def _keep(self, tensor: torch.Tensor, _: str = "") -> torch.Tensor:
        self._copies.append((tensor, tensor.detach().to("cpu", copy=True)))
        return tensor

    def restore(self) -> None:
        """Undo what has changed since."""
        for tensor, saved in self._copies:
            tensor.detach().copy_(saved)
        for entries, saved_entries in self._entries:
            entries.update(saved_entries)
