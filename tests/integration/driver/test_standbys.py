"""A list of real drivers on loopback, of which the one that serves is killed or frozen."""

import ctypes
import os
import signal
import subprocess

import numpy as np
import pytest

import groupcomm
from groupcomm import ConfigError, DriverUnavailable, Evicted, GroupShutdown, rounds
from groupcomm.protocol.messages import StoreRequest
from groupcomm.transport.addresses import parse_drivers
from groupcomm.transport.control import commands
from tests.cluster import COMMAND, PATIENCE, caught, command, hear, tell, tell_warnings, until


@pytest.fixture
def listed(cluster):
    cluster.start_drivers("--heartbeat-timeout", 3)
    return cluster


def count_on_request(group):
    while hear():
        try:
            group.update_topology()
            tell((int(group.allreduce(np.ones(50_000))[0]), group.members))
        except (Evicted, DriverUnavailable) as error:
            return tell(error)
    return None


def count(workers):
    for worker in workers:
        worker.say(True)
    (outcome,) = {until(lambda w=w: isinstance(e := w.event(), tuple) and e) for w in workers}
    assert outcome[0] == len(workers)
    return outcome[1]


def start(cluster, size, **arguments):
    workers = cluster.start(size, count_on_request, **arguments)
    count(workers)
    return workers


def admit(cluster, workers, name):
    def enter(group):
        group.update_topology()
        tell((int(group.allreduce(np.ones(50_000))[0]), group.members))
        return count_on_request(group)

    newcomer = cluster.spawn(name, enter)
    cluster.await_state(name, "waiting")
    while True:
        for worker in workers:
            worker.say(True)
        (members,) = {worker.event()[1] for worker in workers}
        if name in members:
            assert newcomer.event()[1] == members
            return newcomer


def test_the_job_outlives_each_driver_in_turn_and_newcomers_find_it(listed):
    workers = start(listed, 4)
    for place in (0, 1):
        listed.kill_driver(place)
        workers.pop(0).kill()
        count(workers)
        assert listed.leader() == place + 1
    listed.start_driver(0)
    until(lambda: "stands by" in command("status", "--driver", listed.address.split(",")[0]).stdout)
    workers.append(admit(listed, workers, "w0"))
    listed.kill_driver(2)
    workers.pop(0).kill()
    assert count(workers) == ("w3", "w0") and listed.leader() == 0
    assert listed.status()["tasks"]["w0"]["incarnation"] == 2
    for worker in workers:
        worker.say(False)
    assert [worker.result() for worker in workers] == [None, None]
    until(lambda: listed.status()["outcome"] == "finished")


def test_a_task_warns_once_and_a_takeover_changes_no_version(listed):
    workers = start(listed, 2, before=tell_warnings)
    listed.kill_driver(0)
    for worker in workers:
        until(lambda worker=worker: "has lost its driver" in worker.event())
    until(lambda: listed.status()["term"] > 1)
    for worker in workers:
        worker.say(True)
    assert [worker.event() for worker in workers] == [(2, ("w0", "w1"))] * 2
    assert listed.status()["version"] == 1


def test_a_frozen_driver_is_replaced_and_does_no_harm_when_it_wakes(listed):
    workers = start(listed, 3)
    listed.drivers[0].send_signal(signal.SIGSTOP)
    workers.pop().kill()
    assert count(workers) == ("w0", "w1")
    listed.drivers[0].send_signal(signal.SIGCONT)
    until(lambda: "stands by" in command("status", "--driver", listed.address.split(",")[0]).stdout)
    listed.kill_driver(1), listed.kill_driver(2)
    workers.pop().kill()
    assert count(workers) == ("w0",)


def test_a_command_follows_a_takeover_from_a_driver_that_freezes_once_found(listed, monkeypatch):
    start(listed, 2)
    ask_one = commands.ask_one

    def freeze_and_ask(*arguments):
        listed.drivers[0].send_signal(signal.SIGSTOP)
        os.waitpid(listed.drivers[0].pid, os.WUNTRACED)
        monkeypatch.undo()
        return ask_one(*arguments)

    monkeypatch.setattr(commands, "ask_one", freeze_and_ask)
    assert listed.leader() == 1


def test_a_task_that_holds_the_gil_through_a_takeover_stays(listed):
    fifo = listed.folder / "fifo"
    os.mkfifo(fifo)

    def work(group):
        if group.task == "w2":
            with open(fifo, "rb", 0) as pipe:
                tell()
                ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)
        return group.allreduce(1)

    workers = listed.start(3, work)
    with open(fifo, "wb", 0) as pipe:
        workers[2].event()
        listed.kill_driver(0)
        until(lambda: listed.status()["term"] > 1)
        assert not workers[0].pipe.poll(6)  # longer than any grace period
        pipe.write(b"x")
    assert [worker.result() for worker in workers] == [3, 3, 3]


@pytest.mark.parametrize("with_the_driver", [False, True])
def test_a_minority_waits_and_says_why_until_it_is_settled(listed, with_the_driver):
    first, *others = start(listed, 4, before=tell_warnings)
    listed.drivers[0].send_signal(signal.SIGSTOP)  # so that it learns of all the losses at once
    for worker in others:
        worker.kill()
    listed.kill_driver(0) if with_the_driver else listed.drivers[0].send_signal(signal.SIGCONT)
    first.say(True)
    assert "groupcomm evict" in until(lambda: "majority" in (said := first.event()) and said)
    assert "w1, w2, w3 cannot be reached" in command("status", "--driver", listed.address).stdout
    assert "no task 'w9'" in command("evict", "w1", "w2", "w9", "--driver", listed.address).stderr
    assert not any(task["by_operator"] for task in listed.status()["tasks"].values())
    assert command("evict", "w1", "w2", "w3", "--driver", listed.address).returncode == 0
    assert until(lambda: isinstance(event := first.event(), tuple) and event) == (1, ("w0",))


def test_most_of_the_members_can_leave_together(listed):
    first, *others = start(listed, 5)
    for worker in others:
        worker.say(False)
    assert [worker.result() for worker in others] == [None] * 4
    listed.kill_driver(0)
    assert count([first]) == ("w0",)


def test_an_eviction_and_the_regions_outlive_a_takeover(cluster):
    cluster.start_drivers("--heartbeat-timeout", 600)  # only the operator evicts
    workers = [
        cluster.spawn(f"w{i}", count_on_request, {"GROUPCOMM_REGION": "ab"[i % 2]}, min_tasks=4)
        for i in range(4)
    ]
    count(workers)
    evicted = workers.pop()
    evicted.freeze()
    assert command("evict", "w3", "--driver", cluster.address).returncode == 0
    count(workers)
    regions = cluster.status()["regions"]
    cluster.kill_driver(0)
    until(lambda: cluster.status()["term"] > 1)
    evicted.thaw()
    evicted.say(True)
    error = evicted.event()
    assert isinstance(error, Evicted) and error.by_operator
    assert cluster.status()["regions"] == regions and len(regions) == 2


def test_the_store_outlives_its_writers_and_a_takeover(listed):
    def work(group):
        def ask(*request):
            return group._dispatcher.membership.use_store(StoreRequest(*request), 60)

        for turn in ("w0", "w3"):
            if group.task == turn:
                ask("add", "count", b"2"), ask("set", "last", turn.encode()), ask("set", turn, b"x")
            group.barrier()
        if group.task == "w3":
            ask("delete", "w0"), ask("append", "large", bytes(3 << 20))
            return caught(ask, "append", "large", bytes(3 << 20))
        tell(), hear()
        return ask("add", "count", b"0"), ask("get", "last"), ask("check", "w0"), ask("count")

    *workers, last = listed.start(4, work)
    assert "can hold at most" in str(last.result())
    workers[0].event()
    listed.kill_driver(0)
    workers[0].say()
    assert workers[0].result() == (4, b"w3", False, 4)


def test_a_standby_that_has_paused_is_used_again(listed):
    workers = start(listed, 3)
    listed.kill_driver(2)
    listed.drivers[1].send_signal(signal.SIGSTOP)
    assert not workers[0].pipe.poll(4)  # the pause, which outlasts the heartbeat timeout
    listed.drivers[1].send_signal(signal.SIGCONT)
    listed.kill_driver(0)
    workers.pop().kill()
    assert count(workers) == ("w0", "w1")


def test_shutdown_does_not_pass_over_a_driver_that_is_slow_to_answer(listed):
    def work(group):
        tell()
        while True:
            group.sync(None)

    workers = listed.start(2, work)
    workers[0].event()
    listed.drivers[0].send_signal(signal.SIGSTOP)
    until(lambda: command("shutdown", "--driver", listed.address).returncode == 0)
    assert all(isinstance(caught(worker.result), GroupShutdown) for worker in workers)


def test_rounds_go_on(listed):
    def coordinate(coordinator):
        while count := hear():
            until(lambda count=count: len(coordinator.sites) == count)
            tell(coordinator.round("r", 1, op="sum").value)

    def site(name):
        return listed.spawn(name, lambda s: s.run(lambda r: r.value), join=rounds.serve)

    lead, sites = listed.spawn("lead", coordinate, join=rounds.coordinate), [site("a"), site("b")]
    lead.say(2)
    assert lead.event() == 2
    listed.kill_driver(0)
    sites.pop().kill()
    lead.say(1)
    assert lead.event() == 1
    sites += site("c"), site("d")
    lead.say(3), lead.say(0)
    assert lead.event() == 3 and [each.result() for each in (lead, *sites)] == [None] * 4


def test_a_group_starts_only_at_the_first_driver_and_if_the_others_are_heard_from(listed):
    listed.drivers[1].send_signal(signal.SIGSTOP)
    listed.kill_driver(2)
    error = caught(groupcomm.join, listed.address, timeout=2.5)
    assert isinstance(error, DriverUnavailable) and "may be serving the group" in str(error)
    listed.drivers[1].send_signal(signal.SIGCONT)
    with groupcomm.join(listed.address.split(",")) as group:
        assert group.size == 1 and listed.leader() == 0
        first = listed.address.split(",")[0]
        for alone in listed.address.split(",")[:2]:
            error = caught(groupcomm.join, alone)
            assert isinstance(error, ConfigError) and "have a list of drivers" in str(error)
    listed.kill_driver(0)
    assert f"{first}, the first listed" in str(caught(groupcomm.join, listed.address, timeout=1))


def test_a_list_may_be_typed_loosely():
    wanted = (("a", 1), ("::1", 2))
    for typed in ("a:1,[::1]:2", " tcp://a:1, [::1]:2,\n", "a:1 [::1]:2 a:1", ["a:1", "[::1]:2"]):
        assert parse_drivers(typed) == wanted
    assert "'b' is not an address" in str(caught(parse_drivers, "a:1,b"))
    assert "at most 16" in str(caught(parse_drivers, [f"a:{port}" for port in range(17)]))
    assert "needs a fixed port" in str(caught(parse_drivers, "a:1,b:0"))


def test_lists_in_another_order_are_refused(listed):
    listed.spawn("w0", None, min_tasks=2)
    listed.await_state("w0", "waiting")
    error = caught(groupcomm.join, listed.address.split(",")[::-1])
    assert isinstance(error, ConfigError) and "in the same order" in str(error)


RESPAWNED = """
import os, signal, groupcomm
with groupcomm.join() as group:
    print("started as", os.getpid(), flush=True)
    signal.pause()
"""


def test_a_replacement_does_not_run_a_job_again_that_has_ended_elsewhere(listed):
    (listed.folder / "job.py").write_text(RESPAWNED)
    line = f"run -n 1 --respawn --name-prefix own --driver {listed.address} job.py".split()
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *line], cwd=listed.folder, **output) as launcher:
        try:
            task = int(next(line for line in launcher.stdout if "started as" in line).split()[-1])
            listed.kill_driver(0), listed.kill_driver(2)
            until(lambda: listed.status()["term"] > 1)
            assert caught(launcher.wait, 2.5)  # it looks at the group once a second
            launcher.send_signal(signal.SIGSTOP)
            os.kill(task, signal.SIGKILL)
            listed.kill_driver(1), listed.start_driver(2)
            launcher.send_signal(signal.SIGCONT)
            said = launcher.communicate(timeout=PATIENCE)[0]
        finally:
            launcher.kill()
    assert launcher.returncode and said.count("does not start it anew") == 1, said
    assert "started as" not in said


RESTARTED = """
import os, sys, groupcomm
with groupcomm.join() as group:
    print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], "of", group.allreduce(1), flush=True)
    while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if os.path.exists("fail") and group.rank == 0:
            sys.exit(1)
        group.barrier()
"""


def test_launchers_restart_their_tasks_at_a_standby(listed):
    (listed.folder / "job.py").write_text(RESTARTED)
    line = f"run -n 1 --min-tasks 2 --max-restarts 1 --driver {listed.address} job.py".split()
    settings = {"cwd": listed.folder, "stdout": subprocess.PIPE, "text": True}
    launchers = [subprocess.Popen([*COMMAND, *line], **settings) for _ in range(2)]
    try:
        assert all("attempt 0 of 2" in each.stdout.readline() for each in launchers)
        listed.kill_driver(0)
        (listed.folder / "fail").touch()
        assert all("attempt 1 of 2" in each.stdout.readline() for each in launchers)
        assert [each.wait() for each in launchers] == [0, 0]
    finally:
        for each in launchers:
            each.terminate()
            each.communicate()
