"""Decides when the members change in a group that runs rounds.

Sites do not need to agree with each other, so there are no fences: a change takes effect at once.
"""

from groupcomm.config.names import listing
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.membership import GroupMembership
from groupcomm.protocol.driver.group.recovery import NO_CALLS
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.rules import GroupRules
from groupcomm.protocol.task_state import Dismissal, TaskState

# Marks a coordinator's final report, which lists the sites that missed a push. The driver appends
# this text to the reason for their dismissal, so that they can raise `PushMissed`.
PUSHES_MISSED = "pushes were missed"


class RoundsRules(GroupRules):
    """Admits and removes tasks as they come and go, and ends the run with its coordinator."""

    def __init__(self, group: GroupMembership) -> None:
        self._group = group

    def role_holder(self, role: str) -> Task | None:
        return self._coordinator() if role == m.COORDINATOR else None

    def lacks_a_role(self) -> bool:
        return self._coordinator() is None

    def reason_to_wait(self) -> str:
        roster = self._group.roster
        if self._group.network.is_surveying:
            return ""
        if roster.any_reachable():
            return "the driver is waiting for members to reconnect"
        if roster.members or self._coordinator():
            return ""
        return f"no coordinator has come; the sites so far are {listing(roster.queue)}"

    def leave(self, task: Task, reason: str, *, failed: bool) -> None:
        # After a coordinator fails or retires, its sites stay and wait for a successor.
        ends_the_run = (
            task.member.role == m.COORDINATOR and task.state is TaskState.RUNNING and not failed
        )
        self._group.dismiss(task, Dismissal.LEFT, reason, failed=failed)
        if ends_the_run:
            self._close(f"the coordinator, {task.name}, closed the group")

    def reconnected(self, task: Task) -> None:
        """Do nothing, as no repair waits for the task's report."""

    def catch_up(self, task: Task, hello: m.Hello) -> None:
        # It may have missed any number of verdicts, so it gets the whole view.
        if hello.epoch < self._group.view.epoch:
            self._group.outbox.send([task], self._group.welcome())

    def settle(self, now: float) -> None:
        group, roster = self._group, self._group.roster
        if group.outage.absent:
            group.start_repair()
        self._finish_repair(now)
        if group.queue_changed and group.never_coming and not self._coordinator():
            self._give_up_on_a_coordinator()
        may_admit = roster.queue and not group.repair and group.may_decide
        if may_admit and roster.any_reachable() and group.network.is_known(self._present(), now):
            group.issue_verdict(NO_CALLS, list(roster.queue.values()))
        self._finish_repair(now)  # giving up has dismissed the sites

    def _finish_repair(self, now: float) -> None:
        group = self._group
        if not (group.repair and group.may_decide) or group.outage.in_grace(now):
            return
        if group.roster.any_reachable():
            group.evict_unreachable()
            group.issue_verdict(NO_CALLS, [])
        else:
            group.dissolve_if_dead(now)

    def _present(self) -> list[Task]:
        roster = self._group.roster
        return [t for t in (*roster.members.values(), *roster.queue.values()) if not t.dismissal]

    def _coordinator(self) -> Task | None:
        return next((t for t in self._present() if t.member.role == m.COORDINATOR), None)

    def _close(self, reason: str) -> None:
        reports = self._group.rounds
        if reports and reports[-1][1].outcome == PUSHES_MISSED:
            lacking = {each.site for each in reports.pop()[1].sites}
            for task in self._present():
                if task.name in lacking:
                    self._group.dismiss(task, Dismissal.CLOSED, f"{reason}, and {PUSHES_MISSED}")
        self._dismiss_sites(Dismissal.CLOSED, reason)

    def _dismiss_sites(self, kind: Dismissal, reason: str, *, failed: bool = False) -> None:
        for task in self._present():
            self._group.dismiss(task, kind, reason, failed=failed)

    def _give_up_on_a_coordinator(self) -> None:
        """Dismiss the sites if the launcher has said that nobody will start a coordinator."""
        roster, never_coming = self._group.roster, self._group.never_coming
        former = reversed(roster.former.values())
        last = next((task for task in former if task.member.role == m.COORDINATOR), None)
        hellos = [task.hello for task in roster.queue.values() if task.hello]
        launched = max((hello.launched for hello in hellos), default=0)
        if last and last.name in never_coming:
            reason = f"the coordinator, {last.name}, has ended for good: {last.reason}"
            self._dismiss_sites(Dismissal.SHUTDOWN, reason, failed=True)
        elif 0 < launched <= len(hellos) + len(never_coming):
            reason = f"no coordinator came, and {listing(sorted(never_coming))} ended"
            self._dismiss_sites(Dismissal.SHUTDOWN, reason, failed=True)
