"""One task's part in a run: its place in the job, how far the run has come, and the votes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from groupcomm.config.names import check_seconds
from groupcomm.errors import (
    CollectiveFailed,
    CollectiveMismatch,
    CollectiveTimeout,
    GroupCommError,
    GroupShutdown,
    OutOfGroup,
    Retired,
    StateDiverged,
)
from groupcomm.group import Group
from groupcomm.integration import GroupHandle, IncidentKind
from groupcomm.interruptions import is_interruption
from groupcomm.runtime.settings import read_seconds
from groupcomm.torch import rescue
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.devices import await_device
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.backends import DEPARTURE
from groupcomm.torch.training.dealing import Balancer, Dealing, choose_dealing
from groupcomm.torch.training.exact.platform import describe_platform, make_deterministic
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.health.audits import choose_arbiter, choose_auditor, list_places
from groupcomm.torch.training.health.late_changes import LateChanges
from groupcomm.torch.training.health.lateness import StepWatchdog
from groupcomm.torch.training.health.state_checks import StateChecks
from groupcomm.torch.training.joining import forget_job, join_job, rejoin_job
from groupcomm.torch.training.journal import Journal
from groupcomm.torch.training.layout import Host
from groupcomm.torch.training.mirroring import MirroringCost
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.seeds import derive_seed
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import Proof, RunProgress
from groupcomm.torch.training.streams import StreamBatches

_FUTILE_ATTEMPTS = 3
_latest: list["Run"] = []  # a process has one set of process groups, so a later run takes them over


class Topic(IntEnum):
    """What a task says in an exchange. A waiting spare gives its standing in all of them."""

    STANDING, VOTE, OUTCOME = range(3)


class Run:
    """`job` is the process group of all the job's tasks. It heals, and its calls are the votes."""

    job: ProcessGroup

    def __init__(
        self, settings: TrainingSettings, replica: Replica, step_timeout: float | None = None
    ) -> None:
        self.settings, self.replica, self.device = settings, replica, replica.device
        self.progress = RunProgress.at_start(settings.global_batch)
        self.generation: Generation | None = None
        self.rescues = False  # whether there is a folder for rescue checkpoints
        self.step_start: RunProgress | None = None  # while the program is in the body of its loop
        self.unfinished_commit: Callable[[], object] | None = None  # the next exchange waits for it
        self.is_behind = False  # a newcomer, whose program has yet to reach the members' step
        self.ended: BaseException | None = None
        self.stop: tuple[str, ...] = ()  # as in a `Standing`
        self.mirroring_cost, self.journal = MirroringCost(), Journal()
        if step_timeout is None:
            step_timeout = read_seconds("GROUPCOMM_STEP_TIMEOUT")
        limit = None if step_timeout is None else check_seconds("step_timeout", step_timeout)
        self.watchdog, self.state_checks = StepWatchdog(limit), StateChecks(settings.exact)
        if settings.exact:
            make_deterministic()
        self.platform = describe_platform(self.device) if settings.exact else ""
        self.is_data_checked = False  # for being repeatable, in a framework's exact run
        self.hosts: dict[str, Host] = {}  # of the members
        self.audited: dict[str, int] = {}  # the step of each task's last clean audit
        self.late_changes, self.balancer = LateChanges(), Balancer(0)
        self.stream: StreamBatches | None = None
        self.is_in_loop = False
        self.fixed_size = 0  # the tasks that a step needs, if its batches make collective calls
        self.may_balance = True
        self.proof = Proof.GIVEN
        self.proven: tuple[str, ...] = ()  # the members whose proof is given
        self.turned_away: tuple[str, ...] = ()  # those that have failed theirs
        self.newcomers: tuple[str, ...] = ()  # the layout's tasks that must shadow the next step
        self.own_error: BaseException | None = None  # of a batch on trial, or of a failed proof
        self.is_turned_away = self.has_stopped = False
        self.savers = 1  # how many of the first tasks write a replicated model as they leave
        self.uncompared_save = 0  # as in a `Standing`
        self.findings: dict[str, Any] = {}  # as the tasks gave them in the last vote that failed
        self.list_examples: Callable[[int, int], list[Any]] = lambda step, batch: []
        self.save_alone: Callable[[], object] = lambda: None
        self._failures: list[int] = []  # the job's version at each attempt that failed in a row

    @property
    def group(self) -> Group:
        """The job's tasks."""
        return self.job.group

    @property
    def handle(self) -> GroupHandle:
        """This task's membership of the job."""
        return self.job.handle

    @property
    def is_main(self) -> bool:
        """Whether this is the first task of the layout that is still a member."""
        members = self.group.members
        return self.group.task == next(
            task for task in (*self.progress.layout.tasks, *members) if task in members
        )

    @property
    def saves_on_leaving(self) -> bool:
        """Whether this task has shards, or is the main one by the driver's latest word."""
        is_main = self.group.task in self._list_remaining()[:1]
        return not self.has_stopped and (self.progress.is_sharded or is_main)

    @property
    def backs_up_on_leaving(self) -> bool:
        """Whether this task is next after the main one."""
        return not self.has_stopped and self.group.task in self._list_remaining()[1 : self.savers]

    def _list_remaining(self, *others: str) -> list[str]:
        members = {*self.handle.newest_view.names, *others}
        return [task for task in self.progress.layout.tasks if task in members]

    @property
    def is_alone(self) -> bool:
        """Whether there is no other task on which a batch could be tried."""
        return len(set(self.proven).intersection(self.group.members)) < 2

    def deal(self, *, as_usual: bool = False) -> Dealing:
        """Return who gets the next step's batches, or with `as_usual` those of a later one."""
        tasks = self.progress.layout.tasks
        is_even = self.fixed_size or self.settings.exact  # whose tasks go in step
        counts = self.balancer.counts if self.may_balance and not is_even else ()
        if as_usual or self.fixed_size:
            return Dealing(tasks, counts=counts)
        trial = self.progress.trial.of_step(self.progress.step)
        return choose_dealing(tasks, self.newcomers, trial.count_failures(), trial.attempts, counts)

    def plan_audits(self, step: int, batches: Sequence[int], dealing: Dealing) -> dict[int, str]:
        """Return the task that is to compute each of the audited batches too."""
        settings, workers, audits = self.settings, dealing.workers, dict[int, str]()
        if not settings.audit:
            return audits
        places, dispute = (
            list_places(workers, self.hosts),
            self.progress.trial.of_step(step).dispute,
        )
        for number, batch in enumerate(batches if workers[1:] else ()):
            if derive_seed(settings.seed, "audit", step, batch) % 2**32 < settings.audit * 2**32:
                turn, owner = divmod(number, len(workers))
                audits[batch] = choose_auditor(workers[owner], places, step + turn)
        if dispute and (arbiter := choose_arbiter(dispute, places)):
            audits[dispute[0].batch] = arbiter
        return audits

    def name_batch(self, step: int, batch: int) -> str:
        """Return a micro-batch and its examples, for a message."""
        indices = ", ".join(map(str, self.list_examples(step, batch)))
        return f"micro-batch {batch} of step {step}" + f" (examples {indices})" * bool(indices)

    def active(self) -> Generation:
        """Return the process groups of a task that trains."""
        assert self.generation
        return self.generation

    def commit_snapshot(self, live: Snapshot) -> None:
        """Make what the mirrors have just got the state to go back to."""
        self.replica.commit_snapshot(live, self.progress.step)
        self.journal.note_snapshot(self.progress.step)

    def await_device(self) -> None:
        """Wait for the device's queued work, such as its copies to host memory."""
        await_device(self.device, self.handle.settings.policy.timeout)

    # Coming and going

    def join(self) -> None:
        """Join the job, unless the program has done that with `init_process_group`."""
        rescue.stop_watching()
        while _latest:
            _latest.pop().release()
        self._take_place(join_job())
        _latest.append(self)

    def rejoin(self) -> None:
        """After an eviction, come back as a newcomer."""
        self.close_generation()
        self.replica.forget()
        self.unfinished_commit = None
        self._take_place(rejoin_job(self.job))

    def _take_place(self, job: ProcessGroup) -> None:
        self.job, has_trained = job, job.handle.begin_safe_points()
        self.is_behind = not (job.handle.is_founder or has_trained)
        self.proof = Proof.NEEDED if self.is_behind else Proof.GIVEN
        self.own_error = self.own_error if self.is_turned_away else None  # which it will raise
        own = weakref.ref(self)
        self.watchdog.holders = lambda: run._list_holders() if (run := own()) else None
        self.watchdog.watch(job.handle, saves_in_batches=self.rescues)
        self._departures = len(job.handle.departures) if has_trained else 0
        job.handle.report_run(self.journal.report_if_main, rescue.seconds_in_backend)

    def note_departures(self, waited: float) -> None:
        """Enter in the journal those who have gone since the last call."""
        for gone in self.handle.departures[self._departures :]:
            is_unproven = bool(self.proven) and gone.task not in self.proven
            is_newcomer = is_unproven or gone.task in self.turned_away
            self.journal.note_departure(gone, is_newcomer=is_newcomer, waited=waited)
            self._departures += 1
            is_saver = gone.task in self._list_remaining(gone.task)[: self.savers]
            # One that is lost may have saved first. A Trainer's loss must not show in its folder.
            may_have_saved = gone.has_left or (self.rescues and not gone.graceful)
            if is_saver and may_have_saved and not (is_newcomer or self.progress.is_sharded):
                self.uncompared_save = self.progress.step

    def _list_holders(self) -> tuple[str, ...] | None:
        """Return the tasks that have each part of the state, if this task may have any evicted."""
        layout, mirrors = self.progress.layout, self.replica.mirrors
        if not (self.is_in_loop and self.replica.has_state and self.group.task in layout.tasks):
            return None
        if not mirrors:
            return ()
        tasks, width, keepers = layout.tasks, layout.shard_size, mirrors.keepers
        copies = ((*tasks[n::width], tasks[keepers.get(n, n)]) for n in range(width))
        return tuple(map(" ".join, copies))

    def close_generation(self) -> None:
        """Leave the process groups, which makes the other tasks give theirs up too."""
        if self.generation:
            self.generation.close()

    def release(self) -> None:
        """Give up the process groups, and the hooks and buffers that a later step would remake."""
        self.close_generation()
        self.replica.release()
        self.late_changes.release()
        self.watchdog.stop()
        if self in _latest:
            _latest.remove(self)

    @contextlib.contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Take the task out of the job if the block raises, as it is then out of step."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self._leave(error)
            raise

    def _leave(self, error: BaseException) -> None:
        if self.ended:
            return
        self.ended = GroupShutdown(f"this task has left the run, after {error!r}")
        if not hasattr(self, "job"):
            return
        saves = self.saves_on_leaving and not isinstance(error, OutOfGroup | Retired)
        is_sharded = self.progress.is_sharded
        try:
            if saves and is_sharded:  # first, as the others may need its shards to go on
                self.close_generation()
                self.save_alone()
        finally:
            self.handle.abandon(error)
            self.close_generation()
            forget_job(self.job)
        if saves and not is_sharded:
            self.save_alone()

    def stop_unsaved(self, error: type[GroupCommError], message: str) -> NoReturn:
        """Raise the error, over a state that must not displace a checkpoint."""
        self.has_stopped, step, saved = True, self.progress.step, self.progress.saved
        kept = (
            f"keeps its checkpoint of step {saved}" if saved and self.rescues else "saves nothing"
        )
        raise error(f"{message}. The run stops at step {step}, and {kept}")

    def turn_away(self, difference: str) -> None:
        """Have this newcomer leave, once the others can do without it."""
        self.is_turned_away = True
        self.own_error = self.own_error or StateDiverged(
            f"the newcomer {self.group.task} is turned away: {difference}. Its script or its data "
            "differ from those that the run began with, or the step depends on something that is "
            "not in the state, such as a variable or a random generator of the script's"
        )

    def save_and_stop(self, error: type[GroupCommError], message: str) -> None:
        """Have all tasks raise the error at their next exchange, once they have saved the state."""
        self.stop = self.stop or (error.__name__, message)

    # Losses and votes

    def is_loss(self, error: BaseException) -> bool:
        """Return whether an error comes from a loss that has broken the process groups."""
        if is_interruption(error) or isinstance(error, CollectiveMismatch | CollectiveTimeout):
            return False
        return bool(self.generation and self.generation.failure)

    @contextlib.contextmanager
    def noting_loss(self) -> Iterator[list[BaseException]]:
        """End the block if it meets a loss. The list then has the error."""
        noted: list[BaseException] = []
        try:
            yield noted
        except Exception as error:
            if not self.is_loss(error):
                raise
            noted.append(error.with_traceback(None))

    def exchange(self, topic: Topic, own: Any) -> dict[str, Any]:
        """Return the value of each member that speaks of the same topic."""
        if finish := self.unfinished_commit:
            self.unfinished_commit = None
            finish()
        messages = self.group.allgather((topic, own))
        return on_topic(topic, self.group.members, messages)

    def vote(
        self,
        own: Any = None,
        *,
        trouble: bool = False,
        tasks: tuple[str, ...] = (),
        finding: tuple[Any, ...] = (),
    ) -> dict[str, Any] | None:
        """Return the values of the layout's tasks, or None unless all have done their part.

        A `finding` begins with whether it explains the trouble, and so clears the groups.
        """
        reason = ""
        if trouble:
            reason = self.active().failure or "its process groups are broken"
            self.close_generation()
        votes = self.exchange(Topic.VOTE, (reason, own, finding))
        tasks = tasks or self.progress.layout.tasks
        if all(task in votes and not votes[task][0] for task in tasks):
            return {task: votes[task][1] for task in tasks}
        self.close_generation()
        self.findings = {task: each[2] for task, each in votes.items() if each[2]}
        if not any(explains for explains, *_ in self.findings.values()):
            self._count_failure({task: votes[task][0] for task in tasks if task in votes})
        return None

    def _count_failure(self, reasons: dict[str, str]) -> None:
        task = max(reasons, key=lambda task: reasons[task] not in ("", DEPARTURE), default="")
        if reasons.keys() == {*self.progress.layout.tasks} and reasons:
            self.journal.note(IncidentKind.REPEAT, [task], reasons[task], self.progress.step)
        self._failures = [*self._failures[1 - _FUTILE_ATTEMPTS :], self.group.version]
        if self._failures == [self.group.version] * _FUTILE_ATTEMPTS:
            raise CollectiveFailed(
                f"the {self.settings.backend} process groups failed {_FUTILE_ATTEMPTS} times in a "
                f"row, though no task was lost. On {task}: {reasons[task]}",
                task,
                reasons[task],
            )

    def note_success(self) -> None:
        """Note that the process groups have carried some real work."""
        self._failures = []


def on_topic(topic: Topic, members: tuple[str, ...], messages: list[Any]) -> dict[str, Any]:
    """Return, by task, the values of those messages of an exchange that are on the topic."""
    return {t: value for t, (said, value) in zip(members, messages, strict=True) if said == topic}
