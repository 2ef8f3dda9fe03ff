"""A task's dealings with its one driver, between the connection and the commit state."""

from collections.abc import Callable, Sequence

from groupcomm.protocol import messages as m
from groupcomm.protocol.task.commit_state import CommitState

Send = Callable[[int, m.ToDriver], None]


class Follower:
    """Drivers go by their places in `names`. All methods are for the control thread."""

    current = 0  # the driver that the commit state talks to
    term = m.Term()
    heartbeat_timeout = 0.0  # once a driver has given it
    lingers = False  # when the task leaves, the others need it until the driver dismisses it
    _SEQUEL = "Calls go on, but a loss cannot be healed until it is back"

    def __init__(
        self, state: CommitState, names: Sequence[str], send: Send, warn: Callable[[str], None]
    ) -> None:
        self.state, self._names, self._send, self._warn = state, names, send, warn

    def connected(self, place: int) -> None:
        """Take note of a new connection to a driver."""
        self.state.connected = True
        self.state.greet()

    def disconnected(self, place: int, *, is_absent: bool = False) -> None:
        """Take note that a driver is out of reach. `is_absent` means that none runs there."""
        state = self.state
        if state.connected and state.welcome and not (state.is_leaving or state.relay):
            self._warn(f"{state.task} has lost its driver at {self._names[place]}. {self._SEQUEL}")
        state.connected = False

    def receive(self, place: int, message: m.ToTask) -> bool:
        """Take a driver's message. Returns whether it has gone to the commit state."""
        self.state.receive(message)
        if isinstance(message, m.Welcome):
            self.heartbeat_timeout = message.heartbeat_timeout
        return True

    def send(self, message: m.ToDriver) -> None:
        """Pass on what the task has posted. It is dropped if the driver is out of reach."""
        if self.state.connected:
            self._send(self.current, message)

    def tick(self) -> None:
        """Act on the passing of time."""

    def quit(self) -> None:
        """Take note that the task is about to close its connections."""

    def reason_to_wait(self) -> str:
        """Return why no driver is there to admit this task. Any thread may ask."""
        return f"no driver answers at {self._names[0]}"
