import argparse
import time
from collections import Counter

from tests.simulation.world import check

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=100_000)
parser.add_argument("--drivers", type=int, choices=[1, 3], default=1)
parser.add_argument("--trace", action="store_true", help="print every fault and control message")
arguments = parser.parse_args()

started, outcomes = time.monotonic(), Counter()
for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
    world = check(seed, arguments.trace, arguments.drivers)
    outcomes.update(task.outcome or "killed or never admitted" for task in world.tasks.values())
    if done % 5000 == 0 or done == arguments.count:
        print(f"{done} passed in {time.monotonic() - started:.0f} s: {dict(outcomes)}", flush=True)
