"""What tasks and the driver say to each other. `proto/control.proto` has the same fields.

Every message is idempotent: after a reconnection both sides repeat what still matters.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from groupcomm.protocol.topology import Rearrangement, Topology

PROTOCOL = 3  # drivers refuse a `Hello` or a `Command` with any other
# The roles in a group that runs rounds. A task that makes collective calls has none.
COORDINATOR, SITE = "coordinator", "site"
# After an outage, the longest time between the first task's reconnection and the last one's.
REDIAL_SECONDS = 2.0


@dataclass(frozen=True)
class Contact:
    """Where a task listens. Tasks of one non-empty `domain` can share memory.

    `token` is random. It names the listener's Unix socket, and tells it from any other.
    Tasks of one `machine` share its network, and `region` is the label that the user gave.
    By `process`, a launcher or a driver on the task's host can tell whether it has ended.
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


@dataclass(frozen=True)
class Resources:
    """What a task has. `disk` is the free space in its working folder when it joined."""

    hostname: str = ""
    cpus: float = 0.0
    memory: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Revocation:
    """Bars a site whose secret's serial is not above this. A driver has made the `seal`."""

    site: str
    serial: int
    seal: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Revocations:
    """All of a group's. Its tasks keep them, and repeat them to any driver that they greet."""

    revoked: tuple[Revocation, ...] = ()


@dataclass(frozen=True, order=True)
class Term:
    """One driver's time in charge of a group. `driver` is unique to its process."""

    number: int = 0
    driver: str = ""


@dataclass(frozen=True)
class Presence:
    """How a task that has a list of drivers stands with one of them."""

    term: Term = Term()  # the highest that it has followed
    incarnation: int = 0  # once it is a member
    is_chosen: bool = False  # this is the driver that it follows, or asks to admit it
    seeks: bool = False  # it lacks a driver with a majority, and would follow this one
    may_found: bool = False  # it has found no driver that serves the group
    is_out: bool = False  # it has been dismissed, or is closing, and will answer no more
    heard: int = 0  # the number of the highest term that any driver has named
    offer: "Offer | None" = None  # the last that it accepted for its next epoch
    parent: str = ""  # the group whose majority decides for this one too
    seal: bytes = field(default=b"", repr=False)  # that of its last verdict
    is_first: bool = False  # this driver heads its list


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
        """Whether two launchers have given these tasks the same rank."""
        own, theirs = self.launched_as.split(), other.launched_as.split()
        return own != theirs and own[:1] == theirs[:1]

    @property
    def replaces_a_member(self) -> bool:
        """Whether it needs the state of a running group. Rounds keep none."""
        return self.replacement and not self.role


@dataclass(frozen=True)
class LinkVitals:
    """A link to another machine. `rate` is the best of its last few samples, in bytes a second."""

    peer: str
    rate: float = 0.0
    is_new: bool = False  # there has been a sample since the last report
    relay: str = ""


@dataclass(frozen=True)
class Vitals:
    """Sent on a timer. The rates and the waiting share are of the last two seconds."""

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


@dataclass(frozen=True)
class Attendance:
    """A site's part in a round: how long its reply took, or why it is missing."""

    site: str
    seconds: float = 0.0
    missing: str = ""


@dataclass(frozen=True)
class RoundReport:
    """From a coordinator. `sites` has only some of them if there are very many."""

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
    """The link between `ends` has fallen silent on `path`: between those two, or on a relay's leg.

    With `messages`, the first end has sent so many to the second, and finds no route for the last.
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
    """Asks `task`, through the driver, to dial `at` with this ticket. With no `at`, it says yes.

    The driver passes it on with the sender's name as `task`, and with the `contact` of `at`.
    With a `stall` it asks for nothing, and goes to the tasks on that link.
    """

    task: str
    ticket: bytes = field(repr=False)
    at: str = ""
    contact: Contact | None = None
    stall: Stall | None = None


@dataclass(frozen=True)
class Ack:
    epoch: int


@dataclass(frozen=True)
class Report:
    """A promise to advance no further in `epoch`. Sent unasked, it starts a repair."""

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
    """The task has waited a while in `call`, or, with 0, waits no more."""

    epoch: int
    call: int
    signature: str = ""
    ask: bool = False


@dataclass(frozen=True)
class Retire:
    pass


@dataclass(frozen=True)
class Leave:
    returned: int = 0
    result: bytes = b""
    error: str = ""
    exiting: bool = False  # its process is ending, so it will join no other group


@dataclass(frozen=True)
class Ping:
    """From the driver, a question; from a task, the answer."""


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
    state: str = "new"  # then running, stopped or finished; at last done, or left if it is not
    ended: tuple[str, ...] = ()  # for good; under restarts, those whose loss is the `failure`
    failure: str = ""
    has_list: bool = False  # of drivers, so the job's other launchers may be at another
    attempt_id: str = field(default="", repr=False)
    failed: tuple[str, ...] = ()  # those of `ended` that did not exit with 0
    dead: tuple[str, ...] = ()  # processes that the driver has asked about, and that have ended
    place: str = ""  # by which hosts are put in order, if they can be told apart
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
    """What a write has left in the store. Tasks hold it, for a driver that takes over."""

    key: str
    revision: int
    value: bytes = b""
    is_deleted: bool = False
    requests: tuple[int, ...] = ()  # the ids of the last few writes


@dataclass(frozen=True)
class Command:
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


@dataclass(frozen=True)
class Answer:
    """The driver's reply to a `Command`: a result or an error."""

    result: bytes = b""  # msgpack
    error: str = ""
    unauthenticated: bool = False
    is_temporary: bool = False  # the error will pass when a takeover is complete


@dataclass(frozen=True)
class Queued:
    """What a task that is not yet a member waits for."""

    reason: str


@dataclass(frozen=True)
class Fence:
    epoch: int


@dataclass(frozen=True)
class Departure:
    """A task that is out, with all that a driver which takes over must know of it."""

    task: str
    reason: str
    graceful: bool
    dismissal: str = ""
    failed: bool = False
    by_operator: bool = False
    incarnation: int = 0
    last_call: int = 0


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
    refitted: bool = False  # or else the regions only lose those who have left
    regions: tuple[Region, ...] = ()
    seal: bytes = field(default=b"", repr=False)  # where sites must not be able to forge one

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
        members, peopled = stayed + verdict.joined, tuple(r for r in regions if r.tasks)
        return View(self.group_id, verdict.epoch, verdict.version, members, topologies, peopled)


@dataclass(frozen=True)
class History:
    """How a view came about: its verdict, and the tasks that are out, oldest first."""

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
    """What a listed driver is to a group. The highest is the best one to turn to."""

    NONE = 0
    ENDED = 1  # it led the group to its end
    STANDBY = 2  # members are connected to it
    CANDIDATE = 3  # members ask it to take over
    LEADER = 4


@dataclass(frozen=True)
class Service:
    """A listed driver's `Role`. `shortage` says which members it lacks for a majority."""

    role: int = Role.NONE
    term: Term = Term()
    shortage: str = ""
    heartbeat_timeout: float = 0.0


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
    """A verdict that is not yet confirmed. `question` rises whenever the driver asks anew."""

    term: Term
    question: int
    verdict: Verdict


@dataclass(frozen=True)
class Accept:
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
    call: int
    tasks: tuple[str, ...]


@dataclass(frozen=True)
class Dismissed:
    kind: str  # left, retired, evicted, shutdown, closed, state_lost, forgotten, refused...
    reason: str
    lost: tuple[str, ...] = ()  # when the job restarts, the tasks whose loss caused that
    by_operator: bool = False


_Joining = Hello | Ack | Retire | Leave
_Takeover = Memory | Accept | StoreEntry
_Watching = Waiting | Vitals | RoundReport
ToDriver = _Joining | Report | _Watching | Ping | Command | Measured | Meet | _Takeover
_Leading = Queued | Welcome | Fence | Verdict | Pending | Late | Dismissed | Revocations
ToTask = _Leading | Ping | Answer | Probe | Meet | Service | Recall | Claim | Offer | StoreEntry
