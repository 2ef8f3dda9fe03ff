"""`groupcomm topology`, which shows, exports and compares the operators' topologies."""

import json

import click

from groupcomm.cli import graphs
from groupcomm.cli.common import command, driver_option, pick
from groupcomm.config.names import listing
from groupcomm.errors import ConfigError

_VERSION = click.IntRange(1, 2**63)


@click.command()
@driver_option
@click.option("--group", help="The group.  [default: the only one, or `default`]")
@click.option("--operator", help="Show this operator only.")
@click.option("--format", "style", type=click.Choice(["tree", "json", "dot"]), default="tree")
@click.option("--version", type=_VERSION, metavar="N", help="A recent one.  [default: the current]")
@click.option("--diff", type=_VERSION, metavar="N", help="Show what has changed since version N.")
@click.option("--details", is_flag=True, help="Add each task's incarnation, host and resources.")
def topology(
    driver: str,
    group: str | None,
    operator: str | None,
    style: str,
    version: int | None,
    diff: int | None,
    details: bool,
) -> None:
    """Show the configured operators' topologies, and the plan that is fitted to the network."""
    if diff and style == "dot":
        raise click.UsageError("--diff has the formats tree and json")
    now = command(driver, "topology", group or "", version=version or 0)
    operators: list[str | None] = [*pick("operator", operator, now["operators"])] or [None]
    if style == "json" and len(operators) > 1:
        raise ConfigError(
            f"JSON holds one topology: choose {listing(now['operators'])} with --operator"
        )
    if now["regions"] and not operator and style != "json" and None not in operators:
        operators.append(None)
    shown = [graphs.node_link(now, name, details=details or bool(diff)) for name in operators]
    draw = graphs.as_dot if style == "dot" else graphs.as_tree
    if diff:
        then = command(driver, "topology", now["group"], version=diff)
        for name in filter(None, operators):
            pick(f"operator in version {diff} named", name, then["operators"])
        earlier = (graphs.node_link(then, name, details=True) for name in operators)
        shown = list(map(graphs.difference, earlier, shown))
    for index, each in enumerate(shown):
        text = graphs.difference_as_text if diff else draw
        click.echo(
            "\n" * bool(index) + (json.dumps(each, indent=1) if style == "json" else text(each))
        )
