"""A soak with real processes and signals: kills, joins, freezes, and restarts or takeovers.

Every sum names its contributors, and carries a digest of all earlier outcomes. So a task that ever
disagreed with the others, or got the wrong state, fails at the next step.
"""

import argparse
import logging
import os
import random
import signal
import time
import zlib
from collections import Counter

import numpy as np
import psutil

import groupcomm
from tests.cluster import own_cluster, until

SLOTS, FEWEST, HEARTBEAT = 6, 3, 1.0


def contribution(task, state, length):
    value = np.zeros(length, np.int64)
    value[int(task[1:]) :: SLOTS + 1] = state["step"] + 1
    value[SLOTS :: SLOTS + 1] = state["digest"]
    return value


def make_call(group, state):
    """A different call each step, checked against the members that it returned with."""
    kind, length = divmod(state["step"] % 12, 2)
    length = (SLOTS + 1) * (1, 6000)[length]
    mine, root = contribution(group.task, state, length), group.members[0]

    def parts():
        return [contribution(task, state, length) for task in group.members]

    if kind <= 1:
        result, expected = group.allreduce(mine, out=mine if kind else None), sum(parts())
    elif kind == 2:
        result, expected = group.allgather(mine), parts()
    elif kind == 3:
        result, expected = group.broadcast(mine), contribution(root, state, length)
    elif kind == 4:
        result = group.scatter(mine)
        expected = np.array_split(contribution(root, state, length), group.size)[group.rank]
    else:
        result, expected = group.nonblocking.allreduce(mine).result(), sum(parts())
    assert np.array_equal(result, expected), f"{group} disagrees at step {state['step']}"


def train(group, board):
    steps, state = np.memmap(board, np.int64), {"step": 0, "digest": 0}
    while True:
        state = group.sync(state)
        try:
            make_call(group, state)
            outcome = "returned"
        except groupcomm.RootLost:
            outcome = "root lost"
        digest = zlib.crc32(f"{outcome} {group.version} {group.members}".encode(), state["digest"])
        state = {"step": state["step"] + 1, "digest": digest}
        steps[int(group.task[1:])] = state["step"]


class Chaos:
    def __init__(self, cluster, seed, standbys=False):
        self.standbys = standbys
        self.cluster, self.random, self.counts = cluster, random.Random(seed), Counter()
        self.board = cluster.folder / "steps"
        self.steps = np.memmap(self.board, np.int64, "w+", shape=SLOTS)
        self.workers, self.spared, self.longest_stall = {}, None, 0.0
        self.log = os.open(cluster.folder / "driver.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if standbys:
            cluster.start_drivers("--heartbeat-timeout", HEARTBEAT, stderr=self.log)
        else:
            self.restart_driver()
        for _ in range(FEWEST + 1):
            self.join()
        self.await_progress()

    def restart_driver(self):
        if self.cluster.daemon:
            self.cluster.kill_daemon()
            self.counts["driver restarts"] += 1
        flags = "--state", self.cluster.folder, "--heartbeat-timeout", HEARTBEAT
        self.cluster.start_daemon(*flags, stderr=self.log)

    def depose_driver(self):
        """The next one takes over. A killed one starts anew, and a frozen one wakes."""
        cluster, place = self.cluster, self.leader
        if self.random.random() < 0.25:
            cluster.drivers[place].send_signal(signal.SIGSTOP)
            until(lambda: self.find_leader() not in (None, place))
            cluster.drivers[place].send_signal(signal.SIGCONT)
        else:
            cluster.kill_driver(place)
            cluster.start_driver(place)
        self.counts["takeovers"] += 1

    def find_leader(self):
        """Drivers that have just started know of no group until its tasks have dialled them."""
        status = self.cluster.status()
        if not status or status["no_majority"]:
            return None
        return self.cluster.address.split(",").index(status["driver"])

    def join(self):
        slot, board = (
            self.random.choice([s for s in range(SLOTS) if s not in self.workers]),
            self.board,
        )
        self.steps[slot] = 0
        self.workers[slot] = self.cluster.spawn(
            f"w{slot}",
            lambda group: train(group, board),
            {"GROUPCOMM_TRANSPORT": self.random.choice(["auto", "auto", "tcp"])},
            before=lambda: logging.getLogger("groupcomm").setLevel(logging.ERROR),
        )
        self.counts["joins"] += 1

    def victim(self):
        return self.random.choice([slot for slot in self.workers if slot != self.spared])

    def remove(self, slot):
        worker = self.workers.pop(slot)
        worker.kill()
        self.check(worker)
        worker.pipe.close()
        self.cluster.workers.remove(worker)

    def kill(self):
        """Sometimes a second task too, a moment later: in the repair, or as a newcomer enters."""
        spare = len(self.workers) - FEWEST
        if len(self.workers) < SLOTS and self.random.random() < 0.2:
            self.join()
            time.sleep(self.random.uniform(0.02, 0.06))
        for _ in range(self.random.randint(1, min(2, spare))):
            self.remove(self.victim())
            self.counts["kills"] += 1
            time.sleep(self.random.uniform(0, 0.004))

    def freeze(self):
        slot = self.victim()
        self.workers[slot].signal(signal.SIGSTOP)
        self.counts["freezes"] += 1
        if self.random.random() < 0.25:
            self.await_progress(but=slot)
        else:
            time.sleep(self.random.uniform(0, 0.05))
        self.workers[slot].signal(signal.SIGCONT)

    def check(self, worker):
        """True if the task has ended. Only an eviction may end it."""
        try:
            ended = worker.pipe.poll() and worker.result()
        except groupcomm.Evicted:
            self.counts["evictions"] += 1
            return True
        except EOFError:
            worker.process.join()
            code = worker.process.exitcode
            assert code in (0, -signal.SIGKILL), f"a task crashed with {code}"
            return True
        return ended

    def await_progress(self, but=None):
        """Until every task has made all twelve kinds of call. `until` fails on a hang."""
        goal, started = self.steps.max() + 13, time.monotonic()

        def reached():
            for slot in [slot for slot, worker in self.workers.items() if self.check(worker)]:
                self.remove(slot)
            return all(self.steps[slot] >= goal for slot in self.workers if slot != but)

        until(reached)
        self.longest_stall = max(self.longest_stall, time.monotonic() - started)

    @property
    def events(self):
        return sum(self.counts[kind] for kind in ("kills", "joins", "freezes"))

    def run(self, events, restarts):
        first, restarted = self.events, 0
        while self.events - first < events or restarted < restarts:
            choices = [self.join] * 2 * (len(self.workers) < SLOTS)
            choices += [self.kill, self.kill, self.freeze] * (len(self.workers) > FEWEST)
            is_due = restarted * events <= restarts * (self.events - first) and restarted < restarts
            self.leader = is_due and self.standbys and self.cluster.leader()
            self.random.choice(choices)()
            if is_due:  # at once, so often in mid-repair
                self.depose_driver() if self.standbys else self.restart_driver()
                restarted += 1
            self.await_progress()

    def usage(self):
        """Of the driver and of the spared task."""
        driver = self.cluster.daemon or self.cluster.drivers[self.cluster.leader()]
        ids = {"driver": driver.pid, "task": self.workers[self.spared].process.pid}
        found = {"/dev/shm entries": len(os.listdir("/dev/shm"))}
        for name, process in ((name, psutil.Process(id)) for name, id in ids.items()):
            memory = process.memory_info()
            found[f"{name} descriptors"] = process.num_fds()
            found[f"{name} MiB"] = (memory.rss - memory.shared) / 2**20
        return found


def soak(cluster, events, restarts, seed, standbys):
    """First anyone may die. Then one task and the driver are spared, to see if they grow."""
    chaos = Chaos(cluster, seed, standbys)
    chaos.run(events // 2, restarts)
    chaos.spared, samples = chaos.victim(), []
    while chaos.events < events:
        chaos.run(1, 0)
        samples.append(chaos.usage())
    print(f"{dict(chaos.counts)}, {chaos.steps.max()} steps, no disagreement")
    print(f"longest wait for twelve steps: {chaos.longest_stall:.2f} s")
    # One sample depends on the group's size and on the call in progress, so compare means.
    third = len(samples) // 3
    for name in samples[0]:
        early, late = (
            np.mean([s[name] for s in part]) for part in (samples[:third], samples[-third:])
        )
        print(f"{name}: {early:.1f} -> {late:.1f}")
        assert late <= early + (0 if "shm" in name else 3), f"{name} grew"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=2000)
    parser.add_argument("--restarts", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--standbys", action="store_true", help="takeovers, in place of restarts")
    arguments = parser.parse_args()
    with own_cluster() as cluster:
        soak(cluster, arguments.events, arguments.restarts, arguments.seed, arguments.standbys)


if __name__ == "__main__":
    main()
