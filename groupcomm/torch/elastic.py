"""A training loop that tasks can leave and enter between steps."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from groupcomm.core.names import check_count
from groupcomm.errors import ArgumentError, ConfigError, RootLost
from groupcomm.log import log
from groupcomm.torch.checkpoints import Checkpoints
from groupcomm.torch.local_sgd import LocalSGD
from groupcomm.torch.process_group import backend_of
from groupcomm.torch.sampler import ElasticSampler
from groupcomm.torch.training_state import TrainingState


class Elastic:
    """Call it in place of the model, and loop over `steps` or `batches`.

    `model` and everything in `state` (an optimizer, a scheduler, a sampler, a dict) go to
    newcomers and into checkpoints. `wrap` makes the DDP wrapper, anew whenever tasks arrive.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
        min_tasks: int | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        **state: Any,
    ) -> None:
        if isinstance(model, DistributedDataParallel):
            raise ArgumentError("give Elastic the bare model, which it wraps; see `wrap`")
        self._state = TrainingState({"model": model, **state})
        self._local = [part for part in state.values() if isinstance(part, LocalSGD)]
        self._model, self._wrap = model, wrap or (_bare if self._local else _replicated)
        self._floor = None if min_tasks is None else check_count("min_tasks", min_tasks)
        self._every = check_count("checkpoint_every", checkpoint_every)
        self._checkpoints = None if checkpoints is None else Checkpoints(checkpoints)
        if not dist.is_initialized():
            dist.init_process_group("groupcomm")
        self._world = backend_of()
        self.group = self._world.group
        self.group.sync(self._state, wait_for=self._floor)
        if not self._state.under_way:
            self._resume()
            self._state.under_way = True
        self._wrapped = self._wrap(model)
        self._world.averaged_by = None
        self._in_step = False

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._state.step

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self._wrapped(*inputs, **keywords)

    def no_sync(self) -> AbstractContextManager[Any]:
        """As DDP's, for accumulating gradients."""
        return getattr(self._wrapped, "no_sync", nullcontext)()

    def steps(self, until: int) -> Iterator[int]:
        """The step numbers from `step` up to `until`."""
        self._end_step()
        while self.step < until:
            self._in_step = True
            yield self.step
            self._end_step()

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """The rest of the sampler's epoch, a step for each batch. Then its next epoch begins."""
        sampler = loader.batch_sampler
        if not isinstance(sampler, ElasticSampler) or sampler not in self._samplers():
            raise ArgumentError(
                "the loader's batch_sampler must be an ElasticSampler that Elastic was given"
            )
        if not loader.in_order:
            raise ArgumentError("the loader must keep its batches in order")
        self._end_step()
        while sampler._remaining():
            version, members = self.group.version, self.group.members
            sampler._seat = self.group.rank, self.group.size
            for batch in loader:
                counts = sampler._deal(members, self.group.task)
                self._in_step = True
                with self._weighted(counts):
                    yield batch
                if not sampler._remaining():
                    for optimizer in self._local:
                        optimizer.synchronize()
                if self._end_step() or self.group.version != version:
                    break  # what the loader has read ahead was dealt for other members
        sampler._seat = None
        sampler._begin(sampler.epoch + 1)

    def save(self) -> None:
        """Write a checkpoint now. Every member calls this, between steps."""
        if self._checkpoints is None:
            raise ConfigError("Elastic was given no folder for checkpoints")
        # The call also shows that this task is still a member, so its step is the group's.
        folders = self.group.allgather(self._checkpoints.identity)
        if folders.index(self._checkpoints.identity) == self.group.rank:
            try:
                self._checkpoints.save(self.step, self._state.state_dict().data)
            except OSError as error:
                log.warning(f"could not save the checkpoint of step {self.step}: {error}")

    def _samplers(self) -> list[ElasticSampler]:
        return [part for part in self._state.parts.values() if isinstance(part, ElasticSampler)]

    def _weighted(self, counts: dict[str, int]) -> ExitStack:
        """With uneven batches, scale each task's gradient so that every example weighs the same."""
        hooks, accumulating = ExitStack(), self._state.settled < self.step
        if len(set(counts.values())) > 1:
            mean = sum(counts.values()) / len(counts)
            factor = counts[self.group.task] / mean
            if not accumulating:
                self._world.gradient_scales.update((name, n / mean) for name, n in counts.items())
                hooks.callback(self._world.gradient_scales.clear)
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(lambda grad: grad * factor))  # type: ignore[no-untyped-call]
        return hooks

    def _end_step(self) -> bool:
        """True if examples must be dealt again."""
        if not self._in_step:
            return False
        self._in_step = False
        self._state.step += 1
        contributors, self._world.averaged_by = self._world.averaged_by, None
        if contributors is None:
            return False  # the replicas hold work that is not averaged yet, and no state has it
        dealt_again = [sampler._settle(contributors) for sampler in self._samplers()]
        if self._checkpoints and self.step // self._every > self._state.settled // self._every:
            self.save()
        self._state.settled = self.step
        version = self.group.version
        self.group.sync(self._state, wait_for=self._floor)
        if self.group.version != version:
            # A wrapper rearranges its buckets as it ages, so all must be as new as a newcomer's.
            del self._wrapped
            self._wrapped = self._wrap(self._model)
        return any(dealt_again)

    def _resume(self) -> None:
        newest = self._checkpoints.newest() if self._checkpoints else None
        while True:
            steps = self.group.allgather(newest[0] if newest else -1)
            if max(steps) < 0:
                return
            source = self.group.members[steps.index(max(steps))]
            own = np.fromfile(newest[1], np.uint8) if newest and source == self.group.task else None
            try:
                self._state.load_state_dict(self.group.broadcast(own, root=source))
            except RootLost:
                continue
            return


def _bare(model: nn.Module) -> nn.Module:
    return model


def _replicated(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model, init_sync=False)
