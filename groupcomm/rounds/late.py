"""Replies that came after their round, kept in case a later round of that name asks for them."""

from collections.abc import Collection

from groupcomm.rounds.tally import Body, Reply

_TICKETS = 4096
_KEPT_A_SITE = 4

# A round's name, and which of the round's requests it is: each asks something else.
Question = tuple[str, int]


class LateReplies:
    """A reply's age is the number of rounds of its name that have begun since its own."""

    def __init__(self) -> None:
        self._rounds_begun: dict[str, int] = {}
        self._question: Question = ("", 0)
        self._asked: dict[int, tuple[Question, int]] = {}  # with the round's number, by ticket
        self._kept: dict[str, dict[Question, tuple[int, Body]]] = {}  # by site

    def begin_round(self, name: str) -> None:
        self._question = name, 0
        self._rounds_begun[name] = self._rounds_begun.pop(name, 0) + 1
        if len(self._rounds_begun) > _TICKETS:
            del self._rounds_begun[next(iter(self._rounds_begun))]

    def issue(self, ticket: int) -> None:
        name, asked = self._question
        self._question = name, asked + 1
        self._asked[ticket] = self._question, self._rounds_begun[name]
        self._asked.pop(ticket - _TICKETS, None)

    def void(self, ticket: int) -> None:
        self._asked.pop(ticket, None)

    def keep(self, site: str, ticket: int, body: Body) -> None:
        if ticket not in self._asked:
            return
        question, number = self._asked[ticket]
        kept, new = self._kept.setdefault(site, {}), (number, body)
        kept[question] = max(kept.pop(question, new), new, key=lambda pair: pair[0])
        if len(kept) > _KEPT_A_SITE:
            del kept[next(iter(kept))]

    def supersede(self, site: str) -> None:
        self._kept.get(site, {}).pop(self._question, None)

    def forget(self, site: str) -> None:
        self._kept.pop(site, None)

    def take(self, max_age: int, sites: Collection[str]) -> Reply | None:
        question = self._question
        for site, kept in self._kept.items():
            if site in sites and question in kept:
                number, body = kept[question]
                if 0 < (age := self._rounds_begun[question[0]] - number) <= max_age:
                    del kept[question]
                    return Reply(site, body, age)
        return None
