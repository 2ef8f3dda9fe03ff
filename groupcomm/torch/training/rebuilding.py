"""Moves a run to a new layout: new process groups, and the committed state on each of its tasks.

Until the last vote, every task keeps what it had. So a loss in here only means starting over.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from groupcomm.config.names import listing
from groupcomm.errors import ArgumentError, CollectiveMismatch, ConfigError, StateLost
from groupcomm.log import log
from groupcomm.torch import rescue
from groupcomm.torch.devices import await_device
from groupcomm.torch.state.checkpoints import Checkpoints
from groupcomm.torch.state.entries import Collected, pack, unpack
from groupcomm.torch.state.sharded_checkpoints import ShardedCheckpoints
from groupcomm.torch.training import shards
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.layout import Layout, assign_mirrors
from groupcomm.torch.training.run import Run, RunProgress
from groupcomm.torch.training.standing import Standings, holders_of_shards, turn_away_misfits
from groupcomm.torch.training.tensors import as_bytes


class Folder:
    """The folder for checkpoints, as each kind of model sees it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.whole, self.sharded = path, Checkpoints(path), ShardedCheckpoints(path)


class Rebuild:
    """One attempt, which all members make together. `may_go_back` allows an older checkpoint."""

    def __init__(
        self,
        run: Run,
        standings: Standings,
        layout: Layout,
        folder: Folder | None,
        *,
        may_go_back: bool,
    ) -> None:
        self._run, self._standings, self._layout, self._folder = run, standings, layout, folder
        self._may_go_back, self._replica, self._progress = may_go_back, run.replica, run.progress
        self._is_active = run.group.task in layout.tasks
        self._holders = [task for task, standing in standings.items() if standing.has_state]
        self._notice, self._is_resuming = "", False
        self._shards: tuple[shards.Shards, shards.Capture] | None = None

    def attempt(self) -> None:
        """Change `run.progress` if it succeeds. Raises if a loss stops one of the job's calls."""
        run, replica, layout = self._run, self._replica, self._layout
        number = run.job.handle.calls_completed
        run.close_generation()
        run.generation = None
        await_device(run.device, run.job.handle.settings.policy.timeout)
        replica.drop_sharded_model()
        with run.noting_loss() as trouble:
            if self._is_active:
                run.generation = Generation(run.job, layout, run.settings.backend, run.device)
                with rescue.waiting():
                    run.generation.connect(two_dimensions=run.settings.shard_size is not None)
                replica.build(run.generation)
        own = replica.outline, bool(replica.state and replica.state.is_sharded)
        if (builds := run.vote(own, trouble=bool(trouble), tasks=layout.tasks)) is None:
            return
        if self._turn_away_misfits({task: outline for task, (outline, _) in builds.items()}):
            return
        is_sharded = builds[layout.tasks[0]][1]
        if run.settings.shard_size and not is_sharded:
            raise ArgumentError(
                "Training was given a shard_size, but build has sharded nothing: call "
                "fully_shard(module, mesh=mesh) in it"
            )
        own_shard, is_fresh = self._fetch_shard() if is_sharded else (None, False)
        if not is_sharded:
            self._fill_replicas()
        checksum = None
        with run.noting_loss() as trouble:  # none of the job's own calls may be in here
            if is_sharded and self._is_active:
                checksum = self._protect_shard(own_shard, is_fresh)
        own_outcome = self._progress, checksum
        if (outcomes := run.vote(own_outcome, trouble=bool(trouble), tasks=layout.tasks)) is None:
            return
        self._check_replicas_are_alike([checksum for _, checksum in outcomes.values()])
        progress = RunProgress(*outcomes[layout.tasks[0]][0])
        run.progress = progress._replace(generation=number, layout=layout, is_sharded=is_sharded)
        self._commit(is_sharded)

    def _turn_away_misfits(self, outlines: dict[str, list[str]]) -> bool:
        def explain(first: str, other: str) -> CollectiveMismatch:
            pairs = itertools.zip_longest(outlines[first], outlines[other], fillvalue="nothing")
            expected, found = next(pair for pair in pairs if pair[0] != pair[1])
            return CollectiveMismatch(
                f"build gave the tasks different states: {first} has {expected}, where {other} "
                f"has {found}",
                {first: expected, other: found},
            )

        return turn_away_misfits(self._standings, self._run.group.task, outlines, explain)

    def _commit(self, is_sharded: bool) -> None:
        replica = self._replica
        if self._is_active:
            replica.has_state, replica.is_spoilt, replica.has_stale_mirror = True, False, False
        if self._shards:
            replica.shards, capture = self._shards
            replica.shards.commit(capture)
        elif is_sharded:
            replica.forget()
        replica.forward_old_entries(keeps_values=not self._may_go_back)
        if self._notice and self._run.is_main:
            log.warning(self._notice)

    # Where the state comes from

    def _fill_replicas(self) -> None:
        run, state = self._run, self._replica.state
        own: Any = state
        if self._holders:
            source, takers = self._holders[0], set(self._layout.tasks) - set(self._holders)
        elif found := self._find_checkpoint("every task that had the state is gone", sharded=False):
            source, path = found
            takers = set(self._layout.tasks) - {source}
            own = np.fromfile(path, np.uint8) if source == run.group.task else None
            if own is not None:
                self._load(own)
        else:
            source, *others = self._layout.tasks
            takers = set(others)
            if source == run.group.task:
                self._replica.initialize()
        if takers:
            received = run.job.handle.transfer(own, source, sorted(takers))
            if run.group.task in takers:
                self._load(received)

    def _load(self, data: Any) -> None:
        state = self._replica.built()[0]
        saved = state.unpack(data)
        self._note_resumption(saved)
        with _naming_misfits():
            state.apply(saved)
        state.is_filled = True

    def _fetch_shard(self) -> tuple[shards.Packed | None, bool]:
        """Load the model. Return the shard if other tasks sent it, and whether this is a start."""
        run, replica = self._run, self._replica
        holders = holders_of_shards(self._standings, self._progress.layout.shard_size)
        if holders and all(holders):
            return self._reshard(holders), False
        found = self._find_checkpoint(self._explain(holders), sharded=True)
        if found and self._is_active and self._folder:
            loaded = self._folder.sharded.load(found[1], replica.built()[0], run.active())
            self._note_resumption(loaded[0])
            with _naming_misfits():
                replica.load_shard(*loaded)
        return None, not found

    def _protect_shard(self, own: shards.Packed | None, is_fresh: bool) -> int | None:
        """Send the shard to its mirror. On a fresh start, return a checksum for its twins."""
        run, replica = self._run, self._replica
        if is_fresh:
            replica.initialize()
        hosts = {task: standing.host for task, standing in self._standings.items()}
        capture = shards.Capture(replica.built()[0])
        kept = shards.Shards(capture, run.active(), assign_mirrors(self._layout, hosts))
        if own and run.device.type == "cpu":
            kept.held[kept.index] = own  # its memory serves again
        kept.send_to_mirrors(capture)
        run.active().confirm()
        self._shards = kept, capture
        has_twins = is_fresh and len(self._layout.tasks) > self._layout.shard_size
        return sum(int(as_bytes(part).sum()) for part in capture.parts) if has_twins else None

    def _reshard(self, holders: list[list[str]]) -> shards.Packed | None:
        run, kept = self._run, self._replica.shards
        skeleton = share_skeleton(run, self._holders, self._layout.tasks)
        entries = shards.entries_of(skeleton) if skeleton else []
        own = shards.reshard(run.group, kept.held if kept else {}, holders, entries, self._layout)
        if own and skeleton:
            # Modules copy what they load, where optimizers and dicts would adopt it.
            copied = tuple(f"state.{name}." for name in self._replica.built()[0].modules)
            parts = [
                part.to(run.device, copy=not entry.path.startswith(copied))
                for entry, part in zip(entries, own.parts, strict=True)
            ]
            self._replica.load_shard(skeleton, parts)
        return own

    def _explain(self, holders: list[list[str]]) -> str:
        lost = listing(str(index) for index, names in enumerate(holders) if not names)
        if any(standing.has_stale_mirror for standing in self._standings.values()):
            return (
                f"shard {lost} was lost after a change outside `with step`, which no mirror had yet"
            )
        return f"every copy of shard {lost} of {len(holders)} was lost"

    def _find_checkpoint(self, problem: str, *, sharded: bool) -> tuple[str, Path] | None:
        """Return who has the newest checkpoint and its path there, or None for a fresh start."""
        run, folder, step, path = self._run, self._folder, -1, Path()
        if folder and self._is_active:
            usual, other = (
                (folder.sharded, folder.whole) if sharded else (folder.whole, folder.sharded)
            )
            step, path = usual.newest() or (step, path)
            if any(newer > step for newer, _ in other.by_step()):
                kinds = ("sharded", "replicated") if sharded else ("replicated", "sharded")
                raise ConfigError(
                    f"the model is {kinds[0]}, but the newest checkpoint in {folder.path} is of a "
                    f"{kinds[1]} one: load its weights in build or init, and give another folder"
                )
        own = step, folder and folder.sharded.identity, self._replica.loss_of_state
        found = run.group.allgather(own, on_failure="raise")
        steps, identities, reasons = zip(*found, strict=True)
        if sharded and len(set(identities)) > 1:
            raise ConfigError("a sharded model's checkpoints need a folder that all tasks share")
        newest, reached = max(steps), self._progress.step
        has_begun = self._progress.generation or all(s.is_behind for s in self._standings.values())
        problem = max(reasons) or problem
        # Before a sharded model's first checkpoint, a new build is as good as one of step 0.
        oldest_usable = reached if not self._may_go_back else -1 if sharded and folder else 0
        if has_begun and newest < oldest_usable:
            cure = "start the job again to resume from its checkpoint"
            raise StateLost(
                f"the run's state is lost at step {reached}, as {problem}: "
                + (cure if newest >= 0 else "there is no checkpoint to go back to")
            )
        if has_begun:
            goal = f"the checkpoint of step {newest}" if newest >= 0 else "its start"
            self._notice = f"{problem}, so the run goes back from step {reached} to {goal}"
        if newest < 0:
            self._progress = RunProgress.at_start(run.settings)
            return None
        self._progress, self._is_resuming = self._progress._replace(step=newest, saved=newest), True
        return run.group.members[steps.index(newest)], path

    def _note_resumption(self, saved: Collected) -> None:
        if not (self._is_resuming and saved.get("training")):
            return
        order, unit = saved["training"]
        self._progress = self._progress._replace(weight_unit=unit)
        if order != self._run.settings.order:
            self._notice = (
                f"the checkpoint was written with {order}, and this run has "
                f"{self._run.settings.order}, so its steps get other examples than they would have"
            )

    def _check_replicas_are_alike(self, checksums: list[int | None]) -> None:
        width = self._layout.shard_size
        if any(checksum != checksums[rank % width] for rank, checksum in enumerate(checksums)):
            raise CollectiveMismatch(
                "build or init gave the replicas different weights: draw only from the global "
                "generators of torch, NumPy and Python, which Training seeds"
            )


@contextlib.contextmanager
def _naming_misfits() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError) as error:
        raise ConfigError(f"the run's state does not fit what build returned: {error}") from error


def share_skeleton(run: Run, holders: list[str], tasks: tuple[str, ...]) -> Collected | None:
    """Return the skeleton of a sharded model, on its holders and on these tasks."""
    kept, takers = run.replica.shards, [task for task in tasks if task not in holders]
    skeleton = kept.skeleton if kept else None
    if takers:
        own = pack(skeleton) if skeleton and run.group.task == holders[0] else None
        received = run.job.handle.transfer(own, holders[0], takers)
        if run.group.task in takers:
            state = run.replica.state
            return state.unpack(received) if state else unpack(received)
    return skeleton
