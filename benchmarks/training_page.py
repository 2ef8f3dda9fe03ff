"""What an open page costs a `Training` step, and how the driver's memory goes with the run."""

import itertools
import os
import time

import psutil
from torch import nn

from benchmarks.page import show, take_turns
from benchmarks.tables import table
from tests import browser
from tests.cluster import hear, own_cluster, tell
from tests.training_jobs import named, training

STEPS = 400  # in a turn, which then spans at least one poll


def train(_):
    """Its steps are as short as steps get, so any fixed cost shows."""
    steps = training("replicated", progress=False).steps(10**9)
    while hear():
        began = time.perf_counter()
        for step in itertools.islice(steps, STEPS):
            with step:
                for x, y in step.batches:
                    step.backward(nn.functional.mse_loss(step.model(x), y))
                step.optimizer.step()
        tell(1e3 * (time.perf_counter() - began) / STEPS)


def main():
    if not browser.available():
        print("\nSkipped the page: it needs Chromium and its driver.")
        return
    os.environ["OMP_NUM_THREADS"], address, memory = "1", browser.free_address(), []
    with own_cluster() as job:
        job.start_daemon("--http", address, "--log-level", "warning")
        workers, driver = job.start(2, train, join=named), psutil.Process(job.daemon.pid)

        def measure():
            for worker in workers:
                worker.say(True)
            times = [worker.event() for worker in workers]
            memory.append(driver.memory_info().rss)
            return times[0]

        measure()
        show("A step of a tiny model on 2 tasks, with the page", "ms", take_turns(address, measure))
    turns = range(3, len(memory), (len(memory) - 4) // 3)
    rows = [(f"{STEPS * (turn + 1):,}", f"{memory[turn] / 2**20:.1f}") for turn in turns]
    table("The driver's resident memory", ["steps", "MiB"], rows)


if __name__ == "__main__":
    main()
