"""The launcher that lets survivors go on when a task is lost, and may replace that task."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from groupcomm.config.names import listing
from groupcomm.errors import AuthenticationError, ConfigError, FailedAudit
from groupcomm.launch.launcher import STATUS_TRIES, STOP_SECONDS, Launch, Launcher
from groupcomm.launch.outcome import (
    Launched,
    exit_code,
    has_retired,
    last_peers,
    say_if_rank_0_was_lost,
    say_if_unfinished,
)
from groupcomm.launch.terminal import say
from groupcomm.log import WarningSchedule
from groupcomm.runtime.settings import STACKS_SIGNAL

_QUICK_FAILURE_SECONDS = 10.0
_FALSE_STARTS = 5
_PLACING_SECONDS = 10.0
_NOTICE_SECONDS = 10.0
_LOOK_SECONDS = 0.2
_PAUSE_AFTER_FAILURE_SECONDS, _PAUSE_AFTER_EVICTION_SECONDS = 1.0, 10.0
_LONGEST_PAUSE_SECONDS = 300.0
_SETTLED_SECONDS = 600.0  # a task that has run for this long starts its count of failures anew


class HealingLauncher(Launcher):
    """Runs tasks that heal. Its exit code is 0 if the last members, on all hosts, finished."""

    def __init__(self, plan: Launch) -> None:
        super().__init__(plan)
        self._ended: dict[str, Launched] = {}
        self._false_starts: Counter[str] = Counter()
        self._failures: dict[str, list[bool]] = {}  # in a row: whether each was an eviction
        self._paused: dict[str, float] = {}  # the tasks to start again later, and when
        self._placing_notices = WarningSchedule(_PLACING_SECONDS)
        self._stuck_since: dict[Launched, float] = {}
        self._frozen: set[Launched] = set()
        self._records: dict[str, list[Any]] = {}  # what the driver said of a name at its last exit
        self._has_started = False  # a group with tasks of this launcher has been seen to run
        self._inherited: dict[str, list[tuple[str, int]]] = {}  # a replacement's predecessor's
        self._last_known: dict[str, Any] = {}  # its tasks' groups, which a new driver may lack
        self._outcomes: dict[str, str] = {}  # of the job's tasks, as launchers have reported them

    def _supervise(self) -> int:
        for name in self._names:
            self._start(name)
        while self._running or self._paused:
            if task := self._next_exit():
                self._handle_exit(task)
            else:
                self._report()
                self._start_paused_tasks()
                self._report_unplaced_tasks()
                self._report_frozen_tasks()
                self._kill_stuck_tasks()
        self._status(STATUS_TRIES)
        groups, first = self._last_known, next(iter(self._names))
        code = exit_code(self._ended.values(), list(groups.values()))
        if not (code or self._embedded or has_retired(groups)):
            code = self._await_other_hosts()
        lost_first = self._assignment.ranks[0] == 0 and self._ended[first].code and not code
        say_if_unfinished(groups)
        say_if_rank_0_was_lost(groups, code, first if lost_first else "")
        return code or self._plan.preemption_code * has_retired(groups)

    def _await_other_hosts(self) -> int:
        """Return 0 once the group's other last members have exited with 0, as after a last save."""
        clean = [name for name, task in self._ended.items() if not task.code]
        informed_at = time.monotonic()
        next_notice = informed_at + _NOTICE_SECONDS
        while True:
            reported, now = self._report("finished"), time.monotonic()
            outcomes = self._outcomes_of_peers(clean)
            if failed := [name for name, outcome in outcomes.items() if outcome == "failed"]:
                say(f"the tasks here have finished, but {listing(failed)} did not")
                return 1
            awaited = [name for name, outcome in outcomes.items() if outcome == "running"]
            if not awaited:
                return 0
            informed_at = now if reported.keys() >= {*awaited} else informed_at
            if now >= informed_at + self._assignment.heartbeat_timeout + _NOTICE_SECONDS:
                unknown = listing(name for name in awaited if name not in reported)
                say(f"the tasks here have finished, but no driver knows whether {unknown} did")
                return 1
            if now >= next_notice:
                next_notice = math.inf
                say(f"the tasks here have finished: waiting for {listing(awaited)}")
            self._next_exit(_LOOK_SECONDS)
            self._status()

    def _outcomes_of_peers(self, clean: list[str]) -> dict[str, str]:
        """Return how the other hosts' tasks ended, by their launchers or else by their groups."""
        groups, assignment = self._last_known, self._assignment
        is_part = max(assignment.ranks) < assignment.size > len(self._names)
        peers = last_peers(clean, groups) if groups or not is_part else self._outcomes.keys()
        outcomes = {}
        for name in sorted(peers - self._names.keys()):
            has_failed = any(state in ("failed", "evicted") for state, _ in _standing(name, groups))
            outcomes[name] = self._outcomes.get(name, "failed" if has_failed else "finished")
        return outcomes

    def _say_after_preemption(self, groups: dict[str, Any]) -> None:
        super()._say_after_preemption(groups)
        say_if_rank_0_was_lost(groups, 0)

    def _report(self, state: str = "running") -> dict[str, str]:
        """Return how the tasks of all launchers are doing, as far as the driver knows."""
        with contextlib.suppress(ConfigError, AuthenticationError):  # the tasks do not depend on it
            ended = self._ended.keys() - self._running.keys() - self._paused.keys()
            failed = tuple(name for name in ended if self._ended[name].code)
            answer = self._driver.report(state, ended=tuple(ended), failed=failed)
            if answer and answer.ranks and answer.ranks != self._assignment.ranks:
                self._assignment = answer
                say(
                    "another launcher has got this one's ranks while it was out of the driver's "
                    f"reach, so new tasks here get RANK {listing(map(str, answer.ranks))}"
                )
            if answer and answer.outcomes:
                self._outcomes |= answer.outcomes
                return answer.outcomes
        return {}

    def _status(self, tries: int = 1) -> dict[str, Any]:
        groups = self._driver.status(tries) or {}
        own = self._follow_own(groups)
        self._last_known |= own
        self._has_started |= any(group["version"] for group in own.values())
        return groups

    def _replace(self, name: str) -> None:
        """Start a task again. It counts as a replacement unless it must still found its group."""
        is_founder = len(self._driver.drivers) > 1 and not self._has_started
        self._start(name, GROUPCOMM_REPLACEMENT="" if is_founder else "1")

    def _handle_exit(self, task: Launched) -> None:
        if task.code or not self._came_too_late(task.name):
            self._ended[task.name] = task
        self._next_look = 0.0  # the others may need word of it for their majority
        again = task.code and self._plan.respawn and self._worth_respawning(task)
        is_faulty = again and self._has_failed_audit(task.name)
        again = again and not is_faulty
        pause = self._pause_before_respawn(task) if again else 0
        if task.code:
            notes = ", as on preemption" * (task.code == self._plan.preemption_code)
            notes += "; starting it again" * bool(again)
            notes += "; it has failed an audit, so it is not started again" * bool(is_faulty)
            if pause:
                row = self._failures[task.name]
                how = "was evicted" if all(row) else "has failed"
                notes += f" in {pause:g} s, as it {how} {len(row)} times in a row"
            say(f"lost {task.name}: it {task.ending}{notes}")
        if pause:
            self._paused[task.name] = time.monotonic() + pause
        elif again:
            self._replace(task.name)
        elif self._embedded:
            self._driver.excuse(task.name)

    def _has_failed_audit(self, name: str) -> bool:
        reasons = (each["reason"] or "" for each in self._records[name])
        return any(reason.startswith(f"{FailedAudit.__name__}:") for reason in reasons)

    def _came_too_late(self, name: str) -> bool:
        """A replacement that was never admitted does not make up for its predecessor's failure."""
        groups = self._status(STATUS_TRIES).values() if name in self._ended else ()
        return any(group["tasks"].get(name, {}).get("predecessor") for group in groups)

    def _pause_before_respawn(self, task: Launched) -> float:
        """Return the seconds to wait. Each loss stalls the others, so a repeated one backs off."""
        evictions = [each for each in self._records[task.name] if each["state"] == "evicted"]
        row = self._failures.setdefault(task.name, [])
        is_ordered = any(each["by_operator"] for each in evictions)
        is_blameless = is_ordered or task.code == self._plan.preemption_code
        if is_blameless or task.ended - task.started >= _SETTLED_SECONDS:
            row.clear()
        if not is_blameless:
            row.append(bool(evictions))
        # A task that fails as it starts needs no pause, as the launcher soon gives up on it.
        if len(row) < 2 or (self._false_starts[task.name] and not evictions):
            return 0
        first = _PAUSE_AFTER_EVICTION_SECONDS if evictions else _PAUSE_AFTER_FAILURE_SECONDS
        return min(first * 2.0 ** min(len(row) - 2, 16), _LONGEST_PAUSE_SECONDS)

    def _start_paused_tasks(self) -> None:
        is_over = self._paused and ((self._embedded and not self._running) or _over(self._status()))
        for name, due in list(self._paused.items()):
            if is_over or time.monotonic() >= due:
                del self._paused[name]
                if not is_over:
                    self._replace(name)

    def _worth_respawning(self, task: Launched) -> bool:
        groups, name = self._status(STATUS_TRIES), task.name
        before, self._inherited[name] = self._inherited.get(name, []), _standing(name, groups)
        self._records[name] = [g["tasks"][name] for g in groups.values() if name in g["tasks"]]
        joined = [life for _, life in before] != [life for _, life in self._inherited[name]]
        evicted = any(state == "evicted" for state, _ in self._inherited[name])
        crashed = (
            not (task.killed or evicted) and task.ended - task.started < _QUICK_FAILURE_SECONDS
        )
        self._false_starts[name] = self._false_starts[name] + 1 if crashed or not joined else 0
        alone = self._embedded and not self._running
        return not (alone or self._false_starts[name] >= _FALSE_STARTS or _over(groups))

    def _report_unplaced_tasks(self) -> None:
        now = time.monotonic()
        waits = {t.name: now - t.started for t in self._running.values() if not t.placed}
        if self._placing_notices.is_due(longest := max(waits.values(), default=0)):
            say(f"in {longest:.0f} s the cluster has found no room for {listing(waits)}")

    def _report_frozen_tasks(self) -> None:
        """Name tasks that a signal has stopped. Somebody may have paused the job, so none dies."""
        known, self._frozen = self._frozen, set(filter(self._is_frozen, self._running.values()))
        if names := sorted(task.name for task in self._frozen - known):
            say(f"a signal has stopped {listing(names)}, and the launcher waits: send SIGCONT")

    def _kill_stuck_tasks(self) -> None:
        """Kill evicted tasks that do not exit, and replacements that found no room in time."""
        groups, now = self._status(), time.monotonic()

        def is_stuck(task: Launched) -> bool:
            states = _standing(task.name, groups)
            is_confirmed = not any(group.get("no_majority") for group in groups.values())
            evicted = is_confirmed and {state for state, _ in states} == {"evicted"}
            if not task.placed:
                return task.name in self._inherited and _over(groups)
            return evicted and states != self._inherited.get(task.name)

        self._stuck_since = {
            task: self._stuck_since.get(task, now)
            for task in filter(is_stuck, self._running.values())
        }
        if self._plan.respawn or len(self._stuck_since) == len(self._running):
            for task, since in self._stuck_since.items():
                if now - since >= STOP_SECONDS:
                    why = "was evicted but has not ended" if task.placed else "came too late"
                    say(f"{task.name} {why}, so it is killed")
                    task.signal(STACKS_SIGNAL)
                    time.sleep(_LOOK_SECONDS)
                    task.kill()


def _over(groups: Mapping[str, Any]) -> bool:
    """Return whether the job's groups have no member left to give a replacement the state."""
    founded = [group for group in groups.values() if group["version"] or group["outcome"]]
    return bool(founded) and not any(group["members"] for group in founded)


def _standing(name: str, groups: Mapping[str, Any]) -> list[tuple[str, int]]:
    """The task's state and incarnation in each group that knows its name."""
    tasks = [group["tasks"][name] for group in groups.values() if name in group["tasks"]]
    return [(task["state"], task["incarnation"]) for task in tasks]
