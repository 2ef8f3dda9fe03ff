"""Replicates a group's key-value store to its members, so that it survives a takeover.

Each write goes to its writer and to a few *keepers* on different machines. A driver that takes over
gets the entries from the members, and keeps the latest revision of each.
"""

from groupcomm.config.limits import MAX_CONTROL_BYTES
from groupcomm.config.units import show_bytes
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.key_value import KeyValueStore
from groupcomm.protocol.driver.group.outbox import GroupOutbox
from groupcomm.protocol.driver.group.roster import Roster, Task

_KEEPERS = 3
_REMEMBERED_REQUESTS = 16
_LARGEST_ENTRY = MAX_CONTROL_BYTES - 1024  # a task must be able to send it back
_READS = ("get", "check", "count")


class StoreCopies:
    """The store of a group whose tasks have a list of drivers."""

    def __init__(self, roster: Roster, outbox: GroupOutbox) -> None:
        self._roster, self._outbox = roster, outbox
        self._store = KeyValueStore()
        self._entries: dict[str, m.StoreEntry] = {}
        self._keepers: list[Task] = []
        self._writes = 0

    def apply(
        self, request: m.StoreRequest, term: int
    ) -> tuple[bytes | int | None, m.StoreEntry | None]:
        """Carry out the request. Returns its result and, for a write, the key's new entry."""
        key, store = request.key, self._store
        if request.operation in _READS:
            return store.apply(request), None
        old = self._entries.get(key, m.StoreEntry(key, 0))
        if request.id and request.id in old.requests and request.operation in ("add", "append"):
            if request.id != old.requests[-1] and request.operation == "add":
                raise ConfigError(f"the sum at the store's key {key!r:.200} was lost in a takeover")
            return int(old.value) if request.operation == "add" else None, old
        grown = len(old.value) * (request.operation == "append") + len(request.value)
        if len(key.encode()) + grown > _LARGEST_ENTRY:
            raise ConfigError(f"a key of the store can hold at most {show_bytes(_LARGEST_ENTRY)}")
        result, value = store.apply(request), store.apply(m.StoreRequest("get", key))
        self._writes += 1
        revision = (term << 40 | self._writes) % 2**64
        requests = (*old.requests, request.id)[-_REMEMBERED_REQUESTS:]
        kept = value if isinstance(value, bytes) else b""
        self.find_keepers(is_write=True)
        entry = self._entries[key] = m.StoreEntry(key, revision, kept, value is None, requests)
        self._outbox.send(self._keepers, entry)
        return result, entry

    def restore(self, entry: m.StoreEntry) -> None:
        """Restore an entry from before a takeover, unless a later revision is known."""
        if entry.key not in self._entries or entry.revision > self._entries[entry.key].revision:
            self._entries[entry.key] = entry
            self._store.put_back(entry.key, None if entry.is_deleted else entry.value)
            self._outbox.send(self._keepers, entry)

    def find_keepers(self, *, is_write: bool = False) -> None:
        """Replace keepers that have gone, and give the new ones all the entries."""
        keepers = [task for task in self._keepers if task.reachable]
        if not (self._entries or is_write) or len(keepers) == _KEEPERS:
            return
        others = [t for t in self._roster.members.values() if t.reachable and t not in keepers]
        while others and len(keepers) < _KEEPERS:
            machines = {task.machine for task in keepers}
            keepers.append(new := min(others, key=lambda task: task.machine in machines))
            others.remove(new)
            for entry in self._entries.values():
                self._outbox.send([new], entry)
        self._keepers = keepers
