"""`groupcomm secret`, which makes a job's secret, a group's, a site's, or the page's password."""

import os
from pathlib import Path

import click

from groupcomm.cli.common import make_room_for, secret_option
from groupcomm.config.names import check_name
from groupcomm.errors import ConfigError
from groupcomm.transport.keys import Keys, new_secret


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--group", metavar="NAME", help="From the job's secret, one for this group alone.")
@click.option("--site", metavar="NAME", help="One that lets only this name serve in that group.")
@click.option("--page", is_flag=True, help="From the job's secret, the page's password.")
@secret_option
def secret(file: Path | None, group: str | None, site: str | None, page: bool) -> None:
    """Make a secret, and print it or write it to a new FILE that only you can read."""
    text = new_secret()
    if site is not None and group is None:
        raise click.UsageError("--site needs --group, such as --group default")
    if group is not None and page:
        raise click.UsageError("give --group or --page, not both")
    if group is None and not page and click.get_current_context().meta.get("--secret-file"):
        raise click.UsageError("--secret-file goes with --group or --page")
    if group is not None or page:
        if not (keys := Keys.read()):
            raise ConfigError("this needs the job's secret: set GROUPCOMM_SECRET or --secret-file")
        if site is not None:
            text = keys.site_secret(check_name("--group", group), check_name("--site", site))
        else:
            text = keys.page_password if page else keys.group_secret(check_name("--group", group))
    if file is None:
        click.echo(text)
        return
    make_room_for(file)
    try:
        with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as new:
            new.write(f"{text}\n")
    except OSError as error:
        raise ConfigError(f"cannot write a secret to {file}: {error.strerror}") from error
