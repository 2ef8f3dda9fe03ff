"""A script that has not asked for healing keeps its ranks, and a loss ends it."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from groupcomm import ConfigError, MembershipChanged
from groupcomm.torch import Elastic, LocalSGD, enable_healing, group_of
from tests import slow
from tests.cluster import caught, command, die, until
from tests.integration.torch.test_startup import count, scheduled
from tests.torch_tasks import data, network, stock_world
from tests.training_jobs import job


def await_departure(task):
    until(lambda: task in group_of().topology_changes().left)


@pytest.mark.parametrize("victim", [0, slow(2)])
def test_after_a_loss_every_call_raises_and_no_rank_changes(cluster, victim):
    def task(_):
        rank, one, model = dist.get_rank(), torch.ones(1), DistributedDataParallel(network())
        survivors = [each for each in range(3) if each != victim]
        everyone, without = dist.new_group(), dist.new_group(survivors)
        other = sum(survivors) - rank
        pending = None if rank == victim else dist.irecv(one, other)
        dist.barrier()
        if rank == victim:
            die()
        calls = [
            pending.wait,
            lambda: dist.recv(one, victim),
            lambda: model(data(0)).sum().backward(),
            lambda: dist.all_reduce(one, dist.ReduceOp.AVG),
            lambda: dist.all_reduce(one, async_op=True).wait(),
            lambda: dist.broadcast(one, victim),
            lambda: dist.broadcast_object_list([1], survivors[0]),
            lambda: dist.all_gather_object([None] * 3, 1),
            lambda: dist.barrier(everyone),
            lambda: dist.barrier(without),
            lambda: dist.send(one, other),
            lambda: dist.recv(one),
            lambda: dist.new_group(survivors, backend="gloo"),
        ]
        for number, error in enumerate(map(caught, calls)):
            assert type(error) is MembershipChanged and f"w{victim}" in error.lost, number
            assert all(word in str(error) for word in ("--max-restarts", "Training", "Trainers"))
        return dist.get_rank() - rank, dist.get_world_size(), dist.get_world_size(everyone)

    assert cluster.run(3, task, without=[victim], join=stock_world) == [(0, 3, 3)] * 2


@pytest.mark.parametrize("destroys", [True, False])
def test_a_rank_that_finishes_early_stops_only_the_calls_that_need_it(cluster, destroys):
    """Without `destroy_process_group`, it ends as a forked child of multiprocessing does."""

    def task(rank):
        dist.init_process_group("groupcomm")
        pair, one = dist.new_group([1, 2]), torch.ones(1)
        if rank == 0:
            dist.send(one + 6, 1)
            return dist.destroy_process_group() if destroys else None
        await_departure("w0")
        if rank == 1:
            dist.recv(one, 0)
        dist.send(one, 2) if rank == 1 else dist.recv(one, 1)
        totals = one.item(), count(pair), count(dist.new_group([1, 2]))
        return *totals, dist.get_rank(), type(caught(dist.barrier))

    found = cluster.run(3, task, join=scheduled)
    assert found[1:] == [(7, 2, 2, rank, MembershipChanged) for rank in (1, 2)]


def test_a_second_world_after_a_loss_works_only_at_the_size_that_it_is_told(cluster):
    def task(rank):
        dist.init_process_group("groupcomm")
        dist.barrier()
        if rank == 0:
            die()
        assert isinstance(caught(count), MembershipChanged)
        dist.destroy_process_group()
        dist.init_process_group("groupcomm")
        for call in count, dist.new_group, lambda: dist.send(torch.ones(1), 2 - rank):
            assert "was to have 3 tasks, but has 2" in str(caught(call))
        dist.destroy_process_group()
        dist.init_process_group("groupcomm", rank=rank - 1, world_size=2)
        return count()

    assert cluster.run(3, task, without=[0], join=scheduled) == [2, 2]


@pytest.mark.parametrize(
    ("fault", "flags"), [("early", []), ("late", ["--respawn"]), slow("late", [])]
)
def test_the_launcher_fails_and_no_wrong_mean_is_seen(tmp_path, fault, flags):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "def strike(when):\n"
        "    if (when, os.environ['RANK']) == (sys.argv[1], '0'): os.kill(os.getpid(), 9)\n"
        "strike('early')\n"
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('groupcomm')\n"
        "strike('late')\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "print(total / int(os.environ['WORLD_SIZE']))\n"
    )
    done = command("run", "-n", 2, *flags, "train.py", fault, cwd=tmp_path)
    assert done.returncode and not done.stdout and "MembershipChanged" in done.stderr, done.stderr


def test_the_launcher_fails_though_no_survivor_makes_a_call(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "if os.environ['RANK'] == '0': sys.exit(3)\n"
        "import torch.distributed as dist\n"
        "dist.init_process_group('groupcomm')\n"
    )
    assert command("run", "-n", 2, "train.py", cwd=tmp_path).returncode == 3


def test_healing_cannot_be_enabled_late(cluster):
    (error,) = cluster.run(1, lambda _: caught(enable_healing), join=stock_world)
    assert isinstance(error, ConfigError) and "after init_process_group" in str(error)


def test_local_sgd_makes_the_world_and_its_earlier_subgroups_heal(cluster):
    def task(rank):
        model = network()
        optimizer = LocalSGD(torch.optim.SGD(model.parameters(), lr=0.1), 1)
        dist.init_process_group("groupcomm")
        everyone = dist.new_group()
        dist.barrier()
        if rank == 0:
            die()
        await_departure("w0")
        optimizer.step()
        return count(), count(everyone), dist.get_rank()

    assert cluster.run(3, task, without=[0], join=scheduled) == [(2, 2, 0), (2, 2, 1)]


def test_a_mesh_stays_fixed_when_elastic_comes(cluster):
    def task(group):
        init_device_mesh("cpu", (2,))
        Elastic(network())
        return die() if group.task == "w1" else caught(count)

    (error,) = cluster.run(2, task, without=[1], join=stock_world)
    assert "DeviceMesh" in str(error)


def test_training_takes_over_a_world_that_starts_short_and_heals_it(cluster):
    train = job("replicated", {("w1", "forward", 1): die}, steps=2)

    def task(rank):
        os.environ |= {"GROUPCOMM_MIN_TASKS": "2", "SLURM_NTASKS": "3"}
        dist.init_process_group("groupcomm")
        return train(f"w{rank}")[1], count()

    assert cluster.run(2, task, without=[1], join=scheduled) == [({0: 1, 1: 2}, 1)]
