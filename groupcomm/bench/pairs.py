"""`groupcomm bench --pairs`: the latency and the rate of each link, measured one at a time."""

import itertools
import statistics
import time
from typing import Any

import numpy as np

from groupcomm.config.units import show_latency, show_rate
from groupcomm.group import Group
from groupcomm.runtime.vitals import identify_machine

_ROUND_TRIPS = 9
_FIRST_BYTES, _MOST_BYTES = 64 << 10, 128 << 20


def run_pairs(group: Group, seconds: float, *, prints: bool) -> list[dict[str, Any]]:
    """Measure between each machine's first tasks or, on one machine, between all tasks."""
    machines = group.allgather(identify_machine())
    ranks = sorted(map(machines.index, set(machines))) if len(set(machines)) > 1 else None
    names, results = group.members, []
    line = "{0:>{width}} {1:>{width}} {2:>12} {3:>12}"
    width = max(4, *map(len, names))
    if prints:
        print(line.format("from", "to", "round trip", "rate", width=width))
    for source, target in itertools.permutations(ranks or range(group.size), 2):
        found = _send(group, target, seconds) if group.rank == source else None
        while group.rank == target and group.recv(source) is not None:
            group.send(True, source)
        trip, rate = group.broadcast(found, root=source)
        pair = names[source], names[target]
        results.append(
            {"from": pair[0], "to": pair[1], "round_trip_us": trip * 1e6, "bytes_per_s": rate}
        )
        if prints:
            print(line.format(*pair, show_latency(trip), show_rate(rate), width=width), flush=True)
    return results


def _send(group: Group, target: int, seconds: float) -> tuple[float, float]:
    """Return the round trip, and the rate of the first message that lasts about `seconds`."""

    def timed(nbytes: int) -> float:
        data = np.ones(nbytes, np.uint8)
        started = time.perf_counter()
        group.send(data, target)
        group.recv(target)
        return time.perf_counter() - started

    trip, nbytes = statistics.median(timed(1) for _ in range(_ROUND_TRIPS)), _FIRST_BYTES
    while (taken := timed(nbytes)) < max(seconds, 10 * trip) and nbytes < _MOST_BYTES:
        nbytes *= 2
    group.send(None, target)
    return trip, nbytes / taken
