"""Saves a run's state while the task waits for tasks that may never come back.

Without a majority no loss can be healed, and the survivors may hold the only copy of the state.
The training thread is then stuck in some wait, perhaps in another backend, so a second thread
saves. It does so only inside `waiting`, which the training thread cannot leave meanwhile.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from groupcomm.errors import DriverUnavailable
from groupcomm.log import log
from groupcomm.runtime.dispatcher import Dispatcher
from groupcomm.torch import private
from groupcomm.torch.scope import Scope
from groupcomm.transport.resources import start_thread

# A takeover, or a launcher's report of a death, ends a shortage sooner than this.
RESCUE_SECONDS = 3.0
_LOOK_SECONDS = 0.25
_GAP_SECONDS = 1.0  # a shortage may lapse this long while the task asks another driver
_NOT_WAITING = contextlib.nullcontext()

# Writes the checkpoint and returns its path, or returns None if there is nothing new to save.
Save = Callable[[], Path | str | None]


class CannotRescue(Exception):
    """Says why the state cannot be saved at this point."""


class _Watch:
    def __init__(self, job: Dispatcher, save: Save) -> None:
        self._job, self._save = job, weakref.WeakMethod(save)
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        self._saving = threading.Lock()
        self.thread = threading.get_ident()
        self.waiting_since = math.inf

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            self.waiting_since = time.monotonic()
            yield
        except DriverUnavailable:
            with self._saving:
                self._rescue()
            raise
        finally:
            self.waiting_since = math.inf
            with self._saving:
                pass

    def watch(self) -> None:
        membership = self._job.membership
        state, has_list = membership.commit_state, len(membership.settings.drivers) > 1
        began, seen, patience = math.inf, -math.inf, RESCUE_SECONDS
        while self in _current and self._save() and not self._job.ended:
            time.sleep(_LOOK_SECONDS)
            if not (state.shortage if has_list else not state.connected):
                continue
            if (now := time.monotonic()) > seen + _GAP_SECONDS:
                began, patience = now, RESCUE_SECONDS
            with self._saving:
                if now - began >= RESCUE_SECONDS and now - self.waiting_since >= patience:
                    # Calls go on with no driver, so a job with slow steps must not save in each.
                    patience *= 2
                    self._rescue()
            seen = time.monotonic()

    def _rescue(self) -> None:
        task, save = self._job.membership.commit_state.task, self._save()
        try:
            # The usual stream may be stuck behind a collective.
            stream = None if self._device is None else torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
            on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
            with Scope(alone=True).entered(), on_stream:
                path = save() if save else None
        except Exception as error:  # the wait may yet end well, so nothing here may end the task
            reason = str(error) if isinstance(error, CannotRescue) else repr(error)
            log.warning(f"{task} has written no rescue checkpoint: {reason}")
        else:
            if path:
                log.warning(f"{task} has written the rescue checkpoint {path}")


_current: list[_Watch] = []  # a process trains one run at a time


def watch(job: Dispatcher, save: Save) -> None:
    """From now on, call the method `save` when this thread waits and the job cannot heal."""
    _current[:] = [new := _Watch(job, save)]
    start_thread("groupcomm-rescue", new.watch)


def stop_watching() -> None:
    """Undo `watch`."""
    _current.clear()


def waiting() -> contextlib.AbstractContextManager[None]:
    """Surround a wait for other tasks. The block must leave the run's state alone."""
    for each in _current:
        is_training = threading.get_ident() == each.thread or private.in_backward()
        if is_training and each.waiting_since == math.inf:
            return each.waiting()
    return _NOT_WAITING
