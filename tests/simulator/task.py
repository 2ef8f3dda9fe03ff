"""A simulated task. Its caller's thread and its control thread are scheduled separately."""

import contextlib
from collections import deque

import numpy as np

from groupcomm.core import messages as m
from groupcomm.core.ledger import Ledger
from groupcomm.engine.conductor import Conductor
from groupcomm.engine.program import Run
from groupcomm.engine.replay import Replay, prepare_repeat
from groupcomm.engine.safe_point import SafePoints
from groupcomm.errors import GroupCommError, OutOfGroup, Retired
from tests.simulator import workload
from tests.simulator.network import Links


class Task:
    def __init__(self, world, name, session, host, founders):
        self.world, self.name, self.session, self.host = world, name, session, host
        self.inbox, self.outbox = deque(), deque()
        self.busy = self.ended = self.frozen = self.holds_gil = self.stalled = False
        self.runnable = True
        self.outcome = None
        hello = m.Hello("default", name, m.Contact(token=session, domain=host), founders)
        self.ledger = Ledger(hello, self.post, lambda: self.busy, contextlib.nullcontext())
        self.links = Links(world, self)
        self.repeats = {}
        self.thread = self._main()

    def __repr__(self):
        return f"{self.name}/{self.session}"

    def post(self, message):
        if self.ledger.connected:
            self.outbox.append(message)

    def _main(self):
        ledger, error = self.ledger, ""
        while not (ledger.welcome or ledger.dismissed):
            yield
        try:
            if ledger.welcome:
                yield from self._train()
                self.outcome = "finished"
        except Retired:
            self.outcome = "retired"
        except OutOfGroup as out:
            self.outcome = error = type(out).__name__
        if not ledger.dismissed:
            ledger.leave(error)
            while ledger.connected and not ledger.dismissed:
                yield

    def _train(self):
        world = self.world
        self.conductor = Conductor(
            self.ledger, self.links, world.tuning, lambda: world.now, lambda _: None
        )
        safe_points, step = SafePoints(self.conductor), None
        if self.ledger.welcome.admitted_by == "founding":
            step = 0
        synced = False
        while step is None or step < len(world.script):
            if not synced:
                result, error = yield from self._call(
                    safe_points.sync(step, None, None, world.policy)
                )
                world.judge.record(self, "sync", error or result)
                if error:
                    continue
                step = result
                synced = True
                continue
            kind, entry = world.script[step], self.ledger.view
            if kind != "sync":
                yield from self._collective(kind, step, entry)
            synced = kind != "sync"
            step += 1

    def _collective(self, kind, step, entry):
        call_class, value, out, argument = workload.make_call(kind, step, self.name, entry)
        original = value.copy() if out is not None else None
        result, error = yield from self._call(self._conduct(kind, call_class, value, out, argument))
        if error and out is not None:
            assert np.array_equal(out, original), "an error changed the input"
        if not error:
            right = workload.expected(kind, step, self.name, self.ledger.view.names, entry.names)
            result = np.concatenate(result) if kind == "allgather" else result
            assert np.array_equal(result, right), f"{self}: {kind} gave {result}, not {right}"
        self.world.judge.record(self, kind, error)

    def _conduct(self, kind, call_class, value, out, argument):
        """Like the real caller: a repeated call starts its program before the engine is asked."""
        ledger, conductor, entry = self.ledger, self.conductor, self.ledger.view
        sends = kind != "broadcast" or entry.names[0] == self.name
        key = entry.epoch, kind, sends and np.shape(value if isinstance(value, np.ndarray) else 0)
        repeat = None if ledger.attention else self.repeats.get(key)
        if repeat:
            result = repeat.staging
            if result is None:
                result = np.empty(repeat.shape or 0, repeat.dtype)
            buffers = [b"" if b is None else b for b in (result, value, repeat.extra)]
            self.links.start(Run(repeat.program, buffers), repeat.tag + ledger.returned)

        def prepare(view):
            call = call_class(view, self.name, value, out, argument)
            if not repeat:
                return call
            return Replay(call, repeat, None if repeat.shape is None else result, out)

        outcome = yield from conductor.conduct(prepare, self.world.policy)
        if conductor.completed and ledger.view is entry and isinstance(value, np.ndarray | None):
            self.repeats[key] = prepare_repeat(conductor, in_place=out is not None)
        return outcome

    def _pause(self):
        self.runnable = True
        yield

    def _call(self, steps):
        yield from self._pause()
        while self.stalled:
            yield
        self.busy = True
        try:
            yield from self._pause()
            try:
                outcome = (yield from steps), None
            except GroupCommError as error:
                if isinstance(error, OutOfGroup):
                    raise
                outcome = None, error
            yield from self._pause()
        finally:
            self.busy = False
        yield from self._pause()
        self.ledger.answer_if_idle()
        return outcome
