"""Measures one group's network, and notices when it changes.

Low traffic does not prove that a link is slow, since it may have little to carry, so a probe
confirms it. The whole network is then measured again at the next safe point.
"""

from groupcomm.config.units import show_rate
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.outbox import GroupOutbox
from groupcomm.protocol.driver.group.roster import Roster, Task
from groupcomm.protocol.driver.network.link_rates import FAST, GAP, LinkRates, Pair, pair_of
from groupcomm.protocol.driver.network.regions import has_labels
from groupcomm.protocol.driver.network.survey import Prober, Survey

_CHECK_SECONDS = 2.0, 60.0  # between two probes of suspect links, at first and at most
_REFIT_SECONDS = 30.0, 3600.0  # between two refits, so that a link that flaps cannot pause the job
_CONFIRMING_GAP = 3


class _Backoff:
    """An exponential back-off, which resets after `longest` seconds without use."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._pause, self.until = first, 0.0

    def take(self, now: float, *, anew: bool = False) -> None:
        if anew or now > self.until + self._longest:
            self._pause = self._first
        self.until, self._pause = now + self._pause, min(2 * self._pause, self._longest)


class Network:
    """One group's link monitor. `former` has the earlier rate of each link that has changed."""

    def __init__(self, links: LinkRates, roster: Roster, outbox: GroupOutbox) -> None:
        self.links, self._roster, self._outbox = links, roster, outbox
        self.prober = Prober(outbox)
        self._survey = Survey(links, self.prober)
        self.former: dict[Pair, float] = {}
        self.wants_refit = False
        self.stalls: set[m.Stall] = set()  # since the last verdict
        self._suspect: tuple[Task, Task, float] | None = None  # and the rate of their traffic
        self._changed: set[Pair] = set()
        self._checks, self._refits = _Backoff(*_CHECK_SECONDS), _Backoff(*_REFIT_SECONDS)

    @property
    def is_surveying(self) -> bool:
        """Whether the tasks are measuring while they wait for the driver."""
        return self._survey.is_running

    def is_known(self, tasks: list[Task], now: float) -> bool:
        """Whether these tasks' links are measured. If they are not, start a survey."""
        again: list[Pair] = []
        if self.wants_refit and not self.is_surveying:
            self.links.forget({task.machine for task in tasks})
            again, self._changed, self.wants_refit = sorted(self._changed), set(), False
            self._refits.take(now)
            self._survey.tried = set()
        if known := self._survey.covers(tasks, now, again):
            return known
        self._suspect = None
        return False

    def stop_survey(self) -> None:
        """End the survey now, with the results so far."""
        self._survey.stop()

    def advance(self, now: float) -> None:
        """Act on the probes' answers."""
        self._survey.advance(now)
        if self._suspect and (results := self.prober.results(now)) is not None:
            (task, peer, traffic), self._suspect = self._suspect, None
            for pair, rate in results.items():
                self._record_probe(pair, rate, traffic, [task.name, peer.name], now)
        self.wants_refit = bool(self._changed) and now >= self._refits.until

    def watch(self, task: Task, now: float) -> None:
        """Probe a link if the traffic that the task has just reported does not match its rate."""
        if self._suspect or self.is_surveying or now < self._checks.until:
            return
        for link in task.vitals.links:
            peer = self._roster.members.get(link.peer)
            if not (peer and link.is_new) or task.machine == peer.machine:
                continue
            if not self.links.expected(pair := pair_of(task.machine, peer.machine)):
                if not self.has_labels():  # as after the driver's restart
                    self._changed.add(pair)
            elif self._is_suspect(task, peer, link.rate):
                self._suspect = task, peer, link.rate
                self._checks.take(now)
                self.prober.start([(task, peer)], now)
                return

    def _is_suspect(self, task: Task, peer: Task, traffic: float) -> bool:
        expected = self.links.expected(pair_of(task.machine, peer.machine))
        if expected / GAP <= min(traffic, FAST) <= expected * GAP:
            return False
        if self.has_labels():
            return False
        return traffic > expected or not (
            self._is_full(task.machine) or self._is_full(peer.machine)
        )

    def has_labels(self) -> bool:
        """Whether the members have region labels, which make probes unnecessary."""
        return has_labels(task.member for task in self._roster.members.values())

    def _is_full(self, machine: str) -> bool:
        """Whether a machine's total traffic is high enough to explain one slow link."""
        vitals = [task.vitals for task in self._roster.members.values() if task.machine == machine]
        cluster = self.links.cluster_of(machine)
        sent = sum(each.bytes_per_second for each in vitals)
        received = sum(each.received_per_second for each in vitals)
        return 2 * max(sent, received) >= max(cluster.inside, cluster.outside)

    def _record_probe(
        self, pair: Pair, rate: float, traffic: float, names: list[str], now: float
    ) -> None:
        expected = self.links.expected(pair)
        is_slower = traffic < expected
        if is_slower:
            rate = rate and max(rate, traffic)  # the probe has shared the link with that traffic
        change = min(rate, FAST) / expected if expected else 1
        if not rate or (1 / change if is_slower else change) < _CONFIRMING_GAP:
            return
        one, other = map(self.links.cluster_of, pair)
        could_join = one is not other and GAP * rate >= max(one.inside, other.inside)
        if one is other if is_slower else could_join:
            self._changed.add(pair)
        self.links.record(pair, rate)
        self._checks.take(now, anew=True)
        self.former[pair] = max(expected, self.former.get(pair, 0.0))
        reason = f"{' to '.join(names)} has {show_rate(rate)}, and had {show_rate(expected)}"
        level, event = ("warning", "link slower") if is_slower else ("info", "link faster")
        self._outbox.log(level, event, reason=reason)

    def pass_on(self, sender: Task, meet: m.Meet) -> None:
        """Forward a `Meet` to its target, adding the meeting point's address."""
        if meet.stall:
            self._spread(sender, meet.stall)
            return
        task, at = self._roster.latest(meet.task), self._roster.latest(meet.at)
        if task and task.reachable and (at or not meet.at):
            contact = at.member.contact if at else None
            self._outbox.send([task], m.Meet(sender.name, meet.ticket[:16], meet.at, contact))

    def _spread(self, sender: Task, stall: m.Stall) -> None:
        names, members = {*stall.ends, *stall.path}, self._roster.members
        if len(set(stall.ends)) == len(stall.path) == 2 and names <= members.keys():
            if not stall.messages:
                self.stalls.add(stall)
            self._outbox.log("warning", "link stalled", task=sender.name, reason=str(stall))
            others = (members[name] for name in sorted(names - {sender.name}))
            notice = m.Meet(sender.name, b"", stall=stall)
            self._outbox.send([task for task in others if task.reachable], notice)
