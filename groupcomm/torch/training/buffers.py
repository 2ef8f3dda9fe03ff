"""Gives all tasks one task's buffers after a step's batches, but for those that have a rule.

In a `Training` these are constants and caches. A framework has no rules, as DDP has none.
"""

import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from groupcomm.torch.state.tensors import as_bytes
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.state import RunState

Outline = list[tuple[str, tuple[int, ...], str]]  # each buffer's path, shape and type


class BufferSharing:
    """The buffers are sent in the forms that they had in the step before, ahead of the vote."""

    def __init__(self, state: RunState, generation: Generation) -> None:
        self._state, self._generation = state, generation
        self._outline: Outline = []
        self._own: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}

    def send(self, ruled: Collection[str], source: int) -> Outline | None:
        """Broadcast them. If their forms have changed, the source returns the new ones instead."""
        self._source, self._is_source = source, source == self._generation.rank
        self._all = self._state.buffers() if self._generation.size > 1 else {}
        self._own = {path: each for path, each in self._all.items() if path not in ruled}
        outline = _outline_of(self._own) if self._is_source else self._outline
        self._broadcast(has_values=outline == self._outline)
        return None if outline == self._outline else outline

    def take(self, outline: Outline | None) -> None:
        """Set the buffers, given what `send` has returned on the source."""
        if outline is not None:
            self._outline = outline
            self._broadcast(has_values=True)
        own, values, self._own, self._values = self._own, self._values, {}, {}
        everything, self._all = self._all.items(), {}
        if not self._is_source and (own or values):
            kept = {p: each for p, each in everything if p not in own or isinstance(each, DTensor)}
            self._state.set_buffers(kept | values)

    def _broadcast(self, *, has_values: bool) -> None:
        generation, self._values = self._generation, {}
        if not self._outline:
            return
        forms = [(path, shape, getattr(torch, dtype)) for path, shape, dtype in self._outline]
        forms.sort(key=lambda form: -form[2].itemsize)  # so that each part is aligned
        lengths = [math.prod(shape) * dtype.itemsize for _, shape, dtype in forms]
        flat = torch.empty(sum(lengths), dtype=torch.uint8, device=generation.device)
        if self._is_source and has_values:
            torch.cat([as_bytes(self._own[path]).to(flat.device) for path, *_ in forms], out=flat)
        if len(flat):
            dist.broadcast(flat, group_src=self._source, group=generation.data)
        if not self._is_source:
            parts = zip(forms, flat.split_with_sizes(lengths), strict=True)
            self._values = {path: p.view(dtype).view(shape) for (path, shape, dtype), p in parts}


def _outline_of(buffers: dict[str, Tensor]) -> Outline:
    plain = ((path, each) for path, each in buffers.items() if not isinstance(each, DTensor))
    return [(path, tuple(b.shape), str(b.dtype).removeprefix("torch.")) for path, b in plain]
