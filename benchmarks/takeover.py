"""How long a takeover lasts, with real tasks and with light clients, and what a list costs."""

import multiprocessing
import os
import resource
import signal
import statistics
import time
from contextlib import nullcontext
from functools import partial
from subprocess import DEVNULL

import numpy as np
import zmq

from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.protocol.task.list_follower import ListFollower
from tests import namespaces
from tests.cluster import hear, own_cluster, tell
from tests.integration.transport.hosts import count, count_on_request, enter

REPEATS, HEARTBEAT, CLIENTS = 5, 10, 1000
QUIET = {"before": lambda: __import__("logging").disable()}


def killed():
    """The driver and a task are killed together. The time is until the others' call returns."""
    with own_cluster() as cluster:
        cluster.start_drivers(stderr=DEVNULL)
        workers = cluster.start(4, count_on_request, **QUIET)
        count(workers)
        started = time.monotonic()
        cluster.drivers[0].kill(), workers[0].process.kill()
        assert count(workers[1:])[0][0] == 3
        return time.monotonic() - started


def vanished(with_task):
    """The driver's host falls silent. A task is killed elsewhere, or vanishes with the host."""
    with own_cluster() as cluster, namespaces.Hosts(5) as hosts:
        binds, prefixes = zip(
            *((f"{hosts.address(i)}:7570", hosts.prefix(i)) for i in range(3)), strict=True
        )
        cluster.start_drivers("--insecure", binds=binds, prefixes=prefixes, stderr=DEVNULL)
        workers = [
            cluster.spawn(
                f"w{i}",
                count_on_request,
                before=lambda name=hosts.names[i]: (enter(name), QUIET["before"]()),
                min_tasks=4,
            )
            for i in (0 if with_task else 4, 1, 2, 3)
        ]
        count(workers)
        time.sleep(np.random.uniform(0, HEARTBEAT / 4))  # anywhere between two heartbeats
        hosts.run("hub", "ip link set port0 nomaster")
        started = time.monotonic()
        workers[0].kill()
        assert count(workers[1:])[0][0] == 3
        return time.monotonic() - started


def light_clients(address, pipe):
    """The tasks' real state machines on one thread. They decode a welcome only once for all."""
    context, poller, owners, followers, welcome = zmq.Context(), zmq.Poller(), {}, [], {}
    context.set(zmq.MAX_SOCKETS, 4 * CLIENTS)
    for index in range(CLIENTS):
        dealers = [context.socket(zmq.DEALER) for _ in range(3)]
        contact = m.Contact("127.0.0.1", 1, f"{index // 8:040}", f"{index:016}")
        hello = m.Hello("default", f"w{index}", contact, CLIENTS)
        state = CommitState(
            hello, lambda message, i=index: followers[i].send(message), nullcontext()
        )

        def send(place, message, dealers=dealers):
            dealers[place].send(codec.encode(message))

        followers.append(ListFollower(state, "abc", send, str, time.monotonic))
        for place, (dealer, driver) in enumerate(zip(dealers, address.split(","), strict=True)):
            dealer.linger, dealer.reconnect_ivl = 0, -1
            dealer.connect(driver)
            poller.register(dealer, zmq.POLLIN)
            owners[dealer] = followers[-1], place
            followers[-1].connected(place)

    def serve_until(is_done):
        while not all(map(is_done, followers)):
            for dealer, _ in poller.poll(100):
                while dealer.poll(0):
                    data, (follower, place) = dealer.recv(), owners[dealer]
                    if data not in welcome:
                        welcome[data] = codec.decode(data)
                    follower.receive(place, welcome[data])

    serve_until(lambda follower: follower.state.welcome)
    quiet = time.monotonic() + 2
    serve_until(lambda _: time.monotonic() > quiet)
    pipe.send(None), pipe.recv()
    for follower in followers:
        follower.disconnected(0)
    serve_until(lambda each: each.term.number > 1 and each._seeking_since is None)
    pipe.send(time.monotonic()), pipe.recv()


def at_scale():
    with own_cluster() as cluster:
        cluster.start_drivers(stderr=DEVNULL)
        pipe, theirs = multiprocessing.Pipe()
        clients = multiprocessing.get_context("spawn").Process(
            target=light_clients, args=(cluster.address, theirs)
        )
        clients.start()
        pipe.recv()
        started = time.monotonic()
        cluster.kill_driver(0)
        pipe.send(None)
        seconds, status = pipe.recv() - started, cluster.status()
        assert status["term"] > 1 and len(status["members"]) == CLIENTS
        pipe.send(None), clients.join()
        return seconds


def healthy_calls():
    """Two jobs of two tasks take turns. The one that waits is stopped, with all its drivers."""

    def work(group):
        while order := hear():
            value, started = np.ones(order[0], np.float32), time.perf_counter()
            for _ in range(order[1]):
                group.allreduce(value)
            tell((time.perf_counter() - started) / order[1] * 1e6)

    def turn(cluster, order):
        processes = [worker.process for worker in cluster.workers]
        processes += cluster.drivers.values() or [cluster.daemon]
        for process in processes:
            os.kill(process.pid, signal.SIGCONT)
        for worker in cluster.workers:
            worker.say(order)
        microseconds = max([worker.event() for worker in cluster.workers])
        for process in processes:
            os.kill(process.pid, signal.SIGSTOP)
        return microseconds

    with own_cluster() as single, own_cluster() as listed:
        single.start_daemon(stderr=DEVNULL), listed.start_drivers(stderr=DEVNULL)
        single.start(2, work), listed.start(2, work)
        for size, order in {"4 B": (1, 100_000), "1 MiB": (1 << 18, 1000)}.items():
            turns = [(turn(single, order), turn(listed, order)) for _ in range(21)]
            one, three = np.median(turns[1:], axis=0)
            print(f"allreduce of {size}: {one:.2f} µs with one driver, {three:.2f} with three")


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    cases = {
        "The driver and a task are killed": killed,
        "The driver's host vanishes, and a task is killed": partial(vanished, False),
        "The driver's host vanishes with a task": partial(vanished, True),
        f"The driver of {CLIENTS:,} light clients is killed": at_scale,
    }
    print("| | median, s | worst, s |\n|---|--:|--:|")
    for name, measure in cases.items():
        seconds = [measure() for _ in range(REPEATS)]
        print(f"| {name} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |", flush=True)
    healthy_calls()


if __name__ == "__main__":
    main()
