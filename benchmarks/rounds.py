"""Rounds beside Flower's, in turn within one run, and the coordinator's memory by sites."""

import json
import os
import socket
import statistics
import subprocess
import sys

from benchmarks.tables import figure, table

TASK = "benchmarks/rounds_task.py"
MODEL_BYTES = 40_000_000


def ours(sites, nbytes, count):
    run = [sys.executable, "-m", "groupcomm", "run", "-n", str(sites + 1)]
    command = [*run, TASK, "groupcomm", str(nbytes), str(count)]
    return json.loads(subprocess.check_output(command).split(b" ", 1)[1])


def flower(sites, nbytes, count):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}

    def start(rank):
        return subprocess.Popen(
            [".venv-flower/bin/python", TASK, "flower", str(nbytes), str(count), address],
            env=os.environ | quiet | {"RANK": str(rank), "WORLD_SIZE": str(sites + 1)},
            stdout=subprocess.PIPE,
        )

    server = start(0)
    server.stdout.readline()  # it is listening
    clients = [start(rank) for rank in range(1, sites + 1)]
    output, *_ = (task.communicate()[0] for task in (server, *clients))
    return json.loads(output)


def spread(found):
    times = [1e3 * seconds for seconds in found["seconds"][1:]]
    return f"{figure(statistics.median(times))} ({figure(min(times))}-{figure(max(times))})"


def main():
    rows = []
    for label, nbytes, count in (("empty", 0, 200), ("40 MB", MODEL_BYTES, 8)):
        both = ours(8, nbytes, count), flower(8, nbytes, count)
        mine, theirs = (statistics.median(found["seconds"][1:]) for found in both)
        rows.append([label, *map(spread, both), f"{theirs / mine:.1f}"])
    table("A round over 8 sites, ms", ["model", "groupcomm", "Flower", "times Flower"], rows)
    rows = ([sites, figure(ours(sites, MODEL_BYTES, 3)["peak"] / 1e6)] for sites in (4, 40))
    table("The coordinator's peak memory with a 40 MB model", ["sites", "MB"], rows)


if __name__ == "__main__":
    main()
