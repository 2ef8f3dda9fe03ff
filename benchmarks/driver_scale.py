"""The driver with 100 and 1,000 light clients, which speak the real protocol and move no data."""

import re
import resource
import statistics
import time
from pathlib import Path
from subprocess import DEVNULL

import zmq

from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from tests.cluster import own_cluster

LOSSES = 9
JOB = """
[groups.default.operators.weights]
kind = "broadcast"
root = "w0"
topology = "tree"
"""


class Clients:
    def __init__(self, context, address, count):
        self.sockets, self.poller = [], zmq.Poller()
        for index in range(count):
            dealer = context.socket(zmq.DEALER)
            dealer.linger, dealer.routing_id = 0, f"client{index}".encode()
            dealer.connect(address)
            contact = m.Contact("127.0.0.1", 1, f"{index // 8:040}", f"{index:026}")
            dealer.send(codec.encode(m.Hello("default", f"w{index}", contact, count)))
            self.sockets.append(dealer)
            self.poller.register(dealer, zmq.POLLIN)

    def serve_until_all_have(self, kind):
        waiting = len(self.sockets)
        while waiting:
            ready = self.poller.poll(60_000)
            assert ready, "the driver hangs"
            for dealer, _ in ready:
                envelope = codec.Envelope.FromString(dealer.recv())
                body = envelope.WhichOneof("body")
                waiting -= body == kind
                if body == "fence":
                    dealer.send(codec.encode(m.Report(envelope.fence.epoch, 0)))
                elif body in ("welcome", "verdict"):
                    dealer.send(
                        codec.encode(m.Ack(envelope.verdict.epoch or envelope.welcome.view.epoch))
                    )

    def lose_one(self):
        dealer = self.sockets.pop(1)
        self.poller.unregister(dealer)
        dealer.close()


def cpu_seconds(process):
    tasks = Path(f"/proc/{process}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def measure(cluster, count):
    (cluster.folder / "job.toml").write_text(JOB)
    cluster.start_daemon(
        "--state", cluster.folder, "--job", cluster.folder / "job.toml", stderr=DEVNULL
    )
    context, driver = zmq.Context(), cluster.daemon.pid
    context.set(zmq.MAX_SOCKETS, 2 * count)
    started = time.monotonic()
    clients = Clients(context, cluster.address, count)
    clients.serve_until_all_have("welcome")
    founding, repairs, work = time.monotonic() - started, [], []
    for _ in range(LOSSES):
        cluster.status()  # answered only after the acknowledgements have been taken
        started, spent = time.monotonic(), cpu_seconds(driver)
        clients.lose_one()
        clients.serve_until_all_have("verdict")
        repairs.append(time.monotonic() - started)
        time.sleep(0.3)  # so that the work includes the acknowledgements
        work.append(cpu_seconds(driver) - spent)
    assert len(cluster.status()["members"]) == count - LOSSES
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{driver}/status").read_text())[1])
    context.destroy()
    repair, cpu = statistics.median(repairs), statistics.median(work)
    figures = repair * 1e3, cpu * 1e3, cpu / count * 1e6, peak / 1024
    print(f"| {count:,} | {founding:.2f} |", *(f"{figure:.0f} |" for figure in figures))


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    print("| tasks | to a group, s | repair, ms | CPU a repair, ms | CPU a task, µs | peak MiB |")
    print("|--:|--:|--:|--:|--:|--:|")
    for count in (100, 1000):
        with own_cluster() as cluster:
            measure(cluster, count)


if __name__ == "__main__":
    main()
