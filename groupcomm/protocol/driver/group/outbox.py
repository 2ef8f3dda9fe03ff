"""Collects what one group wants sent, logged and stored, until the driver carries it out."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Any

from groupcomm.protocol.driver.actions import Action, Log, SendMessage
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.messages import ToTask
from groupcomm.protocol.task_state import LinkState

_REMEMBERED_EVENTS = 100


class GroupOutbox:
    """One group's pending actions, and the timeline of those that it has logged."""

    def __init__(self, group: str) -> None:
        self._group = group
        self.actions: list[Action] = []
        self.unsaved = False  # the group's record must be stored before the messages are sent
        self.timeline: deque[dict[str, Any]] = deque(maxlen=_REMEMBERED_EVENTS)

    def send(self, tasks: Iterable[Task], message: ToTask) -> None:
        """Send the message to those of the tasks that are connected."""
        self.send_to_sessions((t.session for t in tasks if t.link is LinkState.UP), message)

    def send_to_sessions(self, sessions: Iterable[str], message: ToTask) -> None:
        """Send the message to these sessions, whatever is known of their connections."""
        self.actions.append(SendMessage(tuple(sessions), message))

    def log(self, level: str, event: str, **fields: Any) -> None:
        """Log an event under the group's name."""
        self.actions.append(Log(level, event, {"group": self._group, **fields}))

    def stored_timeline(self) -> str:
        """Return the timeline as it is stored."""
        return json.dumps(list(self.timeline))

    def drain(self, now: float) -> list[Action]:
        """Return the pending actions and forget them. What they log goes on the timeline."""
        actions, self.actions, self.unsaved = self.actions, [], False
        for action in actions:
            if isinstance(action, Log) and action.level != "debug":
                self.timeline.append({"time": now, "event": action.event, **action.fields})
        return actions
