"""In a world that heals, a call that fits only the old ranks raises on every survivor."""

import inspect

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_gather_object, broadcast_object_list
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from groupcomm import MembershipChanged
from tests.cluster import caught, die
from tests.torch_tasks import data, network, weights, world


def lose(rank):
    """Kill a rank, and let the survivors meet that in a call of their own."""
    if dist.get_rank() == rank:
        die()
    dist.barrier()


def test_buffers_and_ranks_of_the_old_size_raise_on_every_survivor(cluster):
    def task(_):
        stored, ends = dist.get_rank(), dist.new_group([1, 2])
        lose(0)
        is_root = dist.get_rank() == 0

        def rows():
            return list(torch.zeros(3, 2))

        calls = [
            lambda: dist.all_gather(rows(), torch.ones(2)),
            lambda: dist.all_gather(rows(), torch.ones(2), async_op=True).wait(),
            lambda: dist.all_gather_into_tensor(torch.zeros(6), torch.ones(2)),
            lambda: dist.reduce_scatter(torch.zeros(2), rows()),
            lambda: dist.reduce_scatter_tensor(torch.zeros(2), torch.ones(6)),
            lambda: dist.all_to_all(rows(), rows()),
            lambda: dist.all_to_all_single(torch.zeros(3), torch.ones(3)),
            lambda: dist.all_to_all_single(torch.zeros(6), torch.ones(6), [2] * 3, [2] * 3),
            lambda: dist.gather(torch.ones(2), rows() if is_root else None),
            lambda: dist.gather(torch.ones(2), rows() if stored == 0 else None),
            lambda: dist.scatter(torch.ones(2), rows() if is_root else None),
            lambda: dist.scatter(torch.ones(2), rows() if stored == 1 else None, src=1),
            lambda: dist.broadcast(torch.ones(2), 2),
            lambda: dist.broadcast(torch.ones(2), 2, group=ends),
            lambda: dist.reduce(torch.ones(2), 2),
            lambda: dist.send(torch.ones(2), 2),
            lambda: dist.recv(torch.ones(2), 2),
            lambda: all_gather_object([None] * 3, 1),
            lambda: dist.gather_object(1, [None] * 3 if is_root else None),
            lambda: dist.scatter_object_list([None], [1, 2, 3] if is_root else None),
            lambda: broadcast_object_list([None], 2),
            lambda: dist.new_group([0, 1, 2]),
        ]
        for call in calls:
            error = caught(call)
            assert type(error) is MembershipChanged, (inspect.getsource(call), error)
            assert error.lost == ("w0",) and "--max-restarts" in str(error)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert cluster.run(3, task, without=[0], join=world) == [2, 2]


def die_at_call(number):
    """Let the next calls through, up to that one."""
    handle = dist.group.WORLD.handle
    usual, count = handle.call, iter(range(99))
    handle.call = lambda *call: die() if next(count) == number else usual(*call)


@pytest.mark.parametrize("call", [0, 1])
def test_an_object_arrives_whichever_call_of_its_broadcast_meets_the_loss(cluster, call):
    def task(group):
        if group.task == "w0":
            die_at_call(call)
        box = [{"best": 0.9} if group.task == "w1" else None]
        broadcast_object_list(box, src=1)
        return box

    assert cluster.run(3, task, without=[0], join=world) == [[{"best": 0.9}]] * 2


@pytest.mark.parametrize("call", [0, 1])
@pytest.mark.parametrize("helper", ["all_gather", "gather", "scatter", "by hand"])
def test_a_helper_of_several_calls_sees_one_membership_or_raises(cluster, helper, call):
    def task(group):
        is_root, slots = group.task == "w1", [None] * 3
        if group.task == "w0":
            die_at_call(call)

        def by_hand():
            length = torch.tensor(5 * is_root)
            dist.broadcast(length, 1)
            dist.broadcast(text := torch.full([length], 7 * is_root), 1)
            assert text.tolist() == [7] * 5
            raise LookupError

        helpers = {
            "all_gather": lambda: all_gather_object(slots, 1),
            "gather": lambda: dist.gather_object(1, slots if is_root else None, dst=1),
            "scatter": lambda: dist.scatter_object_list([0], slots if is_root else None, src=1),
            "by hand": by_hand,
        }
        return type(caught(helpers[helper])), dist.barrier()

    ending = LookupError if (helper, call) == ("by hand", 1) else MembershipChanged
    assert cluster.run(3, task, without=[0], join=world) == [(ending, None)] * 2


def test_the_error_of_a_call_that_nobody_waits_for_is_raised_by_the_next(cluster):
    def task(group):
        if group.task == "w2":
            die()
        dist.all_gather(list(torch.zeros(3, 1)), torch.ones(1), async_op=True)
        return type(caught(dist.barrier)), dist.barrier()

    assert cluster.run(3, task, without=[2], join=world) == [(MembershipChanged, None)] * 2


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_ddp_on_a_mesh_raises_on_every_survivor(cluster, shape):
    def task(group):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
        model = DistributedDataParallel(network(), process_group=mesh.get_group("dp"))
        model(data(0)).sum().backward()
        if group.task == "w3":
            die()

        def train():
            while True:
                model(data(0)).sum().backward()

        return type(caught(train))

    assert cluster.run(4, task, without=[3], join=world) == [MembershipChanged] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_join_averages_over_the_survivors_that_have_inputs(cluster, victim):
    def task(_):
        rank, model, seen = dist.get_rank(), torch.nn.Linear(1, 1, bias=False), []
        wrapped = DistributedDataParallel(model)
        with wrapped.join(divide_by_initial_world_size=False):
            for step in range([3, 3, 1, 4][rank]):
                if (step, rank) == (2, victim):
                    die()
                model.zero_grad()
                wrapped(torch.tensor([float(rank)])).backward()
                seen.append(model.weight.grad.item())
                model.weight.data += 1
        return seen, weights(model)

    results = cluster.run(4, task, without=[victim], join=world)
    assert np.allclose(results[-1][0], [6 / 4, 4 / 3, (4 - victim) / 2, 3])
    assert all(found == results[-1][1] for _, found in results)
