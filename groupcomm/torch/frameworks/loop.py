"""Keeps a framework's training loop alike on all tasks, as they come and go between its steps."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.errors import (
    ArgumentError,
    CollectiveMismatch,
    ConfigError,
    GroupShutdown,
    MembershipChanged,
    Retired,
)
from groupcomm.log import log
from groupcomm.torch.devices import choose_backend
from groupcomm.torch.frameworks.arrival import remember_arrival
from groupcomm.torch.frameworks.job import TrainerJob
from groupcomm.torch.frameworks.orders import depends_only_on_epoch, draw_epoch
from groupcomm.torch.frameworks.saving import Framework, FrameworkSaving
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Place, deal, deal_whole_ranks
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.private import buffers_of
from groupcomm.torch.training.attributes import Attributes
from groupcomm.torch.training.coordination import RunCoordinator
from groupcomm.torch.training.dealing import Usual
from groupcomm.torch.training.exact import platform
from groupcomm.torch.training.generation import Generation, make_default
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.seeds import get_draws
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import Intent

T = TypeVar("T")
_ENDLESS = 2**31 - 1  # the framework decides when to stop, and when a checkpoint is due


class Sharding(Protocol):
    """Shards a framework's model in place, as its loop holds on to the objects."""

    def build(self, mesh: DeviceMesh) -> None:
        """Give the modules and the optimizer empty shards on this mesh."""

    def fill(self, generation: Generation) -> None:
        """Give those their first values."""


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
        sharding: Sharding | None = None,
    ) -> None:
        self._has_scaler, self._timeout, self._sharding = has_scaler, timeout, sharding
        self.job, self.ranks, self.seed = job, job.ranks, seed
        self._draws = {"first": get_draws()}  # as the script has left them, for the samplers
        self._next_draws: Any = None
        self._next_epoch = 0
        self._checksum = 0
        is_exact, model = platform.is_asked_for(), parts["model"]
        # These are written by rank 0's batches in turn, so one task must have all of those.
        self._has_running_buffers = any(
            getattr(module, "track_running_stats", False)
            or (is_exact and not sharding and buffers_of(module))
            for module in model.modules()
        )
        job.runs += 1
        backend = choose_backend(backend, device)
        shape = batches * self.ranks, 1, examples, False
        settings = TrainingSettings(
            *shape, seed % 2**63, backend, None, None, _ENDLESS, exact=is_exact
        )
        entries = parts | {"framework": framework, "draws": self._draws}

        def build(mesh: DeviceMesh) -> dict[str, Any]:
            if sharding:
                sharding.build(mesh)
            return entries

        fill = (lambda _: sharding.fill(self._run.active())) if sharding else None
        replica = Replica(build, fill, settings.seed % 2**32, device, None, is_exact)
        run = Run(settings, replica)
        self._run: Run = run
        self.journal = run.journal
        self.saving = FrameworkSaving(run, job, framework, parts.values())
        # A newcomer's script is at its first run, and cannot be moved on to a later one.
        self._coordinator = RunCoordinator(run, None, self.saving.save, admits=job.runs == 1)
        self._coordinator.until = _ENDLESS
        self._framework = framework
        self._undo_hooks: Callable[[], None] | None = None  # those that a newcomer runs on its way
        self._places: list[Place] = []
        self._latest: FrameworkStep | None = None
        self._is_preparing = False
        self.keeps_ranks_whole = False  # each on one task, as where its batches keep a counter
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
        self.job.publish_ranks()
        self.saving.start()
        self.is_newcomer, run.job.skips_call = run.is_behind, None
        self._prepare(Intent.STEP if self.is_newcomer else Intent.START)
        if self.is_newcomer:
            self.job.mark_behind()
            self._undo_hooks = remember_arrival(run.replica)
        run.replica.built()[1].has_scaler, run.is_in_loop = self._has_scaler, True

    def _prepare(self, intent: Intent) -> None:
        with self._run.leaving_on_error(), shadowed(self, _is_preparing=True):
            self._run.handle.check_open()
            self._coordinator.prepare(intent)
        make_default(self._run.job)
        self.job.update_rank()

    @property
    def attributes(self) -> Attributes:
        """The plain attributes of the modules."""
        return self._run.replica.built()[0].attributes

    @property
    def has_fixed_size(self) -> bool:
        """Whether the step is known to make collective calls, and so needs a task for each rank."""
        return bool(self._run.fixed_size)

    def _await_own_ranks(self) -> None:
        """Wait for newcomers if there are too few tasks. Any beyond the ranks must leave."""
        run = self._run
        while self.has_fixed_size and run.group.size != run.fixed_size:
            if self.job.rank >= run.fixed_size:
                with run.leaving_on_error():
                    log.warning(
                        f"the step needs exactly {run.fixed_size} tasks, so this one leaves"
                    )
                    raise Retired(0)
            self._prepare(Intent.STEP)
            self._framework.meet_newcomers()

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
        self.saving.begin_step(number)
        if self._latest:
            self._latest.checks.remove_guards()
        if self._undo_hooks:
            self._undo_hooks()
            self.is_newcomer, self._undo_hooks = False, None
            self.job.mark_synchronized()
            return
        if not has_begun:
            self.journal.go_on_from(number)
        saved = progress.saved if has_begun else number
        self._run.progress = progress._replace(step=number, saved=saved)
        self._close_to_newcomers_if_unsendable()
        self._prepare(Intent.STEP)
        self._run.replica.watch_shards()  # for the hooks at the step's start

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
        spread = spread and not (self._has_running_buffers or self.keeps_ranks_whole)
        self._run.may_balance = spread
        share = (
            deal_whole_ranks if self.keeps_ranks_whole else functools.partial(deal, spread=spread)
        )
        numbers = {place: number for number, place in enumerate(places)}
        return lambda _, *worker: [numbers[each] for each in share(places, *worker)]

    def share(self, places: list[Place], *, spread: bool, as_usual: bool = False) -> list[Place]:
        """Return those of a step's batches that fall to this task, as the tasks are now.

        With `as_usual`, the step is a later one than the next.
        """
        usual, dealing = self._usual(places, spread), self._run.deal(as_usual=as_usual)
        return [places[n] for n in dealing.share(range(len(places)), self._run.group.task, usual)]

    def attempts(self, places: list[Place], *, spread: bool) -> Iterator[FrameworkStep]:
        """Yield the step until it has committed. Then the gradients are alike on all tasks."""
        self._places = places
        self.saving.transactions += 1
        while True:
            self._await_own_ranks()
            if self._sharding:  # the hooks at a step's start may have changed the state
                self._prepare(Intent.REPEAT)
            usual = self._usual(places, spread)
            self._latest = step = FrameworkStep(
                self._run, places, usual, self.ranks, has_hooks=not spread
            )
            yield step
            if step.transaction.stands:
                self.saving.remove_precaution()
                return self.job.update_rank()
            self._prepare(Intent.REPEAT)

    def note_step(self, loss: float | None, steps: float) -> None:
        """Report the step that has just committed, and how many the run is to make in all."""
        self.journal.steps = int(steps) if 0 < steps < sys.maxsize else 0
        self.journal.commit(self._framework.count_steps() + 1, loss)

    def save_and_stop(self, message: str) -> NoReturn:
        """Give the attempt up, so that all tasks save and raise `ConfigError`."""
        self._run.save_and_stop(ConfigError, message)
        self._run.active().give_up(message)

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
        self._run.note_departures(0.0)
        self.journal.close_incidents()

    def together(self, action: Callable[[Generation], T]) -> list[T]:
        """Return each task's result of work on a sharded model, which a loss makes start again."""
        run = self._run
        while True:
            if not self._is_preparing:
                self._prepare(Intent.EVALUATE)
            result, generation = None, run.active()
            with run.leaving_on_error():
                generation.make_default()
                with run.noting_loss() as trouble:
                    result = action(generation)
                    generation.confirm()
                make_default(run.job)
                results = run.vote(result, trouble=bool(trouble))
            if results is not None:
                run.note_success()
                return list(results.values())
            if self._is_preparing:  # which then makes a new layout, and asks again
                raise MembershipChanged("a task was lost while the shards were saved")

    def release(self) -> None:
        """Let go of the script's objects. A sharded model needs its process groups to the end."""
        self._run.is_in_loop = False
        self.saving.stop()
        if self._latest:
            self._latest.checks.remove_guards()
        self._run.replica.stop_intercepting()
        self._run.replica.stop_watching_shards()
        if not self._sharding:
            self._run.release()
