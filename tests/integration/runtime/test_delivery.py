"""A task that leaves waits for its messages, and tells of those that have not arrived."""

import multiprocessing
import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import groupcomm
from groupcomm import CollectiveTimeout, PeerLost
from groupcomm.transport.messages.peer import UNCLAIMED_BYTES
from tests import slow
from tests.cluster import PATIENCE, caught, freeze, hear, tell, until


def test_messages_that_nobody_claims_have_arrived_all_the_same(each_transport):
    def work(group):
        for length in (1, 300_000, 1):
            group.send(np.ones(length), 1 - group.rank)
        group.barrier()

    assert each_transport.run(2, work) == [None, None]


def test_a_receiver_that_ends_abruptly_after_its_recv_has_lost_nothing(each_transport):
    def work(group):
        if group.rank == 1:
            group.recv(0), group.recv(0)
            os._exit(0)
        group.send(1, 1), group.send(2, 1)
        return group.close()

    assert each_transport.run(2, work, without=[1]) == [None]


@pytest.mark.parametrize("is_told", [False, True])
def test_close_raises_for_a_message_to_a_task_that_never_read_it(each_transport, is_told):
    def work(group):
        if group.rank == 1:
            group.recv(0), freeze()
        group.send("read", 1), hear()
        group.send("unread", 1), tell()
        if is_told:
            return type(caught(group.recv, 1)), group.close()
        return caught(group.close)

    sender, receiver = each_transport.start(2, work)
    receiver._await_stop()
    sender.say(), sender.event()
    receiver.kill()
    if is_told:
        assert sender.result() == (PeerLost, None)
    else:
        error = sender.result()
        assert isinstance(error, PeerLost) and error.task == "w1" and "from w0 to w1" in str(error)


def test_a_receiver_with_no_room_takes_the_last_messages_of_a_task_that_closes(each_transport):
    def work(group):
        if group.rank == 0:
            group.send(np.zeros(UNCLAIMED_BYTES, np.uint8), 1), group.send("last", 1)
            return None
        hear()
        return len(group.recv("w0")), group.recv("w0")

    sender, receiver = each_transport.start(2, work)
    sender.result(), receiver.say()
    assert receiver.result() == (UNCLAIMED_BYTES, "last")


def test_a_send_that_lacks_its_receipt_at_the_timeout_raises(cluster):
    def work(group):
        group.send(0, 1 - group.rank), group.recv(1 - group.rank)
        if group.rank:
            return hear()
        # As a message of over 64 MiB to another machine, which has gone whole.
        message = SimpleNamespace(tag=0, sent=False, cancelled=False, was_written=True)
        return caught(group._dispatcher.membership.messenger.outboxes[1].waiter, message, 0.01)

    sender, receiver = cluster.start(2, work)
    error = sender.result()
    receiver.say()
    assert isinstance(error, CollectiveTimeout) and "may yet arrive" in str(error)


def test_a_childs_threads_outlast_its_function_and_its_crash_is_a_loss(cluster):
    def child(address, task, crashes):
        group = groupcomm.join(address, task=task, min_tasks=2)
        if crashes:
            group.nonblocking.barrier()
            raise ValueError("a bug")

        def go_on():
            threading.main_thread().join()
            until(lambda: group._dispatcher.membership.commit_state.lost)
            os._exit(40 + group.allreduce(2))

        threading.Thread(target=go_on).start()

    def parent(address):
        make = multiprocessing.get_context("fork").Process
        children = [make(target=child, args=(address, f"c{n}", n)) for n in range(2)]
        for each in children:
            each.start()
        return [each.join(PATIENCE) or each.exitcode for each in children]

    cluster.embed_driver()
    assert cluster.run(1, parent, join=lambda driver, **_: nullcontext(driver)) == [[42, 1]]


SENDER = """
import multiprocessing, sys, groupcomm
def main():
    group = groupcomm.join(sys.argv[1], task="w0", min_tasks=2, timeout=2)
    group.send("read", "w1")
    open(0, closefd=False).readline()
    group.send("unread", "w1")
    return group
def child():
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start(), process.join(), sys.exit(process.exitcode)
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("main(); sys.exit(0)", 1),
        slow("main(); sys.exit(143)", 143),
        slow("child()", 1),
        slow("with main(): sys.exit(0)", 1),
    ],
)
def test_an_exit_names_a_lost_message_and_does_not_report_success(cluster, ending, code):
    cluster.embed_driver(heartbeat_timeout=PATIENCE)
    receiver = cluster.spawn("w1", lambda group: (tell(group.recv("w0")), hear()), min_tasks=2)
    cluster.await_state("w1", "waiting")  # the sender's short timeout is also that of its join
    command = [sys.executable, "-c", SENDER + ending, cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        receiver.event(), receiver.freeze()
        log = run.communicate("\n", PATIENCE)[1]
    assert run.returncode == code and "from w0 to w1 may not have arrived" in log
