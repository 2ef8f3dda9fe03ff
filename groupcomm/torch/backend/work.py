"""The `Work` object that torch returns for a call, with which a program waits for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from groupcomm.errors import CollectiveTimeout, PeerLost
from groupcomm.runtime import futures
from groupcomm.torch import rescue, scope
from groupcomm.torch.backend.overlap import overlaps
from groupcomm.torch.backend.staging import StreamOrder, has_streams
from groupcomm.torch.private import WorkBase, in_backward


class Work(WorkBase):
    """`finish` puts the call's result into `tensors`.

    It runs as soon as the call has succeeded, on the thread that made it, because a program may
    rely on a later call and never wait for this one. `on_wait` runs in each `wait`.
    """

    def __init__(
        self,
        tensors: list[Tensor],
        call: Future[Any] | None = None,
        finish: Callable[[], object] = lambda: None,
        on_wait: Callable[["Work"], object] = lambda _: None,
        translate: Callable[[PeerLost], Exception] = lambda lost: lost,
    ) -> None:
        super().__init__()
        self._tensors, self._call, self._on_wait = tensors, call, on_wait
        self.order = order = StreamOrder(tensors)
        self.source = -1
        if call is None:
            order.mark()
            return
        self._finished: Future[None] = Future()
        finished = self._finished

        def complete(done: Future[Any]) -> None:
            try:
                Future.result(done)
                # Only in this mode may any tensor be written, whatever mode the caller is in.
                with torch.inference_mode(), order.copying():
                    finish()
            except PeerLost as lost:
                finished.set_exception(translate(lost))
            except BaseException as error:
                finished.set_exception(error)
            else:
                finished.set_result(None)

        call.add_done_callback(complete)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._call is not None:
            with rescue.waiting():
                self._advance_in_callback(timeout.total_seconds() if timeout else None)
                if timeout and not wait([self._finished], timeout.total_seconds()).done:
                    raise CollectiveTimeout(f"the call was not done within {timeout}; it goes on")
                self._finished.exception()
                self._call.exception()  # the group's ranks catch up with the call
                self._on_wait(self)
                self._finished.result()
        self.order.wait()
        return True

    def await_write(self, tensor: Tensor) -> None:
        """Wait for the call if it writes to the tensor's memory, but leave its error to `wait`."""
        if any(overlaps(written, tensor) for written in self._tensors):
            self._advance_in_callback()
            self._finished.exception()
            self.order.wait()

    def _is_in_callback(self) -> bool:
        return isinstance(self._call, futures.Future) and futures.runs_callback(self._call._engine)

    def _advance_in_callback(self, timeout: float | None = None) -> None:
        """Run the call from here if this is a callback, which blocks the engine's own thread."""
        if self._call and self._is_in_callback():
            self._call.exception(timeout)

    @property
    def done(self) -> bool:
        return self._call is None or self._finished.done()

    def is_completed(self) -> bool:
        return self.done and (self.exception() is not None or self.wait())

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        if self._call is None or not self.done:
            return None
        self._call.exception()
        self._on_wait(self)
        return self.error

    @property
    def error(self) -> BaseException | None:
        """A finished call's error. Unlike `exception`, this does not mark it as reported."""
        return None if self._call is None else self._finished.exception()

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        return self.source

    def get_future(self) -> torch.futures.Future[Any]:
        devices: list[Any] = list({each.device for each in self._tensors if has_streams(each)})
        ready: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        # An error must be raised in a callback: DDP crashes on a future that was given one.
        outcome = ready.then(lambda _: self.result())
        # DDP's hooks chain further calls in callbacks, and all tasks must make those in one order.
        in_hook = in_backward() or scope.current.get().replicas
        if self._call is None or in_hook or self._is_in_callback():
            ready.set_result(None)
        elif isinstance(self._call, futures.Future):  # whose callbacks' calls are checked for order
            self._call._then(lambda: ready.set_result(None))
        else:
            threading.Thread(target=ready.set_result, args=(None,), daemon=True).start()
        return outcome
