"""Formats a topology as node-link JSON, as text or as DOT, and compares two versions of it."""

from typing import Any

from groupcomm.algorithms import regional
from groupcomm.config.units import show_bytes
from groupcomm.protocol.topology import EXPORT_FORMAT

Graph = dict[str, Any]


def node_link(group: dict[str, Any], operator: str | None, *, details: bool) -> Graph:
    """Return an operator's topology as NetworkX's node-link JSON, or with None the fitted one."""
    spec = dict(group["operators"][operator]) if operator else {"tasks": _fitted(group)}
    tasks = spec.pop("tasks")
    if group["regions"]:
        spec["regions"] = group["regions"]
    ranks = {task: rank for rank, task in enumerate(group["members"])}
    return {
        "directed": True,
        "multigraph": False,
        "graph": {
            "format": EXPORT_FORMAT,
            "group": group["group"],
            "version": group["version"],
            "operator": operator,
            **spec,
        },
        "nodes": [
            {"id": task, "rank": ranks[task], "role": tasks[task]["role"]}
            | (group["tasks"][task] if details else {})
            for task in tasks
        ],
        "edges": [
            {"source": task, "target": child} for task in tasks for child in tasks[task]["children"]
        ],
    }


def _fitted(group: dict[str, Any]) -> dict[str, Any]:
    """Return each member's role and children, as a large broadcast from rank 0 would have them."""
    names = group["members"]
    tasks: dict[str, Any] = {task: {"role": "member", "children": []} for task in names}
    ranks, regions = {task: rank for rank, task in enumerate(names)}, []

    def by_host(wanted: set[str]) -> tuple[regional.Host, ...]:
        hosts = (tuple(ranks[task] for task in host if task in wanted) for host in group["hosts"])
        return tuple(sorted(filter(None, hosts)))

    for each in group["regions"]:
        slow = set(each["slow"])
        regions.append(regional.RegionHosts(by_host(set(each["tasks"]) - slow), by_host(slow)))
        for task in each["tasks"]:
            tasks[task]["role"] = f"{'slow host' if task in slow else 'member'} of {each['name']}"
    if fitted := regional.among(regions, range(len(names))):
        for region in fitted if len(fitted) > 1 else ():
            gateway = tasks[names[region.hosts[0][0]]]
            gateway["role"] = gateway["role"].replace("member", "gateway", 1)
        for rank, below in regional.tree(fitted, 0, regional.CHAIN_BYTES).children.items():
            tasks[names[rank]]["children"] = [names[child] for child in below]
    return tasks


def as_tree(graph: Graph) -> str:
    """Draw the graph as an indented tree."""
    about = graph["graph"]
    roles = {n["id"]: f"{n['role']}; {_details(n)}".removesuffix("; ") for n in graph["nodes"]}
    children: dict[str, list[str]] = {task: [] for task in roles}
    for edge in graph["edges"]:
        children[edge["source"]].append(edge["target"])
    title = f"group {about['group']} has no configured operators"
    if "regions" in about:
        title = f"group {about['group']}: the plan that is fitted to its network"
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


def as_dot(graph: Graph) -> str:
    """Write the graph in Graphviz's DOT language."""
    about = graph["graph"]  # names hold no quotes or backslashes
    lines = [f'digraph "{about["operator"] or about["group"]}" {{']
    for node in graph["nodes"]:
        label = f' [label="{node["id"]}\\n{_details(node)}"]' * bool(_details(node))
        lines.append(f'  "{node["id"]}"{label};')
    lines += [f'  "{edge["source"]}" -> "{edge["target"]}";' for edge in graph["edges"]]
    return "\n".join([*lines, "}"])


def _details(node: dict[str, Any]) -> str:
    if "incarnation" not in node:
        return ""
    host = "".join(c for c in node["hostname"] or node["host"] if c.isalnum() or c in ".:-_")
    text = f"incarnation {node['incarnation']} on {host}"
    sizes = f"{show_bytes(node['memory'])} of memory, {show_bytes(node['disk'])} of disk"
    return f"{text}, {node['cpus']:g} CPUs, {sizes}" if node["cpus"] else text


def difference(old: Graph, new: Graph) -> dict[str, Any]:
    """Return the tasks that left, joined or moved between two graphs, which must have details.

    A task that came back under the same name has both left and joined.
    """
    before, after = ({(n["id"], n["incarnation"]): n["id"] for n in g["nodes"]} for g in (old, new))
    was, now = ({e["target"]: e["source"] for e in graph["edges"]} for graph in (old, new))
    stayed = [task for key, task in after.items() if key in before]
    return {
        "group": new["graph"]["group"],
        "operator": new["graph"]["operator"],
        "from": old["graph"]["version"],
        "to": new["graph"]["version"],
        "left": [task for key, task in before.items() if key not in after],
        "joined": [
            {"task": task, "parent": now.get(task)}
            for key, task in after.items()
            if key not in before
        ],
        "moved": [
            {"task": task, "from": was.get(task), "to": now.get(task)}
            for task in stayed
            if was.get(task) != now.get(task)
        ],
    }


def difference_as_text(changes: dict[str, Any]) -> str:
    """Write the result of `difference` with one line for each task."""
    lines = [f"- {task} left" for task in changes["left"]]
    lines += [
        f"+ {each['task']} joined" + f", below {each['parent']}" * bool(each["parent"])
        for each in changes["joined"]
    ]
    lines += [
        f"~ {each['task']} moved from below {each['from'] or 'nobody'} to {each['to'] or 'nobody'}"
        for each in changes["moved"]
    ]
    title = (
        f"{changes['operator'] or changes['group']}: version {changes['from']} to {changes['to']}"
    )
    return "\n".join([title, *(lines or ["no change"])])
