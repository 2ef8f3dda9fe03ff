"""A session that moves from one connection to another."""

import socket
import struct
from contextlib import ExitStack, closing

import pytest
import zmq

from groupcomm.driver.router import Received, Router
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.transport.addresses import Address
from groupcomm.transport.control.dealer import Dealer, encode, new_identity
from tests.cluster import until

IDENTITY = new_identity()
SESSION = IDENTITY.hex()
HELLO = m.Hello("default", "w0", m.Contact())


@pytest.fixture
def moved():
    """A router, and the old and the new dealer of a session. The new one has sent no hello."""
    with zmq.Context() as context, ExitStack() as stack:
        router = stack.enter_context(closing(Router(Address("127.0.0.1", 0), 4, None)))
        old = Dealer(context, router.address, None, IDENTITY)
        stack.callback(lambda: old.socket.closed or old.close())
        while not old.is_up:
            old.next_event()
        old.socket.send(encode(HELLO))
        assert news(router) == [Received(SESSION, HELLO)]
        new = stack.enter_context(closing(Dealer(context, router.address, None, IDENTITY, "", 1)))
        assert router.socket.poll(30_000)
        assert list(router.events()) == []
        yield router, old, new


def news(router):
    return until(lambda: list(router.events()))


def test_a_session_is_reached_on_its_new_connection_before_its_hello(moved):
    router, _, new = moved
    router.forget_moves(lambda _: False)
    assert router.ping(SESSION)
    assert codec.decode(new.socket.recv()) == m.Ping()


@pytest.mark.parametrize("late", [HELLO, m.Ack(1)])
def test_a_late_message_and_a_reset_on_the_old_connection_change_nothing(moved, late):
    router, old, new = moved
    new.socket.send(encode(HELLO))
    assert news(router) == [Received(SESSION, HELLO)]
    old.socket.send(encode(late))
    assert router.socket.poll(30_000)
    assert list(router.events()) == []

    with old.duplicate() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        old.close()
    assert router.monitor.poll(30_000)
    assert (list(router.events()), router.suspects) == ([], set())

    new.socket.send(encode(m.Ack(2)))
    assert news(router) == [Received(SESSION, m.Ack(2))]
