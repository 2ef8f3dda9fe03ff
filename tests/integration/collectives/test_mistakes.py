"""A mistake raises on every task, says what it was, and leaves the group usable."""

import pickle
import threading

import numpy as np
import pytest

import groupcomm
from groupcomm import CollectiveFailed, CollectiveMismatch, ConfigError, GroupCommError
from tests.cluster import caught, command, hear, tell, tell_warnings, until

ONES = np.ones(4, "f4")
MISMATCHES = [
    (lambda g, odd: g.allreduce(np.ones(4 + odd, "f4")), "float32[4]", "float32[5]"),
    (lambda g, odd: g.allreduce(np.ones(10**6 + odd)), "[1000000]", "[1000001]"),
    (lambda g, odd: g.allreduce(ONES.reshape(2, 2) if odd else ONES), "[4]", "[2, 2]"),
    (lambda g, odd: g.allreduce(ONES.astype("i4") if odd else ONES), "float32", "int32"),
    (lambda g, odd: g.allreduce(ONES, "max" if odd else "sum"), "op=sum", "op=max"),
    (lambda g, odd: g.allreduce({"b" if odd else "a": ONES}), "'a'", "'b'"),
    (lambda g, odd: g.allreduce(ONES, weight=2 if odd else None), "sum)", "weighted"),
    (lambda g, odd: g.barrier() if odd else g.allreduce(ONES), "allreduce", "barrier"),
    (lambda g, odd: g.broadcast(ONES, root=2 if odd else 0), "root=w0", "root=w2"),
    (lambda g, odd: g.reduce(ONES, root=1 if odd else 2), "root=w2", "root=w1"),
    (lambda g, odd: g.broadcast(ONES, out=np.ones(4 + odd, "f4")), "float32[4]", "float32[5]"),
    (lambda g, odd: g.allreduce([*[ONES] * 300, ONES[odd:]]), "float32[4]]", "float32[3]]"),
]


def test_a_mismatch_names_the_tasks_and_both_values(each_transport):
    def work(group):
        errors = []
        for call, *_ in MISMATCHES:
            call(group, 0), call(group, 0)
            errors.append(caught(call, group, int(group.rank == 2)))
            assert group.allreduce(ONES).tolist() == [3] * 4
        return errors

    for errors in each_transport.run(3, work):
        for error, (_, usual, odd) in zip(errors, MISMATCHES, strict=True):
            assert isinstance(error, CollectiveMismatch) and "w2" in error.tasks
            assert usual in str(error) and odd in str(error)


def test_a_mismatch_that_exchanges_no_bytes_is_found(each_transport):
    def work(group):
        return type(caught(group.broadcast, None, root=1 - group.rank)), group.allreduce(1)

    assert each_transport.run(2, work) == [(CollectiveMismatch, 2)] * 2


BAD_ARGUMENTS = [
    (lambda g: g.allreduce(ONES, "summ"), "did you mean 'sum'"),
    (lambda g: g.allreduce(ONES, ["sum"]), "op must be one of"),
    (lambda g: g.allreduce(ONES, "xor"), "no meaning for float32"),
    (lambda g: g.allreduce("text"), "type str cannot be reduced"),
    (lambda g: g.allreduce(np.array([None])), "dtype object"),
    (lambda g: g.allreduce(np.ma.array([1], mask=[1])), "mask"),
    (lambda g: g.allreduce(ONES, out=np.ones(4)), "out is float64[4]"),
    (lambda g: g.allreduce(ONES, out=np.broadcast_to(ONES, 4)), "read-only"),
    (lambda g: g.allreduce(ONES, out=np.ndarray(4, "f4", ONES.copy(), strides=0)), "expanded"),
    (lambda g: g.allreduce(ONES, weight=-1), "weight must be"),
    (lambda g: g.allreduce(ONES, "max", weight=1), "weight= goes with"),
    (lambda g: g.allreduce(ONES, timeout=-1), "timeout must be"),
    (lambda g: g.allreduce(ONES, on_failure="hope"), "on_failure must be"),
    (lambda g: g.broadcast(1, root=7), "root=7 is no rank"),
    (lambda g: g.broadcast(1, root=None), "root must be"),
    (lambda g: g.allgather({1, 2}), "type set cannot be sent"),
    (lambda g: g.scatter(5), "cannot be cut"),
    (lambda g: g.scatter([1, 2], counts=[2, 2]), "add up to the 2 items"),
    (lambda g: g.scatter([1, 2], order=[0, "w0"]), "more than once"),
    (lambda g: g.alltoall([1]), "a list of 2 values"),
    (lambda g: g.sync(1, wait_for=0), "wait_for must be"),
]


def test_a_bad_argument_on_one_task_fails_the_call_on_all(cluster):
    def work(group):
        errors = []
        for call, _ in BAD_ARGUMENTS:
            assert group.allreduce(ONES).tolist() == [2] * 4
            errors.append(caught(call, group) if group.rank == 0 else caught(group.allreduce, ONES))
        return errors

    for own, other, (_, cause) in zip(*cluster.run(2, work), BAD_ARGUMENTS, strict=True):
        assert isinstance(own, ConfigError) and cause in str(own)
        assert isinstance(other, CollectiveFailed) and other.task == "w0" and cause in other.cause


def test_a_function_that_raises_on_one_task_fails_the_call_on_all(each_transport):
    def work(group):
        def add(left, right):
            return left + right + 0 // (group.rank - 2)

        return caught(group.allreduce, 1, add), group.allreduce(1)

    for error, count in each_transport.run(4, work):
        assert isinstance(error, CollectiveFailed) and (error.task, count) == ("w2", 4)
        assert "ZeroDivisionError" in str(error)


def test_a_wait_is_named_in_a_warning_and_in_status(cluster):
    def work(group):
        if group.task == "w1":
            hear()
        return group.allreduce(1)

    workers = cluster.start(3, work, before=tell_warnings)
    until(lambda: "in allreduce(int, op=sum) for w1" in workers[2].event())
    assert cluster.status()["tasks"]["w0"]["waiting_for"] == ["w1"]
    assert "waits for w1 in allreduce" in command("status", "--driver", cluster.address).stdout
    workers[1].say()
    assert [worker.result() for worker in workers] == [3] * 3


def test_two_threads_calling_at_once_is_an_error(cluster):
    def work(group):
        if group.task == "w1":
            hear()
            return group.barrier()
        thread = threading.Thread(target=group.barrier)
        thread.start()
        hear()
        tell(caught(group.barrier))
        return thread.join()

    workers = cluster.start(2, work)
    until(lambda: (cluster.status() or {}).get("tasks", {}).get("w0", {}).get("waiting_in"))
    workers[0].say()
    assert "two threads" in str(workers[0].event())
    workers[1].say()
    assert [worker.result() for worker in workers] == [None, None]


def test_recv_times_out_naming_its_source(cluster):
    def work(group):
        return caught(group.recv, 1 - group.rank, timeout=0.1).tasks, group.allreduce(1)

    assert cluster.run(2, work) == [(("w1",), 2), (("w0",), 2)]


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        ({"driver": "localhost"}, {}, "'localhost' is not an address"),
        ({"driver": "http://localhost:1"}, {}, "is not an address"),
        ({"task": "<b>x</b>"}, {}, "task must be"),
        ({"min_tasks": 0}, {}, "min_tasks must be"),
        ({"timeout": "long"}, {}, "timeout must be"),
        ({"on_timeout": "evcit"}, {}, "did you mean 'evict'"),
        ({"min_tasks": 2}, {}, "no driver is named"),
        ({}, {"WORLD_SIZE": "4"}, "WORLD_SIZE=4 shows several tasks"),
        ({}, {"SLURM_NTASKS": "2"}, "SLURM_NTASKS=2"),
        ({}, {"GROUPCOMM_TRANSPORT": "udp"}, "GROUPCOMM_TRANSPORT must be"),
        ({}, {"GROUPCOMM_MIN_TASKS": "four"}, "GROUPCOMM_MIN_TASKS must be"),
    ],
)
def test_join_refuses_bad_settings(monkeypatch, arguments, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=cause):
        groupcomm.join(**arguments)


def test_join_names_an_absent_driver_and_an_unmet_gate(cluster):
    with pytest.raises(groupcomm.DriverUnavailable, match=r"tcp://127\.0\.0\.1:1"):
        groupcomm.join("127.0.0.1:1", timeout=0.2)
    cluster.embed_driver()
    with pytest.raises(groupcomm.CollectiveTimeout, match="1 of 3 tasks"):
        groupcomm.join(cluster.address, min_tasks=3, timeout=1)


def test_errors_keep_their_fields_through_pickle():
    error = pickle.loads(pickle.dumps(groupcomm.CollectiveTimeout("late", ("w1",))))
    assert (str(error), error.tasks) == ("late", ("w1",))


def test_a_repeated_call_refuses_what_a_first_one_would(cluster):
    def work(group):
        value = np.ones(2)
        for _ in range(3):
            group.allreduce(value, out=value), group.reduce(value, root=1)
        value.flags.writeable = group.rank == 0
        errors = caught(group.allreduce, value, out=value), caught(group.reduce, value, root=1.0)
        return [str(error) for error in errors], group.allreduce(1)

    for (read_only, root), count in cluster.run(2, work):
        assert "read-only" in read_only and "root must be" in root and count == 2


@pytest.mark.parametrize("length", [1, 100_000])
@pytest.mark.parametrize(
    "name", ["scatter", "broadcast", "allgather", "alltoall", "reduce_scatter"]
)
def test_after_an_error_an_out_that_overlaps_the_input_is_as_it_was(each_transport, name, length):
    def work(group):
        whole = np.arange(3.0 * length).reshape(3, length) + 10 * group.rank
        value = whole[group.rank] if name == "allgather" else whole
        out = whole[:1] if "scatter" in name else whole
        before = value.copy()
        error = caught(getattr(group, name), value, out=whole[:2] if group.rank == 2 else out)
        return isinstance(error, GroupCommError) and np.array_equal(value, before)

    assert each_transport.run(3, work) == [True] * 3


def test_a_wrong_out_for_very_long_items_is_named(cluster):
    def work(group):
        value = np.zeros(2, "S9000000")
        return str(caught(group.allgather, value, out=np.ones((2, 2))))

    assert all("bytes72000000[2]" in error for error in cluster.run(2, work))
