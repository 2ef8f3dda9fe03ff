"""Gives launchers their ranks, and decides when all the launchers of a job restart their tasks.

The launchers of one job make a *launch*. None of this is stored: each report repeats all that its
launcher knows, so a new driver has the whole picture within a second.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import NamedTuple

from groupcomm.config.limits import MAX_LAUNCHERS, MAX_TASKS, MAX_TEXT
from groupcomm.config.names import listing
from groupcomm.errors import ConfigError
from groupcomm.protocol.driver.arrivals import Arrivals
from groupcomm.protocol.driver.group.roster import Task
from groupcomm.protocol.driver.group.state import GroupState
from groupcomm.protocol.messages import LauncherReport
from groupcomm.protocol.task_state import Dismissal

REPORT_SECONDS = 1.0
# A launcher that has been silent for this long, and whose tasks have died, is taken for dead.
SILENCE_SECONDS = 3 * REPORT_SECONDS
_OVERDUE_SECONDS = 2 * REPORT_SECONDS
_TIME_DIGITS = 18  # an attempt's id begins with its time in microseconds
_SITE_LAUNCHERS = 8  # at a time, for a site with its own secret
_ATTEMPT_ID = re.compile(rf"([0-9]{{{_TIME_DIGITS}}}-.{{1,100}})?")


class Assignment(NamedTuple):
    """The driver's answer to a launcher's report."""

    wait: str = ""  # why the launcher may not start its tasks yet or, once finished, leave
    ranks: tuple[int, ...] = ()
    size: int = 0
    host: str = ""  # of the launcher that holds rank 0
    port: int = 0
    attempt: int = 0
    failing: bool = False  # this attempt has failed, and its tasks must stop
    failure: str = ""  # why the latest attempt to fail did so
    done: bool = False  # every launcher's tasks have finished
    shares_driver: bool = False  # another job is at this driver too
    heartbeat_timeout: float = 0.0
    attempt_id: str = ""  # which the attempt's tasks carry in their hellos
    # Where survivors heal: whether each task of the job is running, or has finished or failed.
    outcomes: dict[str, str] | None = None
    is_early: bool = False  # nothing runs yet, and launchers have not come for all ranks
    doubted: tuple[str, ...] = ()  # absent members' processes, for the launcher to check


@dataclass
class _Launcher:
    report: LauncherReport
    heard: float

    def ranks(self) -> Iterator[int]:
        report = self.report
        ended = set(report.ended if report.max_restarts < 0 else ())
        return (r for task, r in zip(report.tasks, report.ranks, strict=True) if task not in ended)


@dataclass(eq=False)
class _Launch:
    """One job: its launchers, their ranks and the current restart attempt."""

    group: str  # the one that the launchers' secret opens, or else the default one
    size: int
    max_restarts: int
    programs: set[str] = field(default_factory=set)  # the digests of its command lines
    launchers: dict[str, _Launcher] = field(default_factory=dict)
    given: set[int] = field(default_factory=set)  # the ranks that anyone has had
    ran: set[int] = field(default_factory=set)  # the ranks that may have run this attempt
    finished: set[int] = field(default_factory=set)  # the ranks that have finished this attempt
    outcomes: dict[str, str] = field(default_factory=dict)  # by task, oldest first
    arrivals: Arrivals = field(default_factory=lambda: Arrivals(SILENCE_SECONDS))
    master: tuple[str, int] = ("", 0)
    heard: float = 0.0
    attempt: int = 0
    attempt_id: str = ""
    failing: bool = False
    failure: str = ""
    lost: tuple[str, ...] = ()
    done: bool = False
    ending: bool = False  # a launcher has gone because its tasks finished

    @property
    def filled(self) -> bool:
        return len(self.given) >= self.size

    @property
    def is_over(self) -> bool:
        used_up = self.attempt > self.max_restarts
        return self.max_restarts >= 0 and (self.done or self.ending or used_up)

    def tasks(self) -> set[str]:
        return {task for each in self.launchers.values() for task in each.report.tasks}

    def held_ranks(self) -> set[int]:
        return {rank for each in self.launchers.values() for rank in each.ranks()}

    def free_ranks(self) -> list[int]:
        """Return the ranks that no launcher holds, with those never assigned first."""
        free = set(range(self.size)) - self.held_ranks()
        return sorted(free, key=lambda rank: (rank in self.given, rank))

    def all_are(self, *states: str) -> bool:
        reports = (each.report for each in self.launchers.values())
        return all(r.attempt == self.attempt and r.state in states for r in reports)

    def reason_to_wait(self, state: str) -> str:
        if self.failing:  # a failed attempt ends once every launcher has stopped its tasks
            return ""
        missing = {*self.free_ranks()} - (self.finished if state == "finished" else set())
        if not self.attempt and state != "finished":  # tasks need only rank 0's address to start
            missing &= set() if self.ran else {0}
        return f"no launcher holds rank {listing(map(str, sorted(missing)))}" if missing else ""

    def begin(self, attempt: int, attempt_id: str) -> None:
        self.attempt, self.attempt_id, self.failing = attempt, attempt_id, False
        self.ran, self.finished = set(), set()

    def note_outcomes(self, report: LauncherReport, unended: str) -> None:
        if self.max_restarts >= 0:
            return
        known = dict.fromkeys(report.ended, "finished") | dict.fromkeys(report.failed, "failed")
        for task in report.tasks:
            self.outcomes.pop(task, None)
            self.outcomes[task] = known.get(task, unended)
        while len(self.outcomes) > MAX_TASKS:
            del self.outcomes[next(iter(self.outcomes))]

    def fail(self, failure: str, lost: tuple[str, ...]) -> None:
        if self.max_restarts >= 0 and not (self.failing or self.done):
            self.failing, self.failure, self.lost = True, failure[:MAX_TEXT], lost


class Launches:
    """Sorts the launchers at one driver into jobs, and answers their reports."""

    def __init__(
        self,
        groups: Mapping[str, GroupState],
        heartbeat_timeout: float,
        new_id: Callable[[], str],
        *,
        restarted: bool,
    ) -> None:
        self._groups, self._patience = groups, heartbeat_timeout + SILENCE_SECONDS
        self._heartbeat_timeout, self._new_id = heartbeat_timeout, new_id
        self._launches: list[_Launch] = []
        self._asking_since: dict[str, float] = {}
        self._lost: dict[str, _Launch] = {}  # the launchers that were taken for dead
        # After a restart, the launchers that hold ranks get time to say so.
        self._informed_at: float | None = None if restarted else 0.0
        self.started: float | None = None

    def start_over(self) -> None:
        """Forget all launches after a takeover. The launchers' next reports rebuild them."""
        self._launches, self._lost, self._informed_at = [], {}, None

    def has_launchers(self, now: float) -> bool:
        """Whether any launcher still reports here."""
        launchers = (each for launch in self._launches for each in launch.launchers.values())
        return any(now < each.heard + SILENCE_SECONDS for each in launchers)

    def ended_tasks(self, peer: str) -> set[str]:
        """Return the tasks of `peer`'s job that their launchers will not start again."""
        launches = (launch for launch in self._launches if peer in launch.tasks())
        reports = (each.report for launch in launches for each in launch.launchers.values())
        return {task for r in reports if r.max_restarts < 0 for task in r.ended}

    def tasks_with(self, peers: Collection[str]) -> set[str]:
        """Return the tasks that the launchers of these tasks' jobs start."""
        jobs = (launch.tasks() for launch in self._launches)
        return {task for tasks in jobs if not tasks.isdisjoint(peers) for task in tasks}

    def check_site(self, job: str, site: str, report: LauncherReport, now: float) -> None:
        """Raise `ConfigError` if a site's launcher names other tasks, or the site has too many."""
        if {*report.tasks, *report.ended} != {site} or len(report.tasks) > 1:
            raise ConfigError(f"the secret lets only {site!r} serve: give -n 1, and no prefix")
        self._forget_silent_launchers(report.id, now)
        ours = [launch for launch in self._launches if launch.group == job]
        if sum(len(each.launchers.keys() - {report.id}) or 1 for each in ours) > _SITE_LAUNCHERS:
            raise ConfigError(f"{site} has more than {_SITE_LAUNCHERS} launchers")

    def hear(self, group: str, report: LauncherReport, now: float) -> Assignment:
        """Handle a launcher's report, and return its instructions."""
        _check(report)
        informed = self._is_informed(report, now)
        self._forget_silent_launchers(report.id, now)
        if not (report.ranks or informed):
            return Assignment("the driver gives the launchers that hold ranks time to say so")
        launch = self._launch_of(group, report, now)
        if launch is None:
            return Assignment("it is not yet known whether the job's other launchers are alive")
        launch.heard = now
        if len(launch.programs) < MAX_LAUNCHERS:
            launch.programs.add(report.program)
        if not (report.ranks or report.id in launch.launchers):
            self._give_ranks(launch, report, now)
        if known := launch.launchers.get(report.id):
            # It may have missed the answer that gave it its ranks.
            report = replace(report, ranks=known.report.ranks) if report.ranks else known.report
        elif report.ranks:
            report = self._readmit(launch, report)
        else:
            return Assignment("the job's other launchers have yet to come")
        self._take(launch, report, now)
        if informed:
            self._advance(launch, now)
        return Assignment(
            launch.reason_to_wait(report.state),
            report.ranks,
            launch.size,
            *launch.master,
            launch.attempt,
            launch.failing,
            launch.failure,
            launch.done,
            any(each is not launch and each.group == group for each in self._launches),
            self._heartbeat_timeout,
            launch.attempt_id,
            launch.outcomes,
            not (launch.filled or launch.ran),
        )

    def _give_ranks(self, launch: _Launch, report: LauncherReport, now: float) -> None:
        """Give a new launcher its ranks, together with those that have waited for it."""
        former, free = report.former_ranks, launch.free_ranks()
        if len({*former} & {*free}) == len(former) == len(report.tasks):
            launch.arrivals.forget(report)
            self._assign(launch, report, former, now)
            return
        unclaimed = [] if launch.ran else [rank for rank in free if rank not in launch.given]
        # If other hosts have reclaimed their former ranks, wait for rank 0's host to do so too.
        is_patient = bool(launch.given) and 0 in unclaimed
        for each in launch.arrivals.release(report, len(unclaimed), now, is_patient=is_patient):
            if each.id == report.id or len(each.tasks) <= len(launch.free_ranks()):
                self._assign(launch, each, _find_ranks(launch, each), now)

    def _assign(
        self, launch: _Launch, report: LauncherReport, ranks: tuple[int, ...], now: float
    ) -> None:
        if not launch.ran.isdisjoint(ranks):
            launch.fail(f"the launcher of {listing(report.tasks)} replaces a lost one", ())
        self._take(launch, replace(report, ranks=ranks, attempt=launch.attempt), now)

    def _next_attempt_id(self, launch: _Launch, now: float) -> str:
        """Return an id based on the time, so that it also sorts after other drivers' attempts."""
        earlier = int(launch.attempt_id[:_TIME_DIGITS] or 0)
        return f"{max(earlier + 1, int(now * 1e6)):0{_TIME_DIGITS}}-{self._new_id()}"

    def _is_informed(self, report: LauncherReport, now: float) -> bool:
        """Whether every launcher that holds ranks has had time to find this driver."""
        is_moving = report.has_list and report.ranks and not self.has_launchers(now)
        if self._informed_at is None or (is_moving and now >= self._informed_at):
            self._informed_at = now + SILENCE_SECONDS
        is_young = self.started is None or now < self.started + SILENCE_SECONDS
        return now >= self._informed_at and not (report.has_list and is_young)

    def _launch_of(self, group: str, report: LauncherReport, now: float) -> _Launch | None:
        """Return the launcher's job, which may be a new one, or None if it must ask again."""
        ours = [launch for launch in self._launches if launch.group == group]
        for launch in ours:
            if report.id in launch.launchers or report.id in launch.arrivals:
                return launch
        if report.id in self._lost and self._lost[report.id].is_over and report.state != "finished":
            raise ConfigError("this launcher was out of the driver's reach, and its job has ended")
        if sum(len(launch.launchers) or 1 for launch in self._launches) >= MAX_LAUNCHERS:
            raise ConfigError(f"the driver is full, with {MAX_LAUNCHERS} launchers")
        gate = self._groups[group].spec.min_tasks if group in self._groups else None
        size = max(report.size, gate or 0)
        ours.sort(key=lambda launch: (report.program not in launch.programs, launch.filled))
        for launch in (launch for launch in ours if self._may_belong(launch, report, size)):
            if not report.ranks and self._awaits_holders(launch, report, now):
                return None
            free = launch.free_ranks()
            fits = len(free) >= len(report.tasks) and set(report.ranks) <= set(free)
            if fits or report.program in launch.programs:
                break
        else:
            launch = _Launch(group, size, report.max_restarts)
            self._launches.append(launch)
        if launch.max_restarts != report.max_restarts:
            theirs = launch.max_restarts
            flag = f"--max-restarts {theirs}" if theirs >= 0 else "no --max-restarts"
            raise ConfigError(f"the job at this driver has {flag}: give all its launchers the same")
        if report.size > launch.size and launch.max_restarts >= 0:
            raise ConfigError(
                f"the job at this driver has {launch.size} ranks, and this launcher counts "
                f"{report.size}: give all its launchers the same --min-tasks"
            )
        if not any(task.acknowledged for task in self._records(launch.tasks())):
            launch.size = max(launch.size, report.size)  # the largest start gate applies
        return launch

    def _may_belong(self, launch: _Launch, report: LauncherReport, size: int) -> bool:
        """Whether a new launcher, which counts `size` tasks in its job, may be part of this one."""
        if launch.is_over:
            return False
        same_program, same_size = report.program in launch.programs, size == launch.size
        needs_others = size > len(report.tasks)
        if not launch.launchers:
            return same_size and needs_others and launch.max_restarts == report.max_restarts
        if launch.ending and launch.filled:
            # This is the next job, unless it comes to replace tasks in a group that goes on.
            going_on = any(task.reachable for task in self._records(launch.tasks()))
            return going_on and same_program and (same_size or not needs_others)
        return same_program or (same_size and needs_others)

    def _awaits_holders(self, launch: _Launch, report: LauncherReport, now: float) -> bool:
        """Whether a new launcher should wait, as some ranks' holders may turn out to be dead."""
        since = self._asking_since.setdefault(report.id, now)
        short = len(launch.free_ranks()) < len(report.tasks)
        wanted = since if short else since - _OVERDUE_SECONDS
        unheard = any(each.heard < wanted for each in launch.launchers.values())
        return unheard and now < since + self._patience

    def _readmit(self, launch: _Launch, report: LauncherReport) -> LauncherReport:
        """Take back a launcher that was presumed dead, or that only an earlier driver knew."""
        if launch.max_restarts >= 0 and not set(report.ranks) <= set(launch.free_ranks()):
            raise ConfigError("this launcher was out of the driver's reach, and lost its ranks")
        if report.attempt > launch.attempt:
            launch.begin(report.attempt, report.attempt_id)
        if report.state == "finished" and report.attempt == launch.attempt:
            launch.ran.update(range(launch.size))  # as its tasks may have needed all the others
        if launch.held_ranks().isdisjoint(_Launcher(report, 0.0).ranks()):
            return report
        return replace(report, ranks=_find_ranks(launch, report))

    def _take(self, launch: _Launch, report: LauncherReport, now: float) -> None:
        """Record a launcher's report in its job."""
        launch.launchers[report.id] = _Launcher(report, now)
        self._lost.pop(report.id, None)
        launch.given.update(report.ranks)
        if report.state == "running" and report.attempt == launch.attempt:
            launch.ran.update(report.ranks)
        if report.state == "finished" and report.attempt == launch.attempt:
            launch.finished.update(report.ranks)
            launch.ending |= launch.max_restarts < 0
        if launch.max_restarts >= 0 and not launch.attempt_id:
            launch.attempt_id = report.attempt_id or self._next_attempt_id(launch, now)
        launch.note_outcomes(report, unended="running")
        if 0 in launch.launchers[report.id].ranks():
            launch.master = report.host, report.port
        if report.failure and report.attempt == launch.attempt:
            launch.fail(report.failure, report.ended)
        if report.state in ("done", "left"):
            self._remove(launch, report.id, "was stopped")

    def _remove(self, launch: _Launch, key: str, how: str) -> None:
        report = launch.launchers[key].report
        if report.state in ("running", "left") and report.attempt == launch.attempt:
            launch.fail(f"the launcher of {listing(report.tasks)} {how}", report.tasks)
        self._stop_tasks(launch)
        del launch.launchers[key]
        unreplaced = tuple({*report.tasks} - launch.tasks())
        launch.note_outcomes(replace(report, tasks=unreplaced), unended="failed")
        if report.state == "done":
            launch.ending = True
        elif not launch.filled:
            launch.given -= set(report.ranks)  # the job never began, so a rerun starts afresh
            for task in unreplaced:
                launch.outcomes.pop(task, None)

    def _advance(self, launch: _Launch, now: float) -> None:
        self._stop_tasks(launch)
        if launch.failing and launch.all_are("stopped", "finished"):
            launch.begin(launch.attempt + 1, self._next_attempt_id(launch, now))
        elif launch.max_restarts >= 0 and not launch.failing and launch.all_are("finished"):
            launch.done = launch.finished.issuperset(range(launch.size))

    def _stop_tasks(self, launch: _Launch) -> None:
        """Dismiss a failed attempt's tasks from every group, so that their calls raise at once."""
        if launch.failing:
            for group in self._groups.values():
                group.stop_for_restart(launch.attempt_id, launch.failure, launch.lost)

    def _forget_silent_launchers(self, speaker: str, now: float) -> None:
        for launch in self._launches:
            launch.arrivals.forget_silent(now)
            for key, launcher in list(launch.launchers.items()):
                if key != speaker and self._is_dead(launcher, now):
                    self._remove(launch, key, "was lost")
                    self._lost[key] = launch
        while len(self._lost) > MAX_LAUNCHERS:
            del self._lost[next(iter(self._lost))]
        self._launches = [
            launch
            for launch in self._launches
            # Tasks that finish quickly may do so before the job's other launchers have come.
            if launch.launchers
            or launch.arrivals
            or (launch.ending and not launch.filled and now < launch.heard + self._patience)
        ]
        asking = self._asking_since.items()
        self._asking_since = {
            key: since for key, since in asking if now < since + 2 * self._patience
        }

    def _is_dead(self, launcher: _Launcher, now: float) -> bool:
        silence = now - launcher.heard
        if silence < SILENCE_SECONDS:
            return False
        records = list(self._records(set(launcher.report.tasks)))
        if any(task.reachable for task in records):
            return False
        evicted = any(task.dismissal is Dismissal.EVICTED for task in records)
        return evicted or silence >= self._patience

    def _records(self, names: set[str]) -> Iterator[Task]:
        for group in self._groups.values():
            yield from filter(None, map(group.roster.latest, names))


def _find_ranks(launch: _Launch, report: LauncherReport) -> tuple[int, ...]:
    free, wanted = launch.free_ranks(), len(report.tasks)
    if len(free) < wanted and launch.max_restarts >= 0:
        raise ConfigError(
            f"the job at this driver has {launch.size} ranks, of which {len(free)} are "
            f"free, and this launcher has {wanted} tasks. Live launchers hold the others, and "
            "under --max-restarts a job cannot grow beyond the --min-tasks that it began with"
        )
    held = launch.held_ranks()
    beyond = (rank for rank in count(launch.size) if rank not in held)
    return tuple(sorted(islice(chain(free, beyond), wanted)))


def _check(report: LauncherReport) -> None:
    texts = report.id, report.program, report.host, report.place, *report.tasks, *report.ended
    if not 0 < len(report.tasks) <= report.size <= MAX_TASKS:
        raise ConfigError(f"a job can have 1 to {MAX_TASKS} tasks, and not {report.size}")
    fitting = len(report.ranks) in (0, len(report.tasks)) and max(map(len, texts)) <= MAX_TEXT
    if not (report.id and fitting and _ATTEMPT_ID.fullmatch(report.attempt_id)):
        raise ConfigError("the launcher's report makes no sense")
