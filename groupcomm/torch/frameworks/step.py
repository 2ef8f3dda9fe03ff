"""A step whose backward passes a framework makes, a batch at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks.sources import Place
from groupcomm.torch.training.clipping import clip_by_norm
from groupcomm.torch.training.dealing import Dealing, Usual
from groupcomm.torch.training.generation import make_default
from groupcomm.torch.training.health.summaries import describe, find_difference
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.transaction import Transaction


class FrameworkStep:
    """One attempt, whose work goes inside `with step.transaction`.

    Its gradient is the sum over all batches, divided by the number of `ranks`. This task computes
    its `turns`, which are its `share` and then any stand-ins.
    """

    def __init__(
        self, run: Run, places: list[Place], usual: Usual, ranks: int, *, has_hooks: bool
    ) -> None:
        # Hooks between the batches may wait for other tasks, which must not wait for a later batch.
        self._stages = [place.batch if has_hooks else 0 for place in places]
        self._observed: Place | None = None
        self._run, self.transaction = run, Transaction(run, len(places), usual)
        self._places, self._ranks, self._unit = places, ranks, len(places) / ranks
        self.checks = checks = self.transaction.checks
        self.share = [places[number] for number in checks.share_of(run.group.task)]
        # A newcomer computes a member's batch too, to compare.
        self.turns, self._turn = self.share or places[:1] * checks.is_newcomer, 0
        self._passes = run.replica.built()[1].passes
        if self._passes:
            self._passes.track_fsdp_calls()
            self.turns = self.turns + self._list_stand_ins()
        self._first = places[0].batch
        is_even = checks.dealing == Dealing(run.progress.layout.tasks)
        self._has_own_rank = is_even and run.active().size == ranks and len(places) % ranks == 0

    def _list_stand_ins(self) -> list[Place]:
        """All tasks of a sharded model make equally many passes."""
        longest = max(len(self.checks.share_of(task)) for task in self.checks.dealing.workers)
        failed = {failure.batch for failure in self.checks.trial.failures}
        sound = [place for number, place in enumerate(self._places) if number not in failed]
        return (self.turns or sound or self._places)[-1:] * (longest - len(self.turns))

    def begin(self) -> None:
        """Start on this task's share of the batches."""
        self.transaction.begin_batches(self._unit, None if self._passes else self._stages)
        # Lightning makes its last batch inside `optimizer.step`.
        self._run.replica.built()[1].in_loop = False

    def working_on(self, place: Place) -> contextlib.AbstractContextManager[None]:
        """Surround work whose error or hang is to be laid to this batch."""
        return self.checks.working_on(self._places.index(place))

    def observe(
        self, place: Place, data: Any, load_again: Callable[[], Iterable[Any]] | None
    ) -> Callable[[Any], None]:
        """Show a batch that has been loaded. Return the function to give its loss to."""
        if self._run.settings.exact and load_again and not self._run.is_data_checked:
            self._run.is_data_checked = True
            _check_repeatable(load_again())
        is_observed = self.checks.shadow.observe(self._places.index(place), data, load_again)
        self._observed = place if is_observed else self._observed
        return lambda loss: (
            self.checks.shadow.note_loss(loss) if is_observed and loss is not None else None
        )

    def restart_stopwatch(self) -> None:
        """Leave a wait for the other tasks out of this one's pace."""
        self._run.replica.built()[1].restart_stopwatch()

    def gather(self, own: Any) -> list[Any]:
        """Return each task's value. A loss in here repeats the step."""
        values: list[Any] = self._run.active().world.group.allgather(own)
        return values

    def gather_in_batch(self, own: Any) -> list[Any]:
        """As `gather`, for the script's own call, which only equal shares can answer."""
        self._before_own_collective("all_gather")
        return self.gather(own)

    @property
    def rank(self) -> int | None:
        """The virtual rank that this task has to itself, if each task has one."""
        return self._run.active().rank if self._has_own_rank else None

    @property
    def is_stand_in(self) -> bool:
        """Whether the present turn counts nowhere."""
        return self._turn >= len(self.share)

    @contextlib.contextmanager
    def batch(self, place: Place) -> Iterator[None]:
        """Surround the passes of one turn."""
        run, generation, is_stand_in = self._run, self._run.active(), self.is_stand_in
        state, accumulation = run.replica.built()
        # Under DDP, only rank 0's batches change the buffers, such as batch norm's.
        is_source = generation.rank == self.transaction.first_rank
        undo = Rollback(state, True) if is_source and (place.rank or is_stand_in) else None
        if undo:
            undo.save()
        if place.rank and run.settings.exact and run.replica.rollback:
            run.replica.rollback.restore()  # or it would see what this task's others have written
        number = self._places.index(place)
        is_observed = place == self._observed and not (is_stand_in and self._turn)
        accumulation.begin_batch(number, is_stand_in=is_stand_in, is_observed=is_observed)
        self.transaction.seed("batch", place.batch - self._first, place.rank)
        is_last = self._turn == len(self.share) - 1
        generation.make_default()
        generation.world.skips_call = self._before_own_collective
        try:
            with (
                accumulation.plain_backward(not is_stand_in, is_last=is_last),
                state.attributes.passes(),
                self._passes.batch() if self._passes else contextlib.nullcontext(),
            ):
                yield
        finally:
            generation.world.skips_call = None
            make_default(run.job)
        if undo:
            undo.restore()
        self.checks.note_passes(number)

    def sharded_backward(self, loss: Tensor) -> None:
        """Inside `batch`, take the place of `loss.backward()` for a sharded model."""
        self._run.replica.built()[1].sharded_backward(loss)

    def end_batch(self, place: Place) -> None:
        """Follows each turn, outside `working_on`, as it may wait for the other tasks."""
        stage = self._turn if self._passes else self._stages[self._places.index(place)]
        self._run.replica.built()[1].end_batch(stage)
        self._turn += 1

    def _before_own_collective(self, name: str) -> bool:
        """The call may feed the loss, so the step waits until each rank has a task."""
        run = self._run
        if run.replica.built()[1].is_summing:
            return False
        run.fixed_size = self._ranks
        if len(self._places) % self._ranks:
            raise ConfigError(
                f"the training step calls {name} itself, which needs a batch for each of the "
                f"{self._ranks} ranks, and the stream has ended before that"
            )
        if not self._has_own_rank:
            run.active().give_up(f"the training step calls {name}, and not every rank has a task")
        return False

    def end(self, news: Any) -> list[Any]:
        """Agree on the gradients, and return each task's `news`."""
        # A repeat may have begun before Lightning has called `optimizer.step`, or inside that call.
        self._run.replica.built()[1].forget_optimizer_steps()
        if not (self.share or self._passes):
            for parameter in self._run.replica.built()[0].parameters():
                parameter.grad = None
        return list(self.transaction.agree_on_gradients(news).values())

    def update_shards(self, max_norm: float, update: Callable[[Tensor], object]) -> None:
        """Clip a sharded model's gradients, and give their norm to what steps the optimizer."""
        run = self._run
        self.checks.guard_optimizers(self.transaction.abandon)
        parameters = run.replica.built()[0].parameters()
        norm = clip_by_norm(parameters, max_norm, run.active(), is_exact=run.settings.exact)
        run.replica.intercept_shards()
        update(norm)


def _check_repeatable(loads: Iterable[Any]) -> None:
    first, *others = map(describe, loads)
    if path := max((find_difference(first, each) for each in others), default=""):
        raise ConfigError(
            f"the dataset has given another batch (in {path}) when it was asked twice for the same "
            "examples, which an exact run cannot have: draw its random numbers from the global "
            "generators of torch, NumPy or Python"
        )
