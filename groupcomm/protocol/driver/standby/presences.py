"""The tasks of one group that list this driver, whether or not it serves them.

Each keeps a connection to every driver on its list. So a standby knows who is alive, even while a
task holds the GIL, and who has died, before it is ever asked to take over.
"""

from collections import deque
from dataclasses import dataclass, field

from groupcomm.config.limits import MAX_TASKS
from groupcomm.protocol import messages as m
from groupcomm.protocol.task_state import LinkState


@dataclass(eq=False)
class ListedTask:
    """The connection of a task that lists this driver, and its latest hello."""

    session: str
    hello: m.Hello
    presence: m.Presence
    link: LinkState = LinkState.UP
    is_out: bool = False  # it has said that it will answer no more

    def is_of(self, member: m.Member, group_id: str) -> bool:
        """Whether the task is this member, even if its welcome has not reached it."""
        hello = self.hello
        place = hello.group_id, self.presence.incarnation
        is_same = (hello.task, hello.contact.token) == (member.name, member.contact.token)
        return is_same and (not hello.group_id or place == (group_id, member.incarnation))


@dataclass
class Presences:
    """One group's connected tasks by session: all in `up`, and those with a view in `members`."""

    up: dict[str, ListedTask] = field(default_factory=dict)
    members: dict[str, ListedTask] = field(default_factory=dict)
    last_arrival: float = 0.0
    changed: bool = False
    service: m.Service = field(default_factory=m.Service)  # the last one sent
    told_at: float = 0.0
    untold: set[str] = field(default_factory=set)
    recall_at: float = 0.0  # when to ask another member for its memory
    recalls: int = 0
    evicted: dict[m.Member, str] = field(default_factory=dict)  # by an operator, with reasons
    _by_token: dict[str, ListedTask] = field(default_factory=dict)
    _lost: deque[ListedTask] = field(default_factory=deque)

    def note(self, session: str, hello: m.Hello, presence: m.Presence, now: float) -> ListedTask:
        """Record a hello, and return its connection."""
        if session not in self.up:
            self.last_arrival = now
        connection = ListedTask(session, hello, presence)
        self.up[session] = self._by_token[_key(hello.task, hello.contact)] = connection
        if hello.group_id:
            self.members[session] = connection
        self.untold.add(session)
        self.changed = True
        return connection

    def lose(self, session: str, *, closed: bool, is_out: bool) -> None:
        """Record the end of a connection."""
        self.members.pop(session, None)
        if connection := self.up.pop(session, None):
            connection.link = LinkState.CLOSED if closed else LinkState.SILENT
            connection.is_out = is_out
            self._lost.append(connection)
            self.changed = True
        if len(self._lost) > MAX_TASKS:
            oldest = self._lost.popleft()
            if self._by_token.get(key := _key(oldest.hello.task, oldest.hello.contact)) is oldest:
                del self._by_token[key]

    def differs_in_order(self, presence: m.Presence) -> bool:
        """Whether this newcomer's list starts with another driver than the earlier tasks' lists."""
        trusted = (each for each in self.up.values() if not each.hello.serial)
        other = None if self.members else next(trusted, None)
        return other is not None and other.presence.is_first != presence.is_first

    def find(self, member: m.Member) -> ListedTask | None:
        """Return the latest connection of the task that joined as this member, if one is known."""
        return self._by_token.get(_key(member.name, member.contact))


def _key(name: str, contact: m.Contact) -> str:
    return f"{contact.token} {name}"
