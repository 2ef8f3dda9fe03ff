"""The library's logger. It wraps the standard one, so a program's own logging settings apply."""

import logging
from collections.abc import MutableMapping
from functools import cache
from typing import Any

import structlog


class Entry(dict[str, Any]):
    """An event that reads as a sentence, and keeps its fields for a formatter that wants them."""

    def __str__(self) -> str:
        fields = "".join(f" {key}={value}" for key, value in self.items() if key != "event")
        return f"groupcomm: {self['event']}{fields}"


def _as_record(_: Any, __: str, event: MutableMapping[str, Any]) -> Any:
    return (Entry(event),), {}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("groupcomm"),
    processors=[structlog.stdlib.filter_by_level, _as_record],
    wrapper_class=structlog.stdlib.BoundLogger,
)


@cache
def warn_once(message: str) -> None:
    log.warning(message)
