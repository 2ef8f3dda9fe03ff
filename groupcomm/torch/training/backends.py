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

# Gloo's groups with their unfinished work. Freeing one would wait for that work, even at exit.
_left_behind: list[tuple[Any, list[Any]]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_left_behind))


def _nccl_arguments(device: torch.device) -> dict[str, Any]:
    # torch's own handling of an error ends the process.
    os.environ |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0  # or it could not be aborted while it connects
    return {"backend_options": options, "device_id": device}


class AbortableGroup(private.ProcessGroupBase):
    """Passes collectives on to the backend. `is_broken` tells whether a loss is known."""

    is_transient = True

    def __init__(self, backend: str, rank: int, size: int, is_broken: Callable[[], bool]) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        self._backend, self._is_broken = backend, is_broken
        self._inner: Any = None
        self._unfinished: dict[int, Any] = {}
        self._aborting = threading.Lock()
        self.failure = ""  # why a call here has raised, if one has

    def connect(self, store: dist.Store, name: str, timeout: timedelta, device: Any) -> None:
        """Make the backend's group, on a thread that can be left waiting for a dead task."""
        more = _nccl_arguments(device) if self._backend == "nccl" else {}
        place = name, self.rank(), self.size()
        made: Future[Any] = Future()

        def make() -> None:
            try:
                group = private.make_process_group(self._backend, store, *place, timeout, **more)
                made.set_result(group)
            except BaseException as error:
                made.set_exception(error)

        self._store = store  # torch holds only its C++ half
        start_thread("groupcomm-connecting", make)
        try:
            while not wait([made], _LOOK.total_seconds()).done:
                self.check()
        finally:
            made.add_done_callback(self._adopt)
        self.attempt(made.result)

    def _adopt(self, made: Future[Any]) -> None:
        self._inner = None if made.exception() else made.result()
        if self._is_broken():
            self.abort()

    def getBackendName(self) -> str:
        return self._backend

    name = getBackendName

    def abort(self) -> None:
        """End or leave behind whatever is under way. Any thread may call this."""
        with self._aborting:
            inner, self._inner = self._inner, None
            if inner is not None and self._backend == "gloo":
                _left_behind.append((inner, self._unfinished.values()))  # type: ignore[arg-type]
            elif inner is not None:
                with contextlib.suppress(RuntimeError):  # not every backend has an abort
                    inner.abort()

    shutdown = abort

    def check(self) -> None:
        """Raise if a loss is known."""
        if self._is_broken():
            self._fail(DEPARTURE)

    def attempt(self, action: Callable[[], Any]) -> Any:
        """Return what the backend gives, and take any error of the backend's for a loss."""
        self.check()
        try:
            result = action()
        except Exception as error:
            if is_interruption(error) or not (isinstance(error, RuntimeError) or self._is_broken()):
                raise
            self._fail(str(error))
        self.check()
        return result

    def _fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason
        raise MembershipChanged(f"the {self._backend} process group cannot go on: {reason}")

    def _pass_on(self, method: str, *arguments: Any, **keywords: Any) -> "_Work":
        if self._backend == "gloo" and "reduce_scatter" in method:
            return self._reduce_scatter(*arguments, **keywords)

        def start() -> Any:
            work = getattr(self._inner, method)(*arguments, **keywords)
            self._unfinished[id(work)] = work
            return work

        return _Work(functools.partial(self._await, self.attempt(start)))

    def _await(self, work: Any) -> None:
        with rescue.waiting():
            while self._backend == "gloo" and not work.is_completed():
                self.check()
                with contextlib.suppress(RuntimeError):  # the last wait raises any real one
                    work.wait(_LOOK)
            self.attempt(work.wait if work is not None else lambda: None)
        self._unfinished.pop(id(work), None)

    def allreduce(self, tensors: Any, opts: Any = None) -> "_Work":  # type: ignore[override]
        opts = opts or dist.AllreduceOptions()
        if self._backend != "gloo" or opts.reduceOp.op != dist.ReduceOp.AVG:
            return self._pass_on("allreduce", tensors, opts)
        summed = self._pass_on("allreduce", tensors, dist.AllreduceOptions())  # Gloo has no AVG
        return _Work(lambda: summed.wait() and [tensor.div_(self.size()) for tensor in tensors])

    def _reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> "_Work":
        """Gloo's own is an allreduce, which moves twice the bytes, in a wait that has no end."""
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
