"""Finds the last committed state of a `Training` that waits, for a rescue checkpoint."""

from pathlib import Path

from groupcomm.torch.rescue import CannotRescue
from groupcomm.torch.training.rebuilding import Folder
from groupcomm.torch.training.run import Run
from groupcomm.torch.training_state import pack


def write_rescue(run: Run, folder: Folder | None) -> Path | None:
    """Write the checkpoint, or this task's part of it, with no help from other tasks."""
    replica, progress = run.replica, run.committing or run.progress
    if not (replica.has_state and progress.step):
        return None
    if not folder:
        raise CannotRescue("Training has no `checkpoints`")
    if (folder.sharded if replica.shards else folder.whole).has(progress.step):
        return None
    header = {"step": progress.step, "training": (run.settings.order, progress.weight_unit)}
    if replica.shards:
        if replica.has_stale_mirror:
            raise CannotRescue("shards were changed outside `with step`, which no mirror has yet")
        skeleton, held = replica.shards.skeleton | header, replica.shards.held
        generation = f"{run.job.dispatcher.view.group_id}.{progress.generation}"
        return folder.sharded.rescue_shards(generation, skeleton, held)
    rollback, state = replica.rollback, replica.built()[0].collect()
    assert rollback
    if replica.is_spoilt and not run.committing:
        if not rollback.is_possible():
            raise CannotRescue(
                f"it waits inside `with step` after an optimizer's step, so step {progress.step} "
                "is neither undone nor finished"
            )
        state = rollback.saved
    elif rollback.saved and not run.committing:  # it may wait in the middle of an evaluation
        state["modes"] = rollback.saved["modes"]
    return folder.whole.rescue(progress.step, pack(state | header))
