"""Runs a driver in a process of its own, for tasks that were started without one.

It outlives the task that starts it, and ends once that has gone and no task is connected.
"""

import os
import signal
import subprocess
import sys
import threading
import time

from groupcomm.driver.server import Driver
from groupcomm.errors import DriverUnavailable
from groupcomm.transport.addresses import parse_address
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.keys import SECRET

HOSTS_FOR_STANDBYS = 3  # with fewer, one host's loss is that of half the tasks or more
_LOOK_SECONDS = 0.5
_REGROUPING_SECONDS = 60.0  # after a loss, the survivors may be between two process groups


class Sidecar:
    """Starts a driver that listens on `host`, and gives its `port`."""

    def __init__(self, host: str, secret: str) -> None:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, host],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {SECRET: secret},
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        self._leash = close_on_fork(process.stdin)
        threading.Thread(target=process.wait, name="groupcomm-sidecar", daemon=True).start()
        with process.stdout:
            said = []
            for line in process.stdout:
                said.append(line.decode(errors="replace"))
                if said[-1].startswith("tcp://"):
                    self.port = parse_address(said[-1]).port
                    return
        raise DriverUnavailable(f"could not start a driver on {host}: {''.join(said)}")

    def release(self) -> None:
        """Let the driver end once no task is connected to it."""
        self._leash.close()


def _serve(host: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # preempted tasks need it in order to retire
    with Driver(f"{host}:0") as driver:
        print(driver.address, flush=True)
        sys.stdin.read()
        outlast_the_tasks(driver)


def outlast_the_tasks(driver: Driver) -> None:
    """Return once no task is connected to the driver."""
    last_seen = time.monotonic()
    while True:
        status = driver.status()
        groups = status["groups"].values()
        tasks = (task for group in groups for task in group["tasks"].values())
        if status["standing_by"] or any(task["connected"] for task in tasks):
            last_seen = time.monotonic()
        had_loss = (
            g["lost_rank_0"] or (g["term"] or 0) > 1 for g in groups if g["outcome"] == "finished"
        )
        if time.monotonic() > last_seen + (_REGROUPING_SECONDS if any(had_loss) else _LOOK_SECONDS):
            return
        time.sleep(_LOOK_SECONDS)


if __name__ == "__main__":
    _serve(sys.argv[1])
