"""`groupcomm driver`, which runs a driver as a daemon."""

import contextlib
import logging
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import click

from groupcomm.cli.common import (
    address_file_option,
    admin_secret_option,
    evict_after_option,
    heartbeat_option,
    http_option,
    job_option,
    publish,
    secret_option,
)
from groupcomm.driver.server import Driver
from groupcomm.log import log
from groupcomm.transport.addresses import DEFAULT_ADDRESS

_NOTICE_SECONDS = 5.0  # after SIGTERM, for a task to say that it has been signalled too
_RETIREMENT_SECONDS = 120.0
_POLL_SECONDS = 0.1


@click.command()
@click.option("--bind", default=DEFAULT_ADDRESS, metavar="ADDR", help="Port 0 takes any free one.")
@job_option
@click.option("--state", metavar="DIR", help="Keep state here, so that a restart resumes the job.")
@heartbeat_option
@evict_after_option
@http_option
@address_file_option
@secret_option
@admin_secret_option
@click.option("--insecure", is_flag=True, help="Listen off loopback even with no secret.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning"]), default="info")
def driver(
    bind: str,
    job: str | None,
    state: str | None,
    heartbeat_timeout: float,
    evict_after: float | None,
    http: str | None,
    address_file: Path | None,
    insecure: bool,
    log_format: str,
    log_level: str,
) -> None:
    """Run the driver until SIGINT, or until SIGTERM and the retirement of preempted tasks."""
    _log_to_stderr(log_format, log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each task takes two
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, _on_sigterm)
    with contextlib.suppress(KeyboardInterrupt, _Terminated), contextlib.ExitStack() as stack:
        daemon = stack.enter_context(
            Driver(
                bind,
                job=job,
                state=state,
                heartbeat_timeout=heartbeat_timeout,
                insecure=insecure,
                evict_after=evict_after,
            )
        )
        if http:
            from groupcomm.dashboard.server import Dashboard  # slow to import

            page = stack.enter_context(Dashboard(daemon, http, insecure=insecure))
            log.info("page listening", url=page.url)
        if address_file:
            publish(daemon.address, address_file)
        try:
            daemon.wait()
        except _Terminated:
            _wait_for_retirements(daemon)


class _Terminated(BaseException):
    """Raised in the main thread by SIGTERM."""


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler and a job's script may both send it
    raise _Terminated


def _wait_for_retirements(daemon: Driver) -> None:
    """Keep the driver up after SIGTERM for as long as tasks are retiring.

    A scheduler signals the driver together with the tasks, which need it in order to retire.
    """
    started = time.monotonic()
    while (waited := time.monotonic() - started) < _RETIREMENT_SECONDS:
        tasks = (t for g in daemon.status()["groups"].values() for t in g["tasks"].values())
        states = {task["state"] for task in tasks if task["connected"]} - {"waiting"}
        if not states or (waited >= _NOTICE_SECONDS and "retiring" not in states):
            return
        time.sleep(_POLL_SECONDS)


def _log_to_stderr(log_format: str, level: str) -> None:
    import structlog  # slow to import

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
