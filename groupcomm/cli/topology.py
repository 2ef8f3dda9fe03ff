"""`groupcomm topology`."""

import json
from typing import Any

import click

from groupcomm.cli.common import command, driver_option, pick
from groupcomm.core.names import listing
from groupcomm.errors import ConfigError

EXPORT_FORMAT = 1


@click.command()
@driver_option
@click.option("--group", help="The group.  [default: the only one, or `default`]")
@click.option("--operator", help="Show this operator only.")
@click.option("--format", "style", type=click.Choice(["tree", "json", "dot"]), default="tree")
def topology(driver: str, group: str | None, operator: str | None, style: str) -> None:
    """Show the configured operators' topologies."""
    groups = command(driver, "status")["groups"]
    name = group or (next(iter(groups)) if len(groups) == 1 else "default")
    details = pick("group", name, groups)[name]
    graphs = [
        node_link(name, details, op) for op in pick("operator", operator, details["operators"])
    ]
    graphs = graphs or [node_link(name, details, None)]
    if style == "json" and len(graphs) > 1:
        raise ConfigError(
            f"JSON holds one topology: choose {listing(details['operators'])} with --operator"
        )
    draw = {"tree": _tree, "dot": _dot, "json": lambda graph: json.dumps(graph, indent=1)}[style]
    click.echo("\n\n".join(map(draw, graphs)))


def node_link(name: str, group: dict[str, Any], operator: str | None) -> dict[str, Any]:
    """With no operator, just the members."""
    spec = dict(group["operators"][operator]) if operator else {}
    tasks = spec.pop(
        "tasks", {task: {"role": "member", "children": []} for task in group["members"]}
    )
    ranks = {task: rank for rank, task in enumerate(group["members"])}
    return {
        "directed": True,
        "multigraph": False,
        "graph": {
            "format": EXPORT_FORMAT,
            "group": name,
            "version": group["version"],
            "operator": operator,
            **spec,
        },
        "nodes": [{"id": task, "rank": ranks[task], "role": tasks[task]["role"]} for task in tasks],
        "edges": [
            {"source": task, "target": child} for task in tasks for child in tasks[task]["children"]
        ],
    }


def _tree(graph: dict[str, Any]) -> str:
    about, roles = graph["graph"], {node["id"]: node["role"] for node in graph["nodes"]}
    children: dict[str, list[str]] = {task: [] for task in roles}
    for edge in graph["edges"]:
        children[edge["source"]].append(edge["target"])
    title = f"group {about['group']} has no configured operators"
    if about["operator"]:
        title = (
            f"{about['operator']}: {about['kind']}, {about['topology']}, root {about['root']}"
            + " (absent)" * (about["root"] not in roles)
        )
    lines = [f"{title}, version {about['version']}"]
    below = {edge["target"] for edge in graph["edges"]}
    stack = [(task, "", "") for task in reversed(roles) if task not in below]
    while stack:
        task, branch, indent = stack.pop()
        lines.append(f"{branch}{task} ({roles[task]})")
        for index, child in enumerate(reversed(children[task])):
            stack.append(
                (
                    child,
                    indent + ("|-- " if index else "`-- "),
                    indent + ("|   " if index else "    "),
                )
            )
    return "\n".join(lines)


def _dot(graph: dict[str, Any]) -> str:
    about = graph["graph"]  # names hold no quotes or backslashes
    lines = [f'digraph "{about["operator"] or about["group"]}" {{']
    lines += [f'  "{node["id"]}";' for node in graph["nodes"]]
    lines += [f'  "{edge["source"]}" -> "{edge["target"]}";' for edge in graph["edges"]]
    return "\n".join([*lines, "}"])
