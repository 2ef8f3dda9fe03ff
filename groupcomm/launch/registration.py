"""Lets a launcher ask the driver for ranks, report to it, and read the groups' status."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from groupcomm.config.names import TRANSIENT_PREFIX
from groupcomm.driver.server import Driver
from groupcomm.errors import AuthenticationError, ConfigError, DriverUnavailable
from groupcomm.protocol.launches import Assignment
from groupcomm.protocol.messages import Command, LauncherReport
from groupcomm.transport.addresses import nearest_driver, own_hosts, parse_drivers
from groupcomm.transport.commands import ask
from groupcomm.transport.keys import Keys, read_secret

_ASK_SECONDS = 1.0
_FIRST_ASK_SECONDS = 3.0  # also for the handshakes that show a wrong secret


class Registration:
    """One launcher's client for the driver, which is embedded, at an address, or on a list."""

    def __init__(
        self, driver: Driver | str, program: str, tasks: Iterable[str], size: int, max_restarts: int
    ) -> None:
        self._command: Callable[..., Any]
        if isinstance(driver, Driver):
            self.drivers, self.secret = parse_drivers(driver), driver._secret
            self._command = lambda command, _: driver._obey(command)
        else:
            self.drivers, self.secret = parse_drivers(driver), read_secret()
            self._command = partial(ask, self.drivers, keys=Keys.read())
        self.id = secrets.token_hex(12)
        self._report = LauncherReport(
            self.id, program, tuple(tasks), size, max_restarts, has_list=len(self.drivers) > 1
        )

    def report(self, state: str, **news: Any) -> Assignment | None:
        """Tell the driver how this launcher stands. Returns None if the driver does not answer."""
        report = self._report = replace(self._report, state=state, **news)
        try:
            if not report.port:
                host, port = self._find_master_address()
                report = self._report = replace(report, host=host, port=port)
            seconds = _ASK_SECONDS if report.ranks else _FIRST_ASK_SECONDS
            answer = Assignment(**self._command(Command("launch", launcher=report), seconds))
        except (DriverUnavailable, OSError):
            return None
        if answer.ranks:
            self._report = replace(report, ranks=tuple(answer.ranks), size=answer.size)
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
                groups = self._command(Command("status"), _ASK_SECONDS)["groups"].items()
                return {
                    name: each for name, each in groups if not name.startswith(TRANSIENT_PREFIX)
                }
            except DriverUnavailable:
                continue
            except (ConfigError, AuthenticationError):  # the secret may be a group's, or a site's
                return {}
        return None

    def excuse(self, task: str) -> None:
        """Tell the driver that no start gate should wait for a task that has ended for good."""
        with contextlib.suppress(DriverUnavailable, ConfigError):
            self._command(Command("excuse", task=task), _ASK_SECONDS)

    def _find_master_address(self) -> tuple[str, int]:
        """Where this host would serve torch's own store. An empty host means the driver's."""
        driver, resolved = nearest_driver(self.drivers)
        _, host = own_hosts(driver, resolved, guarded=True)
        with socket.create_server((host, 0), family=resolved.family) as spare:
            return host, spare.getsockname()[1]
