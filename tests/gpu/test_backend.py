"""groupcomm's own backend with tensors on a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gpu import DEVICE, needs_gpu
from tests.torch_tasks import data, network, stock_world

pytestmark = needs_gpu


def test_collectives_wait_for_the_stream_that_fills_their_tensors(cluster):
    def work(_):
        rank, size = dist.get_rank(), 2**20
        with torch.cuda.stream(torch.cuda.Stream()):
            own = torch.zeros(size, device=DEVICE)
            torch.cuda._sleep(10**8)
            own += rank + 1
            total, everyones = own.clone(), own.new_empty(2 * size)
            part, sent = own.new_empty(size // 2), own.bfloat16()
            dist.all_reduce(total, async_op=True).wait()
            dist.all_gather_into_tensor(everyones, own)
            dist.reduce_scatter_tensor(part, own)
            dist.broadcast(sent, 1)
            return [each.unique().tolist() for each in (total, everyones, part, sent)]

    assert cluster.run(2, work, join=stock_world) == [[[3], [1, 2], [3], [2]]] * 2


def test_ddp_gives_the_weights_of_one_process(cluster):
    def train(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            inputs = torch.cat([data(step, rank) for rank in ranks])
            model(inputs.to(DEVICE)).square().mean().backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    def work(_):
        wrapped = nn.parallel.DistributedDataParallel(network().to(DEVICE))
        return train(wrapped, [dist.get_rank()]), train(network().to(DEVICE), [0, 1])

    for found, expected in cluster.run(2, work, join=stock_world):
        assert found == pytest.approx(expected, abs=1e-12)
