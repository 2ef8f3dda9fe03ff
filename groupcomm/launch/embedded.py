"""Runs a driver inside the launcher's process: the job's only one, or one of those on its list."""

import contextlib
import errno
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from groupcomm.driver.server import Driver
from groupcomm.errors import ConfigError
from groupcomm.launch.terminal import say
from groupcomm.protocol.messages import Command
from groupcomm.transport.addresses import Address
from groupcomm.transport.keys import new_secret, read_secret

_HANDOVER_SECONDS = 10.0
_LOOK_SECONDS = 0.1


@contextlib.contextmanager
def embedded_driver(http: str | None = None, **settings: Any) -> Iterator[Driver]:
    """Run a driver for the length of the block, and serve its page at `http` if that is given.

    The driver makes a secret of its own, unless the environment has one.
    """
    given = read_secret()
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(Driver(secret=given or new_secret(), **settings))
        _serve_page(stack, driver, http, shows_password=not given)
        yield driver


@contextlib.contextmanager
def listed_driver(
    drivers: Sequence[Address], http: str | None = None, **settings: Any
) -> Iterator[Driver | None]:
    """Run this host's driver of the job's list, unless one runs here already."""
    with contextlib.ExitStack() as stack:
        driver = _start_on_a_free_port(_own_addresses(drivers), settings)
        if driver:
            stack.enter_context(driver)
            _serve_page(stack, driver, http, shows_password=False)
            stack.callback(_outlast_the_job, driver)
        yield driver


def _serve_page(
    stack: contextlib.ExitStack, driver: Driver, http: str | None, *, shows_password: bool
) -> None:
    if http:
        from groupcomm.dashboard.server import Dashboard  # slow to import

        page = stack.enter_context(Dashboard(driver, http))
        # Nobody could make the password from a secret that only this run knows.
        password = f", with the password {page.password}" * bool(page.password and shows_password)
        say(f"the page is at {page.url}{password}")


def _own_addresses(drivers: Sequence[Address]) -> list[Address]:
    """Return where this host's driver may listen. A name may come to mean this host only later."""

    def everywhere(address: Address) -> Address:
        return Address("::" if ":" in address.host else "0.0.0.0", address.port)

    own = []
    for driver in drivers:
        with contextlib.suppress(OSError):
            resolved = driver.resolve()
            socket.create_server((resolved.host, 0), family=resolved.family).close()
            is_literal = driver.host in (resolved.host, "localhost")
            own.append(resolved if is_literal else everywhere(resolved))
    return own or [everywhere(drivers[0])]


def _start_on_a_free_port(addresses: list[Address], settings: dict[str, Any]) -> Driver | None:
    for address in addresses:
        if not (address.is_loopback or read_secret()):
            raise ConfigError(
                "--with-driver needs the same secret on every host: make one with "
                "`groupcomm secret FILE`, and give it as --secret-file"
            )
        try:
            return Driver(str(address), **settings)
        except ConfigError as error:
            if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
                raise
    say(f"port {addresses[0].port} is taken on this host, so this launcher starts no driver")
    return None


def _outlast_the_job(driver: Driver) -> None:
    """Stay a little for the other hosts, whose tasks and launchers are usually ending too."""
    deadline = time.monotonic() + _HANDOVER_SECONDS
    while time.monotonic() < deadline:
        groups = driver.status()["groups"].values()
        serves = any(task["connected"] for group in groups for task in group["tasks"].values())
        if not (serves or driver._obey(Command("locate"))["has_launchers"]):
            return
        time.sleep(_LOOK_SECONDS)
