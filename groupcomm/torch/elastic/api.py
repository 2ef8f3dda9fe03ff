"""Runs a training loop that tasks can leave and enter between steps."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from groupcomm.config.names import check_count
from groupcomm.errors import ArgumentError, ConfigError, Retired, RootLost
from groupcomm.log import log
from groupcomm.torch import rescue
from groupcomm.torch.backend.process_group import backend_of
from groupcomm.torch.elastic.freezing import DroppedParameters
from groupcomm.torch.elastic.local_sgd import LocalSGD
from groupcomm.torch.elastic.sampler import ElasticSampler
from groupcomm.torch.elastic.step_start import StepStart
from groupcomm.torch.state.checkpoints import Checkpoints
from groupcomm.torch.state.entries import Entries, export
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.storage import Storage


class Elastic:
    """Keeps a model's replicas alike while tasks come and go, in place of the DDP wrapper.

    Call it in place of the model, and loop over `steps` or `batches`.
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
        self._state = Entries({"model": model, **state})
        self._local = [part for part in state.values() if isinstance(part, LocalSGD)]
        self._model, self._wrap = model, wrap or (_bare if self._local else _replicated)
        self._floor = None if min_tasks is None else check_count("min_tasks", min_tasks)
        self._every = check_count("checkpoint_every", checkpoint_every)
        self._checkpoints = (
            None if checkpoints is None else Checkpoints(Storage(checkpoints).open())
        )
        self._parameters = list(model.parameters())
        self._optimizers = [part for part in state.values() if isinstance(part, Optimizer)]
        self._check_that_all_is_averaged()
        self._state.check()
        if not dist.is_initialized():
            dist.init_process_group("groupcomm")
        self._world = backend_of()
        self._world.start_healing()
        self.group = self._world.group
        synced_before = self._world.handle.begin_safe_points()
        self._accumulating = False
        self._ranks_are_fixed = self._world.handle.is_restarted_on_loss
        self._saved_here = False  # at the current safe point
        self._dropped = DroppedParameters(self.group)
        self._unaveraged = False  # the latest forward pass was under `no_sync`
        self._sync()
        if not self._state.under_way:
            self._start_alike(synced_before)
            self._state.under_way = True
        if self._checkpoints:
            self._checkpoints.storage.read_token()
        self._wrap_anew()
        self._world.averaged_by = None
        self._in_step = self._uncounted = False
        self._called = self._stepped = self._averaged = self._dealt_again = False
        for optimizer in (*self._optimizers, *(local.optimizer for local in self._local)):
            optimizer.register_step_post_hook(self._note_optimizer_step)
        for local in self._local:
            local._step_hooks.append(self._note_optimizer_step)
        for optimizer in set(self._optimizers) - {local.optimizer for local in self._local}:
            optimizer.register_step_post_hook(self._note_change)
        self._start: StepStart | None = None  # None while the state is that of a safe point
        self._has_changed = self._waits_late = False
        self._remember_start()
        rescue.watch(self._world.handle, self._write_rescue)

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self._state.step

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Run the model's forward pass through the wrapper."""
        # A wrapper averages only the parameters that were trainable when it was made.
        trainable = self._read_trainable() if torch.is_grad_enabled() else self._trainable
        if trainable != self._trainable and any(trainable):
            self._follow_freezing(trainable)
        self._called = True
        if torch.is_grad_enabled():
            self._unaveraged = self._accumulating
        if not (self._accumulating and hasattr(self._wrapped, "no_sync")):
            return self._wrapped(*inputs, **keywords)
        with self._wrapped.no_sync():  # type: ignore[operator]
            return self._wrapped(*inputs, **keywords)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without averaging them, as DDP's `no_sync` does."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def steps(self, until: int) -> Iterator[int]:
        """Yield the step numbers from `step` up to `until`. Tasks come and go between them."""
        self._end_step()
        while self.step < until:
            self._begin_step()
            yield self.step
            if self.step + self._uncounted >= until:
                self._synchronize()
            self._end_step()

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yield the rest of the epoch's batches, one for each step, and then begin the next."""
        sampler = loader.batch_sampler
        if not isinstance(sampler, ElasticSampler) or sampler not in self._samplers():
            raise ArgumentError(
                "the loader's batch_sampler must be an ElasticSampler that Elastic was given"
            )
        if not loader.in_order:
            raise ArgumentError("the loader must keep its batches in order")
        self._end_step()
        while sampler._has_more(self.group.size):
            version, members = self.group.version, self.group.members
            sampler._seat = self.group.rank, self.group.size
            for batch in loader:
                counts = sampler._deal(members, self.group.task)
                self._begin_step()
                with self._weighted(counts):
                    yield batch
                if not sampler._has_more(self.group.size):
                    self._synchronize()
                if self._end_step() or self.group.version != version:
                    break  # what the loader has read ahead was dealt for other members
        sampler._seat = None
        sampler._begin(sampler.epoch + 1)

    def save(self) -> None:
        """Write a checkpoint now. Every member calls this, first or last in a step, or after.

        A task that has retired writes one by itself.
        """
        if self._checkpoints is None:
            raise ConfigError("Elastic was given no folder for checkpoints")
        if self._stepped or self._world.averaged_by is not None:
            self._count_step()
        checkpoints, start, state = self._checkpoints, self._start, self._state
        if self._stepped and self._averaged:  # the script says that the step is whole
            self._start = None
        late = rescue.take_late_calls()
        try:
            if isinstance(self._world.handle.ended, Retired):
                problem = checkpoints.save_alone(self.group.task, self.step, state.snapshot())
            else:
                problem = checkpoints.save_together(self.group, self.step, state.snapshot)
        finally:
            self._start, self._waits_late = start, self._waits_late or late
        if problem:
            raise ConfigError(problem)

    def _synchronize(self) -> None:
        for optimizer in self._local:
            optimizer.synchronize()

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

    def _begin_step(self) -> None:
        self._in_step = self._uncounted = True
        self._called = self._stepped = self._averaged = self._dealt_again = False

    def _read_trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _follow_freezing(self, trainable: list[bool]) -> None:
        if not self._local:
            flags = zip(self._parameters, self._trainable, trainable, strict=True)
            self._dropped.update({p: not now for p, before, now in flags if before != now})
            if self._unaveraged:
                self._dropped.average()
        self._wrap_anew()

    def _note_optimizer_step(self, *_: object) -> None:
        self._stepped = True

    def _note_change(self, *_: object) -> None:
        self._has_changed = True
        rescue.note_change()

    def _remember_start(self) -> None:
        self._has_changed = False
        if self._checkpoints:
            watched = [] if self._local else self._parameters
            self._start = StepStart(self._state, watched, self._waits_late)

    def _count_step(self) -> None:
        self._state.step += self._uncounted
        self._uncounted = False
        contributors, self._world.averaged_by = self._world.averaged_by, None
        if contributors is not None:
            self._averaged = True
            for sampler in self._samplers():
                self._dealt_again |= sampler._settle(contributors)

    def _end_step(self) -> bool:
        """Count the step, and reach a safe point if it can be one. True if examples come again."""
        if not self._in_step:
            return False
        self._in_step = False
        self._count_step()
        if self._stepped and not (self._called or self._averaged or self._local):
            raise ConfigError("this step never called the Elastic in the model's place")
        # Otherwise the replicas hold work that is not averaged or not applied, and no state has it.
        if self._averaged and (self._stepped or not self._optimizers):
            self._reach_safe_point()
        return self._dealt_again

    def _write_rescue(self) -> str | None:
        """Save what a checkpoint at the last safe point would have held."""
        if not self._checkpoints:
            raise rescue.CannotRescue("Elastic has no `checkpoints`")
        state, start = self._state, self._start
        is_averaged = (self._in_step and self._averaged) or self._world.averaged_by is not None
        has_stepped = self._has_changed or (
            is_averaged and bool(self._local or not self._optimizers)
        )

        def recall() -> Snapshot:
            return start.recall(has_stepped=has_stepped) if start else state.snapshot()

        step = state.settled if start else self.step
        return self._checkpoints.rescue(step, recall) if step else None

    def _save_once(self) -> str:
        """Write this safe point's checkpoint, unless that is done. Returns what went wrong."""
        if not self._checkpoints or self._saved_here:
            return ""
        problem = self._checkpoints.save_together(self.group, self.step, self._state.snapshot)
        self._saved_here = not problem
        return problem

    def _is_anyone_retiring(self) -> bool:
        return bool(
            self.group.allreduce(np.array([bool(self.group.topology_changes().left)]), "or")
        )

    def _reach_safe_point(self) -> None:
        state, self._saved_here, self._start = self._state, False, None
        self._waits_late |= rescue.take_late_calls()
        self._dropped.clear()
        due = self.step // self._every > state.settled // self._every
        # With fixed ranks, the first task that retires ends the attempt for all.
        fragile = self._ranks_are_fixed and self._checkpoints is not None
        if (due or (fragile and self._is_anyone_retiring())) and (problem := self._save_once()):
            log.warning(problem)
        state.settled, version = self.step, self.group.version
        state.check()
        try:
            self._sync()
        except Retired:
            if fragile and not self._saved_here:  # its notice came just after the vote
                self.save()
            raise
        if self.group.version != version:
            # A wrapper rearranges its buckets as it ages, so all must be as new as a newcomer's.
            self._wrap_anew()
        self._remember_start()

    def _sync(self) -> None:
        """Admit and release tasks. If all are retiring, write a checkpoint before they go."""
        handle, state = self._world.handle, self._state
        shared = {"state": state, "trainable": self._read_trainable()}
        synced, all_retiring = handle.sync(shared, self._floor)
        trainable = synced["trainable"]
        if trainable is not shared["trainable"] and state.under_way:
            # A newcomer must freeze what the members have frozen since they began.
            for parameter, flag in zip(self._parameters, trainable, strict=True):
                parameter.requires_grad_(flag)
        if not all_retiring:
            return
        if not self._checkpoints:
            log.warning(f"all tasks retire at step {self.step}, and Elastic has no `checkpoints`")
        elif state.under_way and (problem := self._save_once()):
            raise ConfigError(problem)
        self.group.sync(shared)
        retired = Retired(handle.exit_code)  # the driver is away
        handle.abandon(retired)
        raise retired

    def _wrap_anew(self) -> None:
        self._wrapped = self._model  # the old wrapper must let go of the parameters first
        self._wrapped = self._wrap(self._model)
        self._trainable = self._read_trainable()

    def _start_alike(self, synced_before: bool) -> None:
        """Load the newest checkpoint. With none, copy rank 0's state unless `sync` has done so."""
        newest, checkpoints = None, self._checkpoints
        if checkpoints:
            checkpoints.storage.renew_token()
            newest = checkpoints.newest()
        while True:
            standings = self.group.allgather((newest[0] if newest else -1, synced_before))
            steps, stale = zip(*standings, strict=True)
            if max(steps) < 0 and not any(stale):
                return
            source, own = self.group.members[steps.index(max(steps))], None
            if source == self.group.task and checkpoints and newest:
                own = export(checkpoints.read(newest[1], self._state))
            elif source == self.group.task:
                own = export(self._state.snapshot())
            try:
                self._state.load_state_dict(self.group.broadcast(own, root=source))
            except RootLost:
                continue
            return

    def _check_that_all_is_averaged(self) -> None:
        if any(local._process_group not in (None, dist.group.WORLD) for local in self._local):
            raise ArgumentError("inside Elastic, local SGD must average over the whole world")
        trained = {p for each in self._optimizers for g in each.param_groups for p in g["params"]}
        if self._wrap is _replicated and not trained <= set(self._parameters):
            raise ArgumentError(
                "an optimizer has parameters that are not the model's, and only the model's are "
                "averaged: make them part of the model"
            )


def _bare(model: nn.Module) -> nn.Module:
    return model


def _replicated(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model, init_sync=False)
