"""Describes a group's links for the status: their rates, their relays, and the slow ones."""

from typing import Any

from groupcomm.protocol.driver.group.membership import GroupMembership
from groupcomm.protocol.driver.network.link_rates import FAST, GAP, Cluster, Pair, pair_of

_LISTED_LINKS = 256


def describe_links(group: GroupMembership) -> dict[str, Any]:
    """Return `links`, with the relayed and the slowest first, and the one `slow_link`."""
    members, network = group.roster.members, group.network
    firsts = {task.machine: name for name, task in reversed(members.items())}
    is_labelled = network.has_labels()
    probed = network.links.among(firsts)
    links: dict[Pair, dict[str, Any]] = {}

    def find(one: str, other: str) -> dict[str, Any]:
        """Return a link's entry, which is named after the first task on each machine."""
        ends = sorted((firsts[one], firsts[other]), key=group.view.ranks.__getitem__)
        return links.setdefault(pair_of(one, other), {"tasks": ends, "rate": 0.0, "relay": None})

    for task in members.values():
        for reported in task.vitals.links:
            if peer := members.get(reported.peer):
                link = find(task.machine, peer.machine)
                link["rate"] = max(link["rate"], reported.rate)
                link["relay"] = reported.relay or link["relay"]
    for pair, link in links.items():
        link["rate"] = link["rate"] or network.links.expected(pair)
    for pair, rate in probed.items():
        link = find(*pair)
        link["rate"] = max(link["rate"], rate)
    # Links between two clusters share one path, so their best rate applies to all of them.
    paths: dict[frozenset[Cluster], list[dict[str, Any]]] = {}
    for pair, link in links.items():
        if len(clusters := frozenset(map(network.links.cluster_of, pair))) > 1:
            paths.setdefault(clusters, []).append(link)
    for sharing in paths.values():
        best = max(link["rate"] for link in sharing)
        for link in sharing:
            link["rate"] = best
    for link in links.values():
        link["rate"] *= not link["relay"]
    rates = sorted(min(link["rate"], FAST) for link in links.values() if link["rate"])
    usual = rates[len(rates) * 9 // 10] if rates else 0.0
    for pair, link in links.items():
        link["usual"] = max(usual, network.former.get(pair, 0.0))
        is_sure = is_labelled or bool(network.links.expected(pair))  # traffic alone may read low
        link["slow"] = is_sure and 0 < GAP * link["rate"] < link["usual"]
    slow = (link for link in links.values() if link["slow"])
    listed = sorted(links.values(), key=lambda link: (not link["relay"], link["rate"] or FAST))
    return {
        "links": listed[:_LISTED_LINKS],
        "slow_link": min(slow, key=lambda link: link["rate"], default=None),
    }
