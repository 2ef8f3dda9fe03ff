"""The process groups of one layout. A loss breaks them all, and the next generation replaces them.

`world` is always a groupcomm group. It carries the program's own collectives, and a task that
leaves it thereby tells the others to give up the step. Gradients and shards go over `data` and the
mesh, whose backend may be another, such as NCCL.
"""

import os
import time
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from _groupcomm_torch import NAME
from groupcomm.config.names import transient_prefix
from groupcomm.errors import MembershipChanged, OutOfGroup
from groupcomm.integration import exits
from groupcomm.torch import private, rescue
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.devices import failed_devices
from groupcomm.torch.training.backends import DEPARTURE, AbortableGroup, free_finished_groups
from groupcomm.torch.training.health.lateness import StepWatchdog
from groupcomm.torch.training.layout import Layout
from groupcomm.torch.training.watchdog import DeviceWatchdog

_ABORT_SECONDS = 10.0
_FIXED = (
    "a collective in a Training's loop needs all of its tasks. Make it inside `with step` and "
    "before `optimizer.step()`, where a loss repeats the step"
)


class Generation:
    """One set of process groups. All of the layout's tasks make it at the same point.

    `job` is the process group of all the job's tasks, which heals and so outlives this.
    """

    world: ProcessGroup
    data: Any
    mesh: DeviceMesh

    def __init__(
        self, job: ProcessGroup, layout: Layout, backend: str, device: Any, steps: StepWatchdog
    ) -> None:
        self.job, self.layout, self.device, self._backend = job, layout, device, backend
        self.rank, self.size = layout.tasks.index(job.group.task), len(layout.tasks)
        self.number = job.handle.calls_completed
        self._members = {m for m in job.handle.view.members if m.name in layout.tasks}
        self._own: list[ProcessGroup] = []
        self._foreign: list[AbortableGroup] = []
        self._has_departure, self._checked = False, job.handle.view
        self._store, self._gave_up = DriverStore(), ""
        self._watchdog = DeviceWatchdog(
            device, job.handle, steps, self._foreign, self._abort, self._leave
        )
        self._process, self._is_deferring = os.getpid(), False

    def connect(self, *, two_dimensions: bool) -> None:
        """Make the groups and the mesh. `close` must follow, even if this raises."""
        everyone = list(range(self.size))
        self.world = self._join("world", everyone)
        self._store.handle = self.world.handle
        self.world.handle.on_departure(self._abort)
        self._has_departure |= _has_lost_anyone(self.world)
        self.make_default()
        if self._backend == NAME:
            self.data = self.world
        else:
            exits.register(self._at_exit)
            self.data = self._connect("data", everyone)
        self.mesh = self._make_grid() if two_dimensions else self._make_line()
        private.tell_mesh_apart(self.mesh, self.rank)
        if self.device.type != "cpu":
            private.track_random_draws(self.mesh, self.device)
            self._watchdog.start()

    def _make_line(self) -> DeviceMesh:
        return DeviceMesh.from_group(self.data, self.device.type, mesh_dim_names=("shard",))

    def _make_grid(self) -> DeviceMesh:
        width = self.layout.shard_size
        grid = torch.arange(self.size, device="cpu").view(-1, width)
        lines = {"replicate": grid[:, self.rank % width], "shard": grid[self.rank // width]}
        make = self._join if self._backend == NAME else self._connect
        groups: list[Any] = [make(role, ranks.tolist()) for role, ranks in lines.items()]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=(*lines,))

    @property
    def groups(self) -> list[ProcessGroup | AbortableGroup]:
        """`world`, `data` and the mesh's."""
        return [*self._own, *self._foreign]

    def make_default(self) -> None:
        """Have torch's functions use `world` where they are given no group."""
        private.set_default_process_group(self.world)

    def is_broken(self) -> bool:
        """Return whether these groups were aborted, or a task has left them or the job."""
        job = self.job.handle
        if (newest := job.newest_view) is not self._checked:
            self._has_departure |= not self._members.issubset(newest.members)
            self._checked = newest
        return self._has_departure or job.dismissal is not None

    @property
    def failure(self) -> str:
        """Why one of this task's calls could not go on, or nothing if none was stopped.

        A broken device gives nothing either, as repeating the step would not help.
        """
        if self.device in failed_devices:
            return ""
        if failures := [group.failure for group in self._foreign if group.failure]:
            return failures[0]
        for group in self._own:
            if (reason := group.handle.dismissal) is not None:
                return reason
            if group.handle.has_met_change:
                return DEPARTURE
        # A GPU's work is waited for by the GPU, so garbage may have reached the program unseen.
        if self.device.type != "cpu" and self._foreign and self.is_broken():
            return DEPARTURE
        return self._gave_up

    def give_up(self, reason: str) -> NoReturn:
        """Raise as a loss in one of these groups would."""
        self._gave_up = reason
        raise MembershipChanged(reason)

    def defer_confirmation(self) -> None:
        """Promise to call `confirm`, so that no collective until then waits for the device."""
        self._is_deferring = True

    def _after_wait(self) -> None:
        """A backend's own wait only orders streams, so an abort could still leave garbage."""
        if not self._is_deferring:
            self.confirm()

    def confirm(self) -> None:
        """Wait for the device, and raise unless what the groups have given can be trusted."""
        self._is_deferring = False
        if self.device.type != "cpu":
            with rescue.waiting_for_backend():
                self._watchdog.await_device()
        for group in self._foreign:
            group.check()

    def close(self) -> None:
        """Give up whatever is under way, which makes every other task give up too."""
        self._abort()
        for group in self._own:
            group.handle.close(drain=False)
        self._shut_down()
        free_finished_groups()
        if self._own and dist.group.WORLD is self._own[0]:
            make_default(self.job)
        for each in self.groups:
            private.unlist_process_group(each)
        self._own.clear()
        self._foreign.clear()

    def _abort(self, reason: str = "") -> None:
        """Abort the other backend's groups, all at once. Any thread may call this."""
        groups = self._foreign[:]
        if reason and not groups:  # the watchdog's, which has nothing to abort
            return
        self._has_departure = True  # before the abort, which may make garbage look like a result
        for group in groups:
            group.failure = group.failure or reason
            group.abort()

    def _leave(self, error: Exception) -> None:
        for group in (self.job, *self._own):
            group.handle.abandon(error)

    def _shut_down(self) -> None:
        """Wait for the aborts, which free the memory that the next generation needs."""
        self._watchdog.stop()
        exits.unregister(self._at_exit)
        deadline = time.monotonic() + (0 if self.device in failed_devices else _ABORT_SECONDS)
        for group in self._foreign:
            group.await_abort(deadline - time.monotonic())

    def _at_exit(self) -> None:
        """An open NCCL group has a thread that would call the store while Python is ending."""
        if os.getpid() == self._process:
            self._abort()
            self._shut_down()

    def _name(self, role: str, ranks: list[int]) -> str:
        return f"{transient_prefix(self.job.handle.view.group_id)}{self.number}.{role}{ranks[0]}"

    def _join(self, role: str, ranks: list[int]) -> ProcessGroup:
        def check() -> None:
            if self.is_broken():
                self.give_up("a task was lost while the process groups were being made")

        name = self._name(role, ranks)
        try:
            handle = self.job.handle.join_transient(name, ranks.index(self.rank), len(ranks), check)
        except OutOfGroup as error:  # such as after a freeze
            self._gave_up = str(error)
            raise
        handle.fix_members(_FIXED)
        group = ProcessGroup(handle, None, len(ranks))
        group.is_transient = True
        self._own.append(group)
        self._list(group, role, NAME, ranks)
        return group

    def _connect(self, role: str, ranks: list[int]) -> AbortableGroup:
        place = ranks.index(self.rank), len(ranks)
        group = AbortableGroup(self._backend, *place, self.device, self.is_broken, self._after_wait)
        self._foreign.append(group)
        timeout = self.job.handle.settings.policy.timeout
        patience = timedelta(seconds=min(timeout, 1e9))
        group.connect(self._store, self._name(role, ranks), patience)
        self._list(group, role, self._backend, ranks)
        return group

    def _list(self, group: Any, role: str, backend: str, ranks: list[int]) -> None:
        # DTensor's caches hand out an earlier, equal mesh, which finds its groups by these names.
        private.list_process_group(group, f"groupcomm.{role}", backend, self._store, ranks)


def _has_lost_anyone(group: ProcessGroup) -> bool:
    return group.handle.newest_view.version != group.handle.view.version


def make_default(job: ProcessGroup) -> None:
    """Have torch's functions use the group of all the job's tasks, which heals."""
    if job in private.rank_tables():  # unless the program has destroyed it
        private.rank_tables()[job] = {rank: rank for rank in range(job.group.size)}
        private.set_default_process_group(job)
