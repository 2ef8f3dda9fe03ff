"""Compiles and loads runtime.cpp. The build is kept for each version of it and of torch."""

import ctypes
import fcntl
import functools
import hashlib
import subprocess
from pathlib import Path

import torch

from tests import ROOT

SOURCE = Path(__file__).with_name("runtime.cpp")
TORCH = Path(torch.__file__).parent
CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def build():
    """Return the library's path. Of the processes that ask at once, one compiles it."""
    version = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH}{torch.__version__}".encode())
    path = ROOT / "build" / "accelerator" / f"{version.hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            flags = "-shared", "-fPIC", "-std=c++20", f"-I{TORCH}/include", f"-L{TORCH}/lib"
            libraries = "-lc10", "-ltorch_cpu"
            subprocess.run(["g++", *flags, SOURCE, *libraries, "-o", unfinished], check=True)
            unfinished.rename(path)
    return path


@functools.cache
def library():
    loaded, pointer = ctypes.PyDLL(build()), ctypes.c_void_p
    loaded.pin.argtypes, loaded.unpin.argtypes = [pointer, ctypes.c_size_t], [pointer]
    loaded.pinned_bytes.restype = ctypes.c_size_t
    loaded.move_to_device.argtypes = pointer, ctypes.c_int
    loaded.view_on_host.argtypes, loaded.view_on_host.restype = [pointer, pointer], ctypes.c_bool
    return loaded
