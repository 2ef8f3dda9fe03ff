"""Chooses a task's device and its backend, waits for that device, and gives it host memory."""

import functools
import mmap
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from _groupcomm_torch import NAME
from groupcomm.config.names import check_choice
from groupcomm.errors import ArgumentError, DeviceFailed
from groupcomm.runtime.schedulers import read_local_rank, read_placement
from groupcomm.torch import rescue
from groupcomm.transport.resources import start_bare_thread

_FIRST_USE_SECONDS = 120.0
_PORTABLE = 1  # cudaHostRegister's flag for memory that counts as pinned on every GPU
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")  # NumPy's has no usable stride
_LOOKS = 64  # in one wait


failed_devices: set[torch.device] = set()  # a wait for one of these would never end


def local_index() -> int:
    """Return the index of the accelerator that the launcher or the scheduler means for this task.

    Where that gives no number within the host, as Kubernetes does, the task's own number is used.
    """
    if (number := read_local_rank()) is None:
        number = read_placement().number or 0
    return number % max(1, torch.accelerator.device_count())


def choose_device(backend: str | None, device: torch.device | str | None) -> torch.device:
    """Return the task's device. An accelerator is made the current one, and must pass a trial."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        native = _native_backend(accelerator) if accelerator else None
        device = str(accelerator) if native and _lower(backend) in (None, native) else "cpu"
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return device
    if not accelerator or accelerator.type != device.type:
        raise ArgumentError(f"the device is {device}, but torch finds no GPU of that kind")
    if device.index is None:
        chosen_by_script = torch.accelerator.current_device_index()
        device = torch.device(device.type, chosen_by_script or local_index())
    if device.index >= (count := torch.accelerator.device_count()):
        raise ArgumentError(f"the device is {device}, but torch finds only {count} of that kind")
    _try_device(device)
    torch.accelerator.set_device_index(device.index)
    return device


def _try_device(device: torch.device) -> None:
    """Fail before joining, as a task that joins with a broken device holds all the others up."""
    trial = _start_on(device, lambda: torch.ones(2, device=device).sum().item())
    if not _ends_within(trial, _FIRST_USE_SECONDS):
        raise _failure(device, f"{device} has not added two numbers in {_FIRST_USE_SECONDS:g} s")
    if error := trial.exception():
        raise _failure(device, f"{device} cannot be used: {error}") from error


def choose_backend(backend: str | None, device: torch.device) -> str:
    """Return the name of the backend that carries gradients and shards."""
    if backend is None:
        return _native_backend(device) or NAME
    known = sorted({NAME, *dist.Backend.backend_list} - {"undefined"})
    name = check_choice("backend", _lower(backend), known)
    if name == "nccl" and not (device.type == "cuda" and dist.is_nccl_available()):
        raise ArgumentError('backend="nccl" needs a GPU, and a build of torch with NCCL')
    return name


def _lower(backend: Any) -> Any:
    return backend.lower() if isinstance(backend, str) else backend


def _native_backend(device: torch.device) -> str | None:
    """Return the backend that is made for this kind of accelerator, such as NCCL for CUDA."""
    name = dist.Backend.default_device_backend_map.get(device.type)
    return None if name in ("gloo", "fake") else name


def describe_hardware(device: torch.device) -> str:
    """Return what is alike on devices that round alike."""
    if device.type == "cpu":
        return f"cpu {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"
    name = getattr(torch.get_device_module(device), "get_device_name", lambda _: "")
    return f"{device.type} {name(device.index)}"


class Stopwatch:
    """Times the work that a device is given from now until `stop`, and never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._times = [self._now()]

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    def stop(self) -> None:
        """Only the first call counts."""
        if len(self._times) == 1:
            self._times.append(self._now())

    def read(self) -> float:
        """Return the seconds. The device must have done that work."""
        start, end = self._times
        return float(end - start if self._device.type == "cpu" else start.elapsed_time(end) / 1e3)


def drains_within(device: torch.device, seconds: float) -> bool:
    """Wait for the work on all of an accelerator's streams, and return whether it ended in time."""
    drained = _start_on(device, functools.partial(torch.accelerator.synchronize, device))
    return _ends_within(drained, seconds) and drained.result() is None


def await_device(device: torch.device, timeout: float) -> None:
    """Wait for the device's queued work, such as its copies to host memory.

    `timeout` is how long other tasks would wait for this one. `DeviceFailed` comes sooner, so that
    they hear of a loss and go on.
    """
    if device.type != "cpu":
        with rescue.waiting():
            require_drained(device, timeout * 3 / 4)


def require_drained(device: torch.device, seconds: float) -> None:
    """As `drains_within`, but raise `DeviceFailed` if it has not."""
    if not drains_within(device, seconds):
        raise _failure(
            device, f"{device} does not finish its queued work, though it waits for no task"
        )


def _failure(device: torch.device, message: str) -> DeviceFailed:
    failed_devices.add(device)
    return DeviceFailed(message)


def _start_on(device: torch.device, action: Callable[[], object]) -> Future[object]:
    """No wait for a device can be interrupted, so it runs on a thread that can be left behind."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            torch.accelerator.set_device_index(device.index or 0)
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    start_bare_thread(run)
    return outcome


def _ends_within(outcome: Future[object], seconds: float) -> bool:
    # In parts, so that the time for which the process was frozen does not count.
    return any(wait([outcome], min(seconds / _LOOKS, 1e6)).done for _ in range(_LOOKS))


def host_memory(nbytes: int, device: torch.device) -> Tensor:
    """Return a long-lived buffer of bytes on the host, for quick copies to and from the device."""
    # torch's pinned memory is rounded up to a power of two, and is never given back. Only CUDA's
    # own interface can pin other memory.
    get_runtime = getattr(torch.get_device_module(device), "cudart", None)
    if not (get_runtime and nbytes):
        # NumPy asks for huge pages, which spares most of the faults of a buffer's first use.
        return torch.from_numpy(np.empty(nbytes, np.uint8)) if nbytes else _NO_BYTES.clone()
    pages = mmap.mmap(-1, nbytes)  # whole pages, which the fork of a loader's worker does not copy
    array, runtime = np.frombuffer(pages, np.uint8), get_runtime()
    if code := int(runtime.cudaHostRegister(array.ctypes.data, nbytes, _PORTABLE)):
        raise DeviceFailed(f"{device} cannot pin {nbytes} bytes of host memory: CUDA error {code}")

    def unpin(start: int, owner: int, _: mmap.mmap) -> None:
        if os.getpid() == owner and device not in failed_devices:
            with torch.accelerator.device_index(device.index):
                torch.accelerator.synchronize(device)  # a copy may be under way
                runtime.cudaHostUnregister(start)

    weakref.finalize(array, unpin, array.ctypes.data, os.getpid(), pages).atexit = False
    return torch.from_numpy(array)


def free_cached_memory(device: torch.device) -> None:
    """Give the memory that torch's allocator holds in reserve back to the device."""
    if empty_cache := getattr(torch.get_device_module(device), "empty_cache", None):
        empty_cache()
