"""The library's logger. It wraps the standard one, so a program's own logging settings apply."""

import logging
from collections.abc import MutableMapping
from functools import cache
from typing import Any


class LogEvent(dict[str, Any]):
    """A log record that prints as a sentence, and keeps its fields for structured formatters."""

    def __str__(self) -> str:
        fields = "".join(f" {key}={value}" for key, value in self.items() if key != "event")
        return f"groupcomm: {self['event']}{fields}"


class _Log(logging.LoggerAdapter[logging.Logger]):
    """Takes an event's fields as keywords. structlog would add a sixth to each task's start-up."""

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        return LogEvent(event=msg, **kwargs), {}


log = _Log(logging.getLogger("groupcomm"))


@cache
def warn_once(message: str) -> None:
    log.warning(message)


class WarningSchedule:
    """Spaces out the warnings about one long wait: after 5 s, 10 s, 20 s and so on.

    `first` and `second` are the seconds after which the first two are due. Each later one comes
    after twice as long as the one before, as does the second by default.
    """

    def __init__(self, first: float = 5.0, second: float = 0.0) -> None:
        self.next = first  # the length of the wait at which the next warning is due
        self._second = second

    def is_due(self, waited: float) -> bool:
        """Return whether to warn now that the wait has lasted this many seconds."""
        if waited < self.next:
            return False
        while self.next <= waited:  # a process that was frozen warns once, not for each interval
            self.next = max(2 * self.next, self._second)
        return True
