"""Reads a job's secret and derives keys from it. The secret itself never leaves the process.

A group's secret is derived from the job's. It opens that group, and nothing else. A site's is
derived from a group's, and lets one name serve there.
"""

import hashlib
import hmac
import os
import re
import secrets
import time

import zmq
from zmq.utils import z85

from groupcomm.errors import ArgumentError, AuthenticationError, ConfigError
from groupcomm.files import read_small_file

SECRET, ADMIN_SECRET = "GROUPCOMM_SECRET", "GROUPCOMM_ADMIN_SECRET"
_GROUP_SECRET = re.compile(r"group:(.+):([0-9a-f]{64})([0-9a-f]{64})")
# Names have no commas. The serial is the time of the secret's making, in microseconds.
_SITE_SECRET = re.compile(r"site:(.+),(.+),([1-9][0-9]{0,17}),([0-9a-f]{64})([0-9a-f]{64})")
SITE_ID_BYTES = 12  # long enough that a site cannot find another name or serial with the same id


def new_secret() -> str:
    """Return a new random secret for a job."""
    return secrets.token_hex(32)


def read_secret(given: object = None, variable: str = SECRET) -> str | None:
    """Return the given secret, or else the variable's, or else that in the file VARIABLE_FILE."""
    if given is not None:
        if not isinstance(given, str) or not _trimmed(given):
            raise ArgumentError("a secret must be text, and not empty")
        return _trimmed(given)
    secret, file = _trimmed(os.environ.get(variable, "")), os.environ.get(f"{variable}_FILE")
    if not file:
        return secret or None
    try:
        stored = _trimmed(read_small_file(file).decode(errors="replace").replace("\r\n", "\n"))
    except OSError as error:
        raise ConfigError(f"cannot read the secret in {file}: {error.strerror}") from error
    if {"\0", "\N{REPLACEMENT CHARACTER}"} & set(stored):
        raise ConfigError(f"the secret in {file} is not UTF-8 text: save it as UTF-8")
    if not stored:
        raise ConfigError(f"{file} is empty: `groupcomm secret FILE` makes a secret")
    if secret and secret != stored:
        raise ConfigError(f"{variable} and {variable}_FILE give different secrets: unset one")
    return stored


def _trimmed(text: str) -> str:
    return text.removeprefix("\N{BYTE ORDER MARK}").strip()


def derive(key: str | bytes, purpose: str | bytes) -> bytes:
    """Return a key for one purpose, from which the original key cannot be recovered."""
    return hmac.digest(_as_bytes(key), _as_bytes(purpose), "sha256")


def _as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def admin_credential(secret: str | None) -> bytes:
    """Return the proof of the admin secret that a command carries, or nothing without one."""
    return derive(secret, "groupcomm admin") if secret else b""


def serial_now() -> int:
    """Return the serial that a site's secret would get now."""
    return time.time_ns() // 1000


def site_id(name: str, serial: int) -> bytes:
    """Return the id that a site with its own secret shows on a link. Its key derives from it."""
    return hashlib.blake2b(ascii((name, serial)).encode(), digest_size=SITE_ID_BYTES).digest()


def site_link_key(group_link_key: bytes, site: bytes) -> bytes:
    """Return the key of the links of the site with this id."""
    return derive(group_link_key, b"site " + site)


class Keys:
    """The keys that a job's, a group's or a site's secret yields.

    With a group's or a site's secret, `only_group` names that group, and asking for any other key
    raises `AuthenticationError`. With a site's, `only_site` and `serial` are set too.
    """

    def __init__(self, secret: str) -> None:
        self.only_group, self.only_site, self.serial = "", "", 0
        if found := _GROUP_SECRET.fullmatch(secret):
            self.only_group, self._key = found[1], bytes.fromhex(found[3])
            self.driver_public: bytes = z85.encode(bytes.fromhex(found[2]))
        elif found := _SITE_SECRET.fullmatch(secret):
            self.only_group, self.only_site, self.serial = found[1], found[2], int(found[3])
            self.driver_public, self._key = (
                z85.encode(bytes.fromhex(found[4])),
                bytes.fromhex(found[5]),
            )
        elif secret.startswith("site:") and secret.count(",") >= 3:
            raise ConfigError("the secret starts like a site's, but is cut short or damaged")
        elif secret.startswith("group:"):
            raise ConfigError("the secret starts like a group's, but is cut short or damaged")
        else:
            self._key = derive(secret, "groupcomm job")
            self.driver_public = zmq.curve_public(self.driver_private)

    @classmethod
    def read(cls, given: object = None) -> "Keys | None":
        """Return the keys of the given secret or the environment's, or None if there is none."""
        secret = read_secret(given)
        return cls(secret) if secret else None

    @property
    def driver_private(self) -> bytes:
        """The driver's private CURVE key."""
        private: bytes = z85.encode(self._job_key("driver"))
        return private

    @property
    def page_password(self) -> str:
        """The dashboard's password."""
        return self._job_key("page").hex()[:32]

    @property
    def command_credential(self) -> bytes:
        """The proof of this secret that a command carries."""
        return self.credential(self.only_group) if self.only_group else self._job_key("commands")

    def credential(self, group: str) -> bytes:
        """Return the proof that a task shows the driver in order to join the group."""
        if self.only_site:
            return derive(self.link_key(group), "control")
        return derive(self._group_key(group), "control")

    def site_credential(self, group: str, name: str, serial: int) -> bytes:
        """Return the `credential` of a site's own secret."""
        return derive(self._site_key(group, name, serial), "control")

    def sign(self, facts: bytes) -> bytes:
        """Return a signature that only the holders of the job's secret can make."""
        return derive(self._job_key("seals"), facts)

    def link_key(self, group: str) -> bytes:
        """Return the key with which the group's tasks authenticate their links to each other."""
        if self.only_site and group == self.only_group:
            return self._key
        return derive(self._group_key(group), "links")

    def site_secret(self, group: str, name: str) -> str:
        """Return a new secret that lets only this name serve, in only this group."""
        serial = serial_now()
        keys = z85.decode(self.driver_public) + self._site_key(group, name, serial)
        return f"site:{group},{name},{serial},{keys.hex()}"

    def _site_key(self, group: str, name: str, serial: int) -> bytes:
        return site_link_key(derive(self._group_key(group), "links"), site_id(name, serial))

    def group_secret(self, group: str) -> str:
        """Return a secret that opens only this group. It includes the driver's public key."""
        return f"group:{group}:{z85.decode(self.driver_public).hex()}{self._group_key(group).hex()}"

    def _job_key(self, purpose: str) -> bytes:
        if self.only_group:
            raise AuthenticationError(
                f"this needs the job's secret, and the one given opens only {self.only_group!r}"
            )
        return derive(self._key, purpose)

    def _group_key(self, group: str) -> bytes:
        if self.only_group and group != self.only_group:
            raise AuthenticationError(
                f"the secret opens only {self.only_group!r}, and group {group!r} was asked for"
            )
        if self.only_site:
            raise AuthenticationError(f"the secret only lets {self.only_site!r} serve as a site")
        return self._key if self.only_group else derive(self._key, f"group {group}")
