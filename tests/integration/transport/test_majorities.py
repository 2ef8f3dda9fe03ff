"""Who may go on when hosts seem dead: after resets, after a crash, and under `--evict-after`."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests import namespaces, slow
from tests.cluster import COMMAND, until
from tests.integration.transport.hosts import (
    EVERYONE,
    count,
    count_on_request,
    needs_namespaces,
    network,
    start,
    status,
)

pytestmark = needs_namespaces

COUNT = """
import os, time, groupcomm
with groupcomm.join() as group:
    while True:
        group.sync(None)
        with open(f"steps-{os.environ['HOST']}", "a") as log:
            print(group.allreduce(1), file=log)
        time.sleep(0.02)
"""


def kill_session(launcher):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()


class Job:
    """One launcher on each host, each with a driver of the list."""

    def __init__(self, folder, hosts, *flags):
        self.folder, self.hosts, self.flags, self.launchers = folder, hosts, flags, {}
        (folder / "train.py").write_text(COUNT)
        for host in range(hosts.count):
            self.launch(host)

    def launch(self, host):
        drivers = ",".join(f"{self.hosts.address(each)}:7570" for each in range(self.hosts.count))
        words = f"run -n 1 --min-tasks {self.hosts.count} --driver {drivers} --with-driver".split()
        words += "--heartbeat-timeout", "2", *self.flags, "train.py"
        with open(self.folder / f"log-{host}", "w") as log:
            self.launchers[host] = subprocess.Popen(
                [*self.hosts.prefix(host), *COMMAND, *words],
                cwd=self.folder,
                env=os.environ | {"HOST": str(host), "GROUPCOMM_SECRET": "the job's"},
                stderr=log,
                start_new_session=True,
            )

    def sizes(self, host):
        file = self.folder / f"steps-{host}"
        return file.read_text().split("\n")[:-1] if file.exists() else []

    def await_size(self, size, *hosts):
        for host in hosts:
            done = len(self.sizes(host))
            until(lambda host=host, done=done: str(size) in self.sizes(host)[done:])

    def await_words(self, words, host):
        until(lambda: words in (self.folder / f"log-{host}").read_text())

    def kill(self, host):
        kill_session(self.launchers.pop(host))

    def close(self):
        for host in list(self.launchers):
            self.kill(host)


@contextlib.contextmanager
def running(folder, size, *flags):
    with namespaces.Hosts(size) as hosts, contextlib.closing(Job(folder, hosts, *flags)) as job:
        job.await_size(size, *range(size))
        yield job


def test_neither_half_takes_a_reset_for_a_death_but_a_launchers_word_counts(tmp_path):
    with running(tmp_path, 2) as job:
        job.hosts.reject([0], [1])
        for host in range(2):
            job.await_words("waits for a majority", host)
        job.hosts.mend()
        job.await_size(2, 0, 1)
        assert {*job.sizes(0), *job.sizes(1)} == {"2"}
        psutil.Process(job.launchers[1].pid).children()[0].kill()
        job.await_size(1, 0)


def test_a_launcher_tells_remote_drivers_of_a_death_behind_a_wrapper(cluster, tmp_path):
    (tmp_path / "train.py").write_text(COUNT)
    with namespaces.Hosts(2) as hosts, contextlib.ExitStack() as stack:
        binds = [f"{namespaces.DRIVER_HOST}:{port}" for port in (7570, 7571, 7572)]
        cluster.start_drivers("--insecure", binds=binds, prefixes=[hosts.prefix("hub")] * 3)
        words = [*COMMAND, "run", "-n", "1", "--min-tasks", "2", "--driver", cluster.address]
        words += "sh", "-c", f"{sys.executable} train.py; exit $?"
        for host in range(2):
            settings = {"cwd": tmp_path, "env": os.environ | {"HOST": str(host)}}
            command = [*hosts.prefix(host), *words]
            launcher = subprocess.Popen(command, start_new_session=True, **settings)
            stack.enter_context(launcher)
            stack.callback(kill_session, launcher)
        steps = tmp_path / "steps-0"
        until(lambda: steps.exists() and "2" in steps.read_text())
        psutil.Process(launcher.pid).children(recursive=True)[-1].kill()
        until(lambda: "1" in steps.read_text())


@pytest.mark.parametrize("flags", [["--respawn"], slow(["--max-restarts", "1"])])
def test_evict_after_lets_the_last_host_go_on_with_replacements(tmp_path, flags):
    with running(tmp_path, 3, "--evict-after", "1", *flags) as job:
        job.hosts.cut([0, 1], [2])
        job.kill(0), job.kill(1)
        job.await_words("--evict-after", 2)
        job.hosts.mend()
        job.launch(0), job.launch(1)
        job.await_size(3, 0, 1, 2)


@pytest.mark.slow
def test_a_sole_driver_takes_its_group_back_after_all_connections_were_reset(cluster):
    with network(cluster, 5, 4) as hosts:
        workers = start(cluster, hosts, count_on_request)
        assert count(workers) == EVERYONE
        hosts.reject(["hub"], range(4))
        until(lambda: status(cluster, hosts)["outcome"] == "died")
        hosts.mend()
        until(lambda: sum(t["connected"] for t in status(cluster, hosts)["tasks"].values()) == 4)
        workers.pop().kill()
        assert count(workers) == [(3, ("w0", "w1", "w2"))] * 3
