"""This process's place in the job: its rank as of now, and work that the main task does for all."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch.distributed as dist

from groupcomm.errors import GroupCommError, GroupShutdown
from groupcomm.integration import is_job_under_way
from groupcomm.log import WarningSchedule, log
from groupcomm.runtime.schedulers import read_placement
from groupcomm.runtime.settings import read_count
from groupcomm.torch.backend.placeholder import Placeholder, skip_barriers
from groupcomm.torch.backend.process_group import ProcessGroup, skip_barriers_alone
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.training.joining import join_job

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 0.1


class TrainerJob:
    """Ranks change only in this object's methods, so never in the middle of a callback.

    Until it `is_in_step` with the members, a newcomer makes each call as if it were alone.
    """

    def __init__(self) -> None:
        self.starting_size = read_placement().tasks or read_count("GROUPCOMM_MIN_TASKS") or 1
        self.rank, self.size = max(1, self.starting_size - 1), self.starting_size
        self.local_rank = self.node_rank = 1
        self.runs = 0  # of training, so far
        self.on_new_rank: Callable[[bool], None] = lambda is_promoted: None
        self.world: ProcessGroup | None = None
        self.is_in_step = False
        self.step: FrameworkStep | None = None  # while one of its batches is computed
        self._placeholder: Placeholder | None = None
        self._errands = 0, 0  # the job's last call, and how many errands have followed it
        if not dist.is_initialized() and is_job_under_way():
            self._wait_outside()
            return
        try:
            self.join()
        except GroupShutdown:  # it hears so again when it would start to train
            self._wait_outside()

    def _wait_outside(self) -> None:
        self._placeholder = Placeholder(self.starting_size - 1, self.starting_size)  # type: ignore[call-arg]
        self._placeholder.install()

    def join(self) -> None:
        """Become a member. A newcomer waits in here until the others are between two steps."""
        if self.world:
            return
        if self._placeholder:
            self._placeholder.remove()
            self._placeholder = None
        self.world = world = join_job()
        if world.handle.is_founder:
            self.fall_into_step()
        else:
            self.fall_behind()

    def fall_behind(self) -> None:
        """From here on, this task runs a part of its script that the members have passed."""
        assert self.world
        self.is_in_step, self.world.skips_call = False, skip_barriers

    def fall_into_step(self) -> None:
        """From here on, this task makes the same calls as the members."""
        assert self.world
        self.is_in_step, self.world.skips_call = True, None
        self.follow()

    @property
    def is_main(self) -> bool:
        """Whether this is the one task that logs and saves."""
        return self.rank == 0

    @property
    def has_company(self) -> bool:
        """Whether the other members make this task's calls too."""
        return self.is_in_step and dist.is_initialized()

    def follow(self) -> None:
        """Take this task's rank as of the latest call."""
        if not (self.world and self.is_in_step):
            return
        view, was_main = self.world.handle.view, self.is_main
        before = self.rank, self.local_rank, self.size
        self.rank, self.size = view.ranks[self.world.group.task], len(view.members)
        hosts = [member.contact.host for member in view.members]
        self.local_rank = hosts[: self.rank].count(hosts[self.rank])
        self.node_rank = list(dict.fromkeys(hosts)).index(hosts[self.rank])
        if before != (self.rank, self.local_rank, self.size):
            self.on_new_rank(self.is_main and not was_main)

    def gather(self, own: T) -> list[T]:
        """Return each member's value, in the order of their ranks."""
        if not (self.world and self.has_company):
            return [own]
        if self.step:
            return self.step.gather_in_batch(own)
        values: list[T] = self.world.group.allgather(own)
        self.follow()
        return values

    def members(self) -> tuple[str, ...]:
        """Return the names of those whom `gather` has last heard."""
        return self.world.group.members if self.world and self.has_company else ("",)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Run code that the other tasks do not run, though it was written for all of them."""
        was_in_step, self.is_in_step = self.is_in_step, False
        hook = self.world.skips_call if self.world else None
        if self.world:
            self.world.skips_call = skip_barriers_alone
        try:
            yield
        finally:
            self.is_in_step = was_in_step
            if self.world:
                self.world.skips_call = hook

    def by_main(self, action: Callable[[], T]) -> T | None:
        """Return on all tasks what `action` gives on the main one, or else on its successor."""
        while True:
            result = None
            if is_done := self.is_main:
                with self.alone():
                    result = action()
            is_done, result = self.gather((is_done, result))[0]
            if is_done or not self.has_company:
                return result

    def errand(self, action: Callable[[], object]) -> None:
        """As `by_main`, for a call that a script may make on its main task only.

        So the main task waits for nobody, and leaves word at the driver when it has finished.
        """
        if not (self.world and self.has_company):
            if self.is_main:
                action()
            return
        handle, store = self.world.handle, DriverStore()
        store.handle = handle
        call, count = self._errands
        self._errands = handle.calls_completed, count + 1 if call == handle.calls_completed else 1
        key, started = f"groupcomm/errand/{self._errands}", time.monotonic()
        warnings = WarningSchedule()
        while not self.is_main and handle.has_driver:
            handle.check_open()
            main = handle.view.members[0]
            is_gone = main not in handle.newest_view.members  # first, as it speaks before it goes
            if store.check([key]):
                return
            if is_gone:
                self.gather(None)  # which all the others come to as well
            if warnings.is_due(waited := time.monotonic() - started):
                log.warning(f"it has waited {waited:.0f} s for {main.name} to save")
            time.sleep(min(waited / 4, _LONGEST_PAUSE_SECONDS))
        if self.is_main:
            with self.alone():
                action()
            if self.size > 1 and handle.has_driver:
                with contextlib.suppress(GroupCommError):
                    store.set(key, "")


@functools.cache
def the_job() -> TrainerJob:
    """Return this process's job. The tasks that start it wait for each other in the first call."""
    return TrainerJob()


def _after_fork() -> None:
    """A loader's worker may ask for its rank, but it has no part in the job's calls."""
    if the_job.cache_info().currsize:
        the_job().is_in_step = False


os.register_at_fork(after_in_child=_after_fork)
