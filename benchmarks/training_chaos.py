"""A soak of `Training`: faults at random instants, and then the weights of a run in one process."""

import argparse
import itertools
import logging
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss

from benchmarks.tables import table
from tests.cluster import Cluster, until
from tests.gpu import as_host
from tests.training_jobs import KINDS, flat, named, network, shard, training

FEWEST, MOST = 3, 5
NOTICES = {"GROUPCOMM_PREEMPTION_CODE": "0", "OMP_NUM_THREADS": "1"}


def job(kind, folder, steps=10**9, **options):
    dtype = torch.float32 if options["exact"] else torch.float64

    def build(mesh):
        model = shard(network().to(dtype), mesh, kind)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-3)}

    def work(_):
        log = logging.getLogger("groupcomm")
        log.handlers, log.propagate = [logging.FileHandler(folder / "events")], False
        run = training(kind, build, **options)
        board = np.memmap(folder / "board", int, shape=2)  # the steps done, and a wish to stop
        for step in run.steps(steps):
            with step:
                dist.all_reduce(stop := torch.tensor(int(board[1])))
                for x, y in step.batches:
                    step.backward(mse_loss(step.model(x.to(dtype)), y.to(dtype)))
                torch.nn.utils.clip_grad_norm_(step.model.parameters(), 1.0)
                step.optimizer.step()
            if step.committed and step.is_main:
                board[0] = step.number + 1
                log.warning(f"side effect {step.number}")
            if step.committed and stop:
                break
        state = run.state_dict()
        return flat(state).numpy(), int(state["optimizer"]["state"][0]["step"]), run.digest()

    return work


def count_repeats(folder):
    """Count the side effects that came twice, unless the run had gone back to a checkpoint."""
    done, repeats = set(), 0
    for line in (folder / "events").read_text().splitlines():
        if "the run goes back" in line:
            done.clear()
        elif "side effect" in line:
            repeats += (number := int(line.split()[-1])) in done
            done.add(number)
    assert done
    return repeats


def soak(kind, backend, every, faults, draw, folder, **checks):
    """Return the steps that were done, the repeats, and the distance from undisturbed weights."""
    board, cluster = np.memmap(folder / "board", int, "w+", shape=2), Cluster(folder)
    saving = {"checkpoints": folder / "saved", "checkpoint_every": 20, "snapshot_every": every}
    work = job(kind, folder, backend=backend, **saving, **checks)
    names, hosts = (f"n{number}" for number in itertools.count()), itertools.count()

    def spawn(name, work, **arguments):
        own = as_host(next(hosts)) if backend == "nccl" else {}
        return cluster.spawn(name, work, NOTICES | own, join=named, **arguments)

    try:
        cluster.start_daemon(
            "--heartbeat-timeout", 2, "--log-level", "warning", stderr=subprocess.DEVNULL
        )
        workers = {f"w{rank}": spawn(f"w{rank}", work, min_tasks=4) for rank in range(4)}

        def settle():
            def is_whole():
                for name, worker in workers.items():
                    assert not worker.pipe.poll(), f"{name} ended with {worker.result()}"
                return set((cluster.status() or {}).get("members", ())) == set(workers)

            until(is_whole)
            done = board[0]
            until(lambda: is_whole() and board[0] > done + 1)

        def strike(fault):
            name = draw.choice(sorted(workers))
            if fault == "freeze":
                workers[name].signal(signal.SIGSTOP)
                until(lambda: name not in cluster.status()["members"])
                assert not workers[name].pipe.poll(), f"{name} ended with {workers[name].result()}"
                workers[name].signal(signal.SIGCONT)
            else:
                workers.pop(name).signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)

        struck = 0
        while struck < faults:
            while len(workers) < draw.randint(FEWEST, MOST):
                name = next(names)
                workers[name] = spawn(name, work)
            settle()
            # A second fault often lands in the rebuild that the first has caused.
            for _ in range(min(draw.choice([1, 2]), len(workers) - 2, faults - struck)):
                time.sleep(draw.uniform(0, 0.3))
                strike(draw.choice(["kill"] * 6 + ["freeze", "retire"]))
                struck += 1
        settle()
        board[1] = 1
        results = [worker.result() for worker in workers.values()]
        board[1], (steps,) = 0, {steps for _, steps, _ in results}
        repeats = count_repeats(folder)
        alone = job("replicated", folder, steps, exact=checks["exact"], backend=backend)
        expected, _, digest = spawn("w0", alone, min_tasks=1).result()
        assert not checks["exact"] or {each for *_, each in results} == {digest}
        return steps, repeats, max(abs(weights - expected).max() for weights, *_ in results)
    finally:
        cluster.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="in all, shared among the runs")
    parser.add_argument("--backends", nargs="+", default=["groupcomm", "gloo"], help="or nccl")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exact", action="store_true", help="in float32, with audits and digests")
    arguments = parser.parse_args()
    checks = {"exact": arguments.exact, "audit": 0.1 * arguments.exact}
    models = [*((kind, 1) for kind in KINDS), ("fsdp", 10), ("hsdp", 10)]
    runs = list(itertools.product(models, arguments.backends))
    draw, each = random.Random(arguments.seed), -(-arguments.faults // len(runs))

    def rows():
        for (kind, every), backend in runs:
            with tempfile.TemporaryDirectory() as folder:
                steps, repeats, distance = soak(
                    kind, backend, every, each, draw, Path(folder), **checks
                )
            yield kind, backend, every, each, steps, repeats, f"{distance:.1e}"
            assert distance < 1e-9 and not repeats

    headings = ["model", "backend", "snapshot_every", "faults", "steps", "repeats", "distance"]
    table("Training under faults", headings, rows())


if __name__ == "__main__":
    main()
