"""The `groupcomm` command."""

from importlib import import_module
from typing import Any

import click

from groupcomm.errors import GroupCommError

_WITH_OWN_MODULE = "bench", "driver", "plan", "run", "secret", "selftest", "status", "topology"
_MODULE_OF = {
    **{name: name for name in _WITH_OWN_MODULE},
    **dict.fromkeys(("evict", "retire", "revoke", "shutdown"), "admin"),
}


class _Commands(click.Group):
    """Imports only the command that is run, and shows groupcomm's errors with no traceback."""

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        # For a misspelt name, click suggests the nearest of those that have been added.
        for each in [name] if name in _MODULE_OF else _MODULE_OF:
            self.add_command(getattr(import_module(f"{__name__}.{_MODULE_OF[each]}"), each))
        return super().get_command(context, name)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except GroupCommError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="groupcomm")
def main() -> None:
    """Collectives for distributed training that go on when workers die or join."""
