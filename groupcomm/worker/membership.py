"""A task's place in a group, from its first hello to its leave, and the resources behind it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from groupcomm.core import messages as m
from groupcomm.core.ledger import Ledger
from groupcomm.core.roster import REMEMBERED_TASKS
from groupcomm.driver.server import Driver
from groupcomm.engine.failures import dismissal_error
from groupcomm.engine.watch import WARNING_SECONDS
from groupcomm.errors import CollectiveTimeout, DriverUnavailable
from groupcomm.log import log
from groupcomm.transport.addresses import Address, own_hosts, parse_address
from groupcomm.transport.control import ControlLink
from groupcomm.transport.descriptors import Bell
from groupcomm.transport.epoch_links import TICK_SECONDS, EpochLinks
from groupcomm.transport.mail import Mail, Patience
from groupcomm.transport.shared_memory import open_arena
from groupcomm.transport.switchboard import Switchboard, identity
from groupcomm.worker.settings import Settings

CLOSING = "closing"  # a dismissal that the task gives itself, to end a call in another thread
_FAREWELL_SECONDS = 2.0
_FIRST_WARNING_SECONDS = 2.0


class Membership:
    def __init__(self, settings: Settings, patience: Patience = lambda: None) -> None:
        self.settings = settings
        self.busy: Any = threading.Lock()  # held for the length of a call
        self._news = threading.Condition()
        self._resources = contextlib.ExitStack()
        self._started = time.monotonic()
        self._next_warning = _FIRST_WARNING_SECONDS
        self._known: dict[str, m.Member] = {}
        self.departed: deque[m.Member] = deque()  # whose mail may still be claimed
        self.ledger: Ledger
        try:
            self._open()
            self._await_welcome(patience)
        except BaseException:
            self.leave("it gave up before it was admitted")
            raise

    def _open(self) -> None:
        settings, keep = self.settings, self._resources
        if settings.driver is None:
            log.warning("no driver is named (GROUPCOMM_DRIVER), so this task is a group of one")
        self._driver = settings.driver or parse_address(keep.enter_context(Driver()).address)
        resolved, bind, advertise = self._find_driver()
        self.bell = keep.enter_context(contextlib.closing(Bell()))
        arena = open_arena(settings.host_label) if settings.shared_memory else None
        if arena:
            keep.callback(arena.close)
        self.switchboard = Switchboard(bind, advertise, resolved.host, arena, self.bell)
        self.mail = keep.enter_context(contextlib.closing(Mail(self.switchboard)))
        keep.callback(self.switchboard.close)
        self.switchboard.start()
        self._hello = m.Hello(
            settings.group,
            settings.task,
            self.switchboard.contact,
            settings.min_tasks,
            settings.launched,
            settings.replacement,
        )
        control = keep.enter_context(contextlib.closing(ControlLink(resolved)))
        self.ledger = Ledger(
            self._hello, control.post, lambda: self.busy.locked(), threading.RLock()
        )
        control.start(self.ledger, self._hear)

    def _find_driver(self) -> tuple[Address, str, str]:
        # A scheduler may create the driver's name or route only after it has started the tasks.
        while True:
            try:
                resolved = self._driver.resolve()
                return resolved, *own_hosts(self._driver, resolved, self.settings.advertise)
            except OSError as error:
                self._keep_waiting(f"no driver at {self._driver}: {error}", found=False)
                time.sleep(5 * TICK_SECONDS)

    def _await_welcome(self, patience: Patience) -> None:
        ledger = self.ledger
        while not self._wait_until(self._answered, TICK_SECONDS):
            patience()
            if self._time_to_speak() and (reason := self._reason_to_wait()):
                self._keep_waiting(reason, found=ledger.connected)
        if not ledger.welcome:
            assert ledger.dismissed
            raise dismissal_error(ledger.task, ledger.dismissed)
        if ledger.welcome.warning:
            log.warning(ledger.welcome.warning)
        self.links = EpochLinks(
            ledger.task, self.switchboard, self.bell, ledger.welcome.heartbeat_timeout
        )
        self._resources.callback(self.links.close)

    def _answered(self) -> bool:
        return bool(self.ledger.welcome or self.ledger.dismissed)

    def _reason_to_wait(self) -> str:
        ledger = self.ledger
        ledger.reason_to_wait = ""
        if ledger.connected:
            ledger.greet()
            self._wait_until(lambda: bool(ledger.reason_to_wait) or self._answered(), 1.0)
        if self._answered():
            return ""
        return ledger.reason_to_wait or f"no driver answers at {self._driver}"

    def _time_to_speak(self) -> bool:
        waited = time.monotonic() - self._started
        return waited >= min(self._next_warning, self.settings.policy.timeout)

    def _keep_waiting(self, reason: str, *, found: bool) -> None:
        if not self._time_to_speak():
            return
        task, group, timeout = self.settings.task, self.settings.group, self.settings.policy.timeout
        waited = time.monotonic() - self._started
        if waited >= timeout:
            error = CollectiveTimeout if found else DriverUnavailable
            raise error(f"{task} could not join group {group!r} in {timeout:g} s: {reason}")
        self._next_warning = max(2 * self._next_warning, 2 * WARNING_SECONDS)
        log.warning(f"{task} has waited {waited:.0f} s to join group {group!r}: {reason}")

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._news:
            return self._news.wait_for(condition, seconds)

    def _hear(self, message: m.ToTask | None) -> None:
        """On the control thread, after the ledger has taken the message."""
        if isinstance(message, m.Fence | m.Verdict | m.Dismissed):
            self.bell.ring()
        if isinstance(message, m.Verdict):
            for gone in message.left:
                if member := self._known.pop(gone.task, None):
                    self._part_with(member, graceful=gone.graceful)
        if isinstance(message, m.Welcome | m.Verdict):
            self._known = {member.name: member for member in self.ledger.newest.members}
        with self._news:
            self._news.notify_all()

    def _part_with(self, member: m.Member, *, graceful: bool) -> None:
        group_id = self.ledger.newest.group_id
        self.mail.part_with(identity(group_id, member), graceful=graceful)
        self.departed.append(member)
        if len(self.departed) > REMEMBERED_TASKS:
            self.mail.forget(identity(group_id, self.departed.popleft()))

    def leave(self, error: str = "") -> None:
        with self._resources:
            ledger = getattr(self, "ledger", None)
            if ledger and ledger.dismissed and ledger.dismissed.kind == CLOSING:
                ledger.dismissed = None
            if ledger and ledger.connected and not ledger.dismissed:
                ledger.leave(error[:2000].encode(errors="replace").decode())
                self._wait_until(
                    lambda: bool(ledger.dismissed or not ledger.connected), _FAREWELL_SECONDS
                )
