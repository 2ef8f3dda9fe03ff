"""`Step`: one attempt at one step, as a transaction."""

import time
from collections.abc import Generator, Iterator, Mapping
from types import MappingProxyType, TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from groupcomm.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    DriverUnavailable,
    Evicted,
)
from groupcomm.runtime.futures import Future
from groupcomm.torch import rescue
from groupcomm.torch.training.batches import Turn
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.seeds import derive_seed, seed_generators
from groupcomm.torch.training.shards import Capture


class _Repeat(Exception):
    """Leaves the program's block, because a task could not do its part."""


class Step:
    """What `Training.steps` yields. Do the step's work inside `with step`.

    If a task is lost in there, the block is left, `committed` stays false, and the same step comes
    again from the same state. `is_main` is true on exactly one task.
    """

    def __init__(self, run: Run, turns: list[Turn], batches: Iterator[Any]) -> None:
        self.number = run.progress.step
        self.committed = self.is_stand_in = False
        self.is_main = run.is_main
        self._run, self._turns, self._source = run, turns, batches
        self._phase = "new"  # then "before", "loop", "after" and "over"
        self._loop: Generator[Any, None, None] | None = None
        self._mean: Tensor | None = None
        self._weight = 0.0
        self._generation, self._is_given_up = run.generation, False
        if run.replica.rollback:
            run.replica.rollback.save()

    @property
    def state(self) -> Mapping[str, Any]:
        """All that `build` returned."""
        return MappingProxyType(self._run.replica.entries())

    @property
    def model(self) -> Any:
        """The "model" that `build` returned."""
        model: nn.Module = self.state["model"]
        return model

    @property
    def optimizer(self) -> Any:
        """The "optimizer" that `build` returned."""
        if "optimizer" not in self.state:
            raise ConfigError('build returned no "optimizer": take yours from step.state')
        return self.state["optimizer"]

    @property
    def loss(self) -> float:
        """The mean loss over the global batch. It is NaN until the loop over `batches` is over."""
        return torch.nan if self._mean is None else self._mean.item()

    @property
    def batches(self) -> Iterator[Any]:
        """This task's share of the global batch. When it ends, the gradients are the mean."""
        self._require("step.batches", "before", "loop", "after")
        if self._phase != "before":
            raise ConfigError("a step's batches can be gone through only once")
        self._loop = self._loop or self._go_through_batches()
        return self._loop

    def backward(self, loss: Tensor, *, weight: Any = None, retain_graph: bool = False) -> None:
        """Add a batch's mean loss to the step. With `weight`, the step's mean is a weighted one."""
        self._require("step.backward", "before", "loop", "after")
        if self._phase != "loop":
            raise ConfigError("step.backward belongs inside the loop over step.batches")
        self._run.replica.built()[1].backward(loss, weight, retain_graph)

    def _require(self, what: str, *phases: str) -> None:
        if self._phase not in phases:
            raise ConfigError(f"{what} was used outside `with step:`, which may be entered once")

    def _require_over(self) -> None:
        if self._phase != "over":
            raise ConfigError("the step was not run: put its work inside `with step:`")

    def _seed(self, *place: object) -> None:
        seed_generators(derive_seed(self._run.settings.seed, self.number, *place))

    def __enter__(self) -> Self:
        self._require("the step", "new")
        replica = self._run.replica
        state, accumulation = replica.built()
        with self._run.leaving_on_error():
            accumulation.begin_step(state.parameters())
            self._seed("before")
        self._phase, replica.is_spoilt, self._run.in_step = "before", True, True
        return self

    def _go_through_batches(self) -> Generator[Any, None, None]:
        self._require("step.batches", "before")
        run, self._phase = self._run, "loop"
        if run.generation is not self._generation:  # an evaluation above the block has met a loss
            self._is_given_up = True
            raise _Repeat
        accumulation = run.replica.built()[1]
        accumulation.begin_loop(run.settings.batches, run.progress.weight_unit)
        for turn in self._turns:
            batch, self.is_stand_in = next(self._source), turn.is_stand_in
            self._seed("batch", turn.batch)
            with accumulation.batch(is_last=turn is self._turns[-1], is_stand_in=turn.is_stand_in):
                yield batch
        self._agree_on_gradients()

    def _agree_on_gradients(self, news: Any = None) -> dict[str, Any]:
        """End the loop over batches. Return each task's `news`, if the model is replicated."""
        run, votes = self._run, None
        state, accumulation = run.replica.built()
        mean, self._weight = accumulation.end_loop()
        scalers = [part for part in state.parts.values() if isinstance(part, torch.GradScaler)]
        if len(scalers) == 1 and scalers[0].is_enabled():
            mean = mean / scalers[0].scale(torch.ones((), device=mean.device))
        self._mean, self.is_stand_in = mean, False
        if run.replica.rollback:
            run.active().confirm()
            if (votes := run.vote(news)) is None:
                self._is_given_up = True
                raise _Repeat
            run.replica.rollback.learn()
            rescue.note_change()
        self._seed("after")
        self._phase = "after"
        return votes or {}

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        run, phase, self._phase = self._run, self._phase, "over"
        run.in_step = run.replica.built()[1].in_step = False
        with run.leaving_on_error():
            if self._loop:
                self._loop.close()
            if error and not (isinstance(error, _Repeat | Evicted) or run.is_loss(error)):
                raise error
            try:
                self._end(phase, error)
            except Evicted:
                self.is_main = False  # `steps` finds the task out, and joins again
        return True

    def _end(self, phase: str, error: BaseException | None) -> None:
        run = self._run
        if self._is_given_up:
            run.close_generation()
            return
        if not error and phase != "after" and not run.active().failure:
            how = "left before its end" if phase == "loop" else "never made"
            raise ConfigError(f"the loop over step.batches was {how}, so the step has no gradient")
        if phase != "after":
            run.vote(trouble=True)
        elif run.replica.shards:
            self._commit_sharded(error)
        else:
            self._commit_replicated(error)

    def _commit_replicated(self, error: BaseException | None) -> None:
        """The gradients are agreed, so the step stands whoever is lost now.

        Only if the loss has stopped the program itself on every task must the step come again.
        """
        run, replica = self._run, self._run.replica
        state, accumulation = replica.built()
        steps = dict(accumulation.optimizer_steps)
        assert replica.rollback
        can_repeat = error is not None and not steps and replica.rollback.is_possible()
        own = error is None, can_repeat, (steps, state.learning_rates())
        self._learn_of_late_calls()
        if error or not run.rescues:
            outcomes = run.gather(own)
        elif _comes_in_time(future := run.group.nonblocking.allgather(own)):
            outcomes = _outcomes_of(future)
        else:
            # A rescue needs what the program changes after the block, so the wait moves there.
            run.unfinished_commit = lambda: _check_optimizers(_finished(_outcomes_of(future)))
            self._commit(main="")
            return
        finished = _finished(outcomes)
        if finished:
            _check_optimizers(finished)
            self._commit(main=next(task for task in run.progress.layout.tasks if task in finished))
            if error:
                self.committed = False
                replica.forget()
        elif error and not all(can_repeat for _, can_repeat, _ in outcomes.values()):
            raise error

    def _learn_of_late_calls(self) -> None:
        if rescue.take_late_calls() and self._run.rescues and self._run.replica.rollback:
            self._run.replica.rollback.expect_late_calls()

    def _commit_sharded(self, error: BaseException | None) -> None:
        """The step stands only once every new shard has reached its mirror."""
        run, generation = self._run, self._run.active()
        (state, accumulation), shards = run.replica.built(), run.replica.shards
        assert shards and accumulation.passes
        with run.noting_loss() as trouble:
            if not error:
                accumulation.passes.reshard()
                capture = Capture(state)
                own = (dict(accumulation.optimizer_steps), state.learning_rates()), capture.digest()
                steps, digests = zip(*generation.world.group.allgather(own), strict=True)
                _check_optimizers(dict(zip(generation.layout.tasks, steps, strict=True)))
                if len(set(digests)) > 1:
                    raise CollectiveMismatch("the tasks' states have different sharded tensors")
                shards.send_to_mirrors(capture)
                generation.confirm()
        if run.vote(trouble=bool(error or trouble)) is not None:
            shards.commit(capture)
            self._commit(main=generation.layout.tasks[0])

    def _commit(self, main: str) -> None:
        self.committed, self.is_main = True, main == self._run.group.task
        self._run.replica.is_spoilt = False
        self._run.count_step(self._weight)
        rescue.note_change()


def _comes_in_time(future: Future) -> bool:
    """Wait for the call, but return False as soon as a rescue is due."""
    began = time.monotonic()
    while True:
        try:
            return not isinstance(future.exception(rescue.LOOK_SECONDS), DriverUnavailable)
        except CollectiveTimeout:
            if rescue.is_due() and time.monotonic() - began >= rescue.RESCUE_SECONDS:
                return False


def _outcomes_of(future: Future) -> dict[str, Any]:
    with rescue.waiting():
        values = future.result()
    return dict(zip(future.members, values, strict=True))


def _finished(outcomes: dict[str, Any]) -> dict[str, Any]:
    return {task: steps for task, (is_done, _, steps) in outcomes.items() if is_done}


def _check_optimizers(reports: dict[str, tuple[dict[str, int], str]]) -> None:
    """Each task reports how often it stepped each optimizer, and its learning rates."""
    steps = {task: own for task, (own, _) in reports.items()}
    calls = {
        task: ", ".join(f"{count} of {name}.step()" for name, count in sorted(own.items()))
        or "none"
        for task, own in steps.items()
    }
    if len(set(calls.values())) > 1:
        cases = "; ".join(
            f"{task} made {made}" for made, task in {v: k for k, v in calls.items()}.items()
        )
        raise CollectiveMismatch(
            f"the tasks disagree on stepping an optimizer: {cases}. Decide by what all have alike, "
            "such as step.number, step.loss or the gradients",
            calls,
        )
    rates = {task: own for task, (_, own) in reports.items()}
    if len(set(rates.values())) > 1:
        one, other, *_ = sorted(set(rates.values()))
        raise CollectiveMismatch(
            f"the tasks' learning rates differ, as {one} and {other}: "
            "set them by what all have alike, such as step.loss",
            rates,
        )
