"""Runs a command as several tasks, and lets the survivors go on when one dies."""

import contextlib
import os
import queue
import secrets
import signal
import socket
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from groupcomm.core.messages import Command
from groupcomm.driver.server import HEARTBEAT_TIMEOUT, Driver
from groupcomm.errors import DriverUnavailable
from groupcomm.launch.process import TaskProcess, say
from groupcomm.transport.addresses import parse_address
from groupcomm.transport.control import ask

_ASK_SECONDS = 1.0
_LOOK_SECONDS = 1.0
_STOP_SECONDS = 5.0  # from a request to stop, or an eviction, to SIGKILL
_QUICK_FAILURE_SECONDS = 10.0
_QUICK_FAILURES = 5


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    tasks: int
    driver: str | None = None
    job: str | None = None
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT
    min_tasks: int | None = None
    name_prefix: str | None = None
    respawn: bool = False
    prefixed: bool = True
    environment: Mapping[str, str] = field(default_factory=dict)


def launch(plan: Launch) -> int:
    """The exit code: 0 if the last members finished cleanly."""
    with contextlib.ExitStack() as stack:
        address = (
            plan.driver
            or stack.enter_context(
                Driver(job=plan.job, heartbeat_timeout=plan.heartbeat_timeout)
            ).address
        )
        launcher = _Launcher(plan, address)
        stack.callback(launcher.kill_all)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, launcher.on_signal))
        return launcher.run()


class _Launcher:
    def __init__(self, plan: Launch, address: str) -> None:
        self._plan, self._driver = plan, parse_address(address)
        prefix = plan.name_prefix or (
            f"{socket.gethostname()}-{secrets.token_hex(3)}-w" if plan.driver else "w"
        )
        self._ranks = {f"{prefix}{rank}": rank for rank in range(plan.tasks)}
        self._environment = _shared_environment(plan, str(self._driver))
        self._exits: queue.SimpleQueue[TaskProcess | None] = queue.SimpleQueue()
        self._running: dict[str, TaskProcess] = {}
        self._ended: dict[str, TaskProcess] = {}
        self._quick_failures: Counter[str] = Counter()
        self._evicted_at: dict[TaskProcess, float] = {}
        self._inherited: dict[str, list[tuple[str, int]]] = {}  # a replacement's predecessor's
        self._signal = 0

    def run(self) -> int:
        for name in self._ranks:
            self._start(name)
        while self._running and not self._signal:
            try:
                if task := self._exits.get(timeout=_LOOK_SECONDS):
                    self._bury(task)
            except queue.Empty:
                self._end_the_evicted()
        if self._signal:
            self._stop()
            return 128 + self._signal
        return self._exit_code()

    def on_signal(self, number: int, _: object) -> None:
        self._signal = number
        self._exits.put(None)

    def kill_all(self) -> None:
        for task in self._running.values():
            task.process.kill()
            task.process.wait()

    def _stop(self) -> None:
        for task in self._running.values():
            task.process.send_signal(self._signal)
        deadline = time.monotonic() + _STOP_SECONDS
        with contextlib.suppress(queue.Empty):
            while self._running:
                if ended := self._exits.get(timeout=max(0, deadline - time.monotonic())):
                    del self._running[ended.name]

    def _start(self, name: str, *, replacement: bool = False) -> None:
        rank = str(self._ranks[name])
        own = {
            "GROUPCOMM_TASK": name,
            "RANK": rank,
            "LOCAL_RANK": rank,
            "GROUPCOMM_REPLACEMENT": "1" * replacement,
        }
        self._running[name] = TaskProcess(
            name,
            self._plan.command,
            self._environment | own,
            self._exits,
            prefixed=self._plan.prefixed,
        )

    def _bury(self, task: TaskProcess) -> None:
        self._ended[task.name] = self._running.pop(task.name)
        again = task.code and self._plan.respawn and self._worth_respawning(task)
        if task.code:
            say(f"lost {task.name}: it {task.ending}" + ("; starting it again" if again else ""))
        if again:
            self._start(task.name, replacement=True)
        elif not self._plan.driver:
            self._ask("excuse", task.name)

    def _worth_respawning(self, task: TaskProcess) -> bool:
        crashed = task.process.returncode > 0 and task.ended - task.started < _QUICK_FAILURE_SECONDS
        self._quick_failures[task.name] = self._quick_failures[task.name] + 1 if crashed else 0
        if self._quick_failures[task.name] >= _QUICK_FAILURES or not (
            self._running or self._plan.driver
        ):
            return False
        # With no member left there is nobody to get the state from.
        groups = self._groups()
        self._inherited[task.name] = _standing(task.name, groups)
        founded = [group for group in groups if group["version"]]
        return not founded or any(group["members"] for group in founded)

    def _end_the_evicted(self) -> None:
        """A frozen or hung task never exits by itself, and would keep the job from ending."""
        groups, now = self._groups(), time.monotonic()
        self._evicted_at = {
            task: self._evicted_at.get(task, now)
            for task in self._running.values()
            if {state for state, _ in _standing(task.name, groups)} == {"evicted"}
            and _standing(task.name, groups) != self._inherited.get(task.name)
        }
        if self._plan.respawn or len(self._evicted_at) == len(self._running):
            for task, since in self._evicted_at.items():
                if now - since >= _STOP_SECONDS:
                    say(f"{task.name} was evicted but has not ended, so it is killed")
                    task.process.kill()

    def _exit_code(self) -> int:
        """A failure is forgiven if a task that finished cleanly went on without it."""
        clean = [task for task in self._ended.values() if not task.code]
        failed = [task for task in self._ended.values() if task.code]
        groups = self._groups() if failed else []

        def outlasted(survivor: TaskProcess, lost: TaskProcess) -> bool:
            calls = [
                [_last_call(group, task.name) for task in (survivor, lost)] for group in groups
            ]
            if any(mine > theirs for mine, theirs in calls):
                return True
            return survivor.ended > lost.ended + _LOOK_SECONDS and all(
                mine == theirs for mine, theirs in calls
            )

        return next(
            (lost.code for lost in failed if not any(outlasted(task, lost) for task in clean)), 0
        )

    def _groups(self) -> list[Any]:
        return list(self._ask("status").get("groups", {}).values())

    def _ask(self, verb: str, task: str = "") -> Any:
        try:
            return ask(self._driver, Command(verb, task=task), _ASK_SECONDS)
        except DriverUnavailable:
            return {}


def _standing(name: str, groups: list[Any]) -> list[tuple[str, int]]:
    tasks = [group["tasks"][name] for group in groups if name in group["tasks"]]
    return [(task["state"], task["incarnation"]) for task in tasks]


def _last_call(group: Any, name: str) -> float:
    """A member that the group never went on without counts as its very last."""
    task = group["tasks"].get(name)
    if task is None or (task["last_call"] is None and not task["acknowledged"]):
        return -1
    return float("inf" if task["last_call"] is None else task["last_call"])


def _shared_environment(plan: Launch, driver: str) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    inherited = os.environ.get("GROUPCOMM_MIN_TASKS") if plan.driver else None
    defaults = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // plan.tasks)),
        "PYTHONUNBUFFERED": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    settled = {
        "GROUPCOMM_DRIVER": driver,
        "GROUPCOMM_MIN_TASKS": str(plan.min_tasks or inherited or plan.tasks),
        "WORLD_SIZE": str(plan.tasks),
        "LOCAL_WORLD_SIZE": str(plan.tasks),
    }
    return {**defaults, **os.environ, **settled, **plan.environment}
