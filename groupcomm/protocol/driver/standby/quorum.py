"""Counts the members' votes for a driver's term and verdicts, in a group with standbys.

A majority is more than half of the newest confirmed view. One dead member is left out of the count,
if its death was known before the vote began. Leaving out two, or one whose death is learnt later,
would let two drivers count majorities with no member in common. So would treating a closed
connection as a death, since a firewall may reset connections on both sides.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.outbox import GroupOutbox
from groupcomm.protocol.driver.group.roster import Roster, Task
from groupcomm.protocol.driver.standby.store_copies import StoreCopies


def is_majority(answered: int, voters: int, dead: int) -> bool:
    """Whether `answered` votes are a majority, when `dead` of the voters are known to be dead."""
    return 2 * answered > voters - min(dead, 1)


@dataclass
class Quorum:
    """One driver's term in one group, and the vote in progress.

    The driver is a candidate until its takeover is complete. A group with a `parent` needs the
    votes of all members that are not `excused`, in place of a majority. The parent decides who is
    excused.
    """

    roster: Roster
    outbox: GroupOutbox
    parent: str = ""
    term: m.Term = field(default_factory=m.Term)
    is_leading: bool = False
    offer: m.Offer | None = None
    promises: dict[str, m.Offer | None] = field(default_factory=dict)  # with what each accepted
    accepted: set[str] = field(default_factory=set)
    excused: set[str] = field(default_factory=set)  # members left out of every count
    shortage: str = ""
    changed: bool = True  # the votes must be counted again
    notices: dict[str, m.Dismissed] = field(default_factory=dict)  # deferred, by session
    store: StoreCopies = field(init=False)
    _question: int = 0
    _dead_when_asked: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.store = StoreCopies(self.roster, self.outbox)

    @property
    def may_decide(self) -> bool:
        """Whether the driver may make a new verdict now."""
        return self.is_leading and not (self.offer or self.shortage)

    def claim(self, term: m.Term) -> None:
        """Ask the members to follow a new term."""
        self.term, self.promises, self._dead_when_asked = term, {}, self._dead()
        self.outbox.send(self.roster.members.values(), m.Claim(term))

    def propose(self, verdict: m.Verdict) -> None:
        """Offer the verdict to all the members, also to those that it removes."""
        self._question += 1
        self.offer = m.Offer(self.term, self._question, verdict)
        self.accepted, self._dead_when_asked = set(), self._dead()
        self.outbox.send(self.roster.members.values(), self.offer)

    def hear_accept(self, task: Task, accept: m.Accept) -> None:
        """Count a member's answer to the offer."""
        if self.offer and accept == m.Accept(self.term, self._question):
            self.accepted.add(task.name)
            self.changed = True

    def has_majority(self, answers: Collection[str]) -> bool:
        """Whether these members' votes decide the vote in progress."""
        return self._suffice(answers, self._dead_when_asked)

    def could_have_majority(self, answers: Collection[str]) -> bool:
        """Whether these members' votes would decide a new vote, given the deaths known by now."""
        return self._suffice(answers, self._dead())

    def missing(self, answers: Collection[str]) -> list[str]:
        """Return the members that count, and are not among these."""
        absent = (name for name in self.roster.members if name not in answers)
        return [name for name in absent if name not in self.excused]

    def release_notices(self) -> None:
        """Send the deferred dismissals, as those tasks' votes are no longer needed."""
        for session, notice in self.notices.items():
            self.outbox.send_to_sessions([session], notice)
        self.notices = {}

    def _suffice(self, answers: Collection[str], dead: frozenset[str]) -> bool:
        answered, missing = len(self.roster.members.keys() & answers), self.missing(answers)
        if self.parent:
            # A member that is being evicted for silence cannot vote on its own eviction.
            is_most = self.offer and is_majority(answered, answered + len(missing), 0)
            evicted = (
                {gone.task for gone in self.offer.verdict.left} if self.offer and is_most else ()
            )
            return bool(answered) and dead.union(evicted).issuperset(missing)
        return is_majority(answered, answered + len(missing), len(dead.intersection(missing)))

    def _dead(self) -> frozenset[str]:
        return frozenset(name for name, task in self.roster.members.items() if task.is_dead)


def offer_to_repeat(promises: Mapping[str, m.Offer | None], epoch: int) -> m.Verdict | None:
    """Return the verdict that an earlier driver may have confirmed for the epoch after this."""
    offers = [each for each in promises.values() if each and each.verdict.epoch == epoch + 1]
    return max(offers, key=lambda offer: offer.term).verdict if offers else None
