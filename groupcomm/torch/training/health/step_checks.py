"""Watches one attempt at a step for batches that raise, kill their task or give a NaN."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from groupcomm.config.names import listing
from groupcomm.errors import ConfigError, DriverUnavailable, GroupCommError
from groupcomm.integration import IncidentKind
from groupcomm.interruptions import is_interruption
from groupcomm.log import log
from groupcomm.torch.training.dealing import Usual
from groupcomm.torch.training.exact.replicas import digest_weights
from groupcomm.torch.training.health.auditing import Audit
from groupcomm.torch.training.health.finiteness import are_finite
from groupcomm.torch.training.health.shadow import Observation, Shadow
from groupcomm.torch.training.health.summaries import Summary, find_difference
from groupcomm.torch.training.health.trials import NOT_FINITE, BatchFailure, Trial
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.standing import Proof

_KEY = "groupcomm/training/batch"  # and a task's name: the batch that it is in, after a loss
_STORE_SECONDS = 2.0


class _News(NamedTuple):
    """What a task adds to its report at the end of its batches."""

    pace: float  # its seconds for a batch, or 0
    overflow: BatchFailure | None  # its first batch whose gradient is not finite, if it has looked
    observation: Observation | None
    stream: Summary | None  # of the step's first example
    gradients: Sequence[tuple[int, int]]  # each audited batch, with its digest
    weights: tuple[int, int] | None  # the digests of an exact replica


class _Finding(NamedTuple):
    """What a task knows of why an attempt has failed."""

    explains: bool  # so the process groups are not to blame
    failure: BatchFailure | None
    has_waited_too_long: bool
    worked: Sequence[int]  # the batches that it has computed, if the step was on trial before


class StepChecks:
    """The step has so many `batches`, which `usual` deals to tasks that are all alike."""

    def __init__(self, run: Run, batches: int, usual: Usual) -> None:
        self._run, self._count, self._usual = run, batches, usual
        self._step, self._me = run.progress.step, run.group.task
        self.trial, self.dealing = run.progress.trial.of_step(self._step), run.deal()
        self.batches = [batch for batch in range(batches) if batch not in self.trial.skipped]
        self.is_newcomer, first = self._me in self.dealing.newcomers, self.batches[:1]
        observes = (
            first
            and self.dealing.newcomers
            and (self.is_newcomer or first[0] in self.share_of(self._me))
        )
        self.shadow = Shadow(run, self.dealing.newcomers, first[0] if observes else None)
        self.audit = Audit(run, run.plan_audits(self._step, self.batches, self.dealing))
        self._current: int | None = None
        self._failure: BatchFailure | None = None
        self._worked: list[int] = []
        self._is_repeated = False  # for a reason that all tasks know
        self._paces: list[float] = []
        self._overflowing: int | None = None  # the batch whose gradient stays not finite
        self._guards: list[Any] = []

    def share_of(self, task: str) -> list[int]:
        """Return the batches that count on a task."""
        return self.dealing.share(self.batches, task, self._usual)

    # The batches

    @contextlib.contextmanager
    def working_on(self, batch: int) -> Iterator[None]:
        """Surround the loading and the passes of a batch. After an error, it stays current."""
        run, trial, self._current = self._run, self.trial, batch
        run.watchdog.note_life()
        is_suspect = trial.hangs and batch in trial.suspects
        run.watchdog.bad_batch = f"{self._name(batch)}, which has hung before" if is_suspect else ""
        self._announce(batch)
        yield
        self._current = None
        looks = trial.looks_closely and not self._failure and batch in self.share_of(self._me)
        if looks and not run.replica.built()[1].is_finite_so_far():
            self._failure = BatchFailure(batch, self._me, NOT_FINITE)

    def _name(self, batch: int) -> str:
        return self._run.name_batch(self._step, batch)

    def _announce(self, batch: int | None) -> None:
        """A task that dies cannot say where. That costs a request, so only a repeat does it."""
        if self.trial.deaths and self._run.handle.has_driver:
            place = f"{self._run.progress.generation} {self._step} {batch}".encode()
            self._use_store("set", self._me, place)

    def _use_store(self, operation: str, task: str, value: bytes = b"") -> Any:
        with contextlib.suppress(DriverUnavailable, ConfigError):
            key = f"{_KEY}/{task}"
            return self._run.handle.use_store(operation, key, value, timeout=_STORE_SECONDS)
        return None

    def take_error(self, error: BaseException) -> bool:
        """Return whether a batch has raised this, so that it is to be tried on another task."""
        run = self._run
        if self._current is None or isinstance(error, GroupCommError) or is_interruption(error):
            return False
        error.add_note(f"groupcomm: {self._me} has raised this in {self._name(self._current)}")
        skips, replica = run.settings.on_bad_batch == "skip", run.replica
        # A framework has no spares, so a sharded model's task that has failed makes stand-ins.
        must_stand_in = replica.in_framework and replica.mirrors
        if must_stand_in and self._me in self.trial.failed_tasks and not self.share_of(self._me):
            return False
        if run.group.size == 1 and not (skips or run.progress.lacks_snapshot or must_stand_in):
            return False
        traceback.clear_frames(error.__traceback__)  # which may hold the memory that has run out
        run.own_error, cause = error, repr(error)
        if len(cause) > 300:  # a loader's worker puts its traceback before its message
            cause = f"{cause[:100]} ... {cause[-200:]}"
        log.warning(f"{self._me} has raised {cause} in {self._name(self._current)}")
        self._failure = BatchFailure(self._current, self._me, cause)
        return True

    def note_passes(self, batch: int) -> None:
        """Note that a batch has been computed."""
        if self.trial.failures and not self.is_newcomer:
            self._worked.append(batch)

    # The end of the batches

    def news(self) -> _News:
        """Return what the other tasks must hear once the batches are done."""
        run, own = self._run, self.share_of(self._me)
        self._announce(None)
        stopwatch, is_timed = run.replica.built()[1].stopwatch, own and run.replica.rollback
        stream = run.stream if run.settings.repeatable and run.watchdog.is_early else None
        start = stream.describe_start(self._step) if stream else None
        pace = stopwatch.read() / len(own) if is_timed else 0.0
        weights = self.digest_weights() if run.replica.rollback else None
        own_news = pace, self._failure, self.shadow.observation(), start
        return _News(*own_news, self.audit.list_digests(), weights)

    def digest_weights(self) -> tuple[int, int] | None:
        """Return what the replicas of an exact run compare before each commit."""
        run, layout = self._run, self._run.progress.layout
        if not (run.settings.exact and layout.tasks[1:]):
            return None
        return digest_weights(
            run.replica.built()[0],
            with_buffers=not run.replica.in_framework,  # where they differ until the step commits
            with_shards=len(layout.tasks) > layout.shard_size,
        )

    def take_news(self, told: dict[str, Any], *, is_finite: bool) -> bool:
        """Return whether the step goes on, given each task's `news`."""
        news = {task: _News(*each) for task, each in told.items()}
        self._paces = [each.pace for each in news.values()]
        members = {task: each for task, each in news.items() if task not in self.dealing.newcomers}
        starts = [each.stream for each in members.values() if each.stream]
        if any(find_difference(starts[0], each) for each in starts[1:]):
            raise ConfigError(
                "the tasks' streams give different examples, and each task takes only its share of "
                "what it reads: give all the whole stream, in the same order. If its examples are "
                "random by design, give Training repeatable=False"
            )
        if self._run.settings.exact and not self._are_bits_right(news):
            self._is_repeated = True
            return False
        for task, each in members.items():
            if each.observation:
                self.shadow.compare(task, Observation(*each.observation))
        overflows = [BatchFailure(*each.overflow) for each in members.values() if each.overflow]
        return is_finite or self.take_overflow(overflows)

    def _are_bits_right(self, news: dict[str, _News]) -> bool:
        """The weights come first, as a flipped bit in one task's shard may reach its neighbours."""
        run, newcomers = self._run, self.dealing.newcomers
        weights = {task: each.weights for task, each in news.items() if each.weights}
        gradients = {task: each.gradients for task, each in news.items() if task not in newcomers}
        dispute = self.audit.find_dispute(self.trial, gradients)
        if dispute and not weights and (own := self.digest_weights()):
            weights = dict(zip(news, run.active().world.group.allgather(own), strict=True))
        if weights and not run.state_checks.are_alike(run, weights):
            return False
        if dispute:
            self._set_trial(self.audit.judge(self.trial, dispute, self.dealing.workers))
        return not dispute

    def take_overflow(self, failures: Sequence[BatchFailure] = ()) -> bool:
        """The summed gradient is not finite. Return whether the step goes on all the same."""
        has_looked, self._failure = self.trial.looks_closely, None
        self._set_trial(self.trial.after_overflow(failures))
        if has_looked and failures:
            self._overflowing = self.trial.confirms(failures, is_alone=self._run.is_alone)
        elif has_looked:
            self._overflowing = self.batches[0]
        if failures and self._overflowing is None and self._run.is_main:
            batch, task, *_ = failures[0]
            log.warning(f"{self._name(batch)} gives {NOT_FINITE} on {task}, and is tried elsewhere")
        self._is_repeated = self._overflowing is None
        return not self._is_repeated

    def _set_trial(self, trial: Trial) -> None:
        run, before, self.trial = self._run, self.trial, trial
        run.progress = run.progress._replace(trial=trial)
        skipped = trial.skipped[len(before.skipped) :]
        failed = (each.batch for each in trial.failures if each not in before.failures)
        for batch in sorted({*failed, *skipped, trial.bad_batch} - {-1}):
            own = [each for each in (*before.failures, *trial.failures) if each.batch == batch]
            causes = listing(dict.fromkeys(each.cause for each in own)) or NOT_FINITE
            problem = trial.verdict if batch == trial.bad_batch else f"gives {causes}"
            reason = f"micro-batch {batch} {problem}" + ", and is skipped" * (batch in skipped)
            tasks = list(dict.fromkeys(each.task for each in own))
            run.journal.note(IncidentKind.BAD_BATCH, tasks, reason, batch)
            if batch in skipped and run.is_main:
                log.warning(f"the run skips {self._name(batch)}, which gives {causes}")

    # An optimizer's step on a gradient that is not finite

    def guard_optimizers(self, refuse: Callable[[], object]) -> None:
        """If the gradient is not finite, call `refuse` when an optimizer is about to step on it."""
        if self._overflowing is not None:
            hook = functools.partial(self._before_optimizer, refuse)
            optimizers = self._run.replica.built()[0].optimizers.values()
            if len(optimizers) > 1 and (rollback := self._run.replica.rollback):
                rollback.copy_all()  # as one may have stepped when another is refused
            self._guards = [optimizer.register_step_pre_hook(hook) for optimizer in optimizers]

    def _before_optimizer(
        self, refuse: Callable[[], object], optimizer: Optimizer, *_: Any
    ) -> None:
        if not self.may_step(optimizer):
            refuse()

    def may_step(self, optimizer: Optimizer) -> bool:
        """Return False, and condemn the batch, if the program has left the gradient not finite."""
        run = self._run
        if self._overflowing is None or hasattr(optimizer, "found_inf"):  # which a scaler sets
            return True
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        run.replica.stop_intercepting()  # as this reads the shards themselves
        is_finite = are_finite(parameter.grad for parameter in parameters)
        run.replica.intercept_shards()
        if all(
            run.active().world.group.allgather(is_finite) if run.replica.mirrors else [is_finite]
        ):
            return True
        skips = run.settings.on_bad_batch == "skip"
        self._set_trial(self.trial.condemn(self._overflowing, skips=skips, batches=self._count))
        return False

    def remove_guards(self) -> None:
        """Undo `guard_optimizers`."""
        while self._guards:
            self._guards.pop().remove()

    # The outcome

    def finding(self) -> _Finding:
        """Return what this task adds to its vote."""
        has_raised = self._failure and self._failure.cause != NOT_FINITE
        is_late = self._run.watchdog.has_waited_too_long
        explains = bool(has_raised or self._is_repeated)
        return _Finding(explains, self._failure if has_raised else None, is_late, self._worked)

    def note_failed_vote(self) -> None:
        """Learn from an attempt that has failed in its batches."""
        run, trial = self._run, self.trial
        findings = [_Finding(*each) for each in run.findings.values()]
        raised = (BatchFailure(*each.failure) for each in findings if each.failure)
        failures = [each for each in raised if each.task not in self.dealing.newcomers]
        if self.is_newcomer and self._failure and not failures:
            run.turn_away(self._failure.cause)
        if failures:
            skips = run.settings.on_bad_batch == "skip"
            worked = {batch for each in findings for batch in each.worked}
            trial = trial.after_errors(
                failures, worked, is_alone=run.is_alone, skips=skips, batches=self._count
            )
        if lost := [task for task in self.dealing.workers if task not in run.group.members]:
            batches = {batch for task in lost for batch in self._find_batches_of(task)}
            is_hang = any(each.has_waited_too_long for each in findings)
            trial = trial.after_deaths(batches, is_hang=is_hang)
        if trial is not self.trial:
            self._set_trial(trial)

    def _find_batches_of(self, lost: str) -> list[int]:
        if not self.trial.deaths:
            return self.share_of(lost)
        *attempt, batch = (self._use_store("get", lost) or b"?").decode().split()
        is_current = attempt == [str(self._run.progress.generation), str(self._step)]
        return [int(batch)] if is_current and batch.isdigit() else []

    def note_commit(self, *, is_replay: bool) -> None:
        """The step stands."""
        run, trial = self._run, self.trial
        if run.progress.trial.step <= self._step:  # a replay leaves a later step's record alone
            is_finite, workers = self._overflowing is None, self.dealing.workers
            after = trial.after_commit(workers, is_finite=is_finite, batches=self._count)
            run.progress = run.progress._replace(trial=after)
        if self.dealing.workers == run.progress.layout.tasks and not trial.looks_closely:
            run.balancer.note(self._paces, len(self.batches))
            slowest = run.balancer.slowest
            run.journal.slow_task = "" if slowest is None else self.dealing.workers[slowest]
        was_troubled = trial.looks_closely or bool(trial.failures)
        run.state_checks.note_step(was_troubled=was_troubled, is_replay=is_replay)
        if run.proof is Proof.NEEDED:
            run.proof = Proof.SHADOWED if self.is_newcomer else Proof.GIVEN
            run.state_checks.note_arrival()
        run.audited |= dict.fromkeys(run.newcomers, self._step)  # as a shadow is an audit too
        run.newcomers = ()
