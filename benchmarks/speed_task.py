"""One task of one library, which times a batch of calls whenever the benchmark asks."""

import contextlib
import dataclasses
import os
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np

import groupcomm
from groupcomm.bench.timing import Timer
from groupcomm.bench.workloads import group_call, make_workload


class Groupcomm:
    def __init__(self):
        self.group = groupcomm.join()
        self.rank, self.size = self.group.rank, self.group.size

    def largest(self, number):
        return self.group.allreduce(number, "max")

    def rejoin(self, task):
        if task == self.group.task:
            self.group.close()
            self.group = groupcomm.join()
            self.group.update_topology()
        else:
            self.group.barrier()
            self.group.update_topology(wait_for=self.size)
        self.rank = self.group.rank

    def prepare(self, work, form=None):
        group, value, out = self.group, work.value, work.out
        if form in (None, "out"):
            return work, group_call(group, work)
        if form in ("bfloat16", "int8"):
            return work, lambda: group.allreduce(value, out=out, compress=form)
        if form == "beside 200 ms of other work":
            start = partial(group.nonblocking.allreduce, value, out=out)
            return work, lambda: (start(), time.sleep(0.2))[0].result()
        if form == "copy":
            return work, lambda: np.copyto(out, value)
        if form == "in place":
            return work, lambda: group.allreduce(out, "max", out=out)
        if form.startswith("dict"):
            value = {f"layer{i}": part.copy() for i, part in enumerate(np.array_split(value, 200))}
        if form == "dict, out":
            out = {key: np.empty_like(part) for key, part in value.items()}
            return work, lambda: group.allreduce(value, out=out)
        return work, lambda: group.allreduce(value)


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self.world, self.maximum = MPI.COMM_WORLD, MPI.MAX
        self.rank, self.size = self.world.rank, self.world.size

    def largest(self, number):
        return self.world.allreduce(number, self.maximum)

    def prepare(self, work):
        name = {"broadcast": "Bcast", "reduce_scatter": "Reduce_scatter_block"}
        method = getattr(self.world, name.get(work.collective, work.collective.capitalize()))
        value, out = work.value, work.out
        buffer = out if self.rank else value
        calls = {"barrier": lambda: method(), "broadcast": lambda: method(buffer)}
        return work, calls.get(work.collective, lambda: method(value, out))


class Gloo:
    """Gloo works only in place, which spares it the copy that the others make."""

    def __init__(self):
        import torch
        import torch.distributed as dist

        self.torch, self.dist = torch, dist
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = f"file://{sys.argv[2]}.store"
        dist.init_process_group("gloo", init_method=store, rank=self.rank, world_size=self.size)

    def largest(self, number):
        tensor = self.torch.tensor(number, dtype=self.torch.float64)
        self.dist.all_reduce(tensor, self.dist.ReduceOp.MAX)
        return tensor.item()

    def prepare(self, work):
        tensor, dist = self.torch.from_numpy(work.out), self.dist
        if work.collective == "allgather":
            own = self.torch.from_numpy(work.value)
            return work, lambda: dist.all_gather(list(tensor), own)
        if work.collective == "broadcast":
            return unchecked(work), lambda: dist.broadcast(tensor, 0)
        return unchecked(work), lambda: dist.all_reduce(tensor)


class Stream:
    """Two tasks that only send each other their input, on one TCP connection."""

    def __init__(self):
        self.rank, self.size, self.sender = int(os.environ["RANK"]), 2, ThreadPoolExecutor(1)
        address = os.environ["FIRST_HOST"], 5000
        if self.rank:
            self.link = connect(address)
        else:
            self.link = socket.create_server(address).accept()[0]
        self.link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def exchange(self, own, theirs):
        sent = self.sender.submit(self.link.sendall, own)
        self.link.recv_into(theirs, 0, socket.MSG_WAITALL)
        sent.result()
        return theirs

    def largest(self, number):
        return max(number, self.exchange(np.array([float(number)]), np.empty(1)).item())

    def prepare(self, work):
        return unchecked(work), partial(self.exchange, work.value, np.empty_like(work.value))


def connect(address):
    while True:  # until the other task listens
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(0.01)


def unchecked(work):
    return dataclasses.replace(work, expected=None)


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib()


def main():
    library = {"groupcomm": Groupcomm, "mpi": Mpi, "gloo": Gloo, "tcp": Stream}[sys.argv[1]]()
    timer = baseline = None
    with Client(sys.argv[2]) as benchmark:
        while order := benchmark.recv():
            if order == "batch":
                benchmark.send((timer.batch(), timer.wrong))
            elif order == "memory":
                benchmark.send(peak_mib() - baseline)
            elif order[0] == "rejoin":
                benchmark.send(library.rejoin(order[1]))
            else:
                timer = work = None
                collective, nbytes, seconds, *form = order
                work = make_workload(collective, nbytes, "float32", library.rank, library.size)
                work = unchecked(work) if form else work
                work.spoil()
                baseline = reset_peak()
                timer = Timer(*library.prepare(work, *form), library.largest, seconds)
                benchmark.send(None)


if __name__ == "__main__":
    main()
