"""The base of both launchers, which gets ranks from the driver, starts tasks and relays signals."""

import contextlib
import queue
import secrets
import signal
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from groupcomm.config.names import listing
from groupcomm.driver.server import Driver
from groupcomm.errors import DriverUnavailable
from groupcomm.launch.outcome import Exits, Launched, say_if_unfinished, summarize_run
from groupcomm.launch.process import TaskProcess
from groupcomm.launch.registration import Registration
from groupcomm.launch.terminal import draw_bar, say
from groupcomm.protocol.driver.launches import REPORT_SECONDS, Assignment
from groupcomm.runtime.preemption import UNSTARTED_CODE
from groupcomm.runtime.settings import PREEMPTION_CODE, RESTART_ID, read_count
from groupcomm.transport.addresses import show_drivers
from groupcomm.transport.keys import SECRET, Keys

STOP_SECONDS = 5.0  # from an interrupt, or an eviction, to SIGKILL
PREEMPTION_SECONDS = 25.0
PREEMPTED_CODE = 128 + signal.SIGTERM
WAIT_SECONDS = 600.0  # for the driver, or for other launchers
STATUS_TRIES = 3  # where the status decides how the run ends
_ASK_AGAIN_SECONDS = 0.2
_FIRST_NOTICE_SECONDS = 2.0


@dataclass(frozen=True)
class Launch:
    """What a launcher is to start, and how. `program` tells this job from others at its driver."""

    start: Callable[[str, dict[str, str], Exits], Launched]  # from a name and its variables
    tasks: int
    driver: Driver | str
    min_tasks: int | None = None
    name_prefix: str | None = None
    respawn: bool = False
    preemption_code: int = PREEMPTED_CODE
    preemption_seconds: float = PREEMPTION_SECONDS
    environment: Mapping[str, str] = field(default_factory=dict)
    max_restarts: int = -1
    program: str = ""
    script: str = ""  # its full path, or its module


class Signalled(Exception):
    """The launcher has got a signal, and must stop its tasks."""


class Launcher:
    """Runs one host's tasks. A subclass's `_supervise` says what follows the loss of one."""

    def __init__(self, plan: Launch) -> None:
        self._plan, self._embedded = plan, isinstance(plan.driver, Driver)
        unique = f"{socket.gethostname()}-{secrets.token_hex(3)}-w"
        prefix = plan.name_prefix or ("w" if self._embedded else unique)
        self._names = {f"{prefix}{index}": index for index in range(plan.tasks)}
        if not (self._embedded or plan.name_prefix) and plan.tasks == 1:
            keys = Keys.read()
            self._names = {keys.only_site: 0} if keys and keys.only_site else self._names
        given = 0 if self._embedded else read_count("GROUPCOMM_MIN_TASKS")
        self._gate = plan.min_tasks or given or plan.tasks
        size = max(self._gate, plan.tasks)
        job = plan.program, self._names, size, plan.max_restarts, plan.script
        self._driver = Registration(plan.driver, *job, plan.name_prefix or "")
        self._assignment = Assignment()
        self._exits: Exits = queue.SimpleQueue()
        self._running: dict[str, Launched] = {}
        self._signal = 0
        self._next_look, self._began = 0.0, time.monotonic()
        self._run: dict[str, Any] | None = None  # the `training` of its tasks' group

    def run(self, *, pass_signals: bool = True) -> int:
        """Run the tasks to their end, and return the exit code."""
        code = 1
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._driver.leave(done=not (code or self._signal)))
            stack.callback(lambda: self._summarize(code))
            stack.callback(self._kill_all)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if pass_signals else ():
                if signal.getsignal(number) != signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            try:
                self._assignment = self._wait_for_driver("new", self._reason_not_to_start)
                self._explain_ranks()
                code = self._supervise()
            except Signalled:
                code = self._pass_on_signal()
        return code

    def _supervise(self) -> int:
        raise NotImplementedError

    def _reason_not_to_start(self, answer: Assignment) -> str:
        return answer.wait

    def _explain_ranks(self) -> None:
        ranks, size = self._assignment.ranks, self._assignment.size
        if beyond := [str(rank) for rank in ranks if rank >= size]:
            say(
                f"the job at this driver has WORLD_SIZE {size} and too few free ranks, so tasks "
                f"here get RANK {listing(beyond)}. If they are not meant as extra tasks, give "
                "every launcher the whole job's count as --min-tasks"
            )
        elif (former := self._driver.former_ranks) and former != tuple(ranks):
            say(
                f"another launcher has RANK {listing(map(str, former))}, which this host had in "
                f"the job's last run, so tasks here get RANK {listing(map(str, ranks))}"
            )
        elif self._driver.may_get_any and 0 in ranks and self._assignment.is_early:
            say(
                "the job's other launchers have not all come, so this host gets RANK 0 for being "
                "early. It asks for the same ranks in the next run"
            )
        elif self._assignment.shares_driver and 0 in ranks:
            say(
                "another job is at this driver, and this one's ranks count from 0 too. To add "
                "tasks to a job, give the same script and arguments as its other launchers"
            )

    def _start(self, name: str, **variables: str) -> None:
        plan, assignment, index = self._plan, self._assignment, self._names[name]
        rank = str(assignment.ranks[index])
        environment = {
            "GROUPCOMM_DRIVER": show_drivers(self._driver.drivers),
            "GROUPCOMM_TASK": name,
            # Where the user has chosen the names, they give the order, unless ranks are fixed.
            "GROUPCOMM_RANK": "" if plan.name_prefix and plan.max_restarts < 0 else rank,
            "GROUPCOMM_MIN_TASKS": str(self._gate),
            "GROUPCOMM_REPLACEMENT": "",
            RESTART_ID: "",
            SECRET: self._driver.secret or "",
            PREEMPTION_CODE: str(plan.preemption_code),
            "RANK": rank,
            "WORLD_SIZE": str(assignment.size),
            "LOCAL_RANK": str(index),
            "GROUP_RANK": str(assignment.ranks[0] // plan.tasks),
            "MASTER_ADDR": assignment.host or self._driver.drivers[0].host,
            "MASTER_PORT": str(assignment.port),
        }
        environment |= {**plan.environment, **variables}
        self._running[name] = plan.start(name, environment, self._exits)

    def _next_exit(self, seconds: float | None = None) -> Launched | None:
        """Wait for a task to end. Returns None after `seconds`, or when a report is due."""
        due = self._next_look - time.monotonic()
        try:
            task = self._exits.get(timeout=max(0, due) if seconds is None else seconds)
        except queue.Empty:
            self._next_look, task = time.monotonic() + REPORT_SECONDS, None
        if task and self._signal:
            self._exits.put(task)
        if self._signal:
            raise Signalled
        return task and self._running.pop(task.name)

    def _wait_for_driver(
        self, state: str, reason_to_wait: Callable[[Assignment], str], **news: Any
    ) -> Assignment:
        """Report `state` until the driver's answer leaves no reason to wait."""
        started, next_notice = time.monotonic(), _FIRST_NOTICE_SECONDS
        while True:
            answer = self._driver.report(state, **news)
            first, *others = self._driver.drivers
            absent = f"no driver answers at {first}" + ", nor serves the job elsewhere" * bool(
                others
            )
            reason = reason_to_wait(answer) if answer else absent
            if answer and not reason:
                return answer
            waited = time.monotonic() - started
            if waited >= WAIT_SECONDS:
                raise DriverUnavailable(f"gave up after {waited:.0f} s: {reason}")
            if waited >= next_notice:
                next_notice = max(2 * waited, 10)
                say(f"has waited {waited:.0f} s to start {listing(self._names)}: {reason}")
            self._next_exit(_ASK_AGAIN_SECONDS)

    def _is_frozen(self, task: Launched) -> bool:
        """Heartbeats show this only for a member, and not before it joins or after it leaves."""
        limit = self._assignment.heartbeat_timeout
        return isinstance(task, TaskProcess) and task.seconds_stopped() > limit

    def _say_after_preemption(self, groups: dict[str, Any]) -> None:
        say_if_unfinished(groups, preempted=True)

    def _own_groups(self, tries: int = 1) -> dict[str, Any]:
        return self._follow_own(self._driver.status(tries) or {})

    def _follow_own(self, groups: dict[str, Any]) -> dict[str, Any]:
        """Return the groups that have tasks of this launcher's, and show their run's progress."""
        own = {name: g for name, g in groups.items() if g["tasks"].keys() & self._names.keys()}
        # A group that has ended before this launcher began has an earlier job's run.
        age = time.monotonic() - self._began
        runs = [run for g in own.values() if (run := g["training"]) and run["report_age"] < age]
        if runs:
            self._run = min(runs, key=lambda run: run["report_age"])
            draw_bar(self._run)
        return own

    def _summarize(self, code: int) -> None:
        if self._run and self._signal:  # otherwise it has just read the status
            self._own_groups()
        draw_bar(None)
        has_failed = code not in (0, self._plan.preemption_code) and not self._signal
        restarts = min(self._assignment.attempt, max(0, self._plan.max_restarts))
        summarize_run(self._run, has_failed=has_failed, restarts=restarts)

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = number
        self._exits.put(None)

    def _kill_all(self) -> None:
        for task in self._running.values():
            task.kill()

    def _pass_on_signal(self) -> int:
        plan, number, codes = self._plan, self._signal, set()
        preempted = number == signal.SIGTERM and bool(self._running)
        for task in self._running.values():
            task.signal(number)
        deadline = time.monotonic() + (plan.preemption_seconds if preempted else STOP_SECONDS)
        with contextlib.suppress(queue.Empty):
            while self._running and self._signal == number:
                if ended := self._exits.get(timeout=max(0, deadline - time.monotonic())):
                    codes.add(-1 if self._running.pop(ended.name).killed else ended.code)
        if plan.max_restarts >= 0 and not plan.preemption_code:
            codes.discard(UNSTARTED_CODE)
        if preempted and not self._running and codes <= {0, plan.preemption_code}:
            say("the tasks left cleanly on SIGTERM")
            self._say_after_preemption(self._own_groups())
            return plan.preemption_code
        if number == signal.SIGTERM:
            say("SIGTERM stopped the job, so the work is unfinished")
        return 128 + number
