"""Keeps a framework's training loop alike on all tasks, as they come and go between its steps."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from groupcomm.errors import ArgumentError, CollectiveMismatch, GroupShutdown, Retired
from groupcomm.log import log
from groupcomm.torch import rescue
from groupcomm.torch.devices import choose_backend
from groupcomm.torch.frameworks.arrival import Arrival
from groupcomm.torch.frameworks.job import TrainerJob
from groupcomm.torch.frameworks.orders import depends_only_on_epoch, draw_epoch, get_draws
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Place, deal
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.training.coordination import RunCoordinator
from groupcomm.torch.training.generation import make_default
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import Intent

_ENDLESS = 2**31 - 1  # the framework decides when to stop, and when a checkpoint is due


class Framework(Protocol):
    """What a framework keeps beside its model and its optimizers."""

    def state_dict(self) -> dict[str, Any]:
        """Return all that a newcomer needs to go on from the start of the next step."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a member's `state_dict`."""

    def save_for_preemption(self) -> None:
        """Write a checkpoint. This is called on the main task only."""

    def count_steps(self) -> int:
        """Return the number of steps that are done."""

    def write_rescue(self) -> Path | str | None:
        """Write a rescue checkpoint of those steps, unless there is one, and return its path."""


class Loop:
    """One call of `train` or `fit`. `batches` is how many a virtual rank has in a step."""

    def __init__(
        self,
        job: TrainerJob,
        framework: Framework,
        parts: dict[str, Any],
        *,
        batches: int,
        examples: int,
        seed: int,
        device: torch.device,
        backend: str | None,
    ) -> None:
        self.job, self.ranks, self.seed = job, job.starting_size, seed
        self._draws = {"first": get_draws()}  # as the script has left them, for the samplers
        self._next_draws: Any = None
        self._next_epoch = 0
        self._checksum = 0
        self._has_batch_norm = any(
            getattr(module, "track_running_stats", False) for module in parts["model"].modules()
        )
        job.runs += 1
        backend = choose_backend(backend, device)
        shape = batches * self.ranks, 1, examples, False
        settings = TrainingSettings(*shape, seed % 2**63, backend, None, None, _ENDLESS)
        entries = parts | {"framework": framework, "draws": self._draws}
        replica = Replica(lambda _: entries, None, settings.seed % 2**32, device, only_buffers=True)
        self._run = Run(settings, replica)
        # A newcomer's script is at its first run, and cannot be moved on to a later one.
        self._coordinator = RunCoordinator(self._run, None, self._save, admits=job.runs == 1)
        self._coordinator.until = _ENDLESS
        self._parts, self._framework = parts, framework
        self._number = self._transactions = 0  # the latest step, and how often it was begun
        self._has_stepped = False
        optimizers = (part for part in parts.values() if isinstance(part, torch.optim.Optimizer))
        self._hooks = [each.register_step_post_hook(self._note_step) for each in optimizers]
        self._arrival: Arrival | None = None
        self.is_newcomer = self.has_begun = False  # each changes at this task's first step

    def start(self) -> None:
        """Join the other tasks, and get the state: rank 0's, or the run's if it is under way."""
        run = self._run
        try:
            self.job.join()
        except GroupShutdown as error:
            log.warning(f"{error}, so there is nothing left to train, and it exits")
            raise Retired(0) from None
        run.join()
        self.is_newcomer, run.job.skips_call = run.is_behind, None
        self._prepare(Intent.STEP if self.is_newcomer else Intent.START)
        if self.is_newcomer:
            self.job.mark_behind()
            optimizers = (part for name, part in self._parts.items() if name != "model")
            self._arrival = Arrival(self._parts["model"], optimizers)

    def _prepare(self, intent: Intent) -> None:
        with self._run.leaving_on_error():
            self._run.handle.check_open()
            self._coordinator.prepare(intent)
        make_default(self._run.job)
        self.job.update_rank()

    def _save(self) -> None:
        self.job.mark_synchronized()
        self.job.broadcast_from_main(self._framework.save_for_preemption)

    def before_step(self, number: int) -> None:
        """Let tasks come and go. The framework's state must be that between two steps."""
        progress, has_begun, self.has_begun = self._run.progress, self.has_begun, True
        self._number, self._transactions, self._has_stepped = number, 0, False
        if not has_begun:
            rescue.watch(self._run.handle, self._write_rescue)
        if self._arrival:
            self._arrival.restore()
            self.is_newcomer, self._arrival = False, None
            self.job.mark_synchronized()
            return
        saved = progress.saved if has_begun else number
        self._run.progress = progress._replace(step=number, saved=saved)
        self._close_to_newcomers_if_unsendable()
        self._prepare(Intent.STEP)

    def _close_to_newcomers_if_unsendable(self) -> None:
        """The framework's own checkpoints may hold any object, so the run itself can go on."""
        try:
            self._run.replica.built()[0].check_new_optimizer_states()
        except ArgumentError as error:
            self._coordinator.admits = False
            if self.job.is_main:
                log.warning(f"this run will admit no newcomers, because {error}")

    def orders(self, loaders: Sequence[Any], epoch: int, set_epoch: Callable[[int], None]) -> Any:
        """Return each loader's `Order`. Skipped epochs are drawn too, where that matters."""
        draws = self._next_draws or self._draws["first"]
        first = epoch if all(map(depends_only_on_epoch, loaders)) else min(self._next_epoch, epoch)
        for number in range(first, epoch + 1):
            set_epoch(number)
            orders = draw_epoch(loaders, draws)
            draws = orders[-1].draws_after
        self._next_draws, self._next_epoch = draws, epoch + 1
        self._checksum = zlib.crc32(repr([order.of(0)[:8] for order in orders]).encode())
        return orders

    def share(self, places: list[Place], *, spread: bool) -> list[Place]:
        """Return those of a step's batches that fall to this task, as the tasks are now."""
        generation = self._run.active()
        spread = spread and not self._has_batch_norm
        return deal(places, generation.rank, generation.size, spread=spread)

    def attempts(self, places: list[Place], *, spread: bool) -> Iterator[FrameworkStep]:
        """Yield the step until it has committed. Then the gradients are alike on all tasks."""
        self._transactions += 1
        while True:
            step = FrameworkStep(self._run, places, self.share(places, spread=spread), self.ranks)
            yield step
            if step.transaction.stands:
                return self.job.update_rank()
            self._prepare(Intent.REPEAT)

    def agree(self, step: FrameworkStep, results: dict[Place, Any]) -> dict[Place, Any]:
        """End an attempt, given what this task's batches gave. Return what all batches gave."""
        news = step.end((self._checksum, list(results.items())))
        if len({checksum for checksum, _ in news}) > 1:
            raise CollectiveMismatch(
                "the tasks' samplers give different orders, so some examples would be read twice "
                "and others never: seed the sampler's own generator alike on all tasks",
                {},
            )
        everything = {Place(*place): result for _, pairs in news for place, result in pairs}
        return dict(sorted(everything.items()))

    def end(self) -> None:
        """Find out who is left to log and to save."""
        self.job.gather(None)

    def release(self) -> None:
        """Let go of the script's objects, however the run has ended."""
        rescue.stop_watching()
        for hook in self._hooks:
            hook.remove()
        self._run.release()

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _write_rescue(self) -> Path | str | None:
        if not (steps := self._framework.count_steps()):
            return None
        is_in_step = steps == self._number and self._transactions > 0
        if is_in_step and (self._has_stepped or self._transactions > 1):
            raise rescue.CannotRescue(f"its optimizer is in the middle of step {steps + 1}")
        rollback, now = self._run.replica.rollback, Rollback(self._run.replica.built()[0], True)
        now.save()
        try:
            if is_in_step and rollback:
                rollback.restore()
            with self.job.alone(), shadowed(self.job, rank=0, local_rank=0, step=None):
                return self._framework.write_rescue()
        finally:
            now.restore()
