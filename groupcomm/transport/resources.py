"""Gives clear errors when threads or descriptors run out, where libraries would abort or hang."""

import _thread
import contextlib
import errno
import os
import threading
from collections.abc import Callable
from functools import partial

from groupcomm.interruptions import CannotContinue, is_interruption, is_socket_error

_SPARE_DESCRIPTORS = 32  # a task takes about 20, and three more for each peer on its host
_SPARE_THREADS = 3  # ZeroMQ starts two, and aborts the process if it cannot
_REMEDIES = {
    errno.EMFILE: "raise `ulimit -n`",
    errno.ENFILE: "the host has too many open files",
    errno.ENOMEM: "free some memory, or raise `ulimit -v`",
    errno.ENOBUFS: "free some memory",
    errno.ENOSPC: "free some memory",
}


def shortage(error: BaseException, action: str) -> CannotContinue | None:
    """Return the error to raise if a system call failed for lack of a local resource, or None."""
    remedy = (
        isinstance(error, OSError) and is_socket_error(error) and _REMEDIES.get(error.errno or 0)
    )
    return CannotContinue(f"cannot {action} ({error}): {remedy}") if remedy else None


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread, or raise an error that names the limits."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    _start(thread.start)
    return thread


def start_bare_thread(target: Callable[[], object]) -> None:
    """Start a thread in one step, since Ctrl-C during `Thread.start` can corrupt its locks."""
    _start(partial(_thread.start_new_thread, target, ()))


def _start(start: Callable[[], object]) -> None:
    try:
        start()
    except RuntimeError as error:
        if is_interruption(error):
            raise
        raise CannotContinue(
            f"cannot start a thread ({error}): this process is out of memory or of threads, "
            "so look at `ulimit -v`, `ulimit -u` and its container's limits"
        ) from error


def check_headroom() -> None:
    """Raise unless the process has the descriptors and the threads that joining takes."""
    with contextlib.ExitStack() as taken:
        try:
            for _ in range(_SPARE_DESCRIPTORS):
                taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            action = f"open the {_SPARE_DESCRIPTORS} more descriptors that a task needs"
            raise shortage(error, action) or error from None
        release = threading.Event()
        for _ in range(_SPARE_THREADS):
            taken.callback(start_thread("groupcomm-probe", release.wait).join)
            taken.callback(release.set)
