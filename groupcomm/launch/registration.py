"""Lets a launcher ask the driver for ranks, report to it, and read the groups' status."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from groupcomm.config.limits import MAX_TASKS
from groupcomm.config.names import TRANSIENT_PREFIX
from groupcomm.driver.server import Driver
from groupcomm.errors import AuthenticationError, ConfigError, DriverUnavailable
from groupcomm.launch.former_ranks import FormerRanks
from groupcomm.protocol.driver.launches import Assignment
from groupcomm.protocol.messages import Command, LauncherReport
from groupcomm.runtime.schedulers import read_placement
from groupcomm.transport.addresses import nearest_driver, own_hosts, parse_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.keys import Keys, read_secret
from groupcomm.transport.processes import has_ended

_ASK_SECONDS = 1.0
_FIRST_ASK_SECONDS = 3.0  # also for the handshakes that show a wrong secret


class Registration:
    """One launcher's client for the driver, which is embedded, at an address, or on a list.

    `script` and `label` stay the same in every run of the job, and the label may tell launchers of
    one host apart. `former_ranks` are those that this host had in the last run.
    """

    def __init__(
        self,
        driver: Driver | str,
        program: str,
        tasks: Iterable[str],
        size: int,
        max_restarts: int,
        script: str,
        label: str,
    ) -> None:
        self._script, self._label = script, label
        self._versions: dict[str, int] = {}  # the newest that it has seen, by the group's id
        self._memory: FormerRanks | None = None
        self.former_ranks: tuple[int, ...] = ()
        self.may_get_any = False  # it is one of several hosts, and has no claim to any ranks
        self._command: Callable[..., Any]
        if isinstance(driver, Driver):
            self.drivers, self.secret = parse_drivers(driver), driver._secret
            self._command = lambda command, _: driver._obey(command)
        else:
            self.drivers, self.secret = parse_drivers(driver), read_secret()
            self._command = partial(ask, self.drivers, keys=Keys.read())
        self.id, has_list = secrets.token_hex(12), len(self.drivers) > 1
        self._report = LauncherReport(
            self.id, program, tuple(tasks), size, max_restarts, has_list=has_list
        )

    def report(self, state: str, **news: Any) -> Assignment | None:
        """Tell the driver how this launcher stands. Returns None if the driver does not answer."""
        report = self._report = replace(self._report, state=state, **news)
        try:
            if not report.port:
                report = self._report = self._with_place(report)
            seconds = _ASK_SECONDS if report.ranks else _FIRST_ASK_SECONDS
            answer = Assignment(**self._command(Command("launch", launcher=report), seconds))
            if dead := tuple(filter(has_ended, answer.doubted)):
                self._command(Command("launch", launcher=replace(report, dead=dead)), seconds)
        except (DriverUnavailable, OSError):
            return None
        if ranks := tuple(answer.ranks):
            self._report = replace(report, ranks=ranks, size=answer.size)
            if self._memory and not report.ranks and max(ranks) < answer.size > len(ranks):
                self._memory.write(ranks)
        return answer

    def leave(self, *, done: bool) -> None:
        """Give the ranks back. `done` means that the tasks finished their work."""
        if self._report.ranks:
            with contextlib.suppress(ConfigError, AuthenticationError):
                self.report("done" if done else "left")

    def status(self, tries: int = 1) -> dict[str, Any] | None:
        """Return the status of each lasting group, or None if the driver does not answer."""
        for _ in range(tries):
            try:
                command = Command("status", lists_internal=True)
                groups = self._command(command, _ASK_SECONDS)["groups"].items()
            except DriverUnavailable:
                continue
            except (ConfigError, AuthenticationError):  # the secret may be a group's, or a site's
                return {}
            found = {name: each for name, each in groups if not name.startswith(TRANSIENT_PREFIX)}
            # While a driver is slow to answer, one that it has deposed may answer in its place.
            if all(g["version"] >= self._versions.get(g["id"], 0) for g in found.values()):
                self._versions |= {each["id"]: each["version"] for each in found.values()}
                return found
        return None

    def excuse(self, task: str) -> None:
        """Tell the driver that no start gate should wait for a task that has ended for good."""
        with contextlib.suppress(DriverUnavailable, ConfigError):
            self._command(Command("excuse", task=task), _ASK_SECONDS)

    def _with_place(self, report: LauncherReport) -> LauncherReport:
        """Add where this host would serve torch's own store, and what it needs for its ranks."""
        driver, resolved = nearest_driver(self.drivers)
        _, host = own_hosts(driver, resolved, guarded=True)  # if empty, it means the driver's
        with socket.create_server((host, 0), family=resolved.family) as spare:
            report = replace(report, host=host, port=spare.getsockname()[1])
        is_local = bool(host) and resolved.is_loopback  # so the whole job is on this host
        if is_local and not self._label:
            return report
        place = f"{socket.gethostname()} {host} {self._label}"
        # Elsewhere than on loopback, the label may well differ from run to run.
        job = os.getcwd(), self._script, report.size, len(report.tasks)
        self._memory = FormerRanks(job, socket.gethostname(), self._label if is_local else host)
        self.former_ranks = self._memory.read()
        # A scheduler that starts one launcher on each host numbers them alike in every run.
        number, count = read_placement().number, len(report.tasks)
        numbered = range(0) if number is None else range(number * count, (number + 1) * count)
        wanted = self.former_ranks or tuple(rank for rank in numbered if rank < MAX_TASKS)
        self.may_get_any = not wanted
        return replace(report, place=place, former_ranks=wanted)
