"""Connects a task's commit state to its driver, when there is only one driver."""

from collections.abc import Callable, Sequence

from groupcomm.protocol import messages as m
from groupcomm.protocol.task.commit_state import CommitState

Send = Callable[[int, m.ToDriver], None]


class Follower:
    """Passes messages both ways, on the control thread. A driver is an index into `names`."""

    current = 0  # the driver that the commit state talks to
    term = m.Term()
    heartbeat_timeout = 0.0  # once a driver has given it
    stays_until_dismissed = False  # a leaving task must keep voting until it is dismissed
    _CONSEQUENCE = "Calls go on, but a loss cannot be healed until it is back"

    def __init__(
        self, state: CommitState, names: Sequence[str], send: Send, warn: Callable[[str], None]
    ) -> None:
        self.state, self._names, self._send, self._warn = state, names, send, warn

    def connected(self, index: int) -> None:
        """Take note of a new connection to a driver."""
        self.state.connected = True
        self.state.greet()

    def disconnected(self, index: int, *, is_absent: bool = False) -> None:
        """Record that a driver is unreachable. `is_absent` means that none runs at its address."""
        state = self.state
        if state.connected and state.welcome and not (state.is_leaving or state.relay):
            self._warn(
                f"{state.task} has lost its driver at {self._names[index]}. {self._CONSEQUENCE}"
            )
        state.connected = False

    def receive(self, index: int, message: m.ToTask) -> bool:
        """Handle a driver's message. Returns whether it was passed to the commit state."""
        self.state.receive(message)
        if isinstance(message, m.Welcome):
            self.heartbeat_timeout = message.heartbeat_timeout
        return True

    def send(self, message: m.ToDriver) -> None:
        """Pass on what the task has posted. It is dropped if the driver is out of reach."""
        if self.state.connected:
            self._send(self.current, message)

    def tick(self) -> None:
        """Check the timers."""

    def quit(self) -> None:
        """Take note that the task is about to close its connections."""

    def reason_to_wait(self) -> str:
        """Return why no driver is there to admit this task. Any thread may ask."""
        return f"no driver answers at {self._names[0]}"
