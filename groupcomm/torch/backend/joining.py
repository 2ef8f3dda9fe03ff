"""Joins the right group at the right driver when torch asks for a world or a subgroup."""

import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist

from groupcomm.config.names import listing, subgroup_prefix
from groupcomm.errors import ConfigError, MembershipChanged
from groupcomm.integration import GroupHandle, Policy
from groupcomm.launch.sidecar import Sidecar
from groupcomm.runtime.schedulers import read_placement
from groupcomm.runtime.settings import read_count, read_settings
from groupcomm.torch.backend.process_group import ProcessGroup, backend_of
from groupcomm.torch.backend.sidecars import innermost, network_name, start_drivers
from groupcomm.torch.backend.store import DriverStore
from groupcomm.transport.addresses import parse_drivers
from groupcomm.transport.keys import read_secret

_UNKNOWN = -1  # torch's mark for a rank or a size that was not given
_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


@dataclass(eq=False)
class _Worlds:
    """The worlds that this process has had at one driver: it may init and destroy repeatedly."""

    driver: str = ""
    secret: str | None = None
    sidecar: Sidecar | None = None  # on the rank that started the driver
    size: int = _UNKNOWN  # of a world of all the tasks, as first asked for
    latest: GroupHandle | None = None  # of the worlds that all the tasks took part in
    ranks_hold: bool = True  # in each of those, this task got the rank that it passed
    counts: Counter[str] = field(default_factory=Counter)  # with "" for those of all the tasks


_worlds = _Worlds()
_meeting_point = ""  # of the world that is being made, unless the program gave a store
_found_at: dict[tuple[str, str], _Worlds] = {}  # by meeting point and WORLD_SIZE
_stores: list[DriverStore] = []  # torch holds only their C++ halves
_subgroups: Counter[str] = Counter()
_heals = False


def enable_healing() -> None:
    """Let the survivors of a loss go on, with ranks that are renumbered from 0.

    Call it before `init_process_group`, in a script that stores neither its rank nor the size.
    """
    global _heals
    if isinstance(dist.group.WORLD, ProcessGroup) and not _heals:
        raise ConfigError(
            "enable_healing() was called after init_process_group, which has fixed the ranks: "
            "call it before that"
        )
    _heals = True


def find_driver(url: str, size: int) -> bool:
    """Note where the next world meets, and return whether its driver is known already.

    If it is not, the ranks must find each other through a store of torch's. `url` is the
    `init_method`, or empty if the program has given a store.
    """
    global _meeting_point, _worlds
    _meeting_point = url and _name_meeting_point(url)
    if not url or os.environ.get("GROUPCOMM_DRIVER"):
        return bool(url)
    if size == _UNKNOWN:
        size = int(dict(parse_qsl(urlsplit(url).query)).get("world_size", read_placement().tasks))
    lost = _worlds.latest and _worlds.latest.lost
    known = _worlds if lost else _found_at.get(_where())
    if known is None or size > known.size:  # a larger world has ranks that do not know the driver
        return False
    _worlds = known
    return True


def _where() -> tuple[str, str]:
    return _meeting_point, os.environ.get("WORLD_SIZE", "")


def _name_meeting_point(url: str) -> str:
    """Return a text that is the same for all the ranks which torch would bring together."""
    parts = urlsplit(url)
    if parts.scheme == "env":
        host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    elif parts.scheme == "tcp":
        host, port = parts.hostname or "", parts.netloc.rpartition(":")[2]
    else:
        return f"{parts.scheme}://{parts.netloc}{os.path.normpath(parts.path)}"
    driver = os.environ.get("GROUPCOMM_DRIVER")
    if parts.scheme == "env" and driver and host in (each.host for each in parse_drivers(driver)):
        host = "the driver's host"  # which each launcher may know by another name
    return f"{network_name() if host in _THIS_HOST else host}:{port}"


def rendezvous(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """Give torch a store, and the rank and size from its caller or else from the scheduler."""
    given, placement = dict(parse_qsl(urlsplit(url).query)), read_placement()
    rank = _UNKNOWN if placement.number is None else placement.number
    size = placement.tasks or read_count("GROUPCOMM_MIN_TASKS") or _UNKNOWN
    _stores.append(DriverStore())
    yield _stores[-1], int(given.get("rank", rank)), int(given.get("world_size", size))


def create_process_group(options: Any, _: object) -> ProcessGroup:
    """Make a world or a subgroup of this backend. torch calls this."""
    policy = Policy(options.timeout.total_seconds())
    if not options.global_ranks_in_group:
        return _join_world(options, policy)
    if not isinstance(dist.group.WORLD, ProcessGroup):
        raise ConfigError('a "groupcomm" subgroup needs init_process_group("groupcomm")')
    return _join_subgroup(backend_of(), options.global_ranks_in_group, policy)


def _join_world(options: Any, policy: Policy) -> ProcessGroup:
    global _worlds
    rank, size, store = options.group_rank, options.group_size, innermost(options.store)
    # A HashStore joins no processes, so the rank and the size that come with it are stand-ins.
    meant = not isinstance(store, dist.HashStore)
    if named := os.environ.get("GROUPCOMM_DRIVER"):
        earlier = _worlds.latest
        grown = earlier and size > max(_worlds.size, len(earlier.view.members))
        if named != _worlds.driver or (grown and meant and not read_placement().tasks):
            started = max(read_placement().tasks, read_count("LOCAL_WORLD_SIZE"))
            _worlds = _Worlds(named, size=started if meant and 1 < size < started else size)
        _worlds.secret = read_secret()
    elif not isinstance(store, DriverStore):
        _worlds = _share_a_driver(options.store, rank, size)
    task = os.environ.get("GROUPCOMM_TASK") or (f"w{rank}" if rank >= 0 else None)
    gate = None if os.environ.get("GROUPCOMM_MIN_TASKS") or size == _UNKNOWN else size
    settings = read_settings(_worlds.driver, "default", task, gate, policy, _worlds.secret)
    earlier, part = _worlds.latest, ""
    if size in (_worlds.size, _UNKNOWN) or (earlier and size == len(earlier.view.members)):
        if earlier:
            # The earlier group may still have members, so this world needs a group of its own.
            # The others await the task by its earlier name, even if it passes another rank.
            settings = replace(settings, group=f"default.{_worlds.counts['']}", task=earlier.task)
    else:
        part = f"of-{size}.{_name_part(options.store, size)}"
        group = f"default.{_worlds.counts[part]}.{part}"
        settings = replace(settings, group=group, min_tasks=size, launched=0)
    if earlier:  # the first driver may be long gone
        settings = earlier.continue_in(settings, of_all=not part)
    handle = GroupHandle(replace(settings, rank=rank))
    _worlds.counts[part] += 1
    if meant:
        _check_rank(handle, rank, size, of_all=not part)
    if not part:
        _worlds.latest = handle
        _worlds.ranks_hold &= handle.view.ranks[settings.task] == rank
    if isinstance(store, DriverStore):
        store.handle = handle
    world = ProcessGroup(handle, None, size)
    if not (_heals or settings.restart_id):
        world.fix_ranks(_describe_wrong_start(world, rank if meant else _UNKNOWN, size))
    return world


def _describe_wrong_start(world: ProcessGroup, rank: int, size: int) -> str:
    """Return how a new world differs from what the script was told, or nothing."""
    group = world.group
    if size not in (group.size, _UNKNOWN):
        return f"the world was to have {size} tasks, but has {group.size}: {listing(group.members)}"
    if rank not in (group.rank, _UNKNOWN):
        return f"{group.task} was to be rank {rank}, but is rank {group.rank}"
    if not world.handle.is_founder:
        return f"{group.task} has joined a job that is under way"
    return ""


def _name_part(store: Any, size: int) -> str:
    """Return a name that tells a world of some of the tasks from others that exist beside it."""
    if size == 1:
        return secrets.token_hex(6)
    if _meeting_point or isinstance(innermost(store), dist.HashStore):
        return hashlib.blake2b(ascii(_meeting_point).encode(), digest_size=6).hexdigest()
    return str(store.compare_set("groupcomm/world", "", secrets.token_hex(6)).decode())


def _check_rank(handle: GroupHandle, rank: int, size: int, *, of_all: bool) -> None:
    """Raise if the task has not got the rank that it passed, and no change of members says why."""
    view, earlier = handle.view, _worlds.latest
    if rank in (got := view.ranks[handle.task], _UNKNOWN) or not handle.is_founder:
        return
    if of_all:
        # A launcher's own numbers have gaps if the start gate lets in only some of its tasks.
        launchers = not earlier and rank == read_placement().number
        lost = earlier and earlier.lost
        changed = lost or size != _worlds.size or not _worlds.ranks_hold
        if launchers or changed or len(view.names) != size or rank >= size:
            return
    handle.close("it did not get the rank that it asked for")
    raise ConfigError(
        f"init_process_group was given rank {rank}, but this task would be rank {got} among "
        f"{listing(view.names)}: give each task of a world its own rank, and give worlds that "
        "exist side by side each an init_method or a store of its own"
    )


def _share_a_driver(store: Any, rank: int, size: int) -> _Worlds:
    """Have the ranks start the job's drivers, and remember those for this meeting point."""
    drivers, secret, sidecar = start_drivers(store, rank, size)
    worlds = _Worlds(drivers, secret, sidecar, size)
    # A larger world's driver stays: its other ranks will look for this one there again.
    for where, earlier in list(_found_at.items()):
        if earlier.size <= size or where == _where():
            del _found_at[where]
            if earlier.sidecar:
                earlier.sidecar.release()
    _found_at[_where()] = worlds
    return worlds


def _join_subgroup(world: ProcessGroup, ranks: list[int], policy: Policy) -> ProcessGroup:
    view = world.handle.view
    names = [view.names[rank] for rank in ranks]
    key = hashlib.blake2b(repr((view.group_id, view.version, names)).encode(), digest_size=6)
    _subgroups[key.hexdigest()] += 1
    name = f"{subgroup_prefix(view.group_id)}{key.hexdigest()}.{_subgroups[key.hexdigest()]}"

    def check_nobody_is_lost() -> None:
        staying = world.handle.newest_view.ranks
        if lost := tuple(name for name in names if name not in staying):
            raise MembershipChanged(f"new_group cannot wait for {listing(lost)}: lost", lost)

    handle = world.handle.join_subgroup(name, names, policy, check_nobody_is_lost)
    return ProcessGroup(handle, world, len(names))


def _after_fork() -> None:
    global _worlds, _meeting_point
    _worlds, _meeting_point = _Worlds(), ""
    _found_at.clear()


os.register_at_fork(after_in_child=_after_fork)
