"""A site's large pushes: it gathers their slices, reports its progress, and may pass them on."""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from groupcomm.protocol import messages as m
from groupcomm.rounds.messages import Manifest, Tag
from groupcomm.rounds.push.slices import Slices
from groupcomm.transport.keys import derive
from groupcomm.transport.links.handshake import (
    PUSH,
    Connection,
    Credentials,
    Dial,
    Greeted,
    Refused,
)
from groupcomm.transport.links.listener import Endpoint
from groupcomm.transport.messages import framing
from groupcomm.transport.resources import start_thread
from groupcomm.values.leaves import Array

_REPORT_SECONDS, _IDLE_REPORT_SECONDS = 0.05, 0.25
_DIAL_SECONDS = 1.5
_START = struct.Struct("<Q")  # all that a reader says to its source: the first slice that it lacks


@dataclass(eq=False)
class _Transfer:
    number: int
    slices: Slices
    own: Credentials | None  # for its links, if it is forwarded
    held: int = 0
    source: m.Member | None = None
    turn: int = 0  # rises with each change of source

    @property
    def caller(self) -> bytes:
        return derive(self.slices.manifest.key, "caller")[:16]


class Transfers:
    """A site's incoming large pushes, and its reports on them to the coordinator.

    `on_complete` is called with a push's number, before the coordinator is told.
    """

    def __init__(
        self,
        endpoint: Callable[[], Endpoint],
        tell: Callable[[int, Tag, Any], None],
        on_complete: Callable[[int], None],
    ) -> None:
        self._endpoint, self._tell, self._on_complete = endpoint, tell, on_complete
        self._transfers: dict[int, _Transfer] = {}
        self._unsent_reports: list[tuple[int, Tag, Any]] = []
        self._changed, self._telling = threading.Condition(), threading.Lock()
        self._is_reporting = False
        self.sent = self.received = 0  # to other readers, and from them

    # The thread that reads the coordinator's link

    def begin(self, number: int, manifest: Manifest) -> Callable[[], Any]:
        """Make room for a push. Returns the function that gives its value once it is complete."""
        own = self._endpoint().own.with_key(manifest.key) if manifest.digests else None
        transfer = _Transfer(number, Slices(manifest, is_passed_on=bool(own)), own)
        with self._changed:
            self._transfers[number] = transfer
            self.report(number, Tag.PROGRESS, 0)
        return transfer.slices.open

    def take(self, number: int, index: int, data: Array) -> None:
        """Take a slice from the coordinator."""
        if transfer := self._transfers.get(number):
            self._keep(transfer, index, data)

    def fetch_from(self, number: int, source: m.Member | None) -> None:
        """Get the remaining slices from this reader, or with None from the coordinator."""
        with self._changed:
            if transfer := self._transfers.get(number):
                transfer.source, transfer.turn = source, transfer.turn + 1
                if source:
                    fetch = partial(self._fetch, transfer, source, transfer.turn)
                    start_thread("groupcomm-fetching", fetch)

    def release(self, number: int | None = None) -> None:
        """Forget a push, or all of them."""
        with self._changed:
            kept = self._transfers.items() if number is not None else ()
            self._transfers = {key: each for key, each in kept if key != number}
            self._changed.notify_all()

    def report(self, number: int, tag: Tag, content: Any = None) -> None:
        """Queue a report to the coordinator. A thread sends it, as a reply may hold the link."""
        with self._changed:
            self._unsent_reports.append((number, tag, content))
            self._changed.notify_all()
            if not self._is_reporting:
                start_thread("groupcomm-receipts", self._send_reports)
                self._is_reporting = True

    def flush_reports(self) -> None:
        """Send the queued reports, and return once they are written."""
        with self._telling:
            with self._changed:
                unsent, self._unsent_reports = self._unsent_reports, []
            for message in unsent:
                self._tell(*message)

    # The listener's thread

    def credentials(self, caller: bytes) -> Credentials:
        """Return the credentials of the push that a reader asks for."""
        own = (transfer := self._find(caller)) and transfer.own
        if not own:
            raise ConnectionRefusedError("this reader has no such push")
        return own

    def accept(self, greeted: Greeted, connection: Connection) -> None:
        """Send slices to a reader, as they come."""
        if not (transfer := self._find(greeted.caller)):
            raise Refused("this reader has no such push")
        greeted.answer()
        start_thread("groupcomm-forwarding", partial(self._forward, transfer, connection.socket))

    def _find(self, caller: bytes) -> _Transfer | None:
        transfers = list(self._transfers.values())
        return next((each for each in transfers if each.own and each.caller == caller), None)

    # Threads of their own

    def _send_reports(self) -> None:
        """Send reports until no push is left, even when idle, so as not to seem frozen."""
        due = 0.0
        while True:
            self.flush_reports()
            with self._changed:
                rest = due - time.monotonic() if self._transfers else _IDLE_REPORT_SECONDS
                self._changed.wait_for(lambda: self._unsent_reports, rest)
                if not (self._transfers or self._unsent_reports):
                    self._is_reporting = False
                    return
                if (now := time.monotonic()) >= due:
                    transfers = self._transfers.values()
                    self._unsent_reports += [
                        (each.number, Tag.PROGRESS, each.held) for each in transfers
                    ]
                    is_busy = any(each.held < each.slices.count for each in transfers)
                    due = now + (_REPORT_SECONDS if is_busy else _IDLE_REPORT_SECONDS)

    def _keep(self, transfer: _Transfer, index: int, data: Array) -> None:
        with self._changed:
            if index != transfer.held or not self._is_wanted(transfer):
                return  # a duplicate from an earlier source, or a push that was released
            transfer.slices[index][:] = data
            transfer.held += 1
            self._changed.notify_all()
            is_complete = transfer.held == transfer.slices.count
        if is_complete:
            self._on_complete(transfer.number)

    def _is_wanted(self, transfer: _Transfer) -> bool:
        return self._transfers.get(transfer.number) is transfer

    def _fetch(self, transfer: _Transfer, source: m.Member, turn: int) -> None:
        slices, deadline = transfer.slices, time.monotonic() + _DIAL_SECONDS

        def is_current() -> bool:
            return transfer.turn == turn and self._is_wanted(transfer)

        def patience(*, is_dialling: bool = False) -> None:
            if not is_current() or (is_dialling and time.monotonic() > deadline):
                raise ConnectionAbortedError

        assert transfer.own
        try:
            address = self._endpoint().address_of(source.contact)
            dial = Dial(address, source.contact.token, transfer.own, PUSH, transfer.caller)
            with framing.connect(dial, partial(patience, is_dialling=True)) as link:
                start, buffer = transfer.held, np.empty(slices.manifest.slice_bytes, np.uint8)
                framing.write_bytes(link, _START.pack(start), patience)
                for index in range(start, slices.count):
                    patience()
                    data = framing.fill(link, buffer[: len(slices[index])], patience)
                    self.received += len(data)
                    if not slices.is_genuine(index, data):
                        raise ConnectionAbortedError
                    self._keep(transfer, index, data)
        except (OSError, ValueError):
            if is_current():
                self.report(transfer.number, Tag.BAD_SOURCE, source.name)

    def _forward(self, transfer: _Transfer, link: socket.socket) -> None:
        def patience() -> None:
            if not self._is_wanted(transfer):
                raise ConnectionAbortedError

        with link, contextlib.suppress(OSError):
            (start,) = _START.unpack(framing.fill(link, bytearray(_START.size), patience))
            for index in range(start, transfer.slices.count):
                with self._changed:
                    while index >= transfer.held:
                        patience()
                        self._changed.wait()
                framing.write_bytes(link, transfer.slices[index], patience)
                self.sent += len(transfer.slices[index])
