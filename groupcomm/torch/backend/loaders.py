"""Keeps a DataLoader's workers alive through a preemption notice.

Slurm sends SIGTERM to every process of a task. A worker that died of it would crash its task
before that had reached a safe point.
"""

import functools
import signal
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from groupcomm.torch import private


@functools.cache
def install() -> None:
    """Make the workers of every DataLoader that starts from now on ignore a notice."""
    private.around_loader_start(_start_workers)


def _start_workers(loader: DataLoader[Any], start: Callable[[], Any]) -> Any:
    if not callable(signal.getsignal(signal.SIGTERM)):
        return start()  # the signal ends the task itself
    own = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_begin_worker, own)
    try:
        iterator = start()
    finally:
        loader.worker_init_fn = own
    private.terminate_by_sigkill(iterator)
    return iterator


def _begin_worker(own: Callable[[int], None] | None, number: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # programs that it runs would inherit SIG_IGN
    if own:
        own(number)
