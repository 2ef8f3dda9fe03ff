"""Wraps a process group of another backend, so that a loss ends every wait in it at once.

Gloo's `abort` interrupts nothing, so its waits are short ones that can be given up, and the group
is left behind. Any other backend is aborted. Work that was aborted may report success and leave
garbage, so a wait counts only if no loss is known when it ends.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from groupcomm.errors import MembershipChanged
from groupcomm.interruptions import is_interruption
from groupcomm.torch import private, rescue
from groupcomm.transport.resources import start_thread

DEPARTURE = "one of its tasks has left"
_LOOK = timedelta(milliseconds=20)
_CONNECT_SECONDS = 120
_CALL_SECONDS = 0.25  # a call that takes longer waits for a lost task, and only an abort ends it

_NCCL_SETTINGS = {
    # torch's own handling of an error ends the process.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
_NCCL_DEFAULTS = {
    # While it waits for a connection, torch holds a lock that an abort needs: else for 30 minutes.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(_CONNECT_SECONDS),
    # After an error, torch would sleep for a minute so that all ranks can write their traces.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # Otherwise NCCL connects in the middle of later calls, where an abort is not safe.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_NVLS_ENABLE": "0",
}

# Gloo's groups with their unfinished work. Freeing one would wait for that work, even at exit.
_left_behind: list[tuple[Any, list[Any]]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_left_behind))


def _nccl_arguments(device: torch.device) -> dict[str, Any]:
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0  # or it could not be aborted while it connects
    return {"backend_options": options, "device_id": device}


def _set_nccl_variables() -> None:
    for name, value in (_NCCL_DEFAULTS | dict(os.environ) | _NCCL_SETTINGS).items():
        if os.environ.get(name) != value:  # a write could race with a read on NCCL's threads
            os.environ[name] = value


class AbortableGroup(private.ProcessGroupBase):
    """Passes collectives on to the backend. `is_broken` tells whether a loss is known."""

    is_transient = True
    skips_call: Callable[[str], bool] | None = None  # may refuse a call, and skips none here

    def __init__(
        self,
        backend: str,
        rank: int,
        size: int,
        device: torch.device,
        is_broken: Callable[[], bool],
        after_wait: Callable[[], None],
    ) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        self._backend, self._is_broken, self.device = backend, is_broken, device
        self._after_wait = after_wait
        self._inner: Any = None
        self._unfinished: dict[int, Any] = {}  # Gloo's work
        self._calling = threading.Lock()
        self._must_abort, self._aborted = threading.Event(), threading.Event()
        self._is_connected = False
        self.failure = ""  # why a call here has raised, if one has

    def connect(self, store: dist.Store, name: str, timeout: timedelta) -> None:
        """Make the backend's group, on a thread that can be left waiting for a dead task."""
        if self.device.type != "cpu":
            _set_nccl_variables()
            private.launch_kernels_without_gil()
        made: Future[None] = Future()

        def make() -> None:
            try:
                self._make(store, name, timeout)
                made.set_result(None)
            except BaseException as error:
                made.set_exception(error)

        self._store = store  # torch holds only its C++ half
        start_thread("groupcomm-connecting", make)
        start_thread("groupcomm-aborting", functools.partial(self._abort_when_asked, made))
        while not wait([made], _LOOK.total_seconds()).done:
            self.check()
        self._is_connected = True
        self.attempt(made.result)

    def _make(self, store: dist.Store, name: str, timeout: timedelta) -> None:
        self._use_own_device()
        more = _nccl_arguments(self.device) if self._backend == "nccl" else {}
        place = name, self.rank(), self.size()
        self._inner = private.make_process_group(self._backend, store, *place, timeout, **more)
        if self.device.type != "cpu" and self._backend != "gloo" and not self._must_abort.is_set():
            # NCCL connects in the background, and it is the first call that waits for that.
            first = [torch.zeros(1, device=self.device)]
            if work := self._inner.allreduce(first, dist.AllreduceOptions()):
                work.wait()

    def _use_own_device(self) -> None:
        if self.device.type != "cpu":  # a new thread starts on device 0
            torch.accelerator.set_device_index(self.device.index or 0)

    def getBackendName(self) -> str:
        return self._backend

    name = getBackendName

    def abort(self) -> None:
        """Begin to end whatever is under way. Any thread may call this, and it never blocks."""
        self._must_abort.set()

    shutdown = abort

    def await_abort(self, seconds: float) -> None:
        """Wait until the backend has freed its resources, unless it was still connecting."""
        if self._is_connected:
            self._aborted.wait(seconds)

    def _abort_when_asked(self, made: Future[None]) -> None:
        """Each group has its own thread, as NCCL's abort waits for the other groups' kernels."""
        self._must_abort.wait()
        while not wait([made], _CONNECT_SECONDS).done and self._inner is None:
            pass
        if self._calling.acquire(timeout=_CALL_SECONDS):  # NCCL allows no call during an abort
            self._calling.release()
        inner, self._inner = self._inner, None
        if inner is not None and self._backend == "gloo":
            _left_behind.append((inner, self._unfinished.values()))  # type: ignore[arg-type]
        elif inner is not None:
            with contextlib.suppress(RuntimeError):  # not every backend has an abort
                self._use_own_device()
                inner.abort()
        del inner
        self._aborted.set()

    def reported_error(self) -> str:
        """Return the error that the backend has met in the background, if any."""
        inner = self._inner
        return "" if inner is None else private.backend_error(inner, self.device)

    def check(self) -> None:
        """Raise if a loss is known."""
        if self._is_broken() or self._must_abort.is_set():
            self._fail(DEPARTURE)

    def attempt(self, action: Callable[[], Any]) -> Any:
        """Call the backend, and raise `MembershipChanged` if it fails or a loss is known."""
        self.check()
        try:
            result = action()
        except Exception as error:
            is_loss = isinstance(error, RuntimeError) or self._is_broken()
            if is_interruption(error) or not is_loss:
                raise
            self._fail(str(error))
        self.check()
        return result

    def _fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason
        raise MembershipChanged(f"the {self._backend} process group cannot go on: {reason}")

    def _pass_on(self, method: str, *arguments: Any, **keywords: Any) -> "_Work":
        if self.skips_call:
            self.skips_call(method)
        if self._backend == "gloo" and "reduce_scatter" in method:
            return self._reduce_scatter(*arguments, **keywords)

        def start() -> Any:
            with self._calling:
                self.check()
                work = getattr(self._inner, method)(*arguments, **keywords)
                if self._backend == "gloo":
                    self._unfinished[id(work)] = work
            return work

        return _Work(functools.partial(self._await, self.attempt(start)))

    def _await(self, work: Any) -> None:
        with rescue.waiting_for_backend():
            while self._backend == "gloo" and not work.is_completed():
                self.check()
                with contextlib.suppress(RuntimeError):  # the last wait raises any real one
                    work.wait(_LOOK)
            self.attempt(work.wait if work is not None else lambda: None)
        self._unfinished.pop(id(work), None)
        if self.device.type != "cpu":
            self._after_wait()

    def allreduce(self, tensors: Any, opts: Any = None) -> "_Work":  # type: ignore[override]
        opts = opts or dist.AllreduceOptions()
        if self._backend != "gloo" or opts.reduceOp.op != dist.ReduceOp.AVG:
            return self._pass_on("allreduce", tensors, opts)
        summed = self._pass_on("allreduce", tensors, dist.AllreduceOptions())  # Gloo has no AVG
        return _Work(lambda: summed.wait() and [tensor.div_(self.size()) for tensor in tensors])

    def _reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> "_Work":
        """Use an all-to-all. Gloo's own version moves twice the bytes, and cannot be given up."""
        if opts.reduceOp.op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise NotImplementedError("Training's Gloo groups reduce and scatter with SUM or AVG")
        pairs = (
            [(outputs, inputs)]
            if isinstance(outputs, Tensor)
            else zip(outputs, inputs, strict=True)
        )
        for output, parts in pairs:
            whole = (parts if isinstance(parts, Tensor) else torch.stack(parts)).reshape(-1)
            rows = torch.empty_like(whole)
            self._pass_on("alltoall_base", rows, whole, [], [], dist.AllToAllOptions()).wait()
            first, *others = rows.view(self.size(), *output.shape)
            total = output.data.copy_(first)
            for row in others:
                total += row
            if opts.reduceOp.op == dist.ReduceOp.AVG:
                total /= self.size()
        return _Work(lambda: None)


for _method in set(private.COLLECTIVE_METHODS) - {"allreduce"}:
    setattr(AbortableGroup, _method, functools.partialmethod(AbortableGroup._pass_on, _method))


class _Work(private.WorkBase):
    def __init__(self, finish: Callable[[], object]) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._finish()
        self._finish = lambda: None
        return True


def free_finished_groups() -> None:
    """Let go of the Gloo groups that were left behind, as far as their work has ended."""
    for entry in _left_behind[:]:
        if all(work.is_completed() for work in entry[1]):
            _left_behind.remove(entry)
