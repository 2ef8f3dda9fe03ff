"""The requests that a site has yet to take, in the order in which they were made."""

from groupcomm.rounds.messages import MAX_QUEUED_REQUESTS
from groupcomm.rounds.request import Request


class Inbox:
    """A large push takes its place when it begins, since later requests may rely on it."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}  # by a number of its own, oldest first
        self._incomplete: dict[int, int] = {}  # those numbers, by the coordinator's
        self._count = 0

    def __bool__(self) -> bool:
        """Whether the next request is ready."""
        return next(iter(self._requests), None) not in (None, *self._incomplete.values())

    def take(self) -> Request:
        """Remove and return the next request, which must be ready."""
        return self._requests.pop(next(iter(self._requests)))

    def add(self, number: int, request: Request) -> None:
        """Add a request. Once it is complete, it replaces an older one with its `queue_key`."""
        self._count += 1
        self._requests[self._count], self._incomplete[number] = request, self._count

    def complete(self, number: int) -> list[str]:
        """Note that a request has arrived whole. Returns the names that no longer have room."""
        if (place := self._incomplete.pop(number, None)) is None:
            return []
        key = self._requests[place]._header.queue_key
        ready = [each for each in self._requests if each not in self._incomplete.values()]
        stale = [each for each in ready if self._requests[each]._header.queue_key == key][:-1]
        # One more than the names of pushes, for the request that wants a reply.
        others = [each for each in ready if each not in stale]
        wants_reply = any(self._requests[each]._header.wants_reply for each in others)
        for each in stale:
            del self._requests[each]
        surplus = others[: -MAX_QUEUED_REQUESTS - wants_reply]
        return [self._requests.pop(each).name for each in surplus]

    def cancel(self, number: int | None = None) -> list[str]:
        """Drop a push, or all, that will not be completed. Returns their names."""
        numbers = [each for each in self._incomplete if number in (None, each)]
        return [self._requests.pop(self._incomplete.pop(each)).name for each in numbers]

    def discard(self, request: Request) -> None:
        """Drop a request that was aborted."""
        self._requests = {key: each for key, each in self._requests.items() if each is not request}

    def clear(self) -> None:
        """Drop everything."""
        self._requests, self._incomplete = {}, {}
