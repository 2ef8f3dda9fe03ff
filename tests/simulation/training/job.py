"""The job's group and a generation's groups, with the guarantees that the real ones give."""

from collections import Counter, defaultdict, namedtuple
from types import SimpleNamespace

from groupcomm.errors import Evicted, GroupShutdown, MembershipChanged, Retired, RootLost

TIMEOUT = 2.0  # of simulated time, of which only a pause takes any
Identity = namedtuple("Identity", "name incarnation")


class Broken(BaseException):
    """A promise does not hold. The code under test cannot catch it by mistake."""


breaches = []  # for those that are raised as a loop is closed, which Python passes over


def require(condition, problem):
    if not condition:
        breaches.append(Broken(problem))
        raise breaches[-1]


class SimulatedJob:
    """A call returns on all survivors with one result, once every member has made it."""

    def __init__(self, world):
        self.world, self.members, self.queue, self.lost = world, [], [], []
        self.version = self.calls = 0
        self.incarnations = Counter()
        self.has_driver, self.has_started, self.store = True, False, {}

    def remove(self, member, *, is_lost):
        if member in self.members:
            self.members.remove(member)
            self.lost += [member.task] * is_lost
            self.version += 1
        if member in self.queue:
            self.queue.remove(member)

    def can_complete(self):
        return self.members and all(member.call for member in self.members)

    def complete(self):
        calls = {member.task: member.call for member in self.members}
        labels = {task: call[0] for task, call in calls.items()}
        require(len(set(labels.values())) == 1, f"the tasks make different calls: {labels}")
        (label,), self.calls = set(labels.values()), self.calls + 1
        if label == "admit":
            self.members += self.queue
            self.incarnations.update(member.task for member in self.queue)
            self.version, self.queue = self.version + bool(self.queue), []
        elif label.startswith("release"):
            self._release(only=self.members[0].call[1])
        values = {task: call[1] for task, call in calls.items()}
        reply = tuple(member.task for member in self.members), self.version, self.calls, values
        for member in self.members:
            member.call, member.reply = None, reply

    def _release(self, only):
        retiring = [member for member in self.members if member.is_retiring]
        leaving = [member for member in retiring if member.task in (only or [member.task])]
        if not (only and len(retiring) == len(self.members)):
            self.world.judge.note_release(leaving)
            for member in leaving:
                self.remove(member, is_lost=False)
                member.ended = Retired(0)


class Member:
    """Stands for a `ProcessGroup`, its `Group` and its `GroupHandle`."""

    settings = SimpleNamespace(host_label="", policy=SimpleNamespace(timeout=TIMEOUT))
    view = SimpleNamespace(regions=(), group_id="job", members=())
    departures = ()
    step_with_state = None  # the last step before which it has said that it has the state
    has_missed_a_commit = False
    is_restarted_on_loss, exit_code, skips_call = False, 0, None

    def __init__(self, world, process):
        self.world, self.job, self.process, self.task = world, world.job, process, process.name
        self.group = self.handle = self.nonblocking = self
        self.settings = SimpleNamespace(**{**vars(self.settings), "host_label": process.host})
        self.is_founder, self.call, self.reply, self.ended = process.is_founder, None, None, None
        process.member, process.is_founder = self, False

    def join(self):
        job = self.job
        (job.members if self.is_founder else job.queue).append(self)
        if self.is_founder:
            self.world.wait("joining", lambda: job.has_started)
            self.reply = self.world.founding
        else:
            self.world.wait("joining", lambda: self.reply or self.ended or not job.members)
        if not self.reply:
            job.remove(self, is_lost=False)
            raise GroupShutdown("the job has ended")
        self._take_reply()
        return self

    def _take_reply(self):
        (self.members, self.version, self.calls_completed, values), self.reply = self.reply, None
        self.size, self.rank = len(self.members), self.members.index(self.task)
        members = tuple(Identity(task, self.job.incarnations[task]) for task in self.members)
        self.view = SimpleNamespace(**{**vars(self.view), "members": members})
        return values

    def make_call(self, label, value=None, *, root=None, on_failure=None):
        self.check_open()
        before, self.call = self.members, (label, value)
        self.world.wait(label, lambda: self.reply or self.ended)
        if not self.reply:
            self.check_open()
        values = self._take_reply()
        if root and root not in values:
            raise RootLost(root)
        if on_failure == "raise" and before != self.members:
            raise MembershipChanged(f"{label} has met a loss")
        return values[root] if root else values

    def allgather(self, value, on_failure=None):
        values = self.make_call("allgather", value, on_failure=on_failure)
        return Gathered(values.values(), self.members)

    def barrier(self):
        if not (self.skips_call and self.skips_call("barrier")):
            self.make_call("barrier")

    def transfer(self, value, source, takers):
        value = self.make_call(f"transfer from {source} to {takers}", value, root=source)
        return list(value) if isinstance(value, list) else value

    def admit(self, _):
        self.make_call("admit")

    def release(self, _, only=()):
        self.make_call(f"release of {only}", only)

    def check_open(self):
        if self.ended:
            raise self.ended

    def abandon(self, error):
        self.job.remove(self, is_lost=not isinstance(error, SystemExit))
        self.ended = self.ended or error

    def evict(self):
        self.job.remove(self, is_lost=True)
        self.ended = Evicted(f"{self.task} was evicted")

    def use_store(self, operation, key, value, timeout):
        if operation == "set":
            self.job.store[key] = value
        return self.job.store.get(key)

    def report_run(self, *_):
        pass

    def begin_safe_points(self):
        return False

    lost = property(lambda self: tuple(self.job.lost))
    newest_view = property(lambda self: SimpleNamespace(names=[m.task for m in self.job.members]))
    are_all_retiring = property(lambda self: all(m.is_retiring for m in self.job.members))
    is_retiring = property(lambda self: self.process.is_retiring)
    has_driver = property(lambda self: self.job.has_driver)

    @property
    def has_pending_admission(self):
        return bool(self.job.queue) and self.world.random.random() < 0.7  # members hear in turn


class Gathered(list):
    """An allgather's result, which also serves as its future."""

    def __init__(self, values, members):
        super().__init__(values)
        self.members = members

    def result(self):
        return self

    def exception(self, _):
        return None


class SharedGroups:
    def __init__(self, members):
        self.members, self.is_closed, self.calls = members, False, defaultdict(dict)


class SimulatedGeneration:
    """As with NCCL, a call that meets a loss may end well on some tasks and raise on others."""

    def __init__(self, member, layout, *_):
        self._member, self._world, self.layout = member, member.world, layout
        self.rank, self.size = layout.tasks.index(member.task), len(layout.tasks)
        self.number, self.failure, self._calls = member.calls_completed, "", 0
        present = {each.task: each for each in member.job.members}
        members = [present.get(task) for task in layout.tasks]
        self._shared = self._world.generations.setdefault(self.number, SharedGroups(members))
        self.world = self.handle = self.group = self.data = self.mesh = self

    def connect(self, two_dimensions):
        self.allgather(None, "connecting")

    def is_broken(self):
        members = self._member.job.members
        return self._shared.is_closed or any(each not in members for each in self._shared.members)

    def allgather(self, value, label="comparing"):
        self._calls += 1
        told = self._shared.calls[self._calls]
        if not self.is_broken():
            told[self.rank] = label, value
        self._world.wait(label, lambda: len(told) == self.size or self.is_broken())
        if len(told) < self.size or (self.is_broken() and self._world.random.random() < 0.5):
            self.failure = "one of its tasks has left"
            raise MembershipChanged(self.failure)
        require(len({label for label, _ in told.values()}) == 1, f"different calls: {told}")
        return [told[rank][1] for rank in range(self.size)]

    def close(self):
        self._shared.is_closed = True

    def confirm(self):
        pass

    make_default = defer_confirmation = confirm

    def barrier(self):
        self.allgather(None)
