"""Parses addresses, and chooses where the driver and the tasks listen."""

import errno
import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from groupcomm.config.limits import MAX_DRIVERS
from groupcomm.errors import ConfigError
from groupcomm.log import log

DEFAULT_ADDRESS = "tcp://127.0.0.1:7570"
# What the defaults mean on a host that has only IPv6.
_WITHOUT_IPV4 = {"127.0.0.1": "::1", "localhost": "::1", "0.0.0.0": "::"}


class Address(NamedTuple):
    """A host and a port. As text, it is a ZeroMQ endpoint."""

    host: str
    port: int

    def __str__(self) -> str:
        return (
            f"tcp://[{self.host}]:{self.port}"
            if ":" in self.host
            else f"tcp://{self.host}:{self.port}"
        )

    def resolve(self) -> "Address":
        """Return this address with its host looked up.

        IPv4 is preferred, so that both ends of a name such as `localhost` choose alike.
        """
        if self.host in _WITHOUT_IPV4 and not _has_ipv4():
            return Address(_WITHOUT_IPV4[self.host], self.port)
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return Address(str(min(found, key=lambda entry: entry[0])[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        """Whether only this host can reach the address, which must be resolved."""
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def family(self) -> socket.AddressFamily:
        """The socket family of the address, which must be resolved."""
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def _has_ipv4() -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
    except OSError as error:
        return error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
    return True


def parse_address(text: object) -> Address:
    """Parse HOST:PORT, with or without tcp://. `*` stands for every interface or any free port."""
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
    raise ConfigError(
        f"{typed!r} is not an address: write HOST:PORT or [IPv6]:PORT, such as {DEFAULT_ADDRESS}"
    )


def parse_drivers(given: object) -> tuple[Address, ...]:
    """Parse one driver's address, or several: with commas between them, or in a Python list."""
    items = given if isinstance(given, list | tuple) else [given]
    texts = (str(getattr(item, "address", item)) for item in items)
    typed = [part for text in texts for part in re.split(r"[,\s]+", text) if part]
    drivers = tuple(dict.fromkeys(map(parse_address, typed or [""])))
    if len(drivers) > MAX_DRIVERS:
        raise ConfigError(f"a list can have at most {MAX_DRIVERS} drivers, not {len(drivers)}")
    if len(drivers) > 1 and (unset := next((each for each in drivers if not each.port), None)):
        raise ConfigError(f"each driver on a list needs a fixed port, which {unset} lacks")
    return drivers


def show_drivers(drivers: Iterable[Address]) -> str:
    """Return the text that `parse_drivers` reads."""
    return ",".join(map(str, drivers))


def listening_address(who: str, text: object, *, allow_remote: bool) -> Address:
    """Return the address to bind. One off loopback is refused unless `allow_remote` is set."""
    wanted = parse_address(text)
    try:
        address = wanted.resolve()
    except OSError as error:
        raise ConfigError(f"{who} cannot listen on {wanted}: {error}") from error
    if not (address.is_loopback or allow_remote):
        raise ConfigError(
            f"{who} will not listen on {wanted}, off loopback, without a secret: set "
            "GROUPCOMM_SECRET (`groupcomm secret` makes one), or waive it with --insecure"
        )
    if address.is_loopback and wanted.host not in (address.host, *_WITHOUT_IPV4):
        log.warning(f"{wanted.host} means {address.host} here, so other hosts cannot reach {who}")
    return address


def read_ports(text: str | None) -> range:
    """Parse one port or FIRST-LAST. With no text, return port 0, which means any free one."""
    found = re.fullmatch(r"([0-9]{1,5})(?:\s*[-:]\s*([0-9]{1,5}))?", text or "0")
    ports = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not ports or ports[-1] > 65535:
        raise ConfigError(f"GROUPCOMM_PORTS must be ports such as 7600-7699, not {text!r}")
    return ports


def nearest_driver(drivers: Sequence[Address]) -> tuple[Address, Address]:
    """Return the driver to use when choosing the network interface to listen on.

    The result is its address as given and as resolved. A driver on another host is preferred, as
    this host's own name may resolve to loopback.
    """
    found, errors = [], []
    for driver in drivers:
        try:
            found.append((driver, resolved := driver.resolve()))
            if not resolved.is_loopback:
                return driver, resolved
        except OSError as error:
            errors.append(error)
    if errors and all(driver.host not in (own.host, *_WITHOUT_IPV4) for driver, own in found):
        raise errors[0]
    return found[0]


def own_hosts(
    driver: Address,
    resolved: Address,
    advertise: str | None = None,
    interface: str | None = None,
    *,
    guarded: bool = False,
) -> tuple[str, str]:
    """Return the host on which a task should listen, and the one that it should advertise.

    By default both are the address of the interface that leads to the driver. An empty advertised
    host tells the others to use the driver's. `guarded` says that the task has a secret, and so may
    listen on every interface.
    """
    everywhere = "::" if resolved.family == socket.AF_INET6 else "0.0.0.0"
    if advertise:
        typed, advertise = advertise, _resolve_advertised(advertise)
        address = ipaddress.ip_address(advertise)
        if address.is_unspecified or (address.is_loopback and not resolved.is_loopback):
            raise ConfigError(
                f"GROUPCOMM_ADVERTISE={typed} means {address} here, which other hosts cannot reach"
            )
        everywhere = "::" if ":" in advertise else "0.0.0.0"
    if interface:
        host = _address_on(interface.strip("[]"), resolved.family)
        return host, advertise or host
    if advertise:
        return advertise if Address(advertise, 0).is_loopback else everywhere, advertise
    with socket.socket(resolved.family, socket.SOCK_DGRAM) as probe:
        probe.connect(resolved)  # sends nothing, but picks the interface
        host = probe.getsockname()[0]
    if guarded and driver.host not in (resolved.host, *_WITHOUT_IPV4) and resolved.is_loopback:
        # This host's name is 127.0.1.1 here, but other hosts know it by its real address.
        return everywhere, ""
    return host, host


def _resolve_advertised(host: str) -> str:
    try:
        return Address(host.removeprefix("tcp://").strip("[]"), 0).resolve().host
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"GROUPCOMM_ADVERTISE must be an address or a known host name, with no port, "
            f"not {host!r}: {error}"
        ) from error


def _address_on(interface: str, family: socket.AddressFamily) -> str:
    """Return an address of the interface, which is given by its name or by an address."""
    interfaces = psutil.net_if_addrs()
    if any(entry.address == interface for entries in interfaces.values() for entry in entries):
        return interface
    usable = [
        entry
        for entry in interfaces.get(interface, ())
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
    if not usable:
        raise ConfigError(
            f"GROUPCOMM_INTERFACE is {interface!r}, and this host has no such interface with an "
            f"address; it has {', '.join(interfaces)}"
        )
    return min(usable, key=lambda entry: entry.family != family).address
