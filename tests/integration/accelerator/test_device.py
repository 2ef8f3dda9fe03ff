"""The pretend accelerator itself: each mistake that it is there to catch must show on it."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests import accelerator
from tests.accelerator import NAME, backend
from tests.cluster import caught, until


@pytest.mark.slow
def test_mixed_devices_are_refused_and_a_missing_wait_gives_a_wrong_result(cluster):
    def task(_):
        accelerator.install()
        ones = torch.ones(4, device=NAME)
        for other in "cpu", f"{NAME}:1":
            assert "same device" in str(caught(torch.add, ones, torch.ones(4, device=other)))

        early = (ones * 2).to("cpu", non_blocking=True)
        assert early.isnan().all()
        torch.accelerator.synchronize()
        assert early.tolist() == [2] * 4

        side, tripled = torch.Stream(), ones * 3
        with side:
            assert tripled.sum().isnan().item()
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            assert tripled.sum().item() == 12

        source = torch.ones(4).pin_memory()
        sent = source.to(NAME, non_blocking=True)
        source.fill_(5)  # too soon
        assert sent.tolist() == [5] * 4

        accelerator.counts.clear()
        torch.zeros(10).to(NAME).exp()[:4].cpu()
        assert accelerator.counts == {"waits": 2, "bytes_to_device": 40, "bytes_to_host": 16}

        garbage = ones[torch.full([1], backend.GARBAGE, device=NAME)]
        assert "device-side assert" in str(caught(garbage.cpu))

    cluster.run(1, task)


def test_the_backend_has_nccls_habits(cluster):
    def task(_):
        accelerator.install()
        store, pairs = dist.HashStore(), []
        for name in "ab":
            own = dist.PrefixStore(name, store)
            pairs.append([backend.Communicator(own, rank, 2, None) for rank in range(2)])
        options = dist.AllreduceOptions()
        assert "only tensors on" in str(caught(pairs[0][0].allreduce, [torch.ones(1)], options))

        ones = torch.ones(2, 1, device=NAME)
        works = [each.allreduce([row], options) for each, row in zip(pairs[0], ones, strict=True)]
        assert ones.sum().item() == 2
        assert all(work.wait() for work in works) and ones.sum().item() == 4

        # The second ranks are as good as dead, for they make no further call.
        (first, _), (second, _) = pairs
        assert first.allreduce([ones[0]], options).wait()
        assert second.allreduce([ones[1]], options).wait()
        aborting = threading.Thread(target=first.abort)
        aborting.start()
        until(lambda: first._is_aborted)
        aborting.join(0.1)
        assert aborting.is_alive() and not torch.accelerator.current_stream().query()
        second.abort()
        aborting.join()
        assert ones.tolist() == [[backend.GARBAGE]] * 2

    cluster.run(1, task)
