"""Remembers which paths between machines have fallen silent, so that new links avoid them.

A path that drops only large packets lets each handshake through, so dialling cannot find it out.
"""

import time
from collections.abc import Callable, Iterable

from groupcomm.log import log
from groupcomm.protocol.messages import Meet, Stall, View

_REMEMBERED_SECONDS = 30.0
_SAME_STALL_SECONDS = 1.0  # all links on a path fall silent together, and both ends may notice


class Stalls:
    """Recent stalls by path. Only the sender of the lost packets sees one, and tells the others."""

    def __init__(self, view: Callable[[], View], post: Callable[[Meet], None]) -> None:
        self._view, self._post = view, post
        self._paths: dict[frozenset[str], tuple[int, float]] = {}  # how often, and when last

    def report(self, stall: Stall) -> None:
        """Make a stall known to the driver, and to the tasks on the link."""
        self.note(stall)
        self._post(Meet("", b"", stall=stall))
        if stall.relay:
            log.warning(str(stall))

    def note(self, stall: Stall) -> None:
        """Count a stall against its path."""
        now, path = time.monotonic(), self._machines(stall.path)
        known = self._paths.copy().items()
        paths = {key: seen for key, seen in known if now < seen[1] + _REMEMBERED_SECONDS}
        count, last = paths.get(path, (0, now - _SAME_STALL_SECONDS))
        if not count or now >= last + _SAME_STALL_SECONDS:
            self._paths = paths | {path: (count + 1, now)}

    def count(self, *tasks: str) -> int:
        """Return how often the path between two tasks has stalled of late."""
        count, last = self._paths.get(self._machines(tasks), (0, 0.0))
        return count if time.monotonic() < last + _REMEMBERED_SECONDS else 0

    def _machines(self, tasks: Iterable[str]) -> frozenset[str]:
        view = self._view()
        return frozenset(
            view.members[view.ranks[task]].contact.machine if task in view.ranks else task
            for task in tasks
        )
