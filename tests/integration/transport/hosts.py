"""Runs tasks on the hosts of `tests.namespaces`."""

import contextlib
import ctypes
import json
import subprocess

import numpy as np
import pytest

from groupcomm import DriverUnavailable, Evicted
from tests import namespaces
from tests.cluster import COMMAND, hear, tell

needs_namespaces = pytest.mark.skipif(
    not namespaces.available(), reason="needs root, ip, tc and nft"
)
CLONE_NEWNET = 0x40000000
EVERYONE = [(4, ("w0", "w1", "w2", "w3"))] * 4


@contextlib.contextmanager
def network(cluster, heartbeat, *arguments, flags=("--insecure",), **settings):
    with namespaces.Hosts(*arguments, **settings) as hosts:
        cluster.address = f"{namespaces.DRIVER_HOST}:7570"
        cluster.start_daemon("--heartbeat-timeout", heartbeat, *flags, prefix=hosts.prefix("hub"))
        yield hosts


def enter(name):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


def start(cluster, hosts, work, places=(0, 1, 2, 3), **arguments):
    return [
        cluster.spawn(
            f"w{i}",
            work,
            before=lambda name=hosts.names[place]: enter(name),
            min_tasks=len(places),
            **arguments,
        )
        for i, place in enumerate(places)
    ]


def count_on_request(group):
    while timeout := hear():
        try:
            tell((group.allreduce(np.ones(50_000), timeout=timeout)[0], group.members))
        except (DriverUnavailable, Evicted) as error:
            return tell(type(error))
    return None


def count(workers, timeouts=(60,) * 4):
    for worker, timeout in zip(workers, timeouts, strict=False):
        worker.say(timeout)
    return [worker.event() for worker in workers]


def ask(cluster, hosts, *words):
    command = [*hosts.prefix("hub"), *COMMAND, *words, "--driver", cluster.address]
    return subprocess.check_output(command, text=True)


def status(cluster, hosts, *flags):
    return json.loads(ask(cluster, hosts, "status", "--json", *flags))["groups"]["default"]
