"""Notices a device that has stopped, which no heartbeat shows.

A device that waits for a peer's collective looks the same as a broken one. So the collectives are
aborted first, and only a device that then still does not drain is taken to be broken. All of that
ends before the other tasks' calls time out, so that they see a loss and go on.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import torch

from groupcomm.errors import DeviceFailed
from groupcomm.integration import GroupHandle
from groupcomm.log import log
from groupcomm.torch import devices
from groupcomm.torch.training.backends import AbortableGroup
from groupcomm.torch.training.health.lateness import StepWatchdog
from groupcomm.torch.training.stacks import current_frames
from groupcomm.transport.resources import start_thread

# As parts of the job's timeout.
_QUIET, _BEFORE_ABORT, _AFTER_ABORT = 1 / 16, 5 / 8, 1 / 8
_LOOK_SECONDS = 0.5
_EXIT_SECONDS = 5.0


class DeviceWatchdog:
    """Watches an accelerator and its process groups.

    `abort` aborts those groups, given a reason. `leave` takes the task out of the job.
    """

    def __init__(
        self,
        device: torch.device,
        job: GroupHandle,
        steps: StepWatchdog,
        groups: list[AbortableGroup],
        abort: Callable[[str], None],
        leave: Callable[[Exception], None],
    ) -> None:
        self._device, self._job, self._groups = device, job, groups
        self._steps, self._abort, self._leave = steps, abort, leave
        self._timeout = job.settings.policy.timeout
        self._stopped, self._thread = threading.Event(), threading.get_ident()

    def start(self) -> None:
        """Watch in the background, for the training thread may be stuck in the program's code."""
        start_thread("groupcomm-device", self._watch_device)
        if self._groups:
            start_thread("groupcomm-backend", self._watch_backend)

    def stop(self) -> None:
        """Undo `start`."""
        self._stopped.set()

    def await_device(self) -> None:
        """Wait for the device's work. If it is broken, leave the job and raise `DeviceFailed`."""
        patience = min(self._timeout * _BEFORE_ABORT, self._steps.limit_on_device)
        with self._steps.counting_as(waiting=True) if self._groups else contextlib.nullcontext():
            if devices.drains_within(self._device, patience):
                return
        self._abort(f"{self._device} has waited {patience:g} s for a collective")
        try:
            with self._steps.counting_as(waiting=False):  # so it is late if others wait for it
                rest = self._timeout * (_BEFORE_ABORT + _AFTER_ABORT) - patience
                devices.require_drained(self._device, rest)
        except DeviceFailed as error:
            self._leave(error)
            raise

    def _watch_device(self) -> None:
        place = self._find_place()
        while not self._stopped.wait(min(self._timeout * _QUIET, self._steps.limit / 4)):
            before, place = place, self._find_place()
            try:
                if place == before:  # otherwise the wait could spoil the capture of a CUDA graph
                    self.await_device()
            except DeviceFailed as error:
                self._end_process_if_stuck(error)
            except RuntimeError:  # the device's own error, which the training thread gets too
                return

    def _find_place(self) -> object:
        """Return what stays equal only while the training thread and autograd's stand still."""
        others = {thread.ident for thread in threading.enumerate()} - {self._thread}
        frames = current_frames().items()
        places = {(id(f), f.f_lasti) for thread, f in frames if thread not in others}
        return self._job.calls_completed, places

    def _end_process_if_stuck(self, error: Exception) -> None:
        """Nothing can be raised in a thread that waits in the device's driver."""
        time.sleep(_EXIT_SECONDS)
        if not self._stopped.is_set():
            log.error(f"{self._job.task} ends its process, because {error}")
            os._exit(1)

    def _watch_backend(self) -> None:
        while not self._stopped.wait(_LOOK_SECONDS):
            if errors := [error for group in self._groups if (error := group.reported_error())]:
                self._abort(f"the backend reports {errors[0]}")
                return
