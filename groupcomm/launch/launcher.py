"""Starts a job's tasks, with a driver if there is none, and lets survivors go on when one dies."""

import contextlib
import os
import queue
import secrets
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from groupcomm.core.messages import Command
from groupcomm.core.names import listing
from groupcomm.driver.server import Driver
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.launch.outcome import Exits, Launched, exit_code, say
from groupcomm.transport.addresses import parse_address
from groupcomm.transport.control import ask
from groupcomm.transport.keys import SECRET, Keys, read_secret
from groupcomm.worker.settings import PREEMPTION_CODE

_ASK_SECONDS = 1.0
_LOOK_SECONDS = 1.0
_STOP_SECONDS = 5.0  # from an interrupt, or an eviction, to SIGKILL
_QUICK_FAILURE_SECONDS = 10.0
_FALSE_STARTS = 5
_PLACING_SECONDS = 10.0
PREEMPTION_SECONDS = 25.0


@dataclass(frozen=True)
class Launch:
    start: Callable[[str, dict[str, str], Exits], Launched]  # from a name and its variables
    tasks: int
    driver: Driver | str
    min_tasks: int | None = None
    name_prefix: str | None = None
    respawn: bool = False
    preemption_code: int = 0
    preemption_seconds: float = PREEMPTION_SECONDS
    environment: Mapping[str, str] = field(default_factory=dict)


def launch(plan: Launch, *, pass_signals: bool = True) -> int:
    """The exit code: 0 if the last members finished cleanly."""
    launcher = _Launcher(plan)
    with contextlib.ExitStack() as stack:
        stack.callback(launcher.kill_all)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if pass_signals else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, launcher.on_signal))
        return launcher.run()


class _Launcher:
    def __init__(self, plan: Launch) -> None:
        self._plan, self._embedded = plan, isinstance(plan.driver, Driver)
        self._command: Callable[[Command], Any]
        if isinstance(plan.driver, Driver):
            address, secret, prefix = plan.driver.address, plan.driver._secret, "w"
            self._command, gate = plan.driver._obey, None
        else:
            driver, secret = parse_address(plan.driver), read_secret()
            address, prefix = str(driver), f"{socket.gethostname()}-{secrets.token_hex(3)}-w"
            self._command = partial(ask, driver, timeout=_ASK_SECONDS, keys=Keys.read())
            gate = os.environ.get("GROUPCOMM_MIN_TASKS")
            self._groups()  # a wrong secret shows here, once, and not in every task
        self._ranks = {f"{plan.name_prefix or prefix}{rank}": rank for rank in range(plan.tasks)}
        self._environment = {
            "GROUPCOMM_DRIVER": address,
            "GROUPCOMM_MIN_TASKS": str(plan.min_tasks or gate or plan.tasks),
            SECRET: secret or "",
            PREEMPTION_CODE: str(plan.preemption_code),
            "WORLD_SIZE": str(plan.tasks),
            **plan.environment,
        }
        self._exits: Exits = queue.SimpleQueue()
        self._running: dict[str, Launched] = {}
        self._ended: dict[str, Launched] = {}
        self._false_starts: Counter[str] = Counter()
        self._next_notice = _PLACING_SECONDS
        self._useless_since: dict[Launched, float] = {}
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
                self._name_the_unplaced()
                self._end_the_useless()
        if self._signal:
            return self._stop()
        ended = self._ended.values()
        return exit_code(ended, self._groups() if any(task.code for task in ended) else [])

    def on_signal(self, number: int, _: object) -> None:
        self._signal = number
        self._exits.put(None)

    def kill_all(self) -> None:
        for task in self._running.values():
            task.kill()

    def _stop(self) -> int:
        plan, number, codes = self._plan, self._signal, set()
        preempted = number == signal.SIGTERM
        for task in self._running.values():
            task.signal(number)
        deadline = time.monotonic() + (plan.preemption_seconds if preempted else _STOP_SECONDS)
        with contextlib.suppress(queue.Empty):
            while self._running and self._signal == number:
                if ended := self._exits.get(timeout=max(0, deadline - time.monotonic())):
                    codes.add(self._running.pop(ended.name).code)
        if preempted and not self._running and codes <= {0, plan.preemption_code}:
            say("the tasks left cleanly on SIGTERM")
            return max(codes, default=0)
        return 128 + number

    def _start(self, name: str, *, replacement: bool = False) -> None:
        own = {
            "GROUPCOMM_TASK": name,
            "RANK": str(self._ranks[name]),
            "GROUPCOMM_REPLACEMENT": "1" * replacement,
        }
        self._running[name] = self._plan.start(name, self._environment | own, self._exits)

    def _bury(self, task: Launched) -> None:
        self._ended[task.name] = self._running.pop(task.name)
        again = task.code and self._plan.respawn and self._worth_respawning(task)
        if task.code:
            notes = ", as on preemption" * (task.code == self._plan.preemption_code)
            say(f"lost {task.name}: it {task.ending}{notes}" + "; starting it again" * bool(again))
        if again:
            self._start(task.name, replacement=True)
        elif self._embedded:
            self._ask("excuse", task.name)

    def _worth_respawning(self, task: Launched) -> bool:
        groups, name = self._groups(), task.name
        before, self._inherited[name] = self._inherited.get(name, []), _standing(name, groups)
        joined = [life for _, life in before] != [life for _, life in self._inherited[name]]
        crashed = not task.killed and task.ended - task.started < _QUICK_FAILURE_SECONDS
        self._false_starts[name] = self._false_starts[name] + 1 if crashed or not joined else 0
        alone = self._embedded and not self._running
        return not (alone or self._false_starts[name] >= _FALSE_STARTS or _over(groups))

    def _name_the_unplaced(self) -> None:
        now = time.monotonic()
        waits = {t.name: now - t.started for t in self._running.values() if not t.placed}
        if (longest := max(waits.values(), default=0)) >= self._next_notice:
            self._next_notice *= 2
            say(f"in {longest:.0f} s the cluster has found no room for {listing(waits)}")

    def _end_the_useless(self) -> None:
        """A frozen or hung task never exits by itself, nor one that its engine cannot place."""
        groups, now = self._groups(), time.monotonic()

        def useless(task: Launched) -> bool:
            standing = _standing(task.name, groups)
            evicted = {state for state, _ in standing} == {"evicted"}
            if not task.placed:
                return task.name in self._inherited and _over(groups)
            return evicted and standing != self._inherited.get(task.name)

        self._useless_since = {
            task: self._useless_since.get(task, now)
            for task in filter(useless, self._running.values())
        }
        if self._plan.respawn or len(self._useless_since) == len(self._running):
            for task, since in self._useless_since.items():
                if now - since >= _STOP_SECONDS:
                    why = "was evicted but has not ended" if task.placed else "came too late"
                    say(f"{task.name} {why}, so it is killed")
                    task.kill()

    def _groups(self) -> list[Any]:
        return list(self._ask("status").get("groups", {}).values())

    def _ask(self, verb: str, task: str = "") -> Any:
        try:
            return self._command(Command(verb, task=task))
        except (DriverUnavailable, ConfigError):  # with a group's secret, it may not exist yet
            return {}


def _over(groups: list[Any]) -> bool:
    """With no member left there is nobody to get the state from."""
    founded = [group for group in groups if group["version"]]
    return bool(founded) and not any(group["members"] for group in founded)


def _standing(name: str, groups: list[Any]) -> list[tuple[str, int]]:
    tasks = [group["tasks"][name] for group in groups if name in group["tasks"]]
    return [(task["state"], task["incarnation"]) for task in tasks]
