"""Keeps a framework's training loop alike on all tasks, as they come and go between its steps."""

import contextlib
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import fsspec
import torch

from groupcomm.errors import ArgumentError, CollectiveMismatch, GroupShutdown, OutOfGroup, Retired
from groupcomm.log import log
from groupcomm.torch import rescue
from groupcomm.torch.devices import choose_backend, failed_devices
from groupcomm.torch.frameworks.arrival import Arrival
from groupcomm.torch.frameworks.job import TrainerJob
from groupcomm.torch.frameworks.orders import depends_only_on_epoch, draw_epoch
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Place, deal
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.private import buffers_of
from groupcomm.torch.state.checkpoints import explain_failure
from groupcomm.torch.training.coordination import RunCoordinator
from groupcomm.torch.training.dealing import Usual
from groupcomm.torch.training.exact import platform
from groupcomm.torch.training.generation import make_default
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.seeds import get_draws
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import Intent

_EVALUATION_SECONDS = 5.0  # after a notice, so that a short one ends with the usual checkpoint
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

    def write_rescue(self, *, is_final: bool) -> Path | str | None:
        """Write a checkpoint of those steps, unless there is one, and return its path.

        It deletes no other. One that `is_final` ends the run.
        """

    def may_skip_evaluation(self) -> bool:
        """Return whether a run that resumes in an evaluation gets the same weights."""

    def list_examples(self, place: Place) -> list[Any]:
        """Return the indices of a batch's examples."""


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
        has_scaler: bool,
        timeout: float | None = None,
    ) -> None:
        self._has_scaler, self._timeout = has_scaler, timeout
        self.job, self.ranks, self.seed = job, job.starting_size, seed
        self._draws = {"first": get_draws()}  # as the script has left them, for the samplers
        self._next_draws: Any = None
        self._next_epoch = 0
        self._checksum = 0
        is_exact, model = platform.is_asked_for(), parts["model"]
        # These are written by rank 0's batches in turn, so one task must have all of those.
        self._has_running_buffers = any(
            getattr(module, "track_running_stats", False) or (is_exact and buffers_of(module))
            for module in model.modules()
        )
        job.runs += 1
        backend = choose_backend(backend, device)
        shape = batches * self.ranks, 1, examples, False
        settings = TrainingSettings(
            *shape, seed % 2**63, backend, None, None, _ENDLESS, exact=is_exact
        )
        entries = parts | {"framework": framework, "draws": self._draws}
        replica = Replica(lambda _: entries, None, settings.seed % 2**32, device, None, is_exact)
        self._run = Run(settings, replica)
        # A newcomer's script is at its first run, and cannot be moved on to a later one.
        self._coordinator = RunCoordinator(self._run, None, self._save, admits=job.runs == 1)
        self._coordinator.until = _ENDLESS
        self._framework = framework
        self._number = self._transactions = 0  # the latest step, and how often it was begun
        self._has_stepped = False
        self._noticed_at = math.inf  # when an evaluation first saw that all tasks retire
        optimizers = (part for part in parts.values() if isinstance(part, torch.optim.Optimizer))
        self._hooks = [each.register_step_post_hook(self._note_step) for each in optimizers]
        self._arrival: Arrival | None = None
        self._places: list[Place] = []
        self._latest: FrameworkStep | None = None
        self._is_preparing = False
        self._precaution: Path | str | None = None  # a rescue, until the step that it is for stands
        self._run.list_examples = lambda _, batch: framework.list_examples(self._places[batch])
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
        if self._timeout:
            run.handle.set_timeout(max(self._timeout, run.watchdog.least_timeout))
        rescue.watch(run.handle, self._write_rescue)
        self.is_newcomer, run.job.skips_call = run.is_behind, None
        self._prepare(Intent.STEP if self.is_newcomer else Intent.START)
        if self.is_newcomer:
            self.job.mark_behind()
            self._arrival = Arrival(run.replica.built()[0])
        run.replica.built()[1].has_scaler, run.is_in_loop = self._has_scaler, True
        self.job.in_evaluation = self.retire_if_noticed

    def _prepare(self, intent: Intent) -> None:
        with self._run.leaving_on_error(), shadowed(self, _is_preparing=True):
            self._run.handle.check_open()
            self._coordinator.prepare(intent)
        make_default(self._run.job)
        self.job.update_rank()

    def _save(self) -> str:
        """Return what has gone wrong, if anything has."""
        self.job.mark_synchronized()
        if not self._is_in_step:
            self.job.broadcast_from_main(self._framework.save_for_preemption)
            return ""
        return self.job.broadcast_from_main(self._save_in_step) or ""

    def _save_in_step(self) -> str:
        run, trial = self._run, self._run.progress.trial
        # After one loss, most likely the batch is not to blame.
        is_final = bool(trial.verdict or trial.deaths > 1 or run.stop or run.own_error)
        try:
            path = self._write_rescue(is_final=is_final)
        except Exception as error:
            return explain_failure(run.group.task, self._number, error)
        self._precaution = None if is_final or run.group.size > 1 else path
        return ""

    @property
    def _is_in_step(self) -> bool:
        return self._transactions > 0 and self._framework.count_steps() == self._number

    @property
    def has_failed(self) -> bool:
        """Whether a batch of this step has raised on this task."""
        return self._run.own_error is not None

    def before_checkpoint(self) -> None:
        """Compare the tasks' weights, which must be finite too. All tasks call this."""
        if self.job.is_synchronized and not (self._is_preparing or self._run.replica.is_in_step):
            self._prepare(Intent.CHECKPOINT)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Surround the reading of a step's data, so that the step's limit applies to it."""
        if self._run.replica.is_in_step:
            yield
            return
        self._run.watchdog.begin_step()
        try:
            yield
        finally:
            self._run.watchdog.end_step()

    def before_step(self, number: int) -> None:
        """Let tasks come and go. The framework's state must be that between two steps."""
        progress, has_begun, self.has_begun = self._run.progress, self.has_begun, True
        self._number, self._transactions, self._has_stepped = number, 0, False
        if self._latest:
            self._latest.checks.remove_guards()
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

    def _usual(self, places: list[Place], spread: bool) -> Usual:
        self._run.may_balance = spread = spread and not self._has_running_buffers
        numbers = {place: number for number, place in enumerate(places)}
        return lambda _, *worker: [numbers[each] for each in deal(places, *worker, spread=spread)]

    def share(self, places: list[Place], *, spread: bool, as_usual: bool = False) -> list[Place]:
        """Return those of a step's batches that fall to this task, as the tasks are now.

        With `as_usual`, the step is a later one than the next.
        """
        usual, dealing = self._usual(places, spread), self._run.deal(as_usual=as_usual)
        return [places[n] for n in dealing.share(range(len(places)), self._run.group.task, usual)]

    def attempts(self, places: list[Place], *, spread: bool) -> Iterator[FrameworkStep]:
        """Yield the step until it has committed. Then the gradients are alike on all tasks."""
        self._transactions, self._places = self._transactions + 1, places
        while True:
            usual = self._usual(places, spread)
            self._latest = step = FrameworkStep(
                self._run, places, usual, self.ranks, has_hooks=not spread
            )
            yield step
            if step.transaction.stands:
                self._remove_precaution()
                return self.job.update_rank()
            self._prepare(Intent.REPEAT)

    def _remove_precaution(self) -> None:
        if self._precaution:
            files, path = fsspec.url_to_fs(str(self._precaution))
            files.rm(path, recursive=True)
            self._run.progress = self._run.progress._replace(saved=0)
        self._precaution = None

    def guard_optimizers(self) -> None:
        """Stop the run if an optimizer is about to step on a gradient that is not finite."""
        assert self._latest
        self._latest.checks.guard_optimizers(self._stop_before_optimizer)

    def check_gradient(self, optimizer: torch.optim.Optimizer) -> None:
        """As `guard_optimizers`, for an optimizer whose step has computed the gradient itself."""
        if self._latest and not self._latest.checks.may_step(optimizer):
            self._stop_before_optimizer()

    def _stop_before_optimizer(self) -> None:
        run = self._run
        run.progress, run.replica.is_spoilt = (
            run.progress._replace(step=run.progress.trial.step),
            True,
        )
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

    def save_after(self, error: BaseException) -> None:
        """Save as this task leaves, if it is the main one. The others may be leaving too."""
        run = self._run
        is_over = isinstance(error, OutOfGroup | Retired) or not self.has_begun
        if is_over or not run.saves_on_leaving or run.device in failed_devices:
            return
        try:
            is_after_step = self._framework.count_steps() > self._number
            if is_after_step and not self._framework.may_skip_evaluation():
                raise rescue.CannotRescue("its scheduler may have yet to go by an evaluation")
            path = self._write_rescue(is_final=True)
        except Exception as problem:
            reason = str(problem) if isinstance(problem, rescue.CannotRescue) else repr(problem)
            log.warning(f"{run.group.task} leaves its loop, and saves nothing, since {reason}")
        else:
            if path:
                log.warning(f"{run.group.task} leaves its loop, and has saved {path}")

    def retire_if_noticed(self) -> None:
        """End a long evaluation once all tasks have a notice, as it may outlast them."""
        run, now = self._run, time.monotonic()
        self._noticed_at = min(self._noticed_at, now) if run.handle.are_all_retiring else math.inf
        is_overdue = now - self._noticed_at >= _EVALUATION_SECONDS
        if self.has_begun and is_overdue and self._framework.may_skip_evaluation():
            if run.saves_on_leaving:
                path = self._write_rescue(is_final=True)
                log.warning("the notice ends an evaluation" + f"; {path} is saved" * bool(path))
            raise Retired(run.handle.exit_code)

    def release(self) -> None:
        """Let go of the script's objects, however the run has ended."""
        rescue.stop_watching()
        self._run.is_in_loop, self.job.in_evaluation = False, lambda: None
        if self._latest:
            self._latest.checks.remove_guards()
        for hook in self._hooks:
            hook.remove()
        self._run.release()

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _write_rescue(self, *, is_final: bool = False) -> Path | str | None:
        if not (self.has_begun and (steps := self._framework.count_steps())):
            return None
        is_in_step, replica = self._is_in_step, self._run.replica
        if path := replica.find_spoilt_weight(replica.list_compared()[0].snapshot()):
            raise rescue.CannotRescue(f"the weight {path} is not finite")
        if is_in_step and (self._has_stepped or self._transactions > 1):
            raise rescue.CannotRescue(f"its optimizer is in the middle of step {steps + 1}")
        rollback, now = self._run.replica.rollback, Rollback(self._run.replica.built()[0], True)
        now.save()
        try:
            if is_in_step and rollback:
                rollback.restore()
            with self.job.alone(), shadowed(self.job, rank=0, local_rank=0, step=None):
                return self._framework.write_rescue(is_final=is_final)
        finally:
            now.restore()
