from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Envelope(_message.Message):
    __slots__ = ("hello", "ack", "report", "waiting", "retire", "leave", "command", "vitals", "ping", "queued", "welcome", "fence", "verdict", "pending", "late", "dismissed", "answer")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RETIRE_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    VITALS_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    DISMISSED_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    ack: Ack
    report: Report
    waiting: Waiting
    retire: Retire
    leave: Leave
    command: Command
    vitals: Vitals
    ping: Ping
    queued: Queued
    welcome: Welcome
    fence: Fence
    verdict: Verdict
    pending: Pending
    late: Late
    dismissed: Dismissed
    answer: Answer
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., retire: _Optional[_Union[Retire, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., vitals: _Optional[_Union[Vitals, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., queued: _Optional[_Union[Queued, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., pending: _Optional[_Union[Pending, _Mapping]] = ..., late: _Optional[_Union[Late, _Mapping]] = ..., dismissed: _Optional[_Union[Dismissed, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("group", "task", "contact", "min_tasks", "launched", "replacement", "group_id", "epoch", "protocol", "role", "resources", "tls", "credential")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    MIN_TASKS_FIELD_NUMBER: _ClassVar[int]
    LAUNCHED_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    group: str
    task: str
    contact: Contact
    min_tasks: int
    launched: int
    replacement: bool
    group_id: str
    epoch: int
    protocol: int
    role: str
    resources: Resources
    tls: bool
    credential: bytes
    def __init__(self, group: _Optional[str] = ..., task: _Optional[str] = ..., contact: _Optional[_Union[Contact, _Mapping]] = ..., min_tasks: _Optional[int] = ..., launched: _Optional[int] = ..., replacement: bool = ..., group_id: _Optional[str] = ..., epoch: _Optional[int] = ..., protocol: _Optional[int] = ..., role: _Optional[str] = ..., resources: _Optional[_Union[Resources, _Mapping]] = ..., tls: bool = ..., credential: _Optional[bytes] = ...) -> None: ...

class Resources(_message.Message):
    __slots__ = ("hostname", "cpus", "memory", "disk")
    HOSTNAME_FIELD_NUMBER: _ClassVar[int]
    CPUS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    hostname: str
    cpus: float
    memory: int
    disk: int
    def __init__(self, hostname: _Optional[str] = ..., cpus: _Optional[float] = ..., memory: _Optional[int] = ..., disk: _Optional[int] = ...) -> None: ...

class Vitals(_message.Message):
    __slots__ = ("uptime", "memory_used", "idle_seconds", "calls", "bytes_sent", "bytes_received", "seconds_waited", "calls_per_second", "bytes_per_second", "waiting_share", "waiting_in", "waiting_for")
    UPTIME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_WAITED_FIELD_NUMBER: _ClassVar[int]
    CALLS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    WAITING_SHARE_FIELD_NUMBER: _ClassVar[int]
    WAITING_IN_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    uptime: float
    memory_used: int
    idle_seconds: float
    calls: int
    bytes_sent: int
    bytes_received: int
    seconds_waited: float
    calls_per_second: float
    bytes_per_second: float
    waiting_share: float
    waiting_in: str
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, uptime: _Optional[float] = ..., memory_used: _Optional[int] = ..., idle_seconds: _Optional[float] = ..., calls: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ..., seconds_waited: _Optional[float] = ..., calls_per_second: _Optional[float] = ..., bytes_per_second: _Optional[float] = ..., waiting_share: _Optional[float] = ..., waiting_in: _Optional[str] = ..., waiting_for: _Optional[_Iterable[str]] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("epoch", "returned", "result", "call", "signature", "failure", "evict_late", "admission", "broken", "retiring")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    EVICT_LATE_FIELD_NUMBER: _ClassVar[int]
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    RETIRING_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    returned: int
    result: bytes
    call: int
    signature: str
    failure: Failure
    evict_late: bool
    admission: Admission
    broken: _containers.RepeatedScalarFieldContainer[str]
    retiring: bool
    def __init__(self, epoch: _Optional[int] = ..., returned: _Optional[int] = ..., result: _Optional[bytes] = ..., call: _Optional[int] = ..., signature: _Optional[str] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., evict_late: bool = ..., admission: _Optional[_Union[Admission, _Mapping]] = ..., broken: _Optional[_Iterable[str]] = ..., retiring: bool = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("epoch", "call", "signature", "ask")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    call: int
    signature: str
    ask: bool
    def __init__(self, epoch: _Optional[int] = ..., call: _Optional[int] = ..., signature: _Optional[str] = ..., ask: bool = ...) -> None: ...

class Retire(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Leave(_message.Message):
    __slots__ = ("returned", "result", "error")
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    returned: int
    result: bytes
    error: str
    def __init__(self, returned: _Optional[int] = ..., result: _Optional[bytes] = ..., error: _Optional[str] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("verb", "group", "task", "version", "credential", "admin_credential")
    VERB_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    ADMIN_CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    verb: str
    group: str
    task: str
    version: int
    credential: bytes
    admin_credential: bytes
    def __init__(self, verb: _Optional[str] = ..., group: _Optional[str] = ..., task: _Optional[str] = ..., version: _Optional[int] = ..., credential: _Optional[bytes] = ..., admin_credential: _Optional[bytes] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Queued(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("view", "settled", "admitted_by", "joined", "left", "heartbeat_timeout", "warning", "rounds")
    VIEW_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_BY_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    view: View
    settled: int
    admitted_by: str
    joined: _containers.RepeatedScalarFieldContainer[str]
    left: _containers.RepeatedScalarFieldContainer[str]
    heartbeat_timeout: float
    warning: str
    rounds: str
    def __init__(self, view: _Optional[_Union[View, _Mapping]] = ..., settled: _Optional[int] = ..., admitted_by: _Optional[str] = ..., joined: _Optional[_Iterable[str]] = ..., left: _Optional[_Iterable[str]] = ..., heartbeat_timeout: _Optional[float] = ..., warning: _Optional[str] = ..., rounds: _Optional[str] = ...) -> None: ...

class Fence(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("epoch", "version", "committed", "result", "left", "joined", "rearrangements", "failure", "admission")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    REARRANGEMENTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    version: int
    committed: int
    result: bytes
    left: _containers.RepeatedCompositeFieldContainer[Departure]
    joined: _containers.RepeatedCompositeFieldContainer[Member]
    rearrangements: _containers.RepeatedCompositeFieldContainer[Rearrangement]
    failure: Failure
    admission: Admission
    def __init__(self, epoch: _Optional[int] = ..., version: _Optional[int] = ..., committed: _Optional[int] = ..., result: _Optional[bytes] = ..., left: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., joined: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., rearrangements: _Optional[_Iterable[_Union[Rearrangement, _Mapping]]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., admission: _Optional[_Union[Admission, _Mapping]] = ...) -> None: ...

class Pending(_message.Message):
    __slots__ = ("joining", "retiring")
    JOINING_FIELD_NUMBER: _ClassVar[int]
    RETIRING_FIELD_NUMBER: _ClassVar[int]
    joining: _containers.RepeatedScalarFieldContainer[str]
    retiring: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, joining: _Optional[_Iterable[str]] = ..., retiring: _Optional[_Iterable[str]] = ...) -> None: ...

class Late(_message.Message):
    __slots__ = ("call", "tasks")
    CALL_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    call: int
    tasks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, call: _Optional[int] = ..., tasks: _Optional[_Iterable[str]] = ...) -> None: ...

class Dismissed(_message.Message):
    __slots__ = ("kind", "reason")
    KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    kind: str
    reason: str
    def __init__(self, kind: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("json", "error", "unauthenticated")
    JSON_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    UNAUTHENTICATED_FIELD_NUMBER: _ClassVar[int]
    json: str
    error: str
    unauthenticated: bool
    def __init__(self, json: _Optional[str] = ..., error: _Optional[str] = ..., unauthenticated: bool = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("group_id", "epoch", "version", "members", "topologies")
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGIES_FIELD_NUMBER: _ClassVar[int]
    group_id: str
    epoch: int
    version: int
    members: _containers.RepeatedCompositeFieldContainer[Member]
    topologies: _containers.RepeatedCompositeFieldContainer[Topology]
    def __init__(self, group_id: _Optional[str] = ..., epoch: _Optional[int] = ..., version: _Optional[int] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., topologies: _Optional[_Iterable[_Union[Topology, _Mapping]]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "incarnation", "contact", "role")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    incarnation: int
    contact: Contact
    role: str
    def __init__(self, name: _Optional[str] = ..., incarnation: _Optional[int] = ..., contact: _Optional[_Union[Contact, _Mapping]] = ..., role: _Optional[str] = ...) -> None: ...

class Contact(_message.Message):
    __slots__ = ("host", "port", "domain", "token")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    domain: str
    token: str
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ..., domain: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class Topology(_message.Message):
    __slots__ = ("operator", "spec", "positions", "layout")
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    operator: str
    spec: OperatorSpec
    positions: _containers.RepeatedScalarFieldContainer[str]
    layout: _containers.RepeatedCompositeFieldContainer[Edge]
    def __init__(self, operator: _Optional[str] = ..., spec: _Optional[_Union[OperatorSpec, _Mapping]] = ..., positions: _Optional[_Iterable[str]] = ..., layout: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ...) -> None: ...

class Edge(_message.Message):
    __slots__ = ("parent", "child")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    CHILD_FIELD_NUMBER: _ClassVar[int]
    parent: str
    child: str
    def __init__(self, parent: _Optional[str] = ..., child: _Optional[str] = ...) -> None: ...

class OperatorSpec(_message.Message):
    __slots__ = ("kind", "root", "topology", "fanout", "op", "layout")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    FANOUT_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    root: str
    topology: str
    fanout: int
    op: str
    layout: str
    def __init__(self, kind: _Optional[str] = ..., root: _Optional[str] = ..., topology: _Optional[str] = ..., fanout: _Optional[int] = ..., op: _Optional[str] = ..., layout: _Optional[str] = ...) -> None: ...

class Rearrangement(_message.Message):
    __slots__ = ("operator", "size", "moves")
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    operator: str
    size: int
    moves: _containers.RepeatedCompositeFieldContainer[Move]
    def __init__(self, operator: _Optional[str] = ..., size: _Optional[int] = ..., moves: _Optional[_Iterable[_Union[Move, _Mapping]]] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("position", "task")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    position: int
    task: str
    def __init__(self, position: _Optional[int] = ..., task: _Optional[str] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("task", "reason", "graceful")
    TASK_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    GRACEFUL_FIELD_NUMBER: _ClassVar[int]
    task: str
    reason: str
    graceful: bool
    def __init__(self, task: _Optional[str] = ..., reason: _Optional[str] = ..., graceful: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "tasks", "details")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    tasks: _containers.RepeatedScalarFieldContainer[str]
    details: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., tasks: _Optional[_Iterable[str]] = ..., details: _Optional[_Iterable[str]] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("admit", "release", "with_state", "count", "names")
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    WITH_STATE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    admit: bool
    release: bool
    with_state: bool
    count: int
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, admit: bool = ..., release: bool = ..., with_state: bool = ..., count: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class GroupRecord(_message.Message):
    __slots__ = ("name", "view", "verdict", "tasks", "farewell", "forgotten_incarnation", "ending")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    FAREWELL_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    name: str
    view: View
    verdict: Verdict
    tasks: _containers.RepeatedCompositeFieldContainer[TaskRecord]
    farewell: Leave
    forgotten_incarnation: int
    ending: str
    def __init__(self, name: _Optional[str] = ..., view: _Optional[_Union[View, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., tasks: _Optional[_Iterable[_Union[TaskRecord, _Mapping]]] = ..., farewell: _Optional[_Union[Leave, _Mapping]] = ..., forgotten_incarnation: _Optional[int] = ..., ending: _Optional[str] = ...) -> None: ...

class TaskRecord(_message.Message):
    __slots__ = ("member", "session", "state", "reason", "dismissal")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    member: Member
    session: str
    state: str
    reason: str
    dismissal: str
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., session: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., dismissal: _Optional[str] = ...) -> None: ...
