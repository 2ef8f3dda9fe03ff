"""The requests that a site has yet to take, in the order in which they were made."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile

from groupcomm.config.names import listing
from groupcomm.errors import GroupCommError
from groupcomm.protocol.messages import Member
from groupcomm.rounds.messages import MAX_MISSED_NAMES, OTHER_NAMES
from groupcomm.rounds.site.request import Request


class PushMissed(GroupCommError):
    """This site lacks the newest pushes of `names`, or of unknown names. It can still go on."""

    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names


@dataclass(eq=False)
class InboxEntry:
    """A request, with the coordinator's number for it and, for a push, its size in memory."""

    number: int
    request: Request
    nbytes: int
    is_complete: bool = False
    replaces_a_missed_push: bool = False


class RequestInbox:
    """Queues a site's requests, across reconnections, coordinators and rejoins.

    A large push takes its place in the queue when it starts to arrive, since later requests may
    rely on it. It keeps that place if its link breaks.
    """

    def __init__(self, task: str) -> None:
        self._task = task
        self._entries: OrderedDict[InboxEntry, None] = OrderedDict()  # oldest first
        self._by_key: dict[str, list[InboxEntry]] = {}
        self._arriving: dict[int, InboxEntry] = {}  # on this link, by number
        self._interrupted: dict[str, InboxEntry] = {}  # incomplete when their link broke, by name
        self._missed: dict[str, None] = {}
        self._coordinator: Member | None = None
        self._highest = 0  # a coordinator sends its requests in the order of their numbers
        self.expects_pushes = self._is_unsure = self._has_new_coordinator = False

    def __bool__(self) -> bool:
        """Whether the next request is ready."""
        return bool(self._entries) and next(iter(self._entries)).is_complete

    @property
    def has_loss(self) -> bool:
        """Whether `report_loss` would raise."""
        return bool(self._missed) or self._is_unsure

    def take(self) -> InboxEntry:
        """Remove and return the next request, which must be ready.

        Raises `PushMissed` in its place if it may rely on a push that never came.
        """
        entry = next(iter(self._entries))
        if self._missed and not entry.replaces_a_missed_push:
            self.report_loss()
        self._remove(entry)
        return entry

    def report_loss(self) -> None:
        """Raise `PushMissed`, once, if the site has missed pushes or may have."""
        if names := tuple(self._missed):
            self._missed = {}
            message = f"{self._task} did not get the pushes {listing(map(repr, names))}"
            raise PushMissed(f"{message}: it took none for too long, or was cut off", names)
        if self._is_unsure:
            self._is_unsure = False
            raise PushMissed(
                f"{self._task} may lack the last push: the run has ended while the coordinator "
                "could not reach it"
            )

    def start_link(self, coordinator: Member) -> dict[str, int]:
        """Return the size of each push that the program could take now, by name."""
        if coordinator != self._coordinator:
            self._coordinator, self._highest, self._has_new_coordinator = coordinator, 0, True
        ready = takewhile(lambda entry: entry.is_complete, self._entries)
        return {entry.request.name: entry.nbytes for entry in ready if entry.nbytes}

    def end_link(self) -> None:
        """Keep the places of the incomplete pushes, which the coordinator will send again."""
        for entry in self._arriving.values():
            if entry in self._entries:
                if older := self._interrupted.get(entry.request.name):
                    self._remove(older)
                self._interrupted[entry.request.name] = entry
                entry.request._open_value = lambda: None  # which frees its slices
        self._arriving = {}

    def end_run(self, *, is_confirmed: bool) -> None:
        """Record the end of the run. With `is_confirmed`, the coordinator itself announced it."""
        self.end_link()
        self._drop_interrupted(as_missed=True)
        self._is_unsure = self.expects_pushes and not (is_confirmed or self._missed)

    def has_had(self, number: int, name: str) -> bool:
        """Whether this push from the current coordinator has already arrived in full."""
        is_incomplete = number in self._arriving or name in self._interrupted
        return 0 < number <= self._highest and not is_incomplete

    def add(self, entry: InboxEntry) -> None:
        """Add a request. Once it is complete, it replaces older ones with its `queue_key`."""
        header = entry.request._header
        self.expects_pushes |= not header.wants_reply
        if not header.wants_reply and (place := self._interrupted.pop(header.name, None)):
            place.number, place.request, place.nbytes = entry.number, entry.request, entry.nbytes
            entry = place
        else:
            if entry.number > self._highest:
                # The same coordinator has replaced them, or else has said that they are missed.
                self._drop_interrupted(as_missed=self._has_new_coordinator)
                self._has_new_coordinator = False
            self._entries[entry] = None
            self._by_key.setdefault(header.queue_key, []).append(entry)
        self._arriving[entry.number], self._highest = entry, max(self._highest, entry.number)

    def complete(self, number: int) -> bool:
        """Mark a request as fully received. Returns whether it is a push that needs a receipt."""
        if not (entry := self._arriving.pop(number, None)):
            return False
        if entry in self._entries:
            self._replace_older(entry)
        return not entry.request._header.wants_reply

    def cancel(self, number: int) -> None:
        """Drop a push that will not be completed."""
        if (entry := self._arriving.pop(number, None)) and entry in self._entries:
            self._remove(entry)

    def miss(self, name: str) -> None:
        """Note that the newest push of this name will not come."""
        if entry := self._interrupted.get(name):
            self._remove(entry)
        self._missed[name if len(self._missed) < MAX_MISSED_NAMES else OTHER_NAMES] = None

    def discard(self, request: Request | None = None) -> None:
        """Drop the request that wants a reply: this one, or else any."""
        for entry in list(self._by_key.get("", ())):
            if request in (None, entry.request):
                self._remove(entry)

    def clear(self) -> None:
        """Drop all the requests."""
        for entry in list(self._entries):
            self._remove(entry)

    def _replace_older(self, entry: InboxEntry) -> None:
        key, entry.is_complete = entry.request._header.queue_key, True
        for older in self._by_key[key][: self._by_key[key].index(entry)]:
            entry.replaces_a_missed_push |= older.replaces_a_missed_push
            self._remove(older)
        if key in self._missed:
            del self._missed[key]
            entry.replaces_a_missed_push = True

    def _drop_interrupted(self, *, as_missed: bool) -> None:
        for name, entry in list(self._interrupted.items()):
            self._remove(entry)
            if as_missed:
                self.miss(name)

    def _remove(self, entry: InboxEntry) -> None:
        key = entry.request._header.queue_key
        del self._entries[entry]
        self._by_key[key].remove(entry)
        if not self._by_key[key]:
            del self._by_key[key]
        if self._interrupted.get(key) is entry:
            del self._interrupted[key]
