"""torch's handle on a call."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from groupcomm.errors import CollectiveTimeout


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Work(dist.Work):
    """`finish` gets the call's result once, on the first thread that waits for it."""

    def __init__(
        self, call: Future[Any] | None, finish: Callable[[Any], object] | None, tensors: list[Any]
    ) -> None:
        super().__init__()
        self._call, self._finish, self._tensors = call, finish, tensors
        self._finishing = threading.Lock()
        self.source = -1

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._call is None:
            return True
        if timeout and not wait([self._call], timeout.total_seconds()).done:
            raise CollectiveTimeout(f"the call was not done within {timeout}; it goes on")
        result = self._call.result()
        with self._finishing:
            if self._finish:
                self._finish(result)
                self._finish = None
        return True

    def is_completed(self) -> bool:
        done = self._call is None or self._call.done()
        return done and (self.exception() is not None or self.wait())

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return self._call.exception() if self._call and self._call.done() else None

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.source

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        devices = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
        ready: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        # An error must be raised in a callback: DDP crashes on a future that was given one.
        outcome = ready.then(lambda _: self.result())
        # DDP's hooks chain further calls in callbacks, and all tasks must make those in one order.
        if self._call is None or in_backward():
            ready.set_result(None)
        else:
            threading.Thread(target=ready.set_result, args=(None,), daemon=True).start()
        return outcome
