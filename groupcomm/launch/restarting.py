"""The launcher of `--max-restarts`: when a task is lost, every launcher starts all of its anew.

The driver numbers the attempts. It begins the next one only when every launcher has stopped the
tasks of the last. Each task names its attempt when it joins, which keeps any stragglers out.
"""

import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from groupcomm.errors import DriverUnavailable
from groupcomm.launch.launcher import STATUS_TRIES, STOP_SECONDS, WAIT_SECONDS, Launcher
from groupcomm.launch.outcome import Launched, has_retired, say_if_unfinished
from groupcomm.launch.terminal import say
from groupcomm.protocol.driver.launches import Assignment
from groupcomm.runtime.preemption import UNSTARTED_CODE
from groupcomm.runtime.settings import RESTART_ID

_MEMBER = ("running", "idle", "retiring")
_UNSTARTED = "retired while it waited to join"
_LOOK_SECONDS = 0.2
_NOTICE_SECONDS = 10.0


class RestartingLauncher(Launcher):
    """Runs tasks with fixed ranks. It exits with 0 if every task of one attempt did so."""

    def _supervise(self) -> int:
        most = self._plan.max_restarts
        while True:
            self._start_attempt()
            self._watch()
            groups = self._own_groups(STATUS_TRIES)
            self._notice_the_unstarted(groups)
            if self._is_preempted(groups):
                self._stop_attempt()
                say_if_unfinished(groups)
                return self._code or self._plan.preemption_code
            if not (self._failure or self._others_fail()):
                return 0
            self._stop_attempt()
            # A new driver learns from this that the attempt has failed.
            answer = self._wait_for_driver("stopped", self._reason_to_wait, failure=self._failure)
            failure = answer.failure or self._failure
            if answer.attempt > most:
                say(f"the job failed, and has used its {most} restarts: {failure}")
                return self._code or 1
            say(f"starting every task again (restart {answer.attempt} of {most}): {failure}")
            self._assignment = answer

    def _start_attempt(self) -> None:
        self._failure, self._code = "", 0
        self._unheard_since: dict[str, float] = {}
        attempt, attempt_id = self._assignment.attempt, self._assignment.attempt_id
        news = {"attempt": attempt, "attempt_id": attempt_id, "failure": "", "ended": ()}
        if self._notice_failure(self._driver.report("running", **news)):
            return  # as for a replacement, whose tasks would only be stopped again
        variables = {
            "GROUPCOMM_MIN_TASKS": str(self._assignment.size),
            "TORCHELASTIC_RESTART_COUNT": str(attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(self._plan.max_restarts),
        }
        for name, rank in zip(self._names, self._assignment.ranks, strict=True):
            self._start(name, **variables, **{RESTART_ID: f"{attempt_id} {rank} {self._driver.id}"})

    def _watch(self) -> None:
        """Return when the tasks have all finished, or the attempt has failed on any host."""
        while self._running and not self._failure:
            if task := self._next_exit():
                self._bury(task)
            elif not self._notice_failure(self._driver.report("running")):
                groups = self._own_groups()
                self._notice_the_unstarted(groups)
                self._kill_the_frozen(groups)

    def _notice_failure(self, answer: Assignment | None) -> bool:
        if answer and (answer.failing or answer.attempt > self._assignment.attempt):
            self._failure = answer.failure or "another launcher's task was lost"
        return bool(self._failure)

    def _bury(self, task: Launched) -> None:
        if task.code and not self._failure:
            how = _UNSTARTED if task.code == UNSTARTED_CODE else task.ending
            say(f"lost {task.name}: it {how}")
            self._fail(task.name, how)
        self._code = self._code or task.code

    def _fail(self, name: str, how: str) -> None:
        if not self._failure:
            self._failure = f"{name} {how}"
            self._driver.report("running", failure=self._failure, ended=(name,))

    def _notice_the_unstarted(self, groups: dict[str, Any]) -> None:
        """`groupcomm retire` ends a waiting task with code 0, though the others need it."""
        for (_, name, _), record in self._records(groups):
            never_admitted = not record["acknowledged"] and record["last_call"] is None
            if record["state"] == "finished" and never_admitted and name not in self._running:
                self._fail(name, _UNSTARTED)

    def _kill_the_frozen(self, groups: dict[str, Any]) -> None:
        """The driver evicts a silent task, unless it was the last that it could hear."""
        now, records = time.monotonic(), defaultdict(list)
        for (_, name, _), record in self._records(groups):
            records[name].append(record)
        for name, task in self._running.items():
            known = records[name]
            evicted = next((each for each in known if each["state"] == "evicted"), None)
            if not any(each["state"] in _MEMBER and not each["connected"] for each in known):
                self._unheard_since.pop(name, None)
            silent = now - self._unheard_since.setdefault(name, now) >= 2 * STOP_SECONDS
            if evicted or silent or self._is_frozen(task):
                how = f"was evicted: {evicted['reason']}" if evicted else "is frozen"
                say(f"lost {name}: it {how}")
                self._fail(name, how)
                task.kill()

    def _is_preempted(self, groups: dict[str, Any]) -> bool:
        """All the members retired, so the job was told to stop."""
        return has_retired({group: groups[group] for (group, _, _), _ in self._records(groups)})

    def _records(self, groups: dict[str, Any]) -> Iterator[tuple[tuple[str, str, int], Any]]:
        """What the driver knows of this attempt's tasks, by group, name and incarnation."""
        for group, details in groups.items():
            for name in details["tasks"].keys() & self._names.keys():
                record = details["tasks"][name]
                if (key := (group, name, record["incarnation"])) not in self._earlier:
                    yield key, record

    def _others_fail(self) -> bool:
        """Wait for the other launchers' tasks, whose loss would restart these too."""
        complete_at, said = time.monotonic(), ""
        next_notice = complete_at + _NOTICE_SECONDS
        while True:
            answer, now = self._driver.report("finished"), time.monotonic()
            if (answer and answer.done) or self._notice_failure(answer):
                return bool(self._failure)
            absent = answer.wait if answer else "the driver is gone"
            complete_at = complete_at if absent else now
            if now >= complete_at + WAIT_SECONDS:
                raise DriverUnavailable(
                    f"the tasks here have finished, but for {WAIT_SECONDS:.0f} s {absent}: "
                    "those elsewhere may not have"
                )
            news = f"{absent}: waiting for a new one" if absent else "waiting for the others"
            if now >= next_notice and news != said:
                next_notice, said = now + _NOTICE_SECONDS, news
                say(f"the tasks here have finished; {news}")
            self._next_exit(_LOOK_SECONDS)

    def _stop_attempt(self) -> None:
        """The survivors' calls have raised, so they get time to end by themselves."""
        steps = (STOP_SECONDS, signal.SIGTERM), (self._plan.preemption_seconds, signal.SIGKILL)
        for seconds, number in steps:
            deadline = time.monotonic() + seconds
            while self._running and time.monotonic() < deadline:
                if task := self._next_exit():
                    self._code = self._code or task.code
                else:
                    self._driver.report("running")
            for task in self._running.values():
                task.signal(number)
                task.signal(signal.SIGCONT)
        while self._running:
            if not self._next_exit():
                self._driver.report("running")

    def _reason_to_wait(self, answer: Assignment) -> str:
        if answer.attempt <= self._assignment.attempt:
            return "other launchers are stopping their tasks"
        used_up = answer.attempt > self._plan.max_restarts
        return "" if used_up else self._reason_not_to_start(answer)

    def _reason_not_to_start(self, answer: Assignment) -> str:
        if answer.wait:
            return answer.wait
        # Without this list, the eviction of an earlier attempt's task would count against its heir.
        if (groups := self._driver.status()) is None:
            return "the driver does not give its status"
        self._earlier: set[tuple[str, str, int]] = set()
        self._earlier = {key for key, _ in self._records(groups)}
        return ""
