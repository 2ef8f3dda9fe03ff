"""The `groupcomm` command."""

from typing import Any

import click

from groupcomm.cli import admin, bench, driver, plan, run, secret, selftest, status, topology
from groupcomm.errors import GroupCommError


class _Commands(click.Group):
    """Shows groupcomm's own errors as one line, with no traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except GroupCommError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        run.run,
        driver.driver,
        status.status,
        topology.topology,
        plan.plan,
        secret.secret,
        bench.bench,
        selftest.selftest,
        admin.retire,
        admin.evict,
        admin.revoke,
        admin.shutdown,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="groupcomm")
def main() -> None:
    """Collectives for distributed training that go on when workers die or join."""
