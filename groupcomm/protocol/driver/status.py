"""Describes a group as plain data, for `groupcomm status`, `topology` and the dashboard."""

from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import Any

from groupcomm.config.limits import MAX_STACK
from groupcomm.config.names import natural_key
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.driver.network.status import describe_links
from groupcomm.protocol.driver.waits import (
    find_straggler,
    find_waits,
    is_fresh,
    lacks_coordinator,
    time_rounds,
)
from groupcomm.protocol.task_state import TaskState
from groupcomm.protocol.topology import Topology

IDLE_SECONDS = 10.0
_SILENT_SECONDS = 4.0
LISTED_LATE = 32

# Given some tasks' names, returns the names of all the tasks in their jobs.
Launched = Callable[[Collection[str]], set[str]]


def describe_group(
    group: GroupState, parts: Collection[GroupState], now: float, launched: Launched
) -> dict[str, Any]:
    """Return the group's current status, with every task that the driver remembers.

    `parts` are the internal groups of its tasks, whose waits count as this group's.
    """
    roster, membership = group.roster, group.membership
    idle_after = min(IDLE_SECONDS, group.spec.idle_timeout or IDLE_SECONDS)
    everyone = roster.former | roster.members | roster.queue
    tasks = {name: _describe_task(task, now, idle_after) for name, task in everyone.items()}
    for name, (call, late) in find_waits(group, parts, now).items():
        tasks[name] |= {"waiting_in": call[:200], "waiting_for": late[:LISTED_LATE]}
    for name, seconds in time_rounds(group).items():
        tasks[name]["call_latency"] = seconds
    awaiting, repair = _describe_awaited(group, launched), membership.repair
    membership.straggler, quorum = find_straggler(group, now), membership.quorum
    is_repairing = repair is not None and roster.any_reachable()
    return _describe_view(group, membership.view) | {
        "id": membership.view.group_id,
        "repairing": is_repairing and not (awaiting or (repair and repair.is_measuring)),
        "measuring": membership.network.is_surveying,
        "awaiting": awaiting,
        "awaits_coordinator": lacks_coordinator(group),
        "term": quorum.term.number if quorum else None,
        "no_majority": quorum.shortage if quorum else "",
        **describe_links(membership),
        "outcome": membership.outcome,
        "lost_rank_0": membership.lost_rank_0,
        "straggler": membership.straggler,
        "tasks": tasks,
        "rounds": [_describe_round(*each) for each in membership.rounds],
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
    vitals, fresh = task.vitals, is_fresh(task, now)
    idle = task.state is TaskState.RUNNING and vitals.idle_seconds >= idle_after
    is_overdue = 0 < task.reported_at < now - _SILENT_SECONDS
    return {
        "state": "idle" if idle else task.state,
        "idle_since": task.reported_at - vitals.idle_seconds if idle else None,
        "silent": not task.dismissal and (is_overdue or not task.reachable),
        "spare": vitals.step.is_spare and not task.dismissal,
        "stack": vitals.step.stack[-MAX_STACK:] or None,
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
