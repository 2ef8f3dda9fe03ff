"""Carries out the commands of the command line, of launchers, and of torch's store."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

from groupcomm.config.names import check_choice, listing, suggest
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.protocol import messages as m
from groupcomm.protocol.group_state import GroupState
from groupcomm.protocol.launches import Launches
from groupcomm.protocol.roster import Task
from groupcomm.protocol.standby import Standby
from groupcomm.protocol.status import describe_group, describe_version
from groupcomm.protocol.takeover import BY_OPERATOR
from groupcomm.protocol.task_state import Dismissal


class Commands:
    """`never_coming` has the tasks that their launcher will not start again."""

    def __init__(
        self, groups: Mapping[str, GroupState], launches: Launches, standby: Standby
    ) -> None:
        self._groups, self._launches, self._standby = groups, launches, standby
        self.never_coming: frozenset[str] = frozenset()
        self._verbs: dict[str, Callable[[m.Command, float], Any]] = {
            "status": self._status,
            "topology": self._topology,
            "retire": self._retire,
            "evict": self._evict,
            "shutdown": self._shut_down,
            "excuse": self._excuse,
            "launch": self._launch,
            "store": self._store,
            "locate": self._locate,
        }

    def run(self, command: m.Command, now: float) -> m.Answer:
        """Carry out a command, and answer it."""
        try:
            verb = self._verbs[check_choice("a command", command.verb, self._verbs)]
            return m.Answer(json.dumps(verb(command, now)))
        except (ConfigError, DriverUnavailable) as error:
            return m.Answer(error=str(error), is_temporary=isinstance(error, DriverUnavailable))

    def _status(self, command: m.Command, now: float) -> dict[str, Any]:
        named = [self._known(command.group)] if command.group else self._groups.values()
        groups = {each.name: describe_group(each, now, self._launches.tasks_with) for each in named}
        services = self._locate(command, now)["groups"].items()
        standing_by = [name for name, each in services if each["role"] == m.Role.STANDBY]
        return {"time": now, "groups": groups, "standing_by": standing_by}

    def _locate(self, command: m.Command, _: float) -> dict[str, Any]:
        """Say what this driver is to each group, for a client that has a list of drivers."""
        groups = {}
        for name in dict.fromkeys([*self._groups, *self._standby.names()]):
            if command.group in ("", name):
                service, group = self._standby.service(name), self._groups.get(name)
                groups[name] = {
                    "role": service.role,
                    "term": [service.term.number, service.term.driver],
                    "is_short": bool(service.shortage),
                    "tasks": len(group.roster.by_session) if group else -1,
                }
        return {"groups": groups, "has_launchers": bool(self._launches)}

    def _topology(self, command: m.Command, _: float) -> dict[str, Any]:
        only = next(iter(self._groups)) if len(self._groups) == 1 else "default"
        group = self._known(command.group or only)
        return {"group": group.name, **describe_version(group, command.version)}

    def _retire(self, command: m.Command, _: float) -> None:
        group = self._known(command.group)
        group.membership.retire(_present_task(group, command.task))

    def _evict(self, command: m.Command, _: float) -> int | None:
        """Return the term in which the members must confirm the eviction, if they must."""
        group = self._known(command.group)
        task, member = group.roster.latest(command.task), group.roster.members.get(command.task)
        quorum = group.membership.quorum
        if member and self._standby.settles_shortage(group, member):
            return None
        # Evicting some of the lost members gives a majority, which then removes the rest.
        if quorum and task and task.dismissal is Dismissal.EVICTED:
            return None
        task = _present_task(group, command.task)
        task.by_operator = True
        group.membership.dismiss(task, Dismissal.EVICTED, BY_OPERATOR)
        return quorum.term.number if quorum else None

    def _shut_down(self, command: m.Command, _: float) -> None:
        for group in [self._known(command.group)] if command.group else self._groups.values():
            group.shut_down()

    def _excuse(self, command: m.Command, _: float) -> None:
        self.never_coming |= {command.task}
        for group in self._groups.values():
            group.expect_fewer(self.never_coming)

    def _launch(self, command: m.Command, now: float) -> dict[str, Any]:
        if not command.launcher:
            raise ConfigError("the command has no launcher's report")
        return self._launches.hear(command.group or "default", command.launcher, now)._asdict()

    def _store(self, command: m.Command, _: float) -> list[Any]:
        """Return the result and, where another driver may take over, the entry that it leaves."""
        if not (request := command.store):
            raise ConfigError("the command has no request for the store")
        group = self._known(command.group).membership
        quorum, members = group.quorum, group.roster.members.values()
        # Each member repeats its writes as it comes to follow this driver.
        if quorum and not all(t.name in quorum.promises or not t.reachable for t in members):
            raise DriverUnavailable("the driver is taking the group over")
        result = _as_text(group.store.apply(request))
        if not quorum or request.operation in ("get", "check", "count"):
            return [result, None]
        entry = group.store.entry(request.key, quorum.term.number)
        return [result, [entry.revision, _as_text(entry.value), entry.is_deleted]]

    def _known(self, name: str) -> GroupState:
        if name in self._groups:
            return self._groups[name]
        if self._standby.has_members(name):
            raise DriverUnavailable(f"this driver only stands by for group {name!r}")
        raise ConfigError(f"the driver has no group {name!r}{suggest(name, self._groups)}")


def _present_task(group: GroupState, name: str) -> Task:
    task = group.roster.latest(name)
    if task is None or task.dismissal:
        present = listing([*group.roster.members, *group.roster.queue]) or "no tasks"
        raise ConfigError(f"group {group.name!r} has no task {name!r}; it has {present}")
    return task


def _as_text(value: Any) -> Any:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
