"""The program of each task. Its arguments are the command's pid, its folder and the stages."""

import contextlib
import faulthandler
import gc
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import psutil

from groupcomm.selftest.stages import MODELS, report


def main(command_pid: int, folder: Path, stages: list[str]) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_end_with_command, args=(command_pid, folder), daemon=True).start()
    gc.disable()  # collecting among torch's modules would take seconds, here and at exit
    from groupcomm.selftest import devices, faults, timing  # only now, as an import may hang too

    gc.freeze()
    gc.enable()
    device = devices.take_device()
    # A newcomer begins at the stage of the latest kill, in which the others wait for it.
    struck = [place for place, stage in enumerate(stages) if faults.has_killed(folder, stage)]
    for stage in stages[max(struck, default=0) :]:
        if stage == "start":
            facts = devices.describe(device)
        elif stage == "stock":
            facts = timing.time_stock(device, folder)
        elif stage == "speed":
            facts = timing.time_training(device)
        elif stage in MODELS:
            facts = faults.train_with_kills(stage, device, folder)
        else:
            facts = faults.train_reference(device, folder)
        report(stage, **facts)


def _end_with_command(pid: int, folder: Path) -> None:
    """A command that gets SIGKILL cannot end the job itself."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
