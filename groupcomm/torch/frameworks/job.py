"""This process's current rank in the job, and the work that the main task does for all."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

from groupcomm.errors import GroupCommError, GroupShutdown
from groupcomm.integration import is_job_under_way, read_job_store
from groupcomm.log import WarningSchedule, log
from groupcomm.runtime.schedulers import read_local_rank, read_placement
from groupcomm.runtime.settings import VIRTUAL_RANKS, read_count
from groupcomm.torch import devices
from groupcomm.torch.backend.placeholder import Placeholder, skip_barriers
from groupcomm.torch.backend.process_group import ProcessGroup, skip_barriers_alone
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.training.joining import join_job

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 0.1
_RANKS_KEY, _STORE_SECONDS = "groupcomm/virtual_ranks", 3.0


class TrainerJob:
    """This process's rank and size, as a framework sees them. They change only between callbacks.

    A newcomer runs the script from the top. Until it has caught up with the members, it makes each
    call as if it were alone.
    """

    def __init__(self) -> None:
        self.starting_size = read_placement().tasks or read_count("GROUPCOMM_MIN_TASKS") or 1
        self.rank, self.size = max(1, self.starting_size - 1), self.starting_size
        self.ranks = read_count(VIRTUAL_RANKS) or self.starting_size  # until a resume tells better
        self.local_rank = self.node_rank = 1
        self.runs = 0  # of training, so far
        self.on_new_rank: set[Callable[[bool], None]] = set()  # told whether it has become main
        self.in_evaluation: Callable[[], None] = lambda: None  # is called before each batch
        self.world: ProcessGroup | None = None
        self.is_caught_up = False
        self.step: FrameworkStep | None = None  # while one of its batches is computed
        self._placeholder: Placeholder | None = None
        self._main_runs = 0, 0  # the job's last call, and how many `run_on_main` have followed it
        if not dist.is_initialized() and is_job_under_way():
            self._install_placeholder()
            self.learn_ranks()
            return
        try:
            self.join()
        except GroupShutdown:  # it hears so again when it would start to train
            self._install_placeholder()

    def _install_placeholder(self) -> None:
        self._placeholder = Placeholder(self.starting_size - 1, self.starting_size)  # type: ignore[call-arg]
        self._placeholder.install()

    def learn_ranks(self) -> None:
        """On a newcomer, take on the members' number of virtual ranks."""
        if not self.is_caught_up:
            self.ranks = int(read_job_store(_RANKS_KEY) or self.ranks)

    def publish_ranks(self) -> None:
        """Leave the number of virtual ranks with the driver, for newcomers' scripts."""
        if self.world and self.is_caught_up and self.is_main and self.world.handle.has_driver:
            with contextlib.suppress(GroupCommError):  # a newcomer with another number is refused
                value = str(self.ranks).encode()
                self.world.handle.use_store("set", _RANKS_KEY, value, timeout=_STORE_SECONDS)

    def join(self) -> None:
        """Become a member. A newcomer waits in here until the others are between two steps."""
        if self.world:
            return
        if self._placeholder:
            self._placeholder.remove()
            self._placeholder = None
        self.world = world = join_job()
        if world.handle.is_founder:
            self.mark_synchronized()
            self.publish_ranks()
        else:
            self.mark_behind()

    def mark_behind(self) -> None:
        """Note that this task runs code that the members have passed, so it skips barriers."""
        assert self.world
        self.is_caught_up, self.world.skips_call = False, skip_barriers

    def mark_synchronized(self) -> None:
        """Note that this task now makes the same collective calls as the members."""
        assert self.world
        self.is_caught_up, self.world.skips_call = True, None
        self.update_rank()

    @property
    def is_main(self) -> bool:
        """Whether this is the one task that logs and saves."""
        return self.rank == 0

    @property
    def local_index(self) -> int:
        """This task's number on its host, by which scripts choose a GPU. A loss leaves it alone.

        `local_rank` counts only the present members, so that each host has one task with 0.
        """
        if "LOCAL_RANK" not in os.environ and torch.accelerator.is_available():
            return devices.local_index()
        given = read_local_rank()
        return self.local_rank if given is None else given

    @property
    def is_synchronized(self) -> bool:
        """Whether the other members make the same collective calls as this task now."""
        return self.is_caught_up and dist.is_initialized()

    def update_rank(self) -> None:
        """Take on the rank and the size that the latest collective call has shown."""
        if not (self.world and self.is_caught_up):
            return
        view, was_main = self.world.handle.view, self.is_main
        before = self.rank, self.local_rank, self.size
        self.rank, self.size = view.ranks[self.world.group.task], len(view.members)
        hosts = [member.contact.host for member in view.members]
        self.local_rank = hosts[: self.rank].count(hosts[self.rank])
        self.node_rank = list(dict.fromkeys(hosts)).index(hosts[self.rank])
        for follow in self.on_new_rank if before != (self.rank, self.local_rank, self.size) else ():
            follow(self.is_main and not was_main)

    def gather(self, own: T) -> list[T]:
        """Return each member's value, in the order of their ranks."""
        if not (self.world and self.is_synchronized):
            return [own]
        if self.step:
            return self.step.gather_in_batch(own)
        values: list[T] = self.world.group.allgather(own)
        self.update_rank()
        return values

    def members(self) -> tuple[str, ...]:
        """Return the names of the tasks that took part in the last `gather`."""
        return self.world.group.members if self.world and self.is_synchronized else ("",)

    def incarnations(self) -> list[tuple[str, int]]:
        """As `members`, but a replacement differs from the task whose name it has."""
        members = self.world.handle.view.members if self.world else ()
        return [(member.name, member.incarnation) for member in members]

    @property
    def incarnation(self) -> tuple[str, int]:
        """This task's entry among those."""
        assert self.world
        return next(each for each in self.incarnations() if each[0] == self.world.group.task)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Surround code that only this task runs. Its barriers are skipped."""
        was_caught_up, self.is_caught_up = self.is_caught_up, False
        hook = self.world.skips_call if self.world else None
        if self.world:
            self.world.skips_call = skip_barriers_alone
        try:
            yield
        finally:
            self.is_caught_up = was_caught_up
            if self.world:
                self.world.skips_call = hook

    def broadcast_from_main(self, action: Callable[[], T]) -> T | None:
        """Return on all tasks what `action` gives on the main one, or else on its successor."""
        while True:
            result = None
            if is_done := self.is_main:
                with self.alone():
                    result = action()
            is_done, result = self.gather((is_done, result))[0]
            if is_done or not self.is_synchronized:
                return result

    def run_on_main(self, action: Callable[[], object]) -> None:
        """Run `action` on the main task, or on its successor. Other tasks that call this wait.

        A script may call it on its main task only. So that task waits for nobody, and sets a key
        in the driver's store when it has finished.
        """
        if not (self.world and self.is_synchronized):
            if self.is_main:
                action()
            return
        handle, store = self.world.handle, DriverStore()
        store.handle = handle
        call, count = self._main_runs
        self._main_runs = handle.calls_completed, count + 1 if call == handle.calls_completed else 1
        key, started = f"groupcomm/run_on_main/{self._main_runs}", time.monotonic()
        warnings = WarningSchedule()
        while not self.is_main and handle.has_driver:
            handle.check_open()
            main = handle.view.members[0]
            is_gone = (
                main not in handle.newest_view.members
            )  # read before the key, which it sets first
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
        the_job().is_caught_up = False


os.register_at_fork(after_in_child=_after_fork)
