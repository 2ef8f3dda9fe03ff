"""`groupcomm status`, which shows a running driver's groups and tasks."""

import json
import time
from collections.abc import Iterator
from typing import Any

import click

from groupcomm.cli.common import command, driver_option
from groupcomm.config.names import listing
from groupcomm.config.progress import printable, show_cost, show_incident, show_progress
from groupcomm.config.units import show_bytes, show_latency, show_rate, show_seconds

_LISTED_LINKS, _LISTED_INCIDENTS = 16, 10
_HEADINGS: tuple[str, ...] = (
    *("RANK", "TASK", "STATE", "INCARNATION", "HOST"),
    *("CPUS", "MEMORY", "FREE DISK", "UPTIME", "WAITING", "LATENCY", ""),
)


@click.command()
@driver_option
@click.option("--group", help="Show this group only.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(driver: str, group: str | None, as_json: bool) -> None:
    """Show each group's version and tasks, who waits for whom, the straggler and the links."""
    answer = command(driver, "status", group or "")
    served = answer["served_by"]
    groups = {name: each for name, each in answer["groups"].items() if name not in served}
    elsewhere = (
        printable(f"group {name}: {by['driver'] or 'another driver'} serves it")
        + ", and this driver stands by"
        for name, by in served.items()
    )
    if as_json:
        click.echo(json.dumps(answer, indent=1))
    else:
        click.echo(
            "\n\n".join([*(_table(name, each) for name, each in groups.items()), *elsewhere])
            or "no groups yet"
        )


def _table(name: str, group: dict[str, Any]) -> str:
    ranks = {task: rank for rank, task in enumerate(group["members"])}
    rows = [_HEADINGS]
    for task in sorted(group["tasks"], key=lambda task: ranks.get(task, len(ranks))):
        details = group["tasks"][task]
        cells = (
            ranks.get(task, "-"),
            task,
            "silent" if details["silent"] else "spare" if details["spare"] else details["state"],
            details["incarnation"],
            details["hostname"] or details["host"],
            *_figures(details),
            _remark(details),
        )
        rows.append(tuple(printable(str(cell)) for cell in cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if group["straggler"]:
        lines.append(
            f"straggler: {group['straggler']} (the others spend their time waiting for it)"
        )
    if awaiting := group["awaiting"]:
        names, count = awaiting["tasks"], awaiting["count"]
        whom = listing(names) if len(names) == count else f"{count} more"
        whom += f" of {listing(names)}" * (len(names) > count)
        lines.append(f"the group waits at its {awaiting['at']} for {whom} to join")
    if group["awaits_coordinator"]:
        lines.append("the sites wait for a coordinator")
    if shortage := group.get("no_majority"):
        lines.append(f"the group waits: {shortage}")
    lines += map(printable, (*_last_round(group), *_network(group)))
    heading = f"group {name}: version {group['version']}, {len(ranks)} members"
    heading += ", repairing" * group["repairing"] + ", measuring its links" * group["measuring"]
    heading += f", served by {group['driver']}" if "driver" in group else ""
    heading += f", {group['outcome']}" * (group["outcome"] not in ("", "unknown"))
    return "\n".join([heading, *map(printable, _training(group["training"], bool(ranks))), *lines])


def _training(run: dict[str, Any] | None, is_live: bool) -> Iterator[str]:
    if not run:
        return
    yield f"training: {show_progress({**run, 'faults': 0})}; {show_cost(run)}"
    if (
        run["seconds_left"] != 0
        and is_live
        and run["step_age"] > max(5, 3 * (run["step_seconds"] or 0))
    ):
        yield f"no step for {show_seconds(run['step_age'])}"
    for name in "checkpoint", "snapshot":
        if mark := run[name]:
            yield f"last {name}: step {mark['step']:,}, {show_seconds(mark['age'])} ago"
    yield from map(show_incident, run["incidents"][-_LISTED_INCIDENTS:])


def _figures(task: dict[str, Any]) -> list[str]:
    figures = [
        f"{task['cpus']:g}",
        f"{show_bytes(task['memory_used'])} of {show_bytes(task['memory'])}",
        show_bytes(task["disk"]),
        show_seconds(task["uptime"]),
        f"{task['waiting_share']:.0%}",
        show_latency(task["call_latency"]) if task["calls"] else "-",
    ]
    return figures if task["has_reported"] or task["cpus"] else ["-"] * len(figures)


def _last_round(group: dict[str, Any]) -> Iterator[str]:
    for each in group.get("rounds", [])[-1:]:
        slowest = max(each["times"], key=each["times"].get, default=None)
        facts = f"{show_latency(each['duration'])}, {each['contributor_count']} contributors"
        facts += f", slowest {slowest} ({show_latency(each['times'][slowest])})" if slowest else ""
        yield f"round {each['number']}, {each['name']}: {each['outcome']} in {facts}"
        for site, reason in list(each["missing"].items())[:_LISTED_LINKS]:
            yield f"missing {site}: {reason}"
    if revoked := group.get("revoked"):
        yield f"revoked: {listing(revoked)}"


def _network(group: dict[str, Any]) -> Iterator[str]:
    for region in group["regions"]:
        slow = f"; on slow hosts: {listing(region['slow'])}" * bool(region["slow"])
        yield f"region {region['name'].removeprefix('region-')}: {listing(region['tasks'])}{slow}"
    for link in group["links"][:_LISTED_LINKS]:
        facts = [show_rate(link["rate"])] * bool(link["rate"]) + ["slow"] * link["slow"]
        facts += [f"relayed by {link['relay']}"] * bool(link["relay"])
        yield f"link {' - '.join(link['tasks'])}: {', '.join(facts)}"
    if (more := len(group["links"]) - _LISTED_LINKS) > 0:
        yield f"and {more} faster links, which --json lists"
    if link := group["slow_link"]:
        rates = f"{show_rate(link['rate'])}, where {show_rate(link['usual'])} is usual"
        yield f"slow link: {' - '.join(link['tasks'])} ({rates})"


def _remark(task: dict[str, Any]) -> str:
    if task["waiting_in"] is not None:
        return f"waits for {listing(task['waiting_for']) or 'data'} in {task['waiting_in']}"
    if not task["connected"]:
        return str(task["reason"] or "out of the driver's reach")
    if task["relay"]:
        return f"reaches the driver through {task['relay']}"
    if task["idle_since"]:
        return time.strftime("since %F %T", time.localtime(max(0, task["idle_since"])))
    return str(task["reason"])
