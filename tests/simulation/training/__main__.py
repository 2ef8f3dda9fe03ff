import argparse
import time
from collections import Counter

from tests.simulation.training.world import check, simulated

parser = argparse.ArgumentParser(prog="python -m tests.simulation.training")
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=100_000)
parser.add_argument("--trace", action="store_true", help="print every fault and every wait")
arguments = parser.parse_args()

started, outcomes = time.monotonic(), Counter()
with simulated():
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        outcomes.update(process.outcome for process in check(seed, arguments.trace).processes)
        if done % 10_000 == 0 or done == arguments.count:
            seconds = time.monotonic() - started
            print(f"{done} passed in {seconds:.0f} s: {dict(outcomes)}", flush=True)
