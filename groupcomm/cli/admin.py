"""`groupcomm retire`, `evict`, `revoke` and `shutdown`, which remove tasks from a running job."""

import time

import click

from groupcomm.cli.common import admin_secret_option, command, driver_option
from groupcomm.config.names import check_name, listing
from groupcomm.log import log
from groupcomm.transport.keys import serial_now

_CONFIRMATION_SECONDS = 5.0
_group_option = click.option("--group", default="default", help="The task's group.")


@click.command()
@click.argument("task")
@driver_option
@admin_secret_option
@_group_option
def retire(task: str, driver: str, group: str) -> None:
    """Make TASK leave at the group's next safe point."""
    command(driver, "retire", group, task)


@click.command()
@click.argument("tasks", nargs=-1, required=True, metavar="TASK...")
@driver_option
@admin_secret_option
@_group_option
def evict(tasks: tuple[str, ...], driver: str, group: str) -> None:
    """Remove each TASK now. The others heal."""
    names = [check_name("a task's name", task) for task in tasks]
    term = command(driver, "evict", group, " ".join(names))
    # With a list of drivers, an eviction outlives a takeover only once the members have it.
    deadline = time.monotonic() + _CONFIRMATION_SECONDS
    while term:
        status = command(driver, "status", group)["groups"][group]
        names = [name for name in names if name in status["members"]]
        if status["term"] == term:  # a member without the mark is then a replacement
            names = [name for name in names if status["tasks"][name]["by_operator"]]
        if not names or status["no_majority"]:
            return
        if time.monotonic() >= deadline:
            log.warning(f"the members have yet to confirm the eviction of {listing(names)}")
            return
        if status["term"] != term:
            term = command(driver, "evict", group, " ".join(names))
        time.sleep(0.05)


@click.command()
@click.argument("site")
@driver_option
@admin_secret_option
@_group_option
def revoke(site: str, driver: str, group: str) -> None:
    """Remove SITE now and for good. Every secret made for that name so far stops working."""
    if warning := command(driver, "revoke", group, site, serial=serial_now()):
        log.warning(warning)


@click.command()
@driver_option
@admin_secret_option
@click.option("--group", default="", help="End this group only.")
def shutdown(driver: str, group: str) -> None:
    """End the job: every task gets GroupShutdown. The driver stays up."""
    command(driver, "shutdown", group)
