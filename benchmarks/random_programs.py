"""A soak of `Training`'s checks: a thousand random programs, with mistakes and with faults."""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.tables import table
from tests import random_programs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--trainers", action="store_true", help="draw scripts for the Trainers")
    arguments, outcomes = parser.parse_args(), Counter()
    logging.getLogger("groupcomm").setLevel(logging.CRITICAL)
    if arguments.trainers:  # every task imports this module, and the frameworks take seconds
        from tests import random_trainers
    for seed in range(arguments.first, arguments.first + arguments.count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                if arguments.trainers:
                    outcome = random_trainers.check(seed, Path(folder))
                else:
                    outcome = random_programs.check(seed, Path(folder, "saved"))
            except AssertionError as error:
                outcome = "wrong"
                print(f"seed {seed}: {error}", flush=True)
        mistake = not arguments.trainers and random_programs.draw(seed).mistake
        outcomes[mistake or "none", outcome] += 1
    kinds = "finished", "resumed" if arguments.trainers else "stopped", "wrong"
    mistakes = "none", *(() if arguments.trainers else random_programs.MISTAKES)
    rows = [(mistake, *(outcomes[mistake, kind] for kind in kinds)) for mistake in mistakes]
    table("Random programs", ["mistake", *kinds], rows)
    assert not any(row[-1] for row in rows)


if __name__ == "__main__":
    main()
