"""The coordinator's pushes: who has yet to get each, which are retained, and who sends the slices.

Of each name it keeps the newest push for each reader, and at most one older one that readers are
still receiving.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from groupcomm.config.names import natural_key
from groupcomm.errors import ArgumentError
from groupcomm.protocol import messages as m
from groupcomm.rounds.chains import DIRECT, Chains
from groupcomm.rounds.messages import MAX_QUEUED_REQUESTS, RequestHeader, Tag
from groupcomm.rounds.site_connection import QueuedMessage, SiteConnection
from groupcomm.rounds.slices import Slices
from groupcomm.values.serialization import SerializedValue

STALLED_SECONDS = 10.0
_PAUSED_SECONDS = 1.0
_NOTHING = SerializedValue(None)


@dataclass(eq=False)
class _Delivery:
    """One reader's share of a push."""

    since: float
    slices: int = 0
    has_begun: bool = False
    moved: float = -math.inf


@dataclass(eq=False)
class Push:
    """`content` is a small push's value, by site if they differ, or a large one's slices."""

    number: int
    header: RequestHeader
    seconds: float
    content: Callable[[str], SerializedValue] | Slices
    only: Collection[str] | None = None  # the sites that may get it when they join
    owed: dict[SiteConnection, _Delivery] = field(default_factory=dict)
    holders: set[SiteConnection] = field(default_factory=set)  # those that keep it for others
    chains: Chains | None = None

    def is_for(self, site: str) -> bool:
        """Whether the site is one of its targets."""
        return self.only is None or site in self.only


class Pushes:
    """The session's lock guards all of this."""

    def __init__(self, clock: Callable[[], float], view: Callable[[], m.View]) -> None:
        self._clock, self._view = clock, view
        self._by_name: dict[str, list[Push]] = {}  # oldest first
        self._by_number: dict[int, Push] = {}
        self._lost: dict[str, set[str]] = {}  # by name, the sites that left without its newest
        self._moving: dict[SiteConnection, tuple[float, int]] = {}  # when, and its bytes by then
        self._places: tuple[m.View | None, dict[str, tuple[int, bool]]] = None, {}

    @property
    def is_forwarding(self) -> bool:
        """Whether `advance` has work."""
        return any(push.chains and push.owed for push in self._by_number.values())

    def retained(self) -> list[Push]:
        """Return the pushes that a site gets when it joins, oldest first."""
        newest = (pushes[-1] for pushes in self._by_name.values())
        return [push for push in newest if push.header.retain]

    def unfinished(self) -> Iterator[tuple[Push, set[str]]]:
        """Yield the pushes that are retained or owed, oldest first, with who lacks them."""
        for push in self._by_number.values():
            yield push, {reader.site for reader in push.owed}

    def inherit_losses(self, earlier: "Pushes") -> None:
        """Take over the sites that are yet to be named."""
        for name, sites in earlier._lost.items():
            self.note_absent(name, sites)

    def make_room(self, header: RequestHeader, readers: Collection[SiteConnection]) -> None:
        """Of the pushes that newer ones replace, keep only the one that a reader has soonest."""
        others = [push for push in self.retained() if push.header.name != header.name]
        if header.retain and len(others) >= MAX_QUEUED_REQUESTS:
            raise ArgumentError(f"at most {MAX_QUEUED_REQUESTS} names can have a retained push")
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
        self._by_number[push.number] = push
        lost = self._lost.pop(name, set())
        if push.only is not None:
            self.note_absent(name, lost - {reader.site for reader in readers})
        if isinstance(push.content, Slices) and push.content.manifest.digests:
            push.chains = Chains(push.content.count)
        for reader in readers:
            self._offer(push, reader)
            self._skip_the_oldest_name(reader)
        self._tidy(name)

    def note_absent(self, name: str, sites: set[str]) -> None:
        """Note targets of the newest push that are no sites of the group."""
        if sites:
            self._lost.setdefault(name, set()).update(sites)

    def greet(self, reader: SiteConnection, *, is_new: bool) -> None:
        """Give a new site the retained pushes, or one with a new link those that it still lacks."""
        for name, pushes in list(self._by_name.items()):
            push, newest = self._owed_to(reader, name), pushes[-1]
            if is_new and newest.header.retain and newest.is_for(reader.site):
                push = newest
            self._forget(reader, name)
            if push:
                self._offer(push, reader)
                self._lost.get(name, set()).discard(reader.site)
            self._tidy(name)

    def unlink(self, reader: SiteConnection) -> None:
        """Have nobody wait for a reader whose link has ended."""
        for push in self._by_number.values():
            if push.chains and (reader in push.owed or reader in push.holders):
                push.chains.remove(reader.site)
            push.holders.discard(reader)
            if reader in push.owed:
                push.owed[reader].has_begun = False

    def part_with(self, reader: SiteConnection) -> None:
        """Give up on a site that has left."""
        for name in list(self._by_name):
            if self._owed_to(reader, name):
                self._lost.setdefault(name, set()).add(reader.site)
            self._forget(reader, name)
            self._tidy(name)
        self._moving.pop(reader, None)

    def hear(self, reader: SiteConnection, number: int, tag: int, content: object) -> None:
        """Take a site's word of a push."""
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
                self._moving[reader] = now, reader.delivered()
            if chains:
                chains.hear(reader.site, count, now)
        if tag == Tag.RECEIVED and delivery:
            del push.owed[reader]
            reader.feed(push.number, None)
            if chains:
                push.holders.add(reader)
            elif isinstance(slices, Slices):
                reader.post(QueuedMessage(push.number, Tag.RELEASE, _NOTHING))
            self._tidy(push.header.name)

    def advance(self) -> None:
        """Tell forwarding readers of their new sources."""
        view = self._view()
        for push in self._by_number.values():
            changes = push.chains.advance(self._clock()) if push.chains and push.owed else {}
            for reader, delivery in push.owed.items():
                source = changes.get(reader.site)
                if source is not None and (source == DIRECT or source in view.ranks):
                    self._point(push, reader, source, delivery.slices)

    def lacking(self) -> tuple[list[str], list[str]]:
        """Return the sites to which a push is still moving, and those that will not get one."""
        now, moving, stalled = self._clock(), set[str](), set[str]().union(*self._lost.values())
        for push in self._by_number.values():
            for reader, delivery in push.owed.items():
                since, nbytes = self._moving.get(reader, (0.0, 0))
                if (delivered := reader.delivered()) != nbytes:
                    since, _ = self._moving[reader] = now, delivered
                is_moving = now < max(since, delivery.since) + STALLED_SECONDS
                (moving if is_moving else stalled).add(reader.site)
        return sorted(moving, key=natural_key), sorted(stalled - moving, key=natural_key)

    def forget_the_lost(self) -> None:
        """They have been named."""
        self._lost = {}

    def _owed_to(self, reader: SiteConnection, name: str) -> Push | None:
        """Return the newest push of this name that the reader lacks."""
        return next((push for push in reversed(self._by_name[name]) if reader in push.owed), None)

    def _offer(self, push: Push, reader: SiteConnection) -> None:
        now, content = self._clock(), push.content
        push.owed[reader] = _Delivery(now)
        if isinstance(content, Slices):
            manifest = (
                content.manifest
                if reader.forwards
                else content.manifest._replace(digests=b"", key=b"")
            )
            tag, serialized = Tag.MANIFEST, SerializedValue(tuple(manifest))
        else:
            tag, serialized = Tag.VALUE, content(reader.site)
        reader.post(QueuedMessage(push.number, tag, serialized, push.header, now + push.seconds))

    def _begin(self, push: Push, reader: SiteConnection) -> None:
        """A reader gets one push of a name at a time."""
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
            self._point(push, reader, DIRECT, 0)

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

    def _point(self, push: Push, reader: SiteConnection, source: str, start: int) -> None:
        assert isinstance(push.content, Slices)
        if push.chains and reader.forwards:
            reader.post(QueuedMessage(push.number, Tag.SOURCE, SerializedValue(source or None)))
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
            reader.post(QueuedMessage(push.number, Tag.RELEASE, _NOTHING))
        if push.chains and was_in_chains:
            push.chains.remove(reader.site)

    def _forget(self, reader: SiteConnection, name: str) -> None:
        for push in self._by_name[name]:
            if reader in push.owed or reader in push.holders:
                self._cancel(push, reader)

    def _skip_the_oldest_name(self, reader: SiteConnection) -> None:
        """A slow site keeps the pushes of only so many names."""
        if len(self._by_name) > MAX_QUEUED_REQUESTS:
            owed = [push for name in self._by_name if (push := self._owed_to(reader, name))]
            for push in owed[:-MAX_QUEUED_REQUESTS]:
                if reader.withdraw(push.number):
                    name = push.header.name
                    self._lost.setdefault(name, set()).add(reader.site)
                    self._forget(reader, name)
                    self._tidy(name)

    def _drop(self, push: Push) -> None:
        for reader in [*push.owed, *push.holders]:
            self._cancel(push, reader)
        self._by_name[push.header.name].remove(push)
        del self._by_number[push.number]

    def _tidy(self, name: str) -> None:
        for push in list(self._by_name.get(name, ())):
            if not push.owed:
                for reader in list(push.holders):
                    self._cancel(push, reader)
                if not push.header.retain:
                    self._drop(push)
        if not self._by_name.get(name):
            self._by_name.pop(name, None)
