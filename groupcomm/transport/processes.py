"""Names a process, so that another one on the same host can tell whether it has ended."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

import psutil

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def digest_network_stack(*more: object, size: int = 8) -> bytes:
    """Return a digest of the running kernel, the network namespace and `more`, or raise OSError."""
    facts = _BOOT_ID.read_text(), os.readlink("/proc/thread-self/ns/net"), more
    return hashlib.blake2b(repr(facts).encode(), digest_size=size).digest()


def read_machine() -> str:
    """Return what all containers and pods on one machine have in common: its kernel's boot."""
    with contextlib.suppress(OSError):
        return _BOOT_ID.read_text().strip()
    return socket.gethostname()


def own_process() -> str:
    """Return an id of this process and its host, or an empty string if the host has none."""
    host = _own_host()
    return host and f"{host} {os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether the process was on this host, and is there no more."""
    host, _, number = process.partition(" ")
    if not (host and host == _own_host() and number.isdecimal()):
        return False
    with contextlib.suppress(OSError, OverflowError, psutil.Error):
        try:
            os.kill(int(number), 0)  # psutil would take a process that /proc hides for gone
        except ProcessLookupError:
            return True
        return psutil.Process(int(number)).status() == psutil.STATUS_ZOMBIE
    return False


def _own_host() -> str:
    """Return an id of this host. A container has its own, since it has its own process ids."""
    with contextlib.suppress(OSError):
        # Machines that were restored from one snapshot differ in nothing but their names.
        return digest_network_stack(socket.gethostname(), os.readlink("/proc/self/ns/pid")).hex()
    return ""
