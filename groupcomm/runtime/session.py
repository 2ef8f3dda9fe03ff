"""A task as the driver knows it, from its first hello to its leave."""

import contextlib
import threading
import time
from collections.abc import Callable

from groupcomm.collectives.failures import dismissal_error
from groupcomm.collectives.watchdog import WARNING_SECONDS
from groupcomm.config.limits import MAX_TEXT
from groupcomm.driver.server import HEARTBEAT_TIMEOUT, Driver
from groupcomm.errors import CollectiveTimeout, DriverUnavailable, Retired
from groupcomm.log import log
from groupcomm.native import native
from groupcomm.protocol import messages as m
from groupcomm.protocol.commit_state import CommitState
from groupcomm.runtime import preemption
from groupcomm.runtime.settings import Settings, check_exit_code
from groupcomm.runtime.vitals import Figures, Gauge, identify_machine, measure_resources
from groupcomm.transport.addresses import Address, own_hosts, parse_address
from groupcomm.transport.control import ControlLink
from groupcomm.transport.framing import TICK_SECONDS, Patience
from groupcomm.transport.handshake import Credentials
from groupcomm.transport.keys import Keys, new_secret
from groupcomm.transport.listener import Endpoint
from groupcomm.transport.resources import check_headroom

_FAREWELL_SECONDS = 2.0
_FIRST_WARNING_SECONDS = 2.0


class DriverSession:
    """Joins a group when it is made, and keeps the link to the driver until `leave`."""

    role = ""
    has_safe_points = False
    exiting = False  # the process is ending

    def __init__(self, settings: Settings, patience: Patience = lambda: None) -> None:
        self.settings = settings
        self.news = threading.Condition()
        self._heard = native.Event()  # unlike `news`, no exception can leave it locked
        self._resources = contextlib.ExitStack()
        self.heartbeat_timeout = HEARTBEAT_TIMEOUT  # until the driver gives its own
        self._started = time.monotonic()
        self._next_warning = _FIRST_WARNING_SECONDS
        self._figures: Callable[[], Figures] = lambda: Figures(busy=True)  # until it is admitted
        self.commit_state: CommitState
        try:
            with preemption.while_joining(settings.preemption_code) as self._check_notice:
                self._open()
                self._await_welcome(patience)
                if settings.preemption_code is not None:
                    preemption.heed(self, settings.preemption_code)
        except BaseException:
            self.leave("it gave up before it was admitted")
            raise

    def _open(self) -> None:
        settings, keep = self.settings, self._resources
        check_headroom()
        secret = settings.secret
        if settings.driver is None:
            log.warning("no driver is named (GROUPCOMM_DRIVER), so this task is a group of one")
            secret = new_secret()
        keys = Keys(secret) if secret else None
        self._driver = settings.driver or parse_address(
            keep.enter_context(Driver(secret=secret)).address
        )
        own = (
            _make_credentials(keys.link_key(settings.group), settings.tls)
            if keys
            else Credentials()
        )
        resolved, bind, advertise = self._find_driver()
        if not keys and resolved.is_loopback and not Address(bind, 0).is_loopback:
            log.warning(f"this task listens on {bind} with no secret: set GROUPCOMM_SECRET")
        place = identify_machine(), settings.region
        self.endpoint = Endpoint(bind, settings.ports, advertise, resolved.host, own, *place)
        self._driver_address = resolved
        hello = m.Hello(
            settings.group,
            settings.task,
            self._listen(),
            settings.min_tasks,
            settings.launched,
            settings.replacement,
            role=self.role,
            resources=measure_resources(),
            tls=settings.tls,
            credential=keys.credential(settings.group) if keys else b"",
            rank=settings.rank,
            follows=settings.follows,
            awaited=settings.awaited,
            restart_id=settings.restart_id,
        )
        control = keep.enter_context(contextlib.closing(ControlLink(resolved, keys)))
        self.commit_state = CommitState(hello, control.post, threading.RLock())
        gauge, control.relays = Gauge(), self._find_relays
        control.start(self.commit_state, self._hear, lambda: gauge.read(self._figures()))

    def _listen(self) -> m.Contact:
        """Open whatever other tasks will connect to."""
        return m.Contact(self.endpoint.advertise)

    def _find_relays(self) -> dict[str, Address]:
        """Return the members that might pass this task's messages on to the driver."""
        return {}

    def _find_driver(self) -> tuple[Address, str, str]:
        # A scheduler may create the driver's name or route only after it has started the tasks.
        settings = self.settings
        choices = settings.advertise, settings.interface
        while True:
            try:
                resolved = self._driver.resolve()
                hosts = own_hosts(self._driver, resolved, *choices, guarded=bool(settings.secret))
                return resolved, *hosts
            except OSError as error:
                self._check_notice()
                self._keep_waiting(f"no driver at {self._driver}: {error}", found=False)
                time.sleep(5 * TICK_SECONDS)

    def _await_welcome(self, patience: Patience) -> None:
        commit_state = self.commit_state
        while not self._wait_until(self._answered, TICK_SECONDS):
            patience()
            self._check_notice()
            if self._time_to_speak() and (reason := self._reason_to_wait()):
                self._keep_waiting(reason, found=commit_state.connected)
        if not commit_state.welcome:
            raise dismissal_error(commit_state)
        self.heartbeat_timeout = commit_state.welcome.heartbeat_timeout
        if commit_state.welcome.warning:
            log.warning(commit_state.welcome.warning)

    def _answered(self) -> bool:
        return bool(self.commit_state.welcome or self.commit_state.dismissed)

    def _reason_to_wait(self) -> str:
        commit_state = self.commit_state
        commit_state.reason_to_wait = ""
        if commit_state.connected:
            commit_state.greet()
            self._wait_until(lambda: bool(commit_state.reason_to_wait) or self._answered(), 1.0)
        if self._answered():
            return ""
        return commit_state.reason_to_wait or f"no driver answers at {self._driver}"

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
        deadline = time.monotonic() + seconds
        while True:
            seen, met, rest = self._heard.count, condition(), deadline - time.monotonic()
            if met or rest <= 0:
                return met
            self._heard.wait(seen, min(rest, TICK_SECONDS))

    def _hear(self, message: m.ToTask | None) -> None:
        """On the control thread, after the commit state has taken the message."""
        self._heard.set()
        with self.news:
            self.news.notify_all()

    def retire(self, exit_code: int = 0) -> None:
        """Ask to be released at the next safe point."""
        self.commit_state.exit_code = check_exit_code(exit_code)
        self.commit_state.retiring = True
        self.commit_state.post(m.Retire())

    def leave(self, error: str = "") -> None:
        """Tell the driver, with `error` if the task has failed, and close all that it holds."""
        preemption.forget(self)
        with self._resources:
            commit_state = getattr(self, "commit_state", None)
            if commit_state and commit_state.connected and not commit_state.dismissed:
                commit_state.leave(
                    error[:MAX_TEXT].encode(errors="replace").decode(), exiting=self.exiting
                )
                self._wait_until(
                    lambda: bool(commit_state.dismissed or not commit_state.connected),
                    _FAREWELL_SECONDS,
                )


def _make_credentials(key: bytes, encrypted: bool) -> Credentials:
    if not encrypted:
        return Credentials(key)
    from groupcomm.transport.tls import Tls  # slow to import

    return Credentials(key, Tls(key))


def describe(error: BaseException | None) -> str:
    """Return why a task failed, or nothing if this is a clean end."""
    if isinstance(error, Retired | None) or (isinstance(error, SystemExit) and not error.code):
        return ""
    return f"{type(error).__name__}: {error}".removesuffix(": ")
