"""Broken links, NAT and outages, in network namespaces. None of them may cost a task."""

import itertools
import subprocess

import numpy as np
import pytest
import torch
import torch.distributed as dist

import groupcomm
from groupcomm import Evicted, PeerLost, Retired
from groupcomm.transport.keys import new_secret
from tests.cluster import COMMAND, caught, hear, tell, until
from tests.integration.test_reference import join_without_the_extension
from tests.integration.transport.hosts import (
    EVERYONE,
    ask,
    count,
    count_on_request,
    needs_namespaces,
    network,
    start,
    status,
)
from tests.torch_tasks import world

pytestmark = needs_namespaces
slow = pytest.mark.slow
LARGE = "meta length gt 1300"


def relays(cluster, hosts, *flags):
    links = status(cluster, hosts, *flags)["links"]
    return {tuple(link["tasks"]): link["relay"] for link in links if link["relay"]}


def test_a_broken_link_is_relayed_also_after_its_relay_dies(cluster):
    with network(cluster, 10, 4) as hosts:
        workers = start(cluster, hosts, count_on_request)
        assert count(workers) == EVERYONE
        hosts.cut([0], [1])
        assert count(workers) == EVERYONE
        relay = until(lambda: relays(cluster, hosts).get(("w0", "w1")))
        assert f"relayed by {relay}" in ask(cluster, hosts, "status")
        workers.pop(int(relay[1])).kill()
        survivors = tuple(name for name in EVERYONE[0][1] if name != relay)
        assert count(workers) == [(3, survivors)] * 3


def test_no_message_is_lost_or_doubled_as_links_break_under_a_stream(cluster):
    def work(group):
        following, previous = (group.rank + 1) % 3, (group.rank - 1) % 3
        for number in itertools.count():
            length = [1, 3000, 700_000][number % 3]
            group.send(np.full(length, number), following)
            assert np.array_equal(group.recv(previous), np.full(length, number))
            if number % 50 == 0:
                tell()

    with network(cluster, 10, 4) as hosts:
        first, *_ = start(cluster, hosts, lambda g: work(g) if g.rank < 3 else hear())
        for sides in ([0], [1]), ([1], [2]), ([1], [3]):
            first.event()
            hosts.mend()
            hosts.cut(*sides)
            while first.pipe.poll():
                first.event()
            first.event()


def test_a_link_that_drops_only_large_packets_is_relayed(cluster):
    with network(cluster, 10, 4) as hosts:
        hosts.cut([0], [1], LARGE)
        assert count(start(cluster, hosts, count_on_request)) == EVERYONE


@pytest.mark.parametrize(
    ("source", "target", "matching"),
    [
        ("relay", 1, LARGE),
        pytest.param(0, "relay", LARGE, marks=slow),
        pytest.param("relay", 0, "", marks=slow),
        pytest.param(1, "relay", "", marks=slow),
    ],
)
@pytest.mark.parametrize("call", ["allreduce", pytest.param("send", marks=slow)])
def test_a_silent_leg_of_a_relay_is_named_and_avoided(cluster, call, source, target, matching):
    def exchange(group):
        while hear():
            if group.rank == 0:
                group.send(np.ones(50_000), 1)
            if group.rank == 1:
                assert group.recv(0).sum() == 50_000
            tell((4, group.members))

    with network(cluster, 10, 4) as hosts:
        hosts.cut([0], [1])
        workers = start(cluster, hosts, exchange if call == "send" else count_on_request)
        assert count(workers) == EVERYONE
        relay = int(until(lambda: relays(cluster, hosts).get(("w0", "w1")))[1])
        leg = [relay if host == "relay" else host for host in (source, target)]
        hosts.drop(*leg, matching)
        assert count(workers) == EVERYONE
        path = f"w{min(leg)} - w{max(leg)}"
        names = [f"the leg {path} of the link w0 - w1"]
        # An allreduce has a direct link on that path too, which may stall first.
        names += [f"packets are lost on the link {path}"] * (call == "allreduce")
        # A message may arrive though its acknowledgements are lost, which shows only later.
        until(lambda: any(name in str(status(cluster, hosts)) for name in names))


@slow
@pytest.mark.parametrize("tls", ["0", "1"])
def test_where_every_route_loses_large_packets_an_end_is_evicted(cluster, tls):
    cluster.environment = {"GROUPCOMM_SECRET": new_secret(), "GROUPCOMM_TLS": tls}
    (secret := cluster.folder / "secret").write_text(cluster.environment["GROUPCOMM_SECRET"])
    with network(cluster, 10, 3, flags=("--secret-file", secret)) as hosts:
        hosts.cut([0], [1])
        workers = start(cluster, hosts, count_on_request, (0, 1, 2))
        count(workers)
        hosts.drop(2, 1, "meta length gt 400")
        assert count(workers) == [(2, ("w0", "w2")), Evicted, (2, ("w0", "w2"))]
        reason = status(cluster, hosts, "--secret-file", secret)["tasks"]["w1"]["reason"]
        assert "the leg w1 - w2 of the link w0 - w1" in reason


@slow
def test_both_ends_are_told_of_a_message_for_which_there_is_no_route(cluster):
    def work(group):
        if group.rank == 1:
            tell(caught(group.recv, 0))
        if group.rank == 0:
            group.send(np.ones(500), 1), hear()
            return caught(group.close)
        return hear()

    with network(cluster, 10, 3) as hosts:
        hosts.cut([0], [1])
        hosts.drop(2, 1, LARGE)
        sender, receiver, _ = start(cluster, hosts, work, (0, 1, 2))
        error = receiver.event()
        assert isinstance(error, PeerLost) and "no other route works" in str(error)
        sender.say()
        assert isinstance(sender.result(), PeerLost)


@pytest.mark.parametrize(
    "how", ["relayed", *(pytest.param(how, marks=slow) for how in ("direct", "retires", "isend"))]
)
def test_a_message_on_a_slow_link_outlasts_its_senders_host(cluster, how):
    def work(group):
        if group.task == "w0" and how == "isend":
            dist.isend(torch.ones(150_000), 1)
        elif group.task == "w0":
            group.send(torch.ones(150_000), 1), group.retire()
        if how == "retires":
            group.update_topology(), group.update_topology()  # the first one releases nobody
        if group.task == "w1":
            hear()
            return group.recv("w0").sum().item()
        return None

    with network(cluster, 10, 3) as hosts:
        hosts.limit(1, "2mbit")
        if how == "relayed":
            hosts.cut([0], [1])
            work = after_a_first_message(work)
        join = {"join": world} if how == "isend" else {}
        sender, receiver, _ = start(cluster, hosts, work, (0, 1, 2), **join)
        assert (
            isinstance(caught(sender.result), Retired) if how == "retires" else not sender.result()
        )
        hosts.run("hub", "ip link delete port0")
        receiver.say()
        assert receiver.result() == 150_000


def after_a_first_message(work):
    """So that the relay is in place before it leaves."""

    def both(group):
        if group.rank == 0:
            group.send(None, 1, tag=1)
        group.barrier()
        return work(group)

    return both


@pytest.mark.parametrize(
    ("length", "join"),
    [
        (100, groupcomm.join),
        pytest.param(100, join_without_the_extension, marks=slow),
        pytest.param(9_000_000, groupcomm.join, marks=slow),
    ],
)
def test_a_last_message_that_its_link_swallows_is_sent_again(cluster, length, join):
    def work(group):
        if group.rank == 0:
            group.send("first", 1), hear()
            return group.send(np.ones(length), 1)
        return (tell(group.recv(0)), group.recv("w0").sum())[1] if group.rank == 1 else hear()

    with network(cluster, 10, 3) as hosts:
        sender, receiver, _ = start(cluster, hosts, work, (0, 1, 2), join=join)
        receiver.event()
        hosts.drop(0, 1, f"quota over {max(8 * length - 50_000, 1)} bytes")
        sender.say()
        assert [sender.result(), receiver.result()] == [None, length]


def test_a_relay_that_has_finished_stays_until_the_data_is_through(cluster):
    def work(group):
        if group.rank == 0:
            group.send(None, 1)
        group.barrier()
        if group.rank == 0:
            group.send(np.ones(2_000_000), 1)
        return (group.recv("w0"), group.recv("w0").sum()) if group.task == "w1" else None

    with network(cluster, 10, 3, "30mbit") as hosts:
        hosts.cut([0], [1])
        workers = start(cluster, hosts, work, (0, 1, 2))
        assert [worker.result() for worker in workers] == [None, (None, 2_000_000), None]


def test_messages_find_another_way_when_their_relay_freezes(cluster):
    def work(group):
        while hear():
            group.barrier()
            if group.rank == 0:
                group.send(group.size, "w1")
            tell(group.recv("w0") if group.rank == 1 else None)

    with network(cluster, 2, 4) as hosts:
        hosts.cut([0], [1])
        workers = start(cluster, hosts, work)
        assert count(workers)[1] == 4
        relay = until(lambda: relays(cluster, hosts).get(("w0", "w1")))
        workers.pop(int(relay[1])).freeze()
        assert count(workers)[1] == 3


@pytest.mark.parametrize("tls", ["0", "1"])
def test_hosts_behind_nat_take_part_at_any_rank(cluster, tls):
    def work(group):
        for peer in set(range(4)) - {group.rank}:
            group.send(np.full(300_000, group.rank), peer)
        assert all((group.recv(peer) == peer).all() for peer in set(range(4)) - {group.rank})
        tell(group.alltoall([group.rank] * 4))
        return count_on_request(group)

    cluster.environment = {"GROUPCOMM_SECRET": new_secret(), "GROUPCOMM_TLS": tls}
    (secret := cluster.folder / "secret").write_text(cluster.environment["GROUPCOMM_SECRET"])
    with network(cluster, 10, 4, flags=("--secret-file", secret)) as hosts:
        hosts.hide_behind_nat(1)
        hosts.hide_behind_nat(3)
        workers = start(cluster, hosts, work)
        assert [worker.event() for worker in workers] == [[0, 1, 2, 3]] * 4
        assert count(workers) == EVERYONE
        # Routes race, so on a stalled machine a relay may also beat another pair's dialling back.
        until(lambda: ("w1", "w3") in relays(cluster, hosts, "--secret-file", secret))


@pytest.mark.parametrize("hidden", [0, 1])
def test_a_host_behind_nat_dials_back_where_nobody_could_relay(cluster, hidden):
    def work(group):
        group.send(group.task, 1 - group.rank)
        return group.recv(1 - group.rank), group.allreduce(np.ones(50_000)).sum()

    with network(cluster, 10, 2) as hosts:
        hosts.hide_behind_nat(hidden)
        workers = start(cluster, hosts, work, (0, 1))
        assert [worker.result() for worker in workers] == [("w1", 100_000), ("w0", 100_000)]


def test_tasks_that_lose_only_the_driver_reach_it_through_another(cluster):
    def ways():
        group = status(cluster, hosts)
        return [group["tasks"][name]["relay"] for name in group["members"]]

    with network(cluster, 4, 4) as hosts:
        workers = start(cluster, hosts, count_on_request)
        assert count(workers) == EVERYONE
        hosts.cut(["hub"], [1, 2, 3])
        until(lambda: ways() == [None, "w0", "w0", "w0"])
        assert count(workers) == EVERYONE
        workers.pop().kill()
        assert count(workers) == [(3, ("w0", "w1", "w2"))] * 3
        hosts.mend_between("hub", 2)
        until(lambda: ways() == [None, "w0", None])
        workers.pop(0).kill()
        assert count(workers) == [(2, ("w1", "w2"))] * 2


def test_an_outage_shorter_than_the_timeout_evicts_nobody(cluster):
    with network(cluster, 10, 4) as hosts:
        workers = start(cluster, hosts, count_on_request)
        assert count(workers) == EVERYONE
        hosts.cut([2], ["hub", 0, 1, 3])
        for worker in workers:
            worker.say(60)
        assert not workers[0].pipe.poll(8)  # the outage, in which the call must not end
        hosts.mend()
        assert [worker.event() for worker in workers] == EVERYONE
        assert status(cluster, hosts)["version"] == 1


def train(group):
    data = np.ones(250_000, np.float32)
    while True:
        group.sync(0)
        assert group.allreduce(data)[-1] == group.size
        if group.stats().algorithms["allreduce"] == "regional":
            return tell(), hear()


def test_regions_are_found_without_labels(cluster):
    with network(cluster, 10, 4, "400mbit", regions=2, between="10mbit") as hosts:
        workers = start(cluster, hosts, train)
        workers[0].event()
        regions = [region["tasks"] for region in status(cluster, hosts)["regions"]]
        assert regions == [["w0", "w2"], ["w1", "w3"]]


def test_a_link_that_slows_down_is_named_and_then_spared(cluster):
    with network(cluster, 10, 4, "200mbit") as hosts:
        workers = start(cluster, hosts, train)
        until(lambda: "link w0 - w1" in ask(cluster, hosts, "status"))
        hosts.limit(2, "20mbit")
        workers[0].event()
        group = status(cluster, hosts)
        assert "w2" in group["slow_link"]["tasks"] and group["regions"][0]["slow"] == ["w2"]
        assert "slow link: " in ask(cluster, hosts, "status") and group["version"] == 1


def test_bench_measures_pairs_in_units_that_suit_them(cluster):
    def bench(*flags):
        words = ["bench", "-n", "1", "--min-tasks", "2", "--seconds", "0.05", *flags]
        commands = [
            [*hosts.prefix(i), *COMMAND, *words, "--driver", cluster.address] for i in (0, 1)
        ]
        with subprocess.Popen(commands[1], stdout=subprocess.DEVNULL):
            return subprocess.check_output(commands[0], text=True).splitlines()

    with network(cluster, 10, 2, "10mbit") as hosts:
        assert [line.split()[-1] for line in bench("--pairs")] == ["rate", "Mbit/s", "Mbit/s"]
        *_, headings, row = bench("-e", "8", "--group", "second")
        assert "algbw (MB/s)" in headings and float(row.split()[-3]) > 0
