"""Chooses which of several drivers a task follows, and votes on its verdicts.

A member changes drivers only for a higher term. While it has no driver with a majority, it *seeks*
one: it asks the first driver that answers to take over, and then one more at a time. A newcomer
joins at the driver that leads its group, or else at the first on the list, once it knows that no
other serves the group. Each task also passes every driver's revocations to the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from groupcomm.config.limits import REMEMBERED_TASKS
from groupcomm.config.names import listing
from groupcomm.protocol import messages as m
from groupcomm.protocol.messages import REDIAL_SECONDS
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.protocol.task.follower import Follower, Send
from groupcomm.protocol.task_state import Dismissal

_WIDEN_SECONDS = 1.0  # until one more driver is sought. It doubles with each claim that fails.
_EXPLAIN_SECONDS = 3.0
_REASON_CHARACTERS = 200  # so that all the departures fit in one message


class ListFollower(Follower):
    """The `Follower` of a task that has a list of drivers.

    With a `parent`, the task uses the same driver as that follower. `founds_at` is for a group that
    cannot exist twice, as a start gate rules that out: it is founded at that driver, or else at the
    first that answers. `is_local` says that all the drivers are on this host.
    """

    _CONSEQUENCE = "Calls go on while it looks for another"

    def __init__(
        self,
        state: CommitState,
        names: Sequence[str],
        send: Send,
        warn: Callable[[str], None],
        clock: Callable[[], float],
        parent: Follower | None = None,
        founds_at: int | None = None,
        is_local: bool = False,
    ) -> None:
        super().__init__(state, names, send, warn)
        self._clock, self._parent, self._founds_at = clock, parent, founds_at
        self.stays_until_dismissed, self._is_local = parent is None, is_local
        self._stored: dict[str, m.StoreEntry] = {}
        self._up: set[int] = set()
        self._absent: set[int] = set()
        self._services: dict[int, m.Service] = {}
        self._told: dict[int, m.Presence] = {}
        self._chosen: tuple[int, m.Term] | None = None  # by a newcomer
        self._may_found = self._is_claimed = self._is_out = self._has_explained = False
        self._heard = 0
        self._offer: m.Offer | None = None
        self._verdict: m.Verdict | None = None
        self._departed: dict[str, m.Departure] = {}
        self._forgotten_incarnation = 0
        self._sought: set[int] = set()
        self._started, self._widen = clock(), _WIDEN_SECONDS
        self._seeking_since: float | None = None
        self._widen_at = 0.0
        self._reason = f"no driver answers at {listing(names)}"

    def connected(self, index: int) -> None:
        self._up.add(index)
        self._absent.discard(index)
        self._told.pop(index, None)
        if index == self.current and (self.state.welcome or self._chosen):
            self._follow(index)
        self.tick()

    def disconnected(self, index: int, *, is_absent: bool = False) -> None:
        self._up.discard(index)
        self._services.pop(index, None)
        self._absent = self._absent | {index} if is_absent else self._absent - {index}
        if index == self.current:
            super().disconnected(index)
        self.tick()

    def receive(self, index: int, message: m.ToTask) -> bool:
        state = self.state
        is_current = index == self.current and state.connected
        if index not in self._up and isinstance(message, m.Service | m.Claim):
            return False  # sent before that driver disconnected
        if isinstance(message, m.Service):
            self._hear_service(index, message)
        elif self._is_out:
            return False
        elif isinstance(message, m.Claim):
            self._hear_claim(index, message.term)
        elif isinstance(message, m.Offer):
            self._hear_offer(index, message)
        elif isinstance(message, m.Revocations):
            return self._hear_revocations(message)
        elif isinstance(message, m.StoreEntry):
            self.keep(message)
        elif isinstance(message, m.Recall) and self._verdict:
            history = m.History(
                self._verdict, tuple(self._departed.values()), self._forgotten_incarnation
            )
            self._send(index, m.Memory(state.newest, history))
        elif is_current or (isinstance(message, m.Dismissed) and self._is_final(message)):
            self._pass_on(message)
            return True
        return False

    def send(self, message: m.ToDriver) -> None:
        if not isinstance(message, m.Hello):
            super().send(message)
        elif self.current in self._up:
            self._announce(self.current)

    def tick(self) -> None:
        dismissed = self._parent and self._parent.state.dismissed
        if dismissed and dismissed.kind == Dismissal.EVICTED and not self._is_out:
            self._is_out = True
            self.state.receive(dismissed)
        if not self._is_out:
            self._seek() if self.state.welcome else self._choose()
        for index in sorted(self._up):
            if self._told.get(index) != self._presence(index):
                self._announce(index)

    def quit(self) -> None:
        """Tell the drivers that this task is out. They cannot infer it from a closed connection."""
        self._is_out = True
        self.tick()

    def reason_to_wait(self) -> str:
        return self._reason

    def keep(self, entry: m.StoreEntry) -> None:
        """Hold an entry of the store, for the next driver. Any thread may call this."""
        known = self._stored.setdefault(entry.key, entry)
        self._stored[entry.key] = max(known, entry, key=lambda each: each.revision)

    # Terms and offers

    def _hear_service(self, index: int, service: m.Service) -> None:
        self._services[index] = service
        self._heard = max(self._heard, service.term.number)
        self.heartbeat_timeout = self.heartbeat_timeout or service.heartbeat_timeout
        if self.state.welcome and index == self.current and service.term != self.term:
            self.state.connected = False
        self.tick()

    def _hear_revocations(self, message: m.Revocations) -> bool:
        known = self.state.revoked
        news = [
            r for r in message.revoked if r.site not in known or r.serial > known[r.site].serial
        ]
        if news:
            self.state.receive(m.Revocations(tuple(news)))
            self._told.clear()
            self.tick()
        return bool(news)

    def _hear_claim(self, index: int, term: m.Term) -> None:
        if term < self.term:
            return
        if term > self.term and self._seeking_since is not None:
            self._sought, self._widen = {index}, 2 * self._widen
            self._widen_at = self._clock() + self._widen
        self.current = index  # before the term, as other threads read the term and then this
        self.term, self._chosen, self._is_claimed = term, (index, term), True
        for entry in list(self._stored.values()):
            self._send(index, entry)
        self._follow(index)
        self.tick()

    def _hear_offer(self, index: int, offer: m.Offer) -> None:
        is_next = self.state.welcome and offer.verdict.epoch == self.state.newest.epoch + 1
        if offer.term == self.term and is_next:
            self._offer = offer
            self._send(index, m.Accept(offer.term, offer.question))

    def _follow(self, index: int) -> None:
        self.current, self.state.connected = index, True
        self._told[index] = self._presence(index)  # the greeting is about to say so
        self.state.greet()

    def _is_final(self, dismissed: m.Dismissed) -> bool:
        """Whether to obey a dismissal from a driver other than the current one.

        A member always does, since a driver only dismisses on a confirmed verdict or a command.
        """
        if self.state.welcome:
            return dismissed.kind in {*Dismissal}
        # A claimed task is a member, even if the group ended before its welcome arrived.
        has_ended = dismissed.kind in (Dismissal.CLOSED, Dismissal.SHUTDOWN, Dismissal.RESTART)
        return dismissed.kind in ("refused", "unauthenticated") or (has_ended and self._is_claimed)

    def _pass_on(self, message: m.ToTask) -> None:
        state = self.state
        before = state.newest
        super().receive(self.current, message)
        if state.newest is not before:
            self._offer = None
            if isinstance(message, m.Verdict):
                self._remember(message, message.left)
            elif isinstance(message, m.Welcome) and (history := message.history):
                self._forgotten_incarnation, self._departed = history.forgotten_incarnation, {}
                self._remember(history.verdict, history.departed)
                if not before.group_id:
                    self.term = max(self.term, self._service(self.current).term)
        self._is_out = isinstance(message, m.Dismissed)
        if self._is_out or state.newest.group_id != before.group_id:
            self.tick()

    def _remember(self, verdict: m.Verdict, departures: tuple[m.Departure, ...]) -> None:
        self._verdict, departed = verdict, self._departed
        for gone in departures:
            departed.pop(gone.task, None)
            departed[gone.task] = replace(gone, reason=gone.reason[:_REASON_CHARACTERS])
        while len(departed) > REMEMBERED_TASKS:
            oldest = departed.pop(next(iter(departed)))
            self._forgotten_incarnation = max(self._forgotten_incarnation, oldest.incarnation)

    def _presence(self, index: int) -> m.Presence:
        state, parent = self.state, self._parent
        view, follows_another = state.newest, state.welcome and index != self.current
        return m.Presence(
            self.term,
            view.members[view.ranks[state.task]].incarnation if state.welcome else 0,
            index == self.current and bool(state.welcome or self._chosen),
            index in self._sought,
            self._may_found and index == self.current and not state.welcome,
            self._is_out,
            0 if state.welcome else self._heard,
            parent=parent.state.hello().group if parent else "",
            is_first=index == 0,
            leader=self._names[self.current] if follows_another else "",
            leaders_page=self._service(self.current).page if follows_another else "",
        )

    def _announce(self, index: int) -> None:
        presence = self._told[index] = self._presence(index)
        hello = self.state.hello()
        presence = replace(presence, seal=self._verdict.seal if self._verdict else b"")
        offer = self._offer if index == self.current else None
        self._send(index, replace(hello, presence=replace(presence, offer=offer)))

    def _service(self, index: int) -> m.Service:
        return self._services.get(index, m.Service())

    # A member's search

    def _seek(self) -> None:
        state, now, service = self.state, self._clock(), self._service(self.current)
        is_led = state.connected and service.term == self.term
        wanted = self._parent.current if self._parent else None
        has_majority = service.role == m.Role.LEADER and not service.shortage
        if is_led and (has_majority if wanted is None else wanted == self.current):
            self._sought, self._seeking_since, self._widen = set(), None, _WIDEN_SECONDS
            state.shortage, self._has_explained = service.shortage, False
            return
        if self._seeking_since is None:
            self._seeking_since, self._widen_at = now, now + self._widen
        # Seeking the driver that leads already would change nothing.
        others = self._up - self._sought - ({self.current} if is_led else set())
        if wanted is not None:
            self._sought = {wanted}
        elif others and (now >= self._widen_at or not (self._sought & self._up or is_led)):
            self._sought.add(min(others))
            self._widen_at = now + self._widen
        services = service, *map(self._service, sorted(self._sought))
        is_due = now >= self._seeking_since + _EXPLAIN_SECONDS
        nobody = f"no driver takes the group over at {listing(self._names)}"
        otherwise = nobody if not self._up or (is_due and not is_led) else ""
        state.shortage = next((each.shortage for each in services if each.shortage), otherwise)
        if is_due and self._up and state.shortage and not (self._has_explained or state.is_leaving):
            self._has_explained = True
            self._warn(f"{state.task} waits for a majority: {state.shortage}")

    # A newcomer's choice

    def _choose(self) -> None:
        services = self._services
        ended = {index: each.term for index, each in services.items() if each.role == m.Role.ENDED}
        self.term = max([self.term, *ended.values()])  # which deposes a driver that missed the end
        leaders = {
            index: each.term
            for index, each in services.items()
            if each.role == m.Role.LEADER and not m.Term() < each.term < self.term
        }
        own = self._service(self.current)
        if self._chosen and own.role == m.Role.CANDIDATE and own.term == self.term > m.Term():
            return  # it has claimed this task, whose welcome was lost
        serving = [index for index, each in services.items() if each.role > m.Role.ENDED]
        index, self._may_found = None, False
        if self._parent:
            index, self._may_found = self._parent.current, True
        elif leaders:
            index = max(leaders, key=leaders.__getitem__)
        elif serving:
            shortage = max(services[each].shortage for each in serving)
            self._reason = shortage or "the group has members, but no driver that leads it answers"
        elif ended and self.state.hello().replacement:
            index = max(ended, key=ended.__getitem__)
        else:
            index = self._founder()
            self._may_found = index is not None
        if index is not None and not self._chosen and self._lacks_revocations():
            index = None
        if index not in services or index is None:
            self._chosen, self.state.connected = None, False
        elif self._chosen != (chosen := (index, leaders.get(index, m.Term()))):
            self._chosen = chosen
            self._follow(index)

    def _lacks_revocations(self) -> bool:
        """Whether a coordinator must wait for more drivers, to be sure of all revocations.

        `groupcomm revoke` reaches a majority of the drivers, so any half of them includes one that
        knows.
        """
        hello, names = self.state.hello(), self._names
        if hello.role != m.COORDINATOR or not hello.credential:
            return False
        lacking = [index for index in range(len(names)) if index not in self._services]
        if self._may_found and self._founds_at is None and 2 * len(lacking) > len(names):
            self._reason = (
                f"no driver answers at {listing([names[index] for index in lacking])}, and half of "
                "those listed must say which sites are revoked"
            )
            return True
        return bool({*lacking} - self._absent) and self._clock() < self._started + REDIAL_SECONDS

    def _founder(self) -> int | None:
        """Return the driver at which to found the group, or None while that is not safe."""
        indexes, names = range(len(self._names)), self._names
        unknown = [p for p in indexes if p not in self._services and p not in self._absent]
        if self._founds_at is not None:
            is_late = self._clock() >= self._started + REDIAL_SECONDS
            for index in sorted(indexes, key=lambda index: index != self._founds_at):
                if index in self._services or (index in unknown and not is_late):
                    return index
        is_replacement = self.state.hello().replaces_a_member
        if is_replacement and self._services and not unknown:
            return min(self._services)  # to be told that it comes too late
        if 0 not in self._services and not (is_replacement and unknown):
            self._reason = f"no driver answers at {names[0]}, the first listed, where groups start"
        elif unknown:
            self._reason = (
                f"nothing is heard from {listing([names[index] for index in unknown])}, which may "
                "be serving the group: take a host that is gone off the list"
            )
        elif 2 * len(self._services) <= len(names) and not self._is_local:
            refusing = listing([names[index] for index in indexes if index not in self._services])
            self._reason = (
                f"no driver answers at {refusing}, and a group starts only when most of those "
                "listed do, as a firewall may be hiding a running job"
            )
        else:
            return 0
        return None
