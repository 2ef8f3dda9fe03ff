"""`groupcomm selftest`, which runs the stages and prints their table."""

import contextlib
import importlib.util
import math
import platform
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from groupcomm import __version__
from groupcomm.errors import ConfigError
from groupcomm.native import IS_COMPILED
from groupcomm.selftest import verdicts
from groupcomm.selftest.job import SelftestJob, StageFailed
from groupcomm.selftest.stages import LAUNCHES

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@click.command()
@click.option("-n", "--tasks", type=click.IntRange(1, 128), default=4, help="Tasks to start.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=180,
    metavar="S",
    help="Seconds after which a stage counts as hung.",
)
@click.option("--require-gpu", is_flag=True, help="Fail if torch finds no GPU.")
def selftest(tasks: int, timeout: float, require_gpu: bool) -> None:
    """Check that training survives kills on this machine's GPUs, or else on its CPU."""
    if tasks == 1:
        raise click.BadParameter(
            "a task must survive each kill, so give 2 or more", param_hint="-n"
        )
    if math.isnan(timeout):
        raise click.BadParameter("nan is not a number of seconds", param_hint="--timeout")
    if not importlib.util.find_spec("torch"):
        raise ConfigError(f"the selftest needs torch, which {sys.executable} cannot import")
    _row("groupcomm", f"{__version__}, {'with' if IS_COMPILED else 'without'} its C extension")
    _row("Python", platform.python_version())
    with _exiting_on_signals(), tempfile.TemporaryDirectory(prefix="groupcomm-") as folder:
        failed = list(_failed_stages(tasks, Path(folder), timeout, require_gpu=require_gpu))
    if failed:
        raise click.ClickException(f"the selftest failed in: {', '.join(failed)}")
    click.echo("\nAll is right.")


def _failed_stages(tasks: int, folder: Path, timeout: float, *, require_gpu: bool) -> Iterator[str]:
    """Run the stages, print their rows, and name those that fail. A hang or a crash ends it all."""
    for stages in LAUNCHES:
        with contextlib.closing(SelftestJob(stages, tasks, folder, timeout)) as job:
            try:
                for stage in stages:
                    record = job.await_stage(stage)
                    if stage == "start":
                        for name, text in verdicts.describe_machine(record).items():
                            _row(name, text)
                        click.echo()
                        if require_gpu and not verdicts.has_gpu(record):
                            raise StageFailed(stage, "torch finds no GPU")
                    elif stage in ("stock", "speed"):
                        kind = "DDP" if stage == "stock" else "replicated"
                        _row(stage, f"ok      {verdicts.describe_times(record, kind)}")
                    else:
                        is_right, text = verdicts.judge_training(stage, record, folder)
                        _row(stage, f"{'ok' if is_right else 'FAILED':8}{text}")
                        if not is_right:
                            yield stage
                job.await_exit()
            except StageFailed as failure:
                stage, reason = failure.args
                _row(stage, f"FAILED  {reason}")
                click.echo(job.last_output(), err=True)
                yield stage
                return


def _row(name: str, text: str) -> None:
    click.echo(f"{name:11} {text}")


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Unwind on a signal, so that the tasks and the folder go. Further signals do not stop that."""

    def unwind(number: int, _: object) -> None:
        for each in _STOPPING_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in _STOPPING_SIGNALS:
            # The launcher would inherit an ignored SIGTERM, and could then not be told to stop.
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield
