"""Chooses a task's device and its backend, and waits for that device."""

import os

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from _groupcomm_torch import NAME
from groupcomm.config.names import check_choice
from groupcomm.errors import ArgumentError
from groupcomm.torch import rescue


def choose_device(backend: str | None, device: torch.device | str | None) -> torch.device:
    """Return the task's device. On a host with GPUs, that is the one of its LOCAL_RANK."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() and backend in (None, "nccl") else "cpu"
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ArgumentError(f"the device is {device}, but torch finds no GPU")
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    usual = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    torch.cuda.set_device(usual if device.index is None else device.index)
    return torch.device("cuda", torch.cuda.current_device())


def choose_backend(backend: str | None, device: torch.device) -> str:
    """Return the name of the backend that carries gradients and shards."""
    if backend is None:
        return "nccl" if device.type == "cuda" else NAME
    known = sorted({NAME, *dist.Backend.backend_list} - {"undefined"})
    name = check_choice("backend", backend.lower() if isinstance(backend, str) else backend, known)
    if name == "nccl" and not (device.type == "cuda" and dist.is_nccl_available()):
        raise ArgumentError('backend="nccl" needs a GPU, and a build of torch with NCCL')
    return name


def await_device(device: torch.device, timeout: float) -> None:
    """Wait for the device's queued work, such as its copies to host memory."""
    if device.type != "cpu":
        with rescue.waiting():
            torch.accelerator.synchronize(device)


def host_memory(nbytes: int, device: torch.device) -> Tensor:
    """Return a long-lived buffer of bytes on the host, for quick copies to and from the device."""
    # NumPy asks for huge pages, which spares most of the faults of a buffer's first use.
    buffer = torch.from_numpy(np.empty(nbytes + 1, np.uint8))[:nbytes]
    return buffer.pin_memory() if device.type == "cuda" else buffer


def free_cached_memory(device: torch.device) -> None:
    """Give the memory that torch's allocator holds in reserve back to the device."""
    if device.type != "cpu":
        torch.accelerator.empty_cache()
