"""`coordinate` and `Coordinator`, the interface of the task that runs the rounds."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from groupcomm.collectives.executor import Policy
from groupcomm.config.names import check_count, check_name, listing
from groupcomm.driver.server import Drivers
from groupcomm.errors import (
    ArgumentError,
    CollectiveTimeout,
    ConfigError,
    OutOfGroup,
    RoundAborted,
    TooFewReplies,
)
from groupcomm.log import WarningSchedule, log
from groupcomm.protocol import codec
from groupcomm.rounds.aggregation import Result
from groupcomm.rounds.coordinator.kinds import Kind, find_kind
from groupcomm.rounds.coordinator.round import Round
from groupcomm.rounds.coordinator.session import CoordinatorSession
from groupcomm.rounds.coordinator.sessions import CoordinatorSessions
from groupcomm.rounds.plan import Op, RoundPlan, make_plan
from groupcomm.runtime.session import describe
from groupcomm.runtime.settings import check_timeout, read_settings
from groupcomm.transport.messages.framing import TICK_SECONDS, Patience


def coordinate(
    driver: Drivers | None = None,
    *,
    group: str = "default",
    task: str | None = None,
    min_tasks: int | None = None,
    timeout: float = 600.0,
    on_failure: str = "heal",
    on_timeout: str = "raise",
    secret: str | None = None,
    project: str | None = None,
    port: int = 0,
    rejoin: bool = False,
) -> "Coordinator":
    """Join a group as its coordinator, and return once `min_tasks` tasks, this one too, have come.

    The arguments are those of `groupcomm.join`, and three more. `project` selects that project's
    entries in the job file. Sites connect to `port`, which by default is any free one. With
    `rejoin`, the coordinator comes back by itself after an outage.
    """
    if project is not None:
        check_name("project", project)
    if check_count("port", port, least=0) > 65535:
        raise ArgumentError(f"port must be at most 65535, not {port}")
    policy = Policy(timeout, on_failure, on_timeout)
    session = CoordinatorSession(
        read_settings(driver, group, task, min_tasks, policy, secret), port
    )
    return Coordinator(CoordinatorSessions(session, rejoin=bool(rejoin)), project)


class Coordinator:
    """Runs rounds over a group's sites, one at a time. Get one from `coordinate`."""

    def __init__(self, sessions: CoordinatorSessions, project: str | None) -> None:
        welcome = sessions.last.commit_state.welcome
        assert welcome
        self._sessions, self._project = sessions, project
        self._job: dict[str, Any] = codec.unpack(welcome.rounds)
        self._abort: str | None = None
        self._in_round = threading.Lock()

    @property
    def task(self) -> str:
        """This task's name."""
        return self._session.commit_state.task

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the current sites, in natural order."""
        return self._sessions.current().sites()

    def round(
        self,
        name: str,
        value: Any = None,
        kind: str = "broadcast",
        op: Op = "mean",
        targets: Iterable[str] | None = None,
        min_responses: int | None = None,
        grace: float = 0.0,
        timeout: float | None = None,
        *,
        max_age: int = 0,
        trim: float | None = None,
        like: Any = None,
        hop_timeout: float | None = None,
        transform: Callable[[Any], Any] | str | None = None,
        function: Callable[..., Any] | str | None = None,
        values: Mapping[str, Any] | None = None,
        retain: bool = False,
    ) -> Result:
        """Send the value to the sites, and return the aggregate of their replies.

        The round ends when all `targets` have answered, `grace` seconds after `min_responses` have,
        or at the `timeout`. An entry for `name` in the job file overrides these arguments, all of
        which docs/rounds.md describes.

        Raises `TooFewReplies` or `RoundAborted`; the next round can go ahead after either.
        """
        if isinstance(targets, Iterable) and isinstance(values, Mapping):
            targets = (targets,) if isinstance(targets, str) else tuple(targets)
            if strays := [repr(site) for site in values if site not in targets]:
                raise ArgumentError(f"values has {listing(strays)}, which targets lacks")
        settings = {
            "kind": kind,
            "op": op,
            "targets": targets,
            "min_responses": min_responses,
            "grace": grace,
            "timeout": timeout,
            "max_age": max_age,
            "trim": trim,
            "like": like,
            "hop_timeout": hop_timeout,
            "transform": transform,
            "function": function,
            "values": values,
            "retain": retain,
        }
        return self._run(name, value, self._plan(name, settings))

    def _plan(self, name: str, settings: dict[str, Any]) -> RoundPlan:
        if settings.get("timeout") is None:
            settings = settings | {"timeout": self._session.settings.policy.timeout}
        return make_plan(settings, self._job.get(check_name("name", name), {}), self._project)

    def _run(
        self,
        name: str,
        value: Any,
        plan: RoundPlan,
        limit: float = math.inf,
        cancel_reason: Callable[[], str] = str,
    ) -> Result:
        def check() -> None:
            if reason := self._abort or cancel_reason():
                raise RoundAborted(f"round {name!r} was aborted: {reason}", self.task, reason)

        kind = find_kind(plan.kind)
        if not self._in_round.acquire(blocking=False):
            raise ConfigError("a coordinator runs one round at a time, and one is running")
        try:
            self._abort = None
            while True:
                session = self._open_session(check)
                session.retire_if_asked()
                session.begin_round(name, check)
                try:
                    return _attempt(kind, Round(session, name, value, plan, limit), session)
                except (OutOfGroup, TooFewReplies):
                    if not (session.rejoins and session.is_out_by_outage()):
                        raise
        finally:
            self._in_round.release()

    @property
    def _session(self) -> CoordinatorSession:
        return self._sessions.last

    def _open_session(self, patience: Patience = lambda: None) -> CoordinatorSession:
        session = self._sessions.current(patience)
        session.check_open()
        return session

    def flush(self) -> tuple[str, ...]:
        """Wait until the pushes so far have arrived. Returns the sites that did not get theirs.

        It gives up on a site that makes no progress, and names it in a warning.
        """
        while True:
            session = self._open_session()
            session.await_pushes()
            if not (session.rejoins and session.is_out_by_outage()):
                return session.report_unreached()

    def wait_for(
        self, sites: int | Iterable[str], *, timeout: float | None = None
    ) -> tuple[str, ...]:
        """Wait until there are this many sites, or those of these names. Returns all the sites."""
        session = self._session
        limit = session.settings.policy.timeout if timeout is None else check_timeout(timeout)
        names: Iterable[Any] = [sites] if isinstance(sites, str) else ()
        if isinstance(sites, Iterable):
            count, names = 0, [check_name("a site's name", name) for name in names or sites]
        else:
            count = check_count("sites", sites, least=0)
        started, warnings = session.now(), WarningSchedule()
        while True:
            session = self._open_session()
            with session.news:
                present, waited = session.sites(), session.now() - started
                absent = tuple(name for name in names if name not in present)
                if not absent and len(present) >= count:
                    return present
                whom = listing(absent) or f"{count - len(present)} more sites"
                if waited >= limit:
                    raise CollectiveTimeout(f"{whom} did not join within {limit:g} s", absent)
                if warnings.is_due(waited):
                    log.warning(f"{self.task} has waited {waited:.0f} s for {whom} to join")
                session.news.wait(TICK_SECONDS)

    def abort(self, reason: str = "the coordinator called it off") -> None:
        """End the running round with `RoundAborted`. Call it from a thread or a signal handler."""
        self._abort = str(reason) or "no reason was given"

    def retire(self, exit_code: int = 0) -> None:
        """Leave before the next round, which raises `Retired`. The sites wait for a successor."""
        self._session.retire(exit_code)

    def close(self) -> tuple[str, ...]:
        """End the run, and so each site's loop. It begins with `flush`, and returns the same."""
        self._sessions.close()
        return self._session.unreached

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._sessions.close(describe(error))


def _attempt(kind: Kind, round: Round, session: CoordinatorSession) -> Result:
    """Run a round, and note how it went."""
    started = session.now()

    def finish(outcome: str, result: Result) -> Result:
        result = replace(result, duration=session.now() - started)
        session.reports.add(round.name, outcome, result, session.now())
        return result

    try:
        result = kind(round)
    except TooFewReplies as error:
        if isinstance(error.result, Result):
            error.result = finish("too few replies", error.result)
        raise
    except RoundAborted as error:
        finish("aborted", Result(None, missing={error.task: error.reason}))
        raise
    if not isinstance(result, Result):
        raise ConfigError(
            f"the kind {round.settings.kind!r} must return a Result, not {result!r:.200}"
        )
    return finish("done", result)
