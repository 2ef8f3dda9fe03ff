"""Hosts vanish, with their drivers and their tasks, or the network splits between them."""

import contextlib
import ctypes
import os
import subprocess

import psutil
import pytest
import torch
import torch.distributed as dist

from groupcomm.torch import enable_healing
from tests import namespaces
from tests.cluster import COMMAND, PATIENCE, caught, hear, tell, until
from tests.integration.test_docs import ROOT, blocks
from tests.integration.torch.training.test_faults import check
from tests.integration.transport.hosts import count, count_on_request, enter, needs_namespaces
from tests.training_jobs import hold, job, named

pytestmark = needs_namespaces
CLONE_NEWNS = 0x20000
NAMES = "a:7570,b:7570,c:7570"


class Named:
    """Hosts that look their drivers' names up in a file of the test's own."""

    def __init__(self, cluster, hosts):
        self.cluster, self.hosts, self.file = cluster, hosts, cluster.folder / "hosts"
        self.places = {}
        self.point(a=0, b=1, c=2)

    def point(self, **places):
        self.places |= places
        lines = (f"{self.hosts.address(host)} {name}\n" for name, host in self.places.items())
        with open(self.file, "r+" if self.file.exists() else "w") as file:
            file.write("".join(lines))  # in place and of one length, so that no lookup misses

    def start_drivers(self, heartbeat=3):
        flags = "--insecure", "--heartbeat-timeout", heartbeat
        prefixes = [self.hosts.prefix(host) for host in range(3)]
        self.cluster.start_drivers(*flags, binds=["*:7570"] * 3, prefixes=prefixes)
        self.cluster.address = NAMES

    def prefix(self, host):
        mount = f'mount --bind {self.file} /etc/hosts && exec "$@"'
        return [*self.hosts.prefix(host), "sh", "-c", mount, "-"]

    def spawn(self, task, host, work, **arguments):
        def before(name=self.hosts.names[host], file=self.file):
            enter(name)
            assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
            mount = f"mount --make-rprivate / && mount --bind {file} /etc/hosts"
            subprocess.run(mount, shell=True, check=True)

        return self.cluster.spawn(task, work, before=before, **arguments)

    def vanish(self, host):
        self.hosts.run("hub", f"ip link set port{host} nomaster")


def test_the_drivers_host_vanishes_with_its_task_and_then_another_task_dies(cluster):
    with namespaces.Hosts(4) as hosts:
        names = Named(cluster, hosts)
        names.start_drivers()
        workers = [names.spawn(f"w{i}", i, count_on_request, min_tasks=4) for i in range(4)]
        assert count(workers)[0][0] == 4
        names.vanish(0)
        assert count(workers[1:]) == [(3, ("w1", "w2", "w3"))] * 3
        workers[1].kill()
        assert count(workers[2:]) == [(2, ("w2", "w3"))] * 2


def test_a_task_that_loses_only_its_driver_is_relayed_and_deposes_nobody(cluster):
    with namespaces.Hosts(4) as hosts:
        names = Named(cluster, hosts)
        names.start_drivers(heartbeat=6)
        workers = [names.spawn(f"w{i}", i, count_on_request, min_tasks=3) for i in (1, 2, 3)]
        assert count(workers)[0][0] == 3
        hosts.cut([3], [0])
        workers.pop(0).kill()
        assert count(workers) == [(2, ("w2", "w3"))] * 2
        asked = subprocess.check_output([*names.prefix(1), *COMMAND, "status", "--driver", NAMES])
        assert b"served by tcp://a:7570" in asked and b"reaches the driver through w2" in asked


def test_a_sole_driver_is_found_again_under_its_name(cluster):
    with namespaces.Hosts(4) as hosts:
        names, cluster.address = Named(cluster, hosts), "*:7570"
        flags = "--insecure", "--state", cluster.folder, "--heartbeat-timeout", 3
        cluster.start_daemon(*flags, prefix=hosts.prefix(0))
        cluster.address = "a:7570"
        workers = [names.spawn(f"w{i}", i, count_on_request, min_tasks=2) for i in (1, 2)]
        assert count(workers)[0][0] == 2
        names.vanish(0)
        cluster.kill_daemon()
        cluster.address = "*:7570"
        cluster.start_daemon(*flags, prefix=hosts.prefix(3))
        names.point(a=3)
        workers.pop().kill()
        assert count(workers) == [(1, ("w1",))]


COUNT = """
import os, time, groupcomm
with groupcomm.join() as group:
    step = 0
    while True:
        step = group.sync(step) + 1
        is_over = group.allreduce(os.path.exists("stop"), "or")
        with open(f"steps-{os.environ['HOST']}", "a") as log:
            print(step, group.size, file=log)
        if is_over:
            break
        time.sleep(0.02)
"""


def test_in_a_partition_only_the_majority_goes_on_and_the_others_come_back(cluster):
    folder, launchers = cluster.folder, []
    (folder / "train.py").write_text(COUNT)
    (folder / "job.secret").write_text("the job's secret")
    line = blocks(ROOT / "docs" / "standbys.md", "sh")[0]
    words = line.replace("\\\n", " ").replace("-n 2 --min-tasks 6", "-n 1 --min-tasks 5").split()

    def steps(host):
        file = folder / f"steps-{host}"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def await_size(size, among):
        until(lambda: all(steps(host)[-1:] and steps(host)[-1][1] == size for host in among))

    with namespaces.Hosts(5) as hosts:
        names = Named(cluster, hosts)
        try:
            for host in range(5):
                run = [*COMMAND, "run", "--heartbeat-timeout", "3", *words[2:]]
                settings = {"cwd": folder, "env": os.environ | {"HOST": str(host)}}
                launchers.append(subprocess.Popen([*names.prefix(host), *run], **settings))
            await_size(5, range(5))
            hosts.cut([0, 3], [1, 2, 4])
            await_size(3, [1, 2, 4])
            asking = [*names.prefix(0), *COMMAND, "status", "--driver", NAMES]
            asking += "--secret-file", folder / "job.secret"
            until(lambda: b"no majority" in subprocess.run(asking, capture_output=True).stdout)
            hosts.mend()
            until(lambda: all(steps(h)[-1][0] > steps(1)[-1][0] - 2 for h in (0, 3)))
            await_size(5, range(5))
            (folder / "stop").touch()
            assert [launcher.wait(PATIENCE) for launcher in launchers] == [0] * 5
        finally:
            for launcher in launchers:
                launcher.send_signal(2)
                launcher.wait()
    assert not {size for host in (0, 3) for _, size in steps(host)} & {1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["replicated", "fsdp"])
def test_training_outlives_every_original_host(cluster, kind):
    def pause():
        tell(), hear()

    with namespaces.Hosts(6) as hosts:
        names = Named(cluster, hosts)
        names.start_drivers(heartbeat=4)
        # In step i its host is lost, and before the next step the survivors wait for a new one.
        faults = {(f"w{i}", "backward", 2 * i): pause for i in range(3)}
        faults |= {(f"w{i + 1}", "between", 2 * i + 1): hold for i in range(2)}
        work = job(kind, faults)
        workers = [names.spawn(f"w{i}", i, work, join=named, min_tasks=3) for i in range(3)]
        for lost, name in enumerate("abc"):
            workers[lost].event()
            names.vanish(lost)
            workers[lost].kill(), cluster.kill_driver(lost)
            cluster.start_driver(lost, "*:7570", hosts.prefix(lost + 3))
            names.point(**{name: lost + 3})
            if lost < 2:
                workers[lost + 1].event()
                workers.append(names.spawn(f"w{lost + 3}", lost + 3, work, join=named))
                workers[lost + 1].say()
        check([worker.result() for worker in workers[3:]])


@contextlib.contextmanager
def as_under_torchrun(task, **_):
    place = {"RANK": task[1:], "WORLD_SIZE": "3", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
    os.environ |= place | {"GROUPCOMM_STANDBYS": "1"}
    enable_healing()
    dist.init_process_group("groupcomm")
    yield
    dist.destroy_process_group()


def test_ranks_start_standbys_and_a_subgroup_of_two_outlives_the_first_host(cluster):
    def work(_):
        pair, first, total = dist.new_group([0, 1]), dist.get_rank() == 1, torch.ones(1)
        dist.barrier()
        tell(), hear()
        if first:
            dist.all_reduce(total, group=pair)
        dist.all_reduce(total)
        dist.destroy_process_group()
        dist.init_process_group("groupcomm")
        return total.item(), dist.get_world_size()

    cluster.address = "unused:1"
    with namespaces.Hosts(3) as hosts:
        names = Named(cluster, hosts)
        workers = [names.spawn(f"w{i}", i, work, join=as_under_torchrun) for i in range(3)]
        for worker in workers:
            worker.event()
        (sidecar,) = psutil.Process(workers[0].process.pid).children()
        names.vanish(0)
        workers[0].kill(), sidecar.kill()
        workers[1].say(), workers[2].say()
        assert [worker.result() for worker in workers[1:]] == [(2, 2)] * 2


def test_standbys_need_three_hosts(cluster):
    def work(task, **_):
        os.environ["GROUPCOMM_STANDBYS"] = "1"
        dist.init_process_group("groupcomm", f"file://{folder}/store", rank=0, world_size=1)

    folder = cluster.folder
    assert "needs tasks on 3 hosts" in str(caught(cluster.spawn("w0", None, join=work).result))
