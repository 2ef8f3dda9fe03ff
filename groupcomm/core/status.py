"""A group as `groupcomm status --json` shows it."""

from dataclasses import asdict
from typing import Any

from groupcomm.core.group_state import GroupState
from groupcomm.core.topology import Topology

_LISTED_LATE = 32


def describe_group(group: GroupState) -> dict[str, Any]:
    roster = group.roster
    calls = {task.waiting.call for task in roster.members.values() if task.waiting}
    late = {call: group.late_for(call)[:_LISTED_LATE] for call in calls}
    tasks = {
        name: {
            "state": task.state,
            "incarnation": task.member.incarnation,
            "role": task.member.role,
            "reason": task.reason,
            "host": task.member.contact.host,
            "connected": task.reachable,
            "acknowledged": task.acknowledged,
            "last_call": task.last_call,
            "waiting_in": task.waiting.signature[:200] if task.waiting else None,
            "waiting_for": late[task.waiting.call] if task.waiting else [],
        }
        for name, task in (roster.former | roster.members | roster.queue).items()
    }
    unfounded = [Topology(name, spec) for name, spec in group.spec.operators.items()]
    return {
        "version": group.view.version,
        "members": group.view.names,
        "repairing": group.repair is not None,
        "tasks": tasks,
        "operators": {
            t.operator: _describe_topology(t) for t in group.view.topologies or unfounded
        },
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
    return {**asdict(topology.spec), "tasks": roles}
