"""Every collective against NumPy. Each call is made three times: the later ones are repeats."""

import functools
import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from groupcomm.algorithms.cost_model import ALLREDUCES, TREES
from groupcomm.collectives.planner import Planner
from groupcomm.native import IS_COMPILED
from tests import slow
from tests.cluster import on_machine

CALLS_THROUGH_A_TRIAL = 34  # of one kind and size, after which each way of copying has been used
FOLDS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def same(actual, expected):
    actual, expected = np.asanyarray(actual), np.asanyarray(expected)
    if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
        assert_array_equal(actual, expected, strict=True)  # which is much slower


def check_everything(group, lengths=(0, 1, 7, 3000, 70_001)):
    rank, size = group.rank, group.size
    for length in lengths:
        for turn in range(3):
            values = np.random.default_rng([length, turn]).integers(-9, 9, (size, length, 2))
            mine, out = values[rank], np.empty_like(values[0])
            for op, fold in FOLDS.items():
                same(group.allreduce(mine, op), functools.reduce(fold, values))
            assert_allclose(group.allreduce(mine, "mean"), values.mean(0))
            assert_allclose(group.allreduce(mine.astype("f4"), "mean"), values.mean(0), rtol=1e-6)
            assert group.allreduce(mine, out=out) is out
            same(out, values.sum(0))
            out[...] = mine
            same(group.allreduce(out, out=out), values.sum(0))
            same(group.reduce_scatter(mine), np.array_split(values.sum(0), size)[rank])
            same(np.stack(group.allgather(mine)), values)
            same(group.allgather(mine, out=np.empty_like(values)), values)
            same(np.stack(group.alltoall([mine + peer for peer in range(size)])), values + rank)
            same(group.alltoall(values + rank, out=np.empty_like(values))[-1], mine + size - 1)
            group.barrier()
            for root in range(size):
                check_rooted(group, root, values)
    return set(group.stats().transports.values())


def check_rooted(group, root, values):
    rank, size, mine = group.rank, group.size, values[group.rank]
    same(group.broadcast(mine if rank == root else None, root=root), values[root])
    buffer = mine.copy()
    assert group.broadcast(buffer, root=root, out=buffer) is buffer
    same(buffer, values[root])
    share = group.scatter(mine if rank == root else None, root=f"w{root}")
    same(share, np.array_split(values[root], size)[rank])
    total, mean = group.reduce(mine, root=root), group.reduce(mine * 1.0, "mean", root=root)
    gathered = group.gather(mine, root=root)
    if rank == root:
        same(total, values.sum(0))
        assert_allclose(mean, values.mean(0))
        same(np.stack(gathered), values)
    else:
        assert total is mean is gathered is None


@pytest.mark.parametrize("size", [1, 2, 3, 5, slow(8)])
def test_every_collective_matches_numpy_for_every_root(each_transport, size):
    used = {each_transport.environment["GROUPCOMM_TRANSPORT"]} if size > 1 else set()
    assert each_transport.run(size, check_everything) == [used] * size


@pytest.mark.parametrize("names", list(zip(ALLREDUCES, [*TREES, "flat"], strict=True)))
def test_forced_algorithms_on_uneven_hosts_in_small_slices(cluster, names):
    def work(group):
        long = np.arange(20_000)  # each task's share is more than one window of slices
        same(group.allreduce(long), 6 * long)
        return check_everything(group, lengths=(0, 3, 333)), group.stats().algorithms

    cluster.environment = {"GROUPCOMM_ALGORITHM": ",".join(names), "GROUPCOMM_SLICE_BYTES": "192"}
    workers = [
        cluster.spawn(f"w{i}", work, on_machine(host), min_tasks=6)
        for i, host in enumerate("abacba")
    ]
    transports, picks = workers[0].result()
    assert transports == {"shm", "tcp"}
    assert (picks["allreduce"], picks["broadcast"]) == names
    assert all(worker.result()[1] == picks for worker in workers[1:])


def test_a_group_past_the_size_of_direct_schedules(each_transport):
    def work(group):
        return check_everything(group, lengths=(5,))

    assert len(each_transport.run(10, work)) == 10


def test_large_blocks_arrive_whichever_way_is_being_tried(cluster):
    def work(group):
        rank = group.rank
        for turn in range(CALLS_THROUGH_A_TRIAL):
            values = np.random.default_rng(turn).integers(0, 99, (3, 3, 80_000), np.int32)
            mine, root = values[rank].copy(), turn % 3
            same(np.stack(group.alltoall(mine)), values[:, rank])
            same(group.allgather(mine[rank], out=mine), values[range(3), range(3)])
            same(group.scatter(values[root], root=root)[0], values[root, rank])
            gathered = group.gather(values[rank], root=root)
            if rank == root:
                same(np.stack(gathered), values)
            # The root's result lands on a part of what the others have yet to read.
            shifted = values[rank].ravel().copy()
            group.broadcast(shifted[:-999], root=root, out=shifted[999:])
            same(shifted[999:], values[root].ravel()[:-999])
            shifted.fill(0)

    cluster.run(3, work)


def test_blocks_longer_than_one_read_arrive_at_any_alignment(cluster):
    """The results are so large that the trial also writes them past the cache."""

    def work(group):
        length = (9 << 20) + 77
        values = np.random.default_rng(0).integers(0, 256, (2, length + 70), np.uint8)
        room = np.empty_like(values)
        for turn in range(CALLS_THROUGH_A_TRIAL):
            start, place = (5 * turn + 1) % 64, (61 - 3 * turn) % 64
            expected = values[:, start : start + length]
            for call, value, wanted, out in (
                (group.broadcast, expected[group.rank], expected[0], room[0]),
                (group.allgather, expected[group.rank], expected, room),
            ):
                room.fill(0)
                target = out[..., place : place + length]
                call(value, out=list(target) if target.ndim == 2 else target)
                same(target, wanted)
                assert not out[..., :place].any() and not out[..., place + length :].any()

    cluster.run(2, work)


def test_floats_have_the_same_bits_on_every_task(each_transport):
    def work(group):
        draw = np.random.default_rng(group.rank)
        return [
            group.allreduce(draw.normal(size=length).astype(dtype), op).tobytes()
            for length in (5, 200_000)
            for dtype in ("f2", "f4", "f8")
            for op in ("sum", "mean")
        ]

    first, *others = each_transport.run(5, work)
    assert all(other == first for other in others)


def test_scatter_shares(cluster):
    def work(group):
        items = list(range(1, 9)) if group.rank == 1 else None
        return (
            group.scatter(items, root=1),
            group.scatter(items, root=1, order=["w2", 1, "w0"]),
            group.scatter(items, root=1, counts=[0, 1, 7]),
            group.scatter(items, root=1, order=[2, 0], counts=[3, 5]),
            group.scatter({"x": range(3), "y": "abc"}),
        )

    assert list(zip(*cluster.run(3, work), strict=True)) == [
        ([1, 2, 3], [4, 5, 6], [7, 8]),
        ([7, 8], [4, 5, 6], [1, 2, 3]),
        ([], [1], [2, 3, 4, 5, 6, 7, 8]),
        ([4, 5, 6, 7, 8], [], [1, 2, 3]),
        ({"x": [0], "y": "a"}, {"x": [1], "y": "b"}, {"x": [2], "y": "c"}),
    ]


def test_shapes_may_differ_by_task_and_change_between_calls(each_transport):
    def work(group):
        for length in (3, 3, 3, 4, 4, 90_000, 90_000, 3):
            same(group.broadcast(np.arange(length) if group.rank == 0 else None), np.arange(length))
            for ragged in (0, 0, 1):
                gathered = group.allgather(np.full(length + ragged * group.rank, group.rank))
                for rank, part in enumerate(gathered):
                    same(part, np.full(length + ragged * rank, rank))
        for odd in ("text" * 20, np.ones((2, 2)), [np.ones(1), np.ones(1, int)], np.ones(200_000)):
            for _ in range(3):
                group.allgather(np.arange(50)), group.gather(np.arange(50))
            mine = odd if group.rank == 1 else np.arange(50)
            expected = repr([np.arange(50), odd, np.arange(50)])
            assert repr(group.allgather(mine)) == expected
            assert repr(group.gather(mine)) == (expected if group.rank == 0 else "None")
        return group.alltoall([f"{group.rank}>{peer}" * (1 + 30 * peer) for peer in range(3)])

    assert each_transport.run(3, work)[2] == [f"{rank}>2" * 61 for rank in range(3)]


def test_a_function_folds_whole_values_in_rank_order(cluster):
    def extend(left, right):
        left += right
        return left

    def work(group):
        mine, matrix = [group.task], np.array([[1, group.rank], [group.rank % 2, 1]])
        results = [group.reduce(mine, extend, root=root) for root in range(group.size)]
        product = group.allreduce(matrix, operator.matmul).tolist()
        return results[group.rank], group.allreduce(mine, extend), mine, product

    names = [f"w{rank}" for rank in range(7)]
    product = functools.reduce(operator.matmul, [np.array([[1, r], [r % 2, 1]]) for r in range(7)])
    assert cluster.run(7, work) == [(names, names, [name], product.tolist()) for name in names]


def test_weights(each_transport):
    def work(group):
        value, weight = {"x": np.array([1.0, 2.0]) * (group.rank + 1), "n": group.rank}, group.rank
        if weight == 0:
            value["x"][0] = np.nan
        mean = group.allreduce(value, "mean", weight=weight)
        total = group.reduce(np.array([1, 2]), weight=weight + 0.5, root=2)
        halves = group.allreduce(np.float16([60000]), "mean", weight=1000 * (group.rank + 1))
        return mean["x"].tolist(), mean["n"], None if total is None else total.tolist(), halves[0]

    results = each_transport.run(3, work)
    assert [result[:3] for result in results] == [
        ([8 / 3, 16 / 3], 5 / 3, total) for total in (None, None, [4.5, 9.0])
    ]
    assert results[0][3] == pytest.approx(60000, rel=2e-3)


def test_send_and_recv_keep_order_by_tag_and_do_not_deadlock(each_transport):
    def work(group):
        other, large = 1 - group.rank, np.full(4_000_000, group.rank)
        group.send(large, other)
        large[:] = -1
        for number in range(50):
            group.send({"n": number}, f"w{other}", tag=number % 2 + 1)
        group.send(None, group.rank)
        odd = [group.recv(other, tag=2)["n"] for _ in range(25)]
        even = [group.recv(other, tag=1)["n"] for _ in range(25)]
        same(group.recv(other), np.full(4_000_000, other))
        return odd, even, group.recv(group.task), group.stats().bytes_sent[f"w{other}"] > 32e6

    expected = list(range(1, 50, 2)), list(range(0, 50, 2)), None, True
    assert each_transport.run(2, work) == [expected] * 2


@pytest.mark.parametrize("each_transport", ["shm", slow("tcp")], indirect=True)
def test_rounds_never_mix_however_far_ahead_a_task_could_run(each_transport):
    def work(group):
        return all(
            group.broadcast(np.array([turn]) if group.rank == turn % 3 else None, root=turn % 3)
            == turn
            and group.allreduce(np.array([turn * group.rank])) == 3 * turn
            for turn in range(3000)
        )

    assert each_transport.run(3, work) == [True] * 3


def test_a_process_may_be_in_several_groups(cluster):
    address = cluster.embed_driver() or cluster.address

    def work(group):
        import groupcomm

        with groupcomm.join(
            address, group=f"pair{group.rank % 2}", task=group.task, min_tasks=2
        ) as pair:
            return pair.members, pair.allreduce(group.rank), group.allreduce(group.rank)

    assert cluster.run(4, work) == [(("w0", "w2"), 2, 6), (("w1", "w3"), 4, 6)] * 2


def test_stats_name_the_algorithm_of_the_latest_call(cluster):
    def work(group):
        picks = []
        for length in (2_000_000, 1) * 2:
            group.allreduce(np.ones(length, np.float32))
            picks.append(group.stats().algorithms["allreduce"])
        return picks

    assert cluster.run(3, work) == [["direct", "exchange"] * 2] * 3


@pytest.mark.skipif(not IS_COMPILED, reason="the reference asks the planner in every call")
def test_a_repeated_call_asks_for_no_program_whatever_came_before(cluster):
    asked = []

    def count_programs():
        usual = Planner.program
        Planner.program = lambda *arguments: asked.append(1) or usual(*arguments)

    def work(group):
        names = "allreduce", "reduce_scatter", "allgather", "broadcast", "reduce", "gather"
        counts = []
        for name, power in itertools.product(names, range(1, 19)):
            for _ in range(3):  # the second may follow the emptying of a full table
                asked.clear()
                getattr(group, name)(np.ones(2**power, np.uint8))
            counts.append(len(asked))
        return max(counts)

    assert cluster.run(2, work, before=count_programs) == [0, 0]
