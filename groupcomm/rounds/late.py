"""Replies that came after their round, kept in case a later round of that name asks for them."""

from collections.abc import Collection

from groupcomm.rounds.tally import Body, Reply

_TICKETS = 4096
_NAMES_A_SITE = 4


class LateReplies:
    """A reply's age is the number of rounds of its name that have begun since its own."""

    def __init__(self) -> None:
        self._rounds_begun: dict[str, int] = {}
        self._round_of: dict[int, tuple[str, int]] = {}
        self._kept: dict[str, dict[str, tuple[int, Body]]] = {}  # by site, then by name

    def begin_round(self, name: str) -> None:
        self._rounds_begun[name] = self._rounds_begun.pop(name, 0) + 1
        if len(self._rounds_begun) > _TICKETS:
            del self._rounds_begun[next(iter(self._rounds_begun))]

    def issue(self, ticket: int, name: str) -> None:
        self._round_of[ticket] = name, self._rounds_begun[name]
        self._round_of.pop(ticket - _TICKETS, None)

    def void(self, ticket: int) -> None:
        self._round_of.pop(ticket, None)

    def keep(self, site: str, ticket: int, body: Body) -> None:
        if ticket not in self._round_of:
            return
        name, serial = self._round_of[ticket]
        kept = self._kept.setdefault(site, {})
        kept[name] = max(kept.pop(name, (serial, body)), (serial, body), key=lambda pair: pair[0])
        if len(kept) > _NAMES_A_SITE:
            del kept[next(iter(kept))]

    def supersede(self, site: str, name: str) -> None:
        self._kept.get(site, {}).pop(name, None)

    def forget(self, site: str) -> None:
        self._kept.pop(site, None)

    def take(self, name: str, max_age: int, sites: Collection[str]) -> Reply | None:
        for site, kept in self._kept.items():
            if site in sites and name in kept:
                serial, body = kept[name]
                if 0 < (age := self._rounds_begun[name] - serial) <= max_age:
                    del kept[name]
                    return Reply(site, body, age)
        return None
