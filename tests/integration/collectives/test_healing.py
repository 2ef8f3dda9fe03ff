"""Deaths, freezes and leaves, with real processes and real signals."""

import ctypes
import os
import signal
import threading

import numpy as np
import pytest

from groupcomm import (
    CollectiveTimeout,
    Evicted,
    GroupShutdown,
    MembershipChanged,
    PeerLost,
    RootLost,
)
from tests.cluster import caught, command, die, freeze, hear, on_machine, tell, until


def bit(task):
    return 1 << int(task[1:])


@pytest.mark.parametrize("length", [1, 400_000])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_sum_heals_at_the_very_call_that_the_victim_missed(each_transport, victim, length):
    def work(group):
        history = []
        for step in range(8):
            if step == 4 and group.task == f"w{victim}":
                die()
            value = np.full(length, bit(group.task))
            group.allreduce(value, out=value)
            history.append((set(value.tolist()), group.size, group.version))
        return history, group.members[group.rank] == group.task

    history = [({15}, 4, 1)] * 4 + [({15 - (1 << victim)}, 3, 2)] * 4
    assert each_transport.run(4, work, without=[victim]) == [(history, True)] * 3


@pytest.mark.parametrize("length", [1, 300_000])
def test_deaths_at_any_instant_and_during_the_repair(each_transport, length):
    kill_four_of_six(lambda work: each_transport.start(6, work), length)


def test_deaths_with_a_long_window_of_encrypted_slices_in_flight(cluster):
    def start(work):
        def checked(group):
            assert group._dispatcher._executor.planner.window == 64
            return work(group)

        return [
            cluster.spawn(f"w{rank}", checked, on_machine(host), min_tasks=6)
            for rank, host in enumerate("abacba")
        ]

    cluster.embed_driver(secret="for TLS")
    cluster.environment = {"GROUPCOMM_SECRET": "for TLS", "GROUPCOMM_SLICE_BYTES": "1024"}
    kill_four_of_six(start, 60_000)


def kill_four_of_six(start, length):
    def work(group):
        history = []
        while group.size > 2:
            value = np.full(length, bit(group.task))
            group.allreduce(value, out=value)
            assert (value == sum(map(bit, group.members))).all()
            gathered = group.allgather(np.full(length, bit(group.task)))
            assert [part[-1] for part in gathered] == list(map(bit, group.members))
            history.append(group.members)
            if len(history) == 5:
                tell()
        return history

    workers = start(work)
    workers[0].event()
    for victim in (0, 3, 5, 1):
        workers[victim].signal(signal.SIGKILL)
    history = workers[2].result()
    assert history == workers[4].result() and history[-1] == ("w2", "w4")


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda group: group.broadcast(1, root=1), RootLost),
        (lambda group: group.reduce(np.ones(2), root="w1"), RootLost),
        (lambda group: group.gather(1, root=1), RootLost),
        (lambda group: group.scatter([1, 2, 3], counts=[1, 1, 1]), MembershipChanged),
        (lambda group: group.alltoall([1, 2, 3]), MembershipChanged),
        (lambda group: group.barrier(on_failure="raise"), MembershipChanged),
    ],
)
def test_a_loss_that_cannot_heal_raises_on_all_and_the_next_call_works(cluster, call, kind):
    def work(group):
        if group.task == "w1":
            die()
        return caught(call, group), group.members, group.allreduce(1)

    for error, members, count in cluster.run(3, work, without=[1]):
        assert type(error) is kind and "w1" in str(error)
        assert (members, count) == (("w0", "w2"), 2)


def test_on_failure_raise_leaves_an_in_place_input_as_it_was(each_transport):
    def work(group):
        value = np.ones(500_000)
        for _ in range(2):
            group.allreduce(value, "max", out=value)
        if group.task == "w2":
            die()
        value += group.rank
        error = caught(group.allreduce, value, "max", out=value)
        return error.lost, set(value.tolist())

    results = each_transport.run(3, work, without=[2], on_failure="raise")
    assert results == [(("w2",), {1.0}), (("w2",), {2.0})]


def test_members_change_only_inside_calls(cluster):
    def work(group):
        if group.task == "w1":
            die()
        changes = until(group.topology_changes)
        before = group.members, group.version
        group.barrier()
        return changes.left, before, (group.members, group.version), bool(group.topology_changes())

    assert cluster.run(2, work, without=[1]) == [(("w1",), (("w0", "w1"), 1), (("w0",), 2), False)]


def test_a_task_that_runs_out_of_data_leaves_and_the_rest_go_on(each_transport):
    def work(group):
        return [group.allreduce(np.ones(1)).item() for _ in range(2 + group.rank)]

    assert each_transport.run(4, work)[-1] == [4, 4, 3, 2, 1]


def test_a_stopped_task_is_evicted_and_nothing_of_it_reaches_a_result(each_transport):
    each_transport.embed_driver(heartbeat_timeout=1)

    def work(group):
        value = np.full(10, bit(group.task))
        totals = [group.allreduce(value)[0] for _ in range(2)]
        if group.task == "w1":
            freeze()
            return caught(group.allreduce, value), caught(group.barrier)
        totals.append(group.allreduce(value)[0])
        tell()
        hear()
        return [*totals, group.allreduce(value)[0]]

    first, stopped, last = each_transport.start(3, work)
    first.event(), last.event()
    stopped.thaw()
    for error in stopped.result():
        assert isinstance(error, Evicted) and "heartbeat" in error.reason
    first.say(), last.say()
    assert first.result() == last.result() == [7, 7, 5, 5]


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def test_a_task_that_holds_the_gil_stays_a_member_even_through_a_repair(cluster):
    cluster.embed_driver(heartbeat_timeout=1)

    def work(group):
        group.barrier()
        if group.task == "w1":
            hold_the_gil(4)
        if group.task == "w2":
            die()
        return group.allreduce(1), group.members

    assert cluster.run(3, work, without=[2]) == [(2, ("w0", "w1"))] * 2


def test_a_task_that_holds_the_gil_past_a_timeout_is_named_and_evicted(cluster):
    def work(group):
        group.barrier()
        if group.task == "w1":
            hold_the_gil(600)
        return caught(group.barrier, timeout=0.5), group.allreduce(1)

    for error, count in cluster.run(3, work, without=[1]):
        assert isinstance(error, CollectiveTimeout) and (error.tasks, count) == (("w1",), 2)


def test_a_timeout_names_the_late_task_which_gets_it_too(each_transport):
    def work(group):
        if group.task == "w2":
            hear()
        errors = [caught(group.allreduce, np.ones(2), timeout=0.3) for _ in range(2)]
        tell()
        return [(type(error), error.tasks) for error in errors], group.allreduce(1)

    workers = each_transport.start(3, work)
    workers[0].event()
    workers[2].say()
    assert [w.result() for w in workers] == [([(CollectiveTimeout, ("w2",))] * 2, 3)] * 3


@pytest.mark.parametrize("late", [["w2"], ["w1", "w2"]])
def test_on_timeout_evict_removes_only_a_minority(cluster, late):
    def work(group):
        group.barrier()
        if group.task in late:
            hear()
        try:
            return group.allreduce(1, timeout=1)
        except (CollectiveTimeout, Evicted) as error:
            return type(error)

    workers = cluster.start(3, work, on_timeout="evict")
    assert workers[0].result() == (2 if len(late) == 1 else CollectiveTimeout)
    workers[2].say()
    assert workers[2].result() == (Evicted if len(late) == 1 else CollectiveTimeout)


def test_ctrl_c_in_a_blocked_call_interrupts_it_and_the_others_heal(each_transport):
    def work(group):
        for _ in range(2):
            group.allreduce(np.ones(1))
        if group.task == "w1":
            return caught(group.allreduce, np.ones(1)), caught(group.barrier)
        hear()
        return group.allreduce(np.ones(1)).item()

    workers = each_transport.start(3, work)
    until(lambda: (each_transport.status() or {}).get("tasks", {}).get("w1", {}).get("waiting_in"))
    workers[1].signal(signal.SIGINT)
    assert list(map(type, workers[1].result())) == [KeyboardInterrupt, GroupShutdown]
    workers[0].say(), workers[2].say()
    assert workers[0].result() == workers[2].result() == 2


def test_closing_from_another_thread_ends_a_blocked_call(cluster):
    def work(group):
        if group.task == "w0":
            hear()
            return group.allreduce(1)
        threading.Thread(target=lambda: (hear(), group.close())).start()
        return type(caught(group.barrier))

    staying, leaving = cluster.start(2, work)
    until(lambda: (cluster.status() or {}).get("tasks", {}).get("w1", {}).get("waiting_in"))
    leaving.say()
    assert leaving.result() is GroupShutdown
    assert cluster.status()["tasks"]["w1"]["state"] == "finished"
    staying.say()
    assert staying.result() == 1


def test_a_forked_child_leaves_its_parents_membership_alone(each_transport):
    def work(group):
        group.allreduce(np.ones(1))
        if (child := os.fork()) == 0:
            refused = isinstance(caught(group.barrier), GroupShutdown)
            group.close()
            os._exit(0 if refused else 1)
        return os.waitpid(child, 0)[1], group.allreduce(np.ones(1)).item(), group.version

    assert each_transport.run(2, work) == [(0, 2, 1)] * 2


def test_a_death_is_seen_at_once_though_a_forked_child_lives_on(each_transport):
    each_transport.embed_driver(heartbeat_timeout=3600)

    def work(group):
        group.barrier()
        if group.task == "w1":
            if os.fork() == 0:
                caught(hear)  # until the test ends
                os._exit(0)
            die()
        return group.allreduce(1)

    assert each_transport.run(2, work, without=[1]) == [1]


def test_letters_keep_their_order_across_repairs_and_outlive_their_sender(each_transport):
    def work(group):
        if group.task == "w0":
            group.send("before", "w1")
        if group.task == "w2":
            group.send("last words", "w1")
            die()
        group.barrier()
        if group.task == "w0":
            return group.send("after", "w1")
        until(group.topology_changes)
        letters = [group.recv("w0"), group.recv(0), group.recv("w2")]
        errors = caught(group.recv, "w2"), caught(group.recv, 0), caught(group.send, 1, "w0")
        return letters, [type(error) for error in errors], group.members

    letters, errors, members = each_transport.run(3, work, without=[2])[1]
    assert letters == ["before", "after", "last words"]
    assert (errors, members) == ([PeerLost] * 3, ("w0", "w1"))


def test_the_evict_and_shutdown_commands(cluster):
    def work(group):
        try:
            while True:
                group.barrier()
        except (Evicted, GroupShutdown) as error:
            return error

    workers = cluster.start(3, work)
    cluster.await_state("w1", "running")
    assert command("evict", "w1", "--driver", cluster.address).returncode == 0
    assert workers[1].result().by_operator and cluster.status()["tasks"]["w1"]["by_operator"]
    assert command("shutdown", "--driver", cluster.address).returncode == 0
    assert type(workers[0].result()) is type(workers[2].result()) is GroupShutdown


def test_a_mean_of_plain_numbers_is_over_the_survivors(each_transport):
    def work(group):
        group.allreduce(1, "mean")
        if group.rank == 2:
            hear()
            die()
        future = group.nonblocking.allreduce({"int": 6, "float": 6.0, "bool": True}, "mean")
        tell()
        return future.result()

    *survivors, victim = each_transport.start(3, work)
    for survivor in survivors:
        survivor.event()
    victim.say()
    assert [each.result() for each in survivors] == [{"int": 6, "float": 6, "bool": 1}] * 2
