import concurrent.futures
import resource
import threading

import numpy as np
import pytest

from groupcomm import CollectiveMismatch, ConfigError, GroupShutdown, RootLost
from tests.cluster import caught, die, hear, tell, tell_warnings, until


def test_futures_progress_alone_and_keep_one_order_with_blocking_calls(each_transport):
    def work(group):
        values = [np.full(length, group.rank) for length in (1, 500_000, 1, 500_000)]
        futures = [group.nonblocking.allreduce(value, out=value) for value in values]
        futures[-1].add_done_callback(lambda _: tell("done"))
        hear()  # nothing here drives the calls
        names = group.nonblocking.allgather(group.task)
        count = group.allreduce(1)
        assert names.done() and not names.cancel()
        return [set(future.result().tolist()) for future in futures], names.result(), count

    workers = each_transport.start(3, work)
    for worker in workers:
        assert worker.event() == "done"
        worker.say()
    assert [worker.result() for worker in workers] == [([{3}] * 4, ["w0", "w1", "w2"], 3)] * 3


def test_futures_heal_and_members_change_only_when_a_result_is_taken(each_transport):
    def work(group):
        before = group.nonblocking.allreduce(np.ones(2))
        if group.task == "w0":
            before.result()
            die()
        after = group.nonblocking.allreduce(np.ones(2))
        # Rank 0 must still mean w0, or a task with nothing to give would become the root.
        orphaned = group.nonblocking.broadcast(None, root=0)
        concurrent.futures.wait([orphaned])
        seen = [group.size, before.result()[0], group.size, after.result()[0], group.size]
        return seen, after.members, type(orphaned.exception())

    expected = [3, 3, 3, 2, 2], ("w1", "w2"), RootLost
    assert each_transport.run(3, work, without=[0]) == [expected] * 2


def test_a_safe_point_reads_ranks_as_the_user_saw_them(cluster):
    def work(group):
        group.sync(None)
        if group.task == "w0":
            die()
        group.nonblocking.barrier()
        return group.sync(group.task, source=1)

    assert cluster.run(3, work, without=[0]) == ["w1", "w1"]


def test_containers_may_be_refilled_at_once(cluster):
    def work(group):
        bucket, out, futures = {}, [np.zeros(1), np.zeros(1)], []
        for turn in range(5):
            bucket |= {"a": np.full(1, turn), "b": np.zeros(1, int)}
            futures.append(group.nonblocking.allreduce(bucket))
        bucket.clear()
        assert group.nonblocking.allreduce(out, out=out).result() is out
        return [future.result()["a"].item() for future in futures]

    assert cluster.run(2, work) == [[0, 2, 4, 6, 8]] * 2


def test_an_error_goes_to_its_own_future(cluster):
    def work(group):
        bad, good = (
            group.nonblocking.allreduce(np.ones(1 + group.rank)),
            group.nonblocking.allreduce(1),
        )
        with pytest.raises(CollectiveMismatch):
            bad.result()
        return good.result(), group.sync(group.rank)

    workers = cluster.start(2, work, before=tell_warnings)
    assert "a non-blocking call raised CollectiveMismatch" in workers[0].event()
    assert [worker.result() for worker in workers] == [(2, 0)] * 2


def test_closing_waits_for_the_calls_that_were_started(cluster):
    def work(group):
        if group.rank == 0:
            group.nonblocking.allreduce(1)
            return tell()
        hear()
        return group.allreduce(1)

    first, second = cluster.start(2, work)
    first.event()
    second.say()
    assert second.result() == 2


def test_a_callback_may_wait_for_a_later_future_but_not_make_a_blocking_call(cluster):
    def work(group):
        seen, ended = [], threading.Event()

        def callback(_):
            seen.append(type(caught(group.barrier)))
            seen.append(group.nonblocking.allreduce(2).result())
            ended.set()

        if group.rank:
            hear()
            return group.allreduce(1), group.allreduce(2)
        group.nonblocking.allreduce(1).add_done_callback(callback)
        tell()
        ended.wait()
        return seen

    first, second = cluster.start(2, work)
    first.event()
    second.say()
    assert [first.result(), second.result()] == [[ConfigError, 4], (2, 4)]


def test_a_callback_that_never_returns_takes_its_task_out_and_the_others_heal(cluster):
    def work(group):
        if group.rank:
            hear()
            return group.allreduce(1), group.allreduce(1)
        group.nonblocking.allreduce(1).add_done_callback(lambda _: threading.Event().wait())
        later = group.nonblocking.allreduce(1, timeout=1)
        tell()
        return later.exception()

    first, second = cluster.start(2, work)
    first.event()
    second.say()
    assert "a future's callback has held up its calls" in str(first.result())
    assert second.result() == (2, 1)


def test_a_value_that_contains_itself_is_refused_as_in_a_blocking_call(cluster):
    def work(group):
        tree = {"weights": np.ones(1)}
        tree["children"] = [{"parent": tree}, {"parent": tree}]
        errors = caught(group.allreduce, tree), group.nonblocking.allreduce(tree).exception()
        return ["contains itself" in str(error) for error in errors], group.allreduce(1)

    assert cluster.run(1, work) == [([True, True], 1)]


def test_a_callbacks_call_goes_ahead_of_a_blocking_call_that_was_queued_first(cluster):
    def work(group):
        chained, engine = [], group._engine

        def callback(_):
            until(lambda: engine.first)  # the blocking call
            chained.append(group.nonblocking.allreduce(100.0).result())

        if group.rank:
            hear()
            return group.allreduce(0.0), group.allreduce(100.0), group.allreduce(1.0)
        group.nonblocking.allreduce(0.0).add_done_callback(callback)
        tell()
        return group.allreduce(1.0), chained

    first, second = cluster.start(2, work)
    first.event()
    second.say()
    assert [first.result(), second.result()] == [(2, [200]), (0, 200, 2)]


def test_a_future_that_is_cut_short_has_an_error(each_transport):
    def work(group):
        group.barrier()
        if group.rank:
            return hear()
        future = group.nonblocking.allreduce(np.ones(2))
        until(lambda: group._engine.owner)
        group.__exit__(ValueError, ValueError(), None)
        until(lambda: not group._engine.server)
        return type(future.exception())

    assert each_transport.start(2, work)[0].result() is GroupShutdown


def test_closing_waits_for_callbacks_and_for_the_calls_that_they_start(cluster):
    def work(group):
        if group.rank:
            hear()
            return group.allreduce(1), group.allreduce(2)
        seen = []

        def callback(_):
            until(lambda: closing)
            seen.append(group.nonblocking.allreduce(2).result())

        closing, future = [], group.nonblocking.allreduce(1)
        future.add_done_callback(callback)
        tell()
        future.result()
        closing.append(True)
        group.close()
        return seen

    first, second = cluster.start(2, work)
    first.event()
    second.say()
    assert [first.result(), second.result()] == [[4], (2, 4)]


def test_subclasses_of_containers_and_of_keys_need_no_usual_constructor(cluster):
    class Batch(dict):
        def __init__(self, name="", **entries):
            super().__init__(**entries)

    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    class Key(str):
        pass

    def work(group):
        value = Batch("b", x=Pair(1, 2))
        gathered, total = group.nonblocking.allgather(value).result(), group.allreduce(value)
        keyed = group.allreduce({Key("a") if group.rank else "a": 1})
        return gathered, type(total["x"]) is Pair and tuple(total["x"]), keyed["a"]

    assert cluster.run(2, work) == [([{"x": (1, 2)}] * 2, (2, 4), 2)] * 2


def test_a_small_call_that_is_left_alone_ends_and_the_idle_thread_then_sleeps(cluster):
    def wakings_of_other_threads():
        whole, own = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
        return whole.ru_nvcsw - own.ru_nvcsw

    def work(group):
        for _ in range(3):
            future = group.nonblocking.allgather(group.rank)
            until(future.done)  # which drives nothing
        before = wakings_of_other_threads()
        until(lambda: not group._engine.server)  # it ends after a second with no call
        return future.result(), wakings_of_other_threads() - before

    for ranks, wakings in cluster.run(2, work):
        assert ranks == [0, 1] and wakings < 500  # a look each millisecond would make 1,000
