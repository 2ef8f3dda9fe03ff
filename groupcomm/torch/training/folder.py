"""A `Training`'s folder for checkpoints: finds and loads the newest, and writes a task's part."""

import functools
import os
from collections.abc import Callable, Mapping

from groupcomm.errors import ConfigError
from groupcomm.log import log
from groupcomm.runtime.settings import read_switch
from groupcomm.torch.rescue import CannotRescue, MidStep
from groupcomm.torch.state.checkpoints import Checkpoints
from groupcomm.torch.state.sharded_checkpoints import ShardedCheckpoints
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.storage import Storage
from groupcomm.torch.training.resuming import mark_device_tensors, stamp
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.standing import RunProgress


class Folder:
    """Holds files for a replicated model, and folders for a sharded one."""

    def __init__(self, location: str | os.PathLike[str], kept: int | None) -> None:
        self.storage, self.keeps_all = Storage(location), kept is None
        try:
            self.storage.open()
        except ConfigError as error:
            if not read_switch("GROUPCOMM_REPLACEMENT"):
                raise
            log.warning(f"{error}; it joins all the same, as the other tasks have the state")
        self._whole = Checkpoints(self.storage, kept)
        self._sharded = ShardedCheckpoints(self.storage, kept)

    def newest(self, *, is_sharded: bool) -> tuple[int, str] | None:
        """Return the step and the name of the newest checkpoint, if there is one."""
        usual, other = (self._sharded, self._whole) if is_sharded else (self._whole, self._sharded)
        found = usual.newest()
        if any(not found or step > found[0] for step, _ in other.by_step()):
            kinds = ("sharded", "replicated") if is_sharded else ("replicated", "sharded")
            raise ConfigError(
                f"the model is {kinds[0]}, but the newest checkpoint in {self.storage.label} is of "
                f"a {kinds[1]} one: load its weights in build or init, and give another folder"
            )
        return found

    def load(self, run: Run, name: str) -> Snapshot:
        """Return a checkpoint's state, or this task's shard of it."""
        state = run.replica.built()[0]
        if state.is_sharded:
            return mark_device_tensors(self._sharded.load(name, state.mesh, run.device))
        return mark_device_tensors(self._whole.read(name, state))

    @staticmethod
    def stamp(run: Run, snapshot: Snapshot, progress: RunProgress) -> Snapshot:
        """Return the snapshot as a checkpoint holds it."""
        stamped = stamp(snapshot, run.settings, progress)
        stamped = stamped.with_entries(platform=run.platform) if run.platform else stamped
        mark = run.stream and run.stream.export_mark(stamped.skeleton["examples"])
        return stamped.with_entries(stream=mark) if mark else stamped

    def prepare_write(self, run: Run, snapshot: Snapshot) -> Callable[[], bool]:
        """Return what writes this task's part, and says whether the checkpoint is then whole."""
        step, stamped = run.progress.step, self.stamp(run, snapshot, run.progress)
        if run.progress.is_sharded:
            attempt = f"{run.handle.view.group_id}.{run.handle.calls_completed}"
            return functools.partial(self._sharded.save_shard, step, attempt, stamped)

        def write() -> bool:
            self._whole.save(step, stamped)
            return True

        return write

    def clear_shards(self, step: int) -> None:
        """Delete the parts of sharded checkpoints up to this step that were never completed."""
        self._sharded.clear_drafts(step)

    def recall(self, run: Run) -> tuple[Snapshot, Mapping[int, Snapshot]] | None:
        """Return the state from before the step that the program is in, and any mirrors."""
        replica, progress = run.replica, run.step_start or run.progress
        if not replica.mirrors:
            found = self.stamp(run, _recall(run, progress.step), progress)
            return (found, {}) if progress.step else None
        step = min(progress.step, run.progress.snapshot_step)
        if not step or self._sharded.has(step):
            return None
        if step != run.progress.snapshot_step:
            raise MidStep(progress.step)
        if replica.has_stale_mirror:
            raise CannotRescue("shards were changed outside `with step`, which no mirror has yet")
        committed = self.stamp(run, replica.mirrors.committed, progress._replace(step=step))
        return committed, replica.mirrors.held

    def rescue(self, run: Run) -> str | None:
        """Write the state between two steps, or this task's part of it, with no other task."""

        def take() -> Snapshot:
            found = self.recall(run)
            assert found
            return _require_finite(run, found[0])

        if not run.replica.mirrors:
            return self._whole.rescue((run.step_start or run.progress).step, take)
        if not (found := self.recall(run)):
            return None
        return self._sharded.rescue_shards(_attempt(run), _require_finite(run, found[0]), found[1])

    def save_alone(self, run: Run, snapshot: Snapshot, held: Mapping[int, Snapshot]) -> bool:
        """Write a stamped state with no other task. Return whether the checkpoint is whole."""
        step = _require_finite(run, snapshot).skeleton["step"]
        if not run.progress.is_sharded:
            self._whole.save(step, snapshot)
            return True
        save = functools.partial(self._sharded.save_shard, step, _attempt(run), snapshot, held)
        return self._sharded.has(step) or save()

    def back_up(self, run: Run, snapshot: Snapshot) -> None:
        """Write a stamped, replicated state that another task of this folder is to write too."""
        self._whole.back_up(_require_finite(run, snapshot).skeleton["step"], snapshot)


def _attempt(run: Run) -> str:
    return f"{run.handle.view.group_id}.{run.progress.generation}"


def _require_finite(run: Run, snapshot: Snapshot) -> Snapshot:
    if path := run.replica.find_spoilt_weight(snapshot):
        raise CannotRescue(f"the weight {path} is not finite")
    return snapshot


def _recall(run: Run, step: int) -> Snapshot:
    """Return a replicated model's state at the start of the step that it may be in."""
    replica, state = run.replica, run.replica.built()[0]
    if not (replica.rollback and replica.rollback.has_start):
        return state.snapshot()
    if not (run.step_start or replica.is_spoilt):  # it may wait in the middle of an evaluation
        return state.snapshot().with_entries(modes=replica.rollback.recall().skeleton["modes"])
    if not replica.rollback.is_possible():
        raise MidStep(step)
    return replica.rollback.recall()
