"""The coordinator's record of the pushes that sites will never get, until each site knows."""

from collections.abc import Collection

from groupcomm.rounds.coordinator.site_connection import SiteConnection
from groupcomm.rounds.messages import MAX_MISSED_NAMES, OTHER_NAMES, Tag
from groupcomm.rounds.push.backlog import QueuedMessage

_REMEMBERED_SITES = 256  # of those that are out of the group, and may rejoin


class MissedPushes:
    """Keeps each record until the site confirms it, even across reconnections and rejoins."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {}  # by site and name; 0 if it is not known
        self._away: dict[str, None] = {}  # sites that are out of the group, oldest first
        self._before: dict[str, set[str]] = {}  # by site, what an earlier task of its name missed

    def add(self, site: str, name: str, number: int, reader: SiteConnection | None = None) -> None:
        """Record a push, and tell the site if it has a connection."""
        numbers = self._numbers.setdefault(site, {})
        if name not in numbers and len(numbers) >= MAX_MISSED_NAMES:
            if OTHER_NAMES in numbers:
                return
            name, number = OTHER_NAMES, 0
        numbers[name] = number
        if reader:
            self._tell(reader, name)

    def add_for_absent_sites(self, name: str, number: int, only: Collection[str] | None) -> None:
        """Record a push for those of its targets that are out of the group."""
        for site in self._away:
            if only is None or site in only:
                self.add(site, name, number)

    def discard(self, site: str, name: str, number: int | None = None) -> None:
        """Drop a record, as the site has confirmed this number, or is to get a newer push."""
        numbers = self._numbers.get(site, {})
        if name in numbers and number in (None, numbers[name]):
            del numbers[name]
            self._before.get(site, set()).discard(name)

    def note_departure(self, site: str, *, may_return: bool) -> None:
        """Record from now on what a site misses while it is out, if it may rejoin."""
        self._forget(site, keep_records=may_return)
        if may_return:
            self._away[site] = None
        if len(self._away) > _REMEMBERED_SITES:
            self._forget(next(iter(self._away)), keep_records=False)

    def greet(self, reader: SiteConnection) -> None:
        """Send a site that has joined or reconnected the records that it has not confirmed."""
        names = self._numbers.get(reader.site, {})
        if reader.site in self._away:
            del self._away[reader.site]
            self._before[reader.site] = set(names)
        for name in names:
            self._tell(reader, name)

    def inherit(self, earlier: "MissedPushes") -> None:
        """Take over an earlier session's records, with all their sites counted as absent."""
        for site in {*earlier._away, *(site for site, names in earlier._numbers.items() if names)}:
            self.note_departure(site, may_return=True)
            for name in earlier._numbers.get(site, ()):
                self.add(site, name, 0)

    def _forget(self, site: str, *, keep_records: bool) -> None:
        self._away.pop(site, None)
        self._before.pop(site, None)
        if not keep_records:
            self._numbers.pop(site, None)

    def _tell(self, reader: SiteConnection, name: str) -> None:
        was_away = name in self._before.get(reader.site, ())
        content = name, was_away
        reader.post(QueuedMessage(self._numbers[reader.site][name], Tag.MISSED, content))
