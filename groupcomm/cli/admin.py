"""`groupcomm retire`, `evict` and `shutdown`, which remove tasks from a running job."""

import time

import click

from groupcomm.cli.common import admin_secret_option, command, driver_option
from groupcomm.log import log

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
    for task in tasks:
        remove(driver, "evict", group, task)


def remove(driver: str, verb: str, group: str, task: str) -> None:
    """Give the command, and with a list of drivers see that it would outlive a takeover."""
    term = command(driver, verb, group, task)
    deadline = time.monotonic() + _CONFIRMATION_SECONDS
    while term:
        status = command(driver, "status", group)["groups"][group]
        if task not in status["members"] or status["no_majority"]:
            return
        if status["term"] == term and not status["tasks"][task]["by_operator"]:
            return  # this is its replacement
        if time.monotonic() >= deadline:
            log.warning(f"the members have yet to confirm that {task} is out")
            return
        if status["term"] != term:
            term = command(driver, verb, group, task)  # another driver has taken over meanwhile
        time.sleep(0.05)


@click.command()
@driver_option
@admin_secret_option
@click.option("--group", default="", help="End this group only.")
def shutdown(driver: str, group: str) -> None:
    """End the job: every task gets GroupShutdown. The driver stays up."""
    command(driver, "shutdown", group)
