"""Collectives over labelled regions: their results, and the bytes that cross between them."""

import operator

import numpy as np
import pytest

from tests.cluster import command, die, hear

LENGTH = 600_001


def start(cluster, places, work):
    def environment(rank, place):
        return {"GROUPCOMM_REGION": place, "GROUPCOMM_HOST": f"{place}{rank // 4}"}

    return [
        cluster.spawn(f"w{rank}", work, environment(rank, place), min_tasks=len(places))
        for rank, place in enumerate(places)
    ]


@pytest.mark.parametrize("places", ["ababab", "abcab"])
def test_each_collective_is_right_and_crosses_as_little_as_it_can(cluster, places):
    size, count = len(places), len(set(places))
    base = np.arange(LENGTH, dtype=np.float32) % 7
    total = size * base + sum(range(size))

    def work(group):
        def crossing():
            sent = group.stats().bytes_sent.items()
            return sum(n for peer, n in sent if places[int(peer[1:])] != places[group.rank])

        def check(name, found, expected, tolerance=0):
            if expected is not None:
                np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)
            crossed[name] = crossing() - sum(crossed.values())

        rank, value, crossed = group.rank, base + group.rank, {}
        check("allreduce", group.allreduce(value), total)
        check("mean", group.allreduce(value, "mean", out=value.copy()), total / size, 1e-6)
        check("broadcast", group.broadcast(value, root=3), base + 3)
        check("reduce", group.reduce(value, root=3), total if rank == 3 else None)
        check("allgather", group.allgather(value), [base + peer for peer in range(size)])
        check("reduce_scatter", group.reduce_scatter(value), np.array_split(total, size)[rank])
        check("bfloat16", group.allreduce(value, compress="bfloat16"), total)
        coded = group.allreduce(value, "mean", compress="int8")
        check("int8", coded, total / size, 0.1)
        assert all(np.array_equal(coded, other) for other in group.allgather(coded))
        assert group.allreduce([rank], operator.add) == list(range(size))
        assert group.allreduce(value[:9].astype(np.float16))[8] == total[8]
        return crossed

    found = [worker.result() for worker in start(cluster, places, work)]
    copies = {name: sum(each[name] for each in found) / base.nbytes for name in found[0]}
    least = {"allreduce": 2, "mean": 2, "broadcast": 1, "reduce": 1, "allgather": size}
    least |= {"reduce_scatter": 1, "bfloat16": 1, "int8": 0.5}
    assert copies == pytest.approx({name: n * (count - 1) for name, n in least.items()}, rel=0.03)


def test_a_lost_gateway_is_replaced(cluster):
    def work(group):
        group.barrier()
        if group.rank == 1:
            die()
        return set(group.allreduce(np.ones(LENGTH))), group.stats().algorithms["allreduce"]

    workers = start(cluster, "abab", work)
    assert [workers[rank].result() for rank in (0, 2, 3)] == [({3}, "regional")] * 3


def test_the_commands_show_the_regions_and_the_plan(cluster):
    start(cluster, ["east", "west"] * 2, lambda group: hear())
    cluster.await_state("w3", "running")
    assert "region west: w1, w3" in command("status", "--driver", cluster.address).stdout
    assert command("topology", "--driver", cluster.address).stdout.splitlines()[1:] == [
        "w0 (gateway of east)",
        "|-- w1 (gateway of west)",
        "|   `-- w3 (member of west)",
        "`-- w2 (member of east)",
    ]
