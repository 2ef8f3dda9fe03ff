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
    """`finish` puts the call's result into `tensors`, unless the engine has written it there.

    It runs as soon as the call has succeeded, on the thread that made it, because a program may
    rely on a later call and never wait for this one. With no `finish`, a small collective needs no
    other thread than the one that waits for it. `on_wait` runs in each `wait`.
    """

    source = -1
    _finished: Future[None] | None = None
    _order: StreamOrder | None = None

    def __init__(
        self,
        tensors: list[Tensor],
        call: Any = None,
        finish: Callable[[], object] | None = None,
        on_wait: Callable[["Work"], object] = lambda _: None,
        translate: Callable[[PeerLost], Exception] = lambda lost: lost,
    ) -> None:
        WorkBase.__init__(self)
        self._tensors, self._call, self._on_wait = tensors, call, on_wait
        if finish:
            self._order = order = StreamOrder(tensors)
            if call is None:
                order.mark()
            else:
                self._finished = _finish_when_done(call, finish, order, translate)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._call is not None:
            rescue.wait_in(self._await_call, timeout)
        if self._order:
            self._order.wait()
        return True

    def _await_call(self, timeout: timedelta | None) -> None:
        if timeout or self._finished:
            self._await_finish(timeout.total_seconds() if timeout else None)
        error = self._call.exception()  # the group's ranks catch up with the call
        self._on_wait(self)
        if error or self._finished:
            (self._finished or self._call).result()

    def _await_finish(self, seconds: float | None) -> None:
        if not self._finished:
            is_done = self._call._operation.wait(seconds)
        else:
            self._advance_in_callback(seconds)
            is_done = bool(wait([self._finished], seconds).done)
        if not is_done:
            raise CollectiveTimeout(f"the call was not done within {seconds:g} s; it goes on")

    def await_write(self, tensor: Tensor) -> None:
        """Wait for the call if it writes to the tensor's memory, but leave its error to `wait`."""
        if any(overlaps(written, tensor) for written in self._tensors):
            self._await_finish(None)
            self.await_copies()

    def await_copies(self) -> None:
        """Make the current streams wait for the result's copy to the device."""
        if self._order:
            self._order.wait()

    def _is_in_callback(self) -> bool:
        return isinstance(self._call, futures.Future) and self._call._engine.runs_callback

    def _advance_in_callback(self, timeout: float | None = None) -> None:
        """Run the call from here if this is a callback, which blocks the engine's own thread."""
        if self._call and self._is_in_callback():
            self._call.exception(timeout)

    @property
    def done(self) -> bool:
        return self._call is None or bool((self._finished or self._call).done())

    @property
    def has_succeeded(self) -> bool:
        """As `is_success`, with no effect on the streams or the ranks."""
        if self._finished:
            return self._finished.done() and not self._finished.exception()
        return bool((operation := self._call._operation).finished and not operation.error)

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
        if self._finished:
            return self._finished.exception()
        error: BaseException | None = self._call and self._call._operation.error
        return error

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


def _finish_when_done(
    call: Future[Any],
    finish: Callable[[], object],
    order: StreamOrder,
    translate: Callable[[PeerLost], Exception],
) -> Future[None]:
    finished: Future[None] = Future()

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
    return finished
