"""State without tensors. Weights are a *history*: the steps and the edits that have made them."""

import contextlib
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from greenlet import getcurrent

from groupcomm.errors import MembershipChanged
from groupcomm.torch.state.snapshot import WHOLE, Shard
from groupcomm.torch.training.reports import LoopReport
from tests.simulation.training.job import SimulatedGeneration, require

GARBAGE = ("garbage",)


@dataclass(frozen=True)
class SimulatedSnapshot:
    """`begun` stands for the state that all tasks have whole, and that a step changes early."""

    history: tuple
    begun: int
    shard: Shard = WHOLE
    skeleton: dict = field(default_factory=dict)
    left_out: dict = field(default_factory=dict)
    specs = ()

    @property
    def nbytes(self):
        return getcurrent().world.program.nbytes

    def clone_on_host(self, _=None):
        return self

    def with_entries(self, **entries):
        return replace(self, skeleton=self.skeleton | entries)

    def with_sharded_part(self, other):
        return replace(self, history=other.history, shard=other.shard)

    def copy_to_host(self, _):
        return self.history, self.begun


class SimulatedState:
    optimizer_paths, attributes = (), SimpleNamespace(passes=contextlib.nullcontext)

    def __init__(self, built, mesh, *_):
        self.generators, self.modules, self.optimizers = {}, {"model": self}, {}
        self.is_sharded, self.mesh = built["is_sharded"], mesh
        self.history, self.begun, self.parts = (), 0, {"model": self}
        self.parts |= {"schedule": ()} if getcurrent().world.program.schedules else {}
        if self.is_sharded:
            self.shard = Shard(mesh.rank % mesh.layout.shard_size, mesh.layout.shard_size)

    def snapshot(self):
        return SimulatedSnapshot(self.history, self.begun, getattr(self, "shard", WHOLE))

    def small_snapshot(self, _):
        return SimulatedSnapshot(GARBAGE, self.begun, left_out={"history": self.history})

    def restore(self, snapshot, keeps_snapshot=False, left_out=None):
        if left_out:
            self.begun = snapshot.begun
            return
        require(snapshot.shard == getattr(self, "shard", WHOLE), "it loads another task's shard")
        self.history, self.begun = snapshot.history, snapshot.begun

    def rooms(self, in_place):
        def overwrite():
            self.history = GARBAGE if in_place else self.history

        return overwrite

    def outline(self):
        return []

    parameters = modes = dismantle = name_overrides = frozen_shards = outline

    move_entries_to_device = check_new_optimizer_states = outline

    def contents(self):
        return self

    def initialize(self, _):
        pass

    def forget_moments(self):
        pass


class SimulatedRollback:
    def __init__(self, state, _):
        self._state, self.start = state, None

    def save(self):
        self.start = self._state.snapshot()

    def is_possible(self):
        return self.start.history == self._state.history

    def restore(self):
        self._state.restore(self.start)

    def recall(self):
        return self.start.with_entries(modes=[])

    has_start = property(lambda self: self.start is not None)

    def learn(self):
        pass

    intercept = stop_intercepting = release = learn


class SimulatedAccumulation:
    """The gradient is the list of the micro-batches that all tasks have put into it."""

    def __init__(self, state, _):
        self._state, self.in_step = state, False
        self.has_stepped, self.gradient_sum = False, None
        self.stopwatch = SimpleNamespace(read=float)
        self.passes = state.is_sharded and SimpleNamespace(reshard=lambda: None)

    def enter(self, generation):
        self._generation = generation

    def begin_step(self):
        self.in_step, self._own, self._steps = True, [], 0

    def begin_loop(self, *_, **__):
        pass

    end_batch = begin_loop

    def find_epsilon(self, *_):
        return 0.0

    def release(self):
        pass

    def begin_batch(self, _, is_stand_in, is_observed):
        self._is_stand_in = is_stand_in

    def batch(self, *_, **__):
        return contextlib.nullcontext()

    def backward(self, turn, *_):
        self._own += [(turn.step, turn.batch)] * (not self._is_stand_in)

    def end_loop(self, _):
        own = self._own, self._state.history, self._state.begun
        told = self._generation.allgather(own, "summing")
        require(len({each[1:] for each in told}) == 1, f"tasks train different weights: {told}")
        self._gradient = tuple(sorted(batch for batches, *_ in told for batch in batches))
        return LoopReport(0.0, (), b"", 0, None, 0.0, True, "")

    def average(self, _):
        loss = float(len(self._state.history) + self._state.begun)
        if has_late_sums := len(self._state.history) % 3 == 2:
            self._generation.allgather(None, "summing")
        return loss, 0.0, has_late_sums

    def step_optimizer(self):
        self._state.history += (self._gradient,)
        self._steps += 1

    def is_check_due(self, _):
        return False

    def optimizer_report(self):
        return {"optimizer": self._steps} if self._steps else {}, "", 0


class SimulatedMirrors:
    def __init__(self, generation, _, keepers, __):
        self._generation, self.keepers, self.held, self._incoming = generation, keepers, {}, {}

    def find_unchanged(self, *_):
        return []

    def send(self, live, _):
        if self.keepers:
            told, me = self._generation.allgather(live, "mirroring"), self._generation.rank
            self._incoming = {r: told[r] for r, keeper in self.keepers.items() if keeper == me}

    def commit(self, live):
        self.held |= self._incoming | {live.shard.number: live}
        self.committed = live

    def catch_up(self, live, exactly, is_checked):
        has_changed = live.history != self.committed.history
        require(not (is_checked and has_changed), "it takes a changed shard for the committed one")
        self.committed = self.held[live.shard.number] = live
        return has_changed

    def free_spare_memory(self):
        self._incoming = {}


class SimulatedWatch:
    has_differed = True

    def __init__(self, state, _):
        self._state, self._history = state, state.history

    def has_changed(self):
        return self._state.history != self._history

    may_have_changed = has_changed

    def stop(self):
        pass

    stop_early = stop


class SimulatedComparison:
    """It makes the calls of a real one. No simulated fault lets the tasks' states differ."""

    def __init__(self, job, state, *_):
        self._job, self.live = job, state and state.snapshot()

    def find_disputes(self, *_, **__):
        told = self.gather(self.live and (self.live.history, self.live.begun)).values()
        require(len(set(told) - {None}) <= 1, f"it compares states of different steps: {told}")
        return []

    def gather(self, own):
        if isinstance(self._job, SimulatedGeneration):
            return dict(enumerate(self._job.allgather(own)))
        values = self._job.make_call("comparing", own, on_failure="raise")
        return dict(values)


def send(job, snapshot, source, takers, _, overwrite=None):
    if overwrite:
        overwrite()
    received = job.transfer(snapshot, source, takers) if takers else None
    return received if job.task in takers else None


def _join_shards(group, held, holders, label):
    if set().union(*holders) - set(group.members):
        raise MembershipChanged("a holder is lost")
    told = group.make_call(label, dict(held), on_failure="raise")
    histories = {told[task][n].history for n, tasks in enumerate(holders) for task in tasks}
    require(len(histories) == 1, f"the shards are of different steps: {histories}")
    return histories.pop()


def reshard(group, held, holders, _, wanted, names=None):
    if set(wanted) - set(group.members):
        raise MembershipChanged("a task that wants the shards is lost")
    history = _join_shards(group, held, holders, "resharding" if names is None else "gathering")
    return SimulatedSnapshot(history, 0, wanted[group.task]) if group.task in wanted else None
