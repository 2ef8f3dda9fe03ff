"""One attempt at one step: it stands on every task, or it leaves no trace on any.

A replicated step stands once all tasks have voted that they hold the summed gradients. A sharded
one stands only when the new shards have reached their mirrors too.
"""

import time
from enum import Enum, auto
from types import TracebackType
from typing import Any, Self

from torch import Tensor

from groupcomm.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    DriverUnavailable,
    Evicted,
)
from groupcomm.runtime.futures import Future
from groupcomm.torch import rescue
from groupcomm.torch.state.mirrors import digest_specs
from groupcomm.torch.training.optimizer_checks import check_optimizers
from groupcomm.torch.training.run import Run, Topic, on_topic
from groupcomm.torch.training.seeds import derive_seed, seed_generators


class Phase(Enum):
    """Where a transaction is. It passes through these in order, unless a loss ends it early."""

    NEW = auto()
    BEFORE_BATCHES = auto()
    IN_BATCHES = auto()
    AFTER_BATCHES = auto()
    OVER = auto()


class _Repeat(Exception):
    """Leaves the program's block, because a task could not do its part."""


class Transaction:
    """Enter it, call `begin_batches`, make the backward passes, and call `agree_on_gradients`.

    A loss leaves the block with no error, and `committed` then stays false.
    """

    def __init__(self, run: Run) -> None:
        self.number, self.phase = run.progress.step, Phase.NEW
        self.committed, self.is_main = False, run.is_main
        self.mean_loss: Tensor | None = None
        self._run, self._generation = run, run.generation
        self._weight, self._is_given_up = 0.0, False
        if run.replica.rollback:
            run.replica.rollback.save()

    def seed(self, *place: object) -> None:
        """Seed the global generators for a place in this step."""
        seed_generators(derive_seed(self._run.settings.seed, self.number, *place))

    def __enter__(self) -> Self:
        state, accumulation = self._run.replica.built()
        with self._run.leaving_on_error():
            accumulation.begin_step(state.parameters())
            self.seed("before")
        self._run.active().defer_confirmation()
        self.phase, self._run.replica.is_spoilt = Phase.BEFORE_BATCHES, True
        return self

    def begin_batches(self, batches: int, unit: float) -> None:
        """Start on a share of `batches`. `unit` is about what their weights will add up to."""
        self.phase = Phase.IN_BATCHES
        if self._run.generation is not self._generation:  # an evaluation above it has met a loss
            self.give_up()
            raise _Repeat
        self._run.replica.built()[1].begin_loop(batches, unit)

    def agree_on_gradients(self, news: Any = None) -> dict[str, Any]:
        """Make the gradients the mean. Return each task's `news`, if the model is replicated."""
        run, votes = self._run, None
        self.mean_loss, self._weight = run.replica.built()[1].end_loop()
        if run.replica.rollback:
            run.active().confirm()
            if (votes := run.vote(news)) is None:
                self.give_up()
                raise _Repeat
            run.replica.rollback.learn()
            rescue.note_change()
        self.seed("after")
        self.phase = Phase.AFTER_BATCHES
        return votes or {}

    def give_up(self) -> None:
        """Have the block end with no vote. All tasks do this together."""
        self._is_given_up = True

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        run, phase, self.phase = self._run, self.phase, Phase.OVER
        run.replica.built()[1].in_step = False
        with run.leaving_on_error():
            if error and not (isinstance(error, _Repeat | Evicted) or run.is_loss(error)):
                raise error
            try:
                self._end(phase, error)
            except Evicted:
                self.is_main = False  # the task's next exchange raises too, and it joins again
        return True

    def _end(self, phase: Phase, error: BaseException | None) -> None:
        run = self._run
        if self._is_given_up:
            run.close_generation()
        elif phase is Phase.AFTER_BATCHES and run.replica.mirrors:
            self._commit_sharded(error)
        elif phase is Phase.AFTER_BATCHES:
            self._commit_replicated(error)
        elif error or run.active().failure:
            run.vote(trouble=True)
        else:
            how = "left before its end" if phase is Phase.IN_BATCHES else "never made"
            raise ConfigError(f"the loop over step.batches was {how}, so the step has no gradient")

    def _commit_replicated(self, error: BaseException | None) -> None:
        """The gradients are agreed, so the step stands whoever is lost now.

        Only if the loss has stopped the program itself on every task must the step come again.
        """
        run, replica = self._run, self._run.replica
        report = replica.built()[1].optimizer_report()
        assert replica.rollback
        can_repeat = error is not None and not report[0] and replica.rollback.is_possible()
        own = error is None, can_repeat, report
        self.learn_of_late_calls()
        if error or not run.rescues:
            outcomes = run.exchange(Topic.OUTCOME, own)
        elif _comes_in_time(future := run.group.nonblocking.allgather((Topic.OUTCOME, own))):
            outcomes = _outcomes_of(future)
        else:
            # A rescue needs what the program changes after the block, so the wait moves there.
            run.unfinished_commit = lambda: check_optimizers(_finished(_outcomes_of(future)))
            self._commit(main="")
            return
        if finished := _finished(outcomes):
            check_optimizers(finished)
            self._commit(main=next(task for task in run.progress.layout.tasks if task in finished))
            if error:
                self.committed = False
                replica.forget()
        elif error and not all(can_repeat for _, can_repeat, _ in outcomes.values()):
            raise error

    def learn_of_late_calls(self) -> None:
        """Prepare later steps for a rescue, if this one has made a call after the optimizer's."""
        if rescue.take_late_calls() and self._run.rescues and self._run.replica.rollback:
            self._run.replica.rollback.expect_late_calls()

    def _commit_sharded(self, error: BaseException | None) -> None:
        run, generation = self._run, self._run.active()
        (state, accumulation), mirrors = run.replica.built(), run.replica.mirrors
        assert mirrors and accumulation.passes
        with run.noting_loss() as trouble:
            if not error:
                accumulation.passes.reshard()
                live = state.snapshot()
                own = accumulation.optimizer_report(), digest_specs(live)
                reports, digests = zip(*generation.world.group.allgather(own), strict=True)
                check_optimizers(dict(zip(generation.layout.tasks, reports, strict=True)))
                if len(set(digests)) > 1:
                    raise CollectiveMismatch("the tasks' states have different sharded tensors")
                mirrors.send(live)
                generation.confirm()
        if run.vote(trouble=bool(error or trouble)) is not None:
            mirrors.commit(live)
            self._commit(main=generation.layout.tasks[0])

    def _commit(self, main: str) -> None:
        run = self._run
        self.committed, self.is_main = True, main == run.group.task
        run.progress, run.replica.is_spoilt = run.progress.after_step(self._weight), False
        run.note_success()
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
        messages = future.result()
    return on_topic(Topic.OUTCOME, future.members, messages)


def _finished(outcomes: dict[str, Any]) -> dict[str, Any]:
    return {task: report for task, (is_done, _, report) in outcomes.items() if is_done}
