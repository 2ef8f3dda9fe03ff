"""One schedule: one driver or three, some tasks and some faults, all drawn from a seed."""

import heapq
import itertools
import random
from collections import Counter
from functools import partial

from groupcomm.algorithms.cost_model import ALLREDUCES, TREES
from groupcomm.collectives.executor import Policy
from groupcomm.collectives.planner import Tuning
from groupcomm.errors import GroupCommError
from groupcomm.protocol import messages as m
from tests.simulation import workload
from tests.simulation.control import HEARTBEAT, Driver
from tests.simulation.geography import Geography
from tests.simulation.judge import Judge
from tests.simulation.task import Task

TIMEOUT = 8.0
MOST_TASKS = 7
FAULTS = (
    *("kill", "kill", "kill", "join", "join", "respawn", "freeze", "hold_gil", "stall"),
    *("partition", "restart_driver", "restart_driver", "break_link", "retire", "reconnect"),
    *("break_link", "change_links", "reject", "reset"),
)
# With three drivers. Some of these also strike just as a driver has sent one of `_DECISIVE`.
DRIVER_FAULTS = (
    *("kill_driver", "kill_driver", "freeze_driver", "lose_host", "partition", "partition"),
    *("block", "kill", "kill_two", "retire_most", "evict", "restart_driver"),
    *("reject", "reject", "reset"),
)
_DECISIVE = m.Claim | m.Offer | m.Verdict | m.Welcome | m.Dismissed


class World:
    def __init__(self, seed, trace=False, drivers=1):
        self.random = draw = random.Random(seed)
        self.trace = print if trace else lambda *_: None
        self.now, self.steps = 0.0, 0
        self.delay, self.capacity = draw.choice([0, 0.1, 0.4]), draw.choice([48, 4096, 4096])
        self.one_host = draw.random() < 0.25
        algorithms = draw.choice([(), (draw.choice(ALLREDUCES), draw.choice(TREES))])
        self.tuning = Tuning(algorithms, draw.choice([64, 4096]), shortcut_bytes=100)
        timeout = TIMEOUT * (draw.choice([1, 2]) if drivers > 1 else 1)
        self.policy = Policy(
            timeout, draw.choice(["heal", "heal", "raise"]), draw.choice(["raise", "evict"])
        )
        kinds = [*draw.sample(workload.KINDS, 2), "sync"]
        self.script = [draw.choice(kinds) for _ in range(draw.randint(3, 7))]
        self.runs_rounds = drivers > 1 and draw.random() < 0.15
        self.pipes, self.relays, self.cut_off, self.broken_link = {}, {}, set(), None
        self.rejects = False  # whatever is cut off or blocked gets resets, and not silence
        self.geography, self.has_relays = Geography(draw), draw.random() < 0.75
        self.judge, self.heard, self.was_sought = Judge(), Counter(), False
        self.tasks, self.timers, self.serial = {}, [], itertools.count()
        self.drivers = [Driver(self, place) for place in range(drivers)]
        self.founders = draw.choice([2, 3, 3, 4, 4, 5, *[4, 5, 6, 7] * (drivers > 1)])
        for index in range(self.founders):
            self._spawn(f"w{index}", self.founders)
        span = 12 * self.founders * (len(self.script) + 3) // (1 + 3 * self.runs_rounds)
        faults = FAULTS + DRIVER_FAULTS * 2 * (drivers > 1)
        self.faults = sorted(
            (draw.randrange(span), draw.choice(faults)) for _ in range(draw.choice([0, 1, 2, 3, 5]))
        )
        self.healthy, self.fault_kinds = not self.faults, [kind for _, kind in self.faults]
        self.triggers = draw.choice([0, 1, 2, 4]) if drivers > 1 and self.faults else 0
        self.fault_kinds += ["triggered"] * self.triggers
        self.has_operator, self.stuck_since = draw.random() < 0.5, None

    def new_id(self):
        return f"{self.random.randrange(100)}.{next(self.serial)}"

    def see_message(self, message):
        if self.triggers and isinstance(message, _DECISIVE) and self.random.random() < 0.3:
            self.triggers, fault = self.triggers - 1, self.random.choice(DRIVER_FAULTS)
            self.faults.append((self.steps + self.random.randint(1, 12), fault))
            self.faults.sort()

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
                self.stuck_since = None  # it may have had a leader since the clock last moved
            elif moves := self._moves():
                self.random.choice(moves)()
            else:
                self._pass_time()
        for task in self.tasks.values():  # an open engine would keep the whole world in memory
            task.engine.end(GroupCommError("the schedule is over"))
            task.engine.close()
        return self

    def _moves(self):
        moves = []
        for task in self.tasks.values():
            if task.runnable and task.is_awake():
                moves.append(partial(self._step, task))
            for channel in task.channels:
                channel.add_moves(moves)
        return moves

    def _pass_time(self):
        self.now += 0.5
        while self.timers and self.timers[0][0] <= self.now:
            heapq.heappop(self.timers)[2]()
        self.wake_all()
        for task in filter(Task.is_awake, self.tasks.values()):
            task.follower.tick()
        for driver in self.drivers:
            driver.act()
        if len(self.drivers) > 1:
            self._check_progress()

    def later(self, seconds, action):
        heapq.heappush(self.timers, (self.now + seconds, next(self.serial), action))

    def _step(self, task):
        task.runnable = False
        if next(task.thread, True):
            self.trace(f"{self.now:.2f} {task} ends: {task.outcome}")
            task.follower.quit()
            self._end(task)

    def _end(self, task):
        task.ended = True
        self.wake_all()
        for channel in task.channels:
            channel.probe_soon()

    def _spawn(self, name, founders=0):
        if sum(not task.ended for task in self.tasks.values()) >= MOST_TASKS:
            return
        session = f"s{len(self.tasks)}"
        host = "a" if self.one_host else self.random.choice(["a", "a", "b", "", ""])
        self.tasks[session] = task = Task(self, name, session, host, founders)
        # A task that nobody admits gives up, as join() does.
        self.later(4 * TIMEOUT, lambda: task.commit_state.welcome or self._end(task))

    # With three drivers

    def _leader(self):
        """The driver with the highest term, which is the one that a command would find."""

        def rank(driver):
            quorum = driver.group().quorum
            return (True, quorum.term) if quorum and driver.group().view.members else (False,)

        return max((each for each in self.drivers if each.registry), key=rank, default=None)

    def _check_progress(self):
        """A majority that reaches a driver must soon have a leader. An operator helps the rest."""
        live = [task for task in self.tasks.values() if not task.ended]
        leader = self._leader()
        is_calm = leader and not self.cut_off and not any(each.frozen for each in self.drivers)
        is_calm = is_calm and all(t.is_awake() and not t.is_blocked() for t in live)
        if not is_calm or (leader.group().may_decide and leader.group().view.members):
            self.stuck_since = None
            return
        self.stuck_since = self.stuck_since or self.now
        waited = self.now - self.stuck_since
        if waited >= 2.5 * HEARTBEAT:
            self.judge.expect_no_majority(live, self.task_of)
        view = leader.group().view
        has_gone_on = (view.group_id, view.epoch + 1) in self.judge.views
        if waited >= 2 * HEARTBEAT and self.has_operator and not has_gone_on:
            for member in view.members:
                if self.task_of(member).ended:
                    self._command(leader, "evict", member.name)

    def _command(self, driver, verb, task):
        self.trace(f"{self.now:.2f} {driver}: {verb} {task}")
        driver.registry.run_command(m.Command(verb, "default", task), self.now)
        driver.act()

    # Faults

    def _a_while(self):
        return self.random.choice([0.5, 1.0, 2 * HEARTBEAT, 1.5 * TIMEOUT])

    def _suspend(self, party, how):
        setattr(party, how, True)
        self.later(self._a_while(), partial(setattr, party, how, False))

    def _miss_heartbeats(self):
        def miss():
            for task in self.tasks.values():
                for channel in task.channels:
                    channel.miss_heartbeat()

        for seconds in (HEARTBEAT, 2 * HEARTBEAT, 3 * HEARTBEAT):
            self.later(seconds, miss)

    def _kill(self, task):
        self._end(task)
        for (_, sender, _), pipe in self.pipes.items():
            if sender is task and self.random.random() < 0.5:
                del pipe.data[self.random.randint(0, len(pipe.data)) :]
        for channel in task.channels:
            if self.random.random() < 0.5:
                channel.up.clear()

    def _kill_two(self, task):
        self._kill(task)
        self._kill(self.random.choice(list(self.tasks.values())))

    def _join(self, _):
        self._spawn(f"w{len(self.tasks)}")

    def _respawn(self, task):
        self._kill(task)
        self._spawn(task.name)

    def _freeze(self, task):
        self._suspend(task, "frozen")
        self._miss_heartbeats()

    def _hold_gil(self, task):
        self._suspend(task, "holds_gil")

    def _stall(self, task):
        self._suspend(task, "stalled")

    def _partition(self, task):
        parties = [*self.tasks.values(), *self.drivers * (len(self.drivers) > 1)]
        self.cut_off = {task, *(each for each in parties if self.random.random() < 0.5)}
        self._miss_heartbeats()
        self.later(self._a_while(), self.cut_off.clear)

    def _reject(self, task):
        """A firewall that answers with resets, so that each side takes the other for dead."""
        self.rejects = True
        self._block(task) if self.random.random() < 0.25 else self._partition(task)

    def _reset(self, _):
        """Some connections are reset once, as by a proxy, and are dialled again."""
        for driver in self.drivers:
            for channel in driver.channels():
                if driver.registry and not driver.frozen and self.random.random() < 0.5:
                    channel.close()

    def _block(self, _):
        """Some tasks lose some drivers, and nothing else."""
        for driver in self.drivers:
            for channel in driver.channels():
                if self.random.random() < 0.4:
                    self._suspend(channel, "is_blocked")
        self._miss_heartbeats()

    def _some_driver(self):
        if len(self.drivers) > 1 and self.random.random() < 0.8:
            return self._leader() or self.drivers[0]
        return self.random.choice(self.drivers)

    def _kill_driver(self, _):
        self._some_driver().kill()

    def _restart_driver(self, _):
        driver = self._some_driver()
        driver.kill()

        def start():
            driver.start()
            for channel in driver.channels():
                channel.probe_soon()

        if self.random.random() < 0.5:
            start()
        else:
            self.later(self._a_while(), start)

    def _freeze_driver(self, _):
        self._suspend(self._some_driver(), "frozen")
        self._miss_heartbeats()

    def _lose_host(self, task):
        self._kill_driver(task)
        self._kill(task)

    def _evict(self, task):
        """A routine eviction, and not one that settles a shortage."""
        leader = self._leader()
        quorum = leader and leader.group().quorum
        if quorum and not (quorum.shortage or leader.frozen):
            self._command(leader, "evict", task.name)

    def _retire_most(self, task):
        for other in self.tasks.values():
            if other is not task and other.is_awake() and self.random.random() < 0.8:
                self._retire(other)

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
        self.random.choice(task.channels).drop()


def check(seed, trace=False, drivers=1):
    try:
        world = World(seed, trace, drivers).run()
        began = any(task.commit_state.welcome for task in world.tasks.values())
        if began and set(world.fault_kinds) <= {"kill_driver"} and len(world.fault_kinds) < drivers:
            for task in world.tasks.values():
                # A coordinator may end the run before a site's welcome has come.
                is_late = world.runs_rounds and not task.commit_state.welcome
                assert task.commit_state.dismissed if is_late else task.outcome == "finished"
        assert not (world.healthy and world.was_sought), "a healthy task sought another driver"
        has_errors = {"mismatch", "bad argument"} & set(world.script)
        if world.healthy and not (world.runs_rounds or has_errors):
            spoken = set(world.heard) - {m.Measured}
            assert spoken == {m.Hello, m.Ack}, "healthy calls spoke to the driver"
        if world.fault_kinds == ["break_link"] and world.has_relays and world.founders > 2:
            assert all(task.outcome == "finished" for task in world.tasks.values())
    except Exception as error:
        flags = f"--drivers {drivers} --first {seed} --count 1 --trace"
        error.add_note(f"replay: python -m tests.simulation {flags}")
        raise
    return world


def first_failure(texts, seeds=range(10_000), drivers=1):
    """The first seed that fails with one of these texts."""
    for seed in seeds:
        try:
            check(seed, drivers=drivers)
        except Exception as error:
            if any(text in str(error) for text in texts):
                return seed
    return None


def first_wrong_outcome(start=0, or_crash=False):
    """The first seed that shows a wrong result or a disagreement. A crash counts if asked for."""
    texts = [""] if or_crash else ["several outcomes", " gave "]
    return first_failure(texts, range(start, start + 10_000))
