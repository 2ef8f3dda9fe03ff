"""Keeps replies that came after their round, in case a later round of that name accepts them."""

from collections.abc import Collection

from groupcomm.rounds.aggregation import Body, Reply

_REMEMBERED_REQUESTS = 4096
_KEPT_PER_SITE = 4

# A round's name, and a request's number within the round. A late reply can answer only a request
# with the same key, because each request of a round asks for something else.
RequestKey = tuple[str, int]


class LateReplies:
    """The newest late replies of each site.

    A reply's age is the number of rounds of its name that have begun since its own.
    """

    def __init__(self) -> None:
        self._rounds_begun: dict[str, int] = {}
        self._key: RequestKey = ("", 0)
        self._asked: dict[int, tuple[RequestKey, int, float]] = {}  # key, round and time sent
        self._kept: dict[str, dict[RequestKey, tuple[int, Body, float]]] = {}  # by site

    def begin_round(self, name: str) -> None:
        """Count a new round of this name."""
        self._key = name, 0
        self._rounds_begun[name] = self._rounds_begun.pop(name, 0) + 1
        if len(self._rounds_begun) > _REMEMBERED_REQUESTS:
            del self._rounds_begun[next(iter(self._rounds_begun))]

    def issue(self, request_id: int, now: float = 0.0) -> None:
        """Record a new request as the next one of the current round."""
        name, asked = self._key
        self._key = name, asked + 1
        self._asked[request_id] = self._key, self._rounds_begun[name], now
        if len(self._asked) > _REMEMBERED_REQUESTS:
            del self._asked[next(iter(self._asked))]

    def void(self, request_id: int) -> None:
        """Refuse late replies to a request that was aborted."""
        self._asked.pop(request_id, None)

    def keep(self, site: str, request_id: int, body: Body, now: float = 0.0) -> None:
        """Keep a late reply, unless the site has given a newer one to the same kind of request."""
        if request_id not in self._asked:
            return
        key, number, sent = self._asked[request_id]
        kept, new = self._kept.setdefault(site, {}), (number, body, now - sent)
        kept[key] = max(kept.pop(key, new), new, key=lambda pair: pair[0])
        if len(kept) > _KEPT_PER_SITE:
            del kept[next(iter(kept))]

    def supersede(self, site: str) -> None:
        """Drop a site's late reply to the current request, as a fresh one has come."""
        self._kept.get(site, {}).pop(self._key, None)

    def forget(self, site: str) -> None:
        """Drop the late replies of a site that has left."""
        self._kept.pop(site, None)

    def take(self, max_age: int, sites: Collection[str]) -> Reply | None:
        """Remove and return a late reply from one of these sites that is recent enough, if any."""
        key = self._key
        for site, kept in self._kept.items():
            if site in sites and key in kept:
                number, body, seconds = kept[key]
                if 0 < (age := self._rounds_begun[key[0]] - number) <= max_age:
                    del kept[key]
                    return Reply(site, body, age, seconds)
        return None
