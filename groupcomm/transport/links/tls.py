"""TLS 1.3 for data links. The group's key gives one certificate, which both ends show and trust.

pyOpenSSL brings a current OpenSSL, whose AES is several times as fast as that of many systems.
It makes the handshake. After that the extension calls the same OpenSSL itself: see csrc/tls.c.
"""

import contextlib
import datetime
import errno
import os
import select
import socket
import threading
from collections.abc import Generator
from typing import Any, NoReturn

from cryptography import x509
from cryptography.hazmat.bindings._rust import _openssl
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from OpenSSL import SSL, crypto

from groupcomm.native import IS_COMPILED, native
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.keys import derive

_RECORD_BYTES = 16 << 10
_BATCH_BYTES = 16 * _RECORD_BYTES
# As `OpenSsl` in csrc/tls.c. pyOpenSSL calls each of them too, so its bindings have them.
_FUNCTIONS = (
    *("SSL_read", "SSL_peek", "SSL_write", "SSL_want_read", "SSL_set_bio", "BIO_new_mem_buf"),
    *("BIO_set_mem_eof_return", "BIO_get_mem_data", "BIO_read", "ERR_clear_error"),
)


class TlsContext:
    """The certificate and OpenSSL settings that all links with one key share."""

    def __init__(self, link_key: bytes) -> None:
        key = Ed25519PrivateKey.from_private_bytes(derive(link_key, "tls"))
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "groupcomm")])
        always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *always)
        certificate = builder.sign(key, None)
        self._context = context = SSL.Context(SSL.TLS_METHOD)
        context.set_min_proto_version(SSL.TLS1_3_VERSION)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        if hasattr(context, "set_tls13_ciphersuites"):  # only gains speed, and needs pyOpenSSL 25.2
            context.set_tls13_ciphersuites(b"TLS_AES_128_GCM_SHA256")
        context.use_certificate(certificate)
        context.use_privatekey(key)
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
        trusted = context.get_cert_store()
        assert trusted
        trusted.add_cert(crypto.X509.from_cryptography(certificate))

    def secure(self, plain: socket.socket, *, server: bool) -> Generator[int, None, "SecureSocket"]:
        """Make the handshake, yielding the poll events to await. The result replaces `plain`."""
        session = SSL.Connection(self._context)
        (session.set_accept_state if server else session.set_connect_state)()
        while not _advance_handshake(session, plain):
            yield select.POLLIN
            with contextlib.suppress(BlockingIOError):
                if not (received := plain.recv(_RECORD_BYTES)):
                    raise ConnectionResetError(errno.ECONNRESET, "it hung up during the handshake")
                session.bio_write(received)
        return close_on_fork(SecureSocket(plain, session))


def _advance_handshake(session: SSL.Connection, plain: socket.socket) -> bool:
    try:
        session.do_handshake()
    except SSL.WantReadError:
        return False
    except SSL.Error as error:
        reason = "the TLS handshake failed: the two ends' secrets may differ"
        raise ConnectionRefusedError(errno.ECONNREFUSED, reason) from error
    finally:
        with contextlib.suppress(SSL.WantReadError):
            plain.sendall(session.bio_read(_RECORD_BYTES))
    return True


class SecureSocket(socket.socket):
    """A non-blocking TLS socket, on which one thread may read while another writes.

    `send` counts only the bytes that have reached the kernel. The next call must start with the
    rest.
    """

    def __init__(self, plain: socket.socket, session: SSL.Connection) -> None:
        self.stream = _compiled_stream(session) if IS_COMPILED else _PythonStream(session)
        super().__init__(fileno=plain.detach())
        self.setblocking(False)

    def pending(self) -> bool:
        """Whether decrypted bytes are buffered, which polling the socket would not show."""
        return bool(self.stream.pending())

    def send(self, data: Any, flags: int = 0) -> int:
        return int(self.stream.send(self.fileno(), data))

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        return int(self.stream.recv_into(self.fileno(), buffer))

    def _refuse_cleartext(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("only send() encrypts")

    sendall = sendmsg = sendto = sendfile = _refuse_cleartext


def _compiled_stream(session: Any) -> Any:
    ffi, lib = _openssl.ffi, _openssl.lib
    pointers = [session._ssl, session._from_ssl]
    pointers += [ffi.addressof(lib, name) for name in _FUNCTIONS]
    addresses = ffi.new("void *[]", [ffi.cast("void *", pointer) for pointer in pointers])
    return native.TlsStream(session, bytes(ffi.buffer(addresses)))


class _PythonStream:
    """The extension's `TlsStream`, for tasks that lack the extension."""

    def __init__(self, session: SSL.Connection) -> None:
        self._session, self._lock = session, threading.Lock()
        self._outgoing, self._unsent = memoryview(b""), 0  # ciphertext, and what it stands for

    def pending(self) -> bool:
        with self._lock:
            try:
                return bool(self._session.recv(1, socket.MSG_PEEK))
            except SSL.Error as error:
                return not isinstance(error, SSL.WantReadError)

    def send(self, descriptor: int, data: Any) -> int:
        if not self._unsent and (batch := memoryview(data)[:_BATCH_BYTES]):
            with self._lock:
                try:
                    self._session.sendall(batch)
                    ciphertext = self._session.bio_read(len(batch) + _RECORD_BYTES)
                except SSL.Error as error:
                    raise _aborted(error) from error
            self._outgoing, self._unsent = memoryview(ciphertext), len(batch)
        while self._outgoing:
            self._outgoing = self._outgoing[os.write(descriptor, self._outgoing) :]
        sent, self._unsent = self._unsent, 0
        return sent

    def recv_into(self, descriptor: int, buffer: Any) -> int:
        room, filled = memoryview(buffer), 0
        with self._lock:
            while filled < len(room):
                try:
                    record = self._session.recv(min(len(room) - filled, _RECORD_BYTES))
                except SSL.WantReadError:
                    if filled or not (received := os.read(descriptor, _BATCH_BYTES)):
                        break
                    self._session.bio_write(received)
                except SSL.Error as error:
                    raise _aborted(error) from error
                else:
                    room[filled : (filled := filled + len(record))] = record
        return filled


def _aborted(error: SSL.Error) -> OSError:
    return ConnectionAbortedError(errno.ECONNABORTED, f"bad TLS: {error}")
