"""The driver's state machine for one group: what each message, disconnection and command does.

An event changes the group's `membership` at once. `settle` then lets the group's rules issue a
verdict, once for a whole batch of events.
"""

from collections.abc import Callable, Iterable, Mapping

from groupcomm.config.job import GroupSpec
from groupcomm.config.limits import MAX_TEXT
from groupcomm.config.names import listing
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.collective_rules import CollectiveRules
from groupcomm.protocol.driver.group.late import find_late, note_wait
from groupcomm.protocol.driver.group.membership import GroupMembership, GroupOutcome
from groupcomm.protocol.driver.group.recovery import Repair
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.rounds_rules import RoundsRules
from groupcomm.protocol.driver.group.rules import GroupRules
from groupcomm.protocol.driver.group.start_gate import shortfall
from groupcomm.protocol.driver.network.link_rates import LinkRates
from groupcomm.protocol.run_report import RunReport
from groupcomm.protocol.task_state import Dismissal, LinkState, TaskState
from groupcomm.protocol.topology import Edge

# How long a repair waits for the remaining reports once a call has timed out.
ANSWER_SECONDS = 1.0
ATTEMPT_ENDED = "another task has taken its place, so its attempt has ended"


class GroupState:
    """Handles the events of one group, under the rules for collectives or those for rounds."""

    def __init__(
        self,
        name: str,
        spec: GroupSpec,
        layouts: Mapping[str, tuple[Edge, ...]],
        heartbeat_timeout: float,
        new_id: Callable[[], str],
        links: LinkRates,
    ) -> None:
        self.name, self.spec, self._new_id = name, spec, new_id
        self.membership = GroupMembership(name, spec, layouts, heartbeat_timeout, links)
        self.roster, self.outbox = self.membership.roster, self.membership.outbox
        self._collective_rules = CollectiveRules(self.membership)
        self._rounds_rules = RoundsRules(self.membership)
        # Makes the first term of a group with standbys. It is set only while founding is allowed.
        self.new_term: Callable[[], m.Term] | None = None
        self._waiter: Task | None = None  # whose report has just said that others are late

    @property
    def _rules(self) -> GroupRules:
        return self._rounds_rules if self.membership.runs_rounds else self._collective_rules

    @property
    def in_use(self) -> bool:
        """Whether any task waits to join, or any member may be alive."""
        return bool(self.roster.queue) or not self.roster.all_gone()

    @property
    def needs_clock(self) -> bool:
        """Whether a timer is running, so that `settle` must be called even with no event."""
        group = self.membership
        waits = group.repair or group.outage.absent or group.network.is_surveying
        return bool(waits or self.outbox.actions)

    def use_for(self, *, rounds: bool) -> bool:
        """Set the group up for rounds or for collectives. False if it is in use for the other."""
        if rounds != self.membership.runs_rounds:
            if self.in_use:
                return False
            if self.roster.members:
                self.membership.dissolve()
            self.membership.runs_rounds = rounds
        return True

    def abandoned(self, reason: str) -> "GroupState":
        """Dismiss every task, and return an empty group to take this one's place.

        This is for a group whose state can no longer be trusted, so it reads little of it.
        """
        old, tasks = self.membership, self.roster.by_session
        settings = old.layouts, old.heartbeat_timeout, self._new_id, old.network.links
        fresh = GroupState(self.name, self.spec, *settings)
        new = fresh.membership
        new.runs_rounds, new.seals = old.runs_rounds, old.seals
        new.view = m.View(old.view.group_id, old.view.epoch, old.view.version)
        new.ending, new.outcome = Dismissal.STATE_LOST, GroupOutcome.DIED
        new.roster.forgotten_incarnation = max(
            [old.roster.forgotten_incarnation, *(t.member.incarnation for t in tasks.values())]
        )
        new.outbox.timeline, new.outbox.unsaved = old.outbox.timeline, True
        new.outbox.send_to_sessions(tasks, m.Dismissed(Dismissal.SHUTDOWN, reason))
        new.outbox.log("error", "group ended", finished=False, reason=reason)
        return fresh

    def conflicting_task(self, hello: m.Hello) -> Task | None:
        """Return the task that holds the name or role which this newcomer asks for, if any."""
        holder = self.roster.latest(hello.task)
        return holder if holder and not holder.dismissal else self._rules.role_holder(hello.role)

    def late_for(self, call: int) -> tuple[str, ...]:
        """Return the members that keep the others waiting in this call."""
        repair = self.membership.repair
        if repair and repair.unanswered:
            return tuple(name for name in self.membership.view.names if name in repair.unanswered)
        return tuple(
            name
            for name, task in self.roster.members.items()
            if not task.dismissal and not (task.waiting and task.waiting.call >= call)
        )

    def receive(self, task: Task, message: m.ToDriver, now: float) -> None:
        """Handle a message from a task that the group knows. One of an old epoch is dropped."""
        if task.dismissal and not self.membership.must_stay(task):
            self.membership.notify(task)
            return
        self.reconnect(task, now)
        view, quorum = self.membership.view, self.membership.quorum
        match message:
            case m.Hello():
                self._on_hello(task, message)
            case m.Accept() if quorum:
                quorum.hear_accept(task, message)
            case m.Ack(epoch=view.epoch) if task.state is not TaskState.WAITING:
                task.acknowledged = view.version
                if quorum and quorum.notices:
                    quorum.changed = True
            case m.StoreEntry() if quorum and not task.member.role:
                quorum.store.restore(message)
            case _ if task.dismissal:
                pass
            case m.Leave():
                self._on_leave(task, message)
            case m.Vitals():
                task.vitals, task.reported_at = message, now
                if note_wait(task, now):
                    self._waiter = task
                self._retire_if_idle(task)
                self.membership.network.watch(task, now)
                self.membership.training.note_stack(task.member, message.step.stack)
            case RunReport() if task.state is not TaskState.WAITING and not task.member.role:
                self.membership.training.note_report(message, now)
            case m.RoundReport() if task.member.role == m.COORDINATOR:
                self.membership.rounds.append((now - message.age, message))
            case m.Measured():
                self.membership.network.prober.hear(task, message)
            case m.Meet():
                self.membership.network.pass_on(task, message)
            case _ if task.state is TaskState.WAITING:
                pass
            case m.Retire():
                self.membership.retire(task)
            case m.Report(epoch=view.epoch):
                self._on_report(task, message, now)
            case m.Waiting(epoch=view.epoch):
                self._on_waiting(task, message)

    def reconnect(self, task: Task, now: float) -> None:
        """Mark a task as connected, if it was not."""
        if task.link is LinkState.UP:
            return
        self._count_again()
        if task.dismissal:
            task.link = LinkState.UP if self.membership.must_stay(task) else task.link
            return
        outage = self.membership.outage
        if not self.roster.any_reachable():
            members = self.roster.members.values()
            outage.start_grace((member.name for member in members if not member.dismissal), now)
        task.link = LinkState.UP
        outage.absent.discard(task.name)
        self._rules.reconnected(task)

    def disconnect(self, task: Task, now: float, *, closed: bool) -> None:
        """Mark a task as disconnected: its connection has `closed`, or else has fallen silent."""
        task.link = LinkState.CLOSED if closed else LinkState.SILENT
        self._count_again()
        if task.dismissal:
            return
        group = self.membership
        if task.state is TaskState.WAITING:
            group.dismiss(task, Dismissal.FORGOTTEN, "it went away while it waited", failed=True)
            return
        group.outage.last_disconnection = now
        if task.relay:
            group.outage.await_redial(task.name, now)
        elif closed:
            group.outage.absent.discard(task.name)
        group.start_repair().unanswered.discard(task.name)

    def take_late(self, now: float) -> dict[Task, str]:
        """Return the members that a training run has waited too long for, each with the reason."""
        waiter, self._waiter = self._waiter, None
        if not (waiter and waiter.reachable and self.membership.may_decide):
            return {}
        return find_late(self.roster.members.values(), waiter, now)

    def members_in_doubt(self) -> dict[str, Task]:
        """Return the absent members by process. Proof that one is dead may restore a majority."""
        group = self.membership
        if not group.quorum or (group.may_decide and not group.repair):
            return {}
        members = self.roster.members.items()
        return self.members_by_process(n for n, task in members if task.link is not LinkState.UP)

    def members_by_process(self, names: Iterable[str]) -> dict[str, Task]:
        """Return those of these members whose death would count towards a majority."""
        members = self.roster.members if self.membership.quorum else {}
        named = (members[name] for name in names if name in members)
        return {task.member.contact.process: task for task in named if not task.is_dead}

    def confirm_death(self, task: Task) -> None:
        """Record proof, from the task itself or from its host, that it will never answer again."""
        task.is_dead = True
        self._count_again()

    def _count_again(self) -> None:
        if self.membership.quorum:
            self.membership.quorum.changed = True

    def stop_for_restart(self, attempt: str, reason: str, lost: tuple[str, ...]) -> None:
        """Dismiss the tasks of this attempt, whose launchers will start them again."""
        for task in [*self.roster.queue.values(), *self.roster.members.values()]:
            if task.attempt == attempt and not task.dismissal:
                self.outbox.send([task], m.Dismissed(Dismissal.RESTART, reason, lost))
                self.membership.dismiss(task, Dismissal.RESTART, reason, failed=True)

    def keep_to_one_attempt(self, hello: m.Hello) -> bool:
        """Dismiss queued tasks of earlier restart attempts. Returns whether this one may queue.

        It may not if its attempt is outdated or its rank is taken. One attempt can have a rank
        twice if a new driver has replaced a frozen host.
        """
        if hello.role or not hello.attempt:
            return True
        for task in [*self.roster.members.values(), *self.roster.queue.values()]:
            if task.dismissal or not task.attempt:
                continue
            has_its_rank = task.hello and task.hello.has_rank_of(hello) and task.reachable
            if task.attempt > hello.attempt or (task.attempt == hello.attempt and has_its_rank):
                return False
            if task.attempt < hello.attempt and task.state is TaskState.WAITING:
                self.membership.dismiss(task, Dismissal.RESTART, ATTEMPT_ENDED, failed=True)
        return True

    def expect_fewer(self, never_coming: frozenset[str]) -> None:
        """Stop counting on these tasks to start the group."""
        self.membership.queue_changed |= never_coming != self.membership.never_coming
        self.membership.never_coming = never_coming

    def shut_down(self) -> None:
        """Dismiss every task, and so end the group."""
        if self.roster.members:
            # This sends no fence, which would only wake tasks that are about to be dismissed.
            self.membership.repair = Repair(set())
        reason = f"group {self.name!r} was shut down"
        for task in [*self.roster.queue.values(), *self.roster.members.values()]:
            if not task.dismissal:
                self.membership.dismiss(task, Dismissal.SHUTDOWN, reason)

    def settle(self, now: float) -> None:
        """Act on the events so far: finish a repair, start the group, and announce who waits."""
        group, network, queue = self.membership, self.membership.network, self.roster.queue
        was_surveying = network.is_surveying
        network.advance(now)
        if group.may_decide:
            self._rules.settle(now)
        else:
            group.dissolve_if_dead(now)
        group.queue_changed |= was_surveying != network.is_surveying
        if group.queue_changed or network.wants_refit != group.pending.refit:
            is_ready = queue and not self.roster.members and not self.shortfall()
            is_ready = is_ready and self._may_found()
            if is_ready and network.is_known([*queue.values()], now):
                group.found(self._new_id(), self.new_term or m.Term)
                self.new_term = None
            group.announce_pending()

    def _may_found(self) -> bool:
        """Whether the queued tasks have made sure that no other driver serves this group."""
        hellos = (task.hello for task in self.roster.queue.values() if task.hello)
        presences = [hello.presence for hello in hellos if hello.presence and not hello.serial]
        return not presences or (bool(self.new_term) and all(p.may_found for p in presences))

    def _on_hello(self, task: Task, hello: m.Hello) -> None:
        task.update_from(hello)
        quorum, presence = self.membership.quorum, hello.presence
        if task.state is TaskState.WAITING:
            task.hello, self.membership.queue_changed = hello, True
            self.outbox.send([task], m.Queued(self._reason_to_wait()))
            return
        if quorum and presence:
            quorum.changed = True
            if not (presence.is_chosen and presence.term == quorum.term and quorum.term.number):
                self.outbox.send([task] if quorum.term.number else [], m.Claim(quorum.term))
                return
            quorum.promises[task.name] = presence.offer
        self._rules.catch_up(task, hello)
        if quorum and quorum.offer:
            self.outbox.send([task], quorum.offer)
        self.outbox.send([task], self.membership.pending)

    def _on_leave(self, task: Task, leave: m.Leave) -> None:
        task.exited = leave.exiting
        if task.state is not TaskState.WAITING:
            task.last_call = leave.returned
            if leave.returned > self.membership.furthest_leave.returned:
                self.membership.furthest_leave = m.Leave(leave.returned, leave.result)
        usual = "it retired" if task.state is TaskState.RETIRING else "it left"
        self._rules.leave(task, leave.error[:MAX_TEXT] or usual, failed=bool(leave.error))

    def _on_report(self, task: Task, report: m.Report, now: float) -> None:
        repair = self.membership.start_repair()
        repair.reports[task.name] = report
        repair.unanswered.discard(task.name)
        if report.retiring:
            self.membership.retire(task)
        if report.failure and report.failure.kind == "timeout" and repair.overdue_at is None:
            repair.overdue_at = now + ANSWER_SECONDS

    def _on_waiting(self, task: Task, waiting: m.Waiting) -> None:
        task.waiting = waiting if waiting.call else None
        if waiting.ask:
            self.outbox.send([task], m.Late(waiting.call, self.late_for(waiting.call)))
        if not waiting.signature:
            return
        # Mismatched calls that exchange no bytes can be noticed only here.
        other, self.membership.last_waiting = self.membership.last_waiting, waiting
        if other and other.call == waiting.call and other.signature != waiting.signature:
            self.membership.start_repair()

    def _retire_if_idle(self, task: Task) -> None:
        limit = self.spec.idle_timeout
        if limit and task.vitals.idle_seconds >= limit and task.state is TaskState.RUNNING:
            members = self.roster.members.values()
            roles = [each.member.role for each in members if each.state is TaskState.RUNNING]
            # With no floor, a long pause that all share would end the job as if it were done.
            floor = max(self.spec.min_tasks or 1, 1 + (m.COORDINATOR in roles))
            is_root = any(spec.root == task.name for spec in self.spec.operators.values())
            if len(roles) > floor and task.member.role != m.COORDINATOR and not is_root:
                self.membership.retire(task, f"it was idle for {limit:g} s", level="warning")

    def shortfall(self) -> int:
        """Return how many more tasks must come before the group starts."""
        missing = shortfall(self.name, self.spec, self.roster.queue, self.membership.never_coming)
        return missing or int(self._rules.lacks_a_role())

    def _reason_to_wait(self) -> str:
        members, queue = self.roster.members, self.roster.queue
        if (quorum := self.membership.quorum) and quorum.shortage:
            return quorum.shortage
        if not (members or self.shortfall() or self._may_found()):
            return "the driver makes sure that no other serves the group"
        if reason := self._rules.reason_to_wait():
            return reason
        if self.membership.network.is_surveying:
            return "the tasks are measuring their links"
        if self.roster.any_reachable():
            return f"the members ({listing(members)}) have not reached update_topology() or sync()"
        if members:
            return (
                f"the members ({listing(members)}) are all out of the driver's reach; "
                "if they are gone for good, `groupcomm shutdown` clears the group"
            )
        roots = sorted({spec.root for spec in self.spec.operators.values()} - queue.keys())
        return (
            f"{len(queue)} of {len(queue) + self.shortfall()} tasks have joined ({listing(queue)})"
            + (f"; waiting for the root {listing(roots)}" if roots else "")
        )
