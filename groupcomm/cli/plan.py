"""`groupcomm plan`, which checks a job file and works out the resources to reserve for it."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from groupcomm.cli.common import pick
from groupcomm.config.job import GroupSpec, Job, OperatorSpec
from groupcomm.config.names import listing
from groupcomm.config.units import show_bytes, show_seconds
from groupcomm.driver.job_file import load_job
from groupcomm.driver.layouts import read_layouts
from groupcomm.errors import ConfigError
from groupcomm.protocol.driver.needs import needs_of

_MIB = 1 << 20


@click.command()
@click.argument("file")
@click.option("--group", help="Show this group only.")
@click.option("--format", "style", type=click.Choice(["text", "json", "slurm"]), default="text")
def plan(file: str, group: str | None, style: str) -> None:
    """Check a job file, and say what to reserve for each task of each group."""
    job = load_job(file)
    read_layouts(job)
    groups = pick("group", group, dict(job.groups or {"default": GroupSpec()}))
    plans = {name: _plan(job, name, spec) for name, spec in groups.items()}
    for warning in _warnings(job):
        click.echo(f"Warning: {warning}", err=True)
    if style == "json":
        click.echo(json.dumps({"groups": plans}, indent=1))
    elif style == "text":
        click.echo("\n\n".join(_text(name, details) for name, details in plans.items()))
    elif len(plans) > 1:
        raise ConfigError(f"Slurm options are for one group: choose {listing(plans)} with --group")
    else:
        click.echo(_slurm(*plans.values()))


def _warnings(job: Job) -> Iterator[str]:
    """Yield the settings that a driver would accept, but that are probably mistakes."""
    if unused := job.steps.keys() - {step for g in job.groups.values() for step in g.steps}:
        yield f"no group lists {listing(sorted(unused))} in its steps, so that is not counted"
    for name, group in job.groups.items():
        roots = sorted({operator.root for operator in group.operators.values()})
        if group.min_tasks and group.min_tasks < len(roots):
            yield f"group {name!r} starts with too few tasks for its roots, {listing(roots)}"
        for key, operator in group.operators.items():
            if operator.fanout != OperatorSpec.fanout and operator.topology != "tree":
                yield f"operator {key!r} has a fanout, which needs topology = 'tree'"


def _plan(job: Job, name: str, spec: GroupSpec) -> dict[str, Any]:
    operators = {
        key: f"{operator.kind}, {operator.topology}, root {operator.root}"
        for key, operator in spec.operators.items()
    }
    needs = asdict(needs_of(job, name))
    return {"tasks": spec.min_tasks or 0, **needs, "steps": spec.steps, "operators": operators}


def _text(name: str, plan: dict[str, Any]) -> str:
    rows = {
        "tasks": plan["tasks"],
        "steps": ", ".join(plan["steps"]),
        "CPUs": plan["cpus"] and f"{plan['cpus']:g} a task",
        "memory": plan["memory"] and f"{show_bytes(plan['memory'])} a task",
        "disk": plan["disk"] and f"{show_bytes(plan['disk'])} a task",
        "time": plan["seconds"] and show_seconds(plan["seconds"]),
    }
    lines = [f"  {key:8}{value or 'unstated'}" for key, value in rows.items()]
    lines += [f"  operator {key}: {text}" for key, text in plan["operators"].items()]
    return "\n".join([f"group {name}", *lines])


def _slurm(plan: dict[str, Any]) -> str:
    cpus, (hours, minutes) = math.ceil(plan["cpus"]), divmod(math.ceil(plan["seconds"] / 60), 60)
    options = {
        f"--ntasks={plan['tasks']}": plan["tasks"],
        f"--cpus-per-task={cpus}": cpus,
        # --mem is for a node, however many tasks it gets.
        f"--mem-per-cpu={math.ceil(plan['memory'] / _MIB / (cpus or 1))}M": plan["memory"],
        f"--tmp={math.ceil(plan['disk'] / _MIB)}M": plan["disk"],
        f"--time={hours:02}:{minutes:02}:00": plan["seconds"],
    }
    return " ".join(option for option, stated in options.items() if stated)
