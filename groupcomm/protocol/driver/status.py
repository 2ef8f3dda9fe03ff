"""Describes a group as plain data, for `groupcomm status`, `topology` and the dashboard."""

import statistics
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import Any

from groupcomm.config.names import natural_key
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.driver.network.status import describe_links
from groupcomm.protocol.task_state import TaskState
from groupcomm.protocol.topology import Topology

IDLE_SECONDS = 10.0
_STALE_SECONDS = 2.5
_STRAGGLER_GAP = 0.15
_EQUALS_GAP = 0.1
LISTED_LATE = 32

# Given some tasks' names, returns the names of all the tasks in their jobs.
Launched = Callable[[Collection[str]], set[str]]


def describe_group(group: GroupState, now: float, launched: Launched) -> dict[str, Any]:
    """Return the group's current status, with every task that the driver remembers."""
    roster = group.roster
    calls = {task.waiting.call for task in roster.members.values() if task.waiting}
    late = {call: group.late_for(call)[:LISTED_LATE] for call in calls}
    idle_after = min(IDLE_SECONDS, group.spec.idle_timeout or IDLE_SECONDS)
    tasks = {}
    for name, task in (roster.former | roster.members | roster.queue).items():
        tasks[name] = _describe_task(task, now, idle_after)
        if task.waiting:
            tasks[name]["waiting_in"] = task.waiting.signature[:200]
            tasks[name]["waiting_for"] = late[task.waiting.call]
    awaiting, repair = _describe_awaited(group, launched), group.membership.repair
    group.membership.straggler, quorum = _straggler(group, now), group.membership.quorum
    return _describe_view(group, group.membership.view) | {
        "id": group.membership.view.group_id,
        "repairing": repair is not None and not (awaiting or repair.is_measuring),
        "measuring": group.membership.network.is_surveying,
        "awaiting": awaiting,
        "term": quorum.term.number if quorum else None,
        "no_majority": quorum.shortage if quorum else "",
        **describe_links(group.membership),
        "outcome": group.membership.outcome,
        "lost_rank_0": group.membership.lost_rank_0,
        "straggler": group.membership.straggler,
        "tasks": tasks,
        "rounds": [_describe_round(*each) for each in group.membership.rounds],
        "timeline": list(group.outbox.timeline),
    }


def describe_version(group: GroupState, version: int) -> dict[str, Any]:
    """Return the group's topology at `version`, or the current one if `version` is 0."""
    views = {view.version: view for view in group.membership.history}
    if version and version not in views:
        kept = f"versions {min(views)} to {max(views)}" if views else "none yet"
        raise ConfigError(f"group {group.name!r} has no version {version}: the driver has {kept}")
    view = views[version] if version else group.membership.view
    known = {task.member: task.resources for task in group.roster.by_session.values()}
    details = {
        member.name: _describe_member(member) | asdict(known.get(member, m.Resources()))
        for member in view.members
    }
    hosts = view.by_host(view.names)
    return _describe_view(group, view) | {
        "tasks": details,
        "hosts": [[view.names[r] for r in h] for h in hosts],
    }


def _describe_awaited(group: GroupState, launched: Launched) -> dict[str, Any] | None:
    """Return the tasks that must join before the group starts, or leaves its safe point."""
    roster, repair = group.roster, group.membership.repair
    present = {*roster.queue, *(name for name, t in roster.members.items() if not t.dismissal)}
    if roster.queue and not roster.members:
        where, count = "start", group.shortfall()
        hellos = [task.hello for task in roster.queue.values() if task.hello]
        names = launched(present) | {name for hello in hellos for name in hello.awaited}
        names = (names | {spec.root for spec in group.spec.operators.values()}) - present
        names -= group.membership.never_coming
    elif repair and not repair.unanswered:
        asked = next((r.admission for r in repair.reports.values() if r.admission), m.Admission())
        where, names = "safe point", {*asked.names} - present
        count = max(len(names), asked.count - len(present))
        if count > len(names):
            names |= launched(present) - present - group.membership.never_coming
    else:
        return None
    listed = sorted(names, key=natural_key)[:LISTED_LATE]
    return {"at": where, "count": count, "tasks": listed} if count > 0 else None


def _describe_round(ended: float, report: m.RoundReport) -> dict[str, Any]:
    times = {each.site: each.seconds for each in report.sites if not each.missing}
    return {
        "name": report.name,
        "number": report.number,
        "time": ended,
        "duration": report.seconds,
        "outcome": report.outcome,
        "contributor_count": report.contributors,
        "missing_count": report.missing,
        "contributors": list(times),
        "missing": {each.site: each.missing for each in report.sites if each.missing},
        "times": times,
    }


def _describe_view(group: GroupState, view: m.View) -> dict[str, Any]:
    topologies = view.topologies or group.membership.empty_topologies()
    return {
        "version": view.version,
        "members": view.names,
        "regions": [asdict(region) for region in view.regions],
        "operators": {topology.operator: _describe_topology(topology) for topology in topologies},
    }


def _describe_member(member: m.Member) -> dict[str, Any]:
    return {"incarnation": member.incarnation, "host": member.contact.host}


def _describe_task(task: Task, now: float, idle_after: float) -> dict[str, Any]:
    vitals, fresh = task.vitals, _is_fresh(task, now)
    idle = task.state is TaskState.RUNNING and vitals.idle_seconds >= idle_after
    return {
        "state": "idle" if idle else task.state,
        "idle_since": task.reported_at - vitals.idle_seconds if idle else None,
        "reason": task.reason,
        "by_operator": task.by_operator,
        "role": task.member.role,
        **_describe_member(task.member),
        **vars(task.resources),
        "connected": task.reachable,
        "relay": task.relay or None,
        "has_reported": bool(task.reported_at),
        "acknowledged": task.acknowledged,
        "last_call": task.last_call,
        "predecessor": task.predecessor and {"last_call": task.predecessor.last_call},
        "earlier_run": task.is_of_earlier_run,
        "latest_call": vitals.last_call,
        "waiting_in": vitals.waiting_in if fresh and vitals.waiting_in else None,
        "waiting_for": vitals.waiting_for if fresh else (),
        "uptime": vitals.uptime,
        "memory_used": vitals.memory_used,
        "calls": vitals.calls,
        "bytes_sent": vitals.bytes_sent,
        "bytes_received": vitals.bytes_received,
        "seconds_waited": vitals.seconds_waited,
        "calls_per_second": vitals.calls_per_second * fresh,
        "bytes_per_second": vitals.bytes_per_second * fresh,
        "waiting_share": vitals.waiting_share * fresh,
        "call_latency": vitals.call_latency,
    }


def _is_fresh(task: Task, now: float) -> bool:
    return not task.dismissal and now - task.reported_at < _STALE_SECONDS


def _straggler(group: GroupState, now: float) -> str | None:
    """Return the member that the others wait for, which is the one that itself waits least.

    A task that is too busy to report counts as not waiting at all. Among tasks that are about
    equally slow, the one that was named before keeps the name.
    """
    shares = {
        name: task.vitals.waiting_share * _is_fresh(task, now)
        for name, task in group.roster.members.items()
        if not task.dismissal and task.member.role != m.COORDINATOR
    }
    if len(shares) < 2:
        return None
    slowest = min(shares, key=shares.__getitem__)
    if (named := group.membership.straggler) and shares.get(named, 2) < shares[
        slowest
    ] + _EQUALS_GAP:
        slowest = named
    least = shares.pop(slowest)
    return slowest if statistics.median(shares.values()) - least >= _STRAGGLER_GAP else None


def _describe_topology(topology: Topology) -> dict[str, Any]:
    roles = {
        task: {
            "role": topology.role(task),
            "parent": topology.parent(task),
            "children": topology.children(task),
        }
        for task in topology.positions
        if task
    }
    spec = {key: value for key, value in vars(topology.spec).items() if value}
    return {**spec, "tasks": roles}
