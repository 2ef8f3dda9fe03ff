"""`groupcomm run`."""

import shutil
import sys
from pathlib import Path

import click

from groupcomm.cli.common import heartbeat_option, job_option, min_tasks_option
from groupcomm.core.names import check_name
from groupcomm.errors import ConfigError
from groupcomm.launch.launcher import Launch, launch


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
    help="Join this driver, and embed none.",
)
@click.option("--respawn", is_flag=True, help="Start a lost task again while the group lives.")
@min_tasks_option
@click.option(
    "--name-prefix",
    metavar="TEXT",
    help="Tasks are named TEXT0, TEXT1...  [default: w; with --driver, one unique to this run]",
)
@heartbeat_option
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    tasks: int,
    job: str | None,
    driver: str | None,
    respawn: bool,
    min_tasks: int | None,
    name_prefix: str | None,
    heartbeat_timeout: float,
    module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as several local tasks. The survivors go on when one dies."""
    if job and driver:
        raise ConfigError(f"--job is for an embedded driver: give it to the driver at {driver}")
    if not driver and (min_tasks or 0) > tasks:
        raise ConfigError(f"--min-tasks {min_tasks} is above -n {tasks}, and no --driver is named")
    if name_prefix:
        check_name("--name-prefix", name_prefix)
    command = [*_interpreter(script, module=module), script, *args]
    sys.exit(
        launch(
            Launch(command, tasks, driver, job, heartbeat_timeout, min_tasks, name_prefix, respawn)
        )
    )


def _interpreter(script: str, *, module: bool) -> list[str]:
    if module:
        return [sys.executable, "-m"]
    if not script.endswith(".py") and shutil.which(script):
        return []
    if not Path(script).is_file():
        raise ConfigError(f"there is no script {script}")
    return [sys.executable]
