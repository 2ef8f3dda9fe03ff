"""`groupcomm status`."""

import json
from typing import Any

import click

from groupcomm.cli.common import command, driver_option, pick
from groupcomm.core.names import listing


@click.command()
@driver_option
@click.option("--group", help="Show this group only.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(driver: str, group: str | None, as_json: bool) -> None:
    """Show each group's version and tasks, and who waits for whom."""
    groups = pick("group", group, command(driver, "status")["groups"])
    if as_json:
        click.echo(json.dumps({"groups": groups}, indent=1))
    else:
        click.echo(
            "\n\n".join(_table(name, details) for name, details in groups.items())
            or "no groups yet"
        )


def _table(name: str, group: dict[str, Any]) -> str:
    ranks = {task: rank for rank, task in enumerate(group["members"])}
    rows = [("RANK", "TASK", "STATE", "INCARNATION", "HOST", "")]
    for task in sorted(group["tasks"], key=lambda task: ranks.get(task, len(ranks))):
        details = group["tasks"][task]
        rows.append(
            (
                str(ranks.get(task, "-")),
                task,
                details["state"],
                str(details["incarnation"]),
                details["host"],
                _remark(details),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    heading = (
        f"group {name}: version {group['version']}, {len(ranks)} members"
        + ", repairing" * group["repairing"]
    )
    return "\n".join([heading, *lines])


def _remark(task: dict[str, Any]) -> str:
    if task["waiting_in"] is not None:
        remark = f"waits for {listing(task['waiting_for']) or 'data'} in {task['waiting_in']}"
    else:
        remark = task["reason"] or ("" if task["connected"] else "out of the driver's reach")
    # A task's error is its own text, and must not drive the terminal.
    return "".join(c if c.isprintable() else " " for c in remark)
