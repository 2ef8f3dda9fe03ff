"""A simulated task. Its caller's thread and its control thread are scheduled separately."""

import contextlib

import numpy as np

from groupcomm.collectives.engine import Status
from groupcomm.collectives.executor import Executor
from groupcomm.collectives.safe_point import SafePoints, Terms
from groupcomm.errors import GroupCommError, OutOfGroup, Retired
from groupcomm.protocol import messages as m
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.protocol.task.follower import Follower
from groupcomm.protocol.task.list_follower import ListFollower
from tests.simulation import workload
from tests.simulation.control import Channel
from tests.simulation.network import Links


class Task:
    def __init__(self, world, name, session, host, founders):
        self.world, self.name, self.session, self.host = world, name, session, host
        self.ended = self.frozen = self.holds_gil = self.stalled = False
        self.runnable = True
        self.outcome = None
        self.has_launcher = world.random.random() < 0.7  # which tells the drivers of its death
        self.machine = host or session
        contact = m.Contact("", 0, host, session, *world.geography.describe(self.machine), session)
        role = (m.COORDINATOR if name == "w0" else m.SITE) if world.runs_rounds else ""
        hello = m.Hello("default", name, contact, founders, role=role)
        self.commit_state = CommitState(hello, self.post, contextlib.nullcontext())
        self.channels = [Channel(self, driver) for driver in world.drivers]
        common = self.commit_state, list(map(repr, world.drivers)), self._send, lambda _: None
        is_listed = len(world.drivers) > 1
        self.follower = ListFollower(*common, lambda: world.now) if is_listed else Follower(*common)
        self.links = Links(world, self)
        self.engine = self.links.engine
        self.thread = self._main()

    def __repr__(self):
        return f"{self.name}/{self.session}"

    def post(self, message):
        self.follower.send(message)

    def _send(self, place, message):
        self.channels[place].send(message)

    def is_awake(self):
        return not (self.ended or self.frozen or self.holds_gil)

    def is_blocked(self):
        return any(channel.is_blocked for channel in self.channels)

    def is_member_of(self, view):
        state = self.commit_state
        return not (self.ended or state.dismissed) and state.newest.group_id in ("", view.group_id)

    def was_dismissed_early(self, view):
        """Whether it was let go for a view that no majority has applied."""
        views = self.world.judge.views
        following = views.get((view.group_id, view.epoch + 1), [None])[0]
        if not (following and self.commit_state.dismissed) or self.name in following.ranks:
            return False
        holders = [self.world.task_of(each).commit_state.newest for each in following.members]
        return 2 * sum(each.epoch > view.epoch for each in holders) <= len(holders)

    def _main(self):
        commit_state, error = self.commit_state, ""
        while not (commit_state.welcome or commit_state.dismissed):
            yield
        try:
            if commit_state.welcome:
                yield from self._serve() if self.world.runs_rounds else self._train()
                self.outcome = "finished"
        except Retired:
            self.outcome = "retired"
        except OutOfGroup as out:
            self.outcome = error = type(out).__name__
        if not commit_state.dismissed:
            commit_state.leave(error)
            hopeful_at = self.world.now
            while not commit_state.dismissed and self.world.now <= hopeful_at + 2:
                if not (self.follower.stays_until_dismissed or commit_state.connected):
                    return
                hopeful_at = hopeful_at if commit_state.shortage else self.world.now
                yield

    def _serve(self):
        """Rounds make no calls. What they need of the driver is one history of views."""
        end = self.world.now + self.world.random.choice([0, 1, 6])
        for _ in range(10):
            yield from self._pause()
        while self.world.now < end and not (
            self.commit_state.dismissed or self.commit_state.retiring
        ):
            self.world.judge.see_task(self)
            yield

    def _train(self):
        world, commit_state = self.world, self.commit_state
        self.executor = Executor(
            commit_state, self.links, world.tuning, lambda: world.now, lambda _: None
        )
        self.engine.dispatcher, self.engine.shown = self, commit_state.view
        self.safe_points = SafePoints(commit_state)
        step = 0 if commit_state.welcome.admitted_by == "founding" else None
        synced = False
        while step is None or step < len(world.script):
            if not synced:
                result, error = yield from self._sync(step)
                world.judge.record(self, "sync", error or result)
                step, synced = (step, False) if error else (result, True)
                continue
            kind = world.script[step]
            if kind != "sync":
                yield from self._collective(kind, step, commit_state.view)
            synced = kind != "sync"
            step += 1

    def _sync(self, step):
        requests = self.safe_points.sync(step, self.commit_state.view, Terms())
        result = error = None
        try:
            while True:
                request = requests.throw(error) if error else requests.send(result)
                result, error = yield from self._call(request)
        except StopIteration as stop:
            return stop.value, None
        except OutOfGroup:
            raise
        except GroupCommError as error:
            return None, error

    def _collective(self, kind, step, entry):
        request = workload.make_request(kind, step, self.name, entry)
        original = request.value.copy() if request.out is not None else None
        result, error = yield from self._call(request)
        if error and request.out is not None:
            assert np.array_equal(request.out, original), "an error changed the input"
        if not error:
            right = workload.expected(
                kind, step, self.name, self.commit_state.view.names, entry.names
            )
            result = np.concatenate(result) if kind == "allgather" else result
            assert np.array_equal(result, right), f"{self}: {kind} gave {result}, not {right}"
        self.world.judge.record(self, kind, error)

    def _pause(self):
        self.runnable = True
        yield

    def _call(self, request):
        """As in a real task, the engine has the call until a fault or a long wait."""
        engine, draw = self.engine, self.world.random
        yield from self._pause()
        while self.stalled:
            yield
        operation, since = engine.start(*request), self.world.now
        while not operation.finished and operation.status == Status.BLOCKED:
            self.links.note_pause(operation.status)
            yield
            engine.step()
            if self.commit_state.attention or self.world.now > since or draw.random() < 0.1:
                break
        if not operation.finished:
            yield from self._resume(operation)
        engine.shown = operation.view
        yield from self._pause()
        return operation.result, operation.error

    def _resume(self, operation):
        yield from self._pause()
        try:
            outcome = (yield from self.executor.execute(operation, self.world.policy)), None
        except OutOfGroup:
            raise
        except GroupCommError as error:
            outcome = None, error
        yield from self._pause()
        self.engine.settle(*outcome)

    def start_server(self):
        """The engine asks for a thread, but here the world drives every call."""
