"""SIGTERM as a preemption notice: the process retires from its groups at its next safe point."""

import os
import signal
import threading
import time
from typing import Protocol

from groupcomm.log import log

_NO_SAFE_POINT_SECONDS = 5.0


class Retirable(Protocol):
    has_safe_points: bool

    def retire(self, exit_code: int = 0) -> None: ...


_exit_codes: dict[Retirable, int] = {}
_noticed = False


def heed(task: Retirable, exit_code: int) -> None:
    """A handler of the program's own is left alone."""
    _exit_codes[task] = exit_code
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)
    if _noticed:  # the notice came too late for an earlier group's last safe point
        _retire_all()


def forget(task: Retirable) -> None:
    _exit_codes.pop(task, None)


def _on_sigterm(*_: object) -> None:
    global _noticed
    if _noticed:
        return  # a scheduler and a launcher may both pass it on
    if not _exit_codes:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    _noticed = True
    _retire_all()


def _retire_all() -> None:
    for task, exit_code in _exit_codes.copy().items():
        task.retire(exit_code)
    threading.Thread(target=_end_unless_it_can_retire, daemon=True).start()


def _end_unless_it_can_retire() -> None:
    time.sleep(_NO_SAFE_POINT_SECONDS)
    if (tasks := _exit_codes.copy()) and not any(task.has_safe_points for task in tasks):
        log.warning("SIGTERM ends this task, which has never called update_topology() or sync()")
        os._exit(128 + signal.SIGTERM)


def _after_fork() -> None:
    global _noticed
    _noticed = False
    _exit_codes.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
