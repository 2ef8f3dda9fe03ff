"""Decides when the members change in a group that makes collective calls.

All members must see a change at the same call. So the driver fences them, waits for a report from
each, and only then issues the verdict. Newcomers enter only when the members ask, at a safe point.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.link_retries import LinkRetries, broken_links
from groupcomm.protocol.driver.group.membership import GroupMembership
from groupcomm.protocol.driver.group.recovery import Decision, Repair, decide
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.rules import GroupRules
from groupcomm.protocol.task_state import Dismissal, TaskState


class CollectiveRules(GroupRules):
    """Turns the members' reports into verdicts. The tasks of such a group have no roles."""

    def __init__(self, group: GroupMembership) -> None:
        self._group = group
        self._link_retries = LinkRetries(group.heartbeat_timeout)

    def role_holder(self, role: str) -> Task | None:
        return None

    def lacks_a_role(self) -> bool:
        return False

    def reason_to_wait(self) -> str:
        return ""

    def leave(self, task: Task, reason: str, *, failed: bool) -> None:
        self._group.dismiss(task, Dismissal.LEFT, reason, failed=failed)

    def reconnected(self, task: Task) -> None:
        group = self._group
        if group.repair and task.name not in group.repair.reports:
            group.repair.unanswered.add(task.name)
            group.outbox.send([task], m.Fence(group.view.epoch))

    def catch_up(self, task: Task, hello: m.Hello) -> None:
        group = self._group
        if not hello.group_id:
            group.outbox.send([task], group.welcome())
        elif group.verdict and hello.epoch < group.view.epoch:
            group.outbox.send([task], group.verdict)
        if group.repair:
            group.outbox.send([task], m.Fence(group.view.epoch))

    def settle(self, now: float) -> None:
        group = self._group
        if group.outage.grace_expired(now):
            group.start_repair()  # to remove the members that did not reconnect in time
        if group.repair:
            self._finish_repair(group.repair, now)

    def _finish_repair(self, repair: Repair, now: float) -> None:
        """Issue the verdict, unless reports or newcomers are still awaited."""
        group, members = self._group, self._group.roster.members
        if repair.is_measuring and repair.overdue_at is not None:
            group.network.stop_survey()  # after a timeout, the members will not wait long
        overdue = repair.overdue_at is not None and now >= repair.overdue_at
        if (repair.unanswered or group.outage.in_grace(now)) and not overdue:
            return
        reports = {
            name: repair.reports[name]
            for name, task in members.items()
            if task.reachable and name in repair.reports
        }
        if not reports:
            group.dissolve_if_dead(now)
            return
        unresponsive = [name for name in members if name in repair.unanswered]
        if repair.is_measuring:  # a safe point must not time out for the driver's own delay
            reports = {name: _without_timeout(report) for name, report in reports.items()}
        decision = decide(reports, group.furthest_leave, unresponsive)
        if decision.admission and not self._can_grant(decision.admission, reports):
            repair.is_measuring = False
            return
        if decision.admission and decision.admission.admit:
            tasks = [*members.values(), *group.roster.queue.values()]
            tasks = [task for task in tasks if not task.dismissal]
            if repair.overdue_at is None and not group.network.is_known(tasks, now):
                repair.is_measuring = True
                return
        for name in (*unresponsive, *decision.evict):
            if not members[name].dismissal:
                group.dismiss(members[name], Dismissal.EVICTED, "a call timed out waiting for it")
        self._evict_for_broken_links(reports, decision, now)
        group.evict_unreachable()
        group.issue_verdict(decision, self._grant(decision.admission) if decision.admission else [])

    def _evict_for_broken_links(
        self, reports: Mapping[str, m.Report], decision: Decision, now: float
    ) -> None:
        group, retries = self._group, self._link_retries
        stalls, group.network.stalls = group.network.stalls, set()
        # Tasks that disagree cannot read each other's messages, which is no fault of the link.
        # And a member that is lost may have relayed the link.
        is_excused = decision.failure or len(reports) < len(group.roster.members)
        if is_excused or not group.verdict or group.verdict.settled != decision.committed:
            retries.forget()
        if is_excused:
            return
        broken = broken_links(reports)
        relayed = {
            frozenset((name, link.peer))
            for name, task in group.roster.members.items()
            for link in task.vitals.links
            if link.relay
        }
        if choice := retries.choose_eviction(broken, stalls, group.view.ranks, now, relayed):
            name, reason = choice
            if not (task := group.roster.members[name]).dismissal:
                group.dismiss(task, Dismissal.EVICTED, reason)

    def _can_grant(self, admission: m.Admission, survivors: Iterable[str]) -> bool:
        """Whether the tasks that a safe point waits for have come."""
        queue = self._group.roster.queue
        present = {*survivors, *queue}
        enough = len(present) >= admission.count and present.issuperset(admission.names)
        # Members that are all about to be stopped must not wait for newcomers.
        return enough or (not queue and self._all_retiring())

    def _grant(self, admission: m.Admission) -> list[Task]:
        """Release the retiring members unless they are still needed, and return those to admit."""
        roster = self._group.roster
        newcomers = list(roster.queue.values()) if admission.admit else []
        # A retiring task may be the only holder of the state, which must move first.
        needed = admission.with_state if newcomers else admission.keep_last and self._all_retiring()
        if admission.release and not needed:
            named = set(admission.only or roster.members)
            for task in roster.members.values():
                if task.state is TaskState.RETIRING and task.name in named:
                    self._group.dismiss(task, Dismissal.RETIRED, "it retired")
        return newcomers

    def _all_retiring(self) -> bool:
        members = self._group.roster.members.values()
        return all(task.dismissal or task.state is TaskState.RETIRING for task in members)


def _without_timeout(report: m.Report) -> m.Report:
    timed_out = report.failure and report.failure.kind == "timeout"
    return replace(report, failure=None) if timed_out else report
