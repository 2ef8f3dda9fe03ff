"""Finds who waits for whom in a group, and which member is its straggler."""

import statistics
from collections import Counter
from collections.abc import Collection

from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.run_report import RunReport

_STALE_SECONDS = 2.5
_STRAGGLER_GAP = 0.15
_EQUALS_GAP = 0.1
_NOTICE_SECONDS, _SETTLING_SECONDS = 1.0, 3.0
# A site is slow in a round if it takes this much longer than the median site.
_SLOW_FACTOR, _SLOW_SECONDS = 1.5, 0.02
_NAMING_SHARE, _KEEPING_SHARE, _LEAST_ROUNDS = 0.8, 0.4, 3  # of the rounds in which it is slow
_OVERDUE_FACTOR = 3


def is_fresh(task: Task, now: float) -> bool:
    """Return whether the task's figures are current."""
    return not task.dismissal and now - task.reported_at < _STALE_SECONDS


def find_waits(
    group: GroupState, parts: Collection[GroupState], now: float
) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Return, for each member that has stood still for a second, its call and whom it awaits."""
    members, waits = group.roster.members, dict[str, tuple[str, tuple[str, ...]]]()
    for each in (*parts, group):
        waiters = [task for task in each.roster.members.values() if task.waiting]
        calls = {task.waiting.call for task in waiters if task.waiting}
        late = {call: each.late_for(call) for call in calls}
        waits |= {t.name: (t.waiting.signature, late[t.waiting.call]) for t in waiters if t.waiting}
    if report := group.membership.training.report:
        # A step's tasks wait in several groups, or in another backend, but all for the same task.
        steps = {name: t.vitals.step for name, t in members.items() if is_fresh(t, now)}
        late_ones = (name for name in members if name not in steps or not steps[name].waited)
        working = tuple(name for name in late_ones if not members[name].vitals.step.is_spare)
        waiting = (name for name, step in steps.items() if step.waited >= _NOTICE_SECONDS)
        if working:
            waits |= dict.fromkeys(waiting, (f"step {report.step}", working))
    return {
        name: wait
        for name, wait in waits.items()
        if name in members and is_fresh(members[name], now)
    }


def lacks_coordinator(group: GroupState) -> bool:
    """Return whether there are sites, and no coordinator to send them rounds."""
    roles = {task.member.role for task in group.roster.members.values() if not task.dismissal}
    return roles == {m.SITE}


def time_rounds(group: GroupState) -> dict[str, float]:
    """Return each site's median time for a reply, and the coordinator's for a round."""
    reports = [report for _, report in group.membership.rounds]
    members = group.roster.members.items()
    times: dict[str, list[float]] = {name: [] for name, task in members if task.member.role}
    for each in (each for report in reports for each in report.sites if not each.missing):
        times.get(each.site, []).append(each.seconds)
    if coordinator := group.membership.view.coordinator:
        times[coordinator.name] = [report.seconds for report in reports]
    return {name: statistics.median(each or [0.0]) for name, each in times.items()}


def find_straggler(group: GroupState, now: float) -> str | None:
    """Return the member that the others wait for. The one that was named before is preferred."""
    members = {name: task for name, task in group.roster.members.items() if not task.dismissal}
    if group.membership.runs_rounds:
        return None if lacks_coordinator(group) else _find_slow_site(group, members, now)
    members = {name: task for name, task in members.items() if not task.vitals.step.is_spare}
    report = group.membership.training.report
    is_stuck = any(task.vitals.step.stack or not is_fresh(task, now) for task in members.values())
    if report and report.slow_task in members and not is_stuck:
        return report.slow_task  # which has so few batches that nobody need wait for it
    if report and not (is_stuck or _is_settled(report)):
        return None
    # A task that is too busy to report counts as not waiting at all.
    shares = {name: t.vitals.waiting_share * is_fresh(t, now) for name, t in members.items()}
    if len(shares) < 2:
        return None
    slowest, named = min(shares, key=shares.__getitem__), group.membership.straggler
    if named in shares and shares[named] < shares[slowest] + _EQUALS_GAP:
        slowest = named
    least = shares.pop(slowest)
    return slowest if statistics.median(shares.values()) - least >= _STRAGGLER_GAP else None


def _is_settled(report: RunReport) -> bool:
    """The waits of a start or a rebuild say nothing of the tasks' speeds."""
    ends = (each.at + each.seconds for each in report.incidents)
    return len(report.curve.steps) > 1 and all(end < report.now - _SETTLING_SECONDS for end in ends)


def _find_slow_site(group: GroupState, members: dict[str, Task], now: float) -> str | None:
    """Sites idle between rounds, so only the times of their replies say which is slow."""
    rounds, named = group.membership.rounds, group.membership.straggler
    coordinator = next((t for t in members.values() if t.member.role == m.COORDINATOR), None)
    awaited = coordinator.vitals.waiting_for if coordinator and is_fresh(coordinator, now) else ()
    longest = max((report.seconds for _, report in rounds), default=0.0)
    is_overdue = not rounds or now - rounds[-1][0] > _OVERDUE_FACTOR * max(longest, _period(group))
    if is_overdue and 0 < 2 * len(awaited) < len(members):
        return named if named in awaited else awaited[0]
    slow, asked = Counter[str](), Counter[str]()
    for _, report in rounds:
        times = {each.site: each.seconds for each in report.sites if not each.missing}
        usual = statistics.median_low(times.values() or [report.seconds])
        limit = max(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS)
        sites = [each.site for each in report.sites if each.site in members]
        asked.update(sites)
        slow.update(site for site in sites if times.get(site, report.seconds) > limit)
    if named and slow[named] and slow[named] >= _KEEPING_SHARE * asked[named]:
        return named
    found = (s for s, n in slow.most_common() if n >= max(_LEAST_ROUNDS, _NAMING_SHARE * asked[s]))
    return next(found, None)


def _period(group: GroupState) -> float:
    ends = [ended for ended, _ in group.membership.rounds]
    return (ends[-1] - ends[0]) / max(1, len(ends) - 1)
