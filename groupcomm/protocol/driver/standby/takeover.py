"""How a driver comes to lead a group whose tasks have a list of drivers, and confirms verdicts.

1. It claims a term once a majority seeks a driver, so one task's bad link deposes nobody.
2. When a majority follows that term, it offers again whatever an earlier driver may have confirmed.
3. It applies a verdict once a majority of the previous view has accepted it.
4. It dismisses those that are out once a majority of the new view has applied that verdict.
"""

from collections.abc import Callable, Collection

from groupcomm.config.names import listing
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.driver.standby import quorum as counting
from groupcomm.protocol.driver.standby.presences import Presences
from groupcomm.protocol.messages import REDIAL_SECONDS
from groupcomm.protocol.task_state import Dismissal, LinkState

BY_OPERATOR = "`groupcomm evict` removed it"
_RELAY_SECONDS = 1.0  # for a member that a standby has long missed to find a relay to it


class Takeover:
    """Advances one group's `Quorum`. `on_lead` is called when the driver has taken it over."""

    def __init__(
        self,
        state: GroupState,
        presences: Presences,
        new_term: Callable[[], m.Term],
        on_lead: Callable[[], None],
    ) -> None:
        assert state.membership.quorum
        self.state, self.presences, self.quorum = state, presences, state.membership.quorum
        self._group, self._members = state.membership, state.roster.members
        self._new_term, self._on_lead = new_term, on_lead
        self._absent_since: dict[str, float] = {}

    def attach(self, tasks: Collection[Task]) -> None:
        """Match members that were rebuilt from a `Memory` with their connections to this driver."""
        for task in tasks:
            if connection := self.presences.find(task.member):
                task.update_from(connection.hello)
                if connection.is_of(task.member, self._group.view.group_id):
                    task.link, task.is_dead = connection.link, connection.is_out
                    self.state.roster.bind(task, connection.session)
                    # It may end before it answers this driver, and launchers ask whether it got in.
                    if connection.hello.epoch == self._group.view.epoch:
                        task.acknowledged = self._group.view.version
                else:
                    task.link, task.is_dead = LinkState.CLOSED, True  # it rejoined as a new task
            if task.member in self.presences.evicted:
                self.excuse(task, self.presences.evicted[task.member])

    def excuse(self, task: Task, reason: str) -> None:
        """Evict an absent member and leave it out of the count, as an operator knows it is gone."""
        self.presences.evicted[task.member] = reason
        self.quorum.excused.add(task.name)
        task.by_operator, self.quorum.changed = reason == BY_OPERATOR, True
        if not task.dismissal:
            self._group.dismiss(task, Dismissal.EVICTED, reason)

    def advance(self, parent: GroupState | None, now: float) -> None:
        """Act on the answers so far."""
        quorum = self.quorum
        # A disconnected task needs no deferred dismissal: it gets a new one if it reconnects.
        quorum.notices = {s: each for s, each in quorum.notices.items() if s in self.presences.up}
        if quorum.parent and not quorum.may_decide:
            self._follow(parent, now)
        if not (quorum.changed and self._members):
            return
        quorum.changed = False
        if not quorum.term.number:
            if not self._is_led_elsewhere() and quorum.could_have_majority(self._present()):
                quorum.claim(self._new_term())
        elif quorum.offer:
            self._count_accepts(quorum.offer.verdict, now)
        elif not quorum.is_leading:
            self._count_promises(now)
        self._note_shortage(now)
        if quorum.is_leading:
            quorum.store.find_keepers()
        if quorum.notices and self._is_applied():
            quorum.release_notices()

    def _present(self) -> set[str]:
        present = {name for name, task in self._members.items() if task.link is LinkState.UP}
        if self.quorum.term.number:
            return present
        connections = (self.presences.up.get(self._members[name].session) for name in present)
        # A newcomer that missed its welcome is a member, but does not know to seek a driver.
        return {
            c.hello.task for c in connections if c and (c.presence.seeks or not c.hello.group_id)
        }

    def _is_led_elsewhere(self) -> bool:
        """Whether some member follows a later term than those that seek a driver know of."""
        group_id = self._group.view.group_id
        presences = [
            c.presence for c in self.presences.members.values() if c.hello.group_id == group_id
        ]
        lowest = min((each.term for each in presences if each.seeks), default=None)
        return lowest is None or any(each.term > lowest and not each.seeks for each in presences)

    def _count_promises(self, now: float) -> None:
        quorum = self.quorum
        if quorum.has_majority(quorum.promises):
            if verdict := counting.offer_to_repeat(quorum.promises, self._group.view.epoch):
                quorum.propose(verdict)
            else:
                self._lead(now)
        elif quorum.could_have_majority(quorum.promises):
            quorum.claim(self._new_term())

    def _count_accepts(self, verdict: m.Verdict, now: float) -> None:
        quorum = self.quorum
        if quorum.has_majority(quorum.accepted):
            self._confirm(verdict, now)
        elif quorum.could_have_majority(quorum.accepted):
            quorum.propose(verdict)

    def _confirm(self, verdict: m.Verdict, now: float) -> None:
        quorum, group = self.quorum, self._group
        quorum.offer = None
        quorum.release_notices()  # those that accepted had applied the verdict before this one
        group.apply(verdict)
        for departure in verdict.left:
            quorum.excused.discard(departure.task)
            quorum.promises.pop(departure.task, None)
        joined = [self._members[member.name] for member in verdict.joined]
        quorum.promises |= {task.name: None for task in joined if task.session}
        unknown = [task for task in joined if not task.session]
        self.attach(unknown)
        group.outbox.send(unknown, m.Claim(quorum.term))
        for task in unknown:
            if task.name in group.roster.queue and not task.dismissal:
                group.dismiss(task, Dismissal.EVICTED, "a new task took over its name", failed=True)
        if not quorum.is_leading:
            self._lead(now)
        elif not all(task.reachable for task in self._members.values()):
            group.start_repair()

    def _lead(self, now: float) -> None:
        self.quorum.is_leading = True
        self._group.outbox.log("warning", "took over", version=self._group.view.version)
        self._give_grace(now)
        if not self.quorum.parent:
            self._on_lead()

    def _give_grace(self, now: float) -> None:
        """Give absent members time to reconnect, as they may be only just behind the majority."""
        group = self._group
        absent = [task for task in self._members.values() if not task.reachable]
        last_redial = self.presences.last_arrival + REDIAL_SECONDS
        # A closed connection usually means a death, but not while others are dialling again.
        may_redial = now < last_redial and not self.quorum.parent
        alive = (task for task in absent if not (task.dismissal or task.is_dead))
        silent = [task for task in alive if may_redial or not task.has_closed]
        until = max(now + _RELAY_SECONDS, last_redial)
        if not all(task.session for task in silent):  # nothing is known of these
            until = now + group.heartbeat_timeout + REDIAL_SECONDS
        group.outage.absent = set()
        group.outage.extend_grace((task.name for task in silent), until)
        if len(silent) < len(absent):
            group.start_repair()

    def _note_shortage(self, now: float) -> None:
        quorum, present = self.quorum, self._present()
        before, quorum.shortage = quorum.shortage, ""
        if not quorum.could_have_majority(present):
            absent = [n for n in quorum.missing(present) if self._members[n].link != LinkState.UP]
            quorum.shortage = self._explain(len(present), absent)
        if quorum.is_leading and before and not quorum.shortage:
            self._give_grace(now)
        is_news = quorum.is_leading and quorum.shortage and not (before or quorum.parent)
        if is_news and not self.state.roster.all_gone():
            self._group.outbox.log("warning", "no majority", reason=quorum.shortage)

    def _explain(self, present: int, absent: list[str]) -> str:
        if self.quorum.parent:
            return f"it is not yet known whether group {self.quorum.parent!r} has a majority"
        count = f"{present} of the {len(self._members)} members are no majority"
        if not absent:
            return f"{count}, and the others follow another driver"
        return (
            f"{count}, and {listing(absent)} cannot be reached: if they are gone for good, and "
            "the job has not gone on with them elsewhere, `groupcomm evict` them"
        )

    def _is_applied(self) -> bool:
        version = self._group.view.version
        applied = sum(task.acknowledged == version for task in self._members.values())
        return 2 * applied > len(self._members)

    def _follow(self, parent: GroupState | None, now: float) -> None:
        """Stop counting the members that are lost to the parent group, or have left this one."""
        quorum, above = self.quorum, parent and parent.membership.quorum
        quorum.changed, quorum.excused = True, {member.name for member in self.presences.evicted}
        if not (parent and above and above.is_leading):
            return
        patience = self._group.heartbeat_timeout + REDIAL_SECONDS
        for name, task in self._members.items():
            if task.link is LinkState.UP:
                self._absent_since.pop(name, None)
            is_overdue = now >= self._absent_since.setdefault(name, now) + patience
            process = parent.roster.members.get(name)
            if process is None or (is_overdue and process.reachable and above.may_decide):
                quorum.excused.add(name)
