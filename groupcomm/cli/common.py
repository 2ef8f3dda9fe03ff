"""Options and helpers that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from groupcomm.config.limits import MAX_TASKS
from groupcomm.config.names import listing, suggest
from groupcomm.driver.authentication import READ_ONLY
from groupcomm.driver.server import HEARTBEAT_TIMEOUT
from groupcomm.errors import ConfigError
from groupcomm.protocol.messages import Command
from groupcomm.transport.addresses import DEFAULT_ADDRESS, parse_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.keys import ADMIN_SECRET, SECRET, Keys, admin_credential, read_secret

Decorator = Callable[[Any], Any]
_ANSWER_SECONDS = 3.0


def _secret_file_option(flag: str, variable: str, what: str) -> Decorator:
    """Return an option that names a secret's file, and passes it on through the environment.

    A secret itself never goes on the command line, where other users could read it.
    """

    def take(context: click.Context, _: click.Parameter, file: str | None) -> None:
        if file is not None:
            context.meta[flag] = file
            os.environ.pop(variable, None)
            os.environ[f"{variable}_FILE"] = os.path.abspath(file)

    help = f"A file that holds the {what}.  [env var: {variable}, or {variable}_FILE]"
    return click.option(flag, metavar="FILE", callback=take, expose_value=False, help=help)


secret_option = _secret_file_option("--secret-file", SECRET, "secret")
admin_secret_option = _secret_file_option("--admin-secret-file", ADMIN_SECRET, "admin secret")


def driver_option(function: Any) -> Any:
    """Add `--driver` and `--secret-file` to a command that talks to a running driver."""
    return click.option(
        "--driver",
        envvar="GROUPCOMM_DRIVER",
        show_envvar=True,
        default=DEFAULT_ADDRESS,
        metavar="ADDR",
        help="The driver's address, or the job's list of them.",
    )(secret_option(function))


http_option = click.option(
    "--http", metavar="HOST:PORT", help="Serve the live page, metrics and health here."
)
address_file_option = click.option(
    "--address-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the driver's address here once it is listening.",
)
job_option = click.option("--job", metavar="FILE", help="A TOML file of groups and operators.")
heartbeat_option = click.option(
    "--heartbeat-timeout",
    type=float,
    default=HEARTBEAT_TIMEOUT,
    metavar="S",
    help="Seconds of silence after which a task counts as frozen.",
)
evict_after_option = click.option(
    "--evict-after",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Evict members that have left the rest without a majority for this long. Give it only "
    "where silent hosts are gone for good: in a partition, both sides would go on.",
)
min_tasks_option = click.option(
    "--min-tasks",
    type=click.IntRange(1, MAX_TASKS),
    help="Tasks, on all hosts, that must join before the group starts.  [default: -n]",
)


def command(
    driver: str, verb: str, group: str = "", task: str = "", version: int = 0, serial: int = 0
) -> Any:
    """Send a command to the driver, with the environment's secrets, and return its answer."""
    admin = b"" if verb in READ_ONLY else admin_credential(read_secret(variable=ADMIN_SECRET))
    order = Command(verb, group, task, version, admin_credential=admin, serial=serial)
    return ask(parse_drivers(driver), order, _ANSWER_SECONDS, Keys.read())


def pick(what: str, name: str | None, table: dict[str, Any]) -> dict[str, Any]:
    """Return the whole table, or only the named entry. An unknown name is a `ConfigError`."""
    if name is None:
        return table
    if name not in table:
        known = listing(table) or "none"
        raise ConfigError(f"there is no {what} {name!r}{suggest(name, table)}; there is {known}")
    return {name: table[name]}


def make_room_for(file: Path) -> None:
    """Create the folder in which the file will be written."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make a folder for {file}: {error.strerror}") from error


def publish(address: str, file: Path) -> None:
    """Write the driver's address to a file, atomically, since scripts poll for it."""
    make_room_for(file)
    draft = file.with_name(f".{file.name}.draft")
    try:
        draft.write_text(f"{address}\n")
        draft.replace(file)
    except OSError as error:
        raise ConfigError(f"cannot write the address to {file}: {error.strerror}") from error
