"""`Driver`, which runs the driver's state machine on a thread, with its socket and its store."""

import math
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import zmq

from groupcomm.config.job import Job
from groupcomm.config.names import check_seconds
from groupcomm.driver.authentication import Authenticator
from groupcomm.driver.job_file import load_job
from groupcomm.driver.layouts import read_layouts
from groupcomm.driver.router import Disconnected, Router
from groupcomm.driver.store import RevocationStore, StateStore
from groupcomm.errors import ArgumentError, ConfigError, DriverUnavailable
from groupcomm.log import log
from groupcomm.protocol import codec
from groupcomm.protocol.driver.actions import (
    Action,
    Forget,
    Log,
    SendMessage,
    Store,
    StoreRevocation,
)
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.registry import Registry
from groupcomm.protocol.messages import Answer, Command
from groupcomm.protocol.task_state import LinkState
from groupcomm.transport.addresses import Address, listening_address
from groupcomm.transport.control.commands import read_answer
from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.keys import ADMIN_SECRET, Keys, read_secret
from groupcomm.transport.processes import has_ended

HEARTBEAT_TIMEOUT = 10.0
_TICK_SECONDS = 0.05
_PROBE_SECONDS = 0.5


class Driver:
    """A driver inside this program. It serves from the moment it is made until `close()`.

    `bind` is HOST:PORT, by default a free port on loopback; `address` is what tasks should join.
    `job` is a `Job` or the path of a job file. With a `state` folder, a later driver on the same
    folder and address takes up the job. `secret` and `admin_secret` default to the environment's;
    off loopback the driver needs a secret, or `insecure=True`. Members that a group cannot go on
    without are evicted once they have been out of reach for `evict_after` seconds.
    """

    def __init__(
        self,
        bind: str = "tcp://127.0.0.1:0",
        *,
        job: Job | str | os.PathLike[str] | None = None,
        state: str | os.PathLike[str] | None = None,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
        secret: str | None = None,
        admin_secret: str | None = None,
        insecure: bool = False,
        evict_after: float | None = None,
    ) -> None:
        if evict_after is not None:
            check_seconds("evict_after", evict_after, or_zero=True)
        if not isinstance(heartbeat_timeout, int | float) or not 0 < heartbeat_timeout <= 86400:
            raise ArgumentError(
                f"heartbeat_timeout must be 0 to 86400 seconds, not {heartbeat_timeout!r}"
            )
        if not isinstance(job, Job | str | os.PathLike | None):
            raise ArgumentError(f"job must be a Job or the path of a job file, not {job!r:.200}")
        job = job if isinstance(job, Job) else Job() if job is None else load_job(job)
        self._secret = read_secret(secret)
        layouts, self._keys = read_layouts(job), Keys(self._secret) if self._secret else None
        self._authenticator = Authenticator(self._keys, read_secret(admin_secret, ADMIN_SECRET))
        wanted = listening_address("the driver", bind, allow_remote=bool(self._keys or insecure))
        if self._keys and self._keys.only_group:
            raise ConfigError(
                "a driver needs the job's secret, and this one is a group's or a site's"
            )
        self._revocation_store = RevocationStore(self._keys) if self._keys else None
        revoked = self._revocation_store.read() if self._revocation_store else []
        self._revokers: set[str] = set()  # the sessions whose `revoke` is about to be answered
        self._store = None if state is None else StateStore(state)
        try:
            self._router = Router(wanted, heartbeat_timeout, self._keys)
        except BaseException:
            if self._store:
                self._store.close()
            raise
        records = self._store.records if self._store else ()
        self._registry = Registry(
            job,
            heartbeat_timeout,
            _new_id,
            records,
            layouts=layouts,
            durable=bool(self._store),
            contain_errors=True,
            sign=self._keys.sign if self._keys else lambda _: b"",
            revoked=revoked + (self._store.revoked if self._store else []),
            evict_after=evict_after,
        )
        self._bound = self._router.address
        everywhere = self._bound.host in ("0.0.0.0", "::")
        self.address = str(
            Address(socket.gethostname(), self._bound.port) if everywhere else self._bound
        )
        self._lock = threading.Lock()  # guards the registry
        self._clock_offset = time.time() - time.monotonic()
        self._found_dead: deque[Task] = deque()
        self._wakeup, self._stopping, self._process = Wakeup(), False, os.getpid()
        self._error: BaseException | None = None
        self._stopped = threading.Event()
        self._silent_members: list[Task] = []
        self._next_ping = 0.0
        self._thread = threading.Thread(target=self._serve, name="groupcomm-driver", daemon=True)
        if restored := self._registry.silent_members():
            threading.Thread(
                target=self._probe_members, args=(restored,), name="groupcomm-probe", daemon=True
            ).start()
        log.info("driver listening", address=self.address)
        self._thread.start()

    def status(self) -> dict[str, Any]:
        """Return the state of every group, as `groupcomm status --json` prints it."""
        status: dict[str, Any] = self._obey(Command("status"))
        return status

    def _advertise_page(self, url: str) -> None:
        with self._lock:
            self._registry.advertise_page(url)
        self._wakeup.ring()

    def _obey(self, command: Command) -> Any:
        """Run a command from this same program, which needs no secret."""
        with self._lock:
            self._check_running()
            answer = self._registry.run_command(command, self._now())
        if command.verb != "status":
            self._wakeup.ring()
        return read_answer(answer)

    def _check_running(self) -> None:
        if self._stopping or self._error:
            raise DriverUnavailable(f"the driver has stopped: {self._error or 'it was closed'}")

    def wait(self) -> None:
        """Block until the driver is closed. Raises what stopped it, if it failed."""
        self._stopped.wait()  # an interrupted `join` can leave a thread marked as ended
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop the driver and free its port. In a forked child, this does nothing."""
        if os.getpid() == self._process:
            self._stopping = True
            self._wakeup.ring()
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._router.socket, self._router.monitor, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        try:
            while True:
                with self._lock:
                    self._step()
                if self._stopping:  # checked after the step, which clears close()'s wake-up
                    return
                timed = self._registry.needs_clock or self._router.suspects or self._silent_members
                poller.poll(math.ceil(_TICK_SECONDS * 1000) if timed else None)
        except BaseException as error:
            self._error = error
            log.error("the driver stopped", reason=str(error))
        finally:
            self._router.close()
            self._wakeup.close()
            if self._store:
                self._store.close()
            self._stopped.set()

    def _step(self) -> None:
        try:
            self._take_events()
            if self._now() >= self._next_ping:
                self._ping_silent_members()
                self._next_ping = self._now() + 5 * _TICK_SECONDS
            self._run_actions()
        except BaseException as error:
            self._error = error  # under the lock, so that nobody reads what was not stored
            raise

    def _now(self) -> float:
        """Return the Unix time, from a clock that never goes back."""
        return self._clock_offset + time.monotonic()

    def _take_events(self) -> None:
        self._wakeup.clear()
        now = self._now()
        for event in self._router.events():
            if isinstance(event, Disconnected):
                self._registry.disconnected(event.session, now, closed=event.closed)
                self._router.forget_moves(self._registry.group_of)
            elif refusal := self._authenticator.refusal(event.message, self._registry.groups):
                self._router.send(event.session, codec.encode(refusal))
            else:
                if isinstance(event.message, Command) and event.message.verb == "revoke":
                    self._revokers.add(event.session)
                self._registry.received(event.session, event.message, now)
        while self._found_dead:
            if (task := self._found_dead.popleft()).link is LinkState.SILENT:
                self._registry.disconnected(task.session, now, closed=True)
        self._registry.confirm_deaths(has_ended)

    def _ping_silent_members(self) -> None:
        """Find out which of the doubtful connections are gone, and which have come back.

        A task that holds the GIL reconnects without sending anything, so only a ping finds it.
        """
        now = self._now()
        for lost in self._router.ping_suspects():
            self._registry.disconnected(lost.session, now, closed=False)
        self._silent_members = self._registry.silent_members()
        for task in self._silent_members:
            if self._router.ping(task.session):
                self._router.suspects.add(task.session)
                self._registry.reachable(task.session, now)

    def _run_actions(self) -> None:
        """Store, then send, then log. A group whose record could not be encoded sends nothing."""
        registry = self._registry
        actions = registry.drain(self._now())
        rows, unencodable = {}, set()
        for record in (action.record for action in actions if isinstance(action, Store)):
            unencodable.add(record.name)
            with registry.contained(record.name):
                rows[record.name] = codec.encode_record(record)
                unencodable.remove(record.name)
        revoked = [action for action in actions if isinstance(action, StoreRevocation)]
        if self._store and (rows or revoked):
            forgotten = (action.group for action in actions if isinstance(action, Forget))
            self._store.save(rows.items(), forgotten, revoked)
        elif revoked or self._revokers:
            actions = self._keep_revocations(revoked, actions)
        self._revokers.clear()
        for action in actions:
            if isinstance(action, SendMessage) and action.sessions:
                group = registry.group_of(action.sessions[0])
                if group not in unencodable:
                    with registry.contained(group):
                        self._send(action)
        for action in actions:
            if isinstance(action, Log):
                getattr(log, action.level)(action.event, **action.fields)

    def _keep_revocations(
        self, revoked: list[StoreRevocation], actions: list[Action]
    ) -> list[Action]:
        """Store revocations when there is no state folder. A failure goes to `groupcomm revoke`."""
        try:
            if self._revocation_store:
                self._revocation_store.save(revoked)
        except ConfigError as error:
            log.error("could not store a revocation", reason=str(error))
            failure = Answer(error=str(error), is_temporary=True)
            return [
                SendMessage(each.sessions, failure)
                if isinstance(each, SendMessage) and not self._revokers.isdisjoint(each.sessions)
                else each
                for each in actions
            ]
        return actions

    def _send(self, action: SendMessage) -> None:
        payload = codec.encode(action.message)
        # One copy of a large message serves every task.
        shared = zmq.Frame(payload) if len(payload) > 1024 else payload
        for session in action.sessions:
            self._router.send(session, shared)

    def _probe_members(self, tasks: list[Task]) -> None:
        """After a restart, find the members that died while no driver was watching.

        Such a member's port refuses connections.
        """
        time.sleep(_PROBE_SECONDS)
        for task in tasks:
            contact = task.member.contact
            if task.link is not LinkState.SILENT or not contact.port or self._stopping:
                continue
            try:
                socket.create_connection(
                    (contact.host or "localhost", contact.port), _PROBE_SECONDS
                ).close()
            except ConnectionRefusedError:
                self._found_dead.append(task)
            except OSError:
                continue


# What a task may be given: an address, several with commas between them, or a list.
Drivers = str | Driver | Sequence[str | Driver]


def _new_id() -> str:
    return secrets.token_hex(8)
