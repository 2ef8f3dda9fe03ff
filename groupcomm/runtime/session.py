"""A task's session with its driver: joining, using the store, retiring and leaving."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from groupcomm.collectives.failures import dismissal_error
from groupcomm.config.limits import MAX_TEXT
from groupcomm.driver.server import HEARTBEAT_TIMEOUT, Driver
from groupcomm.errors import (
    AuthenticationError,
    CollectiveTimeout,
    ConfigError,
    DriverUnavailable,
    Retired,
)
from groupcomm.log import WarningSchedule, log
from groupcomm.native import native
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.run_report import RunReport
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.protocol.task.follower import Follower
from groupcomm.protocol.task.list_follower import ListFollower
from groupcomm.runtime import preemption
from groupcomm.runtime.settings import Settings, check_exit_code, has_joined
from groupcomm.runtime.vitals import Figures, Gauge, identify_machine, measure_resources
from groupcomm.transport.addresses import (
    Address,
    nearest_driver,
    own_hosts,
    parse_drivers,
    show_drivers,
)
from groupcomm.transport.control.client import ControlLink
from groupcomm.transport.control.commands import ask_one
from groupcomm.transport.keys import Keys, new_secret
from groupcomm.transport.links.handshake import make_credentials
from groupcomm.transport.links.listener import Endpoint
from groupcomm.transport.messages.framing import TICK_SECONDS, Patience
from groupcomm.transport.processes import own_process
from groupcomm.transport.resources import check_headroom

_LEAVE_SECONDS = 2.0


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
        self._join_warnings = WarningSchedule(2.0, 10.0)  # early, as the address may be wrong
        self._figures: Callable[[], Figures] = lambda: Figures(busy=True)  # until it is admitted
        self.step_vitals: Callable[[], m.StepVitals] = m.StepVitals
        self.run_report: Callable[[], RunReport | None] = lambda: None
        self.commit_state: CommitState
        self.follower: Follower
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
        if not settings.drivers:
            log.warning("no driver is named (GROUPCOMM_DRIVER), so this task is a group of one")
            secret = new_secret()
        self._keys = keys = Keys(secret) if secret else None
        if keys and keys.only_site:
            self._check_site(keys.only_site)
        self._drivers = settings.drivers or parse_drivers(keep.enter_context(Driver(secret=secret)))
        key = keys.link_key(settings.group) if keys else b""
        own = make_credentials(key, settings.tls, spares_host=not settings.tls_within_host)
        driver, resolved, bind, advertise = self._find_driver()
        if own.tls and (settings.tls_within_host or not Address(bind, 0).is_loopback):
            own.tls.context()  # now, and not while another task waits for a handshake
        if not keys and resolved.is_loopback and not Address(bind, 0).is_loopback:
            log.warning(f"this task listens on {bind} with no secret: set GROUPCOMM_SECRET")
        serial = keys.serial if keys else 0
        place = "" if serial else identify_machine(), settings.region
        self.endpoint = Endpoint(bind, settings.ports, advertise, resolved.host, own, *place)
        self._driver_address = resolved
        attempt, _, launched_as = settings.restart_id.partition(" ")
        hello = m.Hello(
            settings.group,
            settings.task,
            replace(self._listen(), process=own_process()),
            0 if serial else settings.min_tasks,
            0 if serial else settings.launched,
            settings.replacement,
            role=self.role,
            resources=measure_resources(),
            tls=settings.tls,
            credential=keys.credential(settings.group) if keys else b"",
            rank=settings.rank,
            follows=settings.follows,
            awaited=settings.awaited,
            attempt=attempt,
            launched_as=launched_as,
            serial=serial,
            revoked=settings.revoked,
        )
        self._control = control = ControlLink(self._drivers, {driver: resolved}, keys)
        keep.callback(control.close)
        self.commit_state = state = CommitState(hello, control.post, threading.RLock())
        self.follower = self._make_follower()
        gauge, control.relays = Gauge(), self._find_relays

        def vitals() -> m.Vitals:
            self.send_run_report()
            own = gauge.read(self._figures())
            return replace(own, last_call=state.returned, step=self.step_vitals())

        control.start(self.follower, self._hear, vitals)

    def send_run_report(self) -> None:
        """Tell the driver of a training run now, if this is its main task."""
        if report := self.run_report():
            self.commit_state.post(report)

    def _check_site(self, site: str) -> None:
        """Refuse a misused site's secret here, with a clearer error than the driver's."""
        if self.role != m.SITE:
            raise AuthenticationError(f"the secret only lets {site!r} serve(), as a site")
        if self.settings.task != site:
            raise AuthenticationError(f"the secret is that of {site!r}, not {self.settings.task!r}")

    def _make_follower(self) -> Follower:
        def warn(text: str) -> None:
            if not settings.parent:  # whose group gives the same warning
                log.warning(text)

        settings, names = self.settings, [str(driver) for driver in self._drivers]
        common = self.commit_state, names, self._control.send, warn
        if len(names) == 1:
            return Follower(*common)
        place = settings.parent, settings.founds_at, self._driver_address.is_loopback
        return ListFollower(*common, time.monotonic, *place)

    def _listen(self) -> m.Contact:
        """Open whatever other tasks will connect to."""
        return m.Contact(self.endpoint.advertise, token=secrets.token_hex(8))

    def _find_relays(self) -> dict[str, Address]:
        """Return the members that might pass this task's messages on to the driver."""
        return {}

    def _find_driver(self) -> tuple[Address, Address, str, str]:
        # A scheduler may create the driver's name or route only after it has started the tasks.
        settings = self.settings
        choices = settings.advertise, settings.interface
        while True:
            try:
                found = nearest_driver(self._drivers)
                return *found, *own_hosts(*found, *choices, guarded=bool(settings.secret))
            except OSError as error:
                self._check_notice()
                self._keep_waiting(
                    f"no driver at {show_drivers(self._drivers)}: {error}", found=False
                )
                time.sleep(5 * TICK_SECONDS)

    def _await_welcome(self, patience: Patience) -> None:
        commit_state = self.commit_state
        while not self._wait_until(self._answered, TICK_SECONDS):
            patience()
            self._check_notice()
            if self._is_warning_due() and (reason := self._reason_to_wait()):
                self._keep_waiting(reason, found=commit_state.connected)
        if not commit_state.welcome:
            raise dismissal_error(commit_state)
        has_joined.set()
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
        return commit_state.reason_to_wait or self.follower.reason_to_wait()

    def _is_warning_due(self) -> bool:
        waited = time.monotonic() - self._started
        return waited >= min(self._join_warnings.next, self.settings.policy.timeout)

    def _keep_waiting(self, reason: str, *, found: bool) -> None:
        task, group, timeout = self.settings.task, self.settings.group, self.settings.policy.timeout
        waited = time.monotonic() - self._started
        if waited >= timeout:
            error = CollectiveTimeout if found else DriverUnavailable
            raise error(f"{task} could not join group {group!r} in {timeout:g} s: {reason}")
        if self._join_warnings.is_due(waited):
            log.warning(f"{task} has waited {waited:.0f} s to join group {group!r}: {reason}")

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            seen, met, rest = self._heard.count, condition(), deadline - time.monotonic()
            if met or rest <= 0:
                return met
            self._heard.wait(seen, min(rest, TICK_SECONDS))

    def _hear(self, message: m.ToTask | None) -> None:
        """Wake the threads that wait for the driver. It runs on the control thread."""
        self._heard.set()
        with self.news:
            self.news.notify_all()

    def use_store(self, request: m.StoreRequest, timeout: float) -> Any:
        """Return the result of a request to the group's store, which its driver holds."""
        request = replace(request, id=secrets.randbits(63))
        follower, command = self.follower, m.Command("store", self.settings.group, store=request)
        if not isinstance(follower, ListFollower):
            return ask_one(self._drivers[0], command, timeout, self._keys)[0]
        state, deadline = follower.state, time.monotonic() + timeout

        def has_moved() -> bool:
            return follower.term != term or not state.connected or bool(state.dismissed)

        while True:
            term, driver = follower.term, self._drivers[follower.current]
            try:
                rest = max(deadline - time.monotonic(), TICK_SECONDS)
                result, written = ask_one(driver, command, rest, self._keys, has_moved)
                break
            except (DriverUnavailable, ConfigError) as error:
                is_passing = isinstance(error, DriverUnavailable) or has_moved()
                if state.dismissed or time.monotonic() >= deadline or not is_passing:
                    raise
                time.sleep(TICK_SECONDS)
        if written:
            follower.keep(entry := codec.decode(written))
            if follower.term != term:  # a takeover came first, so the new driver lacks it
                state.post(entry)
        return result

    def retire(self, exit_code: int = 0) -> None:
        """Ask to be released at the next safe point."""
        self.commit_state.exit_code = check_exit_code(exit_code)
        self.commit_state.retiring = True
        self.commit_state.post(m.Retire())

    def leave(self, error: str = "") -> None:
        """Tell the driver, with `error` if the task has failed, and close all that it holds."""
        preemption.forget(self)
        with self._resources:
            follower = getattr(self, "follower", None)
            if not follower or (state := follower.state).dismissed:
                return
            stays_until_dismissed = follower.stays_until_dismissed and state.welcome
            if state.connected or stays_until_dismissed:
                self.send_run_report()
                reason = error[:MAX_TEXT].encode(errors="replace").decode()
                state.leave(reason, exiting=self.exiting)
            if stays_until_dismissed:
                self._await_dismissal()
            else:
                self._wait_until(
                    lambda: bool(state.dismissed or not state.connected), _LEAVE_SECONDS
                )

    def _await_dismissal(self) -> None:
        """Stay connected until dismissed, since a majority may need this task's vote."""
        state, started = self.commit_state, time.monotonic()
        hopeful_at, warnings = started, WarningSchedule()
        while not self._wait_until(lambda: bool(state.dismissed), TICK_SECONDS):
            now = time.monotonic()
            hopeful_at = hopeful_at if state.shortage else now
            if now > min(hopeful_at + _LEAVE_SECONDS, started + self._longest_leave()):
                return
            if warnings.is_due(now - started):
                log.warning(
                    f"{state.task} has waited {now - started:.0f} s for the others to confirm "
                    "that it has left"
                )

    def _longest_leave(self) -> float:
        return max(self.settings.policy.timeout, 3 * self.heartbeat_timeout)


def describe(error: BaseException | None) -> str:
    """Return why a task failed, or nothing if this is a clean end."""
    if isinstance(error, Retired | None) or (isinstance(error, SystemExit) and not error.code):
        return ""
    return f"{type(error).__name__}: {error}".removesuffix(": ")
