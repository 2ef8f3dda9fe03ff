"""Tensors on an accelerator: a real GPU if there is one, and the pretend one."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from groupcomm.errors import ArgumentError
from groupcomm.torch import Elastic, devices
from tests import accelerator
from tests.accelerator import NAME
from tests.cluster import caught, tell, until
from tests.torch_tasks import data, network, stock_world, world


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_wait_on_any_stream_sees_the_result(cluster):
    def task(_):
        tensor, seen = torch.ones(1 << 24, device="cuda"), []
        work = dist.all_reduce(tensor, async_op=True)
        torch.cuda._sleep(1 << 28)  # holds the copy back
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                work.wait()
                seen.append(tensor.min().item())
        return seen

    assert cluster.run(2, task, join=world) == [[2, 2]] * 2


def test_results_reach_any_stream_that_waits_and_no_other_device_is_used(cluster):
    started = cluster.folder / "started"

    def task(group):
        accelerator.install()
        torch.accelerator.set_device_index(3)
        torch.accelerator.set_stream(torch.Stream())
        tensor, seen = torch.ones(4, device=NAME), []
        if group.rank:  # so that the engine's own thread delivers rank 0's result
            until(started.exists)
        work = dist.all_reduce(tensor, async_op=True)
        if not group.rank:
            started.touch()
            until(lambda: work.done)
        for stream in (torch.Stream(), torch.Stream()):
            with stream:
                work.wait()
                seen.append(tensor.min().item())

        model, plain = DistributedDataParallel(network().to(NAME)), network()
        model(data(group.rank).to(NAME)).sum().backward()
        (plain(torch.cat([data(0), data(1)])).sum() / 2).backward()
        torch.testing.assert_close(model.module[0].weight.grad.cpu(), plain[0].weight.grad)
        return seen, accelerator.contexts()

    assert cluster.run(2, task, join=world) == [([2, 2], [3])] * 2


def test_each_scheduler_gives_a_task_its_own_device(cluster):
    cases = [
        ({"LOCAL_RANK": "2", "SLURM_LOCALID": "0"}, 2),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, 3),
        ({"MPI_LOCALRANKID": "4"}, 4),
        ({"SLURM_LOCALID": "5", "SLURM_PROCID": "9", "SLURM_NTASKS": "12"}, 5),
        ({"JOB_COMPLETION_INDEX": "14"}, 6),
        ({}, 0),
    ]

    def task(_):
        accelerator.install()
        for variables, index in cases:
            torch.accelerator.set_device_index(0)
            os.environ.update(variables)
            assert devices.choose_device(None, None) == torch.device(NAME, index)
            assert torch.accelerator.current_device_index() == index
            for name in variables:
                del os.environ[name]
        assert devices.choose_backend(None, torch.device(NAME)) == accelerator.BACKEND
        assert devices.choose_device("gloo", None) == torch.device("cpu")
        for missing in "xpu", f"{NAME}:8":
            assert isinstance(caught(devices.choose_device, None, missing), ArgumentError)

    cluster.run(1, task)


def test_host_memory_pins_only_what_was_asked_for_and_until_its_last_view_is_gone(cluster):
    def task(_):
        accelerator.install()
        device, nbytes = torch.device(NAME, 0), (1 << 20) + 1
        part = devices.host_memory(nbytes, device)[8:16].fill_(7)
        assert part.is_pinned() and accelerator.pinned_bytes() == nbytes
        sent = part.to(device, non_blocking=True)
        assert sent.tolist() == [7] * 8
        del part
        assert accelerator.pinned_bytes() == 0

    cluster.run(1, task)


def test_elastic_gives_a_newcomer_the_state_on_its_own_device(cluster):
    def task(group):
        accelerator.install()
        index = int(group.task[1]) + 1
        torch.accelerator.set_device_index(index)
        model = network(seed=index).to(NAME)
        optimizer = torch.optim.AdamW(model.parameters())
        extra = {"total": [torch.zeros(1, device=NAME)], "seed": torch.full([1], index)}
        elastic = Elastic(model, optimizer=optimizer, extra=extra)
        for step in elastic.steps(4):
            if step == 1 and group.task == "w0":
                tell()
                until(group.topology_changes)
            elastic(data(step).to(NAME)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            extra["total"][0] += 1
        assert extra["seed"].is_cpu and accelerator.contexts() == [index]
        return extra["total"][0].item(), extra["seed"].item(), model[0].weight.tolist()

    founder = cluster.spawn("w0", task, join=stock_world)
    founder.event()
    found = cluster.spawn("w1", task, join=stock_world).result()
    assert found == founder.result() and found[:2] == (4, 1)
