"""Decides which task to evict when a link between two live tasks keeps failing."""

from collections import Counter
from collections.abc import Collection, Mapping

from groupcomm.config.names import listing
from groupcomm.protocol.messages import Report, Stall

TaskPair = frozenset[str]
_MOST_STALLS = 5  # of one link in one call; each retry tries other routes and waits longer


def broken_links(reports: Mapping[str, Report]) -> set[TaskPair]:
    """Return the links that failed although both of their ends are alive."""
    return {
        frozenset((task, peer))
        for task, report in reports.items()
        for peer in report.broken
        if peer in reports
    }


class LinkRetries:
    """Retries a broken link once and a stalled link several times, and then evicts one end."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._retried: set[TaskPair] = set()
        self._stalled_at: dict[TaskPair, list[float]] = {}
        self._stalls: set[Stall] = set()

    def forget(self) -> None:
        """Clear the history of failures, as when a call has completed."""
        self._retried, self._stalled_at, self._stalls = set(), {}, set()

    def choose_eviction(
        self,
        broken: set[TaskPair],
        stalls: Collection[Stall],
        ranks: Mapping[str, int],
        now: float,
        relayed: Collection[TaskPair] = (),
    ) -> tuple[str, str] | None:
        """Return the task to evict and the reason, or None to try again.

        Of the ends of the links that have failed, the choice is the one with the most paths that
        are broken, silent or `relayed`, and among equals the one with the highest rank.
        """
        stalled = {link for stall in stalls if (link := frozenset(stall.ends)) <= ranks.keys()}
        self._stalls.update(stalls)
        for link in stalled:
            self._stalled_at.setdefault(link, []).append(now)
        failed = {
            link for link in stalled if self._has_run_out_of_retries(link, link in broken, now)
        }
        retried = {link for link in self._retried if link <= ranks.keys()}
        broken = broken - stalled  # a relay breaks a link when one of its legs stalls
        self._retried = broken | retried if broken or stalled else set()
        if broken and retried:
            failed |= self._retried
        if not failed:
            return None
        paths = {*failed, *relayed}
        paths |= {frozenset(pair) for stall in self._stalls for pair in (stall.ends, stall.path)}
        ends = Counter(task for path in paths if path <= ranks.keys() for task in path)
        task = max(set[str]().union(*failed), key=lambda end: (ends[end], ranks[end]))
        self._retried = {link for link in self._retried if task not in link}
        return task, self._reason(task, {link for link in failed if task in link})

    def _has_run_out_of_retries(self, link: TaskPair, is_broken: bool, now: float) -> bool:
        times = self._stalled_at[link]
        if len(times) >= _MOST_STALLS:
            return now >= times[0] + self._patience
        return is_broken and now >= times[0] + 2 * self._patience

    def _reason(self, task: str, links: set[TaskPair]) -> str:
        peers = sorted(peer for link in links for peer in link - {task})
        count = max(len(self._stalled_at.get(link, ())) for link in links)
        reason = (
            f"its link with {listing(peers)} failed {f'{count} times' if count > 2 else 'twice'}"
        )
        own = (stall for stall in self._stalls if task in stall.path or task in stall.ends)
        legs = sorted({stall.place for stall in own})
        return reason + f"; packets were lost on {listing(legs)}" * bool(legs)
