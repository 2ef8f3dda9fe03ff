"""The coordinator's end of its link to one site."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from groupcomm.rounds.coordinator.link_threads import BULK_BYTES, LinkThreads
from groupcomm.rounds.coordinator.pollers import Work, result_of
from groupcomm.rounds.messages import Tag
from groupcomm.rounds.push.backlog import Backlog, QueuedMessage
from groupcomm.rounds.push.slices import Slices, size_of
from groupcomm.transport import liveness
from groupcomm.transport.messages import framing
from groupcomm.transport.messages.framing import Head
from groupcomm.values.serialization import SerializedValue

_LARGE_HEAD_BYTES = 256 << 10  # checking more could keep the other sites waiting


class SiteConnection:
    """Writes to one site and reads from it without blocking, so no site holds up another.

    It outlives the socket, so a site that reconnects gets the messages that were queued meanwhile.
    """

    def __init__(
        self,
        threads: LinkThreads,
        on_message: Callable[["SiteConnection", socket.socket, Head], Work[None]],
        on_loss: Callable[["SiteConnection", str], None],
    ) -> None:
        self.site = ""  # unknown until the driver tells of it
        self.link: socket.socket | None = None
        self.lost = ""  # why its link ended, until it dials again
        self.forwards = False  # it passes large pushes on
        self.has_left = False
        self.sent = self.received = 0
        self._threads = threads
        self._on_message, self._on_loss = on_message, on_loss
        self._backlog = Backlog()
        self._feeds: dict[int, tuple[Slices, int]] = {}  # by push, with the next slice to send
        self._writing = False
        self._changed = threading.Condition()

    @property
    def is_blocked(self) -> bool:
        """Whether a push waits for the site's program to take earlier ones."""
        with self._changed:
            return bool(self.link) and self._backlog.is_blocked

    def post(self, message: QueuedMessage) -> None:
        """Queue a message. A request replaces an unsent one with the same `queue_key`."""
        with self.backlog() as backlog:
            backlog.add(message)

    @contextlib.contextmanager
    def backlog(self) -> Iterator[Backlog]:
        """Lock the unsent messages, and wake their writer afterwards."""
        with self._changed:
            yield self._backlog
        self._wake_writer()

    def feed(self, request_id: int, rest: tuple[Slices, int] | None) -> None:
        """Send a push's slices from the given index whenever the link is free. None stops that."""
        with self._changed:
            self._feeds.pop(request_id, None)
            if rest and rest[1] < rest[0].count:
                self._feeds[request_id] = rest
        self._wake_writer()

    def delivered(self) -> int:
        """Return a count that changes whenever bytes reach the site's host."""
        with contextlib.suppress(OSError):
            return ((link := self.link) and liveness.progress(link)[0]) or self.sent
        return self.sent

    def attach(self, link: socket.socket) -> None:
        """Start to use a newly accepted socket, in place of any earlier one."""
        with self._changed:
            self.hang_up()
            self.link, self.lost = link, ""
            self._backlog.start_link()
        served = self._threads.main.start(link, self._serve(link))
        served.add_done_callback(lambda _: link.close())
        served.add_done_callback(_raise_failure)

    def hang_up(self) -> None:
        """Shut the socket down, which ends its reader and its writer."""
        with self._changed:
            if self.link:
                framing.hang_up(self.link)
                self._threads.main.wake(self.link)
            self.link, self._feeds = None, {}
            self._changed.notify_all()

    def abandon(self) -> None:
        """Drop the unsent messages of a site that has left. Its last reply can still be read."""
        with self._changed:
            self.has_left = True
            self._backlog, self._feeds = Backlog(), {}
            self._changed.notify_all()

    def await_delivery(self, deadline: float, *, even_unlinked: bool) -> None:
        """Wait until the queued requests are written, or the site is known to be gone."""

        def done() -> bool:
            backlog = self._backlog
            waiting = backlog.has_requests or (backlog and (self.link or even_unlinked))
            return not (self._writing or waiting)

        with self._changed:
            self._changed.wait_for(done, deadline - time.monotonic())

    def await_hang_up(self, deadline: float) -> None:
        """Wait until the site has closed its end."""
        with self._changed:
            self._changed.wait_for(lambda: not self.link, deadline - time.monotonic())

    @property
    def _has_message(self) -> bool:
        return self._backlog.is_ready or bool(self._feeds)

    def _is_bulk_next(self) -> bool:
        with self._changed:
            if self._backlog.is_ready and (message := self._backlog.peek()):
                return bool(message.value and size_of(message.value) >= BULK_BYTES)
            return bool(self._feeds)

    def _wake_writer(self) -> None:
        with self._changed:
            self._changed.notify_all()
            link = self._has_message and self.link
        if link:  # outside the lock, which the writer needs at once
            self._threads.main.wake(link)

    def _serve(self, link: socket.socket) -> Work[None]:
        writer = self._threads.main.start(link, self._write(link))
        try:
            while True:
                yield from self._read_next(link)
        except ConnectionError:
            reason = "its connection closed"
        except Exception as error:
            reason = f"its reply could not be received ({error!r})"
        self._end(link, reason)
        yield from result_of(writer)

    def _end(self, link: socket.socket, reason: str) -> None:
        with self._changed:
            if self.link is not link:
                return
            self.hang_up()
            self.lost = reason
        self._on_loss(self, reason)

    def _read_next(self, link: socket.socket) -> Work[None]:
        if not framing.has_read_ahead(link):
            yield select.POLLIN  # cheaper than a read that finds nothing
        raw = yield from framing.read_head_steps(link)
        is_large = len(raw.data) > _LARGE_HEAD_BYTES
        head = (yield from self._threads.slow.call(link, raw.parse)) if is_large else raw.parse()
        del raw  # the reply may have long to wait, and `head` has a copy
        yield from self._on_message(self, link, head)
        self.received += head.message_bytes

    def _write(self, link: socket.socket) -> Work[None]:
        try:
            while self.link is link:
                if self._is_bulk_next():
                    yield from self._threads.bulk.run(link, self._write_bulk(link))
                elif not (yield from self._write_next(link)):
                    yield link  # until `_wake_writer` or `hang_up`
        except OSError:
            pass  # the reader reports it
        except Exception as error:
            self._end(link, f"its request could not be sent ({error!r})")

    def _write_bulk(self, link: socket.socket) -> Work[None]:
        while self.link is link and self._is_bulk_next():
            yield from self._write_next(link)

    def _next_slice(self) -> QueuedMessage:
        """Return the next slice, as a copy, so that a stalled site does not pin the whole push."""
        request_id, (slices, index) = next(iter(self._feeds.items()))
        self._feeds[request_id] = slices, index + 1
        if index + 1 == slices.count:
            del self._feeds[request_id]
        return QueuedMessage(request_id, Tag.SLICE, index, SerializedValue(slices[index].copy()))

    def _write_next(self, link: socket.socket) -> Work[bool]:
        with self._changed:
            if self.link is not link or not self._has_message:
                return False
            message = self._backlog.pop() if self._backlog.is_ready else self._next_slice()
            self._writing = True
        try:
            header = message.content
            if message.header:
                seconds = float(message.deadline - time.monotonic())
                header = message.header, seconds, message.nbytes, message.content
            nbytes = yield from framing.write_steps(
                link, message.request_id, message.tag, header, message.value
            )
            self.sent += nbytes
        finally:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
        return True


def _raise_failure(served: Future[None]) -> None:
    """Raise an unexpected error, which the future then logs."""
    if not served.cancelled():
        served.result()
