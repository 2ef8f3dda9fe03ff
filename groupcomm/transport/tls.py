"""TLS 1.3 for data links. The group's key gives one certificate, which both ends show and trust."""

import contextlib
import datetime
import errno
import secrets
import select
import socket
import ssl
import tempfile
import threading
from collections.abc import Iterable
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.handshake import Connection, Refused, Steps
from groupcomm.transport.keys import derive

_PIECE_BYTES = (256 << 10) + 64  # a slice and its frame
_RECORD_BYTES = 16 << 10


class Tls:
    def __init__(self, link_key: bytes) -> None:
        key = Ed25519PrivateKey.from_private_bytes(derive(link_key, "tls"))
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "groupcomm")])
        always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *always)
        certificate = builder.sign(key, None).public_bytes(serialization.Encoding.PEM)
        password = secrets.token_hex(32).encode()  # the ssl module reads keys only from files
        locked = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        self._contexts = {
            True: ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
            False: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        }
        self._contexts[True].num_tickets = 0
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(certificate + locked)
            for context in self._contexts.values():
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
                context.load_verify_locations(cadata=certificate.decode())
                context.load_cert_chain(file.name, password=password)

    def secure(self, connection: Connection, *, server: bool) -> Steps:
        link = SecureSocket(connection.socket, self._contexts[server], server=server)
        connection.socket = close_on_fork(link)
        while not link.shake_hands():
            yield select.POLLIN


class SecureSocket(socket.socket):
    """A non-blocking socket, on which one thread may read while another writes.

    A send counts only once the kernel has all of it. Until then it must be tried again.
    """

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, *, server: bool) -> None:
        super().__init__(fileno=plain.detach())
        self.setblocking(False)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server)
        self._lock = threading.Lock()
        self._unsent, self._owed = memoryview(b""), 0

    def shake_hands(self) -> bool:
        try:
            while True:
                try:
                    self._session.do_handshake()
                    return True
                except ssl.SSLWantReadError:
                    pass
                finally:
                    super().sendall(self._outgoing.read())
                if not self._take_in():
                    raise ConnectionResetError(errno.ECONNRESET, "it hung up during the handshake")
        except BlockingIOError:
            return False
        except ssl.SSLError as error:
            raise Refused("the TLS handshake failed: the two ends' secrets may differ") from error

    def pending(self) -> bool:
        with self._lock:
            return self._has_input()

    def send(self, data: Any, flags: int = 0) -> int:
        return self.sendmsg([data])

    def sendmsg(self, buffers: Iterable[Any], *_: Any) -> int:
        if not self._owed:
            self._encrypt([memoryview(buffer) for buffer in buffers])
        while self._unsent:
            self._unsent = self._unsent[super().send(self._unsent) :]
        sent, self._owed = self._owed, 0
        return sent

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        whole = rest = memoryview(buffer)
        read: Any = self._session.read
        with self._lock:
            try:
                while rest and (self._has_input() or self._take_in()):
                    with contextlib.suppress(ssl.SSLWantReadError):
                        while rest and (count := read(len(rest), rest)):
                            rest = rest[count:]
                        break
            except BlockingIOError:
                if rest is whole:
                    raise
            except ssl.SSLError as error:
                raise ConnectionAbortedError(errno.ECONNABORTED, f"bad TLS: {error}") from error
        return len(whole) - len(rest)

    def _encrypt(self, parts: list[memoryview]) -> None:
        if sum(map(len, parts)) <= _RECORD_BYTES:
            parts = [memoryview(b"".join(parts))]
        with self._lock:
            for part in parts:
                rest = part[: max(0, _PIECE_BYTES - self._owed)]
                while rest:
                    count = self._session.write(rest)
                    rest, self._owed = rest[count:], self._owed + count
            self._unsent = memoryview(self._outgoing.read())

    def _has_input(self) -> bool:
        return bool(self._incoming.pending or self._session.pending())

    def _take_in(self) -> int:
        return self._incoming.write(super().recv(_PIECE_BYTES))
