"""Timing must not decide which calls are paired when callbacks start calls."""

import contextlib
import sys
import threading

import torch
import torch.distributed as dist

from groupcomm import ConfigError, GroupShutdown
from tests.cluster import caught, hear, tell
from tests.torch_tasks import world


def test_a_task_whose_callback_is_overtaken_leaves_before_it_pairs_the_wrong_calls(cluster):
    def work(group):
        chained, calls = [], group.nonblocking
        if group.rank:
            hear()
        first = calls.allreduce(0)
        if group.rank:
            first.result()  # so that the callback runs at once here, and late on the other task
        first.add_done_callback(lambda _: chained.append(calls.allreduce(1)))
        second = calls.allreduce(100)
        tell()
        return (chained[0].result(), second.result()) if group.rank else caught(second.result)

    late, early = cluster.start(2, work)
    late.event(), early.say()
    error = late.result()
    assert isinstance(error, GroupShutdown) and "callback" in str(error)
    assert early.result() == (1, 100)


def test_a_callback_that_runs_just_as_the_program_has_queued_a_call_is_overtaken_too(cluster):
    def work(group):
        calls, (running, queued, ended) = group.nonblocking, (threading.Event() for _ in range(3))

        def chain(_):
            running.set()
            queued.wait()
            with contextlib.suppress(ConfigError):
                calls.allreduce(1)
            ended.set()

        def switch_threads(_, event, function):
            if event == "c_return" and function.__name__ == "start":
                sys.setprofile(None)
                queued.set()
                ended.wait()

        if group.rank:
            hear()
            calls.allreduce(0).result()
            return group.allreduce(1), group.allreduce(100)
        calls.allreduce(0).add_done_callback(chain)
        tell()
        running.wait()
        sys.setprofile(switch_threads)
        return caught(lambda: calls.allreduce(100).result())

    late, early = cluster.start(2, work)
    late.event(), early.say()
    assert "callback" in str(late.result()) and early.result() == (1, 100)


def test_torchs_callbacks_may_chain_calls_and_are_held_to_the_same_order(cluster):
    def work(group):
        def start(tensor):
            return dist.all_reduce(tensor, async_op=True)

        def chain(_):
            dist.all_reduce(small)
            return start(small).get_future().wait()[0].item()

        def begin():
            if rank:
                hear()
            first = start(torch.ones(1))
            if rank:
                first.wait()
            return first.get_future().then(chain)

        rank = group.rank
        small, large = torch.ones(1), torch.full((1,), 100.0)
        chained = begin()
        tell()
        assert chained.wait() == 4
        chained, second = begin(), start(large)
        tell()
        return (chained.wait(), second.wait() and large.item()) if rank else caught(second.wait)

    late, early = cluster.start(2, work, join=world)
    for _ in range(2):
        late.event(), early.say()
    assert "callback" in str(late.result()) and early.result() == (4, 100)
