"""The command `groupcomm run`, which starts one host's tasks and watches them."""

import contextlib
import hashlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from groupcomm.cli.common import (
    address_file_option,
    evict_after_option,
    heartbeat_option,
    http_option,
    job_option,
    min_tasks_option,
    publish,
    secret_option,
)
from groupcomm.config.names import check_name
from groupcomm.errors import ConfigError
from groupcomm.launch.embedded import embedded_driver, listed_driver
from groupcomm.launch.healing import HealingLauncher
from groupcomm.launch.launcher import PREEMPTED_CODE, PREEMPTION_SECONDS, Launch
from groupcomm.launch.process import finish_output, processes
from groupcomm.launch.restarting import RestartingLauncher
from groupcomm.launch.terminal import showing_warnings
from groupcomm.patching import SITE
from groupcomm.runtime.settings import EXACT, PREEMPTION_CODE, VIRTUAL_RANKS
from groupcomm.transport.addresses import parse_drivers, show_drivers


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "--tasks", type=click.IntRange(1, 4096), required=True, help="Tasks to start here."
)
@job_option
@click.option(
    "--driver",
    envvar="GROUPCOMM_DRIVER",
    show_envvar=True,
    metavar="ADDR",
    help="Join this driver, or these with commas between them, and embed none.",
)
@click.option(
    "--with-driver",
    is_flag=True,
    help="Also run this host's driver of those that --driver lists. With a list, tasks that have "
    "lost their majority wait for `groupcomm evict`, or for --evict-after.",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(0, 1_000_000),
    metavar="N",
    help="Fix the ranks, and when a task is lost start every task again, up to N times.",
)
@click.option("--respawn", is_flag=True, help="Start a lost task again while the group lives.")
@click.option(
    "--exact",
    is_flag=True,
    help="Have Training and the Trainers end with the same bits, on any tasks and through faults.",
)
@click.option(
    "--patch",
    is_flag=True,
    help="Put groupcomm's Trainers in the place of Hugging Face's and Lightning's.",
)
@click.option(
    "--virtual-ranks",
    type=click.IntRange(1, 65536),
    metavar="N",
    help="Have the Trainers train as N tasks would, however many there are.",
)
@min_tasks_option
@click.option(
    "--name-prefix",
    metavar="TEXT",
    help="Tasks are named TEXT0, TEXT1...  [default: w; with --driver, one unique to this run]",
)
@heartbeat_option
@evict_after_option
@http_option
@address_file_option
@secret_option
@click.option(
    "--preemption-code",
    type=click.IntRange(0, 255),
    default=PREEMPTED_CODE,
    envvar=PREEMPTION_CODE,
    show_envvar=True,
    metavar="N",
    help="The exit code of a task that SIGTERM retires, and of a job whose last tasks retire.",
)
@click.option(
    "--preemption-timeout",
    type=click.FloatRange(0, 86400),
    default=PREEMPTION_SECONDS,
    metavar="S",
    help="Seconds from SIGTERM until the tasks are killed.",
)
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    tasks: int,
    job: str | None,
    driver: str | None,
    with_driver: bool,
    max_restarts: int | None,
    respawn: bool,
    exact: bool,
    patch: bool,
    virtual_ranks: int | None,
    min_tasks: int | None,
    name_prefix: str | None,
    heartbeat_timeout: float,
    evict_after: float | None,
    http: str | None,
    address_file: Path | None,
    preemption_code: int,
    preemption_timeout: float,
    module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as several local tasks.

    When a task is lost, the survivors go on without it. A stock torch script cannot, so give it
    --max-restarts: every task then starts again with the same rank.
    """
    source_of = click.get_current_context().get_parameter_source
    for option in ("job", "http", "address_file", "heartbeat_timeout", "evict_after"):
        if driver and not with_driver and source_of(option) is ParameterSource.COMMANDLINE:
            flag = f"--{option.replace('_', '-')}"
            raise ConfigError(
                f"{flag} is for an embedded driver: give it to the driver at {driver}"
            )
    if with_driver and not driver:
        raise ConfigError("--with-driver needs --driver, with the addresses of the job's drivers")
    if not driver and (min_tasks or 0) > tasks:
        raise ConfigError(f"--min-tasks {min_tasks} is above -n {tasks}, and no --driver is named")
    if max_restarts is not None and respawn:
        raise ConfigError("give --max-restarts, which restarts all tasks, or --respawn, not both")
    if max_restarts is not None and (min_tasks or tasks) < tasks:
        raise ConfigError(f"--max-restarts needs every rank, and --min-tasks is below -n {tasks}")
    if name_prefix:
        check_name("--name-prefix", name_prefix)
    variables = {EXACT: "1"} if exact else {}
    if virtual_ranks:
        variables[VIRTUAL_RANKS] = str(virtual_ranks)
    if patch:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, os.getenv("PYTHONPATH")]))
    command = [*_interpreter(script, module=module), script, *args]
    start = processes(command, tasks, variables=variables)
    settings: dict[str, Any] = {"job": job, "heartbeat_timeout": heartbeat_timeout}
    settings["evict_after"] = evict_after
    with contextlib.ExitStack() as stack:
        stack.callback(finish_output)
        stack.enter_context(showing_warnings())
        chosen = driver or stack.enter_context(embedded_driver(http, **settings))
        if with_driver:
            stack.enter_context(listed_driver(parse_drivers(driver), http, **settings))
        if address_file:
            publish(show_drivers(parse_drivers(chosen)), address_file)
        plan = Launch(
            *(start, tasks, chosen, min_tasks, name_prefix, respawn),
            preemption_code=preemption_code,
            preemption_seconds=preemption_timeout,
            max_restarts=-1 if max_restarts is None else max_restarts,
            program=hashlib.sha256(ascii((os.path.basename(script), args)).encode()).hexdigest(),
            script=script if module else os.path.abspath(script),
        )
        sys.exit((HealingLauncher if max_restarts is None else RestartingLauncher)(plan).run())


def _interpreter(script: str, *, module: bool) -> list[str]:
    if module:
        return [sys.executable, "-m"]
    if not script.endswith(".py") and shutil.which(script):
        return []
    if not os.path.isfile(script):
        raise ConfigError(f"there is no script {script}")
    return [sys.executable]
