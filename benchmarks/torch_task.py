"""One of two tasks that make small `torch.distributed` calls on groupcomm, in turn."""

import os
import sys
import warnings

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.calls import Call, serve, take_turns

LENGTH = 256  # float32 elements


class Done(dist.Work):
    def wait(self, timeout=None):
        return True


class Idle(dist.ProcessGroup):
    """A backend in Python that does nothing, which leaves the cost of torch's own wrapper."""

    def allreduce(self, tensors, opts):
        return Done()


def largest(number):
    tensor = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def measure():
    # The two cancel, so that their sum stays finite however often it is taken in place.
    values = [np.arange(1, LENGTH + 1, dtype=np.float32) * sign for sign in (1, -1)]
    own = values[dist.get_rank()]
    summed, shared, gathered = torch.zeros(LENGTH), torch.zeros(LENGTH), torch.zeros(2 * LENGTH)
    part, sums = torch.tensor(own), (np.zeros(LENGTH), summed.numpy(), own)
    idle = Idle(0, 1)
    calls = {
        "all_reduce": Call(lambda: dist.all_reduce(summed), *sums),
        "all_reduce, async_op": Call(lambda: dist.all_reduce(summed, async_op=True).wait(), *sums),
        "idle": Call(lambda: dist.all_reduce(part, group=idle), own, part.numpy(), own),
        "idle, async_op": Call(
            lambda: dist.all_reduce(part, group=idle, async_op=True).wait(), own, part.numpy(), own
        ),
        "broadcast": Call(lambda: dist.broadcast(shared, 0), values[0], shared.numpy(), own),
        "all_gather_into_tensor": Call(
            lambda: dist.all_gather_into_tensor(gathered, part),
            np.concatenate(values),
            gathered.numpy(),
        ),
    }
    return take_turns(calls, largest)


def main():
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)
    store, rank = f"file://{sys.argv[2]}.store", int(os.environ["RANK"])
    dist.init_process_group("groupcomm", init_method=store, rank=rank, world_size=2)
    serve(measure)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
