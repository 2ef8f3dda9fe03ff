"""Several hosts, as network namespaces: partitions, broken links and separate containers."""

import ctypes
import subprocess

import numpy as np
import pytest

from groupcomm import CollectiveTimeout, ConfigError, DriverUnavailable, Evicted
from groupcomm.transport.addresses import Address, own_hosts
from tests import namespaces
from tests.cluster import COMMAND, caught, hear, until
from tests.integration.transport.hosts import (
    EVERYONE,
    count,
    count_on_request,
    enter,
    needs_namespaces,
    network,
    start,
    status,
)

pytestmark = needs_namespaces
CLONE_NEWNS = 0x20000


@pytest.fixture
def hosts(cluster):
    with network(cluster, 1.5, 4) as hosts:
        yield hosts


@pytest.mark.parametrize("near", [1, 2, 3])
def test_of_a_partitions_two_sides_only_the_drivers_goes_on(cluster, hosts, near):
    workers = start(cluster, hosts, count_on_request)
    assert count(workers) == EVERYONE
    hosts.cut(["hub", *range(near)], range(near, 4))
    outcomes = count(workers, [60] * near + [5] * 4)
    assert outcomes[:near] == [(near, EVERYONE[0][1][:near])] * near
    assert outcomes[near:] == [DriverUnavailable] * (4 - near)


def test_a_task_that_was_cut_off_learns_of_its_eviction(cluster, hosts):
    workers = start(cluster, hosts, count_on_request)
    assert count(workers) == EVERYONE
    hosts.cut(["hub", 0, 1, 2], [3])
    assert count(workers[:3])[0][0] == 3
    hosts.mend()
    assert count(workers[3:]) == [Evicted]


def test_a_driver_that_is_cut_off_removes_nobody_and_founds_no_rival(cluster, hosts):
    workers = start(cluster, hosts, count_on_request)
    assert count(workers) == EVERYONE
    hosts.cut(["hub"], range(4))
    until(lambda: not any(task["connected"] for task in status(cluster, hosts)["tasks"].values()))
    cluster.spawn("rival", hear, before=lambda name=hosts.names["hub"]: enter(name))
    until(lambda: "rival" in status(cluster, hosts)["tasks"])
    assert count(workers) == EVERYONE
    hosts.mend()
    until(lambda: not status(cluster, hosts)["repairing"])
    assert count(workers) == EVERYONE
    assert status(cluster, hosts)["tasks"]["rival"]["state"] == "waiting"


def test_a_task_that_no_other_can_reach_is_evicted(cluster, hosts):
    workers = start(cluster, hosts, count_on_request)
    assert count(workers) == EVERYONE
    hosts.cut([1], [0, 2, 3])
    assert count(workers) == [
        Evicted if rank == 1 else (3, ("w0", "w2", "w3")) for rank in range(4)
    ]
    evicted = status(cluster, hosts)["tasks"]["w1"]
    assert "failed twice" in evicted["reason"] and not evicted["by_operator"]


def test_a_hosts_data_crosses_its_link_once(cluster, hosts):
    def work(group):
        assert (group.allreduce(np.ones(1_000_000)) == 4).all()
        stats = group.stats()
        return sum(n for peer, n in stats.bytes_sent.items() if stats.transports[peer] == "tcp")

    assert [w.result() for w in start(cluster, hosts, work, (0, 1, 0, 1))] == [8e6, 8e6, 0, 0]


def own_dev_shm(size):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm"], check=True)


def test_containers_with_one_host_name_and_separate_dev_shm_use_tcp(cluster):
    def work(group):
        return group.allreduce(1), set(group.stats().transports.values())

    assert cluster.run(2, work, before=lambda: own_dev_shm("64m")) == [(2, {"tcp"})] * 2


def test_a_full_dev_shm_does_no_harm(tmp_path):
    script = tmp_path / "sum.py"
    script.write_text(
        "import groupcomm, numpy\nwith groupcomm.join() as g:\n"
        "    print(g.allreduce(numpy.ones(20_000_000)).min(), g.stats().transports)"
    )
    shell = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && fallocate -l 1M /dev/shm/full && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", shell, "sh", *COMMAND, "run", "-n", "2", script]
    assert "[w0] 2.0 {'w1': 'shm'}" in subprocess.check_output(command, text=True)


def test_on_hosts_with_several_interfaces_and_only_ipv6_the_way_to_the_driver_is_taken(cluster):
    def work(group):
        return group.allreduce(1), group.stats().transports

    with namespaces.Hosts(2) as hosts:
        for host, device, number in (("hub", "hub0", 100), (0, "eth0", 1), (1, "eth0", 2)):
            hosts.run(host, f"ip -4 address flush dev {device}")
            hosts.run(host, f"ip address add fd77::{number}/64 dev {device} nodad")
            hosts.run(host, "ip link add name decoy up type bridge")
            hosts.run(host, "ip address add fd66::1/64 dev decoy nodad")
        cluster.address = "[fd77::100]:7570"
        cluster.start_daemon("--insecure", prefix=hosts.prefix("hub"))
        workers = start(cluster, hosts, work, places=(0, 1))
        assert [worker.result() for worker in workers] == [(2, {"w1": "tcp"}), (2, {"w0": "tcp"})]


def test_a_message_never_goes_to_another_task_at_the_same_address(cluster, hosts):
    def work(group):
        if group.task == "w0":
            group.send("for w2", "w2")
        elif group.task == "w2":
            assert group.recv("w0") == "for w2"
        group.barrier()
        return caught(group.recv, "w0", timeout=0.1) if group.task == "w1" else hear()

    cluster.environment = {"GROUPCOMM_PORTS": "7600"}
    wrong = {"GROUPCOMM_ADVERTISE": hosts.address(1)}
    workers = [
        cluster.spawn(
            f"w{i}", work, wrong if i == 2 else {}, lambda name=name: enter(name), min_tasks=3
        )
        for i, name in enumerate(map(hosts.names.get, range(3)))
    ]
    assert isinstance(workers[1].result(), CollectiveTimeout)


def test_a_host_name_that_means_loopback_is_not_advertised():
    named, resolved = Address("node7", 7570), Address("127.0.1.1", 7570)
    assert own_hosts(named, resolved, guarded=True) == ("0.0.0.0", "")
    assert own_hosts(named, resolved) == ("127.0.0.1", "127.0.0.1")
    assert own_hosts(resolved, resolved, None) == ("127.0.0.1", "127.0.0.1")
    assert own_hosts(named, resolved, "10.77.0.1") == ("0.0.0.0", "10.77.0.1")
    remote = Address("10.77.0.100", 7570)
    assert isinstance(caught(own_hosts, remote, remote, "127.0.1.1"), ConfigError)
