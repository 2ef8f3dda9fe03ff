"""torch.distributed on groupcomm. `tests/torch_suite.py` runs torch's own tests besides."""

import contextlib
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import groupcomm
from tests.cluster import PATIENCE, caught, die, hear, tell, until
from tests.torch_tasks import data, gradient, network, weights, world


def stage_everything():
    """As if the tensors were on a GPU."""
    for module in ("staging", "ddp"):
        name = f"groupcomm.torch.backend.{module}"
        importlib.import_module(name).in_host_memory = lambda _: False


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("async_op", [False, True])
def test_collectives(cluster, async_op, staged):
    def task(_):
        rank = dist.get_rank()
        mine = torch.arange(6.0) + 10 * rank
        everyone = torch.arange(6.0) + 10 * torch.arange(3)[:, None]

        def call(function, *arguments):
            work = function(*arguments, async_op=async_op)
            assert not async_op or (work.wait() and work.is_completed())
            return arguments[0]

        def same(result, right):
            assert torch.equal(torch.stack(result) if isinstance(result, list) else result, right)

        def rows():
            return list(torch.zeros(3, 6))

        same(call(dist.all_reduce, mine.clone()), everyone.sum(0))
        same(call(dist.all_reduce, mine.clone(), dist.ReduceOp.MAX), everyone[2])
        same(call(dist.all_reduce, mine.bfloat16(), dist.ReduceOp.AVG), everyone[1].bfloat16())
        same(call(dist.all_reduce, mine.clone()[::2]), everyone.sum(0)[::2])
        same(call(dist.all_reduce, mine.to_sparse()).to_dense(), everyone.sum(0))
        same(call(dist.broadcast, mine.clone(), 2), everyone[2])
        same(call(dist.reduce, mine.clone(), 1), everyone.sum(0) if rank == 1 else mine)
        same(call(dist.all_gather, rows(), mine), everyone)
        same(call(dist.all_gather_into_tensor, torch.zeros(6, 3).T, mine[None]), everyone)
        share = slice(2 * rank, 2 * rank + 2)
        same(call(dist.reduce_scatter_tensor, torch.zeros(2), mine), everyone.sum(0)[share])
        uneven = call(dist.reduce_scatter, torch.zeros(rank + 1), list(mine.split([1, 2, 3])))
        same(uneven, everyone.sum(0).split([1, 2, 3])[rank])
        same(call(dist.all_to_all_single, torch.zeros(6), mine), everyone[:, share].flatten())
        same(call(dist.all_to_all, rows(), list(everyone)), mine.expand(3, 6))
        same(call(dist.scatter, torch.zeros(6), None if rank else list(everyone)), mine)
        gathered = None if rank else rows()
        call(dist.gather, mine, gathered)
        assert rank or torch.equal(torch.stack(gathered), everyone)
        future = dist.all_reduce(mine.clone(), async_op=True).get_future()
        same(future.wait()[0], everyone.sum(0))
        objects = [None] * 3
        dist.all_gather_object(objects, {rank})
        assert objects == [{0}, {1}, {2}]

        letter = torch.zeros(6)
        ring = [dist.irecv(letter, (rank - 1) % 3), dist.isend(mine, (rank + 1) % 3)]
        assert all(work.wait() for work in ring)
        same(letter, everyone[rank - 1])
        if rank:
            return dist.send(mine, 0, tag=5)
        assert {dist.recv(letter, tag=5), dist.recv(letter, tag=5)} == {1, 2}
        return None

    cluster.run(3, task, join=world, before=stage_everything if staged else None)


@pytest.mark.parametrize("staged", [False, True])
def test_calls_on_other_parts_of_a_tensor_do_not_wait_for_a_pending_one(cluster, staged):
    def task(_):
        table, lone = torch.arange(8.0).view(2, 4), torch.ones(2).to_sparse()
        if dist.get_rank():
            dist.recv(table[:, 3], 0)  # so none of rank 0's sums can end before its send
        works = [dist.all_reduce(part, async_op=True) for part in (lone, table[:, 0], table[:, 1])]
        if not dist.get_rank():
            works += [dist.irecv(table[:, 3], 1), dist.isend(table[:, 2], 1)]
        else:
            dist.send(table[:, 3], 0)
        assert all(work.wait() for work in works)
        return table.tolist()

    found = cluster.run(2, task, join=world, before=stage_everything if staged else None)
    assert found == [[[0, 2, 2, 2], [8, 10, 6, 6]]] * 2


def test_a_call_on_a_view_sees_the_result_of_a_pending_call_that_crosses_it(cluster):
    def task(_):
        table = torch.ones(2, 4)
        works = [dist.all_reduce(part, async_op=True) for part in (table[:, 0], table[0, ::2])]
        assert all(work.wait() for work in works)
        return table.tolist()

    assert cluster.run(2, task, join=world) == [[[4, 1, 2, 1], [2, 1, 1, 1]]] * 2


def test_a_call_takes_the_pending_results_of_functional_collectives(cluster):
    def work(_):
        from torch.distributed._functional_collectives import all_reduce

        parts = [all_reduce(torch.ones(2), "sum", dist.group.WORLD) for _ in range(2)]
        dist.reduce_scatter(share := torch.empty(2), parts)
        return share.tolist()

    assert cluster.run(2, work, join=world) == [[4, 4]] * 2


def test_mistakes_raise_on_all_and_through_futures(cluster):
    def task(_):
        wrong = torch.ones(2, dtype=[torch.float32, torch.int32][dist.get_rank()])
        assert isinstance(caught(dist.all_reduce, wrong), groupcomm.CollectiveMismatch)
        future = dist.all_reduce(wrong, async_op=True).get_future()
        assert "CollectiveMismatch" in str(caught(future.wait))
        too_large = torch.ones(2 + dist.get_rank())
        assert isinstance(caught(dist.broadcast, too_large, 0), groupcomm.CollectiveMismatch)
        if dist.get_rank():
            return type(caught(dist.recv, wrong, 0))
        return dist.send(wrong, 1)

    assert cluster.run(2, task, join=world) == [None, groupcomm.CollectiveMismatch]


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}])
@pytest.mark.parametrize(("victim", "moment"), [(0, "forward"), (0, "midway"), (2, "midway")])
def test_the_step_of_a_death_has_the_survivors_mean(cluster, victim, moment, options):
    def task(group):
        rank, model = dist.get_rank(), network(dist.get_rank(), normalised=True)
        wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-4, **options)
        for step in range(4):
            if step == 2 and rank == victim:
                if moment == "forward":
                    die()
                # The other buckets are averaged with this task's part in them.
                calls = group.stats().calls + 2
                model[0].weight.register_hook(
                    lambda _, calls=calls: (until(lambda: group.stats().calls > calls), die())
                )
            model.zero_grad()
            wrapped(data(rank, step)).square().mean().backward()
            if step >= 2:
                tell((gradient(model), dist.get_rank(), dist.get_world_size()))

    survivors = [rank for rank in range(3) if rank != victim]
    workers = cluster.start(3, task, join=world)
    for step in (2, 3):
        model = network(normalised=True)
        for rank in survivors:
            (model(data(rank, step)).square().mean() / 2).backward()
        for new_rank, rank in enumerate(survivors):
            found, *place = workers[rank].event()
            assert np.allclose(found, gradient(model), atol=1e-12) and place == [new_rank, 2]


def test_a_users_sum_stays_a_sum_and_a_lost_root_raises(cluster):
    def task(_):
        if dist.get_rank() == 0:
            die()
        assert isinstance(caught(dist.broadcast, torch.ones(1), 0), groupcomm.RootLost)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert cluster.run(3, task, without=[0], join=world) == [2, 2]


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="needs a newer torch"
)
def test_subgroups_keep_their_ranks_right_after_a_loss(cluster):
    def task(group):
        backwards = dist.new_group([3, 2, 0], sort_ranks=False)
        if group.task == "w0":
            die()
        dist.barrier()
        later = dist.new_group([0, 2])
        if group.task == "w1":
            return dist.get_process_group_ranks(later)
        value = torch.tensor(float(group.task[1]))
        dist.barrier(backwards)
        dist.broadcast(value, src=2, group=backwards)
        return value.item(), dist.get_rank(backwards), dist.get_process_group_ranks(backwards)

    assert cluster.run(4, task, without=[0], join=world) == [[0, 2], (3, 1, [2, 1]), (3, 0, [2, 1])]


def test_new_group_does_not_wait_for_the_dead(cluster):
    def task(_):
        return die() if dist.get_rank() else caught(dist.new_group, [0, 1]).lost

    assert cluster.run(2, task, without=[1], join=world) == [("w1",)]


def train(model, wrapped, steps, ranks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        wrapped(torch.cat([data(rank, step) for rank in ranks])).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("staged", [False, True])
def test_ddp_matches_gloo_after_50_steps(cluster, tmp_path, staged):
    def gloo(driver, task, timeout, min_tasks):
        store = f"file://{tmp_path}/store"
        dist.init_process_group("gloo", store, rank=int(task[1]), world_size=min_tasks)
        return contextlib.nullcontext()

    def task(_):
        model = network(dist.get_rank())
        wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        return weights(train(model, wrapped, 50, [dist.get_rank()]))

    cluster.environment["GLOO_SOCKET_IFNAME"] = "lo"
    found = cluster.run(3, task, join=world, before=stage_everything if staged else None)
    assert all(np.array_equal(ours, found[0]) for ours in found)
    assert np.allclose(found[0], cluster.run(3, task, join=gloo)[0], rtol=0, atol=1e-12)


def test_a_compiled_wrapper_heals(cluster):
    def task(_):
        rank, model = dist.get_rank(), network()
        wrapped = torch.compile(DistributedDataParallel(model), backend="aot_eager")
        train(model, wrapped, 2, [0])
        if rank == 0:
            die()
        return weights(train(model, wrapped, 2, [rank]))

    alone = network()
    train(alone, alone, 2, [0])
    train(alone, alone, 2, [1, 2])
    for found in cluster.run(3, task, without=[0], join=world):
        assert np.allclose(found, weights(alone))


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_fsdp2_trains_and_then_refuses_to_go_on_without_a_shard(cluster, shape):
    def task(_):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        model, rank = fully_shard(network(), mesh=mesh), dist.get_rank()
        train(model, model, 3, [rank])
        tell(torch.cat([p.full_tensor().detach().flatten() for p in model.parameters()]).numpy())
        hear()
        if rank == 3:
            die()
        errors = [caught(train, model, model, 1, [rank])]
        if shape == (4,):  # not even a call that could heal lets the next ones go wrong
            errors.append(caught(dist.all_reduce, torch.ones(1)))
        return [type(error) for error in errors]

    workers, alone = cluster.start(4, task, join=world), network()
    train(alone, alone, 3, range(4))
    for worker in workers:
        assert np.allclose(worker.event(), weights(alone))
    for worker in workers:
        worker.say()
    assert {kind for worker in workers[:3] for kind in worker.result()} == {
        groupcomm.MembershipChanged
    }


STOCK_SCRIPT = """
import os, sys, torch, torch.distributed as dist
assert "groupcomm" not in sys.modules
dist.init_process_group("groupcomm")
assert dist.get_rank() == int(os.environ["RANK"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
for step in range(3):
    model.zero_grad()
    model(torch.full([1], float(os.environ["RANK"]))).backward()
    print(f"step {step}: {model.module.weight.grad.item()} of {dist.get_world_size()}\\n", end="")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "stock.py").write_text(STOCK_SCRIPT)
    return tmp_path / "stock.py"


def test_torchrun_needs_no_driver_and_leaves_none(script):
    def sidecars():
        processes = psutil.process_iter(["cmdline"])
        return {p.pid for p in processes if "groupcomm.launch.sidecar" in (p.info["cmdline"] or ())}

    before, torchrun = sidecars(), Path(sys.executable).with_name("torchrun")
    done = subprocess.run(
        [torchrun, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0 and done.stdout.count("step 2: 0.5 of 2") == 2, done.stderr
    until(lambda: sidecars() <= before)


def test_the_driver_that_rank_0_starts_outlives_it(cluster, tmp_path):
    def alone(driver, task, timeout, min_tasks):
        store = f"file://{tmp_path}/store"
        groupcomm.torch.enable_healing()
        dist.init_process_group("groupcomm", store, rank=int(task[1]), world_size=min_tasks)
        return groupcomm.torch.group_of()

    def task(_):
        if dist.get_rank() == 0:
            die()
        dist.barrier()
        return dist.get_world_size()

    assert cluster.run(3, task, without=[0], join=alone) == [2, 2]


def test_joined_ranks_do_not_garble_which_parameters_were_used(cluster):
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

        def forward(self, inputs):
            return self.used(inputs)

    def task(_):
        torch.use_deterministic_algorithms(True)  # which fills uninitialized memory
        wrapped = DistributedDataParallel(model := Two(), find_unused_parameters=True)
        with wrapped.join():
            for _ in range(40 if dist.get_rank() == 0 else 0):
                wrapped(torch.ones(1)).backward()
        counts = wrapped.reducer._get_local_used_map()
        return model.unused.weight.grad is None, counts.tolist()

    assert cluster.run(3, task, join=world)[0] == (True, [3, 3, 0, 0])
