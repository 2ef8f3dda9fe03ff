"""One task's copy of the run's state, or its shard of it, and the way back to the last commit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.errors import ConfigError
from groupcomm.torch.state.entries import Collected
from groupcomm.torch.training.accumulation import Accumulation
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.seeds import seed_generators
from groupcomm.torch.training.shards import Capture, Shards, distribute, entries_of, fill_in
from groupcomm.torch.training.stale_references import OldEntries
from groupcomm.torch.training.state import RunState

Build = Callable[[DeviceMesh], Mapping[str, Any]]


class Replica:
    """Holds what `build` returned.

    A replicated model is its own committed state, once `rollback` has undone a step that failed.
    A sharded model's is in `shards`, and the model is built anew from that.
    """

    def __init__(
        self,
        build: Build,
        init: Callable[[Any], object] | None,
        seed: int,
        rollback: type[Rollback] = Rollback,
    ) -> None:
        self._build, self._init, self._seed, self._make_rollback = build, init, seed, rollback
        self.state: RunState | None = None
        self.accumulation: Accumulation | None = None
        self.rollback: Rollback | None = None
        self.shards: Shards | None = None
        self.outline: list[str] = []  # of the first build
        self._old_entries = OldEntries()
        self.has_state = False
        self.is_spoilt = False  # by a step that did not commit
        self.has_stale_mirror = False
        self.loss_of_state = ""  # why this task has had to give its state up

    def built(self) -> tuple[RunState, Accumulation]:
        """Return the live state and what runs its passes."""
        if not (self.state and self.accumulation):
            raise ConfigError("this task is a spare now, and has no model")
        return self.state, self.accumulation

    def entries(self) -> dict[str, Any]:
        """Return the entries, as the program is to see them."""
        parts = self.built()[0].parts
        self._old_entries.pass_on_writes(parts)
        return parts

    def forward_old_entries(self, *, keeps_values: bool) -> None:
        """After a rebuild, let what the program still holds of earlier entries go on working."""
        self._old_entries.forward(self.state.parts if self.state else {}, keeps_values)

    def build(self, generation: Generation) -> None:
        """Make the state fit the generation. Only a sharded model needs building again."""
        if self.state is None:
            seed_generators(self._seed)
            self.state = RunState(self._build(generation.mesh), generation.mesh, generation.device)
            self.rollback = None if self.state.is_sharded else self._make_rollback(self.state)
            self.outline = self.state.outline()
            self.accumulation = Accumulation(self.state, generation)
        self.built()[1].enter(generation)

    def initialize(self) -> None:
        """Give the state its first values."""
        seed_generators(self._seed)
        self.built()[0].initialize(self._init)

    def drop_sharded_model(self) -> None:
        """Free the memory of a model whose mesh is gone."""
        if self.state and self.state.is_sharded:
            self._old_entries.add(self.entries(), is_current=not self.is_spoilt)
            self.state.dismantle()
            self.built()[1].begin_step([])  # which lets go of the parameters
            self.state = self.accumulation = None
            if self.shards:
                self.shards.free_spare_memory()

    def load_shard(self, skeleton: Collected, parts: list[Tensor]) -> None:
        """Fill a sharded model. Optimizers and dicts adopt the parts."""
        state, entries = self.built()[0], entries_of(skeleton)

        def whole(tensor: Tensor) -> Tensor:
            return distribute(tensor.to(state.device), state.mesh)

        state.apply(
            fill_in(skeleton, lambda i: distribute(parts[i], state.mesh, entries[i]), whole)
        )

    def settle(self, *, exactly: bool) -> None:
        """Between steps, make sure that what this task would pass on is the committed state."""
        if not (self.has_state and self.state):
            return
        if self.shards and not self.is_spoilt:
            self._old_entries.pass_on_writes(self.state.parts)
            self.has_stale_mirror |= self.shards.catch_up(Capture(self.state), exactly=exactly)
        elif self.rollback and self.is_spoilt and self.rollback.is_possible():
            with torch.no_grad():
                self.rollback.restore()
            self.is_spoilt = False
        elif self.rollback and self.is_spoilt:
            self.forget(
                "a step changed an optimizer's state or a large frozen parameter before its "
                "gradients were agreed, and could not be undone"
            )

    def forget(self, reason: str = "") -> None:
        """Give up the state, which this task must then get as a newcomer does."""
        self.has_state = self.is_spoilt = self.has_stale_mirror = False
        self.shards, self.loss_of_state = None, reason
        self.drop_sharded_model()
