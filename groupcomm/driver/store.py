"""Keeps the driver's state in SQLite, so that a restarted driver can resume the job.

There is one protobuf record for each group, which is written before the driver acts on it.
"""

import os
import sqlite3
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from groupcomm.errors import ConfigError
from groupcomm.protocol import codec
from groupcomm.protocol.actions import GroupRecord, StoreRevocation
from groupcomm.protocol.messages import Revocation

# Format 2 has revocations. State with none stays format 1, which earlier releases can open.
STATE_FORMAT = 2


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
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > STATE_FORMAT:
            raise codec.Garbled(
                f"it has format {version}, and this release reads up to format {STATE_FORMAT}"
            )
        with database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS groups (name TEXT PRIMARY KEY, record BLOB)"
            )
            database.execute(
                "CREATE TABLE IF NOT EXISTS revocations "
                "(name TEXT, site TEXT, serial INTEGER, seal BLOB, PRIMARY KEY (name, site))"
            )
            database.execute(f"PRAGMA user_version={max(version, 1)}")
        rows = database.execute("SELECT name, site, serial, seal FROM revocations")
        self.revoked = [StoreRevocation(name, Revocation(*rest)) for name, *rest in rows]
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
                for each in revoked:
                    row = each.group, *astuple(each.revocation)
                    self._database.execute("REPLACE INTO revocations VALUES (?, ?, ?, ?)", row)
                    self._database.execute(f"PRAGMA user_version={STATE_FORMAT}")
        except sqlite3.Error as error:
            raise ConfigError(f"cannot write the driver's state to {self.path}: {error}") from error

    def close(self) -> None:
        """Close the database, which lets another driver use the folder."""
        self._database.close()
