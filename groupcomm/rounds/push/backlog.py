"""Bounds the memory of pushes that wait, and holds back those for which a site has no room."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from groupcomm.rounds.messages import RequestHeader, Tag
from groupcomm.values.serialization import SerializedValue

BACKLOG_BYTES = 128 << 20  # at the coordinator, and again at each site
OVERHEAD_BYTES = 8 << 10  # counted for each push, so that tiny ones are bounded too
_LARGE_AT_ONCE = 8  # on their way to one site; a forwarded one takes threads and sockets


class Sizes:
    """The sizes of the pushes that are waiting, by key, oldest first."""

    def __init__(self) -> None:
        self.by_key: dict[Any, int] = {}
        self._counts: Counter[int] = Counter()  # by size, to find the largest quickly
        self._total = 0

    def set(self, key: object, nbytes: int) -> None:
        """Add a push, in place of any with this key."""
        self.discard(key)
        self.by_key[key] = nbytes
        self._counts[nbytes] += 1
        self._total += nbytes

    def discard(self, key: object) -> None:
        """Remove a push, if it is here."""
        if (nbytes := self.by_key.pop(key, None)) is not None:
            self._total -= nbytes
            self._counts[nbytes] -= 1
            if not self._counts[nbytes]:
                del self._counts[nbytes]

    def has_room(self, replaced: Iterable[object]) -> bool:
        """Whether there is room for another push. The largest is not counted, so any size fits."""
        if self._total < BACKLOG_BYTES:
            return True
        gone = Counter(self.by_key[key] for key in replaced if key in self.by_key)
        largest = max(self._counts - gone if gone else self._counts, default=0)
        return self._total - sum(gone.elements()) - largest < BACKLOG_BYTES


class QueuedMessage(NamedTuple):
    """A message that waits to be written to a site."""

    request_id: int
    tag: Tag
    content: object = None  # plain data, as `Tag` describes
    value: SerializedValue | None = None
    header: RequestHeader | None = None  # of a request
    deadline: float = 0.0
    nbytes: int = 0  # the memory that a push takes at the site


class Backlog:
    """The unsent messages for one site.

    Requests go in order, and a push waits until the site's program has taken enough earlier ones.
    Messages about requests that were sent already go first, so those can always finish.
    """

    def __init__(self) -> None:
        self._notices: deque[QueuedMessage] = deque()
        self._requests: OrderedDict[int, list[QueuedMessage]] = (
            OrderedDict()
        )  # each with its notices
        self._by_key: dict[str, int] = {}
        self._knows_unread = False
        self._unread = Sizes()  # by name, the pushes that the site's program has yet to take
        self._numbers: dict[str, int] = {}  # of those pushes, if they were sent on this link
        self._arriving: dict[int, str] = {}  # the large ones among them that are incomplete

    def __bool__(self) -> bool:
        return bool(self._notices or self._requests)

    @property
    def has_requests(self) -> bool:
        """Whether a request is unsent."""
        return bool(self._by_key)

    @property
    def is_blocked(self) -> bool:
        """Whether the next push must wait for the site's program to take an earlier one."""
        message = self._first()
        if not (message and message.header and message.nbytes):
            return False
        return not self._unread.has_room([message.header.name])

    @property
    def is_ready(self) -> bool:
        """Whether there is a message for `pop`."""
        if self._notices or not (message := self._first()):
            return bool(self._notices)
        if message.tag == Tag.MANIFEST and len(self._arriving) >= _LARGE_AT_ONCE:
            return False
        return not message.nbytes or (self._knows_unread and not self.is_blocked)

    def add(self, message: QueuedMessage) -> None:
        """Queue a message. A request replaces an unsent one with the same `queue_key`."""
        number = message.request_id
        if message.header:
            key = message.header.queue_key
            self._requests.pop(self._by_key.get(key, -1), None)
            self._requests[number], self._by_key[key] = [message], number
        elif message.tag == Tag.END:
            self._requests[number] = [message]
        elif number not in self._requests:
            self._notices.append(message)
            if message.tag == Tag.RELEASE and number in self._arriving:
                self.note_taken(number, self._arriving.pop(number))
        elif message.tag == Tag.RELEASE:
            self.withdraw(number)
        else:
            self._requests[number].append(message)

    def peek(self) -> QueuedMessage | None:
        """Return the next message, whether or not it is ready."""
        return self._notices[0] if self._notices else self._first()

    def pop(self) -> QueuedMessage:
        """Remove and return the next message, which must be ready."""
        if self._notices:
            return self._notices.popleft()
        number, (message, *rest) = self._requests.popitem(last=False)
        self._notices += rest
        if header := message.header:
            del self._by_key[header.queue_key]
            if message.nbytes:
                self._unread.set(header.name, message.nbytes)
                self._numbers[header.name] = number
            if message.tag == Tag.MANIFEST:
                self._arriving[number] = header.name
        return message

    def is_unsent(self, number: int) -> bool:
        """Whether this request is still here."""
        return number in self._requests

    def withdraw(self, number: int) -> None:
        """Take a request back, if it is still unsent."""
        if (messages := self._requests.pop(number, None)) and (header := messages[0].header):
            del self._by_key[header.queue_key]

    def start_link(self) -> None:
        """Reset for a new link, and put the requests that must be resent back in order."""
        self._requests = OrderedDict(sorted(self._requests.items()))
        self._knows_unread, self._unread, self._numbers, self._arriving = False, Sizes(), {}, {}

    def note_unread(self, sizes: Mapping[str, int]) -> None:
        """Record the pushes from earlier links that the site's program has yet to take."""
        self._knows_unread = True
        for name, nbytes in sizes.items():
            self._unread.set(str(name), int(nbytes))

    def note_received(self, number: int) -> None:
        """Note that a push is complete at the site."""
        self._arriving.pop(number, None)

    def note_taken(self, number: int, name: str) -> None:
        """Record that the site's program has taken a push, which frees its memory."""
        if self._numbers.get(name, number) == number:
            self._numbers.pop(name, None)
            self._unread.discard(name)

    def _first(self) -> QueuedMessage | None:
        return next(iter(self._requests.values()))[0] if self._requests else None
