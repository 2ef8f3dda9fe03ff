"""The engine's links for one epoch, opened as they are first needed. The lower rank dials."""

import select
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable

from groupcomm.collectives.engine import Operation, Status
from groupcomm.collectives.links import LinkFault, LinkStalled
from groupcomm.config.limits import REMEMBERED_TASKS
from groupcomm.errors import GroupShutdown
from groupcomm.interruptions import is_socket_error
from groupcomm.native import native
from groupcomm.protocol.messages import LinkVitals, View
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.transport import liveness
from groupcomm.transport.descriptors import Wakeup
from groupcomm.transport.links.handshake import Connection
from groupcomm.transport.links.listener import Listener, identity
from groupcomm.transport.messages.framing import TICK_SECONDS
from groupcomm.transport.resources import shortage
from groupcomm.transport.routing.probes import TrafficMeter
from groupcomm.transport.routing.routes import DIRECT, AnyDial, Routes

_REPORTED_LINKS = 32
_SUSPECT_SECONDS = 1.0  # short, so that links which fail together are reported in one repair


class EpochLinks:
    """Implements `Links` over real sockets and shared memory, and owns the engine."""

    def __init__(
        self,
        commit_state: CommitState,
        listener: Listener,
        routes: Routes,
        wakeup: Wakeup,
        patience: float,
    ) -> None:
        self._commit_state, self._task = commit_state, commit_state.task
        self._listener, self._routes = listener, routes
        self._wakeup, self._patience = wakeup, patience
        arena = listener.arena
        self.engine = native.Engine(commit_state, wakeup.fileno(), arena.memory if arena else None)
        self._view = View("")
        self._polled = 0.0
        self._changing = threading.RLock()  # other threads read the traffic, and may close
        self._connections: dict[int, Connection] = {}
        self._dials: dict[int, AnyDial] = {}
        self._meters: dict[str, TrafficMeter] = {}
        self._stalls = 0, 0  # the last call that a silent link has stopped, and how often
        self._earlier: dict[str, tuple[int, int]] = {}

    def enter(self, view: View, reset_engine: Callable[[], None]) -> None:
        with self._changing:
            totals = self.bytes_by_peer()
            for name in [name for name in totals if name not in view.ranks][:-REMEMBERED_TASKS]:
                del totals[name]
            reset_engine()
            self._earlier, self._view, self._rank = totals, view, view.ranks[self._task]
            self._drop(reset=True)
            for table in (self._meters, self._routes.taken):
                for name in table.keys() - view.ranks.keys():
                    del table[name]
        self._listener.drop_before(view.epoch)

    def close(self) -> None:
        """End the engine, and close its links."""
        with self._changing:
            self.engine.end(GroupShutdown(f"task {self._task} has left the group"))
            totals = self.bytes_by_peer()
            self.engine.close()
            self._earlier = totals
            self._drop(reset=False)

    def _drop(self, *, reset: bool) -> None:
        connections, dials = self._connections, self._dials
        self._connections, self._dials = {}, {}
        for connection in (*connections.values(), *dials.values()):
            connection.close(reset=reset)

    def bytes_by_peer(self) -> dict[str, tuple[int, int]]:
        """Return the bytes sent and received, by name."""
        with self._changing:
            totals = dict(self._earlier)
            for peer, now in self.engine.traffic().items():
                name = self._view.names[peer]
                sent, received = totals.get(name, (0, 0))
                totals[name] = sent + now[0], received + now[1]
        return totals

    def seconds_waited(self) -> float:
        """Return how long calls have waited for other tasks."""
        return self._polled + float(self.engine.waited_ns) / 1e9

    def vitals(self) -> tuple[LinkVitals, ...]:
        """Return the links to other machines that are relayed or have a rate, slowest first."""
        found = {
            name: LinkVitals(name, relay=route)
            for name, route in self._routes.taken.copy().items()
            if route not in (DIRECT, self._task)
        }
        with self._changing:
            for peer, connection in self._connections.items():
                name, member = self._view.names[peer], self._view.members[peer]
                if self._routes.is_remote(member) and not connection.relay:
                    meter = self._meters.setdefault(name, TrafficMeter())
                    is_new = meter.read(connection.socket, self._commit_state.returned)
                    found.setdefault(name, LinkVitals(name, meter.rate, is_new))
        known = (link for link in found.values() if link.rate or link.relay)
        return tuple(sorted(known, key=lambda link: (not link.relay, link.rate))[:_REPORTED_LINKS])

    def traffic(self) -> int:
        return sum(map(sum, self.bytes_by_peer().values()))

    def advance(self, operation: Operation, *, wait: bool) -> int:
        while (status := int(operation.advance(wait))) == Status.UNCONNECTED:
            if not self._connect(self.engine.awaited(), wait):
                return Status.BLOCKED
        if status == Status.BLOCKED:
            for peer in self._silent_for(self._patience, self.engine.awaited()):
                raise LinkFault(peer)
            self._check_for_stall()
        return status

    def _check_for_stall(self) -> None:
        """Raise `LinkStalled` if a link is silent. That restarts the call, so it backs off."""
        call = self._commit_state.returned
        count = self._stalls[1] * (self._stalls[0] == call)
        with self._changing:
            links = [connection.socket for connection in self._connections.values()]
            is_silent = any(liveness.has_stalled(link, count, self._patience) for link in links)
        if is_silent and self._commit_state.connected:
            self._stalls = call, count + 1
            raise LinkStalled

    def idle(self) -> None:
        self._poll([])

    def suspects(self) -> Collection[int]:
        with self._changing:
            for peer in self._silent_for(_SUSPECT_SECONDS, self._connections):
                self._routes.report_stall(self._view.names[peer], self._connections[peer])
        return self._silent_for(self._patience / 2, [*self._connections, *self._dials])

    def _poll(self, wanted: Iterable[tuple[socket.socket, int]]) -> None:
        poll = select.poll()
        poll.register(self._wakeup, select.POLLIN)
        for source, events in wanted:
            poll.register(source, events)
        started = time.monotonic()
        ready = dict(poll.poll(TICK_SECONDS * 1000))
        self._polled += time.monotonic() - started
        if self._wakeup.fileno() in ready:
            self._wakeup.clear()

    def _silent_for(self, seconds: float, peers: Iterable[int]) -> list[int]:
        def silence(peer: int) -> float:
            if dial := self._dials.get(peer):
                return dial.unanswered_seconds()
            connection = self._connections.get(peer)
            return liveness.unanswered_seconds(connection.socket) if connection else 0.0

        with self._changing:
            return [peer for peer in peers if silence(peer) > seconds]

    def _connect(self, peers: list[int], wait: bool) -> bool:
        missing = [peer for peer in sorted(peers) if not self._open(peer)]
        if missing and wait:
            for peer in self._silent_for(self._patience, self._dials):
                raise LinkFault(peer)
            if missing[0] < self._rank and (starved := self._listener.starved):
                raise starved
            self._check_for_stall()
            self._poll([wanted for dial in self._dials.values() for wanted in dial.polls()])
        return not missing

    def _open(self, peer: int) -> bool:
        with self._changing:
            if self.engine.ended:
                raise self.engine.ended
            try:
                connection = self._dial(peer) if peer > self._rank else self._claim(peer)
            except OSError as error:
                if not is_socket_error(error):
                    raise
                action = f"open a link to {self._view.names[peer]}"
                raise shortage(error, action) or LinkFault(peer) from error
            if connection:
                self._connections[peer] = connection
                self.engine.attach(peer, connection)
        return connection is not None

    def _dial(self, peer: int) -> Connection | None:
        view = self._view
        if peer not in self._dials:
            caller = identity(view.group_id, view.members[self._rank])
            dial = self._dials[peer] = self._routes.dial(view.members[peer], view.epoch, caller)
            if not dial.needs_clock:
                liveness.keep_alive(dial.connection.socket, self._patience)
        return self._dials.pop(peer).connection if self._dials[peer].step() else None

    def _claim(self, peer: int) -> Connection | None:
        view = self._view
        connection = self._listener.claim(view.epoch, identity(view.group_id, view.members[peer]))
        if connection:
            liveness.keep_alive(connection.socket, self._patience)
        return connection
