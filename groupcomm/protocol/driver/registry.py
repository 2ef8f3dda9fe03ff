"""The driver's whole state machine: it routes events to groups, and to the commands.

`driver.server` feeds it events and then carries out, in order, the actions that `drain` returns. A
session is one attempt of one task to join, identified by its ZeroMQ identity.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from groupcomm.config.job import GroupSpec, Job
from groupcomm.config.limits import MAX_GROUPS, MAX_TEXT
from groupcomm.config.names import TRANSIENT_PREFIX, suggest, transient_prefix
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.actions import (
    Action,
    Forget,
    Log,
    SendMessage,
    Store,
    StoreRevocation,
)
from groupcomm.protocol.driver.commands import Commands
from groupcomm.protocol.driver.group.overdue import overdue_members
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.start_gate import find_successor
from groupcomm.protocol.driver.group.state import ATTEMPT_ENDED, GroupState
from groupcomm.protocol.driver.hello_checks import (
    check_fit,
    check_hello,
    check_list,
    check_protocol,
    check_tls,
)
from groupcomm.protocol.driver.launches import Launches
from groupcomm.protocol.driver.needs import needs_of
from groupcomm.protocol.driver.network.link_rates import LinkRates
from groupcomm.protocol.driver.revocations import RevocationList
from groupcomm.protocol.driver.standby.groups import Standby
from groupcomm.protocol.driver.standby.seals import Seals
from groupcomm.protocol.records import GroupRecord
from groupcomm.protocol.task_state import Dismissal, LinkState, TaskState
from groupcomm.protocol.topology import Edge


@dataclass
class _NameClaim:
    """A newcomer's request for the name or role of a task that may or may not be alive."""

    hello: m.Hello
    holder: Task
    since: float
    answered: bool = False


class Registry:
    """Holds every group of one driver, and knows which session belongs to which.

    With `contain_errors`, an exception in one group's logic ends only that group. Without
    `durable`, nothing is stored. Members that hold a group up by their absence for `evict_after`
    seconds are evicted.
    """

    def __init__(
        self,
        job: Job,
        heartbeat_timeout: float,
        new_id: Callable[[], str],
        records: Iterable[GroupRecord] = (),
        *,
        layouts: Mapping[str, tuple[Edge, ...]] | None = None,
        durable: bool = True,
        contain_errors: bool = False,
        sign: Callable[[bytes], bytes] = lambda _: b"",
        revoked: Iterable[StoreRevocation] = (),
        evict_after: float | None = None,
    ) -> None:
        """Create the job's groups, and take over those in an earlier driver's `records`."""
        self._contain_errors = contain_errors
        self._job, self._layouts = job, layouts or {}
        self._heartbeat_timeout, self._evict_after = heartbeat_timeout, evict_after
        self._new_id = new_id
        self._durable = durable
        self.groups: dict[str, GroupState] = {}
        self._group_of: dict[str, str] = {}  # by session
        self._claims: dict[str, _NameClaim] = {}  # by the claimant's session
        self._replies: list[Action] = []
        self._links = LinkRates()
        records = list(records)
        restarted = any(record.tasks for record in records)
        self._launches = Launches(self.groups, heartbeat_timeout, new_id, restarted=restarted)
        on_lead = self._launches.start_over
        self._standby = Standby(self.groups, self._renew, new_id, heartbeat_timeout, on_lead, sign)
        self._sign = sign
        self._revocations = RevocationList(self.groups, sign, revoked, self._standby.sessions)
        self._commands = Commands(self.groups, self._launches, self._standby, self._revocations)
        for name in job.groups:
            self._group(name)
        for record in records:
            group = self._group_for(record.name, any(each.role for each in record.view.members))
            group.membership.restore(record)
            self._group_of.update((t.session, group.name) for t in group.roster.members.values())

    @property
    def needs_clock(self) -> bool:
        """Whether a timer is running, so that `drain` must be called soon even with no event."""
        waits = self._claims or self._standby.needs_clock
        return bool(waits) or any(group.needs_clock for group in self.groups.values())

    def advertise_page(self, url: str) -> None:
        """Have the tasks tell the other drivers on their lists where this one's page is."""
        self._standby.page = url

    def silent_members(self) -> list[Task]:
        """Return the members that may be alive, but have no connection."""
        tasks = (task for group in self.groups.values() for task in group.roster.members.values())
        return [t for t in tasks if t.link is LinkState.SILENT and t.session and not t.dismissal]

    def confirm_deaths(self, has_ended: Callable[[str], bool]) -> None:
        """Mark absent members as dead where `has_ended` confirms that their process is gone."""
        for group in self.groups.values():
            for process, task in group.members_in_doubt().items():
                if has_ended(process):
                    group.confirm_death(task)

    def group_of(self, session: str) -> str:
        """Return the name of the session's group, or an empty string if it has none."""
        return self._group_of.get(session, "")

    @contextlib.contextmanager
    def contained(self, name: str) -> Iterator[None]:
        """End the named group if the block raises, so that the other groups go on."""
        try:
            yield
        except Exception as error:
            if not self._contain_errors:
                raise
            reason = f"the driver met an error of its own in group {name!r}: {error!a}"[:MAX_TEXT]
            if name in self.groups:
                self.groups[name] = self.groups[name].abandoned(reason)
            else:
                self._replies.append(Log("error", reason, {}))

    def received(self, session: str, message: m.ToDriver, now: float) -> None:
        """Handle a message from a session."""
        if isinstance(message, m.Command):
            self._reply(session, self.run_command(message, now))
            return
        named = message.group if isinstance(message, m.Hello) else ""
        with self.contained(self.group_of(session) or named):
            self._receive(session, message, now)

    def _receive(self, session: str, message: m.ToDriver, now: float) -> None:
        if isinstance(message, m.Hello):
            try:  # of members too, as the driver may have restarted with another release
                check_protocol("the task", message.protocol)
            except ConfigError as error:
                self._refuse(session, error)
                return
            if self._is_revoked(session, message, now):
                return
        if not self._passes_standby(session, message, now):
            return
        group, task = self._find(session, message)
        if (
            group
            and isinstance(message, m.Hello)
            and group.membership.was_ended_by_mistake(message)
        ):
            group.membership.undo_end()
            group, task = self._find(session)
        if isinstance(message, m.Hello) and (not task or task.dismissal is Dismissal.FORGOTTEN):
            self._on_hello(session, message, now)
        elif (
            isinstance(message, m.Hello)
            and group
            and task
            and (group.name, task.name) != (message.group, message.task)
        ):
            self._reply(session, m.Dismissed("refused", "its identity belongs to another task"))
        elif group and task:
            if isinstance(message, m.Ping):
                for claim in self._claims.values():
                    claim.answered |= claim.holder is task
            group.receive(task, message, now)
        elif isinstance(message, m.Leave) and not self._standby.is_member(session):
            self._claims.pop(session, None)
            self._reply(session, m.Dismissed(Dismissal.LEFT, "it left"))

    def _is_revoked(self, session: str, hello: m.Hello, now: float) -> bool:
        if not hello.role:
            return False
        self._revocations.merge(session, hello)
        if refusal := self._revocations.refusal(hello, now):
            self._reply(session, refusal)
        return bool(refusal)

    def _passes_standby(self, session: str, message: m.ToDriver, now: float) -> bool:
        """Handle a message's part in takeovers. Returns whether it needs ordinary handling too."""
        try:
            if isinstance(message, m.Memory):
                self._standby.hear_memory(session, message)
                if group := self.groups.get(self.group_of(session)):
                    self._revocations.enforce(group)
                return False
            if not (isinstance(message, m.Hello) and message.presence):
                return True
            check_hello(message)
            if message.presence.is_out:
                self.disconnected(session, now, closed=True, is_out=True)
                return False
            is_applying = self._standby.hear(session, message, message.presence, now)
        except ConfigError as error:
            self._refuse(session, error)
            return False
        self._group_of.setdefault(session, message.group)
        if not is_applying:
            self._claims.pop(session, None)
        return is_applying

    def reachable(self, session: str, now: float) -> None:
        """Record that a task's connection answers pings again, before it has sent anything."""
        group, task = self._find(session)
        if group and task:
            with self.contained(group.name):
                group.reconnect(task, now)

    def disconnected(self, session: str, now: float, *, closed: bool, is_out: bool = False) -> None:
        """Take note that the connection has `closed`, or else has fallen silent.

        With `is_out`, the task itself has said that it will answer no more.
        """
        self._claims.pop(session, None)
        self._standby.disconnected(session, closed=closed, is_out=is_out)
        group, task = self._find(session)
        if group and task:
            with self.contained(group.name):
                group.disconnect(task, now, closed=closed)
                if is_out:
                    group.confirm_death(task)
        if not task or task.dismissal or closed:
            self._group_of.pop(session, None)

    def drain(self, now: float) -> list[Action]:
        """Settle every group and return the actions to carry out, with all stores first."""
        if self._launches.started is None:
            self._launches.started = now
        for session, claim in list(self._claims.items()):
            with self.contained(claim.hello.group):
                self._resolve_claim(session, claim, now)
        stores, self._revocations.actions = self._revocations.actions, []
        # A group that follows another is settled after it, and so knows of its losses.
        for name in dict.fromkeys([*self.groups, *self._standby.names()]):
            with self.contained(name):
                self._evict_overdue(name, now)
                self._evict_late(name, now)
                self._standby.advance(name, now)
                if group := self.groups.get(name):
                    self._stop_awaiting_lost_tasks(group)
                    group.settle(now)
        before, after = self._standby.drain(now)
        # A task that has a driver's `Service` must have its revocations already.
        actions = self._revocations.messages + before + self._replies
        self._revocations.messages, self._replies = [], []
        for name, group in list(self.groups.items()):
            unsaved, drained = group.outbox.unsaved, group.outbox.drain(now)
            if unsaved and self._durable:
                stores.append(Store(group.membership.record()))
            # A transient group's events would only repeat those of its tasks' main group.
            is_transient = name.startswith(TRANSIENT_PREFIX)
            actions += (a for a in drained if not (is_transient and isinstance(a, Log)))
            if is_transient and not group.in_use:
                actions.append(Forget(self.groups.pop(name).name))
        return stores + actions + after

    def _evict_overdue(self, name: str, now: float) -> None:
        if self._evict_after is None or not (group := self.groups.get(name)):
            return
        reason = f"it was out of reach for the {self._evict_after:g} s of --evict-after"
        for task in overdue_members(group.membership, self._evict_after, now):
            if group.membership.quorum:
                self._standby.excuse(group, task, reason)
            else:
                group.membership.dismiss(task, Dismissal.EVICTED, reason)

    def _evict_late(self, name: str, now: float) -> None:
        if not (group := self.groups.get(name)):
            return
        for late, reason in group.take_late(now).items():
            own = transient_prefix(group.membership.view.group_id)
            # The others may wait for it in a group of the step, which it cannot leave by itself.
            for each in (group, *(g for key, g in self.groups.items() if key.startswith(own))):
                if (task := each.roster.members.get(late.name)) and not task.dismissal:
                    each.membership.dismiss(task, Dismissal.EVICTED, reason)

    def _stop_awaiting_lost_tasks(self, group: GroupState) -> None:
        """Keep a group that succeeds another from waiting for tasks that the other one lost."""
        hello = None if group.roster.members else find_successor(group.roster.queue)
        if hello and (earlier := self.groups.get(hello.follows)):
            records = filter(None, map(earlier.roster.latest, hello.awaited))
            lost = {task.name for task in records if task.gone_for_good}
            ended = self._commands.never_coming | self._launches.ended_tasks(hello.task)
            group.expect_fewer(ended | lost)

    def _group(self, name: str) -> GroupState:
        if name not in self.groups:
            if len(self.groups) >= MAX_GROUPS:
                self._forget_an_ended_group()
            spec = self._job.groups.get(name, GroupSpec())
            if name not in self._job.groups and (hint := suggest(name, self._job.groups, 0.85)):
                self._replies.append(Log("warning", f"the job lists no group {name!r}{hint}", {}))
            self.groups[name] = GroupState(
                name, spec, self._layouts, self._heartbeat_timeout, self._new_id, self._links
            )
            self.groups[name].membership.seals = Seals(name, self._sign)
            self.groups[name].expect_fewer(self._commands.never_coming)
        return self.groups[name]

    def _renew(self, name: str) -> GroupState:
        """Replace a group with an empty one, without notifying its tasks."""
        old = self.groups.pop(name, None)
        self._claims = {key: each for key, each in self._claims.items() if each.hello.group != name}
        group = self._group(name)
        if old:
            group.outbox.timeline = old.outbox.timeline
        return group

    def _forget_an_ended_group(self) -> None:
        unlisted = (group for name, group in self.groups.items() if name not in self._job.groups)
        ended = next((group for group in unlisted if not group.in_use), None)
        if ended is None:
            raise ConfigError(f"the driver is full, with {MAX_GROUPS} groups")
        self._replies += [*self.groups.pop(ended.name).outbox.actions, Forget(ended.name)]

    def _group_for(self, name: str, rounds: bool) -> GroupState:
        group = self._group(name)
        if not group.use_for(rounds=rounds):
            raise ConfigError(
                f"group {name!r} is in use for {'collectives' if rounds else 'rounds'}: "
                "give rounds and collectives each a group= of their own"
            )
        return group

    def _find(
        self, session: str, message: m.ToDriver | None = None
    ) -> tuple[GroupState | None, Task | None]:
        if isinstance(message, m.Hello) and message.group in self.groups:
            self._group_of.setdefault(session, message.group)
        group = self.groups.get(self._group_of.get(session, ""))
        return group, group.roster.by_session.get(session) if group else None

    def _reply(self, session: str, message: m.ToTask) -> None:
        self._replies.append(SendMessage((session,), message))

    def _on_hello(self, session: str, hello: m.Hello, now: float) -> None:
        try:
            check_hello(hello)
            if hello.group_id:
                self._reply(session, self._reject_unknown_member(hello))
                return
            group = self._group_for(hello.group, bool(hello.role))
            check_fit(hello, needs_of(self._job, hello.group), group.roster)
            check_list(hello, group.roster, has_list=self._standby.has_members(group.name))
        except ConfigError as error:
            self._refuse(session, error)
            return
        self._group_of[session] = group.name
        if not group.keep_to_one_attempt(hello):
            self._reply(session, m.Dismissed(Dismissal.RESTART, ATTEMPT_ENDED))
        elif (holder := group.conflicting_task(hello)) is None:
            self._claims.pop(session, None)
            group.membership.enqueue(session, hello)
            if hello.role == m.COORDINATOR and not group.roster.members:
                self._refuse_mismatched_sites(group)
        elif session not in self._claims:
            self._claims[session] = _NameClaim(hello, holder, now)
            group.outbox.send([holder], m.Ping())
        else:
            self._reply(session, m.Queued(f"an earlier task named {holder.name} may be alive"))

    def _refuse_mismatched_sites(self, group: GroupState) -> None:
        """Refuse queued sites whose TLS or driver settings differ from the coordinator's."""
        for task in list(group.roster.queue.values()):
            try:
                if task.hello and task.hello.serial:
                    check_tls(task.hello, group.roster)
                    check_list(task.hello, group.roster, has_list=False)
            except ConfigError as error:
                self._refuse(task.session, error)
                task.link = LinkState.SILENT  # so that it is told nothing else
                group.membership.dismiss(task, Dismissal.EVICTED, str(error), failed=True)

    def _refuse(self, session: str, error: ConfigError) -> None:
        self._replies.append(Log("warning", "refused a task", {"reason": str(error)}))
        self._reply(session, m.Dismissed("refused", str(error)))

    def _reject_unknown_member(self, hello: m.Hello) -> m.Dismissed:
        group = self.groups.get(hello.group)
        if (group and group.membership.view.group_id) or hello.group.startswith(TRANSIENT_PREFIX):
            return m.Dismissed(Dismissal.EVICTED, "the group went on without it")
        reason = "the driver restarted and does not know this group: run it with --state DIR"
        return m.Dismissed(Dismissal.FORGOTTEN, reason)

    def _resolve_claim(self, session: str, claim: _NameClaim, now: float) -> None:
        """Refuse the newcomer if the holder proves alive, or let it in once the holder is gone."""
        holder, group = claim.holder, self._group(claim.hello.group)
        waited = (now - claim.since) / self._heartbeat_timeout
        # A holder that has kept its connection for this long is alive, if too busy to answer.
        if holder.reachable and (claim.answered or waited >= 2):
            if holder.state is TaskState.RETIRING:
                return  # a scheduler may start the replacement before the old task has gone
            del self._claims[session]
            what = "task" if holder.name == claim.hello.task else "coordinator"
            reason = f"group {group.name!r} already has a live {what} named {holder.name!r}"
            self._reply(session, m.Dismissed("refused", reason))
        elif (
            holder.dismissal
            or holder.link is LinkState.CLOSED
            or (holder.link is LinkState.SILENT and waited >= 1)
        ):
            if not holder.dismissal:
                reason = "a new task took over its name"
                group.membership.dismiss(holder, Dismissal.EVICTED, reason, failed=True)
            del self._claims[session]
            if not self._is_revoked(session, claim.hello, now):
                self._on_hello(session, claim.hello, now)

    def run_command(self, command: m.Command, now: float) -> m.Answer:
        """Carry out a command from the command line, a launcher or torch's store, and answer it."""
        with self.contained(""):
            return self._commands.run(command, now)
        return m.Answer(error="the driver met an error of its own, which its log names")
