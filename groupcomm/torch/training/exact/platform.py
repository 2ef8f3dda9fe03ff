"""Sets torch up to give the same bits each time, and says on what they then still depend."""

import os
import platform

import torch

from groupcomm.runtime.settings import EXACT, SHARED_THREADS, read_count, read_switch
from groupcomm.torch.devices import describe_hardware


def is_asked_for() -> bool:
    """Return whether the job was started with `groupcomm run --exact`."""
    return read_switch(EXACT)


def choose_threads() -> int:
    """Return 1, unless the user has set a number. A launcher's follows the number of tasks."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(chosen) if chosen.isdigit() and int(chosen) != read_count(SHARED_THREADS) else 1


def make_deterministic() -> None:
    """Each step calls this, as a program or a framework may have changed a setting meanwhile."""
    if torch.get_num_threads() != (threads := max(1, choose_threads())):
        torch.set_num_threads(threads)
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if not (torch.are_deterministic_algorithms_enabled() and is_strict):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # That would write every new tensor twice, for the sake of programs that read garbage.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if torch.backends.cudnn.benchmark:
        torch.backends.cudnn.benchmark = False


def describe_platform(device: torch.device) -> str:
    """Return what two tasks must have alike to compute the same bits."""
    return f"torch {torch.__version__} on {platform.machine()}, {describe_hardware(device)}"


def describe_for_checkpoint(device: torch.device) -> str:
    """Return what a framework's checkpoint records, which is nothing unless the run is exact."""
    if not is_asked_for():
        return ""
    make_deterministic()
    return describe_platform(device)


def warn_of_platform(then: str | None, now: str) -> str:
    """Return a warning if an exact run goes on from a checkpoint of another platform."""
    return bool(then and now and then != now) * (
        f"the checkpoint was written with {then}, and this run has {now}, so its bits may differ "
        "from those that it would have had there"
    )
