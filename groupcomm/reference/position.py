"""The state of the commit rule that csrc/commit.c keeps. `CommitState` adds the driver's side."""


class Position:
    """A task's position in the sequence of calls."""

    returned = 0
    attention = in_call = connected = retiring = has_pending = is_steady = False
    _kept = 0, b""  # a call's number and its result

    @property
    def kept(self) -> bytes:
        """The last call's result, if that call had no closing round."""
        call, result = self._kept
        return result if call == self.returned else b""

    def commit(self, kept: bytes) -> None:
        """Return from the current call, keeping these bytes for any task that lacks its result."""
        self._kept = self.returned + 1, kept
        self.returned += 1
