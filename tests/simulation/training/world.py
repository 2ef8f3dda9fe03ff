"""Schedules the tasks and the faults of one seed, and puts the simulated parts in place."""

import contextlib
import math
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from greenlet import GreenletExit, getcurrent, greenlet

from groupcomm.torch import rescue
from groupcomm.torch.training import (
    batches,
    coordination,
    decision,
    evaluation,
    final_checkpoint,
    folder,
    mirroring,
    progress,
    rebuilding,
    recovery,
    replay,
    replica,
    run,
    saving,
    training,
    transaction,
)
from groupcomm.torch.training.health import (
    late_changes,
    lateness,
    shadow,
    state_checks,
    step_checks,
)
from tests.simulation.training import files, state
from tests.simulation.training.job import (
    Broken,
    Member,
    SimulatedGeneration,
    SimulatedJob,
    breaches,
    require,
)
from tests.simulation.training.judge import Judge
from tests.simulation.training.program import Crash, Program

FAULTS = ["kill"] * 4 + ["freeze", "retire", "retire", "retire all", "arrive", "arrive", "arrive"]
FAULTS += ["outage", "kill the trainers"]
PLACES = [  # where a task may wait
    *("allgather", "admit", "release", "transfer", "connecting", "resharding", "mirroring"),
    *("summing", "comparing", "evaluating", "gathering", "saving", "writing", "pausing", "joining"),
    "computing",
]
MOST_TICKS = 20_000


class Process(greenlet):
    def __init__(self, world, name, is_founder):
        super().__init__(self._main)
        self.world, self.name, self.is_founder = world, name, is_founder
        self.host = world.random.choice(world.hosts)
        self.member = self.replica = self.outcome = self.task_run = None
        self.is_edited = not is_founder and world.random.random() < world.program.edited_share
        self.is_retiring = self.is_stopped = self.was_frozen = self.has_crashed = False
        self.place, self.is_ready = "starting", None

    def _main(self):
        world, error = self.world, None
        try:
            world.program.run(self, world.judge)
        except (Exception, SystemExit) as raised:
            error = raised
        self.outcome = type(error).__name__ if error else "finished"
        try:
            world.judge.note_end(self, error)
        except Broken as broken:
            raise broken from error
        world.job.remove(self.member, is_lost=isinstance(error, Crash))


class World:
    def __init__(self, seed, trace=False):
        self.random, self.is_traced, self._scheduler = random.Random(seed), trace, getcurrent()
        self.program, self.job = Program(self.random), SimulatedJob(self)
        self.judge, self.hosts = Judge(self), self.random.choice(["a", "a", "ab", "abc"])
        self.generations, self.checkpoints, self.now, self.tick = {}, {}, 0.0, 0
        self.drafts, self.is_over = {}, False
        self.losses, self.smallest_layout, self.struck = 0, 99, set()
        self.processes = [Process(self, f"w{n}", True) for n in range(self.random.randint(1, 5))]
        self.events, tick = [], 0  # each with the tick from which on it is due
        horizon = (len(self.processes) + 1) * (5 * self.program.steps + 8)
        for _ in range(self.random.choice([0, 1, 2, 3, 3, 4, 6])):
            is_soon_after = tick and self.random.random() < 0.5  # so it lands in the recovery
            tick = (
                tick + self.random.randint(0, 30)
                if is_soon_after
                else self.random.randint(1, horizon)
            )
            self.events.append((tick, self._strike))
        # Faults at random ticks would seldom meet the rarer places, so some wait for one.
        self._awaited = {
            place: self.random.randint(1, 4) for place in self.random.sample(PLACES, 2)
        }

    def say(self, text):
        if self.is_traced:
            print(self.tick, text)

    def wait(self, place, is_ready=None):
        """In a task: let the others run, until `is_ready`."""
        process = getcurrent()
        self.say(f"{process.name}: {place}")
        process.place, process.is_ready = place.partition(" ")[0], is_ready
        if process.place in self._awaited:
            self._awaited[process.place] -= 1
            if not self._awaited[process.place]:
                self.events.append((self.tick, lambda: self._strike(process)))
        self._scheduler.switch()

    def run(self):
        for process in self.processes:
            process.switch()
        self.founding = tuple(each.name for each in self.processes), 0, 0, None
        self.job.has_started = True
        while any(not each.outcome for each in self.processes):
            self.tick += 1
            require(self.tick < MOST_TICKS, "the run never ends")
            if due := [event for event in self.events if event[0] <= self.tick]:
                self.events.remove(due[0])
                due[0][1]()
            elif self.job.can_complete():
                self.job.complete()
            elif ready := [each for each in self.processes if self._can_run(each)]:
                self.random.choice(ready).switch()
            else:
                places = {each.name: each.place for each in self.processes if not each.outcome}
                require(self.events, f"the tasks hang in {places}")
                self.tick = min(tick for tick, _ in self.events)

    def close(self):
        self.is_over = True
        for process in self.processes:
            while process:  # it has not returned
                with contextlib.suppress(Exception, Broken):
                    process.throw(GreenletExit)

    @staticmethod
    def _can_run(process):
        is_live = not (process.outcome or process.is_stopped)
        return is_live and (not process.is_ready or process.is_ready())

    def later(self, action, longest=12):
        self.events.append((self.tick + self.random.randint(0, longest), action))

    def _strike(self, preferred=None):
        fault = self.random.choice(FAULTS)
        live = [
            each for each in self.processes if each.member and not (each.outcome or each.is_stopped)
        ]
        if not live:
            return
        victim = preferred if preferred in live else self.random.choice(live)
        self.say(f"fault: {fault} {victim.name}")
        self.struck.add((fault, victim.place))
        if fault in ("kill", "freeze"):
            self._stop(victim, for_good=fault == "kill")
        elif fault == "kill the trainers":
            for process in live:
                if process.task_run and process.name in process.task_run.progress.layout.tasks:
                    self._stop(process, for_good=True)
        elif fault == "arrive":
            self._start(f"n{len(self.processes)}")
        elif fault == "outage":
            self.job.has_driver = False
            self.later(lambda: setattr(self.job, "has_driver", True), 60)
        for process in {"retire": [victim], "retire all": live}.get(fault, ()):
            self.later(lambda process=process: setattr(process, "is_retiring", True))

    def _stop(self, victim, for_good):
        member, victim.is_stopped, victim.was_frozen = victim.member, True, not for_good
        victim.outcome = "killed" if for_good else None
        self.losses += 1

        def evict():
            member.evict()
            if not for_good:
                self.later(lambda: setattr(victim, "is_stopped", False), 40)
            elif self.random.random() < 0.5:  # a replacement has its name
                self.later(lambda: self._start(victim.name), 40)

        self.later(evict)

    def _start(self, name):
        self.processes.append(Process(self, name, False))


def check(seed, trace=False):
    """Run one schedule, inside `simulated()`. Raises `Broken` if a promise does not hold."""
    world = World(seed, trace)
    try:
        world.say(vars(world.program))
        breaches.clear()
        world.run()
        if breaches:
            raise breaches[0]
    except Broken as broken:
        broken.add_note(f"python -m tests.simulation.training --first {seed} --count 1 --trace")
        raise
    finally:
        world.close()
    return world


def _world():
    return getcurrent().world


def _nothing(*_, **__):
    pass


def _join(_=None):
    return Member(_world(), getcurrent()).join()


def _make_replica(*arguments):
    getcurrent().replica = made = replica.Replica(*arguments)
    return made


def _make_generation(member, layout, *rest):
    _world().smallest_layout = min(_world().smallest_layout, len(layout.tasks))
    return SimulatedGeneration(member, layout, *rest)


def _decide(standings, me, settings):
    action = decision.decide(standings, me, settings)
    if standings[me].has_state:
        getcurrent().member.step_with_state = decision.newest_progress(standings).step
    _world().judge.note_progress(getcurrent(), decision.newest_progress(standings))
    if isinstance(action, decision.Proceed):
        require(not standings[me].has_stale_mirror, "it goes on with a stale mirror")
    if _world().is_traced:
        _world().say(f"{me} at {standings[me].intent} => {action}")
    return action


def _choose_restart(*arguments, **keywords):
    restart = recovery.choose_restart(*arguments, **keywords)
    if restart.notice and not getcurrent().member.ended:  # a task that wakes late changes nothing
        _world().say(restart.notice)
        _world().judge.note_restart(restart.step)
    return restart


def _evaluate(self, numbers):
    generation, model = self._run.active(), self._run.replica.state
    if model.is_sharded:
        generation.allgather(None, "evaluating")
    if self._should_stop():
        return None
    own = numbers[generation.rank :: generation.size]
    return [(generation.rank, [(batch, (model.history, model.begun)) for batch in own])]


def _describe(turn):
    return {"batch": (f"{turn.batch} {getcurrent().is_edited}", ())}


def _mark(late, own, _):
    history = late._replay or own.history  # a replay has its own watch of the weights
    weights = SimpleNamespace(history=history, differs=lambda other: other.history != history)
    return {"schedule": own.begun // 100}, weights


def _sleep(seconds):
    _world().now += seconds
    _world().wait("pausing")


@contextlib.contextmanager
def simulated():
    """Replace what touches tensors, torch's tables, files and the clock."""
    clock = SimpleNamespace(monotonic=lambda: _world().now, sleep=_sleep)
    silent = SimpleNamespace(warning=_nothing)
    replacements = {
        training: {
            "Replica": _make_replica,
            "make_default": _nothing,
            "prepare_to_join": _nothing,
            "exits": SimpleNamespace(register=_nothing, unregister=_nothing),
            "NewcomersNote": lambda _: SimpleNamespace(update=_nothing),
            "choose_device": lambda *_: replica.CPU,
            "log": silent,
        },
        run: {
            "join_job": _join,
            "rejoin_job": _join,
            "forget_job": _nothing,
            "_latest": mock.MagicMock(__bool__=lambda _: False, append=_nothing),
        },
        coordination: {
            "decide": _decide,
            "time": clock,
            "log": silent,
            "network_name": str,
            "read_machine": str,
            "warn_once": _nothing,
        },
        mirroring: {"digest_specs": lambda _: 0},
        mirroring.MirroringCost: {"is_timing": _nothing},
        replay: {
            "BetweenSteps": state.SimulatedWatch,
            "UndoPoint": lambda live: SimpleNamespace(snapshot=replace(live, left_out={})),
        },
        saving: {
            "ThreadPoolExecutor": files.SimulatedThread,
            "wait": files.wait,
            "time": SimpleNamespace(monotonic=lambda: 0.0),
            "_MOST_WRITES": 2,
            "_LARGE_BYTES": math.inf,
        },
        rebuilding: {
            "Generation": _make_generation,
            "choose_restart": _choose_restart,
            "checksum": lambda _: 0,
            "log": silent,
        },
        replica: {
            "RunState": state.SimulatedState,
            "Rollback": state.SimulatedRollback,
            "Accumulation": state.SimulatedAccumulation,
            "Mirrors": state.SimulatedMirrors,
            "moving": state,
            "seed_generators": _nothing,
        },
        folder: {
            "Storage": files.storage,
            "mark_device_tensors": lambda loaded: loaded,
            "Checkpoints": lambda *_: files.SimulatedFiles(_world(), is_sharded=False),
            "ShardedCheckpoints": lambda *_: files.SimulatedFiles(_world(), is_sharded=True),
        },
        replica.Replica: {
            "list_compared": lambda own: (own.state, set()),
            "note_first_weights": _nothing,
            "find_spoilt_weight": lambda *_: "",
        },
        progress.ProgressDisplay: {"show": _nothing},
        lateness.StepWatchdog: {"watch": _nothing},
        late_changes: {"LRScheduler": tuple},
        late_changes.LateChanges: {"_mark": _mark},
        state_checks: {
            "Comparison": state.SimulatedComparison,
            "time": SimpleNamespace(monotonic=lambda: _world().tick),
        },
        step_checks: {"log": silent},
        shadow: {"describe": _describe, "describe_hardware": str},
        shadow.Shadow: {"note_loss": _nothing},
        final_checkpoint: {"log": silent},
        transaction.Transaction: {"seed": _nothing},
        batches: {"load": lambda _, turns, *__: iter(turns), "check_loader_options": _nothing},
        evaluation: {
            "tree_map": lambda total, _: total,
            "_add": lambda a, b: (a or []) + (b or []),
        },
        evaluation.Evaluation: {"_own_sums": _evaluate},
        rescue: {"watch": _nothing},
    }
    with contextlib.ExitStack() as stack:
        for owner, names in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **names))
        yield
