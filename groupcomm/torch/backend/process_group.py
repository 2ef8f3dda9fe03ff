"""The process group that torch holds: its ranks are fixed, or follow the group's members."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from groupcomm.config.names import listing
from groupcomm.errors import ConfigError, GroupCommError, MembershipChanged, PeerLost
from groupcomm.group import Group
from groupcomm.integration import KINDS, GroupHandle, View
from groupcomm.torch import private, rescue, scope
from groupcomm.torch.backend.collectives import Finish, Outcome, TorchCollectives
from groupcomm.torch.backend.point_to_point import PointToPoint
from groupcomm.torch.backend.staging import HostStaging
from groupcomm.torch.backend.work import Work

_NO_TIME = timedelta(0)
_get_scope = scope.current.get
_FIXED = (
    "the script's ranks are fixed. To restart it from its own checkpoint, use `groupcomm run "
    "--max-restarts N`. To go on with no restart, use groupcomm.torch.Training or groupcomm's "
    "Trainers or, if it stores no rank and no size, call groupcomm.torch.enable_healing() before "
    "init_process_group"
)
_SHARDED = (
    "this group is part of a DeviceMesh, whose shards cannot follow a change of members: "
    "restart from a checkpoint, as `groupcomm run --max-restarts N` does"
)


class ProcessGroup(TorchCollectives, private.ProcessGroupBase):  # type: ignore[misc]
    """The world, or with `world` one of its subgroups. `expected_size` is what torch was told."""

    is_transient = False  # it is replaced, and not renumbered, when the members change

    def __init__(
        self, handle: GroupHandle, world: "ProcessGroup | None", expected_size: int
    ) -> None:
        self.handle, self.group = handle, handle.group
        dist.ProcessGroup.__init__(self, self.group.rank, self.group.size)  # type: ignore[call-arg]
        self.averaged_by: tuple[str, ...] | None = None  # who was in the latest averaging
        # What each task's gradient was multiplied by. Their mean is 1 until one of them is lost.
        self.gradient_scales: dict[str, float] = {}
        self.sizes = {self.group.size, expected_size if expected_size > 0 else self.group.size}
        self._world, self._first_view = world, handle.view
        self._changed = not handle.is_founder or len(self.sizes) > 1
        self._messages = PointToPoint(handle, self._stage, self._translate)
        self._unobserved: deque[Work] = deque()  # asynchronous calls that nobody has waited for
        self.skips_call: Callable[[str], bool] | None = None  # `Training` sees each call first
        self._moved_root: int | None = None
        self._losses_before_sharding: int | None = None
        self.has_fixed_ranks = False  # of a world, until `start_healing`
        self._wrong_start = ""
        self._subgroups: list[GroupHandle] = []  # whose ranks are fixed with this world's
        if world and world.has_fixed_ranks:
            self._hold_ranks()
            world._subgroups = [handle, *(d for d in world._subgroups if not d.ended)]
        handle.on_new_view(self._follow)
        handle.around_waits(rescue.waiting)
        handle.before_close(self._messages.finish_sending)

    def getBackendName(self) -> str:
        return "groupcomm"

    def getRank(self) -> int:
        self._moved_root = None  # the program knows the new ranks
        return 0 if scope.current.get().alone else self.group.rank

    def getSize(self) -> int:
        return self.group.size

    rank, size, name = getRank, getSize, getBackendName

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        self.handle.close("its process group was aborted")

    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        self.check_whole()
        return self._messages.send(tensors[0], self._peer("send", rank), tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        self.check_whole(sender=self.group.members[rank : rank + 1])
        return self._messages.receive(tensors[0], self._peer("recv", rank), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        self._check_shards()
        self.check_whole()
        return self._messages.receive(tensors[0], None, tag)

    # Calls

    def _call(
        self,
        name: str,
        opts: Any,
        results: list[Tensor],
        finish: Finish,
        value: Any = None,
        out: Any = None,
        op: str | None = None,
        root: Any = None,
        on_failure: str | None = None,
    ) -> Outcome:
        if self._world or self._wrong_start:
            self.check_losses()
        if rescue.watches:
            rescue.note_call()
        within, handle = _get_scope(), self.handle
        if skip_barriers_alone(name) if within.alone else self.skips_call and self.skips_call(name):
            return Work(results)
        timeout = getattr(opts, "timeout", _NO_TIME)
        seconds = timeout.total_seconds() if timeout > _NO_TIME else None
        on_failure = "raise" if within.strict else on_failure
        call = KINDS[name], value, out, op, root, None, seconds, on_failure
        self._moved_root, is_async = None, getattr(opts, "asyncOp", None)
        profile = private.is_profiling() and private.begin_profiled(f"groupcomm:{name}")
        try:
            if is_async or handle.is_in_callback:  # which cannot call and block
                work = self._start(name, call, results, finish)
                if not is_async:
                    work.wait()
                return work
            before = None if root is None else handle.view
            # Behind an asynchronous call, this one waits before it has begun.
            result = self._call_behind(call) if self._unobserved else handle.call(*call)
        finally:
            if profile:
                profile.__exit__(None, None, None)
        if finish:
            finish(result, self.group.size)
        if before and handle.view is not before and isinstance(root, int):
            self._moved_root = root if handle.view.ranks[before.names[root]] != root else None
        if self._unobserved:
            self._raise_unobserved()
        if finish:
            return Work(results, finish=lambda: None)  # whose copies may still be on a stream
        return Work(results) if is_async is None else None

    def _call_behind(self, call: tuple[Any, ...]) -> Any:
        try:
            with rescue.waiting():
                return self.handle.call(*call)
        except GroupCommError:
            self._unobserved.clear()
            raise

    def _start(
        self, name: str, call: tuple[Any, ...], results: list[Tensor], finish: Finish
    ) -> Work:
        future, deliver = self.handle.start(*call), None
        of_gradients = name == "allreduce" and private.in_backward()
        if finish or of_gradients:
            of_gradients = of_gradients and results[0].is_floating_point()
            deliver = partial(self._complete, future, finish, of_gradients)
        if self._unobserved:
            self._forget_succeeded()
        self._unobserved.append(work := Work(results, future, deliver, self._observe))
        return work

    def _forget_succeeded(self) -> None:
        """So that their tensors can be freed."""
        unobserved = self._unobserved
        while unobserved and unobserved[0].has_succeeded:
            unobserved.popleft()

    def _complete(self, future: Any, finish: Finish, of_gradients: bool) -> None:
        result, members = future._peek()
        if finish:
            finish(result, len(members))
        if of_gradients:
            self.averaged_by = members

    def _stage(self) -> HostStaging:
        return HostStaging(self._await_writes)

    def _await_writes(self, tensor: Tensor) -> None:
        for work in self._unobserved.copy():
            work.await_write(tensor)

    def _observe(self, work: Work) -> None:
        unobserved = self._unobserved
        if len(unobserved) == 1 and unobserved[0] is work:
            unobserved.popleft()
        elif work.error:
            unobserved.clear()
        else:
            self._forget_succeeded()

    def _raise_unobserved(self) -> None:
        """A program that relies on this call to complete earlier ones must hear of their errors."""
        works, self._unobserved = self._unobserved, deque()
        for work in works:
            if work.error:
                raise work.error
            work.await_copies()

    # A world that does not heal

    def fix_ranks(self, wrong_start: str) -> None:
        """Have a loss make every call raise, in this world and in its subgroups.

        `wrong_start` says how the world differs from what the script was told, if it does. Only
        its calls raise for that, as `Elastic` or `Training` may yet take the world over.
        """
        self.has_fixed_ranks, self._wrong_start = True, wrong_start
        self._hold_ranks()
        self.handle.before_close(self._leave_as_failed_if_incomplete)

    def _hold_ranks(self) -> None:
        self.handle.hold_ranks(_FIXED)
        self.handle.on_departure(self._interrupt_receives)

    def _interrupt_receives(self) -> None:
        """On the control thread. What a survivor was to send may depend on the lost task."""
        lost = self.handle.lost
        if lost and (self._world or self).has_fixed_ranks:
            self._messages.interrupt(MembershipChanged(f"{_loss_of(lost)}, and {_FIXED}", lost))

    def start_healing(self) -> None:
        """Undo `fix_ranks`. All ranks do this between the same two calls."""
        if self.has_fixed_ranks:
            self.has_fixed_ranks = False
            for handle in self.handle, *self._subgroups:
                handle.release_ranks()

    def check_whole(self, sender: tuple[str, ...] = ()) -> None:
        """Raise if the ranks are fixed and a task is missing. A lost `sender`'s messages count."""
        world = self._world or self
        if not world.has_fixed_ranks:
            return
        lost = world.handle.lost
        if problem := world._wrong_start or (lost not in ((), sender) and _loss_of(lost)):
            if self._world:  # leaving tells the ranks that are in a call already
                self.handle.close(problem)
            raise MembershipChanged(f"{problem}, and {_FIXED}", lost)

    def check_losses(self) -> None:
        """Raise for what this group's own calls would not meet, such as a loss outside it."""
        self._check_shards()
        if self._world or self._wrong_start:
            self.check_whole()

    def _translate(self, lost: PeerLost) -> Exception:
        if not (self._world or self).has_fixed_ranks:
            return lost
        return MembershipChanged(f"{lost}, and {_FIXED}", (lost.task,))

    def _leave_as_failed_if_incomplete(self) -> None:
        """The job has not finished, even if this task has made no call since the loss."""
        try:
            self.check_whole()
        except MembershipChanged as error:
            self.handle.close(self._wrong_start or _loss_of(error.lost))

    # What a change of members does to the program's ranks and buffers

    @property
    def ranks_are_stale(self) -> bool:
        return self._changed or bool(self._world and self._world.ranks_are_stale)

    @property
    def lost(self) -> tuple[str, ...]:
        return tuple(name for name in self._first_view.names if name not in self.handle.view.ranks)

    def explain(self, problem: str) -> str:
        """Add to a problem with stale ranks what to do about it."""
        return (
            f"{problem}, and there are now {self.group.size} ranks. Read dist.get_rank() and "
            "dist.get_world_size() again where they are used or, to keep ranks fixed, start the "
            "job with `groupcomm run --max-restarts N`"
        )

    def refuse(self, problem: str) -> NoReturn:
        """Make the current call raise `MembershipChanged`, here and on every other rank."""
        self._moved_root = None
        try:
            self.handle.refuse(self.lost, self.explain(problem))
        finally:
            self._unobserved.clear()

    def check_places(self, call: str, places: float) -> None:
        if self._changed and places != self.group.size:
            self.check_losses()
            self.refuse(f"{call} was given room for {places:g} ranks")

    def _root(self, call: str, opts: Any) -> Any:
        root: int = getattr(opts, "rootRank", opts or 0)
        within = scope.current.get()
        if within.replicas:
            return root if root < self.group.size else 0
        if self.ranks_are_stale:
            self.check_losses()
            if within.view and within.view is not self.handle.view:
                return within.view.names[root]
            if self._changed and root >= self.group.size:
                self.refuse(f"{call} names rank {root}")
            if root == self._moved_root:
                # Helpers send a size and then the data, and read their rank only once.
                self.refuse(f"{call} names rank {root} again, which the last call renumbered")
        return root

    def _peer(self, call: str, rank: int) -> int:
        self._check_shards()
        if self._changed and rank >= self.group.size:
            raise MembershipChanged(self.explain(f"{call} names rank {rank}"), self.lost)
        return rank

    def _follow(self, old: View) -> None:
        new = self.handle.view
        if new.version == old.version:
            return
        self._changed = True
        self.sizes.add(len(new.members))
        world = self._world or self
        if world is dist.group.WORLD:
            _renumber(old if world is self else world.handle.view, world.handle.view)

    # Shards

    def hold_shards(self) -> None:
        """The group is part of a DeviceMesh: from now on, any loss makes every call raise."""
        self.handle.fix_members(_SHARDED, keeps_ranks=False)
        if self._world and self._losses_before_sharding is None:
            self._losses_before_sharding = len(self._world.handle.lost)

    def _check_shards(self) -> None:
        """A loss elsewhere in a mesh breaks this part of it too. Leaving tells the other ranks."""
        if self._world and self._losses_before_sharding is not None:
            lost = self._world.handle.lost[self._losses_before_sharding :]
            if lost:
                self.handle.close(f"its mesh lost {listing(lost)}")
                raise MembershipChanged(f"{_loss_of(lost)}, and {_SHARDED}", lost)


def skip_barriers_alone(name: str) -> bool:
    """Pass over a barrier in code that one task runs by itself, and refuse any other call."""
    if name != "barrier":
        raise ConfigError(
            f"a task saves, or predicts a batch, by itself: nobody would answer its {name}"
        )
    return True


def _loss_of(lost: tuple[str, ...]) -> str:
    return f"the job has lost {listing(lost)}"


def _renumber(old: View, new: View) -> None:
    """torch keeps its own table of each group's ranks in the world."""
    tables = private.rank_tables()
    for group, table in list(tables.items()):
        if getattr(group, "is_transient", False):
            continue
        if isinstance(group, ProcessGroup):
            ranks = group.handle.view.ranks
        else:
            ranks = {old.names[outer]: inner for outer, inner in table.items()}
        tables[group] = {new.ranks[name]: rank for name, rank in ranks.items() if name in new.ranks}


def backend_of(process_group: dist.ProcessGroup | None = None) -> ProcessGroup:
    found = process_group or dist.group.WORLD
    if not isinstance(found, ProcessGroup):
        raise ConfigError('call torch.distributed.init_process_group("groupcomm") first')
    return found


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The `Group` under a process group of this backend, by default the world."""
    return backend_of(process_group).group
