"""A driver's side of groups with standbys, whose tasks each have a list of drivers.

The driver tells those tasks its role in their group. When members look for a new driver, it
rebuilds the group from one member's `Memory` and becomes a candidate. When it learns of a later
term or view, it discards its state of the group and is a standby again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from groupcomm.config.limits import MAX_GROUPS, MAX_TASKS
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.actions import Action, Log, SendMessage
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.driver.hello_checks import check_memory
from groupcomm.protocol.driver.standby.presences import ListedTask, Presences
from groupcomm.protocol.driver.standby.seals import Seals, driver_of
from groupcomm.protocol.driver.standby.takeover import Takeover
from groupcomm.protocol.messages import REDIAL_SECONDS
from groupcomm.protocol.task_state import Dismissal, LinkState, TaskState

_RECALL_SECONDS = 0.5
_RETELL_SECONDS = 1.0  # limits resending when only the text of a shortage has changed
_WENT_ON = m.Dismissed(Dismissal.EVICTED, "the group went on without it")


class Standby:
    """Tracks this driver's role in each such group, and starts and abandons takeovers.

    `groups` is shared with the registry, and `renew` replaces one of them with an empty group.
    """

    def __init__(
        self,
        groups: dict[str, GroupState],
        renew: Callable[[str], GroupState],
        new_id: Callable[[], str],
        heartbeat_timeout: float,
        on_lead: Callable[[], None],
        sign: Callable[[bytes], bytes],
    ) -> None:
        self._groups, self._renew, self._new_id, self._on_lead = groups, renew, new_id, on_lead
        self._heartbeat_timeout, self._sign = heartbeat_timeout, sign
        self._tables: dict[str, Presences] = {}
        self._table_of: dict[str, str] = {}  # by session
        self._takeovers: dict[str, Takeover] = {}
        self._actions: list[Action] = []
        self._id, self._highest = "", 0
        self._started: float | None = None
        self.page = ""  # this driver's, to which the standbys' pages link

    @property
    def needs_clock(self) -> bool:
        """Whether a timer is running, so that `advance` must be called even with no event."""
        groups = filter(None, map(self._groups.get, self._tables))
        return any(table.recall_at for table in self._tables.values()) or any(
            not each.membership.may_decide
            or (each.roster.queue and not each.new_term and not each.roster.members)
            for each in groups
        )

    def is_member(self, session: str) -> bool:
        """Whether the session is of a task that has a list of drivers, and holds a view."""
        name = self._table_of.get(session)
        return bool(name and self._tables[name].up[session].hello.group_id)

    def service(self, name: str) -> m.Service:
        """Return this driver's role and term in the group."""
        takeover, table = self._takeover(name), self._tables.get(name)
        role, term, shortage = m.Role.NONE, m.Term(), ""
        if takeover and takeover.state.roster.members:
            quorum = takeover.quorum
            role = m.Role.LEADER if quorum.is_leading else m.Role.CANDIDATE
            term, shortage = quorum.term, quorum.shortage
        elif (group := self._groups.get(name)) and not group.roster.all_gone():
            role = m.Role.LEADER  # of tasks that know no other driver
        elif table and table.members:
            role = m.Role.STANDBY
        elif takeover:
            role, term = m.Role.ENDED, takeover.quorum.term
        return m.Service(role, term, shortage, self._heartbeat_timeout, self.page)

    def find_leader(self, name: str) -> tuple[str, str]:
        """Return the address and the page of the driver that the group's members follow."""
        members = self._tables[name].members.values()
        trusted = (each.presence for each in members if not each.hello.serial)
        newest = max(trusted, key=lambda p: (p.term, p.leaders_page), default=m.Presence())
        return newest.leader, newest.leaders_page

    def has_members(self, name: str) -> bool:
        """Whether a group with standbys runs under this name, at this driver or at another."""
        group, table = self._groups.get(name), self._tables.get(name)
        if group and not group.roster.all_gone():
            return group.membership.quorum is not None
        return bool(table and table.members)

    def excuse(self, group: GroupState, task: Task, reason: str) -> None:
        """Evict an unreachable member and leave it out of the majority, on an operator's order."""
        takeover = self._takeover(group.name)
        assert takeover
        takeover.excuse(task, reason)

    # Events

    def hear(self, session: str, hello: m.Hello, presence: m.Presence, now: float) -> bool:
        """Handle a hello. Returns whether it is a newcomer's request to join at this driver."""
        if hello.serial and not Seals(hello.group, self._sign).vouches_for(hello, presence):
            raise ConfigError("no driver has made the view that it claims to hold")
        connection = self._note(session, hello, presence, now)
        takeover = self._takeover(hello.group)
        if takeover and self._is_superseded(takeover, connection):
            if takeover.quorum.is_leading and takeover.state.roster.members:
                fields = {"group": hello.group, "reason": "its tasks follow a later term"}
                self._actions.append(Log("warning", "handed over", fields))
            self._forget(hello.group)
            takeover = None
        group = self._groups.get(hello.group)
        known = group and group.roster.by_session.get(session)
        member = takeover and takeover.state.roster.members.get(hello.task)
        if group and member and connection.is_of(member.member, group.membership.view.group_id):
            if presence.is_chosen or member.link is not LinkState.UP:
                group.roster.bind(member, session)
            if member.session == session:
                group.receive(member, hello, now)
            return False
        if not hello.group_id and presence.is_chosen:
            return not (takeover and takeover.state.roster.members) or takeover.quorum.is_leading
        if group and known and not known.dismissal:  # it has joined elsewhere, or hopes to
            if known.state is TaskState.WAITING:
                group.membership.withdraw(known)
            else:
                group.disconnect(known, now, closed=True)
                group.confirm_death(known)
        if takeover and hello.group_id:
            self._reject(takeover, connection)
        return False

    def hear_memory(self, session: str, memory: m.Memory) -> None:
        """Rebuild the group from a member's view and become a candidate, unless it is no newer."""
        name = self._table_of.get(session, "")
        if not (table := self._tables.get(name)) or not (wanted := self._wanted(name, table)):
            return
        hello, view = wanted[0].hello, memory.view
        if view.group_id == hello.group_id and view.epoch >= hello.epoch:
            check_memory(memory)
            is_trusted = not table.up[session].hello.serial
            if not (is_trusted or Seals(name, self._sign).vouches_for_memory(memory)):
                raise ConfigError("no driver has made the view that it claims to hold")
            group = self._renew(name)
            group.membership.recall(memory, wanted[0].presence.parent)
            takeover = self._takeover(name)
            assert takeover
            takeover.attach(group.roster.members.values())
            table.recall_at = 0.0
            for connection in table.members.values():
                if connection.session not in group.roster.by_session:
                    self._reject(takeover, connection)

    def disconnected(self, session: str, *, closed: bool, is_out: bool) -> None:
        """Take note that a session's connection has ended."""
        if name := self._table_of.pop(session, None):
            self._tables[name].lose(session, closed=closed, is_out=is_out)

    def advance(self, name: str, now: float) -> None:
        """Act on the events so far. The group must be settled after this."""
        table, group = self._tables.get(name), self._groups.get(name)
        if table and (table.changed or table.recall_at):
            self._start_takeover(name, table, now)
        if takeover := self._takeover(name):
            takeover.advance(self._groups.get(takeover.quorum.parent), now)
        if table and group and group.roster.queue and not group.roster.members:
            self._allow_founding(group, now)

    def names(self) -> list[str]:
        """Return the groups whose tasks are connected, which the registry may not have."""
        return list(self._tables)

    def sessions(self, name: str) -> list[str]:
        """Return the group's connected tasks that have a list of drivers."""
        return list(self._tables[name].up) if name in self._tables else []

    def drain(self, now: float) -> tuple[list[Action], list[Action]]:
        """Return the messages that must go before those of the groups, and those that go after."""
        self._started = now if self._started is None else self._started
        after: list[Action] = []
        for name, table in list(self._tables.items()):
            group = self._groups.get(name)
            if table.changed or (group and group.membership.quorum):
                service = self.service(name)
                # A member that heard of its group's end before its dismissal would seek a takeover.
                is_serving = service.role >= m.Role.CANDIDATE
                (self._actions if is_serving else after).extend(self._tell(table, service, now))
            if not table.up and not (group and group.in_use):
                del self._tables[name]
        for name in self._takeovers.keys() - self._groups.keys():
            del self._takeovers[name]
        before, self._actions = self._actions, []
        return before, after

    # Internals

    def _note(self, session: str, hello: m.Hello, presence: m.Presence, now: float) -> ListedTask:
        name = self._table_of.get(session, hello.group)
        table = self._tables.get(name) or Presences()
        earlier = table.up.get(session)
        if name != hello.group or (earlier and earlier.hello.contact != hello.contact):
            raise ConfigError("its identity belongs to another task")
        is_full = name not in self._tables and len(self._tables) >= MAX_GROUPS
        if is_full or (not earlier and len(table.up) >= 2 * MAX_TASKS):
            raise ConfigError("the driver is full")
        if not (hello.group_id or earlier) and table.differs_in_order(presence):
            raise ConfigError(
                f"its list of drivers and that of the other tasks of group {name!r} start with "
                "different addresses: give all of them the same list, in the same order"
            )
        self._tables[name], self._table_of[session] = table, name
        heard = 0 if hello.serial else presence.heard  # a site could forge this number
        self._highest = max(self._highest, presence.term.number, heard)
        return table.note(session, hello, presence, now)

    def _takeover(self, name: str) -> Takeover | None:
        group = self._groups.get(name)
        if not (group and group.membership.quorum):
            return None
        known, table = self._takeovers.get(name), self._tables.get(name) or Presences()
        if not known or known.quorum is not group.membership.quorum:
            new_term = partial(self._new_term, name)
            known = self._takeovers[name] = Takeover(group, table, new_term, self._on_lead)
        known.presences = table
        return known

    def _new_term(self, name: str) -> m.Term:
        self._id, self._highest = self._id or self._new_id(), self._highest + 1
        return Seals(name, self._sign).term(self._highest, self._id)

    def _is_superseded(self, takeover: Takeover, connection: ListedTask) -> bool:
        hello, term, view = connection.hello, takeover.quorum.term, takeover.state.membership.view
        if hello.group_id == view.group_id and hello.epoch > view.epoch:
            return True
        if takeover.state.membership.was_ended_by_mistake(hello):
            return True
        return hello.group_id in ("", view.group_id) and connection.presence.term > term > m.Term()

    def _forget(self, name: str) -> None:
        self._renew(name)
        self._tables[name].changed = True

    def _reject(self, takeover: Takeover, connection: ListedTask) -> None:
        """Dismiss a task that claims to be a member, but is not in the current view."""
        group, hello, presence = takeover.state.membership, connection.hello, connection.presence
        if hello.group_id == group.view.group_id:
            known = group.roster.former.get(hello.task)
            is_it = known and known.member.incarnation == presence.incarnation
            notice = known.notice if known and is_it else _WENT_ON
            group.notify_former_member(connection.session, notice)
        elif driver_of(presence.term) == self._id and presence.term < takeover.quorum.term:
            self._actions.append(SendMessage((connection.session,), _WENT_ON))

    def _wanted(self, name: str, table: Presences) -> list[ListedTask]:
        """Return the members to ask for the newest view, if a takeover is wanted and needs it."""
        members = list(table.members.values())
        sought = Counter(each.hello.group_id for each in members if each.presence.seeks)
        group, takeover = self._groups.get(name), self._takeover(name)
        if not sought:
            return []
        group_id = max(sorted(sought), key=sought.__getitem__)
        if group and takeover and group.membership.view.group_id == group_id:
            return []
        if group and group.in_use:
            is_claimed = takeover and group.roster.members and takeover.quorum.term.number
            tasks = (*group.roster.members.values(), *group.roster.queue.values())
            if is_claimed or not (takeover or all(task.has_list for task in tasks)):
                return []
        members = [each for each in members if each.hello.group_id == group_id]
        newest = max(each.hello.epoch for each in members)
        newest_members = (each for each in members if each.hello.epoch == newest)
        return sorted(newest_members, key=lambda each: not each.presence.seeks)

    def _start_takeover(self, name: str, table: Presences, now: float) -> None:
        """Ask a member for its view if a takeover is wanted, or withdraw if it no longer is."""
        takeover = self._takeover(name)
        if takeover and takeover.quorum.term.number and takeover.state.roster.members:
            table.recall_at = 0.0
            return
        is_candidate = takeover and not takeover.quorum.term.number
        if is_candidate and not any(each.presence.seeks for each in table.members.values()):
            self._forget(name)
        if not (wanted := self._wanted(name, table)):
            table.recall_at = 0.0
        elif now >= table.recall_at:
            table.recall_at, table.recalls = now + _RECALL_SECONDS, table.recalls + 1
            session = wanted[(table.recalls - 1) % len(wanted)].session
            self._actions.append(SendMessage((session,), m.Recall()))

    def _allow_founding(self, group: GroupState, now: float) -> None:
        """Let the queued tasks found the group, unless it may be running elsewhere.

        A driver that has just started first gives a running group's members time to connect.
        """
        is_young = self._started is None or now < self._started + REDIAL_SECONDS
        if is_young or self.service(group.name).role > m.Role.ENDED:
            group.new_term = None
            return
        if not group.new_term:
            group.new_term = partial(self._new_term, group.name)
            group.membership.queue_changed = True
        if group.membership.queue_changed:
            group.membership.reject_replacements()

    def _tell(self, table: Presences, service: m.Service, now: float) -> list[Action]:
        """Return the message with this driver's role, for the tasks that lack the current one."""
        old = table.service
        is_reworded = (
            old.shortage and service.shortage and replace(old, shortage=service.shortage) == service
        )
        if service != old and not (is_reworded and now < table.told_at + _RETELL_SECONDS):
            table.service, table.told_at, table.untold = service, now, set(table.up)
        untold, table.untold, table.changed = tuple(sorted(table.untold)), set(), False
        return [SendMessage(untold, table.service)] if untold else []
