"""`Request`, which a site receives for each round and answers."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from groupcomm.errors import ConfigError
from groupcomm.rounds.aggregation import check_weight
from groupcomm.rounds.messages import RequestHeader, Tag
from groupcomm.rounds.remote_functions import unpack_function
from groupcomm.values.serialization import SerializedValue

_LONGEST_REASON = 2000


class Request:
    """A round's request. Answer it once, with `reply` or `fail`; any thread may."""

    def __init__(
        self,
        header: RequestHeader,
        seconds: float,
        open_value: Callable[[], Any],
        answer: Callable[[Tag, object, SerializedValue | None], None],
        *,
        allow_pickle: bool,
    ) -> None:
        self.name = header.name
        self.deadline = time.time() + seconds  # on this host's clock
        self._header, self._ends = header, time.monotonic() + seconds
        self._open_value, self._answer, self._allow_pickle = open_value, answer, allow_pickle
        self._answered = False
        self._cancel_reason = ""

    @cached_property
    def value(self) -> Any:
        """The value that the coordinator sent."""
        return self._open_value()

    @cached_property
    def function(self) -> Callable[..., Any] | None:
        """The function that came with the request. It is imported or unpickled only when read."""
        packed = self._header.function
        return None if packed is None else unpack_function(packed, allow_pickle=self._allow_pickle)

    @property
    def remaining(self) -> float:
        """Seconds until the deadline."""
        return max(0.0, self._ends - time.monotonic())

    @property
    def cancelled(self) -> bool:
        """Whether the round has ended or was aborted, so that long work may as well stop."""
        return bool(self._cancel_reason) or not self.remaining

    def reply(self, value: Any = None, weight: float = 1.0, *, metrics: Any = None) -> None:
        """Answer with a value and its weight in a mean. A reply that is too late raises nothing.

        `metrics` go to the result's `metrics` as they are, so they may hold NaN.
        """
        extra = [] if metrics is None else [metrics]
        self._send(Tag.REPLY, None, SerializedValue([check_weight(weight), value, *extra]))

    def fail(self, reason: object = "it declined", *, abort: bool = False) -> None:
        """Decline, which puts this site in `missing`. With `abort`, end the round for all."""
        text = str(reason)[:_LONGEST_REASON].encode(errors="replace").decode()
        self._send(Tag.ABORT if abort else Tag.FAIL, text or repr(reason))

    def _send(self, tag: Tag, header: object, value: SerializedValue | None = None) -> None:
        if self._answered:
            raise ConfigError(f"this request of round {self.name!r} has been answered already")
        self._answered = True
        if self._header.wants_reply:
            self._answer(tag, header, value)

    def __repr__(self) -> str:
        return f"<Request of round {self.name!r}, {self.remaining:.3g} s left>"
