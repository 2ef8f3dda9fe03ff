"""Saves a run's state while the task waits for tasks that may never come back.

Without a majority no loss can be healed, and the survivors may hold the only copy of the state.
The training thread is then stuck in some wait, perhaps in another backend, so a second thread
saves. It does so only inside `waiting`, which the training thread cannot leave meanwhile.
"""

import contextlib
import fcntl
import math
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from groupcomm.errors import DriverUnavailable
from groupcomm.integration import GroupHandle
from groupcomm.log import log
from groupcomm.torch import private
from groupcomm.torch.scope import Scope
from groupcomm.torch.state.storage import Storage
from groupcomm.transport.resources import start_thread

# A takeover, or a launcher's report of a death, ends a shortage sooner than this.
RESCUE_SECONDS = 3.0
LOOK_SECONDS = 0.25
# A script that waits after it has changed the weights needs a copy of each step's starting state.
MOST_COPIED_BYTES = 256 << 20
_GAP_SECONDS = 1.0  # a shortage may lapse this long while the task asks another driver
_SETTLING_SECONDS = 1.0  # for the device to finish the work that is ahead of a stuck collective
_ABANDONED_SECONDS = 3600  # till then its writer may be alive, and not all stores have locks
_NOT_WAITING = contextlib.nullcontext()

# Writes the checkpoint and returns its path, or returns None if there is nothing new to save.
Save = Callable[[], Path | str | None]


class CannotRescue(Exception):
    """Says why the state cannot be saved at this point."""


class MidStep(CannotRescue):
    """A step has changed the weights but not ended, and there is no copy from before it."""

    def __init__(self, step: int) -> None:
        self.step = step
        super().__init__(
            f"it waits in a call of the script's after step {step} has changed the weights, and "
            "has no copy from that step's start. Make such calls before optimizer.step()"
        )


class _Busy(Exception):
    """Another task is writing to the folder."""


class _Watch:
    def __init__(self, job: GroupHandle, save: Save) -> None:
        self._job, self._save = job, weakref.WeakMethod(save)
        self._stream = torch.accelerator.current_stream() if private.accelerator_in_use() else None
        self.saving = threading.Lock()
        self.thread = threading.get_ident()
        self.waiting_since = self.short_since = math.inf
        self.calls = 0
        self.calls_at_change: int | None = None

    def count_calls(self) -> int:
        return self.calls + self._job.calls_begun

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            self.waiting_since = time.monotonic()
            yield
        except DriverUnavailable:
            deadline = time.monotonic() + self._job.settings.policy.timeout
            with self.saving:
                while not self.rescue() and time.monotonic() < deadline:
                    time.sleep(LOOK_SECONDS)
            raise
        finally:
            self.waiting_since = math.inf
            with self.saving:
                pass

    def watch(self) -> None:
        seen, patience = -math.inf, RESCUE_SECONDS
        while self in watches and self._save() and not self._job.ended:
            time.sleep(LOOK_SECONDS)
            if (now := time.monotonic()) > seen + _GAP_SECONDS:
                self.short_since, patience = math.inf, RESCUE_SECONDS
            if self._job.can_heal:
                continue
            self.short_since = min(self.short_since, now)
            with self.saving:
                if is_due() and now - self.waiting_since >= patience and self.rescue():
                    # Calls go on with no driver, so a job with slow steps must not save in each.
                    patience *= 2
            seen = time.monotonic()

    def rescue(self) -> bool:
        """Save, or log why not. Return False if another task is writing, so that it is retried."""
        task, save = self._job.task, self._save()
        try:
            with Scope(alone=True).entered(), self._free_stream():
                path = save() if save else None
        except _Busy:
            return False
        except Exception as error:  # the wait may yet end well, so nothing here may end the task
            reason = str(error) if isinstance(error, CannotRescue) else repr(error)
            log.warning(f"{task} has written no rescue checkpoint: {reason}")
        else:
            if path:
                log.warning(f"{task} has written the rescue checkpoint {path}")
        return True

    def _free_stream(self) -> contextlib.AbstractContextManager[object]:
        """Return a stream to save on, as the training thread's may be stuck in a collective."""
        if self._stream is None:
            return contextlib.nullcontext()
        torch.accelerator.set_device_index(self._stream.device_index)
        deadline = time.monotonic() + _SETTLING_SECONDS
        while not self._stream.query() and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)
        return torch.Stream(self._stream.device)


watches: list[_Watch] = []  # a process trains one run at a time


def watch(job: GroupHandle, save: Save) -> None:
    """From now on, call the method `save` when this thread waits and the job cannot heal."""
    watches[:] = [new := _Watch(job, save)]
    start_thread("groupcomm-rescue", new.watch)


def stop_watching() -> None:
    """Write no more rescue checkpoints."""
    watches.clear()


def waiting() -> contextlib.AbstractContextManager[None]:
    """Surround a wait for other tasks. The block must leave the run's state alone."""
    note_call()
    for each in watches:
        is_training = threading.get_ident() == each.thread or private.in_backward()
        if is_training and each.waiting_since == math.inf:
            return each.waiting()
    return _NOT_WAITING


def wait_in(function: Callable[[Any], None], argument: Any) -> None:
    """Call the function inside `waiting`. With no run to save, that costs a small call nothing."""
    if watches:
        with waiting():
            function(argument)
    else:
        function(argument)


_backend_waits = [0.0, math.inf]  # the seconds of those that have ended, and this one's start


@contextlib.contextmanager
def waiting_for_backend() -> Iterator[None]:
    """As `waiting`, for Gloo or a device, whose waits the job's own figures would lack."""
    _backend_waits[1] = time.monotonic()
    try:
        with waiting():
            yield
    finally:
        _backend_waits[:] = seconds_in_backend(), math.inf


def seconds_in_backend() -> float:
    """Return the time that has been spent in `waiting_for_backend`, up to now."""
    total, since = _backend_waits
    return total + max(0.0, time.monotonic() - since)


def waiting_since() -> float | None:
    """Return when the training thread's present wait began, if it is in one."""
    return next((each.waiting_since for each in watches if each.waiting_since < math.inf), None)


def save_now(is_still: Callable[[], bool]) -> bool:
    """From another thread: write a rescue if the training thread waits, or else if `is_still`."""
    for each in watches[:]:
        with each.saving:
            return (each.waiting_since < math.inf or is_still()) and each.rescue()
    return False


def await_saving() -> None:
    """Return once no rescue is under way."""
    for each in watches:
        with each.saving:
            pass


def is_due() -> bool:
    """Return whether the job has been unable to heal for long enough to save."""
    return any(time.monotonic() - each.short_since >= RESCUE_SECONDS for each in watches)


def note_call() -> None:
    """Count a call in which this task may have to wait for others."""
    for each in watches:
        each.calls += 1


def note_change() -> None:
    """Note that the step may change the weights from here on."""
    for each in watches:
        if each.calls_at_change is None:
            each.calls_at_change = each.count_calls()


def take_late_calls() -> bool:
    """Return whether the step has waited for other tasks after `note_change`, and reset that."""
    for each in watches:
        before, each.calls_at_change = each.calls_at_change, None
        return before not in (None, each.count_calls())
    return False


def rescuing_name(step: int) -> str:
    """Return a hidden name for a framework's rescue checkpoint, until it is whole."""
    return f".rescuing-{step:09}-{secrets.token_hex(8)}"


def clear_unfinished_rescues(folder: str | os.PathLike[str], saved_step: int) -> None:
    """Delete what tasks that died have left of their rescues of earlier steps."""
    with contextlib.suppress(Exception):  # the next checkpoint tries again
        storage = Storage(folder)
        for name in storage.names():
            found = re.fullmatch(r"\.rescuing-(\d+)-\w+", name)
            if found and int(found[1]) < saved_step:
                with contextlib.suppress(Exception):  # so that one entry keeps no others
                    _remove_if_abandoned(storage, name, int(found[1]))


def _remove_if_abandoned(storage: Storage, name: str, step: int) -> None:
    if storage.age(name) < _ABANDONED_SECONDS:
        return
    if storage.is_local:
        # A writer that the lock does not reach then loses all of its files at once, and can tell.
        with sole_writer(storage.locate("")):
            storage.rename(name, aside := rescuing_name(step))
        name = aside
    storage.remove(name)


@contextlib.contextmanager
def sole_writer(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Lock the folder, so that only one survivor spends the memory that writing a rescue takes."""
    with contextlib.ExitStack() as held:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _Busy from None
        except OSError:  # where there are no locks, as at a URL, several writers beat none
            pass
        yield
