"""One schedule: a driver, some tasks and some faults, all drawn from a seed."""

import heapq
import itertools
import random
from collections import Counter
from functools import partial

from groupcomm.algorithms.cost_model import ALLREDUCES, TREES
from groupcomm.collectives.executor import Policy
from groupcomm.collectives.planner import Tuning
from groupcomm.protocol import messages as m
from groupcomm.protocol.actions import SendMessage, Store
from groupcomm.protocol.registry import Registry
from tests.simulation import workload
from tests.simulation.geography import Geography
from tests.simulation.judge import Judge
from tests.simulation.task import Task

HEARTBEAT = 2.0
TIMEOUT = 8.0
FAULTS = (
    *("kill", "kill", "kill", "join", "join", "respawn", "freeze", "hold_gil", "stall"),
    *("partition", "restart_driver", "restart_driver", "break_link", "retire", "reconnect"),
    *("break_link", "change_links"),
)


class World:
    def __init__(self, seed, trace=False):
        self.random = draw = random.Random(seed)
        self.trace = print if trace else lambda *_: None
        self.now, self.steps = 0.0, 0
        self.delay, self.capacity = draw.choice([0, 0.1, 0.4]), draw.choice([48, 4096, 4096])
        self.one_host = draw.random() < 0.25
        algorithms = draw.choice([(), (draw.choice(ALLREDUCES), draw.choice(TREES))])
        self.tuning = Tuning(algorithms, draw.choice([64, 4096]), shortcut_bytes=100)
        self.policy = Policy(
            TIMEOUT, draw.choice(["heal", "heal", "raise"]), draw.choice(["raise", "evict"])
        )
        kinds = [*draw.sample(workload.KINDS, 2), "sync"]
        self.script = [draw.choice(kinds) for _ in range(draw.randint(3, 7))]
        self.pipes, self.relays, self.cut_off, self.broken_link = {}, {}, set(), None
        self.geography, self.has_relays = Geography(draw), draw.random() < 0.75
        self.judge, self.records, self.heard = Judge(), [], Counter()
        self.tasks, self.timers, self.serial = {}, [], itertools.count()
        self.driver = self._start_driver()
        self.known = set()  # the tasks that the driver takes to be connected
        self.founders = draw.choice([2, 3, 3, 4, 4, 5])
        for index in range(self.founders):
            self._spawn(f"w{index}", self.founders)
        span = 12 * self.founders * (len(self.script) + 3)
        self.faults = sorted(
            (draw.randrange(span), draw.choice(FAULTS)) for _ in range(draw.choice([0, 1, 2, 3, 5]))
        )
        self.healthy, self.fault_kinds = not self.faults, [kind for _, kind in self.faults]

    def task_of(self, member):
        return self.tasks[member.contact.token]

    def wake_all(self):
        for task in self.tasks.values():
            task.runnable = True

    def run(self):
        while live := [task for task in self.tasks.values() if not task.ended]:
            self.steps += 1
            assert self.now < 600 and self.steps < 200_000, f"stuck: {live}"
            if self.faults and self.faults[0][0] <= self.steps and self.judge.members_of:
                fault, victim = self.faults.pop(0)[1], self.random.choice(live)
                self.trace(f"{self.now:.2f} fault: {fault} {victim}")
                getattr(self, f"_{fault}")(victim)
            elif moves := self._moves():
                self.random.choice(moves)()
            else:
                self._pass_time()
        return self

    def _moves(self):
        moves = []
        for task in self.tasks.values():
            reachable = self.driver and task not in self.cut_off
            if reachable and task in self.known and (task.outbox or task.ended):
                moves.append(partial(self._to_driver, task))
            if task.ended or task.frozen or task.holds_gil:
                continue
            if task.runnable:
                moves.append(partial(self._step, task))
            if reachable and task.inbox:
                moves.append(partial(self._to_task, task))
            if reachable and not task.commit_state.connected:
                moves.append(partial(self._connect, task))
        return moves

    def _pass_time(self):
        self.now += 0.5
        while self.timers and self.timers[0][0] <= self.now:
            heapq.heappop(self.timers)[2]()
        self.wake_all()
        self._act()

    def _later(self, seconds, action):
        heapq.heappush(self.timers, (self.now + seconds, next(self.serial), action))

    def _step(self, task):
        task.runnable = False
        if next(task.thread, True):
            self.trace(f"{self.now:.2f} {task} ends: {task.outcome}")
            self._end(task)

    def _end(self, task):
        task.ended = True
        self.wake_all()
        if task not in self.known:
            self._later(0.5, partial(self._knock, task))

    def _knock(self, task):
        if self.driver and task.ended and task not in self.known:
            self.driver.disconnected(task.session, self.now, closed=True)

    # The control links

    def _connect(self, task):
        self.known.add(task)
        task.commit_state.connected = True
        task.commit_state.greet()

    def _hang_up(self, task):
        self.known.discard(task)
        task.commit_state.connected, task.runnable = False, True
        task.inbox.clear()
        task.outbox.clear()

    def _to_task(self, task):
        message = task.inbox.popleft()
        self.trace(f"{self.now:.2f} {task} <- {message}")
        task.commit_state.receive(message)
        if isinstance(message, m.Probe):
            peer = self.task_of(message.peer)
            is_cut = peer.ended or {task, peer} == self.broken_link
            rate = 0 if is_cut else self.geography.rate(task.machine, peer.machine)
            task.post(m.Measured(message.number, rate))
        task.runnable = True

    def _to_driver(self, task):
        if task.outbox:
            message = task.outbox.popleft()
            self.trace(f"{self.now:.2f} {task} -> {message}")
            if not any(other.outcome for other in self.tasks.values()):
                self.heard[type(message)] += 1
            self.driver.received(task.session, message, self.now)
        else:
            self.known.remove(task)
            self.driver.disconnected(task.session, self.now, closed=True)
        self._act()

    def _act(self):
        for action in self.driver.drain(self.now) if self.driver else ():
            if isinstance(action, Store):
                self.records = [action.record]
                self.judge.see_record(action.record, self.task_of)
            elif isinstance(action, SendMessage):
                for task in (self.tasks[session] for session in action.sessions):
                    if task in self.known:
                        task.inbox.append(action.message)

    def _start_driver(self):
        return Registry(workload.JOB, HEARTBEAT, lambda: f"g{next(self.serial)}", self.records)

    def _spawn(self, name, founders=0):
        session = f"s{len(self.tasks)}"
        host = "a" if self.one_host else self.random.choice(["a", "a", "b", "", ""])
        self.tasks[session] = task = Task(self, name, session, host, founders)
        # A task that nobody admits gives up, as join() does.
        self._later(4 * TIMEOUT, lambda: task.commit_state.welcome or self._end(task))

    # Faults

    def _a_while(self):
        return self.random.choice([0.5, 1.0, 2 * HEARTBEAT, 1.5 * TIMEOUT])

    def _suspend(self, task, how):
        setattr(task, how, True)
        self._later(self._a_while(), partial(setattr, task, how, False))

    def _miss_heartbeat(self, task):
        if self.driver and task in self.known and (task.frozen or task in self.cut_off):
            self._hang_up(task)
            self.driver.disconnected(task.session, self.now, closed=False)

    def _kill(self, task):
        self._end(task)
        for (_, sender, _), pipe in self.pipes.items():
            if sender is task and self.random.random() < 0.5:
                del pipe.data[self.random.randint(0, len(pipe.data)) :]
        if self.random.random() < 0.5:
            task.outbox.clear()

    def _join(self, _):
        self._spawn(f"w{len(self.tasks)}")

    def _respawn(self, task):
        self._kill(task)
        self._spawn(task.name)

    def _freeze(self, task):
        self._suspend(task, "frozen")
        self._later(HEARTBEAT, partial(self._miss_heartbeat, task))

    def _hold_gil(self, task):
        self._suspend(task, "holds_gil")

    def _stall(self, task):
        self._suspend(task, "stalled")

    def _partition(self, task):
        self.cut_off = {task, *(t for t in self.tasks.values() if self.random.random() < 0.5)}
        for cut in (t for t in self.tasks.values() if t in self.cut_off):
            self._later(HEARTBEAT, partial(self._miss_heartbeat, cut))
        self._later(self._a_while(), self.cut_off.clear)

    def _restart_driver(self, _):
        """What the driver had sent may be lost with it: a crash between storing and sending."""
        if not self.driver:
            return
        self.driver = None
        for task in self.tasks.values():
            while task.inbox and not task.ended and self.random.random() < 0.5:
                self._to_task(task)
            self._hang_up(task)

        def start():
            self.driver = self._start_driver()
            for task in self.tasks.values():
                self._later(0.5, partial(self._knock, task))

        if self.random.random() < 0.5:
            start()
        else:
            self._later(self._a_while(), start)

    def _break_link(self, task):
        self.broken_link = {task, self.random.choice(list(self.tasks.values()))}
        if len(self.broken_link) == 1:
            self.broken_link = None

    def _change_links(self, task):
        self.geography.redraw()
        links = (
            m.LinkVitals(peer.name, self.geography.rate(task.machine, peer.machine), is_new=True)
            for peer in self.tasks.values()
        )
        task.post(m.Vitals(links=tuple(links)))

    def _retire(self, task):
        task.commit_state.retiring = True
        task.post(m.Retire())

    def _reconnect(self, task):
        self._hang_up(task)


def check(seed, trace=False):
    try:
        world = World(seed, trace).run()
        if world.healthy:
            assert all(task.outcome == "finished" for task in world.tasks.values())
            if not {"mismatch", "bad argument"} & set(world.script):
                spoken = set(world.heard) - {m.Measured}
                assert spoken == {m.Hello, m.Ack}, "healthy calls spoke to the driver"
        if world.fault_kinds == ["break_link"] and world.has_relays and world.founders > 2:
            assert all(task.outcome == "finished" for task in world.tasks.values())
    except Exception as error:
        error.add_note(f"replay: python -m tests.simulation --first {seed} --count 1 --trace")
        raise
    return world


def first_wrong_outcome(seeds=10_000, or_crash=False):
    """The first seed that shows a wrong result or a disagreement. A crash counts if asked for."""
    for seed in range(seeds):
        try:
            check(seed)
        except Exception as error:
            wrong = "several outcomes" in str(error) or " gave " in str(error)
            if or_crash or (wrong and isinstance(error, AssertionError)):
                return seed
    return None
