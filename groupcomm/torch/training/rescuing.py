"""Finds the state between two steps of a `Training` that waits, for a rescue checkpoint."""

from pathlib import Path

from groupcomm.torch.rescue import CannotRescue, MidStep
from groupcomm.torch.state.entries import pack
from groupcomm.torch.training.rebuilding import Folder
from groupcomm.torch.training.run import Run
from groupcomm.values.leaves import Array


def write_rescue(run: Run, folder: Folder | None) -> Path | None:
    """Write the checkpoint, or this task's part of it, with no help from other tasks."""
    replica, progress = run.replica, run.step_start or run.progress
    if not (replica.has_state and progress.step):
        return None
    if not folder:
        raise CannotRescue("Training has no `checkpoints`")
    header = {"step": progress.step, "training": (run.settings.order, progress.weight_unit)}
    if replica.shards:
        if folder.sharded.has(progress.step):
            return None
        if progress.step != run.progress.step:
            raise MidStep(progress.step)
        if replica.has_stale_mirror:
            raise CannotRescue("shards were changed outside `with step`, which no mirror has yet")
        skeleton, held = replica.shards.skeleton | header, replica.shards.held
        generation = f"{run.job.handle.view.group_id}.{progress.generation}"
        return folder.sharded.rescue_shards(generation, skeleton, held)

    def recall() -> Array:
        rollback, state = replica.rollback, replica.built()[0].collect()
        assert rollback
        if rollback.saved and (run.step_start or replica.is_spoilt):
            if not rollback.is_possible():
                raise MidStep(progress.step)
            state = rollback.saved
        elif rollback.saved:  # it may wait in the middle of an evaluation
            state["modes"] = rollback.saved["modes"]
        return pack(state | header)

    return folder.whole.rescue(progress.step, recall)
