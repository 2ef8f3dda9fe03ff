"""Keeps torch's key-value store at the driver, so that it outlives any task."""

import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from groupcomm.config.names import TRANSIENT_PREFIX, listing
from groupcomm.errors import ConfigError, MembershipChanged
from groupcomm.integration import GroupHandle
from groupcomm.log import WarningSchedule, log

_LONGEST_PAUSE_SECONDS = 0.2


class DriverStore(dist.Store):
    """A `torch.distributed.Store` whose keys the driver holds. Joining sets `handle`."""

    handle: GroupHandle
    timeout: timedelta

    def set(self, key: str, value: str | bytes) -> None:
        """Give a key a value."""
        self._ask("set", key, value)

    def append(self, key: str, value: str | bytes) -> None:
        """Add bytes to the end of a key's value."""
        self._ask("append", key, value)

    def get(self, key: str) -> bytes:
        """Return a key's value, once somebody has set it."""
        return bytes(self._await("get", key, self.timeout))

    def add(self, key: str, value: int) -> int:
        """Add to a counter, and return its new value."""
        return int(self._ask("add", key, str(value)))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        """Set a key if it has the expected value, and return the value that it then has."""
        return bytes(self._ask("compare_set", key, desired, expected))

    def delete_key(self, key: str) -> bool:
        """Remove a key, and return whether it was there."""
        return bool(self._ask("delete", key))

    def num_keys(self) -> int:
        """Return the number of keys."""
        return int(self._ask("count"))

    def check(self, keys: list[str]) -> bool:
        """Return whether all the keys are set."""
        return all(self._ask("check", key) for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Wait until all the keys are set."""
        for key in keys:
            self._await("check", key, timeout or self.timeout)

    def clone(self) -> "DriverStore":
        """Return this store, which threads can share."""
        return self

    def _await(self, operation: str, key: str, timeout: timedelta) -> Any:
        handle, started, warnings = self.handle, time.monotonic(), WarningSchedule()
        while (answer := self._ask(operation, key)) in (None, False):
            if lost := tuple(name for name in handle.lost if name in self._missing()):
                raise MembershipChanged(
                    f"the store's key {key!r} may never be set, as {listing(lost)} was lost: "
                    "call dist.barrier(), which heals the group if it may, and then try again",
                    lost,
                )
            waited = time.monotonic() - started
            if timeout and waited >= timeout.total_seconds():
                raise dist.DistStoreError(f"nobody set the store's key {key!r} within {timeout}")
            if warnings.is_due(waited):
                log.warning(f"{handle.task} has waited {waited:.0f} s for the store's key {key!r}")
            time.sleep(min(waited / 4, _LONGEST_PAUSE_SECONDS))
        return answer

    def _missing(self) -> frozenset[str]:
        """Return the tasks that are gone, but still have a rank in the program's view."""
        return frozenset(self.handle.view.names) - {*self.handle.newest_view.names}

    def _ask(
        self, operation: str, key: str = "", value: str | bytes = b"", expected: str | bytes = b""
    ) -> Any:
        try:
            return self.handle.use_store(operation, key, _as_bytes(value), _as_bytes(expected))
        except ConfigError as error:
            # The driver forgets such a group when the others give it up, as while this task froze.
            if self.handle.settings.group.startswith(TRANSIENT_PREFIX):
                raise dist.DistStoreError(str(error)) from error
            raise


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
