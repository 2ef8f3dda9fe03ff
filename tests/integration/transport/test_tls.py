"""Which links get TLS, and what an encrypted socket does with its bytes."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from groupcomm.collectives.executor import Policy
from groupcomm.runtime.settings import read_settings
from groupcomm.transport.links import handshake, tls
from groupcomm.transport.links.handshake import MESSAGES, Connection, make_credentials
from groupcomm.transport.messages import framing
from tests.cluster import caught, until

DEFAULT = make_credentials(b"key", True, spares_host=True)
ALWAYS = make_credentials(b"key", True)


@pytest.fixture
def connect():
    """Gives a function that makes the two ends of a TCP connection."""
    with contextlib.ExitStack() as stack:

        def connect():
            with socket.create_server(("127.0.0.1", 0)) as server:
                ends = socket.create_connection(server.getsockname()), server.accept()[0]
            connections = [Connection(handshake.prepared(end)) for end in ends]
            for connection in connections:
                stack.callback(connection.close)
            return connections

        yield connect


def shake_hands(dialler, listener, own=(DEFAULT, DEFAULT), between=lambda: None):
    def listen():
        (yield from handshake.hear(listener, "token", own[1], None)).answer()

    steps = handshake.greet(dialler, "token", own[0], MESSAGES, b""), listen()
    until(lambda: between() or not sum(next(each, 0) for each in steps))
    return dialler.socket, listener.socket


class Tunnel:
    """Joins two connections on loopback, as `ssh -L` does, and may change what passes."""

    def __init__(self, connect, change=lambda data: data):
        (self.dialler, self._near), (self._far, self.listener) = connect(), connect()
        self.seen, self.change = b"", change

    def forward(self):
        for source, target in ((self._near, self._far), (self._far, self._near)):
            with contextlib.suppress(BlockingIOError):
                self.seen += (data := source.socket.recv(1 << 16))
                target.socket.sendall(self.change(data))

    def open(self):
        return shake_hands(self.dialler, self.listener, between=self.forward)


@pytest.fixture(params=["extension", "python"])
def stream(request, monkeypatch):
    monkeypatch.setattr(tls, "IS_COMPILED", request.param == "extension")


@pytest.mark.parametrize(
    ("own", "is_encrypted"),
    [((DEFAULT, DEFAULT), False), ((DEFAULT, ALWAYS), True), ((ALWAYS, DEFAULT), True)],
)
def test_a_link_within_a_host_is_spared_only_if_both_ends_allow_it(connect, own, is_encrypted):
    ends = shake_hands(*connect(), own)
    assert [isinstance(end, tls.SecureSocket) for end in ends] == [is_encrypted] * 2


@pytest.mark.parametrize(
    "variable", ["GROUPCOMM_TLS=1", "GROUPCOMM_TRANSPORT=tcp", "GROUPCOMM_HOST=a"]
)
def test_settings_that_ask_for_tls_within_a_host(monkeypatch, variable):
    def read():
        settings = read_settings("127.0.0.1:1", "default", "w0", 1, Policy(1.0), "secret")
        return settings.tls, settings.tls_within_host

    assert read() == (True, False)
    monkeypatch.setenv(*variable.split("="))
    assert read() == (True, True)


def test_a_link_into_a_tunnel_on_loopback_is_encrypted(connect):
    tunnel = Tunnel(connect)
    sender, receiver = tunnel.open()
    sender.send(b"PAYLOAD!")
    until(lambda: tunnel.forward() or framing.readable(receiver, 0))
    assert framing.fill(receiver, bytearray(8)) == b"PAYLOAD!" and b"PAYLOAD!" not in tunnel.seen


def test_a_changed_greeting_cannot_turn_tls_off(connect):
    def pose_as_local(data):
        path = DEFAULT.tls.local_path(tunnel.listener.socket)
        return data[: -len(path)] + path if data.startswith(b"groupcm") else data

    tunnel = Tunnel(connect, pose_as_local)
    assert "another secret" in str(caught(tunnel.open))


def test_a_changed_record_breaks_the_link_for_good(connect, stream):
    tunnel = Tunnel(connect)
    sender, receiver = tunnel.open()
    tunnel.change = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    sender.send(b"PAYLOAD!")
    until(lambda: tunnel.forward() or framing.readable(receiver, 0))
    for _ in range(2):
        assert isinstance(caught(framing.fill, receiver, bytearray(8)), ConnectionAbortedError)


def test_all_that_counts_as_sent_arrives_though_the_sender_stops(connect, stream):
    sender, receiver = shake_hands(*connect(), (ALWAYS, ALWAYS))
    data, sent = memoryview(os.urandom(1 << 20) * 64), 0
    with pytest.raises(BlockingIOError):
        while sent < len(data):
            sent += sender.send(data[sent:])
    sender.shutdown(socket.SHUT_WR)
    assert sent and framing.fill(receiver, bytearray(sent)) == data[:sent]


def test_bytes_that_were_read_ahead_count_as_readable(connect, stream):
    sender, receiver = shake_hands(*connect(), (ALWAYS, ALWAYS))
    sender.send(b"ab")
    for expected, has_more in ((b"a", True), (b"b", False)):
        assert framing.fill(receiver, bytearray(1)) == expected
        assert framing.readable(receiver, 0) == has_more


def test_each_end_reads_on_one_thread_while_it_writes_on_another(connect, stream):
    ends, data = shake_hands(*connect(), (ALWAYS, ALWAYS)), os.urandom(12_345_678)
    with ThreadPoolExecutor(4) as threads:
        for end in ends:
            threads.submit(framing.write_bytes, end, data, None)
        received = threads.map(framing.fill, ends, [bytearray(len(data)) for _ in ends])
        assert all(each == data for each in received)
