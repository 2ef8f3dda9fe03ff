"""The ways in which scripts make process groups."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import groupcomm
from groupcomm.torch import enable_healing
from groupcomm.torch.backend import sidecars
from tests.cluster import PATIENCE, caught, die, hear, tell, until


def scheduled(driver, task, timeout, min_tasks):
    """In place of `groupcomm.join`: only the variables that `srun` and a job script set."""
    variables = {"SLURM_PROCID": task[1], "SLURM_NTASKS": str(min_tasks)}
    os.environ |= variables | {"GROUPCOMM_DRIVER": driver, "GLOO_SOCKET_IFNAME": "lo"}
    return contextlib.nullcontext(int(task[1]))


def count(group=None):
    dist.all_reduce(total := torch.ones(1), dist.ReduceOp.SUM, group)
    return total.item()


@pytest.mark.parametrize(
    "backend", ["groupcomm", "GROUPCOMM", "cpu:groupcomm", "cpu:groupcomm,cuda:groupcomm"]
)
def test_the_schedulers_count_and_every_spelling_make_one_world(cluster, backend):
    def task(_):
        dist.init_process_group(backend=backend)
        dist.monitored_barrier(timeout=timedelta(seconds=PATIENCE))
        return dist.get_rank(), count(), count(dist.new_group())

    assert cluster.run(2, task, join=scheduled) == [(0, 2, 2), (1, 2, 2)]


def test_a_made_secret_reaches_every_rank_and_never_lies_in_the_store(tmp_path):
    def start(rank):
        return sidecars.start_drivers(dist.FileStore(str(tmp_path / "store"), -1), rank, 3)[1]

    with mock.patch.object(sidecars, "Sidecar") as sidecar, ThreadPoolExecutor(3) as ranks:
        sidecar.return_value.port = 1
        (secret,) = set(ranks.map(start, range(3)))
    assert len(secret) == 64 and secret.encode() not in (tmp_path / "store").read_bytes()


def test_device_id_is_taken(cluster):
    def task(_):
        with (
            mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
            mock.patch("torch.accelerator.device_count", return_value=1),
        ):
            dist.init_process_group("groupcomm", device_id=torch.device("cuda", 0))
        return count(), count(dist.new_group())

    assert cluster.run(2, task, join=scheduled) == [(2, 2)] * 2


@pytest.mark.parametrize("backend", ["cpu:groupcomm,cuda:nccl", "cpu:gloo,cuda:groupcomm"])
def test_a_mixture_of_backends_is_refused_before_anybody_is_waited_for(cluster, backend):
    def task(_):
        return caught(dist.init_process_group, backend), dist.is_initialized()

    error, initialized = cluster.spawn("w0", task, join=scheduled, min_tasks=2).result()
    assert isinstance(error, groupcomm.ConfigError) and "new_group(backend=" in str(error)
    assert not initialized


def test_other_backends_are_as_they_are_without_groupcomm():
    script = """
import sys, torch, torch.distributed as dist
def show():
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
    print(dist.group.WORLD.name(), dist.get_backend())
    dist.destroy_process_group()
show()
assert "groupcomm" not in sys.modules
if dist.is_backend_available("groupcomm"):
    dist.init_process_group("groupcomm", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    print("ours was used", file=sys.stderr)
show()
"""
    without, installed = (
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": load, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            check=True,
        )
        for load in "01"
    )
    assert installed.stdout == without.stdout and "ours was used" in installed.stderr


@pytest.mark.filterwarnings("ignore")
def test_gloo_subgroups_and_the_store_need_no_master_and_outlive_rank_0(cluster):
    def task(rank):
        enable_healing()
        dist.init_process_group("groupcomm")
        first, ends = dist.new_group(backend="gloo"), dist.new_group([1, 2], backend="gloo")
        store = dist.distributed_c10d._get_default_store()
        store.set(f"key{rank}", f"value{rank}")
        store.add("sum", rank)
        assert count(first) == 3
        dist.barrier()
        if rank == 0:
            die()
        dist.barrier()
        assert (store.get("key0"), store.add("sum", 0)) == (b"value0", 3)
        assert store.check(["key1"]) and not store.check(["absent"])
        assert store.compare_set("key0", "wrong", "new") == b"value0"
        late = caught(store.wait, ["absent"], timedelta(seconds=0.01))
        assert "nobody set the store's key" in str(late)
        return count(dist.new_group(backend="gloo")), count(ends), dist.get_rank(ends)

    assert cluster.run(3, task, without=[0], join=scheduled) == [(2, 2, 0), (2, 2, 1)]


@pytest.fixture(params=["named driver", "rank 0's driver"])
def joining(request):
    port = free_port()

    def by_master(driver, task, timeout, min_tasks):
        os.environ |= {"RANK": task[1], "WORLD_SIZE": str(min_tasks)}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return contextlib.nullcontext(int(task[1]))

    return scheduled if request.param == "named driver" else by_master


def test_init_and_destroy_at_any_pace(cluster, joining):
    def task(rank):
        totals = []
        for fold in range(12):
            dist.init_process_group("groupcomm")
            totals.append((dist.get_rank(), count()))
            if (fold, rank) == (3, 0):
                tell()
                hear()  # the others are in the next fold before this one has left
            dist.destroy_process_group()
        return set(totals)

    workers = cluster.start(3, task, join=joining)
    workers[0].event()
    if joining is scheduled:
        until(lambda: len((cluster.status("default.4") or {"tasks": ()})["tasks"]) == 2)
    workers[0].say()
    assert [worker.result() for worker in workers] == [{(rank, 3)} for rank in range(3)]


@pytest.mark.parametrize("moment", ["before a call", "after the last call"])
def test_the_survivors_of_a_loss_make_the_next_world(cluster, joining, moment):
    def task(rank):
        enable_healing()
        totals = []
        for fold in range(3):
            dist.init_process_group("groupcomm")
            dist.barrier()
            if (fold, rank, moment) == (0, 1, "before a call"):
                die()
            totals.append(count())
            if (fold, rank) == (0, 1):
                die()
            dist.destroy_process_group()
        return totals[1:]

    assert cluster.run(3, task, without=[1], join=joining) == [[2, 2]] * 2


def test_some_ranks_make_a_world_between_two_of_all(cluster):
    def task(rank):
        totals = []
        for size in (3, 1, 2, 3):
            if rank < size or size == 1:
                dist.init_process_group("groupcomm", rank=rank % size, world_size=size)
                totals.append(count())
                dist.destroy_process_group()
        return totals

    assert cluster.run(3, task, join=scheduled) == [[3, 1, 2, 3], [3, 1, 2, 3], [3, 1, 3]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@pytest.mark.parametrize(
    ("meeting", "first"),
    [("file", False), ("file", True), ("tcp", False), ("env", False), ("store", False)],
)
def test_worlds_side_by_side_do_not_mix(cluster, tmp_path, meeting, first):
    def task(number):
        if not first:
            dist.init_process_group("groupcomm")
            dist.destroy_process_group()
        pair, rank = divmod(number, 2)
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ports[pair])}
        place = {
            "file": lambda: {"init_method": f"file://{tmp_path}/{pair}"},
            "tcp": lambda: {"init_method": f"tcp://127.0.0.1:{ports[pair]}"},
            "env": dict,
            "store": lambda: {"store": dist.FileStore(f"{tmp_path}/{pair}", 2)},
        }
        tell()
        hear()
        dist.init_process_group("groupcomm", rank=rank, world_size=2, **place[meeting]())
        dist.all_reduce(total := torch.tensor(10**number))
        dist.destroy_process_group()
        dist.init_process_group("groupcomm")
        return total.item(), count()

    def arrived():
        groups = cluster.driver.status()["groups"].items()
        return sum(len(group["tasks"]) for name, group in groups if ".of-" in name)

    ports = free_port(), free_port()
    workers = cluster.start(4, task, join=scheduled)
    for turn, number in enumerate((0, 3, 1, 2), 1):  # the first two would make a world
        workers[number].event()
        workers[number].say()
        until(lambda turn=turn: arrived() == turn)
    assert [worker.result() for worker in workers] == [(11, 4)] * 2 + [(1100, 4)] * 2


def test_a_task_that_would_get_another_rank_than_it_passed_raises(cluster):
    def task(number):
        dist.init_process_group("groupcomm")
        dist.destroy_process_group()
        if number:
            return caught(dist.init_process_group, "groupcomm", rank=0, world_size=2)
        return dist.init_process_group("groupcomm", rank=0, world_size=2)

    def named(**arguments):
        os.environ["GROUPCOMM_TASK"] = arguments["task"]
        return scheduled(**arguments)

    _, error = cluster.run(2, task, join=named)
    assert isinstance(error, groupcomm.ConfigError) and "would be rank 1" in str(error)


@pytest.mark.parametrize("named", [False, True])
def test_a_world_grows_and_shrinks_at_one_address(cluster, named):
    def unscheduled(driver, task, **_):
        os.environ |= {"GROUPCOMM_DRIVER": driver} if named else {}
        return contextlib.nullcontext(int(task[1]))

    def task(rank):
        for size, url in worlds:
            hear()
            if rank < size:
                dist.init_process_group("groupcomm", url, rank=rank, world_size=size)
                total = count()
                dist.destroy_process_group()
                tell(total)

    usual, other = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    worlds = [(2, usual), (3, usual), (2, usual), (2, other), (3, usual)]
    workers = cluster.start(3, task, join=unscheduled)
    for size, _ in worlds:
        for worker in workers:
            worker.say()
        assert [worker.event() for worker in workers[:size]] == [size] * size


def test_one_module_holds_torchs_private_names_and_no_frame_decides_anything():
    root = Path(groupcomm.__file__).parent
    files = [root.parent / "_groupcomm_torch.py", *(root / "torch").rglob("*.py")]
    private = re.compile(r"\b(torch|dist|c10d|ddp|nn)(\.\w+)*\._[A-Za-z]|from torch\S* import _")
    assert [file.name for file in files if private.search(file.read_text())] == ["private.py"]
    assert [file.name for file in files if re.search("_getframe|f_back", file.read_text())] == []
