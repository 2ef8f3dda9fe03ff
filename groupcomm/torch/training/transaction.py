"""One attempt at one step: it stands on every task, or it leaves no trace on any.

A replicated step stands once all tasks have voted that they hold the summed gradients. A sharded
one stands on a vote at its end, and if it takes a snapshot, the mirrors must have that by then.
"""

import time
from enum import Enum, auto
from types import TracebackType
from typing import Any, Self

from torch import Tensor

from groupcomm.errors import (
    CollectiveTimeout,
    ConfigError,
    DriverUnavailable,
    Evicted,
    StateDiverged,
)
from groupcomm.log import log
from groupcomm.runtime.futures import Future
from groupcomm.torch import rescue
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.mirroring import MirroringCost, send_to_mirrors
from groupcomm.torch.training.optimizer_checks import (
    PlainState,
    check_optimizers,
    check_plain_state,
    describe_plain_state,
)
from groupcomm.torch.training.replay import describe_difference, tolerance
from groupcomm.torch.training.run import Run, Topic, on_topic
from groupcomm.torch.training.seeds import derive_seed, seed_generators

_OUTSIDE_THE_STATE = (
    "the step depends on something outside the state, such as a variable of the script's, a random "
    "generator of its own or data that changes. Put that in build's dict, or leave snapshot_every "
    "at 1"
)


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

    A loss leaves the block with no error, and `stands` then stays false. The step that
    `is_last` in its loop takes a snapshot.
    """

    def __init__(self, run: Run, *, is_last: bool = False) -> None:
        self.number, self.phase = run.progress.step, Phase.NEW
        self.stands, self.is_main = False, run.is_main
        self.mean_loss: Tensor | None = None
        self._run, self._generation = run, run.generation
        self._weight, self._is_given_up = 0.0, False
        self._takes_snapshot = is_last or run.settings.takes_snapshot(self.number + 1)
        self.is_replay = self.number + 1 in run.replica.replay.records
        if rollback := run.replica.rollback:
            rollback.save()
            rollback.intercept()

    def seed(self, *place: object) -> None:
        """Seed the global generators for a place in this step."""
        seed_generators(derive_seed(self._run.settings.seed, self.number, *place))

    def __enter__(self) -> Self:
        state, accumulation = self._run.replica.built()
        self._run.replica.stop_intercepting()
        with self._run.leaving_on_error():
            accumulation.begin_step(state.parameters())
            self.seed("before")
        if self._run.replica.rollback:
            self._run.replica.rollback.intercept()
        self._run.active().defer_confirmation()
        self.phase, self._run.replica.is_spoilt = Phase.BEFORE_BATCHES, True
        return self

    def begin_batches(self, batches: int, unit: float) -> None:
        """Start on a share of `batches`. `unit` is about what their weights will add up to."""
        self.phase = Phase.IN_BATCHES
        self._run.replica.stop_intercepting()
        if self._run.generation is not self._generation:  # an evaluation above it has met a loss
            self.give_up()
            raise _Repeat
        self._run.replica.built()[1].begin_loop(batches, unit)

    def agree_on_gradients(self, news: Any = None) -> dict[str, Any]:
        """Make the gradients the mean. Return each task's `news`, if the model is replicated."""
        run, generation = self._run, self._run.active()
        accumulation, rollback = run.replica.built()[1], run.replica.rollback
        own = accumulation.end_loop()
        if rollback:
            votes = self._vote((own, news))
            reports, told = [r for r, _ in votes.values()], {t: n for t, (_, n) in votes.items()}
        else:
            reports, told = generation.world.group.allgather(own), {}
        self.mean_loss, self._weight, has_made_calls = accumulation.average(reports)
        if rollback:
            if has_made_calls:
                generation.confirm()
                self._vote()
            rollback.learn()
            rescue.note_change()
            generation.world.skips_call = self._before_own_collective
        self.seed("after")
        self.phase = Phase.AFTER_BATCHES
        return told

    def _vote(self, own: Any = None) -> dict[str, Any]:
        if (votes := self._run.vote(own)) is None:
            self.give_up()
            raise _Repeat
        return votes

    def _before_own_collective(self, _: str) -> bool:
        """Until an optimizer has stepped, a loss in the program's own call repeats the step."""
        replica = self._run.replica
        if replica.rollback and not replica.built()[1].has_stepped:
            replica.rollback.learn()
        return False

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
        run.replica.built()[1].in_step, run.active().world.skips_call = False, None
        self._run.replica.stop_intercepting()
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
                self.stands = False
                replica.forget()
        elif error and not all(can_repeat for _, can_repeat, _ in outcomes.values()):
            raise error

    def learn_of_late_calls(self) -> None:
        """Prepare later steps for a rescue, if this one has made a call after the optimizer's."""
        if rescue.take_late_calls() and self._run.rescues and self._run.replica.rollback:
            self._run.replica.rollback.expect_late_calls()

    def _commit_sharded(self, error: BaseException | None) -> None:
        run, generation, replica = self._run, self._run.active(), self._run.replica
        (state, accumulation), costs = replica.built(), run.mirroring_cost
        assert replica.mirrors and accumulation.passes and self.mean_loss is not None
        report, loss = accumulation.optimizer_report(), None
        plain: PlainState = {}
        cost = costs if self._takes_snapshot and costs.is_timing(generation.number) else None
        with run.noting_loss() as trouble:
            if not error:
                accumulation.passes.reshard()
                if run.settings.snapshot_every > 1:
                    loss = self.mean_loss.to("cpu", non_blocking=True)
                if self._takes_snapshot:
                    live = send_to_mirrors(state, generation, replica.mirrors, report, cost)
                else:
                    generation.confirm()
                if accumulation.is_check_due(report):
                    plain = describe_plain_state(state.optimizers)
                if self.is_replay and loss is not None:
                    self._check_replay(loss.item())
        if (votes := run.vote((report, plain, run.stop), trouble=bool(error or trouble))) is None:
            return
        if any(stop for *_, stop in votes.values()):
            run.close_generation()
            return
        check_optimizers({task: each for task, (each, *_) in votes.items()})
        check_plain_state([each for _, each, _ in votes.values()])
        self._commit(main=generation.layout.tasks[0])
        if loss is not None and not self.is_replay:
            latest = self.number, generation.size, repr(loss.item())
            run.progress = run.progress._replace(losses=(*run.progress.losses[:1], latest))
        if self._takes_snapshot:
            self._keep_snapshot(live, cost)
        if run.settings.snapshot_every > 1:
            replica.replay.start_watching(state)

    def _check_replay(self, loss: float) -> None:
        """Only the first step starts from the very same weights, so a later one can only warn."""
        run, (state, accumulation) = self._run, self._run.replica.built()
        assert run.replica.mirrors
        is_first, relative = not run.progress.lacks_snapshot, tolerance(accumulation.epsilon)
        for _, tasks, recorded in (each for each in run.progress.losses if each[0] == self.number):
            share = relative if is_first else relative**0.5
            if not (found := describe_difference(self.number, loss, float(recorded), share)):
                return
            is_resized = tasks != run.active().size
            if is_resized and state.has_other_buffers_than(run.replica.mirrors.committed):
                doubt = "the model reads buffers that it changes, which each task does on its own"
            elif is_first:
                run.save_and_stop(StateDiverged, f"{found}, so {_OUTSIDE_THE_STATE}")
                return
            else:
                doubt = "training has amplified the rounding"
            if self.is_main:
                log.warning(f"{found}. Unless {doubt}, {_OUTSIDE_THE_STATE}")

    def _keep_snapshot(self, live: Snapshot, cost: MirroringCost | None) -> None:
        run, began = self._run, time.monotonic()
        run.progress = run.progress.with_snapshot()
        run.replica.commit_snapshot(live, run.progress.step)
        if cost:
            run.await_device()
            cost.spent += time.monotonic() - began
            cost.note_snapshot(run.progress.step, speaks=self.is_main)

    def _commit(self, main: str) -> None:
        run = self._run
        self.stands, self.is_main = True, main == run.group.task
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
