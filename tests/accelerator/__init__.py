"""A pretend accelerator, on which the code for GPUs runs where there is none.

After `install()`, torch's accelerator is "pretend", with eight devices and the backend "pccl". Its
memory is host memory, but its tensors mix with no others. Nothing that is queued on it runs until
the host, another stream or a peer waits for it, and new memory holds NaN, so a missing wait gives a
wrong result. It does not model speed, nor the reuse of freed memory by another stream.

A process cannot undo `install`, so only the tests' tasks call it.
"""

import os
import threading

import torch

from tests.accelerator import backend, module, native, operators, streams
from tests.accelerator.backend import BACKEND
from tests.accelerator.operators import NAME
from tests.accelerator.streams import counts

__all__ = ["BACKEND", "NAME", "contexts", "counts", "hang", "install", "pinned_bytes"]

_answer = native.CALLBACK(streams.answer)


def install():
    if module.owner:
        return
    module.owner = os.getpid()
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, module)
    native.library().install(_answer)
    operators.register()
    backend.register()
    torch.empty(1, pin_memory=True)  # until then, torch takes no memory to be pinned
    threading.Thread(target=streams.run_kernels, name=NAME, daemon=True).start()


def hang():
    """Queue a kernel that never ends, on the current stream."""
    streams.current(torch.device(NAME)).launch(lambda: False)


def contexts():
    """Return the devices that this process has used, each of which would cost a GPU's memory."""
    used = native.library().devices_with_contexts()
    return [index for index in range(streams.DEVICES) if used >> index & 1]


def pinned_bytes():
    return native.library().pinned_bytes()
