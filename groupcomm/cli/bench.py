"""`groupcomm bench`, which starts tasks that time the collectives."""

import contextlib
import json
import sys
from pathlib import Path

import click

from groupcomm.bench.workloads import BUS_FACTORS
from groupcomm.cli.common import command, make_room_for, min_tasks_option, secret_option
from groupcomm.config.names import check_name
from groupcomm.config.units import read_bytes
from groupcomm.errors import ArgumentError
from groupcomm.launch.embedded import embedded_driver
from groupcomm.launch.healing import HealingLauncher
from groupcomm.launch.launcher import Launch
from groupcomm.launch.process import processes
from groupcomm.runtime.settings import PREEMPTION_CODE


def _read_bytes(_: click.Context, __: click.Parameter, text: str) -> int:
    with contextlib.suppress(ArgumentError):
        if size := read_bytes("a size", text):
            return size
    raise click.BadParameter(f"{text!r} is not a size such as 8, 64K or 128MiB")


@click.command()
@click.option("-n", "--tasks", type=click.IntRange(1, 4096), default=2, help="Tasks to start here.")
@click.option(
    "--driver",
    envvar="GROUPCOMM_DRIVER",
    show_envvar=True,
    metavar="ADDR",
    help="Join this driver, to measure across hosts.",
)
@min_tasks_option
@secret_option
@click.option("--group", default="bench", help="The group that the tasks form.")
@click.option(
    "-c",
    "--collective",
    "collectives",
    type=click.Choice([*BUS_FACTORS, "all"]),
    multiple=True,
    default=["allreduce"],
    help="May be given several times.",
)
@click.option("--pairs", is_flag=True, help="Measure each link by itself, and no collective.")
@click.option("-b", "--min-bytes", default="8", callback=_read_bytes, metavar="SIZE")
@click.option("-e", "--max-bytes", default="128MiB", callback=_read_bytes, metavar="SIZE")
@click.option(
    "-f", "--factor", type=click.IntRange(min=2), default=4, help="From one size to the next."
)
@click.option(
    "--dtype",
    type=click.Choice(["float16", "float32", "float64", "int32", "int64"]),
    default="float32",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    default=0.25,
    help="Time to spend on each size.",
)
@click.option(
    "--transport", type=click.Choice(["auto", "tcp"]), envvar="GROUPCOMM_TRANSPORT", default="auto"
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the results here too.",
)
def bench(
    tasks: int,
    driver: str | None,
    min_tasks: int | None,
    group: str,
    collectives: tuple[str, ...],
    pairs: bool,
    min_bytes: int,
    max_bytes: int,
    factor: int,
    dtype: str,
    seconds: float,
    transport: str,
    json_file: Path | None,
) -> None:
    """Measure latency and bandwidth by size, and check the results."""
    if min_bytes > max_bytes:
        raise click.UsageError(f"--min-bytes ({min_bytes}) is above --max-bytes ({max_bytes})")
    check_name("--group", group)
    if driver:
        command(driver, "status")
    if json_file:
        make_room_for(json_file)
    sizes = [size for power in range(64) if (size := min_bytes * factor**power) <= max_bytes]
    plan = {
        "group": group,
        "collectives": list(BUS_FACTORS) if "all" in collectives else collectives,
        "pairs": pairs,
        "sizes": sizes,
        "dtype": dtype,
        "seconds": seconds,
        "json": json_file and str(json_file),
    }
    task = [sys.executable, "-m", "groupcomm.bench.task", json.dumps(plan)]
    # SIGTERM should end a measurement at once.
    settings = {"GROUPCOMM_TRANSPORT": transport, PREEMPTION_CODE: ""}
    with contextlib.nullcontext(driver) if driver else embedded_driver() as chosen:
        start = processes(task, tasks, prefixed=False)
        launch = Launch(start, tasks, chosen, min_tasks, environment=settings, program=group)
        sys.exit(HealingLauncher(launch).run())
