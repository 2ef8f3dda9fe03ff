"""The driver's address as people type it, and the address at which a task can be reached."""

import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from groupcomm.errors import ConfigError

DEFAULT_ADDRESS = "tcp://127.0.0.1:7570"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return (
            f"tcp://[{self.host}]:{self.port}"
            if ":" in self.host
            else f"tcp://{self.host}:{self.port}"
        )

    def resolve(self) -> "Address":
        """IPv4 first, so that both ends of a name such as `localhost` pick alike."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return Address(str(min(found, key=lambda entry: entry[0])[4][0]), self.port)

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def parse_address(text: object) -> Address:
    """HOST:PORT, with or without tcp://. To bind, `*` is every interface or any free port."""
    typed = str(text).strip()
    spelt_out = typed.removesuffix(":*") + ":0" if typed.endswith(":*") else typed
    try:
        parts = urlsplit(spelt_out if "://" in spelt_out else f"tcp://{spelt_out}")
        if (
            parts.scheme == "tcp"
            and parts.hostname
            and parts.port is not None
            and parts.path in ("", "/")
        ):
            parts.hostname.encode("idna")
            return Address("0.0.0.0" if parts.hostname == "*" else parts.hostname, parts.port)
    except ValueError:
        pass
    raise ConfigError(f"{typed!r} is not an address: write HOST:PORT, such as {DEFAULT_ADDRESS}")


def own_hosts(driver: Address, resolved: Address, override: str | None) -> tuple[str, str]:
    """Where to listen, and what to tell the other tasks. An empty host means the driver's own."""
    everywhere = "::" if resolved.family == socket.AF_INET6 else "0.0.0.0"
    if override:
        return "::" if ":" in override else "0.0.0.0", override
    with socket.socket(resolved.family, socket.SOCK_DGRAM) as probe:
        probe.connect(resolved)  # sends nothing, but picks the interface
        host: str = probe.getsockname()[0]
    by_name = driver.host not in (resolved.host, "localhost")
    if by_name and ipaddress.ip_address(host).is_loopback:
        # This host's name is 127.0.1.1 here, but other hosts know it by its real address.
        return everywhere, ""
    return host, host
