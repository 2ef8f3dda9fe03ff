"""The driver as a daemon: its logs, its death and its return."""

import contextlib
import json
import multiprocessing
import shutil
import signal
import socket
import sqlite3
import subprocess

import numpy as np
import pytest
import zmq
from google.protobuf import descriptor_pb2, descriptor_pool

import groupcomm
from groupcomm import ConfigError, DriverUnavailable
from groupcomm.protocol import codec, messages
from groupcomm.protocol.driver.group.state import GroupState
from tests import ROOT
from tests.cluster import caught, command, die, hear, sockets, tell, tell_warnings, until

FIXTURES = ROOT / "tests" / "fixtures"


def step_on_request(group):
    while hear():
        tell((group.allreduce(np.ones(1)).item(), group.version))


def step(workers):
    for worker in workers:
        worker.say(True)
    (outcome,) = {worker.event() for worker in workers}
    return outcome


def test_calls_go_on_without_the_driver_and_a_new_one_takes_up_the_job(each_transport, tmp_path):
    cluster = each_transport
    cluster.start_daemon("--state", tmp_path / "deep" / "state")
    workers = cluster.start(4, step_on_request)
    assert step(workers) == (4, 1)
    cluster.kill_daemon()
    assert step(workers) == (4, 1)
    workers.pop().kill()
    cluster.start_daemon("--state", tmp_path / "deep" / "state")
    assert step(workers) == (3, 2)
    workers.pop(0).kill()
    assert step(workers) == (2, 3)
    cluster.spawn("w0", step_on_request)
    cluster.await_state("w0", "waiting")
    assert cluster.status()["tasks"]["w0"]["incarnation"] == 2


def test_a_driver_that_dies_in_mid_repair_is_followed_by_one_that_ends_it(cluster, tmp_path):
    flags = "--state", tmp_path, "--heartbeat-timeout", 600
    cluster.start_daemon(*flags)
    workers = cluster.start(3, step_on_request)
    assert step(workers) == (3, 1)
    workers[1].freeze()
    workers.pop().kill()
    until(lambda: cluster.status()["repairing"])
    cluster.kill_daemon()
    cluster.start_daemon(*flags)
    workers[1].thaw()
    assert step(workers) == (2, 2)


def test_a_task_that_holds_the_gil_through_a_restart_stays_a_member(cluster, tmp_path):
    from tests.integration.collectives.test_healing import hold_the_gil

    def work(group):
        group.barrier()
        tell()
        if group.task == "w1":
            hold_the_gil(8)
        if group.task == "w2":
            hear()
        return group.allreduce(1)

    flags = "--state", tmp_path, "--heartbeat-timeout", 1
    cluster.start_daemon(*flags)
    workers = cluster.start(3, work)
    workers[1].event()
    cluster.kill_daemon()
    workers.pop().kill()
    cluster.start_daemon(*flags)
    assert [worker.result() for worker in workers] == [2, 2]


def test_silence_from_everyone_removes_nobody(cluster):
    cluster.start_daemon("--heartbeat-timeout", 1)
    workers = cluster.start(3, step_on_request)
    assert step(workers) == (3, 1)
    for worker in workers:
        worker.freeze()
    until(lambda: not any(task["connected"] for task in cluster.status()["tasks"].values()))
    for worker in workers:
        worker.thaw()
    until(lambda: not cluster.status()["repairing"])
    assert step(workers) == (3, 1)


def test_without_a_driver_a_call_that_needs_a_verdict_warns_and_then_raises(cluster):
    def work(group):
        tell("in")
        hear()
        if group.task == "w1":
            die()
        return caught(group.barrier, timeout=6.5)

    cluster.start_daemon()
    workers = cluster.start(2, work, before=tell_warnings)
    for worker in workers:
        until(lambda worker=worker: worker.event() == "in")
    cluster.kill_daemon()
    workers[0].say(), workers[1].say()
    assert "has lost its driver" in workers[0].event()
    assert "the driver, which is out of reach" in workers[0].event()
    assert isinstance(workers[0].result(), DriverUnavailable)


def test_a_driver_with_no_state_refuses_a_group_that_it_does_not_know(cluster):
    def work(group):
        tell()
        while True:
            group.sync(None)

    cluster.start_daemon()
    worker = cluster.spawn("w0", work)
    worker.event()
    cluster.kill_daemon()
    cluster.start_daemon()
    with pytest.raises(DriverUnavailable, match="--state"):
        worker.result()


def test_a_driver_that_is_not_up_yet_is_waited_for(cluster):
    cluster.start_daemon()
    cluster.kill_daemon()
    worker = cluster.spawn("w0", lambda group: group.size, before=tell_warnings)
    assert f"no driver answers at {cluster.address}" in worker.event()
    cluster.start_daemon()
    assert worker.result() == 1


def test_a_second_driver_is_refused_the_folder_and_the_port(cluster, tmp_path):
    cluster.start_daemon("--state", tmp_path)
    second = command("driver", "--bind", "127.0.0.1:0", "--state", tmp_path)
    assert second.returncode == 1 and "another driver is using" in second.stderr
    with pytest.raises(ConfigError, match=f"{cluster.address}: Address already in use"):
        groupcomm.Driver(cluster.address)


def test_state_of_format_1_opens_whole(cluster, tmp_path):
    shutil.copy(FIXTURES / "driver-state-1.sqlite", tmp_path / "driver.sqlite")
    cluster.embed_driver(state=tmp_path)
    status = cluster.status()
    assert (status["version"], status["members"]) == (2, ["w0", "w2"])
    assert status["tasks"]["w1"]["state"] == "failed"
    assert status["operators"]["weights"]["tasks"]["w0"]["children"] == ["w2"]


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_state_that_cannot_be_read_is_refused_and_left_alone(tmp_path, damage):
    file = tmp_path / "driver.sqlite"
    if damage == "newer":
        groupcomm.Driver(state=tmp_path).close()
        database = sqlite3.connect(file)
        database.execute("PRAGMA user_version=99")
        database.close()
    else:
        file.write_bytes(b"not a database" * 100)
    before = file.read_bytes()
    with pytest.raises(ConfigError, match="cannot read the driver's state"):
        groupcomm.Driver(state=tmp_path)
    assert file.read_bytes() == before


def test_json_logs_acknowledgements_and_a_clean_stop(cluster):
    cluster.start_daemon("--log-format", "json", stderr=subprocess.PIPE)
    cluster.start(2, step_on_request)
    until(
        lambda: (
            [t["acknowledged"] for t in (cluster.status() or {"tasks": {}})["tasks"].values()]
            == [1, 1]
        )
    )
    cluster.daemon.terminate()
    entries = list(map(json.loads, cluster.daemon.communicate()[1].splitlines()))
    assert cluster.daemon.returncode == 0
    assert {"event": "new version", "version": 1, "size": 2}.items() <= entries[1].items()


def test_stray_bytes_and_another_protocol_do_not_disturb_the_job(cluster):
    workers = cluster.start(2, step_on_request)
    assert step(workers) == (2, 1)
    with socket.create_connection(("127.0.0.1", int(cluster.address.rsplit(":")[-1]))) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect(cluster.address)
        for data in (b"", b"\xff" * 9, codec.encode(messages.Fence(1))):
            dealer.send(data)
        dealer.send(codec.encode(messages.Hello("default", "w9", messages.Contact(), protocol=99)))
        reasons = [codec.decode(dealer.recv()).reason for _ in range(4)]
        assert "no message" in reasons[1] and "protocol 99" in reasons[3]
    assert step(workers) == (2, 1)


def test_closing_a_driver_at_any_instant_ends_it():
    for _ in range(200):
        driver = groupcomm.Driver()
        driver.close()
    assert isinstance(caught(driver.status), groupcomm.DriverUnavailable)


@pytest.mark.parametrize("bind", ["[::1]:0", "localhost:0"])
def test_ipv6_and_host_names(cluster, bind):
    cluster.environment |= {"GROUPCOMM_TRANSPORT": "tcp", "GROUPCOMM_SECRET": "secret"}
    cluster.embed_driver(bind=bind, secret="secret")
    assert cluster.run(2, lambda group: group.allreduce(1)) == [2, 2]


def test_a_task_that_is_frozen_across_a_restart_is_evicted(cluster, tmp_path):
    flags = "--state", tmp_path, "--heartbeat-timeout", 1
    cluster.start_daemon(*flags)
    workers = cluster.start(3, step_on_request)
    assert step(workers) == (3, 1)
    workers.pop().freeze()
    cluster.kill_daemon()
    cluster.start_daemon(*flags)
    cluster.await_state("w2", "evicted")
    assert step(workers) == (2, 2)


@pytest.mark.parametrize("place", ["receive", "settle", "encode", "store"])
def test_an_exception_in_one_group_ends_only_that_group(cluster, monkeypatch, tmp_path, place):
    def spoil(owner, name, is_odd):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: 1 / 0 if is_odd(a[0]) else usual(*a))

    def victim(group):
        tell()
        hear()
        while True:  # each of these calls needs a verdict
            with contextlib.suppress(groupcomm.CollectiveMismatch):
                group.allreduce(np.ones(1 + group.rank))

    cluster.embed_driver(state=tmp_path)
    workers = cluster.start(2, step_on_request)
    odd = [cluster.spawn(name, victim, group="odd", min_tasks=2) for name in "ab"]
    odd[0].event()
    if place == "encode":
        spoil(codec, "encode", lambda message: isinstance(message, messages.Verdict))
    elif place == "store":
        spoil(codec, "encode_record", lambda record: record.name == "odd" and record.view.members)
    else:
        spoil(GroupState, place, lambda group: group.name == "odd" and group.roster.members)
    for worker in odd:
        worker.say()
    for error in (caught(worker.result) for worker in odd):
        assert isinstance(error, groupcomm.GroupShutdown) and "ZeroDivisionError" in str(error)
    monkeypatch.undo()
    workers.pop().kill()
    assert step(workers) == (1, 2)
    assert cluster.spawn("c", lambda group: group.version, group="odd").result() > 1


def test_an_exception_on_the_control_thread_takes_its_task_out(cluster):
    def work(group):
        if group.task == "w1":
            group._dispatcher.membership._figures = lambda: 1 / 0
            return caught(group.recv, "w0")
        return group.allreduce(1)

    total, error = cluster.run(2, work)
    assert total == 1 and isinstance(error, DriverUnavailable) and "ZeroDivisionError" in str(error)


def test_a_forked_child_does_not_keep_the_drivers_port(cluster):
    def work(_):
        with groupcomm.Driver() as driver:
            child = multiprocessing.get_context("fork").Process(target=signal.pause)
            child.start()
        try:
            port = int(driver.address.rpartition(":")[2])
            return until(lambda: all(c.laddr[1] != port for c in sockets(child.pid)))
        finally:
            child.kill()

    assert cluster.run(1, work) == [True]


def test_a_programs_own_control_proto_does_not_clash():
    own = descriptor_pb2.FileDescriptorProto(name="control.proto", package="theirs")
    assert descriptor_pool.Default().AddSerializedFile(own.SerializeToString()).package == "theirs"
    assert codec.decode(codec.encode(messages.Fence(3))) == messages.Fence(3)
