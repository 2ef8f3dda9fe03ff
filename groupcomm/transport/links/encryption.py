"""Decides which TCP links need TLS, and loads it only for those, since it is slow to import."""

import socket
from typing import TYPE_CHECKING

from groupcomm.interruptions import ignoring_socket_errors
from groupcomm.transport.addresses import Address
from groupcomm.transport.processes import digest_network_stack

if TYPE_CHECKING:
    from groupcomm.transport.links.tls import TlsContext

NO_PATH = bytes(16)


class Encryption:
    """The TLS settings for one key. With `spares_host`, links within this host skip TLS."""

    def __init__(self, key: bytes, *, spares_host: bool) -> None:
        self.spares_host, self._key = spares_host, key
        self._context: TlsContext | None = None

    def context(self) -> "TlsContext":
        """Return the TLS settings and certificate, which are made on first use."""
        if not self._context:
            from groupcomm.transport.links.tls import TlsContext

            self._context = TlsContext(self._key)
        return self._context

    def local_path(self, link: socket.socket) -> bytes:
        """Return a digest of the kernel and both addresses, or `NO_PATH` if the link needs TLS.

        Two sockets get the same digest only if they are the ends of one connection within one
        network stack. A loopback address alone proves nothing, as it may lead into a tunnel.
        """
        if self.spares_host:
            with ignoring_socket_errors():
                ends = sorted(Address(*end[:2]) for end in (link.getsockname(), link.getpeername()))
                if ends[0].host == ends[1].host or all(end.is_loopback for end in ends):
                    return digest_network_stack(ends, size=len(NO_PATH))
        return NO_PATH
