"""`torch.pretend`, which is to this device what `torch.cuda` is to a GPU."""

import os
from types import SimpleNamespace

import torch

from tests.accelerator import streams
from tests.accelerator.native import library
from tests.accelerator.operators import generators

owner = None  # the process that has installed the device

Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache


def is_available():
    return True


def is_initialized():
    return not _is_in_bad_fork()


def _is_in_bad_fork():
    return os.getpid() != owner


def device_count():
    return streams.DEVICES


def device(chosen):
    return torch.accelerator.device_index(getattr(chosen, "index", chosen))


def stream(chosen):
    """A `torch.Stream` can be entered only once at a time, so this gives a new handle on it."""
    place = {name: getattr(chosen, name) for name in ("stream_id", "device_index", "device_type")}
    return torch.Stream(**place)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    for state in generators:
        state[:] = seed, 0


def _generator(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return generators[current_device() if index is None else index]


def get_rng_state(device=None):
    return torch.tensor(_generator(device), dtype=torch.uint64, device="cpu").view(torch.uint8)


def set_rng_state(state, device=None):
    _generator(device)[:] = state.view(torch.uint64).tolist()


def cudart():
    """torch has no device-neutral way to pin memory that it has not allocated itself."""

    def register(start, nbytes, flags):
        library().pin(start, nbytes)
        return 0

    def unregister(start):
        library().unpin(start)
        return 0

    return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
