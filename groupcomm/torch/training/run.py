"""One task's part in a run: its place in the job, how far the run has come, and the votes."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from _groupcomm_torch import NAME
from groupcomm.errors import (
    CollectiveFailed,
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    GroupShutdown,
)
from groupcomm.group import Group
from groupcomm.interruptions import is_interruption
from groupcomm.runtime.schedulers import read_placement
from groupcomm.torch import private, rescue
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.training.backends import DEPARTURE
from groupcomm.torch.training.generation import Generation, make_default
from groupcomm.torch.training.layout import Layout
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.settings import TrainingSettings

_FUTILE_ATTEMPTS = 3
_latest: list["Run"] = []  # a process has one set of process groups, so a later run takes them over


class RunProgress(NamedTuple):
    """What all members know alike, spares too."""

    step: int = 0
    saved: int = 0  # the step of the last checkpoint
    weight_unit: float = 1.0  # a power of two near the last sum of weights, which keeps scales sane
    generation: int = 0  # none has been made yet
    layout: Layout = Layout()
    is_sharded: bool = False

    @classmethod
    def at_start(cls, settings: TrainingSettings) -> "RunProgress":
        """Return the progress of a run that has made no step."""
        return cls(weight_unit=_power_of_two(settings.global_batch))


class Run:
    """`job` is the process group of all the job's tasks. It heals, and its calls are the votes."""

    job: ProcessGroup

    def __init__(self, settings: TrainingSettings, replica: Replica, device: torch.device) -> None:
        self.settings, self.replica, self.device = settings, replica, device
        self.progress = RunProgress.at_start(settings)
        self.generation: Generation | None = None
        self.in_step = False
        self.rescues = False  # `Training` has a folder for them
        self.step_start: RunProgress | None = None  # while the program is in the body of its loop
        self.unfinished_commit: Callable[[], object] | None = None  # the next `gather` waits for it
        self.is_behind = False  # a newcomer, whose program has yet to reach the members' step
        self.ended: BaseException | None = None
        self._failures: list[int] = []  # the job's version at each attempt that failed in a row

    @property
    def group(self) -> Group:
        """The job's tasks."""
        return self.job.group

    @property
    def is_main(self) -> bool:
        """Whether this is the first task of the layout that is still a member."""
        members = self.job.handle.view.ranks
        return self.group.task == next(
            t for t in (*self.progress.layout.tasks, *members) if t in members
        )

    def active(self) -> Generation:
        """Return the process groups of a task that trains."""
        assert self.generation
        return self.generation

    def join(self) -> None:
        """Join the job, unless the program has done that with `init_process_group`."""
        rescue.stop_watching()
        while _latest:
            _latest.pop().close_generation()
        self._take_place(join_job())
        _latest.append(self)

    def rejoin(self) -> None:
        """After an eviction, come back as a newcomer."""
        self.close_generation()
        self.replica.forget()
        self.unfinished_commit = None
        evicted = self.job
        job = ProcessGroup(evicted.handle.join_again(), None, -1)
        store = DriverStore()
        store.handle = job.handle
        name = evicted.group_name
        private.unlist_process_group(evicted)
        private.list_process_group(job, name, NAME, store, [])
        make_default(job)
        self._take_place(job)

    def _take_place(self, job: ProcessGroup) -> None:
        self.job, has_trained = job, job.handle.begin_safe_points()
        self.is_behind = not (job.handle.is_founder or has_trained)

    def close_generation(self) -> None:
        """Leave the process groups, which makes the other tasks give theirs up too."""
        if self.generation:
            self.generation.close()

    @contextlib.contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Take the task out of the job if the block raises, as it is then out of step."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self.leave(error)
            raise

    def leave(self, error: BaseException) -> None:
        """Leave the job for good. The others go on."""
        if self.ended:
            return
        self.ended = GroupShutdown(f"this task has left the run, after {error!r}")
        if hasattr(self, "job"):
            self.job.handle.abandon(error)
            self.close_generation()
            if dist.group.WORLD is self.job:
                dist.destroy_process_group()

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

    def gather(self, own: Any) -> dict[str, Any]:
        """Return each member's value."""
        if finish := self.unfinished_commit:
            self.unfinished_commit = None
            finish()
        values = self.group.allgather(own)
        return dict(zip(self.group.members, values, strict=True))

    def vote(
        self, own: Any = None, *, trouble: bool = False, tasks: tuple[str, ...] = ()
    ) -> dict[str, Any] | None:
        """Return the values of the layout's tasks, or None unless all of them have done their part.

        Spares that wait in `steps` take part with their standings, which are passed over.
        """
        reason = ""
        if trouble:
            reason = self.active().failure or "its process groups are broken"
            self.close_generation()
        votes, tasks = self.gather((reason, own)), tasks or self.progress.layout.tasks
        if all(task in votes and not votes[task][0] for task in tasks):
            return {task: votes[task][1] for task in tasks}
        self.close_generation()
        self._failures = [*self._failures[1 - _FUTILE_ATTEMPTS :], self.group.version]
        if self._failures == [self.group.version] * _FUTILE_ATTEMPTS:
            causes = ((task, votes[task][0]) for task in tasks if task in votes)
            task, cause = max(causes, key=lambda each: each[1] not in ("", DEPARTURE))
            raise CollectiveFailed(
                f"the {self.settings.backend} process groups failed {_FUTILE_ATTEMPTS} times in a "
                f"row, though no task was lost. On {task}: {cause}",
                task,
                cause,
            )
        return None

    def note_success(self) -> None:
        """The process groups have carried some real work."""
        self._failures = []

    def count_step(self, weight: float) -> None:
        """Note that a step has committed, with this sum of weights."""
        unit = _power_of_two(weight) if weight else self.progress.weight_unit
        self.progress = self.progress._replace(step=self.progress.step + 1, weight_unit=unit)
        self.note_success()


def join_job() -> ProcessGroup:
    """Return the group of all the job's tasks. It is made unless the program has done that."""
    if not dist.is_initialized():
        named = os.environ.get("GROUPCOMM_DRIVER") or os.environ.get("MASTER_ADDR")
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        options: dict[str, Any] = {} if named or read_placement().tasks > 1 else alone
        dist.init_process_group(NAME, **options)
    if not isinstance(dist.group.WORLD, ProcessGroup):
        raise ConfigError(
            "groupcomm makes the process groups itself, but the program has made a "
            f"{dist.get_backend()} one: drop init_process_group, and give Training a backend or "
            "import groupcomm's Trainer before anything else makes a group"
        )
    dist.group.WORLD.start_healing()
    return dist.group.WORLD


def _power_of_two(number: float) -> float:
    return math.ldexp(1.0, math.frexp(number)[1])
