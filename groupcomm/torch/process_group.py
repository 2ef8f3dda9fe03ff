"""The process group that torch holds: its ranks follow the group's members."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _world

from groupcomm.core.names import listing
from groupcomm.errors import ConfigError, MembershipChanged
from groupcomm.torch.collectives import Collectives
from groupcomm.torch.point_to_point import PointToPoint
from groupcomm.torch.work import Work, in_backward
from groupcomm.worker.caller import Caller
from groupcomm.worker.group import Group


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, caller: Caller, world_names: dict[str, str] | None) -> None:
        """A subgroup has `world_names`: what its tasks are called in the world."""
        self.caller, self.group = caller, Group(caller)
        dist.ProcessGroup.__init__(self, self.group.rank, self.group.size)  # type: ignore[call-arg]
        self.averaged_by: tuple[str, ...] | None = None  # who was in the latest averaging
        # What each task's gradient was multiplied by. Their mean is 1 until one of them is lost.
        self.gradient_scales: dict[str, float] = {}
        self._world_names = world_names
        self._letters = PointToPoint(caller)
        self._name = self._description = ""
        self._sharded_view: Any = None
        caller.on_new_view = _renumber
        caller.before_close.append(self._letters.finish_sending)

    def getBackendName(self) -> str:
        return "groupcomm"

    def getRank(self) -> int:
        return self.group.rank

    def getSize(self) -> int:
        return self.group.size

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        # A DeviceMesh shows itself to its groups only by asking for their names.
        if sys._getframe(1).f_globals.get("__name__") == "torch.distributed.device_mesh":
            self._sharded_view = self._sharded_view or self.caller.view
        return self._name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def group_desc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]  # where torch puts the bytes of pickled objects

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        self.caller.close("its process group was aborted")

    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        return self._letters.send(tensors[0], rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        return self._letters.receive(tensors[0], rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self._letters.receive(tensors[0], None, tag)

    def _call(
        self,
        name: str,
        opts: Any,
        results: list[Tensor],
        finish: Callable[[Any], object],
        *arguments: Any,
        **keywords: Any,
    ) -> Work:
        if self._sharded_view:
            self._check_shards()
            keywords["on_failure"] = "raise"
        timeout = getattr(opts, "timeout", None)
        if timeout and timeout.total_seconds() > 0:
            keywords["timeout"] = timeout.total_seconds()
        of_gradients = name == "allreduce" and in_backward()
        profiled = torch.autograd.profiler._is_profiler_enabled
        with torch.profiler.record_function(f"groupcomm:{name}") if profiled else nullcontext():
            future = None
            if getattr(opts, "asyncOp", False):
                future = getattr(self.group.nonblocking, name)(*arguments, **keywords)
            else:
                finish(getattr(self.group, name)(*arguments, **keywords))

        def finish_later(result: Any) -> None:
            finish(result)
            if of_gradients and future and results[0].is_floating_point():
                self.averaged_by = future.members

        return Work(future, finish_later, results)

    def _check_shards(self) -> None:
        view, then = self.caller.view, self._sharded_view
        if view.version != then.version:
            lost = tuple(member.name for member in then.members if member not in view.members)
            raise MembershipChanged(
                "this group is part of a DeviceMesh, whose shards cannot follow a change of "
                f"members (lost: {listing(lost) or 'none'}): restart from a checkpoint",
                lost,
            )


def _renumber() -> None:
    """torch keeps its own table of each group's ranks in the world."""
    world = dist.group.WORLD
    if not isinstance(world, ProcessGroup):
        return
    world_ranks = world.caller.view.ranks
    for group in list(_world.pg_group_ranks):
        if isinstance(group, ProcessGroup):
            known_as = group._world_names or {}
            names = [known_as.get(name, name) for name in group.group.members]
            _world.pg_group_ranks[group] = {
                world_ranks[name]: rank for rank, name in enumerate(names) if name in world_ranks
            }


def backend_of(process_group: dist.ProcessGroup | None = None) -> ProcessGroup:
    found = process_group or dist.group.WORLD
    if not isinstance(found, ProcessGroup):
        raise ConfigError('call torch.distributed.init_process_group("groupcomm") first')
    return found


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The `Group` under a process group of this backend, by default the world."""
    return backend_of(process_group).group
