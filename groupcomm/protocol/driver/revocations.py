"""The sites whose secrets an operator has revoked, in each group.

A site's secret has its creation time as its serial, so one number revokes all earlier secrets of
that name. The list only grows. Drivers and tasks merge their copies at each hello, so it survives
the loss of any of them.
"""

from collections.abc import Callable, Iterable, Mapping

from groupcomm.config.limits import MAX_REVOCATIONS
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.actions import Action, SendMessage, StoreRevocation
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.driver.standby.seals import Seals
from groupcomm.protocol.task_state import Dismissal

_LARGEST_SERIAL = 2**63 - 1
_CLOCK_TOLERANCE_SECONDS = 60
NOTICE = m.Dismissed(Dismissal.REVOKED, "`groupcomm revoke` has barred it", by_operator=True)
_POSTDATED = m.Dismissed(
    Dismissal.REVOKED,
    "`groupcomm revoke` has barred its name, and its secret is dated in the future, so it may be "
    "an old one: set the clock of the host that makes secrets right",
    by_operator=True,
)


class RevocationList:
    """Every group's revocations. `actions` and `messages` wait to be stored and sent.

    `listed` returns a group's sessions that list this driver, even if another driver leads them.
    """

    def __init__(
        self,
        groups: Mapping[str, GroupState],
        sign: Callable[[bytes], bytes],
        stored: Iterable[StoreRevocation],
        listed: Callable[[str], Iterable[str]],
    ) -> None:
        self._groups, self._sign, self._listed = groups, sign, listed
        self._revoked: dict[str, dict[str, m.Revocation]] = {}
        self.actions: list[Action] = []
        self.messages: list[Action] = []
        for each in sorted(stored, key=lambda each: each.revocation.serial):
            self._revoked.setdefault(each.group, {})[each.revocation.site] = each.revocation

    def of(self, group: str) -> m.Revocations:
        """Return the group's revocations."""
        return m.Revocations(tuple(self._revoked.get(group, {}).values()))

    def bars(self, group: str, site: str, serial: int) -> bool:
        """Whether this secret of the site's is revoked. A group's secret has the serial 0."""
        known = self._revoked.get(group, {}).get(site)
        return known is not None and serial <= known.serial

    def revoke(self, group: str, site: str, serial: int) -> None:
        """Revoke the site's secrets up to this serial, and the one in use even if that is later."""
        state, known = self._groups.get(group), self._revoked.get(group, {})
        if site not in known and len(known) >= MAX_REVOCATIONS:
            raise ConfigError(f"a group can have at most {MAX_REVOCATIONS} revoked names")
        task = state.roster.latest(site) if state else None
        serial = min(max(serial, task.member.serial if task else 0), _LARGEST_SERIAL)
        self._add(group, [Seals(group, self._sign).revocation(site, serial)])

    def refusal(self, hello: m.Hello, now: float) -> m.Dismissed | None:
        """Return the dismissal for a revoked site, or None if it may join."""
        group, site = hello.group, hello.task
        if hello.role != m.SITE or site not in self._revoked.get(group, ()):
            return None
        if self.bars(group, site, hello.serial):
            return NOTICE
        if hello.serial / 1e6 > now + _CLOCK_TOLERANCE_SECONDS:
            self.revoke(group, site, hello.serial)
            return _POSTDATED
        return None

    def merge(self, session: str, hello: m.Hello) -> None:
        """Add the revocations in a task's hello, and send the task those that it lacks."""
        seals = Seals(hello.group, self._sign)
        news = (
            each for each in hello.revoked if not self.bars(hello.group, each.site, each.serial)
        )
        self._add(
            hello.group,
            [each for each in news if each.serial <= _LARGEST_SERIAL and seals.is_genuine(each)],
        )
        if not {*(known := self.of(hello.group)).revoked} <= {*hello.revoked}:
            self.messages.append(SendMessage((session,), known))

    def _add(self, group: str, revocations: list[m.Revocation]) -> None:
        state = self._groups.get(group)
        for each in revocations:
            if not self.bars(group, each.site, each.serial):
                self._revoked.setdefault(group, {})[each.site] = each
                self.actions.append(StoreRevocation(group, each))
        if not revocations:
            return
        tasks = (*state.roster.members.values(), *state.roster.queue.values()) if state else ()
        sessions = {*self._listed(group), *(task.session for task in tasks if task.reachable)}
        self.messages.append(SendMessage(tuple(sorted(sessions)), self.of(group)))
        if state:
            self.enforce(state)

    def enforce(self, state: GroupState) -> None:
        """Dismiss the group's sites that are revoked."""
        roster = state.roster
        for site in self._revoked.get(state.name, ()):
            for task in filter(None, (roster.members.get(site), roster.queue.get(site))):
                is_site = task.member.role == m.SITE and not task.dismissal
                if is_site and self.bars(state.name, site, task.member.serial):
                    task.by_operator = True
                    state.membership.dismiss(task, Dismissal.REVOKED, NOTICE.reason)
