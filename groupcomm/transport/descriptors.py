"""Closes inherited sockets in a forked child, which would otherwise hide its parent's death."""

import contextlib
import os
import socket
import stat
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from groupcomm.interruptions import ignoring_socket_errors


class Inherited(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Inherited)
_inherited: weakref.WeakSet[Inherited] = weakref.WeakSet()


def close_on_fork(owner: T) -> T:
    _inherited.add(owner)
    return owner


def _after_fork() -> None:
    for owner in list(_inherited):
        with contextlib.suppress(OSError):
            owner.close()
    _inherited.clear()


os.register_at_fork(after_in_child=_after_fork)


class AfterFork:
    """Calls the function in a forked child, for as long as this object lives."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        close_on_fork(self)

    def close(self) -> None:
        self._function()


class Port:
    """After a fork, closes a library's listener and its connections, found by their address."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port

    def close(self) -> None:
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(number).st_mode) and self._has(number):
                    os.close(number)

    def _has(self, number: int) -> bool:
        candidate = socket.socket(fileno=number)
        try:
            if candidate.family not in (socket.AF_INET, socket.AF_INET6):
                return False
            host, port = candidate.getsockname()[:2]
            return bool(port == self._port and self._host in (host, "0.0.0.0", "::"))
        finally:
            candidate.detach()


class Wakeup:
    """Wakes a thread that is polling. Safe to ring from a signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = map(close_on_fork, socket.socketpair())
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def ring(self) -> None:
        with ignoring_socket_errors():  # it is ringing already, or closed
            self._writer.send(b"\0")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
