"""Checks the replies to one request, and combines those that count into a `Result`.

A reply counts if it is finite and has the right shape: that of `like`, or else the one that most
replies have. Where that is in doubt, no reply counts.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from groupcomm.collectives.failures import shorten
from groupcomm.config.names import natural_key
from groupcomm.errors import ArgumentError
from groupcomm.rounds.aggregators import Aggregator, is_finite, make_aggregator, shape_of
from groupcomm.rounds.plan import RoundPlan
from groupcomm.values.serialization import SerializedValue


@dataclass(frozen=True)
class Result:
    """The outcome of a round. Each target is in `contributors`, or in `missing` with the reason."""

    value: Any
    weight: float = 0.0  # of all the contributors
    contributors: tuple[str, ...] = ()
    missing: dict[str, str] = field(default_factory=dict)
    ages: dict[str, int] = field(default_factory=dict)  # 0, or how many rounds late a reply was
    metrics: dict[str, Any] = field(default_factory=dict, compare=False)  # of those that gave any
    times: dict[str, float] = field(default_factory=dict, compare=False)  # seconds to each reply
    duration: float = field(default=0.0, compare=False)


class Body(Protocol):
    """A reply's content, which may be in memory or in a file."""

    def open(self) -> Any:
        """Return the reply's weight, its value, and its metrics if it has any."""

    def discard(self) -> None:
        """Free whatever holds the reply."""


class Reply(NamedTuple):
    """One site's reply. `age` is how many rounds late it is, and `seconds` how long it took."""

    site: str
    body: Body
    age: int = 0
    seconds: float = 0.0


class _Entry(NamedTuple):
    """What is remembered of a reply that was accepted."""

    shape: str
    weight: float
    age: int
    seconds: float
    metrics: Any


class _Rejected(Exception):
    """Raised, with the reason, to leave a reply out of the result."""


class Aggregation:
    """The replies to one request so far.

    The right shape may be known only at the end, so each shape has an aggregator of its own. A late
    reply is held back until then too, in case a fresh one comes from the same site.
    """

    def __init__(self, plan: RoundPlan, request: Any) -> None:
        self._plan = plan
        self._required = None if plan.like is None else shape_of(plan.like)
        self._preferred = ""
        with contextlib.suppress(ArgumentError, OverflowError):
            self._preferred = shape_of(request)
        self._entries: dict[str, _Entry] = {}
        self._counts: Counter[str] = Counter()
        self._aggregators: dict[str, Aggregator] = {}
        self._late_bodies: dict[str, Body] = {}  # late, and used only if no fresh reply comes
        self.missing: dict[str, str] = {}

    @property
    def count(self) -> int:
        """How many replies would count if the round ended now."""
        return 0 if (right := self._right_shape()) is None else self._counts[right]

    @property
    def most_alike(self) -> int:
        """How many replies have the most common shape."""
        return max(self._counts.values(), default=0)

    @property
    def late_count(self) -> int:
        """How many sites have so far given only a late reply."""
        return len(self._late_bodies)

    def lose(self, site: str, reason: str) -> None:
        """Record why a site gives no reply, and drop any late one of its."""
        self._drop_late_reply(site)
        self.missing[site] = reason

    def take(self, reply: Reply) -> None:
        """Accept a reply, or record why it was rejected."""
        site, body, age, _ = reply
        try:
            if site in self.missing or (site in self._entries and self._entries[site].age <= age):
                raise _Rejected("something newer has come from it")
            entry, value = self._inspect(reply)
        except _Rejected as rejected:
            if not age:
                self.lose(site, str(rejected))
            body.discard()
            return
        self._drop_late_reply(site)
        self._entries[site] = entry
        self._counts[entry.shape] += 1
        if age:
            self._late_bodies[site] = body
        else:
            self._aggregate(site, value)
            body.discard()

    def result(self) -> Result:
        """Return the aggregate of the replies that have the right shape."""
        right, entries = self._right_shape(), {}
        for site, entry in sorted(self._entries.items(), key=lambda item: natural_key(item[0])):
            if right is None:
                self.missing[site] = (
                    f"the replies differ in shape, and its has {shorten(entry.shape, 0)}: "
                    "give `like` to say which is right"
                )
                continue
            if entry.shape != right:
                self.missing[site] = _wrong_shape(entry.shape, right)
                continue
            entries[site] = entry
            if site in self._late_bodies:
                self._aggregate(site, self._late_bodies[site].open()[1])
        nothing: Any = {} if self._plan.op is None else None
        return Result(
            self._aggregators[right].result() if right is not None else nothing,
            math.fsum(entry.weight for entry in entries.values()),
            tuple(entries),
            {site: reason for site, reason in self.missing.items() if site not in entries},
            {site: entry.age for site, entry in entries.items()},
            {site: entry.metrics for site, entry in entries.items() if entry.metrics is not None},
            {site: entry.seconds for site, entry in entries.items()},
        )

    def close(self) -> None:
        """Free the late replies that are still held."""
        for body in self._late_bodies.values():
            body.discard()

    def _right_shape(self) -> str | None:
        """Return None if there is no reply, or a tie, or if most replies outvote the request."""
        counts = +self._counts
        common = [shape for shape, count in counts.items() if count == self.most_alike]
        if self._preferred in common:
            return self._preferred
        is_outvoted = self._preferred in counts and self._preferred != shape_of(None)
        return common[0] if len(common) == 1 and not is_outvoted else None

    def _drop_late_reply(self, site: str) -> None:
        if site in self._late_bodies:
            self._late_bodies.pop(site).discard()
            self._counts[self._entries.pop(site).shape] -= 1

    def _inspect(self, reply: Reply) -> tuple[_Entry, Any]:
        op = self._plan.op
        try:
            weight, value, *extra = reply.body.open()
            metrics = SerializedValue(extra[0]).copy() if extra else None  # apart from the body
            shape = shape_of(value) if isinstance(op, str) or self._required else ""
            weight, finite = check_weight(weight), op is None or is_finite(value)
        except ArgumentError as error:
            raise _Rejected(
                f"its reply cannot be aggregated (op=None takes any): {error}"
            ) from error
        except Exception as error:
            raise _Rejected(f"its reply cannot be read: {error!r}") from error
        if self._required and shape != self._required:
            raise _Rejected(_wrong_shape(shape, self._required))
        if not finite:
            raise _Rejected("its reply has non-finite values (NaN or infinity)")
        return _Entry(shape, weight, reply.age, reply.seconds, metrics), value

    def _aggregate(self, site: str, value: Any) -> None:
        shape, weight, *_ = self._entries[site]
        if shape not in self._aggregators:
            self._aggregators[shape] = make_aggregator(self._plan.op, self._plan.trim)
        self._aggregators[shape].add(site, value, weight)


def check_weight(weight: Any) -> float:
    """Return a reply's weight as a float, or raise `ArgumentError`."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(weight) and weight >= 0:
            return float(weight)
    raise ArgumentError(f"weight must be a finite number from 0 up, not {weight!r:.200}")


def _wrong_shape(shape: str, right: str) -> str:
    agreed = next((i for i, (a, b) in enumerate(zip(shape, right, strict=False)) if a != b), 0)
    start = max(0, agreed - 60)
    return f"its reply has the wrong shape: {shorten(shape, start)}, not {shorten(right, start)}"
