import itertools
import socket
import struct
import tracemalloc

import pytest

from groupcomm import ConfigError, Job
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.registry import Registry
from groupcomm.transport.control.commands import read_answer
from groupcomm.transport.messages import framing
from groupcomm.values.tree import BadValue


def new_registry(records=()):
    return Registry(Job(), 2.0, map(str, itertools.count()).__next__, records)


def test_plain_data_comes_back_as_it_went():
    plain = {"a": [None, True, 1.5, b"\xff", "\udcff", 2**64, -(2**70)], "b": {"c": []}}
    assert codec.unpack(codec.pack(plain)) == plain


@pytest.mark.parametrize(
    "data",
    [b"", b"\xc1", b"\x01\x01", b"\x92\x01", b"\x81\x90\x01", b"\xd4\x05\x00", b"\x91" * 5000],
    ids=["empty", "unused", "trailing", "short", "list as key", "extension", "deep"],
)
def test_a_result_that_is_not_msgpack_is_refused(data):
    with pytest.raises(codec.Garbled):
        codec.unpack(data)
    with pytest.raises(ConfigError, match="the driver"):
        read_answer(m.Answer(data))


def test_lists_that_claim_more_items_than_they_have_take_no_memory():
    data = (b"\xdd" + (50_000).to_bytes(4)) * 500 + bytes(50_000)
    tracemalloc.start()
    with pytest.raises(codec.Garbled):
        codec.unpack(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_rounds_header_past_the_limit_is_refused_before_it_is_read():
    near, far = socket.socketpair()
    with near, far, pytest.raises(BadValue):
        far.sendall(struct.pack("<QqQQ", 1, 2, 1 << 40, 0))
        framing.read_head(near)


def test_a_command_and_a_driver_of_different_releases_say_so():
    answer = new_registry().run_command(m.Command("status", protocol=0), 0.0)
    assert "same release" in answer.error
    json_answer = codec.decode(b"\x82\x01\x04\x0a\x02{}")  # as a driver of protocol 2 encodes it
    with pytest.raises(ConfigError, match="same release"):
        read_answer(json_answer)


def test_a_driver_that_restarts_with_another_release_refuses_its_members():
    first = new_registry()
    first.received("s", m.Hello("default", "a", m.Contact()), 0.0)
    first.drain(0.0)
    record = first.groups["default"].membership.record()
    second, place = new_registry([record]), {"group_id": record.view.group_id, "epoch": 1}
    second.received("s", m.Hello("default", "a", m.Contact(), protocol=2, **place), 1.0)
    (refusal,) = (action.message for action in second.drain(1.0) if hasattr(action, "message"))
    assert refusal.kind == "refused" and "same release" in refusal.reason
