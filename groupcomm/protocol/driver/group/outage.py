"""Keeps the driver from evicting members because of an outage on its own side.

When every member is out of reach at once, the likely fault is the driver's, or its network's.
So once the first member is back, the others get a grace period in which to reconnect.
"""

from collections.abc import Iterable

from groupcomm.protocol.messages import REDIAL_SECONDS

# How long the driver waits before it takes the loss of every connection for the group's death.
RECONNECT_SECONDS = 0.5


class Outage:
    """The members that have not yet reconnected after an outage, and how long they have left."""

    def __init__(self, heartbeat_timeout: float) -> None:
        self.absent: set[str] = set()
        self.last_disconnection = 0.0
        self._heartbeat_timeout = heartbeat_timeout
        self._grace_ends = 0.0

    def start_grace(self, members: Iterable[str], now: float) -> None:
        """Give these members time to reconnect."""
        self.absent = set(members)
        self._grace_ends = now + self._heartbeat_timeout + REDIAL_SECONDS

    def await_redial(self, member: str, now: float) -> None:
        """Give a member time to reconnect by another route, as only its relay may have failed."""
        self.extend_grace([member], now + 2 * REDIAL_SECONDS)

    def extend_grace(self, members: Iterable[str], until: float) -> None:
        """Give these members, too, at least this long to reconnect."""
        self.absent.update(members)
        self._grace_ends = max(self._grace_ends, until)

    def in_grace(self, now: float) -> bool:
        """Whether some members are absent and still have time."""
        return bool(self.absent) and now < self._grace_ends

    def grace_expired(self, now: float) -> bool:
        """Whether some members are absent and their time is up."""
        return bool(self.absent) and now >= self._grace_ends

    def too_late_to_reconnect(self, now: float) -> bool:
        """Whether tasks whose connections were merely reset would have been back by now."""
        return now >= self.last_disconnection + RECONNECT_SECONDS
