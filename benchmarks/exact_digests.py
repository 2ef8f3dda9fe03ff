"""Exact runs of 200 steps, in every layout and through every fault. Each model has one digest."""

import argparse
import functools
import itertools
import os
import sys
import threading
import time

from benchmarks.tables import table
from tests.cluster import die, own_cluster
from tests.exact_jobs import job
from tests.training_jobs import end_the_job, hold, named

STEPS = 200
CALM = [  # the layout, the tasks and the backend
    ("replicated", 1, "groupcomm"),
    ("replicated", 2, "gloo"),
    ("fsdp", 3, "gloo"),
    ("fsdp", 2, "pretend"),
]


def run_calmly(cluster, make, steps, kind, tasks, backend):
    work = make(kind, steps=steps, backend=backend)
    workers = [
        cluster.spawn(f"w{n}", work, {"LOCAL_RANK": str(n)}, join=named, min_tasks=tasks)
        for n in range(tasks)
    ]
    return [each.result(3600) for each in workers]


def run_through_faults(cluster, make, steps, kind, backend):
    """Five tasks meet a straggler, two kills, a hang and two newcomers. Two resume the run."""

    def straggle(task, point, step, _):
        time.sleep(0.05 * ((task, point) == ("w1", "forward") and step.number < tenth))

    tenth = steps // 10
    faults = {
        ("w0", "forward", tenth + 1): die,
        ("w1", "between", 2 * tenth): hold,
        ("w2", "forward", 3 * tenth + 1): lambda: threading.Event().wait(),
        ("w3", "stepped", 4 * tenth + 1): die,
    }
    options = {"checkpoints": cluster.folder / "saved", "snapshot_every": 5, "backend": backend}
    work = make(kind, faults, steps // 2, straggle, step_timeout=10, **options)
    _, host, *_, last = cluster.start(5, work, join=named)
    host.event()
    newcomers = [cluster.spawn(name, work, join=named) for name in ("n0", "n1")]
    host.say(2)
    assert len({each.result(3600)[0] for each in (host, last, *newcomers)}) == 1
    end_the_job(cluster)
    results = cluster.run(2, make(kind, steps=steps, **options), join=named)
    assert results[0][1][0] == steps // 2
    return results


def rows(steps, models):
    faulty = [("replicated", "groupcomm"), ("fsdp", "groupcomm"), ("hsdp", "gloo")]
    runs = [
        *((run_calmly, each) for each in CALM),
        *((run_through_faults, each) for each in faulty),
    ]
    for name, dtype in models:
        make, digests = functools.partial(job, name=name, dtype=dtype), {}
        for run, how in runs:
            with own_cluster("trainers") as each:
                digests[how] = {digest for (digest, _), _ in run(each, make, steps, *how)}
                print(name, dtype, *how, *digests[how], file=sys.stderr, flush=True)
        found = set().union(*digests.values())
        yield name.title(), dtype, len(runs), ", ".join(each[:16] for each in found)
        assert len(found) == 1, digests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama", "mixtral"])
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    found = rows(STEPS, itertools.product(arguments.models, arguments.types))
    table(f"Exact runs of {STEPS} steps", ["model", "type", "runs", "digests"], found)


if __name__ == "__main__":
    main()
