"""A backend of torch.distributed that has NCCL's habits, as torch's ProcessGroupNCCL shows them.

- It takes only device tensors, and a collective is a kernel: `wait` orders streams and no more.
- A kernel waits for a dead peer until it is aborted. It then leaves garbage, and reports success.
- An abort frees memory, so it waits for the whole device, and for other communicators' kernels.
- Connecting goes on in the background. The first call waits for it, with a lock that `abort` needs.
- An abort in the middle of a call crashes the process, and so does an exit with a group left open.
"""

import atexit
import contextlib
import os
import secrets
import threading
import time
from collections import defaultdict
from multiprocessing.connection import Client, Listener

import torch
import torch.distributed as dist

from tests.accelerator import streams
from tests.accelerator.operators import NAME, on_host

BACKEND = "pccl"
GARBAGE = 77
_ErrorType = torch._C._distributed_c10d.ErrorType
_REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}

communicators = []  # that have not been aborted
# For a test's faults: at "connect", when a call is "waiting" for that, in a "call", in an "abort".
hooks = defaultdict(lambda: lambda: None)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


class _Work(dist.Work):
    def __init__(self, end, device):
        super().__init__()
        self._end, self._device = end, device

    def wait(self, timeout=None):
        streams.current(self._device).wait_for(self._end)
        return True

    def is_completed(self):
        return self._end.poll()


class Communicator(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._device = torch.device(NAME, torch.accelerator.current_device_index())
        self._stream = streams.of(torch.Stream(self._device))
        self._mutex, self._connected = threading.Lock(), threading.Event()
        self._links, self._ends, self._inbox = {}, [], defaultdict(dict)
        self._is_aborted = self._is_cut = False
        self.variables = {name: value for name, value in os.environ.items() if "NCCL_" in name}
        self._patience = int(self.variables.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800))
        if rank == 0:
            store.set("id", secrets.token_hex(8))
        self._id = store.get("id").decode()
        communicators.append(self)
        _start(self._connect)

    def _connect(self):
        hooks["connect"]()
        rank, size = self.rank(), self.size()
        with Listener(f"\0{self._id}.{rank}", backlog=size) as listener:
            for peer in range(rank):
                while peer not in self._links:
                    if self._is_aborted:
                        return
                    try:
                        link = Client(f"\0{self._id}.{peer}")
                        link.send(rank)
                        self._links[peer] = link
                    except ConnectionError:
                        time.sleep(0.005)
            for _ in range(rank + 1, size):
                link = listener.accept()
                self._links[link.recv()] = link
        for peer, link in self._links.items():
            _start(self._receive, peer, link)
        self._connected.set()

    def _receive(self, peer, link):
        """A peer's part shows that it waits, so this task's kernel has to run too."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, data = link.recv()
                with streams.changed:
                    self._inbox[number][peer] = data
                    if number < len(self._ends):
                        self._ends[number].poll()
                    streams.changed.notify_all()

    def cut(self):
        """Fail as a network does, though every task lives."""
        self._is_cut = True

    def get_error(self):
        return _ErrorType.COMM_ERROR if self._is_cut else _ErrorType.SUCCESS

    def _get_backend(self, device):
        return self

    def abort(self):
        with self._mutex, streams.changed:
            self._is_aborted = True
            streams.changed.notify_all()
        streams.wait(*streams.ends(self._device.index), is_counted=False)
        hooks["abort"]()
        communicators.remove(self)

    def _launch(self, parts, outputs, combine, opts):
        """Send each rank its part, and give `combine` those that come, and the outputs."""
        if any(tensor.device != self._device for tensor in (*parts, *outputs)):
            raise ValueError(f"{BACKEND} takes only tensors on {self._device}")
        if not all(tensor.is_contiguous() for tensor in (*parts, *outputs)):
            raise ValueError("Tensors must be contiguous")
        with self._mutex:
            if self._is_aborted:
                raise dist.DistBackendError(f"{BACKEND} communicator was aborted")
            if not self._connected.is_set():
                hooks["waiting"]()
            if not self._connected.wait(self._patience):
                raise dist.DistBackendError(f"{BACKEND} timeout in connecting")
        hooks["call"]()
        if self._is_aborted:
            os.abort()
        views = [[on_host(tensor).view(-1) for tensor in each] for each in (parts, outputs)]
        current = streams.current(self._device)
        stream = self._stream if getattr(opts, "asyncOp", True) else current
        with streams.changed:
            number = len(self._ends)
            stream.wait_for(current.record())
            kernel = self._exchange(number, *views, combine)
            self._ends.append(end := stream.launch(lambda: next(kernel, True)))
            if self._inbox[number]:
                end.poll()
        return _Work(end, self._device)

    def _exchange(self, number, parts, outputs, combine):
        inbox = self._inbox[number]
        for peer, part in enumerate(parts):
            data = bytearray(part.view(torch.uint8).numpy()) if len(part) else b""
            if peer == self.rank():
                inbox[peer] = data
            elif not (self._is_aborted or self._is_cut):
                _start(self._send, peer, (number, data))
        while not self._is_aborted and (len(inbox) < self.size() or self._is_cut):
            yield False
        if self._is_aborted:
            for output in outputs:
                output.fill_(GARBAGE)
            return
        kind = parts[0].dtype
        received = [data for _, data in sorted(self._inbox.pop(number).items())]
        rows = [torch.frombuffer(d, dtype=kind) if d else parts[0][:0] for d in received]
        combine(rows, *outputs)

    def _send(self, peer, message):
        with _sending[self._id, peer], contextlib.suppress(OSError):
            self._links[peer].send(message)

    def _reduce(self, parts, output, opts):
        reduce = _REDUCTIONS[opts.reduceOp.op.name]
        return self._launch(
            parts, [output], lambda rows, out: out.copy_(reduce(torch.stack(rows), 0)), opts
        )

    def _concatenate(self, parts, output, opts):
        return self._launch(parts, [output], lambda rows, out: out.copy_(torch.cat(rows)), opts)

    def allreduce(self, tensors, opts):
        return self._reduce(tensors * self.size(), tensors[0], opts)

    def reduce_scatter_single(self, output, tensor, opts):
        return self._reduce(tensor.view(self.size(), -1).unbind(), output, opts)

    def all_gather_single(self, output, tensor, opts):
        return self._concatenate([tensor] * self.size(), output, opts)

    def allgather(self, outputs, tensors, opts):
        def fill(rows, *outs):
            torch._foreach_copy_(outs, rows)

        return self._launch(tensors * self.size(), outputs[0], fill, opts)

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        parts = [tensors[0].view(-1)[: None if root == self.rank() else 0]] * self.size()
        outputs = [] if root == self.rank() else tensors
        return self._launch(
            parts, outputs, lambda rows, *outs: [out.copy_(rows[root]) for out in outs], opts
        )

    def all_to_all_single(self, output, tensor, output_sizes, sizes, opts):
        parts = tensor.split_with_sizes(sizes or [len(tensor) // self.size()] * self.size())
        return self._concatenate(parts, output, opts)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single


_sending = defaultdict(threading.Lock)


def _crash_if_open():
    """torch's monitor thread would call a store that is written in Python, as Python ends."""
    if any(each._connected.is_set() for each in communicators):
        os.abort()


def register():
    dist.Backend.register_backend(BACKEND, Communicator, devices=[NAME])
    atexit.register(_crash_if_open)
