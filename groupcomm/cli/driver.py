"""`groupcomm driver`."""

import contextlib
import logging
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import click
import structlog

from groupcomm.cli.common import heartbeat_option, job_option, make_room_for
from groupcomm.driver.server import Driver
from groupcomm.errors import ConfigError
from groupcomm.transport.addresses import DEFAULT_ADDRESS


@click.command()
@click.option("--bind", default=DEFAULT_ADDRESS, metavar="ADDR", help="Port 0 takes any free one.")
@job_option
@click.option("--state", metavar="DIR", help="Keep state here, so that a restart resumes the job.")
@heartbeat_option
@click.option(
    "--address-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the address here once the driver is listening.",
)
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning"]), default="info")
def driver(
    bind: str,
    job: str | None,
    state: str | None,
    heartbeat_timeout: float,
    address_file: Path | None,
    log_format: str,
    log_level: str,
) -> None:
    """Run the driver until SIGINT or SIGTERM."""
    _log_to_stderr(log_format, log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each task takes two
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Driver(bind, job=job, state=state, heartbeat_timeout=heartbeat_timeout) as daemon,
    ):
        if address_file:
            _publish(daemon.address, address_file)
        daemon.wait()


def _publish(address: str, file: Path) -> None:
    make_room_for(file)
    draft = file.with_name(f".{file.name}.draft")
    try:
        draft.write_text(f"{address}\n")
        draft.replace(file)
    except OSError as error:
        raise ConfigError(f"cannot write the address to {file}: {error.strerror}") from error


def _log_to_stderr(log_format: str, level: str) -> None:
    def own_fields(_: Any, __: str, event: Any) -> Any:
        return event | event["_record"].msg if isinstance(event["_record"].msg, dict) else event

    renderer: Any = (
        structlog.processors.JSONRenderer()
        if log_format == "json"
        else structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty())
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        processors=[
            own_fields,
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.stdlib.add_log_level,
            structlog.processors.TimeStamper("iso"),
            renderer,
        ]
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=level.upper(), handlers=[handler])
