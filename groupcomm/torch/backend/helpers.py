"""Keeps torch.distributed's functions that make several calls, or check ranks, right after a loss.

The object collectives read their rank once and then exchange sizes and bytes in separate calls. If
ranks changed between those, a task would unpickle memory that nobody wrote.
"""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from groupcomm.errors import GroupCommError, MembershipChanged
from groupcomm.torch import private
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.scope import Scope

# The argument that has a place for each rank, where torch does not check its length.
_LISTS = {"all_gather_object": "object_list", "gather_object": "object_gather_list"}
_signature = functools.cache(inspect.signature)


def install() -> None:
    """Wrap those functions. Calls on other backends' groups pass through unchanged."""
    per_rank = dist.all_gather_object, dist.gather_object, dist.scatter_object_list
    for function in (*per_rank, dist.gather, dist.scatter):
        private.intercept(function, _with_one_membership)
    private.intercept(dist.broadcast_object_list, _with_one_root)
    private.intercept(dist.new_group, _new_group)
    private.around_rank_lookup(_blaming_stale_ranks)
    private.around_monitored_barrier(_monitored_barrier)


def _read(usual: Any, arguments: Any, keywords: Any) -> tuple[Any, dict[str, Any]]:
    given = _signature(usual).bind(*arguments, **keywords).arguments
    return given.get("group") or dist.group.WORLD, given


def _with_one_root(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    group, _ = _read(usual, arguments, keywords)
    if not isinstance(group, ProcessGroup):
        return usual(*arguments, **keywords)
    with Scope(view=group.handle.view).entered():
        return usual(*arguments, **keywords)


def _with_one_membership(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    group, given = _read(usual, arguments, keywords)
    if not isinstance(group, ProcessGroup):
        return usual(*arguments, **keywords)
    places = given.get(_LISTS.get(usual.__name__, ""))
    if places and len(places) in group.sizes:
        group.check_places(usual.__name__, len(places))
    try:
        with Scope(strict=True).entered():
            return usual(*arguments, **keywords)
    except ValueError as error:
        if isinstance(error, GroupCommError) or not group.ranks_are_stale:
            raise
        # torch found the list on the wrong rank. The other ranks are waiting in the call.
        group.refuse(f"{usual.__name__} was called as for the old ranks ({error})")


def _new_group(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A group of another backend would not know that the world lacks a task."""
    if isinstance(dist.group.WORLD, ProcessGroup):
        dist.group.WORLD.check_whole()
    return _blaming_stale_ranks(usual, *arguments, **keywords)


def _blaming_stale_ranks(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return usual(*arguments, **keywords)
    except ValueError as error:
        world = dist.group.WORLD
        ours = isinstance(world, ProcessGroup) and not isinstance(error, GroupCommError)
        if not (ours and isinstance(world, ProcessGroup) and world.ranks_are_stale):
            raise
        reason = world.explain(f"a rank fits only the old world ({error})")
        raise MembershipChanged(reason, world.lost) from error


def _monitored_barrier(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    """Every barrier of this backend names the tasks that it waits for."""
    group, given = _read(usual, arguments, keywords)
    if not isinstance(group, ProcessGroup):
        usual(*arguments, **keywords)
        return
    options, timeout = dist.BarrierOptions(), given.get("timeout")
    if timeout is not None:
        options.timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    options.asyncOp = False
    group.barrier(options)
