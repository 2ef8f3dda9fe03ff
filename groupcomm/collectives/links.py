"""What the executor needs of a transport: the links of one epoch at a time."""

from collections.abc import Callable, Collection
from typing import Protocol

from groupcomm.collectives.engine import Engine, Operation
from groupcomm.protocol.messages import View


class LinkFault(Exception):
    """A peer's link broke, or carried a message of some other call."""

    def __init__(self, peer: int) -> None:
        super().__init__(peer)
        self.peer = peer


class LinkStalled(Exception):
    """A link has fallen silent. A new one may work sooner than TCP's retries would."""


class Links(Protocol):
    """Opens links as the engine needs them, and says which of them have gone silent."""

    engine: Engine

    def enter(self, view: View, reset_engine: Callable[[], None]) -> None:
        """Drop every link of the earlier epoch, with whatever is on its way."""

    def advance(self, operation: Operation, *, wait: bool) -> int:
        """Run the operation and return its `Status`. Waits briefly, and not past a wake-up."""

    def idle(self) -> None:
        """Wait briefly, or until a wake-up."""

    def suspects(self) -> Collection[int]:
        """Return the peers whose hosts have stopped answering, and report the silent links."""

    def traffic(self) -> int:
        """Return a number that rises as data moves."""
