"""A `Training`'s folder for checkpoints: finds the newest, and writes regular ones and rescues."""

import os
from pathlib import Path

from groupcomm.errors import ConfigError
from groupcomm.torch.rescue import CannotRescue, MidStep
from groupcomm.torch.state.checkpoints import Checkpoints
from groupcomm.torch.state.sharded_checkpoints import ShardedCheckpoints
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.resuming import stamp
from groupcomm.torch.training.run import Run


class Folder:
    """Holds files for a replicated model, and folders for a sharded one."""

    def __init__(self, path: str | os.PathLike[str], kept: int | None) -> None:
        self._whole, self._sharded = Checkpoints(path, kept), ShardedCheckpoints(path, kept)
        self._path = path
        self.identity = self._whole.identity

    def newest(self, *, is_sharded: bool) -> tuple[int, Path] | None:
        """Return the step and the path of the newest checkpoint, if there is one."""
        usual, other = (self._sharded, self._whole) if is_sharded else (self._whole, self._sharded)
        found = usual.newest()
        if any(not found or step > found[0] for step, _ in other.by_step()):
            kinds = ("sharded", "replicated") if is_sharded else ("replicated", "sharded")
            raise ConfigError(
                f"the model is {kinds[0]}, but the newest checkpoint in {self._path} is of a "
                f"{kinds[1]} one: load its weights in build or init, and give another folder"
            )
        return found

    def load(self, run: Run, path: Path) -> Snapshot:
        """Return a checkpoint's state, or this task's shard of it."""
        state = run.replica.built()[0]
        if state.is_sharded:
            return self._sharded.load(path, state.mesh, run.device)
        return state.read_file(path)

    def save(self, run: Run) -> str | None:
        """Write a checkpoint. Return what went wrong, or None if a loss has cut it short."""
        step, state = run.progress.step, run.replica.state

        def take() -> Snapshot:
            return stamp(run.replica.built()[0].snapshot(), run.settings, run.progress)

        if not run.progress.is_sharded:
            return self._whole.save_together(run.group, step, take)
        problem = ""
        with run.noting_loss() as trouble:
            if state:
                problem = self._sharded.save(step, take(), state.mesh, run.active().world)
        problems = run.vote(problem, trouble=bool(trouble))
        return None if problems is None else str(max(problems.values()))

    def rescue(self, run: Run) -> Path | None:
        """Write the state between two steps, or this task's part of it, with no other task."""
        replica, progress = run.replica, run.step_start or run.progress
        if not replica.mirrors:
            return self._whole.rescue(
                progress.step, lambda: stamp(_recall(run, progress.step), run.settings, progress)
            )
        if self._sharded.has(progress.step):
            return None
        if progress.step != run.progress.step:
            raise MidStep(progress.step)
        if replica.has_stale_mirror:
            raise CannotRescue("shards were changed outside `with step`, which no mirror has yet")
        committed = stamp(replica.mirrors.committed, run.settings, progress)
        generation = f"{run.handle.view.group_id}.{progress.generation}"
        return self._sharded.rescue_shards(generation, committed, replica.mirrors.held)


def _recall(run: Run, step: int) -> Snapshot:
    """Return a replicated model's state at the start of the step that it may be in."""
    replica, live = run.replica, run.replica.built()[0].snapshot()
    if not (start := replica.rollback and replica.rollback.start):
        return live
    if not (run.step_start or replica.is_spoilt):  # it may wait in the middle of an evaluation
        return live.with_entries(modes=start.snapshot.skeleton["modes"])
    if not start.is_intact():
        raise MidStep(step)
    return start.snapshot
