"""Decides when a round ends. The sockets and the clock are behind `Exchange`.

- A round ends as soon as every target has replied or is out.
- Once `min_responses` have replied, the rest get the grace period.
- Once that many no longer can, the rest get a short while, so that the error has their replies.
- The timeout overrides all of these.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from groupcomm.config.names import listing
from groupcomm.errors import ArgumentError, RoundAborted, TooFewReplies
from groupcomm.log import WarningSchedule, log
from groupcomm.rounds.aggregation import Aggregation, Reply, Result
from groupcomm.rounds.messages import RequestHeader
from groupcomm.rounds.plan import RoundPlan, make_plan

HOPELESS_SECONDS = 2.0
_POLL_SECONDS = 0.05
_SHOWN_REASONS = 4


class Loss(NamedTuple):
    """The news that a site will not reply. With `aborts`, the site has called the round off."""

    site: str
    reason: str
    aborts: bool = False


class ZeroWeight(TooFewReplies):
    """Every reply had weight 0, so there is no mean. The result's value is all zeros."""


class Exchange(Protocol):
    """The I/O that a round needs. `CoordinatorSession` provides it, and tests simulate it."""

    def now(self) -> float:
        """Return the time on a monotonic clock."""

    def sites(self) -> tuple[str, ...]:
        """Return the names of the current sites, in natural order."""

    def send(self, values: Mapping[str, Any], header: RequestHeader, deadline: float) -> None:
        """Start a request, by queuing it for each target, with that target's value."""

    def push(self, value: Any, plan: RoundPlan, header: RequestHeader, *, to_all: bool) -> None:
        """Start a request that wants no reply. With `to_all`, sites that join may get it too."""

    def next(self, until: float, max_age: int) -> Reply | Loss | None:
        """Wait for the next reply or loss, or return None at `until`. Raises on an abort."""

    def why_silent(self, site: str) -> str:
        """Return a clause that says why the site has not replied, if that is known."""

    def finish(self, abort: str | None, *, accept_late: bool) -> None:
        """End the request. `abort` is the reason, if it was called off."""


class Round:
    """One round, as the function of its kind sees it. `settings` has `round`'s arguments."""

    def __init__(
        self,
        exchange: Exchange,
        name: str,
        value: Any,
        settings: RoundPlan,
        limit: float = math.inf,
    ) -> None:
        self.name, self.value, self.settings = name, value, settings
        self._exchange = exchange
        self._everyone: tuple[str, ...] | None = None  # as `targets` last gave them
        self._deadline = exchange.now() + min(settings.timeout, limit)

    @property
    def targets(self) -> tuple[str, ...]:
        """The sites that were named, or else all current ones."""
        named = self.settings.targets
        self._everyone = self._exchange.sites() if named is None else named
        return self._everyone

    @property
    def remaining(self) -> float:
        """Seconds until the round's timeout."""
        return max(0.0, self._deadline - self._exchange.now())

    def ask(self, targets: Iterable[str], value: Any, **settings: Any) -> Result:
        """Send the value to the targets, and return the aggregate of their replies.

        `settings` override the round's own. Raises `TooFewReplies` or `RoundAborted`.
        """
        if unknown := settings.keys() - vars(self.settings).keys():
            raise ArgumentError(f"a round has no setting {listing(sorted(unknown))}")
        inherited = vars(self.settings) | {"values": None}
        plan = make_plan(inherited | settings | {"targets": targets}, {}, None)
        exchange, pending = self._exchange, dict.fromkeys(plan.targets or ())
        if plan.min_responses is None:
            plan = replace(plan, min_responses=max(1, len(pending)))
        deadline = min(self._deadline, exchange.now() + plan.timeout)
        built_in = plan.op if isinstance(plan.op, str | None) else "custom"
        wants_reply = bool(plan.min_responses or plan.grace)
        header = RequestHeader(
            self.name,
            plan.function,
            wants_reply,
            plan.kind,
            built_in,
            None if plan.trim is None else float(plan.trim),
            bool(plan.transform),
            bool(plan.retain),
        )
        if plan.retain and wants_reply:
            raise ArgumentError("retain is for a push: give min_responses=0, and no grace")
        if plan.retain and plan.values is not None:
            raise ArgumentError("retain keeps one value for all sites, and so takes no values")
        started = exchange.now()
        if not wants_reply:
            to_all = self.settings.targets is None and targets is self._everyone
            exchange.push(value, replace(plan, timeout=deadline - started), header, to_all=to_all)
            return Aggregation(plan, None).result()
        values = {site: (plan.values or {}).get(site, value) for site in pending}
        aggregation, abort = Aggregation(plan, next(iter(values.values()), value)), None
        try:
            exchange.send(values, header, deadline)
            self._collect(pending, aggregation, plan, deadline)
            result = replace(aggregation.result(), duration=exchange.now() - started)
        except BaseException as error:
            abort = str(error.reason) if isinstance(error, RoundAborted) else repr(error)
            raise
        finally:
            aggregation.close()
            exchange.finish(abort, accept_late=bool(plan.max_age))
        require(self.name, result, plan.min_responses or 0)
        if plan.op == "mean" and result.contributors and not result.weight:
            raise ZeroWeight(f"round {self.name!r} has no mean: every weight is 0", result)
        return result

    def _collect(
        self, pending: dict[str, None], aggregation: Aggregation, plan: RoundPlan, deadline: float
    ) -> None:
        exchange, needed = self._exchange, plan.min_responses or 0
        started = since = exchange.now()
        warnings, phase = WarningSchedule(), "open"
        allowed = {
            "open": math.inf,
            "met": plan.grace,
            "hopeless": max(plan.grace, HOPELESS_SECONDS),
        }
        while pending:
            now, possible = (
                exchange.now(),
                aggregation.most_alike + len(pending) - aggregation.late_count,
            )
            if aggregation.count >= needed:
                standing = "met"
            else:
                standing = "hopeless" if possible < needed else "open"
            if standing != phase:
                phase, since = standing, now
            end = min(deadline, since + allowed[phase])
            event = exchange.next(min(end, now + _POLL_SECONDS), plan.max_age)
            if event:
                self._take(event, pending, aggregation)
            elif now + _POLL_SECONDS >= end:
                when = "the timeout" if end == deadline else "the round ended"
                for site in pending:
                    aggregation.missing[site] = f"no reply before {when}{exchange.why_silent(site)}"
                return
            elif warnings.is_due(now - started):
                late = listing(pending)
                log.warning(f"round {self.name!r} has waited {now - started:.0f} s for {late}")

    def _take(
        self, event: Reply | Loss, pending: dict[str, None], aggregation: Aggregation
    ) -> None:
        if isinstance(event, Reply):
            aggregation.take(event)
            if not event.age:
                pending.pop(event.site, None)
        elif event.aborts:
            message = f"{event.site} aborted round {self.name!r}: {event.reason}"
            raise RoundAborted(message, event.site, event.reason)
        elif event.site in pending:
            del pending[event.site]
            aggregation.lose(event.site, event.reason)


def require(name: str, result: Result, needed: int) -> Result:
    """Return the result, or raise `TooFewReplies` if it has fewer contributors than `needed`."""
    if len(result.contributors) >= needed:
        return result
    reasons = [f"{site}: {reason}" for site, reason in result.missing.items()]
    if len(reasons) > _SHOWN_REASONS:
        reasons[_SHOWN_REASONS:] = [f"and {len(reasons) - _SHOWN_REASONS} more"]
    raise TooFewReplies(
        f"round {name!r} got {len(result.contributors)} of the {needed} replies that it needs "
        f"({'; '.join(reasons) or 'it has no more sites to ask'})",
        result,
    )
