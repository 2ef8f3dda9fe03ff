"""Data links in memory: small buffers, delays, resets, relays and partitions."""

import errno

from groupcomm.collectives.engine import Status
from groupcomm.native import native


class Pipe:
    def __init__(self):
        self.data = bytearray()


class Stream:
    def __init__(self, world, task, peer, view):
        epoch = view.epoch
        self.world, self.task, self.peer = world, task, peer
        self.outgoing = world.pipes.setdefault((epoch, task, peer), Pipe())
        self.incoming = world.pipes.setdefault((epoch, peer, task), Pipe())
        self.epoch = epoch
        is_relayed = world.has_relays and {task, peer} == world.broken_link
        thirds = (each for each in map(world.task_of, view.members) if each not in (task, peer))
        route = epoch, frozenset((task, peer))
        self.relay = world.relays.setdefault(route, next(thirds, None) if is_relayed else None)

    def parts(self):
        """As a connection gives them: a stream with no descriptor and no shared memory."""
        return self, -1, True, None, None, False, 0

    def _check(self):
        world = self.world
        if relay := self.relay:
            if relay.ended:
                raise OSError(errno.ECONNRESET, "the relay has ended")
            if (
                relay.frozen
                or relay.holds_gil
                or (relay in world.cut_off) != (self.task in world.cut_off)
            ):
                raise BlockingIOError
        elif {self.task, self.peer} == world.broken_link:
            raise OSError(errno.ECONNRESET, "the link is broken")
        if (self.task in world.cut_off) != (self.peer in world.cut_off):
            raise OSError(errno.ECONNRESET, "it was rejected") if world.rejects else BlockingIOError
        if self.peer.links.epoch > self.epoch:
            raise OSError(errno.ECONNRESET, "the peer is in a later epoch")
        if world.random.random() < world.delay:
            self.task.runnable = True
            raise BlockingIOError

    def sendmsg(self, buffers):
        self._check()
        if self.peer.ended:
            raise OSError(errno.EPIPE, "the peer has ended")
        shared = self.task.host and self.task.host == self.peer.host
        room = (4096 if shared else self.world.capacity) - len(self.outgoing.data)
        if room <= 0:
            raise BlockingIOError
        data = b"".join(map(bytes, buffers))[:room]
        self.outgoing.data += data
        self.peer.runnable = True
        return len(data)

    def recv_into(self, buffer):
        self._check()
        data = self.incoming.data[: len(buffer)]
        if not data and not self.peer.ended:
            raise BlockingIOError
        buffer[: len(data)] = data
        del self.incoming.data[: len(data)]
        self.peer.runnable = True
        return len(data)


class Links:
    def __init__(self, world, task):
        self.world, self.task = world, task
        self.engine = native.Engine(task.commit_state, -1, None)
        self.epoch = 0

    def enter(self, view, reset_engine):
        reset_engine()
        self.epoch = view.epoch
        for rank, peer in enumerate(map(self.world.task_of, view.members)):
            self.engine.attach(rank, Stream(self.world, self.task, peer, view))
        self.world.wake_all()

    def advance(self, operation, *, wait):
        status = operation.advance(False)
        self.note_pause(status)
        return status

    def note_pause(self, status):
        if status == Status.BLOCKED and not self.engine.awaited():
            self.task.runnable = True  # it only paused between slices

    def idle(self):
        pass

    def suspects(self):
        return ()

    def traffic(self):
        return sum(map(sum, self.engine.traffic().values()))
