"""A group's members as the driver records them, and the steps by which they change.

A group is founded, goes through one epoch for each verdict, and is dissolved when its last member
has gone. It may then be founded again. This module carries out those steps, while
`collective_rules` and `rounds_rules` decide when to take them.
"""

import json
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from enum import StrEnum

from groupcomm.config.job import GroupSpec
from groupcomm.config.names import listing
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.key_value import KeyValueStore
from groupcomm.protocol.driver.group.outage import Outage
from groupcomm.protocol.driver.group.outbox import GroupOutbox
from groupcomm.protocol.driver.group.recovery import NO_CALLS, Decision, Repair
from groupcomm.protocol.driver.group.roster import Roster, Task
from groupcomm.protocol.driver.group.start_gate import in_rank_order
from groupcomm.protocol.driver.group.training import TrainingRecord
from groupcomm.protocol.driver.network.link_rates import LinkRates
from groupcomm.protocol.driver.network.monitor import Network
from groupcomm.protocol.driver.network.regions import fit_regions
from groupcomm.protocol.driver.standby.quorum import Quorum
from groupcomm.protocol.driver.standby.seals import Seals
from groupcomm.protocol.records import GroupRecord
from groupcomm.protocol.task_state import Dismissal, LinkState, TaskState
from groupcomm.protocol.topology import Edge, Topology

_REMEMBERED_VERSIONS = 64
REMEMBERED_ROUNDS = 20
# These end the whole group, so there is no later view to wait for.
_FINAL = (Dismissal.SHUTDOWN, Dismissal.RESTART, Dismissal.CLOSED)


class GroupOutcome(StrEnum):
    """How a group ended, as `groupcomm status` shows it."""

    NONE = ""
    FINISHED = "finished"
    RETIRED = "retired"
    DIED = "died"
    UNKNOWN = "unknown"  # it has ended at another driver, which is gone


class GroupMembership:
    """One group's roster, its current view, and the repair that will lead to the next view."""

    def __init__(
        self,
        name: str,
        spec: GroupSpec,
        layouts: Mapping[str, tuple[Edge, ...]],
        heartbeat_timeout: float,
        links: LinkRates,
    ) -> None:
        self.name, self.spec, self.layouts = name, spec, layouts
        self.heartbeat_timeout = heartbeat_timeout
        self.runs_rounds = False
        self.roster = Roster()
        self.outbox = GroupOutbox(name)
        self.outage = Outage(heartbeat_timeout)
        self.network = Network(links, self.roster, self.outbox)
        self.store = KeyValueStore()
        self.view = m.View("")
        self.history: deque[m.View] = deque(maxlen=_REMEMBERED_VERSIONS)
        self.repair: Repair | None = None
        # A verdict needs every survivor to have the previous one, so only the last is ever resent.
        self.verdict: m.Verdict | None = None
        self.furthest_leave = m.Leave()  # of the task that completed the most calls, and then left
        self.last_waiting: m.Waiting | None = None  # the latest stalled call in this epoch
        self.pending = m.Pending()  # the last one sent to the members
        self.queue_changed = False  # the start gate and `pending` must be checked again
        self.never_coming: frozenset[str] = frozenset()  # tasks that no launcher will start again
        self.ending: Dismissal | None = None  # the reply to tasks that arrive after the group's end
        self.outcome = GroupOutcome.NONE
        self.lost_rank_0 = ""  # the name of the original rank 0, if it was lost
        self.straggler: str | None = None  # the one that the last status named
        self.quorum: Quorum | None = None  # if its tasks have a list of drivers
        self.seals = Seals(name)
        self.rounds: deque[tuple[float, m.RoundReport]] = deque(maxlen=REMEMBERED_ROUNDS)
        self.training = TrainingRecord()
        self.absent_since: dict[Task, float] = {}  # for absent members that block the group
        self._first_founder: m.Member | None = None
        # To undo an end that only closed connections caused: those tasks, and the last record.
        self._presumed_dead: set[m.Contact] = set()
        self._before_end: GroupRecord | None = None

    @property
    def may_decide(self) -> bool:
        """Whether a verdict may be issued now."""
        return not (self.quorum and self.roster.members) or self.quorum.may_decide

    def record(self) -> GroupRecord:
        """Return what a restarted driver needs in order to take this group over."""
        if self.quorum:  # only the members know what other drivers have done meanwhile
            timeline = self.outbox.stored_timeline()
            return GroupRecord(self.name, m.View(""), None, (), m.Leave(), 0, "", timeline)
        return GroupRecord(
            self.name,
            self.view,
            self.verdict,
            self.roster.records(),
            self.furthest_leave,
            self.roster.forgotten_incarnation,
            self.ending or "",
            self.outbox.stored_timeline(),
        )

    def restore(self, record: GroupRecord) -> None:
        """Take the group over from the record of an earlier driver."""
        self.view, self.verdict, self.furthest_leave = record.view, record.verdict, record.farewell
        self.ending = Dismissal(record.ending) if record.ending else None
        self.roster.forgotten_incarnation = record.forgotten_incarnation
        self.roster.restore(record.tasks, record.view.members)
        self.outbox.timeline.extend(json.loads(record.timeline or "[]"))
        if record.view.members:
            self.history.append(record.view)

    def recall(self, memory: m.Memory, parent: str) -> None:
        """Rebuild the group from a member's `Memory`, as the first step of a takeover."""
        self.view, self.verdict = memory.view, memory.history.verdict
        self.runs_rounds = any(member.role for member in memory.view.members)
        self.roster.recall(memory.view.members, memory.history)
        self.history.append(memory.view)
        self.quorum = Quorum(self.roster, self.outbox, parent)

    def empty_topologies(self) -> tuple[Topology, ...]:
        """Return the topology of each configured operator, with no tasks in it."""
        return tuple(
            Topology(name, spec, layout=self.layouts.get(spec.layout, ()))
            for name, spec in self.spec.operators.items()
        )

    # One task's arrival and departure

    def enqueue(self, session: str, hello: m.Hello) -> None:
        """Put a newcomer in the queue, unless it is a replacement for a group that has ended."""
        if self.roster.members and self._seems_dead():
            self.dissolve()
        task = self.roster.enqueue(session, hello)
        task.met_members = self.roster.any_reachable()
        self._mark_changed()
        incarnation = task.member.incarnation
        self.outbox.log("debug", "task arrived", task=task.name, incarnation=incarnation)
        if hello.replacement and not self.roster.members:
            self._reject_if_ended(task)

    def withdraw(self, task: Task) -> None:
        """Take a newcomer out of the queue, as it asks another driver or has yet to choose one."""
        self.roster.withdraw(task)
        self._mark_changed()

    def retire(self, task: Task, reason: str = "it was asked to", level: str = "info") -> None:
        """Have a member leave at the next safe point. A task that still waits leaves at once."""
        if task.state is TaskState.WAITING:
            self.dismiss(task, Dismissal.RETIRED, "it was retired before it joined")
        elif task.state is TaskState.RUNNING:
            task.move_to(TaskState.RETIRING)
            task.reason = reason
            self._mark_changed()
            self.outbox.log(level, "task retiring", task=task.name, reason=reason)
            if self.repair:  # the coming verdict may release it, so it must know beforehand
                self.outbox.send([task], m.Pending(tuple(self.roster.queue), (task.name,)))

    def dismiss(self, task: Task, kind: Dismissal, reason: str, *, failed: bool = False) -> None:
        """Tell a task that it is out. If it is a member, start the repair that removes it."""
        was_member = self.roster.members.get(task.name) is task
        self.roster.end(task, kind, reason, failed=failed)
        self._mark_changed()
        if task.link is LinkState.UP:
            self.notify(task)
        level = "info" if task.state is TaskState.FINISHED else "warning"
        self.outbox.log(level, f"task {task.state}", task=task.name, reason=reason)
        if was_member:
            self.outage.absent.discard(task.name)
            self.start_repair().unanswered.discard(task.name)

    def must_stay(self, task: Task) -> bool:
        """Whether a dismissed member is still needed, to confirm the verdict that removes it."""
        counts = self.quorum and not self.quorum.parent and task.dismissal not in _FINAL
        return bool(counts) and self.roster.members.get(task.name) is task

    def notify(self, task: Task) -> None:
        """Send a task its dismissal, or defer that while its vote may still be needed."""
        if task.hello or task.dismissal in _FINAL:
            self.outbox.send_to_sessions([task.session], task.notice)
        elif not self.must_stay(task):
            self.notify_former_member(task.session, task.notice)

    def notify_former_member(self, session: str, notice: m.Dismissed) -> None:
        """Send a removed member its dismissal.

        With standbys this waits until a majority of the new view has applied the verdict, because a
        takeover before then may need the task's vote.
        """
        if self.quorum and self.roster.members and not self.quorum.parent:
            self.quorum.notices[session], self.quorum.changed = notice, True
        else:
            self.outbox.send_to_sessions([session], notice)

    def evict_unreachable(self) -> None:
        """Dismiss every member that has no connection to the driver."""
        for task in self.roster.members.values():
            if task.link is LinkState.CLOSED and not task.dismissal:
                reason = "its connection to the driver closed"
                self.dismiss(task, Dismissal.EVICTED, reason, failed=True)
            elif task.link is LinkState.SILENT and not task.dismissal:
                reason = f"it sent no heartbeat for {self.heartbeat_timeout:g} s"
                self.dismiss(task, Dismissal.EVICTED, reason)

    # From one view to the next

    def found(self, group_id: str, new_term: Callable[[], m.Term]) -> None:
        """Start the group, with every task in the queue as a member."""
        hello = next(iter(self.roster.queue.values())).hello
        self.quorum, self._presumed_dead = None, set()
        if hello and hello.presence:
            parent = hello.presence.parent
            self.quorum = Quorum(self.roster, self.outbox, parent, new_term(), is_leading=True)
        for task in self.roster.former.values():
            task.is_of_earlier_run = True
        topologies = self.empty_topologies()
        self.view = m.View(group_id, self.view.epoch, self.view.version, (), topologies)
        self.furthest_leave = m.Leave()
        self.outcome, self.lost_rank_0 = GroupOutcome.NONE, ""
        self.training = TrainingRecord()
        self.issue_verdict(NO_CALLS, list(self.roster.queue.values()))
        self._first_founder = self.view.members[0]

    def start_repair(self) -> Repair:
        """Return the repair in progress. If there is none, start one by fencing the members."""
        if self.repair is None and self.runs_rounds:
            self.repair = Repair(set())  # rounds have no calls to stop, and so need no reports
        elif self.repair is None:
            reachable = [task for task in self.roster.members.values() if task.reachable]
            self.repair = Repair({task.name for task in reachable})
            self.outbox.send(reachable, m.Fence(self.view.epoch))
        return self.repair

    def issue_verdict(self, decision: Decision, newcomers: list[Task]) -> None:
        """Decide on the next epoch, without the dismissed members and with the newcomers."""
        members = self.roster.members
        gone = [task for task in members.values() if task.dismissal]
        if len(gone) == len(members) and not newcomers:
            self.dissolve()
            return
        newcomers = in_rank_order(newcomers)
        left, joined = [task.name for task in gone], [task.name for task in newcomers]
        regions = self._refit(decision, newcomers)
        verdict = m.Verdict(
            epoch=self.view.epoch + 1,
            version=self.view.version + bool(gone or newcomers),
            committed=decision.committed,
            result=decision.result,
            left=tuple(task.departure(decision.committed) for task in gone),
            joined=tuple(task.member for task in newcomers),
            rearrangements=tuple(topology.plan(left, joined) for topology in self.view.topologies),
            failure=decision.failure,
            admission=decision.admission,
            refitted=regions is not None,
            regions=regions or (),
        )
        if self.quorum and self.runs_rounds:
            verdict = self.seals.sealed(verdict, self.view)
        if self.quorum and members:
            self.quorum.propose(verdict)
        else:
            self.apply(verdict)

    def apply(self, verdict: m.Verdict) -> None:
        """Start the epoch of a confirmed verdict, which an earlier driver may have made."""
        members = self.roster.members
        gone = [members[departure.task] for departure in verdict.left]
        for task, departure in zip(gone, verdict.left, strict=True):
            if not task.dismissal:
                task.by_operator, task.last_call = departure.by_operator, departure.last_call
                kind = Dismissal(departure.dismissal)
                self.dismiss(task, kind, departure.reason, failed=departure.failed)
            completed = task.state is TaskState.FINISHED and task.dismissal is Dismissal.LEFT
            if task.member == self._first_founder and not completed:
                self.lost_rank_0 = task.name
        staying = [task for task in gone if self.must_stay(task)]
        self.verdict, self.view = verdict, self.view.after(verdict)
        self.furthest_leave = m.Leave()
        self.roster.remove(gone, verdict.committed)
        for task in members.values():
            task.waiting = None
        self.outbox.send(members.values(), verdict)
        if newcomers := [self.roster.admit(member) for member in verdict.joined]:
            self.outbox.send(newcomers, self.welcome())
        if verdict.admission:
            self.pending = m.Pending()
        self._end_repair()
        for task in staying:
            if task.link is LinkState.UP:
                self.notify(task)
        if gone or newcomers:
            self.history.append(self.view)
            joined, left = ([task.name for task in tasks] for tasks in (newcomers, gone))
            changes = {"size": len(members), "joined": listing(joined), "left": listing(left)}
            self.outbox.log("info", "new version", version=verdict.version, **changes)

    def _refit(self, decision: Decision, newcomers: list[Task]) -> tuple[m.Region, ...] | None:
        """Return new regions for the next view, or None if the current ones still hold."""
        if not (newcomers or (decision.admission and decision.admission.admit)):
            return None
        tasks = [task for task in (*self.roster.members.values(), *newcomers) if not task.dismissal]
        regions = fit_regions([task.member for task in tasks], self.network.links)
        if regions == self.view.regions:
            return None
        slow = [task for region in regions for task in region.slow]
        found = "; ".join(f"{region.name} has {listing(region.tasks)}" for region in regions[:8])
        reason = (found or "all links are alike") + f"; on slow hosts: {listing(slow)}" * bool(slow)
        self.outbox.log("info", "topology fitted", reason=reason)
        return regions

    def welcome(self) -> m.Welcome:
        """Return the message that gives a member the whole of the current view."""
        verdict = self.verdict
        assert verdict
        admitted_by, warning, rounds = "founding", "", b""
        if verdict.admission:
            admitted_by = "sync" if verdict.admission.with_state else "update_topology"
        if self.runs_rounds:
            rounds = codec.pack({name: asdict(spec) for name, spec in self.spec.rounds.items()})
        elif not verdict.admission and self.ending is Dismissal.STATE_LOST:
            warning = f"the earlier members of group {self.name!r} died: it starts anew"
        return m.Welcome(
            self.view,
            verdict.settled,
            admitted_by,
            tuple(member.name for member in verdict.joined),
            tuple(departure.task for departure in verdict.left),
            self.heartbeat_timeout,
            warning,
            rounds,
            self._history(verdict) if self.quorum else None,
        )

    def _history(self, verdict: m.Verdict) -> m.History:
        former = (task for task in self.roster.former.values() if task.last_call is not None)
        forgotten = self.roster.forgotten_incarnation
        # Tasks that were never admitted are not listed, but their incarnations must not be reused.
        turned_away = (task for task in self.roster.former.values() if task.last_call is None)
        forgotten = max([forgotten, *(task.member.incarnation - 1 for task in turned_away)])
        departed = (
            replace(task.departure(0), last_call=0) if task.is_of_earlier_run else task.departure(0)
            for task in former
        )
        return m.History(verdict, tuple(departed), forgotten)

    def announce_pending(self) -> None:
        """Tell the members who waits to join or to retire, if that has changed."""
        self.queue_changed = False
        members = self.roster.members.values()
        retiring = tuple(task.name for task in members if task.state is TaskState.RETIRING)
        pending = m.Pending(
            tuple(self.roster.queue) if members else (), retiring, self.network.wants_refit
        )
        if pending != self.pending:
            self.pending = pending
            self.outbox.send((task for task in members if task.reachable), pending)

    # The group's end

    def dissolve_if_dead(self, now: float) -> None:
        """End the group if every member is known to be gone.

        Silence from all of them is not enough, as they may be working on without the driver.
        """
        all_dismissed = all(task.dismissal for task in self.roster.members.values())
        # Leaving members must not wait for a silent minority, which cannot continue alone anyway.
        is_given_up = self.quorum and self.may_decide and not self.roster.any_reachable()
        is_dead = self._seems_dead() and self.outage.too_late_to_reconnect(now)
        if all_dismissed or is_dead or (is_given_up and not self.roster.all_gone()):
            self.dissolve()

    def _seems_dead(self) -> bool:
        """Whether every member is dismissed or disconnected, and the group can safely end.

        Ending releases the members that are leaving. That is unsafe while a disconnected member may
        be alive and need their votes for a takeover.
        """
        roster, members = self.roster, self.roster.members.values()
        if not roster.all_gone():
            return False
        if not self.quorum or all(task.dismissal or task.is_dead for task in members):
            return True
        if self.may_decide:  # those that are leaving are a majority, so the rest cannot go on
            return True
        leaving = (task for task in members if task.dismissal and self.must_stay(task))
        return not (self.quorum.notices or any(task.link is LinkState.UP for task in leaving))

    def dissolve(self) -> None:
        """End the group, and reject the tasks that were waiting to join its members."""
        members = self.roster.members
        gone = members.values() if self.roster.all_gone() else ()
        self._presumed_dead = {t.member.contact for t in gone if not (t.dismissal or t.is_dead)}
        self._before_end = self.record() if self._presumed_dead else None
        self.evict_unreachable()
        finished = any(task.state is TaskState.FINISHED for task in members.values())
        dismissals = {task.dismissal for task in members.values()}
        orderly = finished or Dismissal.RESTART in dismissals
        self.ending = Dismissal.SHUTDOWN if orderly else Dismissal.STATE_LOST
        if Dismissal.RETIRED in dismissals:
            self.outcome = GroupOutcome.RETIRED
        else:
            self.outcome = GroupOutcome.FINISHED if finished else GroupOutcome.DIED
        self.store = KeyValueStore()
        staying = [task for task in members.values() if self.must_stay(task)]
        self.roster.remove(list(members.values()), None)
        if self.quorum:
            self.quorum.notices |= {task.session: task.notice for task in staying if task.session}
            self.quorum.release_notices()
            self.quorum.offer, self.quorum.shortage = None, ""
        for task in list(self.roster.queue.values()):
            if task.met_members or (task.hello and task.hello.replacement):
                self._reject_if_ended(task)
        self.view = m.View(self.view.group_id, self.view.epoch, self.view.version)
        self.pending = m.Pending()
        self._end_repair()
        self.outbox.log("info", "group ended", finished=finished, outcome=self.outcome.value)

    def was_ended_by_mistake(self, hello: m.Hello) -> bool:
        """Whether this task's connection was only reset, and the group ended as if it had died."""
        return hello.contact in self._presumed_dead and not self.roster.queue

    def undo_end(self) -> None:
        """Restore the members that the group had before it was ended by mistake."""
        assert self._before_end
        record, self._presumed_dead = replace(self._before_end, timeline=""), set()
        self.roster.former, self.outcome = {}, GroupOutcome.NONE
        self.restore(record)
        self._mark_changed()
        self.outbox.log("warning", "group resumed", reason="only its connections were reset")

    def reject_replacements(self) -> None:
        """Dismiss replacements whose group no driver serves, so that the job does not run twice."""
        for task in list(self.roster.queue.values()):
            hello = task.hello
            if hello and hello.presence and hello.presence.may_found and hello.replaces_a_member:
                reason = (
                    f"no driver serves group {self.name!r} any more: it has finished or died, "
                    "and a replacement does not start it anew"
                )
                self.outcome = self.outcome or GroupOutcome.UNKNOWN
                self.dismiss(task, Dismissal.STATE_LOST, reason, failed=True)

    def _reject_if_ended(self, task: Task) -> None:
        if self.ending:
            died = self.ending is Dismissal.STATE_LOST
            how = "died, and its state is lost" if died else "finished"
            reason = f"the last member of group {self.name!r} {how}"
            self.dismiss(task, self.ending, reason, failed=died)

    def _end_repair(self) -> None:
        self.repair = self.last_waiting = None
        self.outage.absent &= self.roster.members.keys()
        self._mark_changed()

    def _mark_changed(self) -> None:
        self.outbox.unsaved = self.queue_changed = True
        if self.quorum:
            self.quorum.changed = True
