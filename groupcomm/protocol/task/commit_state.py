"""The task's half of the commit rule: which call it is at, and what the driver has ruled.

Two threads share it. The calling thread sets `in_call` for the length of a call, and it alone
moves `returned`. The control thread passes on what the driver says. A fence is answered by the
caller's thread if it is in a call, and otherwise by the control thread. Neither can miss the other:

    control thread:  set `attention`, then look at `in_call`
    caller's thread: set `in_call`, then look at `attention`; and again after clearing `in_call`

While `attention` is unset, a call needs nothing but the native commit step in csrc/commit.c.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from groupcomm.native import native
from groupcomm.protocol import messages as m


class CommitState(native.Position):  # type: ignore[misc]
    """A task's position in its calls, and the driver's messages that it has yet to apply."""

    returned: int  # the last call that this task has returned from
    kept: bytes  # that call's result, kept while other tasks may still lack it
    attention: bool  # a fence, a verdict or a dismissal waits
    in_call: bool
    has_pending: bool  # `pending` asks something of the next safe point
    is_steady: bool  # the next `sync` needs only its vote, if that finds nothing

    def __init__(
        self,
        hello: m.Hello,
        post: Callable[[m.ToDriver], None],
        mutex: AbstractContextManager[Any],
    ) -> None:
        self.task = hello.task
        self._hello = hello
        self.post = post
        self._mutex = mutex
        self.welcome: m.Welcome | None = None
        self.reason_to_wait = ""
        self.view = m.View("")  # as of the caller's position
        self.newest = self.view  # as of the last verdict heard
        self.lost: list[str] = []  # who has died or was evicted, in order
        self.departures: list[m.Departure] = []  # as of the caller's position
        self.fenced = False
        self.dismissed: m.Dismissed | None = None
        self.pending = m.Pending()
        self.late = m.Late(0, ())
        self.connected = False
        self.revoked = {each.site: each for each in hello.revoked}
        self.shortage = ""  # why no driver on its list has a majority
        self.relay = ""  # the member through which the driver is reached
        self.retiring = False
        self.exit_code = 0  # once it has retired
        self._verdicts: deque[tuple[m.Verdict, m.View]] = deque()
        self._settled = 0
        self._report: m.Report | None = None
        self._leave: m.Leave | None = None

    # The control thread

    @property
    def is_leaving(self) -> bool:
        return bool(self._leave or self.dismissed)

    def hello(self) -> m.Hello:
        view = self.newest
        hello = replace(self._hello, group_id=view.group_id, epoch=view.epoch)
        return replace(hello, revoked=tuple(self.revoked.values()))

    def greet(self) -> None:
        """Send a hello and repeat every outstanding message, as the driver may be a new one."""
        with self._mutex:
            self.post(self.hello())
            ack = m.Ack(self.newest.epoch) if self.welcome else None
            for message in (ack, self._report, m.Retire() if self.retiring else None, self._leave):
                if message:
                    self.post(message)

    def receive(self, message: m.ToTask) -> None:
        with self._mutex:
            match message:
                case m.Queued():
                    self.reason_to_wait = message.reason
                case m.Welcome() if not self.welcome:
                    self.view = self.newest = message.view
                    self.returned = self._settled = message.settled
                    self.welcome = message
                    self.post(m.Ack(message.view.epoch))
                case m.Welcome() if self._hello.role and message.view.epoch > self.newest.epoch:
                    self.newest = message.view
                    self.post(m.Ack(message.view.epoch))
                case m.Fence(epoch=self.newest.epoch):
                    self.attention = self.fenced = True
                case m.Verdict() if self.welcome and message.epoch == self.newest.epoch + 1:
                    self._take_verdict(message)
                case m.Pending():
                    self._set_pending(message)
                    if self.task in message.retiring:
                        self.retiring = True
                case m.Revocations():
                    self.revoked = self.revoked | {each.site: each for each in message.revoked}
                case m.Late():
                    self.late = message
                case m.Ping():
                    self.post(message)
                case m.Dismissed():
                    self.attention = True
                    self.dismissed = self.dismissed or message
        self.answer_if_idle()

    def _take_verdict(self, verdict: m.Verdict) -> None:
        if not self._hello.role:  # before any call can return without them
            self.lost += [gone.task for gone in verdict.left if not gone.graceful]
        self.newest = self.newest.after(verdict)
        if not self._hello.role:  # in rounds there are no calls to apply it at
            self._verdicts.append((verdict, self.newest))
        self._settled = verdict.settled
        self.attention, self.fenced, self._report = True, False, None
        if verdict.admission:
            self._set_pending(m.Pending())
        self.post(m.Ack(verdict.epoch))

    def _set_pending(self, pending: m.Pending) -> None:
        self.pending = pending
        self.has_pending = bool(pending.joining or pending.retiring or pending.refit)

    # Either thread

    def answer_if_idle(self) -> None:
        """Answer a fence now, if the task is not in a call."""
        with self._mutex:
            if self.fenced and not self._report and not self.in_call:
                self._file(m.Report(self.newest.epoch, *self._position(), retiring=self.retiring))

    def _position(self) -> tuple[int, bytes]:
        returned, kept = self.returned, self.kept
        return (returned, kept) if returned > self._settled else (self._settled, b"")

    def _file(self, report: m.Report) -> None:
        self.attention = self.fenced = True
        if report != self._report and not self._leave:
            self._report = report
            self.post(report)

    def leave(self, error: str, *, exiting: bool = False) -> None:
        with self._mutex:
            self._leave = m.Leave(*self._position(), error, exiting)
            self.post(self._leave)

    # The caller's thread, in a call

    def stop(self, **grounds: Any) -> None:
        """Report to the driver, and promise to go no further in this call until a verdict.

        `grounds` are the `Report` fields that say why. If a verdict is already waiting, they are
        out of date, and nothing is sent.
        """
        with self._mutex:
            if not self._verdicts:
                call = self.returned + 1
                position = self._position()
                self._file(
                    m.Report(self.view.epoch, *position, call, retiring=self.retiring, **grounds)
                )

    def has_verdict(self) -> bool:
        return bool(self._verdicts or self.dismissed)

    def next_verdict(self) -> m.Verdict | None:
        """Return the oldest unapplied verdict, and apply it unless it commits the current call."""
        with self._mutex:
            if not self._verdicts:
                return None
            verdict, view = self._verdicts[0]
            if verdict.committed <= self.returned:
                self._verdicts.popleft()
                self.view = view
                self.departures += verdict.left
                self.attention = bool(self._verdicts or self.fenced or self.dismissed)
            return verdict
