"""Tells a bad micro-batch from a faulty task, by how the attempts at one step have failed.

A `Trial` is a part of the run's progress, so all tasks draw the same conclusions. It does no I/O.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from groupcomm.torch.training.health.audits import BatchDigest, choose_arbiter, find_faulty

NOT_FINITE = "a gradient that is not finite"
_IN_SUM = "is the first of a step whose batches' gradients add up to one that is not finite"
_MOST_ATTEMPTS = 6  # that leave it open which is at fault, as when every batch raises
_MOST_SKIPPED = 100  # in a row: beyond that the program is at fault, and not its data
_DEATHS, _HANGS = 3, 2  # in a row in one batch. Unrelated deaths do coincide.


class BatchFailure(NamedTuple):
    """One task has not been able to compute one micro-batch."""

    batch: int
    task: str
    cause: str  # an exception as text, or `NOT_FINITE`
    is_replaced: bool = False  # so the task that has this name now is not to blame


class Trial(NamedTuple):
    """What is known of the one step that is being repeated, and what earlier ones have left."""

    changes: int = 0  # comes first, so that the newer of two records is the greater
    step: int = -1
    attempts: int = 0  # with failures, since the last batch was skipped
    failures: tuple[BatchFailure, ...] = ()
    worked: tuple[int, ...] = ()  # the batches that some task has computed meanwhile
    looks_closely: bool = False  # at each batch's gradient, since the sum was not finite
    suspects: tuple[int, ...] = ()  # the batches that the lost tasks may have been in
    deaths: int = 0
    hangs: int = 0  # among those deaths
    skipped: tuple[int, ...] = ()
    bad_batch: int = -1
    verdict: str = ""  # what is wrong with that batch. It stops the run.
    at_fault: tuple[str, ...] = ()  # after a commit: the tasks that must leave
    doubted: tuple[str, ...] = ()  # tasks that have once been alone in giving `NOT_FINITE`
    skipped_in_row: int = 0  # in earlier steps that had no other batch
    dispute: tuple[BatchDigest, ...] = ()  # over one batch, whose audit has yet to be settled

    @classmethod
    def received(cls, fields: Sequence[Any]) -> "Trial":
        """Restore the named tuples, which travel as plain ones."""
        trial = cls(*fields)
        failures = tuple(map(BatchFailure._make, trial.failures))
        return trial._replace(
            failures=failures, dispute=tuple(map(BatchDigest._make, trial.dispute))
        )

    @property
    def failed_tasks(self) -> set[str]:
        """The tasks that get no batches, for as long as there are others."""
        return {failure.task for failure in self.failures}

    def count_failures(self) -> Counter[str]:
        """Return how often each task has failed in this step."""
        return Counter(failure.task for failure in self.failures)

    def of_step(self, step: int) -> "Trial":
        """Return the record of this step, which is blank unless it is the one on trial."""
        if step == self.step:
            return self
        return Trial(self.changes, step, doubted=self.doubted, skipped_in_row=self.skipped_in_row)

    def needs_checkpoint(self, members: Collection[str]) -> bool:
        """Return whether the next attempt may be the one that ends the run, or its last task."""
        has_lost_any = self.deaths or not self.failed_tasks.issubset(members)
        return self.deaths >= _DEATHS - 1 or bool(has_lost_any and len(members) == 1)

    def _with(self, **fields: Any) -> "Trial":
        return self._replace(changes=self.changes + 1, **fields)

    def _count_witnesses(self, batch: int) -> int:
        """A task that has failed on a batch that works says nothing of the other batches."""
        faulty = {failure.task for failure in self.failures if failure.batch in self.worked}
        tasks = {failure.task for failure in self.failures if failure.batch == batch}
        return len(tasks - faulty if self.attempts < _MOST_ATTEMPTS else tasks)

    def _describe(self, batch: int) -> str:
        own = (failure for failure in self.failures if failure.batch == batch)
        return ", and ".join(dict.fromkeys(f"gives {f.cause} on {f.task}" for f in own))

    def after_errors(
        self,
        failures: Sequence[BatchFailure],
        worked: Collection[int],
        *,
        is_alone: bool,
        skips: bool,
        batches: int,
    ) -> "Trial":
        """Return the record once some batches have raised. A lone task retries only to skip."""
        trial = self._with(
            failures=(*self.failures, *failures),
            worked=tuple(sorted({*self.worked, *worked})),
            attempts=self.attempts + 1,
        )
        is_repeated = not skips or any(each[:2] == failures[0][:2] for each in self.failures)
        bad = {f.batch for f in failures if trial._count_witnesses(f.batch) > 1}
        for batch in sorted(bad or {failures[0].batch} if is_alone and is_repeated else bad):
            trial = trial if trial.verdict else trial.condemn(batch, skips=skips, batches=batches)
        if trial.attempts >= _MOST_ATTEMPTS and not trial.verdict:
            return trial.condemn(failures[0].batch, skips=False, batches=batches)
        return trial

    def after_overflow(self, failures: Sequence[BatchFailure]) -> "Trial":
        """Return the record once the gradient is not finite. `failures` name the batches."""
        failures = (*self.failures, *failures)
        return self._with(failures=failures, attempts=self.attempts + 1, looks_closely=True)

    def confirms(self, failures: Sequence[BatchFailure], *, is_alone: bool) -> int | None:
        """Return a batch among these that another attempt would not cure, if there is one."""
        is_last = is_alone or self.attempts >= _MOST_ATTEMPTS
        batches = (failure.batch for failure in failures)
        return next((each for each in batches if is_last or self._count_witnesses(each) > 1), None)

    def condemn(self, batch: int, *, skips: bool, batches: int) -> "Trial":
        """Return the record once a batch is known to be bad, of a step with so many."""
        skipped, verdict = (*self.skipped, batch), self._describe(batch) or _IN_SUM
        in_row = self.skipped_in_row + len(skipped) if len(skipped) == batches else 0
        if skips and (in_row >= _MOST_SKIPPED or (in_row > 1 and not self.step)):
            verdict += f", and the {in_row - 1} before it were skipped"
        elif skips:
            others = tuple(failure for failure in self.failures if failure.batch != batch)
            return self._with(skipped=skipped, failures=others, attempts=0)
        return self._with(bad_batch=batch, verdict=verdict)

    def after_deaths(self, batches: Collection[int], *, is_hang: bool) -> "Trial":
        """Return the record once tasks were lost, each in one of these batches."""
        common = tuple(batch for batch in self.suspects if batch in batches)
        deaths, hangs = (self.deaths, self.hangs) if common else (0, 0)
        trial = self._with(
            suspects=common or tuple(sorted(batches)),
            deaths=deaths + bool(batches),
            hangs=hangs + bool(batches and is_hang),
        )
        if trial.deaths < _DEATHS and trial.hangs < _HANGS:
            return trial
        how = (
            "hung" if trial.hangs == trial.deaths else "killed or hung" if trial.hangs else "killed"
        )
        verdict = f"has {how} {trial.deaths} tasks in a row"
        return trial._replace(bad_batch=common[0], verdict=verdict)

    def after_arrivals(self, tasks: Collection[str]) -> "Trial":
        """Return the record once these have joined, perhaps under the names of lost tasks."""
        failures = tuple(
            f._replace(is_replaced=f.is_replaced or f.task in tasks) for f in self.failures
        )
        doubted = tuple(task for task in self.doubted if task not in tasks)
        is_same = (failures, doubted) == (self.failures, self.doubted)
        return self if is_same else self._with(failures=failures, doubted=doubted)

    def after_dispute(
        self, dispute: Sequence[BatchDigest], places: Mapping[str, object], verdict: str
    ) -> "Trial":
        """Return the record once tasks differ on a batch. The `verdict` stops the run."""
        if faulty := find_faulty(dispute, places):
            return self._with(dispute=(), at_fault=faulty)
        is_news = {claim.task for claim in dispute} != {claim.task for claim in self.dispute}
        is_open = is_news and choose_arbiter(dispute, places)
        return self._with(dispute=tuple(dispute), verdict="" if is_open else verdict)

    def after_commit(self, workers: Collection[str], *, is_finite: bool, batches: int) -> "Trial":
        """Return the record once the `workers` have made the step. Who has failed was at fault."""
        failures = [f for f in self.failures if f.task not in workers and not f.is_replaced]
        raised = {f.task for f in failures if f.cause != NOT_FINITE}
        overflowed = {f.task for f in failures if f.cause == NOT_FINITE and is_finite}
        return Trial(
            self.changes + 1,
            at_fault=tuple(sorted(raised | overflowed.intersection(self.doubted))),
            doubted=tuple(sorted(overflowed.union(self.doubted))),
            skipped_in_row=(self.skipped_in_row + batches) * (len(self.skipped) == batches),
        )
