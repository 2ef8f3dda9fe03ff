"""The coordinator's pushes: who has yet to get each, which are retained, and who sends the slices.

For each name it keeps each reader's newest push, and at most one older one that is still arriving.
When too many bytes are undelivered, the next push waits, or stalled readers miss their oldest ones.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from groupcomm.config.names import natural_key
from groupcomm.protocol import messages as m
from groupcomm.rounds.coordinator.site_connection import SiteConnection
from groupcomm.rounds.messages import RequestHeader, Tag
from groupcomm.rounds.push.backlog import OVERHEAD_BYTES, QueuedMessage, Sizes
from groupcomm.rounds.push.chains import DIRECT, Chains
from groupcomm.rounds.push.missed import MissedPushes
from groupcomm.rounds.push.slices import Slices, size_of
from groupcomm.values.serialization import SerializedValue

STALLED_SECONDS = 10.0
BUSY_SECONDS = 30.0  # for a reader that is full, and whose program takes nothing
_PAUSED_SECONDS = 1.0


@dataclass(eq=False)
class _Delivery:
    """The progress of one push to one reader."""

    since: float
    slices: int = 0
    has_begun: bool = False
    moved: float = -math.inf


@dataclass(eq=False)
class Push:
    """One push. `content` returns a small one's value for a site, or is a large one's slices.

    `owed` has the readers that have yet to receive it.
    """

    number: int
    header: RequestHeader
    seconds: float
    content: Callable[[str], SerializedValue] | Slices
    nbytes: int  # of all its copies
    only: Collection[str] | None = None  # the sites that may get it when they join
    owed: dict[SiteConnection, _Delivery] = field(default_factory=dict)
    holders: set[SiteConnection] = field(default_factory=set)  # those that keep it for others
    chains: Chains | None = None

    def is_for(self, site: str) -> bool:
        """Whether the site is one of its targets."""
        return self.only is None or site in self.only


class Pushes:
    """All the pushes that are undelivered or retained. The caller must hold the session's lock."""

    def __init__(self, clock: Callable[[], float], view: Callable[[], m.View]) -> None:
        self._clock, self._view = clock, view
        self._by_name: dict[str, list[Push]] = {}  # oldest first
        self._by_number: dict[int, Push] = {}
        self._lost: dict[str, set[str]] = {}  # by name, the sites that left without its newest
        self._moving: dict[SiteConnection, tuple[float, int]] = {}  # last progress, and bytes then
        self._held = Sizes()  # by number, the undelivered pushes that are not retained
        self._given_up: set[SiteConnection] = set()  # until they make progress again
        self._missed = MissedPushes()
        self.has_pushed = False
        self._places: tuple[m.View | None, dict[str, tuple[int, bool]]] = None, {}

    @property
    def is_forwarding(self) -> bool:
        """Whether any push is being forwarded between readers, so that `advance` must be called."""
        return any(push.chains and push.owed for push in self._by_number.values())

    def have_all_arrived(self) -> bool:
        """Whether no reader is owed a push."""
        return not any(push.owed for push in reversed(self._by_number.values()))

    def is_forwarded(self, number: int) -> bool:
        """Whether this push is being forwarded between readers."""
        return bool((push := self._by_number.get(number)) and push.chains and push.owed)

    def unfinished(self) -> Iterator[tuple[Push, set[str]]]:
        """Yield the pushes that are retained or owed, oldest first, with who lacks them."""
        for push in self._by_number.values():
            yield push, {reader.site for reader in push.owed}

    def inherit_losses(
        self, earlier: "Pushes", readers: Collection[SiteConnection], absent: set[str]
    ) -> None:
        """Take over an earlier session's records of the pushes that sites have missed.

        The `absent` sites were in that session's group, and are not in this one's.
        """
        self.has_pushed |= earlier.has_pushed
        for name, sites in earlier._lost.items():
            self.note_absent(name, sites)
        self._missed.inherit(earlier._missed)
        for site in absent:
            self._missed.note_departure(site, may_return=True)
        for push, owed in earlier.unfinished():
            for site in owed & absent:
                self._missed.add(site, push.header.name, 0)
        for reader in readers:
            self._missed.greet(reader)

    def note_missed_while_away(self, push: Push) -> None:
        """Remember a new push for the sites that are out of the group, and may rejoin."""
        self._missed.add_for_absent_sites(push.header.name, push.number, push.only)

    def awaited(self, name: str) -> list[str]:
        """Return the readers that a push of this name must wait for, as too many bytes are owed.

        A stalled reader is not waited for, and misses its oldest pushes instead.
        """
        replaced = [push.number for push in self._by_name.get(name, ())]
        while not self._held.has_room(replaced):
            oldest = self._by_number[next(n for n in self._held.by_key if n not in replaced)]
            for reader, delivery in list(oldest.owed.items()):
                if not self._is_moving(reader, delivery.since):
                    self._give_up(oldest, reader)
            if oldest.owed:
                return sorted((reader.site for reader in oldest.owed), key=natural_key)
        return []

    def give_up(self) -> None:
        """Tell the readers that they will not get what they are still owed."""
        for push in list(self._by_number.values()):
            for reader in list(push.owed):
                self._give_up(push, reader)

    def drop_replaced(self, header: RequestHeader, readers: Collection[SiteConnection]) -> None:
        """Drop the older pushes that a new one replaces, except the one closest to completion."""
        served, replaced = set(readers), list[Push]()
        for push in reversed(self._by_name.get(header.name, [])):
            push.header = push.header._replace(retain=False)
            if all(reader in served or reader.has_left for reader in push.owed):
                replaced.append(push)
            else:
                served |= push.owed.keys()
        for push in sorted(replaced, key=self._seconds_left)[1:]:
            self.note_absent(header.name, {each.site for each in push.owed if each.has_left})
            self._drop(push)
        self._tidy(header.name)

    def add(self, push: Push, readers: Collection[SiteConnection]) -> None:
        """Begin to deliver a push, in place of older ones that these readers have not begun."""
        name = push.header.name
        for old in self._by_name.get(name, ()):
            for reader in [each for each in readers if each in old.owed]:
                if not old.owed[reader].has_begun:
                    self._cancel(old, reader)
        self._by_name[name] = [*self._by_name.pop(name, ()), push]
        self._by_number[push.number], self.has_pushed = push, True
        if not push.header.retain:
            self._held.set(push.number, push.nbytes + OVERHEAD_BYTES)
        lost = self._lost.pop(name, set())
        if push.only is not None:
            self.note_absent(name, lost - {reader.site for reader in readers})
        if isinstance(push.content, Slices) and push.content.manifest.digests:
            push.chains = Chains(push.content.count)
        for reader in readers:
            self._offer(push, reader)
        self._tidy(name)

    def note_absent(self, name: str, sites: set[str]) -> None:
        """Record targets of the newest push that are not in the group."""
        if sites:
            self._lost.setdefault(name, set()).update(sites)

    def greet(self, reader: SiteConnection, *, is_new: bool) -> None:
        """Give a new site the retained pushes, or one with a new link those that it still lacks."""
        due = []
        for name, pushes in self._by_name.items():
            push, newest = self._owed_to(reader, name), pushes[-1]
            if is_new and newest.header.retain and newest.is_for(reader.site):
                push = newest
            self._forget(reader, name)
            if push:
                due.append(push)
                self._missed.discard(reader.site, name)
                self._lost.get(name, set()).discard(reader.site)
        self._missed.greet(reader)
        for push in sorted(due, key=lambda push: push.number):
            self._offer(push, reader)
        for name in list(self._by_name):
            self._tidy(name)

    def unlink(self, reader: SiteConnection) -> None:
        """Take a reader whose link has ended out of the forwarding chains."""
        for push in self._by_number.values():
            if push.chains and (reader in push.owed or reader in push.holders):
                push.chains.remove(reader.site)
            push.holders.discard(reader)
            if reader in push.owed:
                push.owed[reader].has_begun = False

    def note_departure(self, reader: SiteConnection, *, may_return: bool) -> None:
        """Stop forwarding through a site that has left. If it may return, note what it misses."""
        self.unlink(reader)
        self._missed.note_departure(reader.site, may_return=may_return)
        for push in self._by_number.values() if may_return else ():
            if reader in push.owed:
                self._missed.add(reader.site, push.header.name, push.number)

    def remove_reader(self, reader: SiteConnection) -> None:
        """Cancel all deliveries to a site that has left, and count it as unreached."""
        for name in list(self._by_name):
            if self._owed_to(reader, name):
                self._lost.setdefault(name, set()).add(reader.site)
            self._forget(reader, name)
            self._tidy(name)
        self._moving.pop(reader, None)
        self._given_up.discard(reader)

    def note_taken(self, reader: SiteConnection, number: int, name: str) -> None:
        """Record a site's report that its program has taken a push."""
        with reader.backlog() as backlog:
            backlog.note_taken(number, name)
        self._note_progress(reader)

    def note_told(self, reader: SiteConnection, number: int, name: str) -> None:
        """Record a site's confirmation that it knows of a missed push."""
        self._missed.discard(reader.site, name, number)

    def hear(self, reader: SiteConnection, number: int, tag: int, content: object) -> None:
        """Handle a site's report of progress, of a bad source or of a complete push."""
        push, now = self._by_number.get(number), self._clock()
        if not push or not (reader in push.owed or reader in push.holders):
            return
        slices, delivery = push.content, push.owed.get(reader)
        if isinstance(slices, Slices) and delivery and not delivery.has_begun:
            self._begin(push, reader)
        chains = push.chains if push.chains and reader.site in push.chains else None
        if tag == Tag.BAD_SOURCE and chains:
            chains.fail(reader.site, str(content))
        elif isinstance(slices, Slices):
            count = content if type(content) is int else slices.count * (tag == Tag.RECEIVED)
            count = min(max(count, 0), slices.count)
            if delivery and count > delivery.slices:
                delivery.slices, delivery.moved = count, now
                self._note_progress(reader)
            if chains:
                chains.hear(reader.site, count, now)
        if tag == Tag.RECEIVED and delivery:
            del push.owed[reader]
            reader.feed(push.number, None)
            with reader.backlog() as backlog:
                backlog.note_received(number)
            self._note_progress(reader)
            if chains:
                push.holders.add(reader)
            elif isinstance(slices, Slices):
                reader.post(QueuedMessage(push.number, Tag.RELEASE))
            self._tidy(push.header.name)

    def advance(self) -> None:
        """Tell forwarding readers of their new sources."""
        view = self._view()
        for push in self._by_number.values():
            changes = push.chains.advance(self._clock()) if push.chains and push.owed else {}
            for reader, delivery in push.owed.items():
                source = changes.get(reader.site)
                if source is not None and (source == DIRECT or source in view.ranks):
                    self._set_source(push, reader, source, delivery.slices)

    def lacking(self) -> tuple[list[str], list[str]]:
        """Return the sites to which a push is still moving, and those that will not get one."""
        moving, stalled = set[str](), set[str]().union(*self._lost.values())
        pushes = self._by_number.values()
        newest = {reader: each.since for push in pushes for reader, each in push.owed.items()}
        for reader, since in newest.items():
            (moving if self._is_moving(reader, since) else stalled).add(reader.site)
        return sorted(moving, key=natural_key), sorted(stalled - moving, key=natural_key)

    def clear_unreached(self) -> None:
        """Clear the record of unreached sites, once they have been reported."""
        self._lost = {}

    def _note_progress(self, reader: SiteConnection) -> None:
        if not reader.has_left:
            self._moving[reader] = self._clock(), reader.delivered()
            self._given_up.discard(reader)

    def _is_moving(self, reader: SiteConnection, owed_since: float) -> bool:
        now, (since, nbytes) = self._clock(), self._moving.get(reader, (0.0, 0))
        if (delivered := reader.delivered()) != nbytes:
            since, _ = self._moving[reader] = now, delivered
        limit = BUSY_SECONDS if reader.is_blocked else STALLED_SECONDS
        return reader not in self._given_up and now < max(since, owed_since) + limit

    def _give_up(self, push: Push, reader: SiteConnection) -> None:
        name = push.header.name
        self._given_up.add(reader)
        if self._owed_to(reader, name) is push:
            self._lost.setdefault(name, set()).add(reader.site)
            if not reader.has_left:
                with reader.backlog() as backlog:  # so that no later request gets ahead of the news
                    backlog.withdraw(push.number)
                    self._missed.add(reader.site, name, push.number, reader)
        self._cancel(push, reader)
        self._tidy(name)

    def _owed_to(self, reader: SiteConnection, name: str) -> Push | None:
        """Return the newest push of this name that the reader lacks."""
        return next((push for push in reversed(self._by_name[name]) if reader in push.owed), None)

    def _offer(self, push: Push, reader: SiteConnection) -> None:
        now, content = self._clock(), push.content
        push.owed[reader] = _Delivery(now)
        self._missed.discard(reader.site, push.header.name)
        if isinstance(content, Slices):
            manifest, nbytes = content.manifest, push.nbytes
            if not reader.forwards:
                manifest = manifest._replace(digests=b"", key=b"")
            tag, value = Tag.MANIFEST, None
        else:
            tag, manifest, value = Tag.VALUE, None, content(reader.site)
            nbytes = size_of(value)
        details = push.header, now + push.seconds, nbytes + OVERHEAD_BYTES
        reader.post(QueuedMessage(push.number, tag, manifest, value, *details))

    def _begin(self, push: Push, reader: SiteConnection) -> None:
        """Start to send a reader a push's slices, unless it still lacks an older one."""
        oldest = next(each for each in self._by_name[push.header.name] if reader in each.owed)
        if oldest is not push:
            return
        push.owed[reader].has_begun = True
        view = self._view()
        if push.chains and reader.forwards and reader.site in view.ranks:
            region, is_slow = self._place(view, reader.site)
            place = view.members[view.ranks[reader.site]].contact.host, natural_key(reader.site)
            push.chains.add(reader.site, region, place, self._clock(), is_slow=is_slow)
        else:
            self._set_source(push, reader, DIRECT, 0)

    def _place(self, view: m.View, site: str) -> tuple[int, bool]:
        """Return the site's region, where the coordinator's is 0, and whether its host is slow."""
        if self._places[0] is not view:
            own = view.coordinator.name if view.coordinator else ""
            regions = enumerate(sorted(view.regions, key=lambda region: own not in region.tasks))
            self._places = (
                view,
                {
                    task: (number, task in region.slow)
                    for number, region in regions
                    for task in region.tasks
                },
            )
        return self._places[1].get(site, (0, False))

    def _set_source(self, push: Push, reader: SiteConnection, source: str, start: int) -> None:
        """Tell a reader where to get its slices, and feed it directly if it has no other source."""
        assert isinstance(push.content, Slices)
        if push.chains and reader.forwards:
            reader.post(QueuedMessage(push.number, Tag.SOURCE, source or None))
        reader.feed(push.number, None if source else (push.content, start))

    def _seconds_left(self, push: Push) -> float:
        def estimates(count: int) -> Iterator[float]:
            for each in push.owed.values():
                if self._clock() < each.moved + _PAUSED_SECONDS:
                    yield (self._clock() - each.since) * (count / each.slices - 1)

        count = push.content.count if isinstance(push.content, Slices) else 0
        return min(estimates(count), default=math.inf)

    def _cancel(self, push: Push, reader: SiteConnection) -> None:
        was_in_chains = reader in push.holders or push.owed[reader].has_begun
        push.owed.pop(reader, None)
        push.holders.discard(reader)
        if isinstance(push.content, Slices):
            reader.feed(push.number, None)
            reader.post(QueuedMessage(push.number, Tag.RELEASE))
        if push.chains and was_in_chains:
            push.chains.remove(reader.site)

    def _forget(self, reader: SiteConnection, name: str) -> None:
        for push in self._by_name[name]:
            if reader in push.owed or reader in push.holders:
                self._cancel(push, reader)

    def _drop(self, push: Push) -> None:
        for reader in [*push.owed, *push.holders]:
            self._cancel(push, reader)
        self._by_name[push.header.name].remove(push)
        del self._by_number[push.number]
        self._held.discard(push.number)

    def _tidy(self, name: str) -> None:
        for push in list(self._by_name.get(name, ())):
            # Nothing waits for a retained push, so readers must not hold it for idle others.
            is_idle = push.header.retain and all(_is_unsent(push, each) for each in push.owed)
            if is_idle or not push.owed:
                for reader in list(push.holders):
                    self._cancel(push, reader)
            if not (push.owed or push.header.retain):
                self._drop(push)
        if not self._by_name.get(name):
            self._by_name.pop(name, None)


def _is_unsent(push: Push, reader: SiteConnection) -> bool:
    with reader.backlog() as backlog:
        return backlog.is_unsent(push.number)
