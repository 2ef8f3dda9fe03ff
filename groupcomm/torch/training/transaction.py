"""One attempt at one step: it stands on every task, or it leaves no trace on any.

A replicated step stands once all tasks have voted that they hold the summed gradients. A sharded
one stands on a vote at its end, and if it takes a snapshot, the mirrors must have that by then.
"""

import math
import time
from collections.abc import Sequence
from enum import Enum, auto
from types import TracebackType
from typing import Any, NoReturn, Self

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
from groupcomm.torch.training.dealing import Usual
from groupcomm.torch.training.exact.exchanges import plan_exchanges
from groupcomm.torch.training.exact.platform import make_deterministic
from groupcomm.torch.training.health.step_checks import StepChecks
from groupcomm.torch.training.mirroring import MirroringCost, send_to_mirrors
from groupcomm.torch.training.optimizer_checks import (
    OptimizerReport,
    PlainState,
    check_optimizers,
    check_plain_state,
    describe_plain_state,
)
from groupcomm.torch.training.replay import describe_difference, tolerance
from groupcomm.torch.training.reports import LoopReport, check_reports
from groupcomm.torch.training.run import Run, Topic, on_topic
from groupcomm.torch.training.seeds import derive_seed, seed_generators
from groupcomm.torch.training.standing import Proof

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

    A loss or a bad batch leaves the block with no error, and `stands` then stays false. The step
    has so many `batches`, and takes a snapshot if it `is_last` in its loop.
    """

    def __init__(self, run: Run, batches: int, usual: Usual, *, is_last: bool = False) -> None:
        if run.settings.exact:
            make_deterministic()
        run.journal.begin_attempt()
        self.checks = StepChecks(run, batches, usual)
        self.number, self.phase = run.progress.step, Phase.NEW
        self.stands, self.is_main = False, run.is_main
        # Whose buffers all tasks get. After a failure, it may be another than rank 0.
        self.first_rank = run.progress.layout.tasks.index(self.checks.dealing.workers[0])
        self.mean_loss: Tensor | float = math.nan  # a tensor while a device works on it
        self._run, self._generation = run, run.generation
        self._weight, self._is_given_up = 0.0, False
        self._takes_snapshot = is_last or run.settings.takes_snapshot(self.number + 1)
        # A replay would not know what the trial has found.
        self._takes_snapshot |= bool(self.checks.trial.skipped or self.checks.trial.looks_closely)
        if run.replica.generators:
            self.seed("top")
        run.replica.note_first_weights()
        self.is_replay = self.number + 1 in run.replica.replay.records
        if rollback := run.replica.rollback:
            rollback.save()
            rollback.intercept()
        run.replica.intercept_shards()

    def seed(self, *place: object) -> None:
        """Seed the global generators for a place in this step."""
        seed = derive_seed(self._run.settings.seed, self.number, *place)
        seed_generators(seed, self._run.replica.generators)

    def __enter__(self) -> Self:
        accumulation = self._run.replica.built()[1]
        self._run.replica.stop_intercepting()
        self._run.watchdog.begin_step()
        with self._run.leaving_on_error():
            accumulation.begin_step()
            self.seed("before")
        if self._run.replica.rollback:
            self._run.replica.rollback.intercept()
        self._run.replica.intercept_shards()
        self._run.active().defer_confirmation()
        self.phase, self._run.replica.is_spoilt = Phase.BEFORE_BATCHES, True
        return self

    def begin_batches(self, unit: float, stages: Sequence[int] | None = None) -> None:
        """Start on this task's batches. `unit` is about what all weights will add up to.

        A framework gives each batch's stage, as `plan_exchanges` takes them.
        """
        self.phase = Phase.IN_BATCHES
        self._run.replica.stop_intercepting()
        if self._run.generation is not self._generation:  # an evaluation above it has met a loss
            self.abandon()
        checks, accumulation = self.checks, self._run.replica.built()[1]
        generation, exchanges = self._run.active(), None
        if self._run.settings.exact:
            tasks = enumerate(generation.layout.tasks)
            owners = {batch: rank for rank, task in tasks for batch in checks.share_of(task)}
            exchanges = plan_exchanges(owners, stages, generation.rank)
        looks_closely = checks.trial.looks_closely
        accumulation.begin_loop(checks.batches, unit, exchanges, looks_closely=looks_closely)
        self._run.watchdog.is_in_batches = True

    def agree_on_gradients(self, news: Any = None) -> dict[str, Any]:
        """Make the gradients the mean. Return each task's `news`, if the model is replicated."""
        run, generation = self._run, self._run.active()
        accumulation, rollback = run.replica.built()[1], run.replica.rollback
        own = accumulation.end_loop(self.first_rank), self.checks.news(), news
        if rollback:
            told = self._vote(own)
        else:
            values = generation.world.group.allgather(own)
            told = dict(zip(generation.layout.tasks, values, strict=True))
        run.watchdog.end_batches()
        reports = [LoopReport(*report) for report, *_ in told.values()]
        check_reports(reports, is_sharded=not rollback)
        is_finite = all(report.is_finite for report in reports)
        if not self.checks.take_news({t: each[1] for t, each in told.items()}, is_finite=is_finite):
            raise _Repeat
        self.mean_loss, self._weight, has_made_calls = accumulation.average(reports)
        if rollback:
            self.mean_loss = float(self.mean_loss)  # a scaler's, while the device is still idle
            if has_made_calls:
                generation.confirm()
                self._vote()
            rollback.learn()
            rescue.note_change()
            generation.world.skips_call = self._before_own_collective
        self.seed("after")
        self.phase = Phase.AFTER_BATCHES
        return {task: each[2] for task, each in told.items()}

    def _vote(self, own: Any = None) -> dict[str, Any]:
        if (votes := self._run.vote(own, finding=self.checks.finding())) is None:
            if own:  # a later vote comes after all the batches
                self.checks.note_failed_vote()
            self.abandon()
        return votes

    def abandon(self) -> NoReturn:
        """Leave the block with no vote, as all tasks do."""
        self.give_up()
        raise _Repeat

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
        self.checks.remove_guards()
        run.watchdog.end_batches()
        with run.leaving_on_error():
            is_expected = not error or isinstance(error, _Repeat | Evicted) or run.is_loss(error)
            if error and not (is_expected or self.checks.take_error(error)):
                raise error
            try:
                self._end(phase, error)
            except Evicted:
                self.is_main = False  # the task's next exchange raises too, and it joins again
            finally:
                run.watchdog.end_step(stands=self.stands)
                if not self.stands:
                    run.journal.waste_attempt()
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
            run.vote(trouble=True, finding=self.checks.finding())
            self.checks.note_failed_vote()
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
        elif self._comes_in_time(future := run.group.nonblocking.allgather((Topic.OUTCOME, own))):
            outcomes = _outcomes_of(future)
        else:
            # A rescue needs what the program changes after the block, so the wait moves there.
            check = self.checks.shadow.check_optimizers
            run.unfinished_commit = lambda: check(_finished(_outcomes_of(future)))
            self._commit(main="")
            return
        if finished := _finished(outcomes):
            self.checks.shadow.check_optimizers(finished)
            self._commit(main=next(task for task in run.progress.layout.tasks if task in finished))
            if error:
                self.stands, run.proof = False, Proof.NEEDED
                replica.forget()
        elif error and not all(can_repeat for _, can_repeat, _ in outcomes.values()):
            raise error

    def _comes_in_time(self, future: Future) -> bool:
        """Wait for the call, but return False as soon as a rescue is due."""
        began = time.monotonic()
        with self._run.watchdog.counting_as(waiting=True):
            while True:
                try:
                    return not isinstance(future.exception(rescue.LOOK_SECONDS), DriverUnavailable)
                except CollectiveTimeout:
                    if rescue.is_due() and time.monotonic() - began >= rescue.RESCUE_SECONDS:
                        return False

    def learn_of_late_calls(self) -> None:
        """Prepare later steps for a rescue, if this one has made a call after the optimizer's."""
        if rescue.take_late_calls() and self._run.rescues and self._run.replica.rollback:
            self._run.replica.rollback.expect_late_calls()

    def _commit_sharded(self, error: BaseException | None) -> None:
        run, generation, replica = self._run, self._run.active(), self._run.replica
        (state, accumulation), costs = replica.built(), run.mirroring_cost
        assert replica.mirrors and accumulation.passes
        report, is_sound = accumulation.optimizer_report(), True
        loss: Tensor | float | None = None
        gradient = accumulation.gradient_sum
        plain: PlainState = {}
        digests = None
        cost = costs if self._takes_snapshot and costs.is_timing(generation.number) else None
        with run.noting_loss() as trouble:
            if not error:
                accumulation.passes.reshard()
                if isinstance(loss := self.mean_loss, Tensor):
                    loss = self.mean_loss = loss.to("cpu", non_blocking=True)
                if gradient is not None:
                    gradient = gradient.to("cpu", non_blocking=True)
                is_sound = self._are_newcomers_sound(report)
                if self._takes_snapshot and is_sound:
                    live = send_to_mirrors(state, generation, replica.mirrors, report, cost)
                else:
                    generation.confirm()
                if accumulation.is_check_due(report):
                    plain = describe_plain_state(state.optimizers)
                digests = self.checks.digest_weights()
                if self.is_replay and loss is not None:
                    self._check_replay(float(loss))
                # An accelerator's gradient is read only now, which spares the step a second wait.
                if is_sound and gradient is not None and not gradient.isfinite():
                    is_sound = self.checks.take_overflow()
        own = report, plain, digests, run.stop or not is_sound
        if (votes := run.vote(own, trouble=bool(error or trouble))) is None:
            return
        if any(stop for *_, stop in votes.values()):
            run.close_generation()
            return
        check_optimizers({task: each for task, (each, *_) in votes.items()})
        check_plain_state([each for _, each, *_ in votes.values()])
        if digests and not run.state_checks.are_alike(run, {t: v[2] for t, v in votes.items()}):
            run.close_generation()
            return
        self._commit(main=generation.layout.tasks[0])
        if loss is not None and run.settings.may_replay and not self.is_replay:
            latest = self.number, repr(float(loss))
            earlier = run.progress.losses if run.settings.exact else run.progress.losses[:1]
            run.progress = run.progress._replace(losses=(*earlier, latest))
        if self._takes_snapshot:
            self._keep_snapshot(live, cost)
        replica.watch_shards()
        run.replica.intercept_shards()

    def _are_newcomers_sound(self, report: OptimizerReport) -> bool:
        """A newcomer's shard must not stand unless it has been updated as the others were."""
        run, generation = self._run, self._run.active()
        if not self.checks.dealing.newcomers:
            return True
        generation.confirm()
        reports = generation.world.group.allgather(report)
        self.checks.shadow.check_optimizers(
            dict(zip(generation.layout.tasks, reports, strict=True))
        )
        run.state_checks.compare_newcomers(run)
        return not any(generation.world.group.allgather(run.is_turned_away))

    def _check_replay(self, loss: float) -> None:
        """A later step than the first can only warn, unless it starts from the very same bits."""
        run, is_exact = self._run, self._run.settings.exact
        is_first = is_exact or not run.progress.lacks_snapshot
        relative = 0 if is_exact else tolerance(run.replica.built()[1].find_epsilon())
        for _, recorded in (each for each in run.progress.losses if each[0] == self.number):
            share = relative if is_first else relative**0.5
            if not (found := describe_difference(self.number, loss, float(recorded), share)):
                return
            if is_first:
                run.save_and_stop(StateDiverged, f"{found}, so {_OUTSIDE_THE_STATE}")
            elif self.is_main:
                doubt = "training has amplified the rounding"
                log.warning(f"{found}. Unless {doubt}, {_OUTSIDE_THE_STATE}")

    def _keep_snapshot(self, live: Snapshot, cost: MirroringCost | None) -> None:
        run, began = self._run, time.monotonic()
        run.progress = run.progress.with_snapshot()
        run.commit_snapshot(live)
        if cost:
            run.await_device()
            cost.spent += time.monotonic() - began
            cost.note_snapshot(
                run.progress.step, speaks=self.is_main and not run.replica.in_framework
            )

    def _commit(self, main: str) -> None:
        run = self._run
        self.stands, self.is_main = True, main == run.group.task
        run.progress, run.replica.is_spoilt = run.progress.after_step(self._weight), False
        self.checks.note_commit(is_replay=self.is_replay)
        if run.rescues and not self.is_replay:
            may_replay = run.progress.is_sharded and run.settings.may_replay
            replay = run.replica.replay if may_replay else None
            run.late_changes.note_commit(run.replica.built()[0], replay)
        run.note_success()
        rescue.note_change()


def _outcomes_of(future: Future) -> dict[str, Any]:
    with rescue.waiting():
        messages = future.result()
    return on_topic(Topic.OUTCOME, future.members, messages)


def _finished(outcomes: dict[str, Any]) -> dict[str, Any]:
    return {task: report for task, (is_done, _, report) in outcomes.items() if is_done}
