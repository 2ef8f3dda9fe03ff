"""Carries out the commands of the command line, of launchers, and of torch's store."""

from collections.abc import Callable, Mapping
from typing import Any

from groupcomm.config.names import check_choice, check_name, listing, owner_of, suggest
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.driver.hello_checks import check_protocol
from groupcomm.protocol.driver.launches import Launches
from groupcomm.protocol.driver.revocations import NOTICE, RevocationList
from groupcomm.protocol.driver.standby.groups import Standby
from groupcomm.protocol.driver.standby.takeover import BY_OPERATOR
from groupcomm.protocol.driver.status import describe_group, describe_version
from groupcomm.protocol.task_state import Dismissal, LinkState


class Commands:
    """Runs each `Command`. `never_coming` names the tasks that no launcher will start again."""

    def __init__(
        self,
        groups: Mapping[str, GroupState],
        launches: Launches,
        standby: Standby,
        revocations: RevocationList,
    ) -> None:
        self._groups, self._launches, self._standby = groups, launches, standby
        self._revocations = revocations
        self.never_coming: frozenset[str] = frozenset()
        self._verbs: dict[str, Callable[[m.Command, float], Any]] = {
            "status": self._status,
            "topology": self._topology,
            "retire": self._retire,
            "evict": self._evict,
            "revoke": self._revoke,
            "shutdown": self._shut_down,
            "excuse": self._excuse,
            "launch": self._launch,
            "store": self._store,
            "locate": self._locate,
        }

    def run(self, command: m.Command, now: float) -> m.Answer:
        """Carry out a command, and answer it."""
        if command.site and self._revocations.bars(command.group, command.site, command.serial):
            return m.Answer(
                error=f"{command.site} is refused: {NOTICE.reason}", unauthenticated=True
            )
        try:
            check_protocol("the command", command.protocol)
            verb = self._verbs[check_choice("a command", command.verb, self._verbs)]
            return m.Answer(codec.pack(verb(command, now)))
        except (ConfigError, DriverUnavailable) as error:
            return m.Answer(error=str(error), is_temporary=isinstance(error, DriverUnavailable))

    def _status(self, command: m.Command, now: float) -> dict[str, Any]:
        def is_listed(name: str) -> bool:
            return command.lists_internal or not owner_of(name)

        parts: dict[str | None, list[GroupState]] = {}
        for each in self._groups.values():
            parts.setdefault(owner_of(each.name), []).append(each)
        listed = (each for each in self._groups.values() if is_listed(each.name))
        groups = {}
        for each in [self._known(command.group)] if command.group else listed:
            own = parts.get(each.membership.view.group_id, [])
            group = groups[each.name] = describe_group(each, own, now, self._launches.tasks_with)
            group["revoked"] = [site.site for site in self._revocations.of(each.name).revoked]
            group["training"] = each.membership.training.describe(
                now, is_over=not each.roster.members, with_curve=not command.lists_internal
            )
        names = (name for name in self._standby.names() if command.group in ("", name))
        standing_by = [name for name in names if is_listed(name) and self._stands_by(name)]
        leaders = zip(standing_by, map(self._standby.find_leader, standing_by), strict=True)
        served_by = {name: {"driver": driver, "page": page} for name, (driver, page) in leaders}
        return {"time": now, "groups": groups, "standing_by": standing_by, "served_by": served_by}

    def _locate(self, command: m.Command, now: float) -> dict[str, Any]:
        """Return this driver's role in each group, so that a client can choose among drivers."""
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
        return {"groups": groups, "has_launchers": self._launches.has_launchers(now)}

    def _topology(self, command: m.Command, _: float) -> dict[str, Any]:
        only = next(iter(self._groups)) if len(self._groups) == 1 else "default"
        group = self._known(command.group or only)
        return {"group": group.name, **describe_version(group, command.version)}

    def _retire(self, command: m.Command, _: float) -> None:
        group = self._known(command.group)
        group.membership.retire(_present_task(group, command.task))

    def _evict(self, command: m.Command, _: float) -> int | None:
        """Evict all the named tasks, or none if a name is wrong.

        Returns the current term if a majority must still confirm the eviction, or else None.
        """
        group = self._known(command.group)
        quorum, members = group.membership.quorum, group.roster.members
        lacking, out, present = [], [], []
        for name in dict.fromkeys(command.task.split() or [""]):
            task = group.roster.latest(name)
            is_absent = name in members and members[name].link is not LinkState.UP
            if quorum and quorum.shortage and is_absent:
                lacking.append(members[name])
            # Evicting some of the lost members gives a majority, which then removes the rest.
            # A site that was evicted for silence would rejoin, unless an operator evicts it too.
            elif task and task.dismissal is Dismissal.EVICTED and (quorum or task.member.role):
                out.append(task)
            else:
                present.append(_present_task(group, name))
        for task in lacking:
            self._standby.excuse(group, task, BY_OPERATOR)
        for task in (*out, *present):
            task.by_operator = group.outbox.unsaved = True
        for task in present:
            group.membership.dismiss(task, Dismissal.EVICTED, BY_OPERATOR)
        return quorum.term.number if quorum and present else None

    def _revoke(self, command: m.Command, _: float) -> str:
        """Revoke a site's secrets. Returns a warning if that may not have the intended effect."""
        name = check_name("a group's name", command.group)
        site, stands_by = check_name("a site's name", command.task), self._stands_by(name)
        group = None if stands_by else self._groups.get(name)
        task = group.roster.latest(site) if group else None
        if task and task.member.contact.token and task.member.role != m.SITE:
            raise ConfigError(f"{site} is no site of group {name!r}: use `groupcomm evict`")
        self._revocations.revoke(name, site, command.serial)
        if not (group or stands_by):
            hint = suggest(name, self._groups)
            return f"{site} is barred from later runs, but no group {name!r} is running{hint}"
        if group and not task:
            known = group.roster.members.keys() | group.roster.former.keys()
            return (
                f"{site} is barred, but group {name!r} has had no such site{suggest(site, known)}"
            )
        if task and task.member.role and not task.member.serial:
            return f"{site} has no secret of its own, and could come back under another name"
        return ""

    def _shut_down(self, command: m.Command, _: float) -> None:
        for group in [self._known(command.group)] if command.group else self._groups.values():
            group.shut_down()

    def _excuse(self, command: m.Command, _: float) -> None:
        """Stop waiting at any group's start for a task that has ended for good."""
        self.never_coming |= {command.task}
        for group in self._groups.values():
            group.expect_fewer(self.never_coming)

    def _launch(self, command: m.Command, now: float) -> dict[str, Any]:
        if not command.launcher:
            raise ConfigError("the command has no launcher's report")
        # A site's launcher is a job of its own, so that it cannot disturb the others' ranks.
        job = f"{command.group} {command.site}" if command.site else command.group or "default"
        if command.site:
            self._launches.check_site(job, command.site, command.launcher, now)
        answer = self._launches.hear(job, command.launcher, now)
        groups = (g for name, g in self._groups.items() if command.group in ("", name))
        # A launcher that leaves is asked now, as its tasks' connections may not have closed yet.
        last_asked = command.launcher.tasks if command.launcher.state == "left" else ()
        doubted = []
        for group in groups:
            own = group.members_by_process(last_asked)
            for process, task in (group.members_in_doubt() | own).items():
                if process in command.launcher.dead and command.site in ("", task.name):
                    group.confirm_death(task)
                elif process in own or not group.membership.may_decide:
                    doubted.append(process)
        return answer._replace(doubted=tuple(doubted))._asdict()

    def _store(self, command: m.Command, _: float) -> list[Any]:
        """Return a store request's result and, if the group has standbys, the written entry."""
        if not (request := command.store):
            raise ConfigError("the command has no request for the store")
        group = self._known(command.group).membership
        if not (quorum := group.quorum):
            return [group.store.apply(request), None]
        # After a takeover, the store is incomplete until every member has sent its copies.
        awaited = (
            t for t in group.roster.members.values() if t.reachable or t.name in group.outage.absent
        )
        if not (quorum.is_leading and all(task.name in quorum.promises for task in awaited)):
            raise DriverUnavailable("the driver is taking the group over")
        result, entry = quorum.store.apply(request, quorum.term.number)
        return [result, entry and codec.encode(entry)]

    def _stands_by(self, name: str) -> bool:
        return self._standby.service(name).role == m.Role.STANDBY

    def _known(self, name: str) -> GroupState:
        if self._stands_by(name):
            raise DriverUnavailable(f"this driver only stands by for group {name!r}")
        if name in self._groups:
            return self._groups[name]
        raise ConfigError(f"the driver has no group {name!r}{suggest(name, self._groups)}")


def _present_task(group: GroupState, name: str) -> Task:
    task = group.roster.latest(name)
    if task is None or task.dismissal:
        present = listing([*group.roster.members, *group.roster.queue]) or "no tasks"
        raise ConfigError(f"group {group.name!r} has no task {name!r}; it has {present}")
    return task
