"""The process groups of one layout. A loss breaks them all, and the next generation replaces them.

`world` is always a groupcomm group. It carries the program's own collectives, and its leaving
members tell all the others to give up. Gradients and shards go over `data` and the mesh.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from _groupcomm_torch import NAME
from groupcomm.config.names import TRANSIENT_PREFIX
from groupcomm.errors import MembershipChanged, OutOfGroup
from groupcomm.torch import private
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.backend.store import DriverStore
from groupcomm.torch.devices import await_device
from groupcomm.torch.training.backends import DEPARTURE, AbortableGroup, free_finished_groups
from groupcomm.torch.training.layout import Layout
from groupcomm.transport.resources import start_thread

_FIXED = (
    "a collective in a Training's loop needs all of its tasks. Make it inside `with step` and "
    "before `optimizer.step()`, where a loss repeats the step"
)


class Generation:
    """All members make one at the same call of `job`, the process group of all the job's tasks."""

    world: ProcessGroup
    data: Any
    mesh: DeviceMesh

    def __init__(self, job: ProcessGroup, layout: Layout, backend: str, device: Any) -> None:
        self.job, self.layout, self.device, self._backend = job, layout, device, backend
        self.rank, self.size = layout.tasks.index(job.group.task), len(layout.tasks)
        self.number = job.handle.calls_completed
        self._members = {m for m in job.handle.view.members if m.name in layout.tasks}
        self._own: list[ProcessGroup] = []
        self._foreign: list[AbortableGroup] = []
        self._has_departure, self._checked = False, job.handle.view
        self._store, self._gave_up = DriverStore(), ""

    def connect(self, *, two_dimensions: bool) -> None:
        """Make the groups and the mesh. `close` must follow, even if this raises."""
        everyone, width = list(range(self.size)), self.layout.shard_size
        self.world = self._join("world", everyone)
        self._store.handle = self.world.handle
        self.world.handle.on_departure(self._on_departure)
        self._has_departure |= _has_lost_anyone(self.world)
        self.make_default()
        self.data = self.world if self._backend == NAME else self._connect("data", everyone)
        if not two_dimensions:
            self.mesh = DeviceMesh.from_group(
                self.data, self.device.type, mesh_dim_names=("shard",)
            )
            return
        grid = torch.tensor(everyone, device="cpu").view(-1, width)
        lines = {"replicate": grid[:, self.rank % width], "shard": grid[self.rank // width]}
        make = self._join if self._backend == NAME else self._connect
        groups: list[Any] = [make(role, ranks.tolist()) for role, ranks in lines.items()]
        self.mesh = DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=(*lines,))

    def make_default(self) -> None:
        """Have torch's functions use `world` where they are given no group."""
        private.set_default_process_group(self.world)

    def is_broken(self) -> bool:
        """Return whether any task is known to have left, the job or these groups."""
        job = self.job.handle
        if (newest := job.newest_view) is not self._checked:
            self._has_departure |= not self._members.issubset(newest.members)
            self._checked = newest
        return self._has_departure or job.dismissal is not None

    @property
    def failure(self) -> str:
        """Why one of this task's calls could not go on, or nothing if none was stopped."""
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

    def confirm(self) -> None:
        """Wait for the device, and raise unless what the groups have given can be trusted."""
        await_device(self.device, self.job.handle.settings.policy.timeout)
        for group in self._foreign:
            group.check()

    def close(self) -> None:
        """Give up whatever is under way, which makes every other task give up too."""
        self._has_departure = True
        for group in self._own:
            group.handle.close(drain=False)
        self._abort_foreign()
        free_finished_groups()
        if self._own and dist.group.WORLD is self._own[0]:
            make_default(self.job)
        for each in (*self._own, *self._foreign):
            private.unlist_process_group(each)
        self._own, self._foreign = [], []

    def _on_departure(self) -> None:
        self._has_departure = True  # before the abort, which may make garbage look like a result
        if self._foreign and self._backend != "gloo":
            start_thread("groupcomm-aborting", self._abort_foreign)

    def _abort_foreign(self) -> None:
        for group in self._foreign[:]:
            group.abort()

    def _name(self, role: str, ranks: list[int]) -> str:
        return f"{TRANSIENT_PREFIX}{self.job.handle.view.group_id}.{self.number}.{role}{ranks[0]}"

    def _join(self, role: str, ranks: list[int]) -> ProcessGroup:
        def check() -> None:
            if self.is_broken():
                self._gave_up = "a task was lost while the process groups were being made"
                raise MembershipChanged(self._gave_up)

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
        group = AbortableGroup(self._backend, ranks.index(self.rank), len(ranks), self.is_broken)
        self._foreign.append(group)
        timeout = self.job.handle.settings.policy.timeout
        patience = timedelta(seconds=min(timeout, 1e9))
        group.connect(self._store, self._name(role, ranks), patience, self.device)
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
