"""Bad input from the network: limits, refusals, and seeded samples of the fuzzing."""

import contextlib
import gc
import itertools
import random
import socket
import struct
from functools import partial

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import groupcomm
from groupcomm import Job
from groupcomm.config import limits
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver import hello_checks, registry
from groupcomm.protocol.driver.actions import Forget, SendMessage
from groupcomm.protocol.driver.group import key_value
from groupcomm.transport.addresses import parse_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.links import listener
from groupcomm.values.leaves import Node
from groupcomm.values.serialization import (
    SerializedValue,
    build,
    room_for_description,
    segments_of,
)
from groupcomm.values.tree import BadValue
from tests.cluster import PATIENCE, caught, tell
from tests.fuzz import targets
from tests.integration.driver.test_server import step, step_on_request

COLLECTIVES = "allreduce", "reduce", "reduce_scatter", "broadcast", "scatter", "gather", "allgather"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_a_decoder_survives_damaged_input(target):
    draw = random.Random(0)
    for seed in targets.SEEDS[target]:
        for _ in range(400):
            data = bytearray(seed)
            for _ in range(draw.randrange(4)):
                start = draw.randrange(len(data))
                data[start : start + draw.choice([0, 1, 1, 1, 9])] = draw.randbytes(1)
            assert target(bytes(data)) is None


small, names = st.integers(0, 3), st.sampled_from("abcd")
some_names = st.lists(names, max_size=2).map(tuple)
failures = st.builds(m.Failure, st.sampled_from(["timeout", "failed"]), some_names, some_names)
admissions = st.builds(m.Admission, *[st.booleans()] * 3, small, some_names)
messages = st.one_of(
    st.none(),
    st.builds(m.Hello, st.just("g"), names, st.just(m.Contact()), small),
    st.builds(
        m.Hello,
        st.just("g"),
        names,
        st.just(m.Contact()),
        role=st.sampled_from([m.SITE, m.COORDINATOR]),
    ),
    st.builds(
        m.Report,
        *(small, small, st.just(b""), small, names, st.none() | failures, st.booleans()),
        *(st.none() | admissions, some_names, st.booleans()),
    ),
    st.builds(m.Waiting, small, small, names, st.booleans()),
    st.builds(m.Leave, small, st.just(b""), st.sampled_from(["", "error"])),
    st.builds(
        m.Command, st.sampled_from(["retire", "evict", "shutdown", "excuse"]), st.just("g"), names
    ),
    st.builds(
        m.Command,
        st.just("launch"),
        launcher=st.builds(
            m.LauncherReport,
            *(names, names, some_names, small, st.integers(-1, 1)),
            ranks=st.lists(small, max_size=2).map(tuple),
            attempt=small,
            state=st.sampled_from(["stopped", "running", "finished", "done", "left"]),
            ended=some_names,
            failure=st.sampled_from(["", "lost"]),
        ),
    ),
    st.sampled_from([m.Retire(), m.Ping(), m.Vitals(idle_seconds=9.0)]),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 3, 128, 129]), messages), min_size=10))
def test_no_order_of_messages_stops_the_driver(events):
    assert targets.drive(events) is None


def test_a_value_past_the_limits_is_refused_before_memory_is_taken():
    def number(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)

    floats, objects = bytes([Node.NUMPY, 11]), bytes([Node.NUMPY]) + number(255) + b'\4"|O"'
    assert segments_of(floats + bytes([1, 3]))[0].nbytes == 12
    for shape in ([1 << 50], [0, 1 << 62, 1 << 62], [2**64 - 1], [1] * 100):
        description = floats + b"".join(map(number, [len(shape), *shape]))
        assert isinstance(caught(segments_of, description), BadValue)
    assert isinstance(caught(segments_of, objects + bytes([1, 1])), BadValue)
    assert isinstance(caught(segments_of, bytes([Node.LIST, 1]) * 5000 + b"\0"), BadValue)
    assert "at most 4 GiB" in str(caught(room_for_description, 1 << 60))
    assert "at most 1 TiB" in str(caught(SerializedValue, np.broadcast_to(0.0, 1 << 40)))


def test_tasks_and_groups_are_limited_and_an_ended_group_makes_room(monkeypatch):
    def join(session, group):
        driver.received(session, m.Hello(group, session, m.Contact()), 0)
        actions = driver.drain(0)
        sent = (action.message for action in actions if isinstance(action, SendMessage))
        return [message.reason for message in sent if isinstance(message, m.Dismissed)], actions

    monkeypatch.setattr(hello_checks, "MAX_TASKS", 2)
    monkeypatch.setattr(registry, "MAX_GROUPS", 2)
    driver = registry.Registry(Job(), 1.0, map(str, itertools.count()).__next__)
    assert [join(session, "one")[0] for session in "abc"] == [
        [],
        [],
        ["group 'one' is full, with 2 tasks"],
    ]
    assert join("d", "two")[0] == []
    assert join("e", "three")[0] == ["the driver is full, with 2 groups"]
    assert "1 to 128 letters" in join("f", "x" * 129)[0][0]
    assert join("d", "one")[0] == ["its identity belongs to another task"]
    driver.received("d", m.Leave(), 0)
    driver.drain(0)
    assert Forget("two") in join("e", "three")[1]


def test_a_data_port_refuses_strangers_while_the_job_goes_on(cluster):
    def impatient():
        listener.HANDSHAKE_SECONDS, listener.MAX_UNFINISHED_HANDSHAKES = 3, 8

    def work(group):
        tell(group._dispatcher.membership.listener.contact.port)
        step_on_request(group)

    def call(data):
        link = stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
        link.sendall(data)
        return link

    cluster.environment["GROUPCOMM_TRANSPORT"] = "tcp"
    workers = cluster.start(2, work, before=impatient)
    _, port = (worker.event() for worker in workers)
    with contextlib.ExitStack() as stack:
        assert b"does not speak" in call(b"GET / HTTP/1.1\r\n\r\n").recv(999)
        assert b"another version" in call(b"groupcm1" + struct.pack("<Q", 1 << 60)).recv(999)
        silent = [call(data) for data in [b""] * 19 + [b"groupcm3cut off"]]
        assert step(workers) == (2, 1)
        assert b"too many handshakes" in silent[0].recv(999)
        assert b"no handshake in 3 s" in silent[-1].recv(999)
    assert step(workers) == (2, 1)


def test_the_driver_hangs_up_on_a_huge_message_and_on_silence(cluster, monkeypatch):
    monkeypatch.setattr(groupcomm.driver.router, "HANDSHAKE_SECONDS", 3)
    workers = cluster.start(2, step_on_request)
    address = "127.0.0.1", int(cluster.address.rsplit(":")[-1])
    with (
        socket.create_connection(address, PATIENCE) as silent,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as dealer,
        dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor,
    ):
        dealer.linger = 0
        dealer.connect(cluster.address)
        dealer.send(bytes(limits.MAX_CONTROL_BYTES + 1))
        assert monitor.poll(PATIENCE * 1000)
        dealer.disable_monitor()
        assert step(workers) == (2, 1)
        assert len(silent.makefile("rb").read()) < 64
    assert step(workers) == (2, 1)


def test_a_value_past_the_limit_is_refused_in_every_collective(cluster):
    def work(group):
        huge, floats = np.broadcast_to(np.int8(0), 1 << 42), np.broadcast_to(0.0, 1 << 40)
        calls = [
            *(partial(getattr(group, name), huge) for name in COLLECTIVES),
            *(
                partial(group.allreduce, floats, **more)
                for more in ({"weight": 1}, {"compress": "int8"})
            ),
            partial(group.allreduce, {"a": huge, "b": huge}),
            partial(group.allreduce, huge, lambda a, b: a),
            partial(group.alltoall, [huge, huge]),
            partial(group.send, huge, 1 - group.rank),
            lambda: group.nonblocking.allreduce(huge).result(),
        ]
        assert all("at most 1 TiB" in str(caught(call)) for call in calls)
        assert "at most 16384 tasks" in str(
            caught(group.sync, 0, wait_for=map(str, itertools.count()))
        )
        return group.allreduce(1)

    assert cluster.run(2, work) == [2, 2]


def test_a_message_past_the_drivers_limit_is_refused_by_its_sender(cluster):
    def work(group):
        names = [f"{i:\N{CJK UNIFIED IDEOGRAPH-4E00}>128}" for i in range(limits.MAX_TASKS)]
        return caught(group.update_topology, wait_for=names)

    assert "at most 4 MiB" in str(cluster.run(1, work)[0])
    order = m.Command("status", "x" * limits.MAX_CONTROL_BYTES)
    assert "at most 4 MiB" in str(caught(ask, parse_drivers(cluster.address), order, PATIENCE))


def test_a_groups_store_is_limited(monkeypatch):
    monkeypatch.setattr(key_value, "MAX_STORE_BYTES", 1000)
    store = key_value.KeyValueStore()
    store.apply(m.StoreRequest("set", "a", bytes(600)))
    assert "at most 1000 B" in str(caught(store.apply, m.StoreRequest("set", "b", bytes(600))))
    assert store.apply(m.StoreRequest("delete", "a"))
    store.apply(m.StoreRequest("set", "b", bytes(600)))
    assert store.apply(m.StoreRequest("get", "b")) == bytes(600)


@pytest.mark.parametrize("node", [Node.TORCH, Node.JAX])
def test_a_tensor_of_a_type_that_its_library_lacks_is_garbled(node):
    description = bytes([node]) + SerializedValue(np.zeros(2, "U2")).description[1:]
    with pytest.raises(BadValue):
        build(description, segments_of(description), [np.zeros(2, "U2")])


def test_an_inbox_that_met_garbage_is_collected():
    def count():
        gc.collect()
        return sum(type(each) is targets._Link for each in gc.get_objects())

    before = count()
    targets.link(struct.pack("QQ", 1, 58))
    assert count() == before
