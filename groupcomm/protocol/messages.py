"""The messages between tasks and the driver. `proto/control.proto` has the same fields.

Every message is idempotent: after a reconnection both sides repeat what still matters.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from groupcomm.protocol.run_report import IncidentKind, RunReport
from groupcomm.protocol.task_state import Dismissal
from groupcomm.protocol.topology import Rearrangement, Topology

PROTOCOL = 5  # drivers refuse a `Hello` or a `Command` with any other
# The roles in a group that runs rounds. A task that makes collective calls has none.
COORDINATOR, SITE = "coordinator", "site"
# After an outage, the longest time between the first task's reconnection and the last one's.
REDIAL_SECONDS = 2.0
LATE = "it is late"  # begins the reason for evicting a task that a training run has waited for


@dataclass(frozen=True)
class Contact:
    """Where a task listens, and where it runs.

    Tasks with the same non-empty `domain` can share memory, and those with the same `machine` share
    a network interface. `region` is the user's label. `token` is a random id of the listener, and
    names its Unix socket. `process` lets a launcher or a driver on the same host check whether the
    task has ended.
    """

    host: str = ""
    port: int = 0
    domain: str = ""
    token: str = ""
    machine: str = ""
    region: str = ""
    process: str = ""


@dataclass(frozen=True)
class Region:
    """Tasks with fast links among them. The `slow` ones are on hosts with no fast link at all."""

    name: str
    tasks: tuple[str, ...]
    slow: tuple[str, ...] = ()

    def without(self, left: set[str]) -> "Region":
        stayed = (
            tuple(task for task in each if task not in left) for each in (self.tasks, self.slow)
        )
        return Region(self.name, *stayed)


@dataclass(frozen=True)
class Member:
    """One incarnation of a task, as a view lists it."""

    name: str
    incarnation: int
    contact: Contact
    role: str = ""
    serial: int = 0  # of the site's own secret, if it has one


@dataclass(frozen=True)
class Failure:
    """Why a call raises on every task. `details` has one entry a task, where the kind needs it."""

    kind: str  # mismatch, failed, timeout, root_lost, membership
    tasks: tuple[str, ...] = ()
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Admission:
    """A request, made at a safe point, to let tasks in and out."""

    admit: bool = True
    release: bool = True
    with_state: bool = False
    count: int = 0
    names: tuple[str, ...] = ()
    keep_last: bool = False  # release nobody if that would leave no member
    only: tuple[str, ...] = ()  # if given, other retiring tasks stay for now


@dataclass(frozen=True)
class Resources:
    """What a task has. `disk` is the free space in its working folder when it joined."""

    hostname: str = ""
    cpus: float = 0.0
    memory: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Revocation:
    """Revokes the site's secrets up to this serial. `seal` is a driver's signature."""

    site: str
    serial: int
    seal: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Revocations:
    """All of a group's revocations. Tasks keep them, and repeat them in every hello."""

    revoked: tuple[Revocation, ...] = ()


@dataclass(frozen=True, order=True)
class Term:
    """A period in which one driver leads a group. `driver` is unique to that process."""

    number: int = 0
    driver: str = ""


@dataclass(frozen=True)
class Presence:
    """The state of a task that has a list of drivers, as it reports it to one of them."""

    term: Term = Term()  # the highest that it has followed
    incarnation: int = 0  # once it is a member
    is_chosen: bool = False  # this is the driver that it follows, or asks to admit it
    seeks: bool = False  # it lacks a driver with a majority, and would follow this one
    may_found: bool = False  # it has found no driver that serves the group
    is_out: bool = False  # it has been dismissed, or is closing, and will answer no more
    heard: int = 0  # the number of the highest term that any driver has named
    offer: "Offer | None" = None  # the last that it accepted for its next epoch
    parent: str = ""  # the group whose majority decides for this one too
    seal: bytes = field(default=b"", repr=False)  # the signature of its last verdict
    is_first: bool = False  # this driver is first on its list
    leader: str = ""  # the address of the driver that it follows, if that is another
    leaders_page: str = ""


@dataclass(frozen=True)
class Hello:
    """Opens every connection. A member gives its `group_id` and `epoch`; a newcomer has none."""

    group: str
    task: str
    contact: Contact
    min_tasks: int = 0
    launched: int = 0
    replacement: bool = False
    group_id: str = ""
    epoch: int = 0
    protocol: int = PROTOCOL
    role: str = ""
    resources: Resources = Resources()
    tls: bool = False
    credential: bytes = field(default=b"", repr=False)
    rank: int = -1  # its place among the founders; those without one follow, by name
    follows: str = ""  # an earlier group: this one starts once its survivors have all come
    awaited: tuple[str, ...] = ()  # the tasks of that earlier group
    attempt: str = field(default="", repr=False)  # under --max-restarts; later ones sort higher
    relay: str = ""  # the member through which this connection runs
    presence: Presence | None = None  # if it has a list of drivers
    serial: int = 0  # of the site's own secret, if it has one
    revoked: tuple[Revocation, ...] = ()
    launched_as: str = field(default="", repr=False)  # with an attempt: "RANK LAUNCHER"

    def has_rank_of(self, other: "Hello") -> bool:
        """Whether two different launchers have given these tasks the same rank."""
        own, theirs = self.launched_as.split(), other.launched_as.split()
        return own != theirs and own[:1] == theirs[:1]

    @property
    def replaces_a_member(self) -> bool:
        """Whether the task needs a running group's state. A group that runs rounds has none."""
        return self.replacement and not self.role


@dataclass(frozen=True)
class LinkVitals:
    """A link to another machine. `rate` is the best of its last few samples, in bytes a second."""

    peer: str
    rate: float = 0.0
    is_new: bool = False  # there has been a sample since the last report
    relay: str = ""


@dataclass(frozen=True)
class StepVitals:
    """Where a task of a training run is, in seconds. With no `limit`, it has nobody evicted."""

    waited: float = 0.0  # for the other tasks, without a break and up to now
    in_step: float = 0.0  # since its step began, or 0 between steps
    limit: float = 0.0  # on its wait for a task that is in a step
    timeout: float = 0.0  # on its wait for any task
    holders: tuple[str, ...] = ()  # of each part of the state, with spaces between the names
    stack: str = ""  # of its training thread, once that has taken far longer than usual
    is_spare: bool = False


@dataclass(frozen=True)
class Vitals:
    """A task's periodic statistics. Rates and the waiting share cover the last two seconds."""

    uptime: float = 0.0
    memory_used: int = 0
    idle_seconds: float = 0.0
    calls: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    seconds_waited: float = 0.0
    calls_per_second: float = 0.0
    bytes_per_second: float = 0.0
    waiting_share: float = 0.0
    waiting_in: str = ""  # a coordinator's round
    waiting_for: tuple[str, ...] = ()
    received_per_second: float = 0.0
    call_latency: float = 0.0
    links: tuple[LinkVitals, ...] = ()
    last_call: int = 0  # by the group's count, whereas `calls` counts from the task's arrival
    step: StepVitals = StepVitals()


@dataclass(frozen=True)
class Attendance:
    """A site's part in a round: how long its reply took, or why it is missing."""

    site: str
    seconds: float = 0.0
    missing: str = ""


@dataclass(frozen=True)
class RoundReport:
    """A coordinator's summary of one round. With very many sites, `sites` lists only some."""

    name: str
    number: int
    seconds: float
    outcome: str  # done, too few replies, aborted
    contributors: int = 0
    missing: int = 0
    sites: tuple[Attendance, ...] = ()
    age: float = 0.0  # seconds since it ended


@dataclass(frozen=True)
class Probe:
    """Asks a task to measure how fast data comes from `peer`."""

    number: int
    peer: Member


@dataclass(frozen=True)
class Measured:
    """Answers a `Probe`, in bytes a second, or with 0 if the peer could not be reached."""

    number: int
    rate: float


@dataclass(frozen=True)
class Stall:
    """Reports that packets are being lost on the link between the two tasks in `ends`.

    `path` is where: between those two, or between one of them and a relay. If `messages` is set,
    the first task has sent that many messages to the second, and has no route left for the last
    one.
    """

    ends: tuple[str, ...]
    path: tuple[str, ...]
    messages: int = 0

    @property
    def relay(self) -> str:
        return next((task for task in self.path if task not in self.ends), "")

    @property
    def place(self) -> str:
        link, path = (" - ".join(sorted(tasks)) for tasks in (self.ends, self.path))
        leg = f"the leg {path} of the link {link} (relayed by {self.relay})"
        return leg if self.relay else f"the link {link}"

    def __str__(self) -> str:
        return f"packets are lost on {self.place}" + ", and no other route works" * bool(
            self.messages
        )


@dataclass(frozen=True)
class Meet:
    """Asks `task`, through the driver, to dial the member `at` and show this ticket.

    The driver forwards it with the sender's name in `task` and the address of `at` in `contact`.
    With no `at`, it acknowledges such a request. With a `stall`, it only reports that stall to the
    tasks on the link.
    """

    task: str
    ticket: bytes = field(repr=False)
    at: str = ""
    contact: Contact | None = None
    stall: Stall | None = None


@dataclass(frozen=True)
class Ack:
    """Confirms that the task has received the view of this epoch."""

    epoch: int


@dataclass(frozen=True)
class Report:
    """A task's position in its calls, and its promise to go no further in `epoch`.

    It answers a `Fence`. Sent without one, it starts a repair.
    """

    epoch: int
    returned: int
    result: bytes = b""  # of call `returned`, if that call skipped its closing round
    call: int = 0  # the call that the task is in, if any
    signature: str = ""
    failure: Failure | None = None
    evict_late: bool = False
    admission: Admission | None = None
    broken: tuple[str, ...] = ()
    retiring: bool = False


@dataclass(frozen=True)
class Waiting:
    """Says that the task is stalled in `call`, or with 0 that it no longer is.

    With `ask`, the driver answers with `Late`.
    """

    epoch: int
    call: int
    signature: str = ""
    ask: bool = False


@dataclass(frozen=True)
class Retire:
    """Asks the driver to release the task at the next safe point."""


@dataclass(frozen=True)
class Leave:
    """Says that the task is leaving after call `returned`, with an `error` if it has failed."""

    returned: int = 0
    result: bytes = b""
    error: str = ""
    exiting: bool = False  # its process is ending, so it will join no other group


@dataclass(frozen=True)
class Ping:
    """Checks that a task is alive. The task sends it back."""


@dataclass(frozen=True)
class LauncherReport:
    """A launcher's request for ranks and then, once a second, how its tasks are doing."""

    id: str
    program: str  # a digest of the tasks' command line
    tasks: tuple[str, ...]
    size: int  # of the whole job, as far as this launcher knows
    max_restarts: int = -1  # or -1, where survivors heal and nothing restarts
    host: str = ""  # MASTER_ADDR and MASTER_PORT, if this launcher gets rank 0
    port: int = 0
    ranks: tuple[int, ...] = ()  # none until the driver has given them
    attempt: int = 0
    state: str = "new"  # running, stopped or finished; on exit, done, or left if unfinished
    ended: tuple[str, ...] = ()  # tasks that ended for good or, under restarts, caused `failure`
    failure: str = ""
    has_list: bool = False  # it has a list of drivers, so other launchers may report elsewhere
    attempt_id: str = field(default="", repr=False)
    failed: tuple[str, ...] = ()  # those of `ended` that did not exit with 0
    dead: tuple[str, ...] = ()  # processes that the driver has asked about, and that have ended
    place: str = ""  # the sort key of its host, or empty if the whole job is on one host
    former_ranks: tuple[int, ...] = ()  # those that this host had in the job's last run


@dataclass(frozen=True)
class StoreRequest:
    """One operation on a group's key-value store."""

    operation: str  # set, get, check, add, append, compare_set, delete, count
    key: str = ""
    value: bytes = b""
    expected: bytes = b""
    id: int = 0  # random, so that a write which is repeated after a takeover counts once


@dataclass(frozen=True)
class StoreEntry:
    """A key's state after a write. Tasks keep copies, for a driver that takes over."""

    key: str
    revision: int
    value: bytes = b""
    is_deleted: bool = False
    requests: tuple[int, ...] = ()  # the ids of the last few writes


@dataclass(frozen=True)
class Command:
    """A request from the command line, a launcher or torch's store. The reply is an `Answer`."""

    verb: str  # status, topology, retire, evict, revoke, shutdown, excuse, launch, store, locate
    group: str = ""
    task: str = ""  # for `evict`, any number of them, with spaces between
    version: int = 0
    credential: bytes = field(default=b"", repr=False)
    admin_credential: bytes = field(default=b"", repr=False)
    launcher: LauncherReport | None = None
    store: StoreRequest | None = None
    site: str = ""  # the sender, if it uses a site's secret
    serial: int = 0  # that secret's serial or, for `revoke`, the current time as a serial
    protocol: int = PROTOCOL
    lists_internal: bool = False  # for `status`: every group as it is, and no curves


@dataclass(frozen=True)
class Answer:
    """The driver's reply to a `Command`: a result or an error."""

    result: bytes = b""  # msgpack
    error: str = ""
    unauthenticated: bool = False
    is_temporary: bool = False  # the error will pass when a takeover is complete


@dataclass(frozen=True)
class Queued:
    """Tells a task that is not yet a member what it is waiting for."""

    reason: str


@dataclass(frozen=True)
class Fence:
    """Tells the members to stop and send a `Report`."""

    epoch: int


@dataclass(frozen=True)
class Departure:
    """A task that has left the group, with what a driver needs to know of it in a takeover."""

    task: str
    reason: str
    graceful: bool
    dismissal: str = ""
    failed: bool = False
    by_operator: bool = False
    incarnation: int = 0
    last_call: int = 0

    @property
    def has_left(self) -> bool:
        """Whether it went of its own accord, with or without an error."""
        return self.dismissal == Dismissal.LEFT

    def classify(self, *, is_newcomer: bool) -> IncidentKind | None:
        """Return what this is to a training run, or None if the task has merely finished."""
        if self.graceful:
            return IncidentKind.RETIREMENT if self.dismissal == Dismissal.RETIRED else None
        if self.has_left:
            return IncidentKind.TURNED_AWAY if is_newcomer else IncidentKind.ERROR
        if self.by_operator:
            return IncidentKind.EVICTION
        return IncidentKind.DEATH if self.failed else IncidentKind.HANG


@dataclass(frozen=True)
class Verdict:
    """Ends a repair. Calls up to `committed` stand; the next one runs in the new view.

    With a `failure` that next call raises instead, and with an `admission` it is complete.
    """

    epoch: int
    version: int
    committed: int
    result: bytes = b""
    left: tuple[Departure, ...] = ()
    joined: tuple[Member, ...] = ()
    rearrangements: tuple[Rearrangement, ...] = ()
    failure: Failure | None = None
    admission: Admission | None = None
    refitted: bool = False  # `regions` replaces the view's; otherwise those only lose tasks
    regions: tuple[Region, ...] = ()
    seal: bytes = field(default=b"", repr=False)  # a signature, in rounds with standbys

    @property
    def settled(self) -> int:
        """The last call whose outcome is decided."""
        return self.committed + bool(self.failure or self.admission)


@dataclass(frozen=True)
class View:
    """A group in one epoch. Every verdict raises the epoch; a change of members, the version."""

    group_id: str
    epoch: int = 0
    version: int = 0
    members: tuple[Member, ...] = ()
    topologies: tuple[Topology, ...] = ()
    regions: tuple[Region, ...] = ()  # none if all links are alike

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    @cached_property
    def ranks(self) -> dict[str, int]:
        return {name: rank for rank, name in enumerate(self.names)}

    @cached_property
    def coordinator(self) -> Member | None:
        return next((member for member in self.members if member.role == COORDINATOR), None)

    @cached_property
    def operators(self) -> dict[str, Topology]:
        return {topology.operator: topology for topology in self.topologies}

    def by_host(
        self, tasks: Iterable[str], *, by_machine: bool = True
    ) -> tuple[tuple[int, ...], ...]:
        """Group the ranks of tasks that share memory or, with `by_machine`, a machine."""
        hosts: dict[object, list[int]] = {}
        for rank in sorted(self.ranks[task] for task in tasks):
            contact = self.members[rank].contact
            host = contact.domain or contact.machine * by_machine or rank
            hosts.setdefault(host, []).append(rank)
        return tuple(map(tuple, hosts.values()))

    def after(self, verdict: Verdict) -> "View":
        """Return the view that results from applying the verdict."""
        left = {departure.task for departure in verdict.left}
        stayed = tuple(member for member in self.members if member.name not in left)
        topologies = tuple(
            self.operators[change.operator].rearranged(change) for change in verdict.rearrangements
        )
        regions = verdict.regions if verdict.refitted else (r.without(left) for r in self.regions)
        members, nonempty = stayed + verdict.joined, tuple(r for r in regions if r.tasks)
        return View(self.group_id, verdict.epoch, verdict.version, members, topologies, nonempty)


@dataclass(frozen=True)
class History:
    """The verdict that made a view, and the group's former members, oldest first."""

    verdict: Verdict
    departed: tuple[Departure, ...] = ()
    forgotten_incarnation: int = 0


@dataclass(frozen=True)
class Welcome:
    """A new member's first view, and the safe point that admitted it."""

    view: View
    settled: int
    admitted_by: str  # founding, update_topology, sync
    joined: tuple[str, ...]
    left: tuple[str, ...]
    heartbeat_timeout: float
    warning: str = ""
    rounds: bytes = b""  # the job's settings for rounds, as msgpack
    history: History | None = None  # for a task with a list of drivers


class Role(IntEnum):
    """A driver's role in a group with standbys. Tasks prefer the driver with the highest."""

    NONE = 0
    ENDED = 1  # it led the group to its end
    STANDBY = 2  # members are connected to it
    CANDIDATE = 3  # members ask it to take over
    LEADER = 4


@dataclass(frozen=True)
class Service:
    """Tells a task a driver's `Role`. If that has no majority, `shortage` explains why."""

    role: int = Role.NONE
    term: Term = Term()
    shortage: str = ""
    heartbeat_timeout: float = 0.0
    page: str = ""  # the URL of its page, if it serves one


@dataclass(frozen=True)
class Recall:
    """Asks a member for its `Memory`."""


@dataclass(frozen=True)
class Memory:
    """A member's newest confirmed view, from which a driver can take the group over."""

    view: View
    history: History


@dataclass(frozen=True)
class Claim:
    """Asks a member to follow this term. Its next `Hello` is the answer."""

    term: Term


@dataclass(frozen=True)
class Offer:
    """A verdict that a majority must accept. `question` numbers the vote on it."""

    term: Term
    question: int
    verdict: Verdict


@dataclass(frozen=True)
class Accept:
    """A member's vote for an `Offer`."""

    term: Term
    question: int


@dataclass(frozen=True)
class Pending:
    """Who waits for the next safe point."""

    joining: tuple[str, ...] = ()
    retiring: tuple[str, ...] = ()
    refit: bool = False  # links have changed, and should be measured again


@dataclass(frozen=True)
class Late:
    """Names the members that the others are waiting for in this call."""

    call: int
    tasks: tuple[str, ...]


@dataclass(frozen=True)
class Dismissed:
    """Tells a task that it is out of the group, or will not be admitted."""

    kind: str  # left, retired, evicted, shutdown, closed, state_lost, forgotten, refused...
    reason: str
    lost: tuple[str, ...] = ()  # when the job restarts, the tasks whose loss caused that
    by_operator: bool = False


_Joining = Hello | Ack | Retire | Leave
_Takeover = Memory | Accept | StoreEntry
_Watching = Waiting | Vitals | RoundReport | RunReport
ToDriver = _Joining | Report | _Watching | Ping | Command | Measured | Meet | _Takeover
_Leading = Queued | Welcome | Fence | Verdict | Pending | Late | Dismissed | Revocations
ToTask = _Leading | Ping | Answer | Probe | Meet | Service | Recall | Claim | Offer | StoreEntry
