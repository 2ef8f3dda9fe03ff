"""Finds the checkpoint that a preemption has left, and goes on with that run's ranks and logs.

By default, Lightning gives each run a new folder, in which `ckpt_path="last"` finds nothing. So a
run that must end early leaves a pointer in its root folder, and one that finishes removes it.
"""

import json
import os
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from groupcomm.errors import ConfigError
from groupcomm.lightning import private
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.record import RunRecord, given_ranks, take_ranks

RECORD = "groupcomm_run"  # the key in a checkpoint
_POINTER = "groupcomm_last_1.json"


def find_folder(trainer: Any) -> Any:
    """Return the folder of the run's checkpoints."""
    return getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir


def _find_pointer(trainer: Any) -> tuple[Any, str]:
    return get_filesystem(trainer.default_root_dir), f"{trainer.default_root_dir}/{_POINTER}"


def leave_pointer(trainer: Any, checkpoint: str) -> None:
    """Note where the run has saved, and which folders its loggers have."""
    files, path = _find_pointer(trainer)
    versions = [logger.version for logger in private.numbered_loggers(trainer)]
    files.makedirs(trainer.default_root_dir, exist_ok=True)
    files.write_text(f"{path}.new", json.dumps({"checkpoint": checkpoint, "versions": versions}))
    files.mv(f"{path}.new", path)


def remove_pointer(trainer: Any) -> None:
    """Remove the pointer if it is this run's, which has finished."""
    files, path = _find_pointer(trainer)
    if the_job().is_main and files.exists(path):
        saved, own = json.loads(files.read_text(path))["checkpoint"], find_folder(trainer)
        if saved.startswith(f"{own}/") or saved == trainer.ckpt_path:
            files.rm(path)


def choose_checkpoint(trainer: Any, asked: Any) -> Any:
    """Return what `fit` is to resume from. A newcomer gets the state from the members instead."""
    if not the_job().is_caught_up:
        return None
    files, path = _find_pointer(trainer)
    left = json.loads(files.read_text(path)) if asked and files.exists(path) else {}
    saved, own = left.get("checkpoint"), getattr(trainer.checkpoint_callback, "dirpath", None)
    if not (saved and get_filesystem(saved).exists(saved)):
        return asked
    is_same_run = asked == "last" and (own is None or saved.startswith(f"{own}/"))
    if not (is_same_run or os.path.abspath(asked) == os.path.abspath(saved)):
        return asked
    private.continue_versions(trainer, left["versions"])
    return saved if is_same_run and not private.has_last_checkpoint(trainer) else asked


class Resume:
    """Takes on a checkpoint's number of virtual ranks, and checks it once there is a loader."""

    def __init__(self, trainer: Any, checkpoint: dict[str, Any], source: Any) -> None:
        job, self._trainer, self._record = the_job(), trainer, None
        self._ranks, self._is_in_epoch = job.ranks, private.is_in_epoch(checkpoint)
        if RECORD not in checkpoint:
            take_ranks(None if self._is_in_epoch or job.ranks > 1 else job.ranks)
            return
        self._record = RunRecord.read(checkpoint[RECORD], source)
        self._record.warn_of_platform(trainer.strategy.root_device)
        # The script's set-up may cut its batches by the world size.
        job.ranks = given_ranks() or self._record.virtual_ranks

    def fit_to(self, batch_size: int) -> None:
        """Keep the global batch, though the script may have changed a rank's part of it."""
        if not (record := self._record):
            return
        sizes = batch_size, self._trainer.given_accumulation
        if self._is_in_epoch and sizes[1] != record.accumulation:
            raise ConfigError(
                f"the checkpoint is from the middle of an epoch with accumulate_grad_batches="
                f"{record.accumulation}, so with {sizes[1]} the run would repeat or miss examples: "
                "keep that setting, which suits any number of tasks"
            )
        the_job().ranks = self._ranks
        take_ranks(record.choose_ranks(sizes, self._ranks, may_differ=not self._is_in_epoch))
