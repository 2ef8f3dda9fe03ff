"""The driver's records of a group's tasks: its members, its queue and its former members."""

from dataclasses import dataclass, field

from groupcomm.config.limits import REMEMBERED_TASKS
from groupcomm.protocol.messages import (
    Contact,
    Departure,
    Dismissed,
    Hello,
    History,
    Member,
    Resources,
    Vitals,
    Waiting,
)
from groupcomm.protocol.records import TaskRecord
from groupcomm.protocol.task_state import TRANSITIONS, Dismissal, LinkState, TaskState, state_after


@dataclass(eq=False)
class Task:
    """What the driver knows of one incarnation of a task."""

    member: Member
    session: str
    state: TaskState = TaskState.WAITING  # change it only with `move_to`
    reason: str = ""
    dismissal: Dismissal | None = None  # set once it is out
    link: LinkState = LinkState.UP
    acknowledged: int = 0  # the last version that it confirmed
    last_call: int | None = None  # the last call that it took part in, once it is out
    predecessor: "Task | None" = None  # the last member of this name, until this one is admitted
    is_of_earlier_run: bool = False  # it ended before the group was last founded
    waiting: Waiting | None = None
    hello: Hello | None = None
    met_members: bool = False  # the group was alive when this task began to wait
    resources: Resources = field(default_factory=Resources)
    vitals: Vitals = field(default_factory=Vitals)
    reported_at: float = 0.0
    last_waited: float = 0.0  # when it last said that it waits for others in a training run
    impatient_since: float | None = None  # when it first said that its wait is past the limit
    tls: bool | None = None  # unknown after a restart, until it says hello
    has_list: bool = False  # it was given a list of drivers
    attempt: str = ""
    is_dead: bool = False  # confirmed by the task itself, or by a process on its host
    exited: bool = False  # it left because its process was ending
    by_operator: bool = False  # `groupcomm evict` removed it
    relay: str = ""  # the member through which it reaches the driver

    @property
    def name(self) -> str:
        """The task's name, which a later incarnation may take over."""
        return self.member.name

    @property
    def machine(self) -> str:
        """The id of the task's machine, or an empty string if the task opens no links."""
        return self.member.contact.machine

    @property
    def reachable(self) -> bool:
        """Whether the task is connected and has not been dismissed."""
        return self.link is LinkState.UP and not self.dismissal

    @property
    def has_closed(self) -> bool:
        """Whether its direct connection has closed. A firewall can do that, so it may be alive."""
        return self.link is LinkState.CLOSED and not self.relay

    @property
    def gone_for_good(self) -> bool:
        """Whether the task's process is known never to join another group."""
        return self.exited or self.dismissal in (Dismissal.EVICTED, Dismissal.RETIRED)

    @property
    def notice(self) -> Dismissed:
        """The message that tells the task why it is out."""
        return Dismissed(self.dismissal or "", self.reason, by_operator=self.by_operator)

    def move_to(self, state: TaskState) -> None:
        """Change the task's state. A move that is not in `TRANSITIONS` is a bug, and raises."""
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"task {self.name} cannot go from {self.state} to {state}")
        self.state = state

    def update_from(self, hello: Hello) -> None:
        """Copy the facts that are not stored, which a task therefore repeats in each hello."""
        self.resources, self.tls, self.attempt = hello.resources, hello.tls, hello.attempt
        self.relay, self.has_list = hello.relay, bool(hello.presence)

    def set_predecessor(self, earlier: "Task | None") -> None:
        """Remember the member that this task replaces, until this task is admitted.

        Launchers need that member's last call to tell whether the job finished.
        """
        if earlier and not earlier.is_of_earlier_run:
            was_member = earlier.last_call is not None or earlier.acknowledged
            is_member = self.last_call is not None or self.acknowledged
            self.predecessor = None if is_member else earlier if was_member else earlier.predecessor

    def departure(self, committed: int) -> Departure:
        """Return what the members are told of this ended task. `committed` is as for `remove`."""
        return Departure(
            self.name,
            self.reason,
            self.state is TaskState.FINISHED,
            self.dismissal or "",
            self.state is TaskState.FAILED,
            self.by_operator,
            self.member.incarnation,
            committed if self.last_call is None else self.last_call,
        )

    def record(self) -> TaskRecord:
        """Return the part of the task that survives a restart of the driver."""
        ending = self.reason, self.dismissal or "", self.by_operator
        return TaskRecord(self.member, self.session, self.state, *ending)

    @classmethod
    def from_record(cls, record: TaskRecord) -> "Task":
        """Return a stored task, which counts as silent until it reconnects."""
        state = TaskState(record.state)
        dismissal = Dismissal(record.dismissal) if record.dismissal else None
        task = cls(record.member, record.session, state, record.reason, dismissal, LinkState.SILENT)
        task.by_operator = record.by_operator
        return task


@dataclass
class Roster:
    """The tasks of one group, by name and by session."""

    members: dict[str, Task] = field(default_factory=dict)  # in rank order
    queue: dict[str, Task] = field(default_factory=dict)
    former: dict[str, Task] = field(default_factory=dict)  # oldest first
    by_session: dict[str, Task] = field(default_factory=dict)
    # The highest incarnation dropped from `former`. Unknown names start above it, to avoid reuse.
    forgotten_incarnation: int = 0

    def latest(self, name: str) -> Task | None:
        """Return the newest incarnation of this name, if any is remembered."""
        return self.queue.get(name) or self.members.get(name) or self.former.get(name)

    def any_reachable(self) -> bool:
        """Whether any member is connected and not dismissed."""
        return any(task.reachable for task in self.members.values())

    def all_gone(self) -> bool:
        """Whether every member, if there are any, is dismissed or has closed its connection."""
        return all(t.dismissal or t.link is LinkState.CLOSED for t in self.members.values())

    def enqueue(self, session: str, hello: Hello) -> Task:
        """Add a newcomer to the queue, as the next incarnation of its name."""
        name = hello.task
        earlier = [t[name].member.incarnation for t in (self.members, self.former) if name in t]
        incarnation = max(earlier, default=self.forgotten_incarnation) + 1
        member = Member(name, incarnation, hello.contact, hello.role, hello.serial)
        task = Task(member, session, hello=hello)
        task.update_from(hello)
        task.set_predecessor(self.former.get(name))
        self.queue[name] = self.by_session[session] = task
        return task

    def withdraw(self, task: Task) -> None:
        """Undo `enqueue`."""
        task.dismissal = Dismissal.FORGOTTEN  # so a claim on its name succeeds
        self._forget(self.queue.pop(task.name))

    def admit(self, member: Member) -> Task:
        """Add the member with the highest rank. Unless it waits in the queue, it is silent."""
        task = self.queue.get(member.name)
        if task and task.member.contact == member.contact:
            del self.queue[member.name]
        else:
            task = Task(member, "", link=LinkState.SILENT)
        task.move_to(TaskState.RUNNING)
        task.member, task.hello, task.predecessor = member, None, None
        self.members[member.name] = task
        return task

    def bind(self, task: Task, session: str) -> None:
        """Make this the member's only session."""
        self._forget(task)
        task.session, self.by_session[session] = session, task

    def end(self, task: Task, dismissal: Dismissal, reason: str, *, failed: bool) -> None:
        """Mark a task as ended. A member stays among the members until a verdict removes it."""
        task.move_to(state_after(dismissal, failed=failed))
        task.dismissal, task.reason, task.waiting = dismissal, reason, None
        if self.queue.get(task.name) is task:
            self.archive(self.queue.pop(task.name))

    def remove(self, members: list[Task], committed: int | None) -> None:
        """Move these members to the former ones.

        `committed` is recorded as the last call of those that did not report their own.
        """
        for task in members:
            task.last_call = committed if task.last_call is None else task.last_call
            self.archive(self.members.pop(task.name))

    def archive(self, task: Task) -> None:
        """Remember an ended task, in place of an older incarnation or else of the oldest task."""
        earlier = self.former.pop(task.name, None)
        if earlier:
            earlier, task = sorted((earlier, task), key=lambda t: t.member.incarnation)
            task.set_predecessor(earlier)
            self._forget(earlier)
        self.former[task.name] = task
        if len(self.former) > REMEMBERED_TASKS:
            oldest = self.former.pop(next(iter(self.former)))
            self._forget(oldest)
            self.forgotten_incarnation = max(self.forgotten_incarnation, oldest.member.incarnation)

    def _forget(self, task: Task) -> None:
        # A task that is queued again after a reconnection keeps its session.
        if self.by_session.get(task.session) is task:
            del self.by_session[task.session]

    def records(self) -> tuple[TaskRecord, ...]:
        """Return every task in its stored form."""
        tables = (self.former, self.members, self.queue)
        return tuple(task.record() for table in tables for task in table.values())

    def recall(self, members: tuple[Member, ...], history: History) -> None:
        """Rebuild the roster from a member's `Memory`. Every task starts as silent."""
        self.forgotten_incarnation = history.forgotten_incarnation
        for gone in history.departed:
            member = Member(gone.task, gone.incarnation, Contact())
            task = Task(member, "", link=LinkState.SILENT, last_call=gone.last_call)
            self.end(task, Dismissal(gone.dismissal), gone.reason, failed=gone.failed)
            task.by_operator = gone.by_operator
            self.archive(task)
        for member in members:
            self.admit(member)

    def restore(self, records: tuple[TaskRecord, ...], members: tuple[Member, ...]) -> None:
        """Rebuild the roster from stored tasks, of which `members` are in the current view."""
        tasks = {record.member: Task.from_record(record) for record in records}
        self.by_session = {task.session: task for task in tasks.values()}
        self.members = {member.name: tasks.pop(member) for member in members}
        for task in tasks.values():
            if not task.dismissal:
                # One that still waits says hello again, and is queued as a new incarnation.
                reason = "the driver restarted while it waited"
                self.end(task, Dismissal.FORGOTTEN, reason, failed=True)
            self.archive(task)
