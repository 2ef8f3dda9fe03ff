"""One task's copy of the run's state, or its shard of it, and the way back to the last commit."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.errors import ConfigError
from groupcomm.integration import GroupHandle
from groupcomm.torch import private
from groupcomm.torch.state import moving
from groupcomm.torch.state.entries import Entries
from groupcomm.torch.state.mirrors import Mirrors
from groupcomm.torch.state.optimizers import EXTRAS
from groupcomm.torch.state.snapshot import CPU, WHOLE, Shard, Snapshot
from groupcomm.torch.training.accumulation import Accumulation
from groupcomm.torch.training.exact.shard_guard import ShardGuard
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.health.finiteness import list_infinite_weights
from groupcomm.torch.training.layout import Layout
from groupcomm.torch.training.replay import Replay
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.seeds import seed_generators
from groupcomm.torch.training.stale_references import StaleReferences
from groupcomm.torch.training.state import RunState
from groupcomm.torch.training.whole_tensors import as_on_whole_tensors

Build = Callable[[DeviceMesh], Mapping[str, Any]]


class Replica:
    """Holds what `build` returned.

    A replicated model is its own committed state, once `rollback` has undone a step that failed.
    A sharded model's is in `mirrors`, and the model is built anew from that. A framework's
    has no `buffer_rules`, and its steps change nothing but buffers before they commit.
    """

    def __init__(
        self,
        build: Build,
        init: Callable[[Any], object] | None,
        seed: int,
        device: torch.device,
        buffer_rules: Mapping[str, str] | None,
        is_exact: bool,
    ) -> None:
        self.is_exact = is_exact
        self._build, self._init, self._seed, self.device = build, init, seed, device
        self._buffer_rules, self.in_framework = buffer_rules, buffer_rules is None
        self._infinite_weights: set[str] | None = None  # as the model has had them from its start
        self.state: RunState | None = None
        self.accumulation: Accumulation | None = None
        self.rollback: Rollback | None = None
        self.mirrors: Mirrors | None = None
        self.replay = Replay()
        self.names: list[str] = []  # of the entries in the latest build
        self.outline: list[str] = []
        self._stale_references = StaleReferences()
        self._guard: ShardGuard | None = None
        self.has_state = False
        self.is_spoilt = False  # by a step that did not commit
        self.has_stale_mirror = False
        self.has_begun_resuming = False  # from a checkpoint, in a rebuild that has not committed
        self.loss_of_state = ""  # why this task has had to give its state up

    @property
    def is_in_step(self) -> bool:
        """Whether the program is inside `with step`."""
        return bool(self.accumulation and self.accumulation.in_step)

    @property
    def held_shards(self) -> tuple[int, ...]:
        """The number of this task's committed shard, and then of those that it mirrors."""
        if not self.mirrors:
            return ()
        own = self.mirrors.committed.shard.number
        return own, *self.mirrors.held.keys() - {own}

    def built(self) -> tuple[RunState, Accumulation]:
        """Return the live state and what runs its passes."""
        if not (self.state and self.accumulation):
            raise ConfigError("this task is a spare now, and has no model")
        return self.state, self.accumulation

    def entries(self) -> dict[str, Any]:
        """Return the entries, as the program is to see them."""
        state = self.built()[0]
        self._stale_references.pass_on_writes(state.parts)
        return state.parts | state.generators

    @property
    def generators(self) -> Mapping[str, Any]:
        """The random generators among the entries."""
        return self.state.generators if self.state else {}

    def forward_references(self, *, keeps_values: bool) -> None:
        """After a rebuild, let what the program still holds of earlier entries go on working."""
        self._stale_references.forward(self.state.parts if self.state else {}, keeps_values)

    # Building

    def _build_state(self, mesh: DeviceMesh) -> None:
        seed_generators(self._seed)
        wraps = self.is_exact and not self.in_framework
        with private.AroundOperators(as_on_whole_tensors) if wraps else contextlib.nullcontext():
            built = self._build(mesh)
        self.state = state = RunState(built, mesh, self.device, self.in_framework)
        self.rollback = None if state.is_sharded else Rollback(state, self.in_framework)
        self.accumulation, self._infinite_weights = Accumulation(state, self._buffer_rules), None
        self.names, self.outline = list(state.parts), state.outline()

    def build_ahead(self, mesh: DeviceMesh, arriving: list[int]) -> None:
        """Build a newcomer's model, and take memory for a step and for the `arriving` sizes."""
        self._build_state(mesh)
        if self.rollback:
            self.built()[0].reserve(arriving)
            self.built()[1].reserve(is_exact=self.is_exact)

    def enter(self, generation: Generation) -> None:
        """Go on in new process groups. Only a sharded model needs building again."""
        if not self.state:
            self._build_state(generation.mesh)
        self.built()[1].enter(generation)

    def initialize(self) -> None:
        """Give the state its first values."""
        seed_generators(self._seed)
        if self.in_framework and self._init:  # which fills each shard itself
            self._init(self.built()[0])
        else:
            self.built()[0].initialize(self._init)

    def drop_sharded_model(self) -> None:
        """Free the memory of a model whose mesh is gone."""
        if self.state and self.state.is_sharded:
            self._stale_references.pass_on_writes(self.state.parts)
            self._stale_references.add(self.state.parts, is_current=not self.is_spoilt)
            self.release()
            self.replay.stop_watching()
            self.state.dismantle()
            self.state = self.accumulation = None
            if self.mirrors:
                self.mirrors.free_spare_memory()

    def release(self) -> None:
        """Take the hooks off the program's objects, and free the buffers that each step remakes."""
        if self._guard:
            self._guard.release()
        self._guard = None
        if self.accumulation:
            self.accumulation.release()
        if self.rollback and not self.is_spoilt:
            self.rollback.release()

    # Getting the state from other tasks. All members make these calls.

    def restore(self, snapshot: Snapshot, *, keeps_snapshot: bool = False) -> None:
        """Load the state of another task, or of a checkpoint."""
        try:
            self.built()[0].restore(snapshot, keeps_snapshot=keeps_snapshot)
        except (RuntimeError, ValueError, LookupError) as error:
            problem = f"the run's state does not fit what build returned: {error}"
            raise ConfigError(problem) from error

    def replicate(
        self,
        job: GroupHandle,
        snapshot: Snapshot | None,
        source: str,
        takers: Sequence[str],
        in_place: bool,
    ) -> Snapshot | None:
        """Give the takers the source's `snapshot`, or else its live state. They also return it.

        With `in_place`, a taker's weights are overwritten as they arrive.
        """
        if takers and job.task == source:
            snapshot = snapshot or self.built()[0].snapshot()
        room_for = self.built()[0].rooms(in_place=in_place) if job.task in takers else None
        received = moving.send(job, snapshot, source, takers, self.device, room_for)
        if received:
            self.restore(received)
        return received

    def reshard(self, job: GroupHandle, holders: moving.Holders, layout: Layout) -> Snapshot | None:
        """Load this task's shard of the new layout, and return the pieces that have come."""
        common = self._share_unsharded(job, holders, layout.tasks)
        wanted = {task: Shard(layout.shard_of(task), layout.shard_size) for task in layout.tasks}
        own = moving.reshard(job.group, self._held(), holders, common, wanted)
        if own and common:
            self.restore(common.with_sharded_part(own), keeps_snapshot=True)
        return own

    def gather_shards(
        self, job: GroupHandle, holders: moving.Holders, takers: Sequence[str], names: Sequence[str]
    ) -> Snapshot | None:
        """Return, on the takers, the committed state with these entries' tensors whole."""
        common, wanted = self._share_unsharded(job, holders, takers), dict.fromkeys(takers, WHOLE)
        whole = moving.reshard(job.group, self._held(), holders, common, wanted, names)
        return whole and common and common.with_sharded_part(whole)

    def share_records(
        self, job: GroupHandle, steps: range, source: str, takers: Sequence[str]
    ) -> dict[int, Snapshot]:
        """Return the records of these steps, on the takers and on the tasks that had them."""
        own = self.replay.records
        found = {n: moving.send(job, own.get(n), source, takers, self.device) for n in steps}
        return {n: record for n in steps if (record := found[n] or own.get(n))}

    def _held(self) -> moving.Held:
        return self.mirrors.held if self.mirrors else {}

    def _share_unsharded(
        self, job: GroupHandle, holders: moving.Holders, tasks: Sequence[str]
    ) -> Snapshot | None:
        """Return the skeleton and the whole pieces, on every holder and on these tasks."""
        own = self.mirrors.committed if self.mirrors else None
        takers = [task for task in tasks if not any(task in names for names in holders)]
        return moving.send(job, own, holders[0][0], takers, self.device) or own

    def make_mirrors(
        self, generation: Generation, keepers: Mapping[int, int], received: Snapshot | None
    ) -> Mirrors:
        """Return the mirrors for a new layout, which hold nothing until they commit."""
        unsampled = self.built()[0].optimizer_paths
        mirrors = Mirrors(generation.data, self.device, keepers, unsampled)
        if received and self.device == CPU:
            mirrors.held[received.shard.number] = received  # its memory serves again
        return mirrors

    # Checking the state

    def list_compared(self) -> tuple[Entries, set[str]]:
        """Return the state that all tasks should have alike, and the paths that may differ."""
        state = self.built()[0]
        extras = {f"state.{name}.{EXTRAS}" for name in state.optimizers}  # which may be timings
        if self.in_framework:  # whose own state has clocks in it, and whose buffers are rank 0's
            model = state.parts["model"]
            weights = {key for key, _ in model.named_parameters(remove_duplicate=False)}
            others = {f"state.model.{key}" for key in model.state_dict().keys() - weights} | extras
            if not state.is_sharded:
                return Entries({"model": model, **state.optimizers}), others
            own = {"state.framework", "state.draws", "attributes", "buffers", "modes", "built"}
            return state, others | own | {"step"}
        caches = state.attributes.list_uncompared()
        paths = {f"{part}.{path}" for part in ("state", "attributes") for path in caches}
        return state, paths | extras | {"buffers", "modes", "built", "step"}

    def intercept_shards(self) -> None:
        """In an exact run, until `stop_intercepting`, give work on shards the bits of wholes."""
        if self.is_exact and self.mirrors and self.state:
            self._guard = self._guard or ShardGuard(self.state)
            self._guard.start(is_in_step=self.is_in_step)

    def note_repair(self) -> None:
        """Note that this task has been given another's state, where its own had differed."""
        self.replay.stop_watching()
        self.has_stale_mirror = bool(self.mirrors)

    def note_first_weights(self) -> None:
        """Note which weights are infinite by design, as a mask may be."""
        if self._infinite_weights is None:
            self._infinite_weights = set(list_infinite_weights(self.list_compared()[0].snapshot()))

    def find_spoilt_weight(self, snapshot: Snapshot) -> str:
        """Return a weight that has a NaN or has become infinite, if there is one."""
        found, known = list_infinite_weights(snapshot).items(), self._infinite_weights
        spoilt = (p for p, has_nan in found if has_nan or (known is not None and p not in known))
        return next(spoilt, "").removeprefix("state.")

    def is_weight(self, path: str) -> bool:
        """Return whether the path lies in a module or an optimizer."""
        state = self.state
        return bool(state and path.partition(".")[0] in {*state.modules, *state.optimizers})

    # Between steps

    def watch_shards(self) -> None:
        """Until the next step, notice the program's changes, which the mirrors would lack."""
        if self.mirrors and self.state:
            self.replay.start_watching(self.state)

    def stop_watching_shards(self) -> None:
        """At the end of a loop, after which the program may free its optimizers' state."""
        self.replay.stop_watching()
        if self.state:
            self.state.forget_moments()

    def stop_intercepting(self) -> None:
        """Stop looking at the program's calls of torch, before the batches or between steps."""
        if self.rollback:
            self.rollback.stop_intercepting()
        if self.replay.watch:
            self.replay.watch.stop()
        if self._guard:
            self._guard.stop()

    def commit_snapshot(self, live: Snapshot, step: int) -> None:
        """Make what the mirrors have just got the state to go back to."""
        assert self.mirrors
        self.mirrors.commit(live)
        self.replay.forget_before(step)
        self.has_stale_mirror = False

    def settle(
        self, next_step: int | None, *, has_snapshot: bool, exactly: bool, may_replay: bool
    ) -> bool:
        """Make sure that what this task would pass on is the committed state.

        `next_step` is given at the top of the loop. Return False if the program has made a change
        that a replay would miss.
        """
        self.stop_intercepting()
        if not (self.has_state and self.state):
            return True
        if self.mirrors and not self.is_spoilt:
            return self._settle_shards(next_step, has_snapshot, exactly, may_replay)
        if self.rollback and self.is_spoilt and self.rollback.is_possible():
            self.rollback.restore()
            self.is_spoilt = False
        elif self.rollback and self.is_spoilt:
            self.forget(
                "a step changed weights or an optimizer's state in a way that no earlier step had, "
                "before its gradients were agreed, and could not be undone"
            )
        return True

    def _settle_shards(
        self, next_step: int | None, has_snapshot: bool, exactly: bool, may_replay: bool
    ) -> bool:
        state, watch, has_changed = self.built()[0], self.replay.watch, False
        assert self.mirrors
        self._stale_references.pass_on_writes(state.parts)
        if watch and (passes := self.built()[1].passes):
            passes.reshard()  # a forward pass between steps leaves whole weights in the modules
        if watch and next_step is None:  # as for an evaluation, whose weights may be swapped in
            watch.stop_early()
        elif watch and next_step is not None:
            has_changed = self.replay.end_watch()
            if may_replay and not has_changed:
                self.replay.begin_step(state, next_step)
        if has_snapshot:
            is_untouched = bool(watch and not has_changed and not watch.has_differed)
            exactly |= not is_untouched
            self.has_stale_mirror |= self.mirrors.catch_up(
                state.snapshot(), exactly=exactly, is_checked=is_untouched and may_replay
            )
        return not (has_changed and may_replay)

    def forget(self, reason: str = "") -> None:
        """Give up the state, which this task must then get as a newcomer does."""
        self.has_state = self.is_spoilt = self.has_stale_mirror = False
        self.replay.stop_watching()
        self.mirrors, self.loss_of_state, self.replay = None, reason, Replay()
        self.drop_sharded_model()
