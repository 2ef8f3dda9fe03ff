"""One attempt's audits: compares the gradients of the batches that two tasks have computed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from groupcomm.config.names import listing
from groupcomm.errors import FailedAudit
from groupcomm.integration import IncidentKind
from groupcomm.log import log, warn_once
from groupcomm.torch.training.health.audits import BatchDigest, find_dispute, list_places
from groupcomm.torch.training.health.trials import Trial
from groupcomm.torch.training.run import Run

_NOT_REPEATABLE = (
    "Either a device computes wrongly, or the step depends on something outside the state, such "
    "as the task's rank, the clock or a random generator of the script's"
)


class Audit:
    """`auditors` has the second task for each audited batch."""

    def __init__(self, run: Run, auditors: Mapping[int, str]) -> None:
        self._run, self._auditors, self._step = run, auditors, run.progress.step

    def covers(self, batch: int) -> bool:
        """Return whether the batch is audited."""
        return batch in self._auditors

    def list_digests(self) -> list[tuple[int, int]]:
        """Return the audited batches that this task has computed, each with its digest."""
        digests = self._run.replica.built()[1].digests if self._auditors else {}
        return [(batch, digest) for batch, digest in digests.items() if self.covers(batch)]

    def find_dispute(
        self, trial: Trial, digests: Mapping[str, Sequence[tuple[int, int]]]
    ) -> tuple[BatchDigest, ...]:
        """Return what the tasks have got for a batch on which they differ, if there is one."""
        if self._run.settings.audit and not self._run.progress.layout.tasks[1:]:
            warn_once("an audit needs a second task, so there is none while the run has only one")
        claims = [
            BatchDigest(batch, task, each) for task, own in digests.items() for batch, each in own
        ]
        if not (dispute := find_dispute([*trial.dispute, *claims])):
            self._note_clean(claims)
        return dispute

    def judge(self, trial: Trial, dispute: Sequence[BatchDigest], workers: Sequence[str]) -> Trial:
        """Return the trial with the dispute, or with its outcome."""
        run = self._run
        run.progress = run.progress._replace(losses=())  # a replay may rightly give others
        name, tasks = run.name_batch(self._step, dispute[0].batch), {c.task for c in dispute}
        problem = f"{listing(sorted(tasks))} get different gradients for {name}"
        verdict = f"{problem}, and no other task can settle which is right. {_NOT_REPEATABLE}"
        trial = trial.after_dispute(dispute, list_places(workers, run.hosts), verdict)
        if trial.dispute:
            run.journal.note(IncidentKind.AUDIT, sorted(tasks), problem, self._step)
            if run.is_main and not trial.verdict:
                log.warning(f"{problem}, so the step is repeated, and another task computes it too")
            return trial
        for task in trial.at_fault:
            right = listing(sorted(tasks.difference(trial.at_fault)))
            self._announce(task, f"{task} has got another gradient than {right} for {name}")
        return trial

    def _note_clean(self, claims: Sequence[BatchDigest]) -> None:
        counts = Counter(claim.batch for claim in claims)
        self._run.audited |= {c.task: self._step for c in claims if counts[c.batch] > 1}
        if 1 in counts.values():
            warn_once(
                "the program passes over stand-ins, so their audits are void: call step.backward "
                "for a stand-in as for any other batch"
            )

    def _announce(self, task: str, problem: str) -> None:
        run, last = self._run, self._step - 1
        clean = run.audited.pop(task, None)
        first = 0 if clean is None else clean + 1
        since = (
            "no clean audit of it is known"
            if clean is None
            else f"its last clean audit was in step {clean}"
        )
        steps = f"steps {first} to {last} are" if first < last else f"step {last} is"
        doubt = f"{steps if first <= last else 'no earlier step is'} in doubt, as {since}"
        message = f"{problem}, so its device is faulty and it leaves the run. Now {doubt}"
        run.journal.note(IncidentKind.AUDIT, [task], message, self._step)
        if task == run.group.task:
            run.own_error = FailedAudit(message)
        sound = (each for each in run.progress.layout.tasks if each != task)
        if run.group.task == next(sound):
            log.warning(message)
