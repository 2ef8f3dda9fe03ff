"""Timing must not decide which calls are paired when callbacks start calls."""

from groupcomm import GroupShutdown
from tests.cluster import caught, hear, tell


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
