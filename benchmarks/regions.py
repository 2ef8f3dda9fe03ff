"""Collectives on uneven networks, with no labels, beside Gloo and Open MPI on the same links."""

import random
import statistics
import sys
import time

from benchmarks.tables import cell, figure, table
from benchmarks.teams import Team, race
from tests import namespaces
from tests.cluster import own_cluster
from tests.integration.transport import hosts as tasks
from tests.survey import MadeUpNetwork

NBYTES, HOSTS, FAST, SLOW = 8 << 20, 6, "400mbit", "40mbit"
POSSIBLE = NBYTES * 8 / 40e6  # seconds, for one copy over the slow link


def compare(label, hosts, collectives, places=range(HOSTS), rejoining=()):
    """Peers that cannot take a task back start with the ranks that ours have after the rejoins."""
    after = [place for place in places if place not in rejoining] + list(rejoining)
    with (
        Team("groupcomm", HOSTS, hosts=hosts, places=places) as ours,
        Team("Gloo", HOSTS, hosts=hosts, places=after) as gloo,
        Team("Open MPI", HOSTS, hosts=hosts, places=after) as mpi,
    ):
        for place in rejoining:
            ours.order(("rejoin", f"w{places.index(place)}"))
        for collective in collectives:
            found = race({"ours": ours, "Gloo": gloo, "MPI": mpi}, collective, NBYTES, batches=3)
            seconds = [{key: us / 1e6 for key, us in times.items()} for times in found.values()]
            yield (
                f"{label}, {collective}",
                *map(cell, seconds),
                f"{seconds[0]['median'] / POSSIBLE:.2f}",
            )


def uneven_links():
    with namespaces.Hosts(HOSTS, FAST, regions=2, between=SLOW) as hosts:
        yield from compare("two regions, names interleaved", hosts, ["allreduce", "broadcast"])
        label = "two regions, named in order, after two rejoins"
        yield from compare(label, hosts, ["allreduce"], [0, 2, 4, 1, 3, 5], rejoining=[2, 3])
    with namespaces.Hosts(HOSTS, FAST) as hosts:
        hosts.limit(3, SLOW)
        yield from compare("one slow host", hosts, ["allreduce"])


def pauses(trials=3):
    """Seconds until a call of 400 KB returns on all of four tasks, with a timeout of 10 s."""

    def broken_link(hosts, workers):
        hosts.cut([0], [1])
        for worker in workers:
            worker.say(60)

    def outage(hosts, workers):
        hosts.cut([2], ["hub", 0, 1, 3])
        for worker in workers:
            worker.say(60)
        time.sleep(random.uniform(7.5, 8.5))
        hosts.mend()

    for label, fault in (("a link breaks", broken_link), ("an outage of 8 s ends", outage)):
        seconds = []
        for _ in range(trials):
            with (
                own_cluster() as cluster,
                tasks.network(
                    cluster, 10, 4, flags=("--insecure", "--log-level", "warning")
                ) as hosts,
            ):
                workers = tasks.start(cluster, hosts, tasks.count_on_request)
                tasks.count(workers)
                fault(hosts, workers)
                started = time.monotonic()
                assert [worker.event() for worker in workers] == tasks.EVERYONE
                seconds.append(time.monotonic() - started)
        yield (
            label,
            cell(
                {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds)}
            ),
        )


def planning():
    """The time is all of the driver's state machine, from the first hello to the welcome."""
    places = random.Random(0).choices(range(10), k=1000)
    network = MadeUpNetwork(lambda one, other: 50e6 if places[one] == places[other] else 5e6)
    started = time.perf_counter()
    network.join(range(len(places)))
    seconds = time.perf_counter() - started
    return (
        len(network.regions()[0]),
        f"{network.probes:,.0f}",
        round(network.rounds),
        figure(seconds),
    )


if __name__ == "__main__":
    headings = "regions found", "probes", "rounds", "the driver's time, s"
    table("1,000 made-up hosts in 10 regions", headings, [planning()])
    if not namespaces.available():
        sys.exit("The rest needs root, ip, tc and nft.")
    headings = "6 hosts, 8 MiB", "groupcomm", "Gloo", "Open MPI", "over what is possible"
    table(f"Seconds, where {POSSIBLE:.2f} is possible", headings, uneven_links())
    table("The pause", ("after", "s"), pauses())
