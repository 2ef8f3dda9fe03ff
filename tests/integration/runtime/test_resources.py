import contextlib
import gc
import os
import resource
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import groupcomm
from tests import slow
from tests.cluster import caught, hear, tell


@pytest.mark.parametrize("times", [150, slow(1000)])
def test_joining_and_closing_leaks_nothing(cluster, times):
    cluster.embed_driver()
    address = cluster.address

    def work(outer):
        process, usage = psutil.Process(), []
        for turn in range(times):
            with groupcomm.join(address, group="again", task=outer.task, min_tasks=2) as group:
                assert group.allreduce(np.ones(2000))[0] == 2
                group.send(turn, 1 - group.rank)
                assert group.recv(1 - group.rank) == turn
            outer.barrier()
            if turn in (times // 10, times - 1):
                gc.collect()
                usage.append(
                    (process.num_fds(), threading.active_count(), process.memory_info().rss)
                )
        return usage

    for early, late in cluster.run(2, work):
        assert late[:2] == early[:2] and late[2] - early[2] < 4 << 20


def test_a_script_that_ends_without_close_leaves_gracefully(cluster):
    cluster.embed_driver()
    script = "import groupcomm, sys; g = groupcomm.join(sys.argv[1]); 1 / (g.task == 'good')"
    for task in ("good", "bad"):
        environment = os.environ | {"GROUPCOMM_TASK": task}
        subprocess.run([sys.executable, "-c", script, cluster.address], env=environment, timeout=60)
    tasks = cluster.status()["tasks"]
    assert tasks["good"]["state"] == "finished"
    assert (tasks["bad"]["state"], tasks["bad"]["reason"]) == (
        "failed",
        "ZeroDivisionError: division by zero",
    )


def test_kill_leaves_nothing_in_dev_shm(cluster):
    def work(group):
        group.allreduce(np.ones(100_000))
        tell(group.stats().transports)
        hear()

    before = set(os.listdir("/dev/shm"))
    for worker in cluster.start(2, work):
        assert set(worker.event().values()) == {"shm"}
        worker.kill()
    # Other tests' DataLoaders make semaphores and tensors there meanwhile.
    new = set(os.listdir("/dev/shm")) - before
    assert not [name for name in new if not name.startswith(("sem.", "torch_"))]


def test_with_no_room_for_shared_memory_a_task_uses_sockets_and_says_so(cluster):
    def forbid_large_files():
        from tests.cluster import tell_warnings

        tell_warnings()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    workers = cluster.start(
        2, lambda g: (g.allreduce(1), g.stats().transports), before=forbid_large_files
    )
    assert "data goes over sockets" in workers[0].event()
    assert workers[0].result() == (2, {"w1": "tcp"})


def test_ever_new_shapes_and_keys_keep_no_memory(cluster):
    def work(group):
        keys, part, process = [f"p{i}" for i in range(5000)], np.ones(3, "f4"), psutil.Process()
        sizes = []
        for turn in range(60):
            group.allreduce({key: part for key in keys if key != keys[turn]})
            for length in range(100 * turn, 100 * turn + 100):
                group.allgather(np.ones(length, "u1"))
            sizes.append(process.memory_info().rss)
        return sizes[-1] - sizes[9]

    assert max(cluster.run(2, work)) < 8 << 20


def limit_memory(headroom):
    limit = psutil.Process().memory_info().vms + headroom
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("call", "cause"),
    [("allreduce", "allocate"), ("in place", "allocate"), ("future", "cannot start a thread")],
)
def test_a_task_that_is_out_of_memory_says_so_and_the_others_heal(cluster, call, cause):
    def work(group):
        large = np.ones(100 << 20, np.uint8)
        group.allgather(1)
        calls = {
            "allreduce": lambda: group.allreduce(large)[0],
            "in place": lambda: group.allreduce(large, out=large)[0],
            "future": lambda: group.nonblocking.allreduce(1).result(),
        }
        if group.rank:
            return calls[call]()
        threading.stack_size(64 << 20)  # or the C library may have a stack to use again
        limit_memory(16 << 20)
        return str(caught(calls[call])), type(caught(group.barrier))

    (message, later), *others = cluster.run(3, work)
    assert cause in message and later is groupcomm.GroupShutdown and others == [2, 2]


def test_a_message_that_does_not_fit_in_memory_is_named_at_its_recv(each_transport):
    def work(group):
        if group.rank == 0:
            limit_memory(64 << 20)
        group.barrier()
        if group.rank == 0:
            return str(caught(group.recv, 1)), group.allreduce(1)
        with contextlib.suppress(groupcomm.PeerLost):
            group.send(np.ones(200 << 20, np.uint8), 0)
        return group.allreduce(1)

    (message, total), other = each_transport.run(2, work)
    assert "MemoryError" in message and total == other == 2


@pytest.mark.parametrize("spare", [3, 12, 24])
def test_joining_with_too_few_descriptors_names_the_limit(cluster, spare):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + spare,) * 2)

    assert "ulimit -n" in str(caught(cluster.spawn("w0", id, before=limit).result))


@pytest.mark.parametrize("poor", ["w0", "w2"])
def test_a_member_that_runs_out_of_descriptors_says_so_and_the_others_heal(each_transport, poor):
    def work(group):
        files = []
        with contextlib.suppress(OSError):
            while group.task == poor:
                resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
                files.append(os.open(os.devnull, os.O_RDONLY))
        tell()
        hear()
        return "ulimit -n" in str(caught(group.allreduce, 1)) if files else group.allreduce(1)

    workers = each_transport.start(3, work)
    assert [worker.event() for worker in workers] == [None] * 3
    for worker in workers:
        worker.say()
    assert [worker.result() for worker in workers] == [(2, True)[f"w{i}" == poor] for i in range(3)]
