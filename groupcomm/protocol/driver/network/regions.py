"""Sorts a group's members into regions, by their labels or by the measured links."""

from collections.abc import Iterable, Sequence

from groupcomm.protocol.driver.network.link_rates import LinkRates
from groupcomm.protocol.messages import Member, Region

UNLABELLED = "unlabelled"


def has_labels(members: Iterable[Member]) -> bool:
    """Whether the user has said where the tasks are, which replaces measuring."""
    return any(member.contact.region for member in members)


def fit_regions(members: Sequence[Member], links: LinkRates) -> tuple[Region, ...]:
    """Return the regions in the order of their first ranks, or none if all links are alike."""
    labelled, slow = has_labels(members), set[str]()
    if labelled:
        places = [member.contact.region or UNLABELLED for member in members]
    else:
        homes, slow = _find_homes(dict.fromkeys(m.contact.machine for m in members), links)
        places = [homes.get(member.contact.machine, "") for member in members]
    found: dict[str, list[Member]] = {}
    for member, place in zip(members, places, strict=True):
        found.setdefault(place, []).append(member)
    regions = tuple(
        Region(
            place if labelled else f"region-{number}",
            tuple(member.name for member in inside),
            tuple(member.name for member in inside if member.contact.machine in slow),
        )
        for number, (place, inside) in enumerate(found.items(), 1)
    )
    return regions if labelled or slow or len(regions) > 1 else ()


def _find_homes(machines: Iterable[str], links: LinkRates) -> tuple[dict[str, str], set[str]]:
    """Return each machine's region, named by its first machine, and the set of slow hosts.

    A machine with only slow links is a slow host of the region that it reaches best. It becomes a
    region of its own if its links are no worse than those between regions, or if most machines are
    slow, since one region could not carry all their data.
    """
    regions, loose = links.grouped(machines)
    if not regions:
        return {}, set()
    homes: dict[str, str] = {}
    for region in regions:  # with no measured link to the outside, it joins the largest
        homes |= dict.fromkeys(
            region, (region if links.cluster_of(region[0]).outside else regions[0])[0]
        )
    nearest, between, are_few = dict[str, tuple[float, str]](), 0.0, len(loose) < len(homes)
    for pair, rate in links.among({*homes, *loose}).items():
        for near, far in (pair, pair[::-1]):
            if near not in homes and far in homes:
                nearest[near] = max(nearest.get(near, (0.0, "")), (rate, homes[far]))
            elif far in homes and homes[near] != homes[far]:
                between = max(between, rate)
    slow = set()
    for machine in loose:
        rate, home = nearest.get(machine, (0.0, regions[0][0]))
        is_alone = rate and (not are_few or 0 < between <= 2 * rate)
        homes[machine] = machine if is_alone else home
        if rate and not is_alone:
            slow.add(machine)
    return homes, slow
