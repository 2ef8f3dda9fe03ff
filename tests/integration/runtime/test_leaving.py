"""Preemption notices, and tasks that stay idle."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from groupcomm import GroupSpec, Job, OperatorSpec, Retired, join, rounds
from tests import namespaces
from tests.cluster import COMMAND, PATIENCE, caught, hear, tell, until

PREEMPTIBLE = {"GROUPCOMM_PREEMPTION_CODE": "75"}


@pytest.mark.parametrize("notice", ["signal", "watcher"])
def test_a_notice_retires_the_task_with_its_code_and_repeats_no_call(cluster, notice):
    def work(group):
        if group.task == "w1" and notice == "watcher":
            threading.Thread(target=lambda: (hear(), group.retire(75))).start()
        tell()
        while not group.update_topology().left:
            assert group.allreduce(1, on_failure="raise") == 3
        return group.members

    workers = cluster.start(3, work, environment=PREEMPTIBLE)
    workers[1].event()
    workers[1].signal(signal.SIGTERM) if notice == "signal" else workers[1].say()
    ending = caught(workers[1].result)
    assert isinstance(ending, Retired) and ending.code == 75
    assert workers[0].result() == ("w0", "w2")
    assert cluster.status()["tasks"]["w1"]["state"] == "finished"


def test_a_notice_after_the_last_safe_point_holds_for_the_next_group(cluster):
    cluster.embed_driver()
    address = cluster.address

    def work(group):
        signal.raise_signal(signal.SIGTERM)
        group.close()
        with join(address, group="next") as following:
            following.barrier()
            return caught(following.update_topology).code

    assert cluster.run(1, work, environment=PREEMPTIBLE) == [75]


def test_sigterm_still_ends_a_forked_child_and_leaves_the_programs_handler(cluster):
    def work(group):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        child = context.Process(target=lambda: (ready.set(), signal.pause()))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        return child.exitcode, bool(group.topology_changes())

    assert cluster.run(1, work, environment=PREEMPTIBLE) == [(-signal.SIGTERM, False)]
    own = cluster.run(
        1,
        lambda _: signal.getsignal(signal.SIGTERM),
        environment=PREEMPTIBLE,
        before=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    )
    assert own == [signal.SIG_IGN]


@pytest.mark.parametrize("code", [0, 75, None])
def test_sigterm_to_run_retires_every_task(tmp_path, code):
    (tmp_path / "train.py").write_text(
        "import groupcomm\ngroup = groupcomm.join()\nprint('in')\n"
        "try:\n    while True: group.sync(group.allreduce(1))\nfinally:\n    print('saved')"
    )
    flags = [] if code is None else [f"--preemption-code={code}"]
    arguments = [*COMMAND, "run", "-n", "2", *flags, tmp_path / "train.py"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as run:
        run.stdout.readline(), run.stdout.readline()
        run.terminate()
        assert run.stdout.read().count("saved") == 2
    assert run.returncode == (143 if code is None else code)


def test_an_idle_task_shows_since_when_and_is_retired_down_to_the_floor(cluster):
    assert "needs min_tasks" in str(caught(GroupSpec, idle_timeout=1))
    roots = {name: OperatorSpec("broadcast", root=name) for name in ("w0", "w2")}
    cluster.embed_driver(job=Job({"default": GroupSpec(2, roots, idle_timeout=1)}))
    workers = [
        cluster.spawn(f"w{i}", lambda g: (hear(), g.barrier(), g.update_topology()), min_tasks=3)
        for i in range(3)
    ]

    def states():
        tasks = (cluster.status() or {"tasks": {}})["tasks"].values()
        return sorted(task["state"] for task in tasks) == ["idle", "idle", "retiring"] and tasks

    tasks = until(states)
    now = cluster.driver.status()["time"]
    assert all(now - 60 < task["idle_since"] < now for task in tasks if task["state"] == "idle")
    assert {task["reason"] for task in tasks} == {"", "it was idle for 1 s"}
    assert cluster.status()["tasks"]["w1"]["state"] == "retiring"
    for worker in workers:
        worker.say()
    until(lambda: len(cluster.status()["members"]) < 3)


def test_a_site_that_gets_no_requests_is_retired(cluster):
    cluster.embed_driver(job=Job({"default": GroupSpec(min_tasks=2, idle_timeout=2)}))
    unused = cluster.spawn("unused", list, join=rounds.serve)
    cluster.spawn("used", lambda site: site.run(lambda _: 1), join=rounds.serve)
    with rounds.coordinate(cluster.address, min_tasks=3) as coordinator:
        until(lambda: coordinator.round("work", targets=["used"]) and len(coordinator.sites) == 1)
    assert isinstance(caught(unused.result), Retired)


@pytest.mark.skipif(not namespaces.available(), reason="needs root")
@pytest.mark.parametrize("driver", ["up", "down"])
def test_a_containers_first_process_heeds_sigterm_while_it_waits_to_join(cluster, driver):
    cluster.start_daemon()
    if driver == "down":
        cluster.kill_daemon()
    script = f"import groupcomm; groupcomm.join({cluster.address!r}, min_tasks=2)"
    words = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, "-c"]
    environment = os.environ | PREEMPTIBLE
    with subprocess.Popen([*words, script], env=environment, stderr=subprocess.PIPE) as pod:
        try:
            assert b"has waited" in pod.stderr.readline()
            psutil.Process(pod.pid).children()[0].terminate()
            assert pod.wait(PATIENCE) == 75
        finally:
            pod.kill()


def test_the_driver_outlasts_tasks_that_are_signalled_with_it(cluster):
    def work(group):
        tell(group.sync(0))
        hear()
        while True:
            group.sync(0)

    cluster.start_daemon()
    workers = cluster.start(2, work, environment=PREEMPTIBLE)
    for worker in workers:
        worker.event()
        worker.signal(signal.SIGTERM)
    cluster.daemon.terminate()
    cluster.await_state("w1", "retiring")
    workers[0].say(), workers[1].say()
    assert [caught(worker.result).code for worker in workers] == [75, 75]
    assert cluster.daemon.wait() == 0
