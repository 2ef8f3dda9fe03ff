"""Options and helpers that several commands share."""

from pathlib import Path
from typing import Any

import click

from groupcomm.core.messages import Command
from groupcomm.core.names import listing, suggest
from groupcomm.driver.server import HEARTBEAT_TIMEOUT
from groupcomm.errors import ConfigError
from groupcomm.transport.addresses import DEFAULT_ADDRESS, parse_address
from groupcomm.transport.control import ask

_ANSWER_SECONDS = 3.0

driver_option = click.option(
    "--driver",
    envvar="GROUPCOMM_DRIVER",
    show_envvar=True,
    default=DEFAULT_ADDRESS,
    metavar="ADDR",
    help="The driver's address.",
)
job_option = click.option("--job", metavar="FILE", help="A TOML file of groups and operators.")
heartbeat_option = click.option(
    "--heartbeat-timeout",
    type=float,
    default=HEARTBEAT_TIMEOUT,
    metavar="S",
    help="Seconds of silence after which a task counts as frozen.",
)
min_tasks_option = click.option(
    "--min-tasks",
    type=click.IntRange(min=1),
    help="Tasks, on all hosts, that must join before the group starts.  [default: -n]",
)


def command(driver: str, verb: str, group: str = "", task: str = "") -> Any:
    return ask(parse_address(driver), Command(verb, group, task), _ANSWER_SECONDS)


def pick(what: str, name: str | None, table: dict[str, Any]) -> dict[str, Any]:
    """The whole table, or just the entry that was asked for."""
    if name is None:
        return table
    if name not in table:
        known = listing(table) or "none"
        raise ConfigError(f"there is no {what} {name!r}{suggest(name, table)}; there is {known}")
    return {name: table[name]}


def make_room_for(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make a folder for {file}: {error.strerror}") from error
