"""The longest pause on a survivor after `kill -9` of one task in four, beside torchft."""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np

import groupcomm
from tests.cluster import until

TASKS, LENGTH = 4, 1024
# torchft's defaults pause for a minute. Of the settings tried, these paused least.
HEARTBEAT_MS, JOIN_TIMEOUT_MS, TICK_MS, GLOO_TIMEOUT_MS = 50, 50, 5, 100


def groupcomm_steps(address, rank):
    value = np.ones(LENGTH, np.float32)
    with groupcomm.join(address, task=f"w{rank}", min_tasks=TASKS) as group:
        while True:
            group.allreduce(value, "mean")
            yield group.size


def torchft_steps(address, rank):
    import torch
    import torchft

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(milliseconds=GLOO_TIMEOUT_MS)),
        load_state_dict=lambda _: None,
        state_dict=dict,
        min_replica_size=1,
        timeout=timedelta(seconds=2),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=address,
        replica_id=f"w{rank}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=HEARTBEAT_MS / 5),
        checkpoint_transport=NoCheckpoints(),
    )
    value = torch.ones(LENGTH)
    while True:
        manager.start_quorum()
        manager.allreduce(value).wait()
        if manager.should_commit():
            yield manager.num_participants()


class NoCheckpoints:
    """There is no state to move, and torchft's own transport would listen beyond loopback."""

    def metadata(self):
        return ""

    def recv_checkpoint(self, src_rank, metadata, step, timeout):
        return {"user": {"default": {}}, "torchft": {"step": step, "batches_committed": 0}}

    def __getattr__(self, _):
        return lambda *_, **__: None


def task(library, address, rank, board):
    """Keeps its count of steps, the size of the group and its longest pause on the board."""
    record = np.memmap(board, float, shape=(TASKS, 3))[int(rank)]
    steps = (torchft_steps if library == "torchft" else groupcomm_steps)(address, rank)
    last = None
    for size in steps:
        now = time.monotonic()
        record[:] = record[0] + 1, size, max(record[2], now - (last or now))
        last = now


def start_coordinator(library, stack):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = "{}:{}".format(*spare.getsockname())
    command = [sys.executable, "-m", "groupcomm", "driver", "--bind", address]
    if library == "torchft":
        command = [Path(sys.executable).with_name("torchft_lighthouse"), f"--bind={address}"]
        command += [f"--min_replicas={TASKS - 1}", f"--heartbeat_timeout_ms={HEARTBEAT_MS}"]
        command += [f"--join_timeout_ms={JOIN_TIMEOUT_MS}", f"--quorum_tick_ms={TICK_MS}"]
    start(command, os.environ, stack)
    return f"http://{address}" if library == "torchft" else address


def start(command, environment, stack):
    process = stack.enter_context(
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    )
    stack.callback(process.kill)
    return process


def trial(library, victim):
    with contextlib.ExitStack() as stack:
        board = Path(stack.enter_context(tempfile.TemporaryDirectory()), "board")
        records = np.memmap(board, float, "w+", shape=(TASKS, 3))
        address, processes = start_coordinator(library, stack), []
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        environment["GROUPCOMM_TRANSPORT"] = "tcp" if "TCP" in library else "auto"
        for rank in range(TASKS):
            command = [
                sys.executable,
                "-m",
                "benchmarks.pause",
                "--task",
                library,
                address,
                str(rank),
                board,
            ]
            processes.append(start(command, environment, stack))
        survivors = [rank for rank in range(TASKS) if rank != victim]

        def await_steps(ranks):
            until(lambda: (records[ranks, 1] == len(ranks)).all())
            goal = records[ranks, 0] + 10
            until(lambda: (records[ranks, 0] >= goal).all())

        await_steps(list(range(TASKS)))
        records[:, 2] = 0
        processes[victim].kill()
        await_steps(survivors)
        return records[survivors, 2].max() * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=9)
    parser.add_argument("--task", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        task(*arguments.task)
    pauses = {"groupcomm, shared memory": [], "groupcomm, TCP": [], "torchft": []}
    for number in range(arguments.trials):
        for library, found in pauses.items():
            found.append(trial(library, victim=number % TASKS))
    print("| library | median pause, ms | least | most |\n|---|--:|--:|--:|")
    for library, found in pauses.items():
        print(
            f"| {library} | {statistics.median(found):.1f} | {min(found):.1f} | {max(found):.1f} |"
        )


if __name__ == "__main__":
    main()
