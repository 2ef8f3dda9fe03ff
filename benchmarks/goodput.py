"""Training with one kill every 30 s: the share of useful time, and the distance of the weights."""

import argparse
import contextlib
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.goodput_task import TASKS
from benchmarks.plot import draw_losses
from benchmarks.tables import table

WAYS = {"groupcomm": "groupcomm", "torchrun with checkpoints": "torchrun", "torchft": "torchft"}
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def start(stack, *command, **environment):
    process = subprocess.Popen(
        [str(part) for part in command], env=ENVIRONMENT | environment, stderr=subprocess.DEVNULL
    )

    def end():
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()

    stack.callback(end)
    return process


def launch(way, folder, steps, stack):
    """Start the job, and return a function that replaces the tasks which no launcher does."""
    python, task = sys.executable, ["-m", "benchmarks.goodput_task", way, folder, steps]
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    if way == "groupcomm":
        start(stack, python, "-m", "groupcomm", "run", "-n", TASKS, "--respawn", *task)
    elif way == "torchrun":
        flags = [f"--nproc-per-node={TASKS}", "--max-restarts=100", f"--master-port={port}"]
        start(
            stack, python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", *flags, *task
        )
    else:
        # torchft's defaults pause for a minute.
        flags = f"--min_replicas={TASKS - 1}", "--heartbeat_timeout_ms=500", "--join_timeout_ms=500"
        start(
            stack, Path(python).with_name("torchft_lighthouse"), f"--bind=127.0.0.1:{port}", *flags
        )
    replicas = {}

    def respawn():
        for rank in range(TASKS * (way == "torchft")):
            if rank not in replicas or replicas[rank].poll():
                settings = {"REPLICA": str(rank), "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}"}
                replicas[rank] = start(stack, python, *task, **settings)

    return respawn


def train(way, steps, period):
    """Return the weights, each step's time and loss, and the times of the kills."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (log := folder / "steps").touch()
        respawn, kills, deadline = launch(way, folder, steps, stack), [], time.monotonic() + 1800

        def read():
            return [tuple(map(float, line.split())) for line in log.read_text().split("\n")[:-1]]

        while not (folder / "weights.pt").exists():
            assert time.monotonic() < deadline, f"{way} does not finish"
            respawn()
            time.sleep(0.1)
            if (rows := read()) and time.monotonic() >= rows[0][0] + period * (len(kills) + 1):
                recent = {int(pid) for *_, pid in rows[-3 * TASKS :]}
                os.kill(min(filter(psutil.pid_exists, recent)), signal.SIGKILL)
                kills.append(time.monotonic() - rows[0][0])
        weights = torch.cat([part.flatten() for part in torch.load(folder / "weights.pt").values()])
        curve = []
        for step, alike in itertools.groupby(rows := read(), lambda row: row[1]):
            times, _, losses, _ = zip(*alike, strict=True)
            curve.append((max(times) - rows[0][0], step, statistics.mean(losses)))
        return weights, curve, kills


def pace_and_useful_share(curve):
    """Time is lost wherever reaching a new step takes over three times as long as usual."""
    firsts = {}
    for at, step, _ in curve:
        firsts.setdefault(step, at)
    gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(firsts.values()))]
    pace = statistics.median(gaps)
    return pace, 1 - sum(gap - pace for gap in gaps if gap > 3 * pace) / sum(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--period", type=float, default=30, help="seconds between kills")
    arguments = parser.parse_args()
    expected, undisturbed, _ = train("groupcomm", arguments.steps, float("inf"))
    curves, runs, names = {"no faults": undisturbed}, {name: [] for name in WAYS}, [*WAYS]
    # A machine's speed drifts by more than the ways differ, so each has each place in the order.
    for turn in range(len(names)):
        for name in names[turn:] + names[:turn]:
            weights, curve, kills = train(WAYS[name], arguments.steps, arguments.period)
            curves.setdefault(name, curve)
            distance = (weights - expected).abs().max()
            runs[name].append((len(kills), *pace_and_useful_share(curve), curve[-1][0], distance))

    def rows():
        for name, own in runs.items():
            kills, paces, useful, times, distances = zip(*own, strict=True)
            yield (
                name,
                sum(kills),
                f"{statistics.mean(paces) * 1e3:.0f}",
                f"{statistics.mean(times):.0f} ({min(times):.0f}-{max(times):.0f})",
                f"{statistics.mean(useful):.0%}",
                f"{max(distances):.1e}",
            )

    headings = ["way", "kills", "ms a step", "s in all", "useful time", "distance of the weights"]
    title = f"{arguments.steps} steps, with a kill every {arguments.period:g} s, in three turns"
    table(title, headings, rows())
    Path("benchmarks/results").mkdir(exist_ok=True)
    Path("benchmarks/results/goodput.json").write_text(json.dumps(curves))
    draw_losses(curves, arguments.period, Path("docs/losses.png"))


if __name__ == "__main__":
    main()
