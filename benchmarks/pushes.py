"""A push of 200 MB to readers on hosts of their own, with links of 400 Mbit/s."""

import signal
import statistics
import time
import zlib
from functools import partial
from subprocess import DEVNULL

import numpy as np

from benchmarks.tables import figure, table
from groupcomm import rounds
from tests import namespaces
from tests.cluster import hear, own_cluster, tell
from tests.integration.transport.hosts import enter

NBYTES, READERS, RATE, REPEATS = 200_000_000, 8, "400mbit", 3


def train(coordinator):
    weights = np.random.default_rng(0).integers(0, 2**62, NBYTES // 8)
    while targets := hear():
        weights[0] += 1
        checksum, started = zlib.crc32(weights), time.monotonic()
        coordinator.round("weights", weights, targets=targets, min_responses=0)
        tell((started, time.monotonic() - started, checksum))


def read(site):
    for request in site:
        value, arrived = request.value, time.monotonic()
        tell(arrived), hear()  # checking it now would take a core from those that still receive
        tell(zlib.crc32(value))
        del request, value


def push(trainer, readers, awaited):
    """Seconds until the last of the awaited has it, and until `round` returned."""
    trainer.say([f"r{index}" for index in readers])
    started, blocked, checksum = trainer.event()
    last = max([reader.event() for reader in awaited])
    for reader in awaited:
        reader.say()
        assert reader.event() == checksum
    return last - started, blocked


def measure(forward):
    with (
        own_cluster() as cluster,
        namespaces.Hosts(READERS + 1, RATE) as hosts,
    ):
        cluster.address = f"{namespaces.DRIVER_HOST}:7570"
        flags = "--insecure", "--heartbeat-timeout", 600
        cluster.start_daemon(*flags, prefix=hosts.prefix("hub"), stderr=DEVNULL)

        def spawn(name, host, work, join, **more):
            before = partial(enter, hosts.names[host])
            return cluster.spawn(name, work, before=before, join=join, **more)

        trainer = spawn("trainer", READERS, train, rounds.coordinate, min_tasks=READERS + 1)
        readers = [spawn(f"r{i}", i, read, rounds.serve, forward=forward) for i in range(READERS)]

        def repeat(targets, awaited, count=REPEATS):
            return [push(trainer, targets, awaited) for _ in range(count)]

        everyone, others = range(READERS), readers[:3] + readers[4:]
        if not forward:
            yield "one reader", repeat([0], readers[:1])
            yield "eight readers", repeat(everyone, readers, 1)
            return
        yield "eight that forward", repeat(everyone, readers)
        hosts.limit(3, "40mbit")
        yield "the same, but for one on a link of 40 Mbit/s", repeat(everyone, others)
        readers[3].signal(signal.SIGSTOP)
        yield "the same, but for one that is frozen", repeat(everyone, others)


def main():
    found = dict([*measure(forward=False), *measure(forward=True)])
    one = statistics.median(seconds for seconds, _ in found["one reader"])
    rows = []
    for label, trials in found.items():
        seconds, blocked = zip(*trials, strict=True)
        middle = statistics.median(seconds)
        spread = f"{figure(middle)} ({figure(min(seconds))}-{figure(max(seconds))})"
        rows.append([label, spread, f"{middle / one:.2f}", figure(statistics.median(blocked))])
    headings = ["to", "the last has it, s", "over one transfer", "round returns, s"]
    table("A push of 200 MB", headings, rows)


if __name__ == "__main__":
    main()
