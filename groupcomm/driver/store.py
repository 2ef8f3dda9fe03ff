"""Keeps the driver's state in SQLite, so that a restarted driver can resume the job.

There is one protobuf record for each group, which is written before the driver acts on it.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

import platformdirs

from groupcomm.errors import ConfigError
from groupcomm.protocol import codec
from groupcomm.protocol.driver.actions import StoreRevocation
from groupcomm.protocol.messages import Revocation
from groupcomm.protocol.records import GroupRecord
from groupcomm.transport.keys import Keys

# Format 2 has revocations. State with none stays format 1, which earlier releases can open.
STATE_FORMAT = 2
_REVOCATIONS = (
    "CREATE TABLE IF NOT EXISTS revocations "
    "(name TEXT, site TEXT, serial INTEGER, seal BLOB, PRIMARY KEY (name, site))"
)


class StateStore:
    """The database in a state folder. `records` and `revoked` are what it held at first."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder, "driver.sqlite")
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
            self._database = sqlite3.connect(self.path, timeout=1.0, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot keep the driver's state in {folder}: {error}") from error
        try:
            self.records = self._open()
        except (sqlite3.Error, codec.Garbled) as error:
            self.close()
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise ConfigError(f"another driver is using the state folder {folder}") from error
            raise ConfigError(f"cannot read the driver's state in {self.path}: {error}") from error

    def _open(self) -> list[GroupRecord]:
        database = self._database
        # The lock lasts as long as this process, which keeps a second driver out.
        for pragma in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=FULL"):
            database.execute(f"PRAGMA {pragma}")
        version = _format_of(database)
        with database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS groups (name TEXT PRIMARY KEY, record BLOB)"
            )
            database.execute(_REVOCATIONS)
            database.execute(f"PRAGMA user_version={max(version, 1)}")
        self.revoked = _read_revocations(database)
        return [
            codec.decode_record(row) for (row,) in database.execute("SELECT record FROM groups")
        ]

    def save(
        self,
        rows: Iterable[tuple[str, bytes]],
        forgotten: Iterable[str],
        revoked: Iterable[StoreRevocation] = (),
    ) -> None:
        """Store each group's name and encoded record, and delete the groups that are forgotten."""
        try:
            with self._database:
                self._database.executemany("DELETE FROM groups WHERE name = ?", zip(forgotten))
                self._database.executemany("INSERT OR REPLACE INTO groups VALUES (?, ?)", rows)
                _write_revocations(self._database, revoked)
        except sqlite3.Error as error:
            raise ConfigError(f"cannot write the driver's state to {self.path}: {error}") from error

    def close(self) -> None:
        """Close the database, which lets another driver use the folder."""
        self._database.close()


class RevocationStore:
    """The revocations of drivers that have no state folder, in the user's own state directory.

    All the user's drivers with one secret share a file, which exists only once a site is revoked.
    """

    def __init__(self, keys: Keys) -> None:
        name = keys.sign(b"the file of revocations")[:16].hex()
        self.path = platformdirs.user_state_path("groupcomm") / "revocations" / f"{name}.sqlite"
        self._unsaved: list[StoreRevocation] = []

    def read(self) -> list[StoreRevocation]:
        """Return what earlier drivers have stored."""
        if not os.path.exists(self.path):
            return []
        try:
            with contextlib.closing(self._connect()) as database:
                return _read_revocations(database)
        except (sqlite3.Error, codec.Garbled) as error:
            raise ConfigError(f"cannot read the revocations in {self.path}: {error}") from error

    def save(self, revoked: Iterable[StoreRevocation]) -> None:
        """Store these, and any that could not be stored before."""
        self._unsaved += revoked
        if not self._unsaved:
            return
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
            with contextlib.closing(self._connect()) as database, database:
                _write_revocations(database, self._unsaved)
        except (OSError, sqlite3.Error, codec.Garbled) as error:
            raise ConfigError(
                f"the revocation lasts only while the driver runs, as it cannot write {self.path} "
                f"({error}): run it with --state DIR"
            ) from error
        self._unsaved = []

    def _connect(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as on_error:
            database = sqlite3.connect(self.path)
            on_error.callback(database.close)
            _format_of(database)
            database.execute(_REVOCATIONS)
            on_error.pop_all()
        return database


def _format_of(database: sqlite3.Connection) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > STATE_FORMAT:
        raise codec.Garbled(
            f"it has format {version}, and this release reads up to format {STATE_FORMAT}"
        )
    return version


def _read_revocations(database: sqlite3.Connection) -> list[StoreRevocation]:
    rows = database.execute("SELECT name, site, serial, seal FROM revocations")
    return [StoreRevocation(name, Revocation(*rest)) for name, *rest in rows]


def _write_revocations(database: sqlite3.Connection, revoked: Iterable[StoreRevocation]) -> None:
    for each in revoked:
        database.execute(
            "INSERT INTO revocations VALUES (?, ?, ?, ?) ON CONFLICT (name, site) DO UPDATE "
            "SET serial = excluded.serial, seal = excluded.seal WHERE excluded.serial > serial",
            (each.group, *astuple(each.revocation)),
        )
        database.execute(f"PRAGMA user_version={STATE_FORMAT}")
