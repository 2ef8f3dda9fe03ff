"""Decides from whom each forwarding reader gets the slices of one push.

The readers of a region form a chain, so each link carries the push once, and each region's chain
continues from the end of the one before. A reader that is slower than its source, or silent, moves
to a side chain, where it delays only other slow readers.

A chain's first reader has no source in the chain to be compared with. So in a short *trial* another
reader, or a lone reader itself, fetches directly from the coordinator, and the rates are compared.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

DIRECT = ""
_SILENT_SECONDS = 1.0
_WINDOW_SECONDS = 0.75  # over which a reader's rate is compared with its source's
_LAGGING_SHARE = 0.6
_STALLED_SECONDS = 3.0
_TRIAL_SECONDS, _TRIAL_GAP = 0.4, 3
_FIRST_TRIAL_SECONDS, _BETWEEN_TRIALS_SECONDS = 0.25, (2.0, 8.0)
_FEWEST_SLICES = 4  # a smaller difference between two readers is noise


@dataclass(eq=False)
class _Reader:
    name: str
    place: Any  # its order within its region
    home: "_Chain"
    heard: float
    moved: float  # when it last got a slice, or had none to get
    slices: int = 0
    source: str | None = None
    mark: tuple[float, int, int] = (0.0, 0, 0)  # time, own and source's slices at a window's start
    failed: set[str] = field(default_factory=set)  # the sources that it could not use


@dataclass(eq=False)
class _Chain:
    above: "_Chain | None"
    readers: list[_Reader] = field(default_factory=list)
    side: "_Chain | None" = None
    is_direct: bool = False  # its source has proved slow, so it starts at the coordinator
    findings: int = 0  # how many trials have found its first reader slow
    trial: tuple[_Reader, _Reader, int, int] | None = None  # the two, and their slices at its start
    trial_at: float = 0.0  # when the next one starts, or this one ends
    before: tuple[float, int] = (0.0, 0)  # when the wait for it began, and the first one's slices
    pause: float = _BETWEEN_TRIALS_SECONDS[0]
    trials: int = 0

    def aside(self) -> "_Chain":
        self.side = self.side or _Chain(self)
        return self.side


class Chains:
    """The chains of one push of `count` slices. Regions are numbered, and 0 is the nearest."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._regions: list[_Chain] = []
        self._readers: dict[str, _Reader] = {}
        self._chain_of: dict[str, _Chain] = {}  # all but those that are silent, or served directly
        self._silent: set[str] = set()
        self._lagging: Counter[str] = Counter()  # by their source

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def add(self, name: str, region: int, place: Any, now: float, *, is_slow: bool = False) -> None:
        """Add a reader that is ready for slices."""
        while len(self._regions) <= region:
            self._regions.append(_Chain(self._regions[-1] if self._regions else None))
        home = self._regions[region]
        reader = self._readers[name] = _Reader(name, place, home, now, now)
        chain = self._chain_of[name] = home.aside() if is_slow else home
        # Insert it after the readers that already have slices, so that they do not wait for it.
        before = (i for i, each in enumerate(chain.readers) if each.slices or each.place < place)
        chain.readers.insert(max(before, default=-1) + 1, reader)

    def remove(self, name: str) -> None:
        """Remove a reader from its chain."""
        if reader := self._readers.pop(name, None):
            self._move(reader, None)
            self._silent.discard(name)

    def hear(self, name: str, slices: int, now: float) -> None:
        """Note how many slices a reader has."""
        reader = self._readers[name]
        reader.moved = now if slices > reader.slices else reader.moved
        reader.slices, reader.heard = slices, now
        if name in self._silent:
            self._silent.remove(name)
            self._move(reader, reader.home.aside())

    def fail(self, name: str, source: str) -> None:
        """Record that a reader cannot use its source, and take one of them out of the chain.

        The source is blamed the first time, and the reader if a second source fails too.
        """
        reader, other = self._readers[name], self._readers.get(source)
        if not other or reader.source != source:
            return
        reader.failed = (reader.failed & self._readers.keys()) | {source}
        if len(reader.failed) == 1:
            self._move(other, None)
        else:
            self._move(reader, None)

    def advance(self, now: float) -> dict[str, str]:
        """Return the new source of each reader whose source has changed."""
        for name in [*self._chain_of]:
            if now > self._readers[name].heard + _SILENT_SECONDS:
                self._move(self._readers[name], None)
                self._silent.add(name)
        for chain in list(self._chains()):
            chain.readers.sort(key=lambda reader: reader.slices < self._count)
            self._demote_slow_reader(chain, now)
            self._check_first_reader(chain, now)
        sources = dict.fromkeys(self._readers.keys() - self._silent, DIRECT)
        for chain in self._chains():
            sources |= self._sources(chain)
        changes = {}
        for name, source in sources.items():
            reader = self._readers[name]
            if source != reader.source and reader.slices < self._count:
                changes[name] = reader.source = source
                reader.moved = now
                self._mark(reader, now)
        return changes

    def _chains(self) -> Iterator[_Chain]:
        chain: _Chain | None
        for chain in self._regions:
            while chain:
                yield chain
                chain = chain.side

    def _move(self, reader: _Reader, chain: _Chain | None) -> None:
        if old := self._chain_of.pop(reader.name, None):
            old.readers.remove(reader)
            old.trial = None if old.trial and reader in old.trial else old.trial
        if chain:
            self._chain_of[reader.name] = chain
            chain.readers.append(reader)

    def _sources(self, chain: _Chain) -> dict[str, str]:
        above = chain.above
        while above and not above.readers:
            above = above.above
        source, sources = above.readers[-1].name if above else DIRECT, dict[str, str]()
        for reader in chain.readers:
            if reader.slices < self._count:
                sources[reader.name] = DIRECT if chain.is_direct and not sources else source
            source = reader.name
        return sources | ({chain.trial[1].name: DIRECT} if chain.trial else {})

    def _mark(self, reader: _Reader, now: float) -> None:
        source = self._readers.get(reader.source or DIRECT)
        reader.mark = now, reader.slices, source.slices if source else 0

    def _is_behind(self, reader: _Reader) -> bool:
        source = self._readers.get(reader.source or DIRECT)
        return source is not None and source.slices - reader.slices >= _FEWEST_SLICES

    def _demote_slow_reader(self, chain: _Chain, now: float) -> None:
        for index, reader in enumerate(chain.readers):
            source = self._readers.get(reader.source or DIRECT)
            if not source or source.slices <= reader.slices:
                reader.moved = now
            elif now > reader.moved + _STALLED_SECONDS:
                self.fail(reader.name, source.name)
                return
            since, own, its = reader.mark
            if not source or now < since + _WINDOW_SECONDS or reader.slices == self._count:
                continue
            self._mark(reader, now)
            is_comparable = index and source is chain.readers[index - 1]
            is_slower = reader.slices - own < _LAGGING_SHARE * (source.slices - its)
            if is_comparable and is_slower and self._is_behind(reader):
                self._lagging[source.name] += 1
                # If a second one lags too, the source is slow to send, or the rest are far away.
                is_rest = self._lagging[source.name] > 1
                for each in chain.readers[index : None if is_rest else index + 1]:
                    self._move(each, chain.aside())
                for each in chain.readers[index:]:
                    self._mark(each, now)  # it has been waiting for the laggard
                return

    def _check_first_reader(self, chain: _Chain, now: float) -> None:
        busy = [reader for reader in chain.readers if reader.slices < self._count]
        if chain.trial:
            if now >= chain.trial_at:
                self._end_trial(chain, now)
        elif not busy or (len(busy) == 1 and not self._is_behind(busy[0])):
            chain.trial_at = 0.0
        elif not chain.trial_at:
            chain.trial_at, chain.before = now + _FIRST_TRIAL_SECONDS, (now, busy[0].slices)
        elif now >= chain.trial_at:
            first, others = busy[0], busy[1:] or busy
            other = others[chain.trials % len(others)]
            chain.trial, chain.trials = (first, other, first.slices, other.slices), chain.trials + 1
            chain.trial_at = now + _TRIAL_SECONDS

    def _end_trial(self, chain: _Chain, now: float) -> None:
        assert chain.trial
        (first, other, its, own), chain.trial = chain.trial, None
        (since, earlier), gain = chain.before, other.slices - own
        # The trial alone would not do, as two streams may share a link very unevenly.
        usual = (its - earlier) * _TRIAL_SECONDS / (now - _TRIAL_SECONDS - since)
        usual = max(usual, 0 if other is first else first.slices - its)
        if gain >= _FEWEST_SLICES and gain > _TRIAL_GAP * usual and first.slices < self._count:
            if other is not first:
                self._move(first, chain.aside())
            chain.findings, chain.trial_at = chain.findings + 1, 0.0
            chain.is_direct = chain.findings > 1 or other is first
        else:
            chain.trial_at, chain.before = now + chain.pause, (now, first.slices)
            chain.pause = min(2 * chain.pause, _BETWEEN_TRIALS_SECONDS[1])
