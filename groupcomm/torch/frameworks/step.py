"""A step whose backward passes a framework makes, a batch at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from groupcomm.errors import ConfigError
from groupcomm.log import warn_once
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Place
from groupcomm.torch.training.dealing import Dealing, Usual
from groupcomm.torch.training.generation import make_default
from groupcomm.torch.training.health.summaries import describe, find_difference
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.transaction import Transaction

_COLLECTIVE = "the training step calls {} itself, which needs a task for each of the {} first ranks"


class FrameworkStep:
    """One attempt, whose work goes inside `with step.transaction`.

    Its gradient is the sum over all batches, divided by the number of `ranks`.
    """

    _warns = True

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
        # A newcomer computes this batch as a stand-in, to compare.
        self.shadowed = places[:1] * checks.is_newcomer
        self._first = places[0].batch
        is_even = checks.dealing == Dealing(run.progress.layout.tasks)
        self._is_as_started = is_even and run.active().size == ranks and len(places) % ranks == 0

    def begin(self) -> None:
        """Start on this task's share of the batches."""
        self.transaction.begin_batches(self._unit, self._stages)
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

    @contextlib.contextmanager
    def for_metrics(self) -> Iterator[bool]:
        """Surround a gather that the gradient does not need. Gives whether others can answer."""
        with shadowed(self, _warns=False):
            yield self._is_as_started

    @contextlib.contextmanager
    def batch(self, place: Place) -> Iterator[None]:
        """Surround the passes of one batch. On a task with no share, it is a stand-in."""
        run, generation = self._run, self._run.active()
        state, accumulation = run.replica.built()
        # Under DDP, only rank 0's batches change the buffers, such as batch norm's.
        is_source = generation.rank == self.transaction.first_rank
        undo = Rollback(state, only_buffers=True) if is_source and place.rank else None
        if undo:
            undo.save()
        if place.rank and run.settings.exact and run.replica.rollback:
            run.replica.rollback.restore()  # or it would see what this task's others have written
        number, is_observed = self._places.index(place), place == self._observed
        accumulation.begin_batch(number, is_stand_in=not self.share, is_observed=is_observed)
        self.transaction.seed("batch", place.batch - self._first, place.rank)
        is_last = [place] == self.share[-1:]
        generation.make_default()
        generation.world.skips_call = self._before_own_collective
        try:
            backward = accumulation.plain_backward(bool(self.share), is_last=is_last)
            with backward, state.attributes.passes():
                yield
        finally:
            generation.world.skips_call = None
            make_default(run.job)
        if undo:
            undo.restore()
        self.checks.note_passes(number)

    def end_batch(self, place: Place) -> None:
        """Follows each batch, outside `working_on`, as it may wait for the other tasks."""
        self._run.replica.built()[1].end_batch(self._stages[self._places.index(place)])

    def _before_own_collective(self, name: str) -> bool:
        if self._run.replica.built()[1].is_summing:
            return False
        self._run.needs_even_shares |= self._warns
        problem = _COLLECTIVE.format(name, self._ranks)
        if not self._is_as_started:
            raise ConfigError(
                f"{problem}, each with as many batches, and the job has "
                f"{self._run.active().size} tasks now: drop the call, "
                "or start the job with `groupcomm run --max-restarts N`"
            )
        if self._warns:
            warn_once(f"{problem}: the job will fail when a task leaves or joins")
        return False

    def end(self, news: Any) -> list[Any]:
        """Agree on the gradients, and return each task's `news`."""
        # A repeat may have begun before Lightning has called `optimizer.step`, or inside that call.
        self._run.replica.built()[1].forget_optimizer_steps()
        if not self.share:
            for parameter in self._run.replica.built()[0].parameters():
                parameter.grad = None
        return list(self.transaction.agree_on_gradients(news).values())


def _check_repeatable(loads: Iterable[Any]) -> None:
    first, *others = map(describe, loads)
    if path := max((find_difference(first, each) for each in others), default=""):
        raise ConfigError(
            f"the dataset has given another batch (in {path}) when it was asked twice for the same "
            "examples, which an exact run cannot have: draw its random numbers from the global "
            "generators of torch, NumPy or Python"
        )
