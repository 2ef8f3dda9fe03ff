"""A folder of checkpoints as a dict, and a thread that writes to it at moments of its own."""

import contextlib
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent

from groupcomm.torch.state.snapshot import Shard
from tests.simulation.training.job import require


def storage(_):
    shared = {"read_token": lambda: "shared", "renew_token": lambda: None, "open": lambda: None}
    return SimpleNamespace(token="shared", label="the folder", **shared)


class SimulatedFiles:
    def __init__(self, world, is_sharded):
        self._world = world
        self._saved = world.checkpoints if is_sharded == world.program.is_sharded else {}

    def by_step(self):
        return [(step, str(step)) for step in sorted(self._saved, reverse=True)]

    def newest(self):
        getcurrent().world.judge.note_look()
        return next(iter(self.by_step()), None)

    def _take_time(self):
        if hasattr(getcurrent(), "world") and not self._world.is_over:  # and not in the background
            with contextlib.suppress(GreenletExit):  # a generator's cleanup could not pass it on
                self._world.wait("writing")

    def save(self, step, snapshot):
        self._take_time()
        if self._world.is_over:  # the stack of a killed task is being unwound
            return
        self._world.judge.note_checkpoint(step, snapshot)
        self._saved[step] = snapshot

    def back_up(self, step, snapshot):
        self.save(step, snapshot)

    def has(self, step):
        return step in self._saved

    def save_shard(self, step, attempt, own, held=None):
        self._take_time()
        parts = self._world.drafts.setdefault((step, attempt), {})
        parts |= {each.shard: replace(each, begun=own.begun) for each in (held or {}).values()}
        parts[own.shard] = own
        if len(parts) < own.shard.total or self._world.is_over:
            return False
        states = {(each.history, each.begun) for each in parts.values()}
        require(len(states) == 1, "a checkpoint has shards of different steps")
        self.save(step, own)
        self.clear_drafts(step)
        return True

    def clear_drafts(self, step):
        self._world.drafts = {key: v for key, v in self._world.drafts.items() if key[0] > step}

    def read(self, name, _):
        return self._saved[int(name)]

    def load(self, name, mesh, _):
        size = mesh.layout.shard_size
        return replace(self._saved[int(name)], shard=Shard(mesh.rank % size, size))


class SimulatedThread:
    """It stops and dies with its process."""

    def __init__(self, *_):
        self._process, self._queue = getcurrent(), deque()

    def submit(self, function, *arguments):
        self._queue.append((future := Future(), function, arguments))
        self._schedule()
        return future

    def _schedule(self):
        world = self._process.world
        world.later(self._work, world.program.writing_ticks)

    def _work(self):
        if self._process.outcome:
            return
        if self._process.is_stopped:
            self._process.world.events.append((self._process.world.tick + 5, self._work))
            return
        future, function, arguments = self._queue.popleft()
        future.set_result(function(*arguments))


def wait(futures, _):
    world = getcurrent().world
    if not (world.is_over or all(each.done() for each in futures)):
        with contextlib.suppress(GreenletExit):  # a generator's cleanup could not pass it on
            world.wait("saving", lambda: all(each.done() for each in futures))
    if world.is_over:  # the stack of a killed task is being unwound
        futures.clear()
    return SimpleNamespace(not_done=())
