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
    arguments, outcomes = parser.parse_args(), Counter()
    logging.getLogger("groupcomm").setLevel(logging.CRITICAL)
    for seed in range(arguments.first, arguments.first + arguments.count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = random_programs.check(seed, Path(folder, "saved"))
            except AssertionError as error:
                outcome = "wrong"
                print(f"seed {seed}: {error}", flush=True)
        outcomes[random_programs.draw(seed).mistake or "none", outcome] += 1
    kinds = "finished", "stopped", "wrong"
    mistakes = "none", *random_programs.MISTAKES
    rows = [(mistake, *(outcomes[mistake, kind] for kind in kinds)) for mistake in mistakes]
    table("Random programs", ["mistake", *kinds], rows)
    assert not any(row[-1] for row in rows)


if __name__ == "__main__":
    main()
