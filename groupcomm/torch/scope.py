"""Tells the backend on whose behalf torch calls it, where that changes what a loss should do."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from groupcomm.integration import View


@dataclass(frozen=True)
class Scope:
    """How the calls in a block meet a loss. The default is for the program's own calls."""

    replicas: bool = False  # the calls only make replicas alike, so any root will do
    alone: bool = False  # the task saves by itself: it is rank 0, and passes over barriers
    strict: bool = False  # a call that meets a loss raises
    view: View | None = None  # ranks mean what they meant in this view

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the `current` scope for the length of the block."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current = ContextVar("groupcomm_scope", default=Scope())  # noqa: B039
