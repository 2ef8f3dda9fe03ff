"""Finds the checkpoint that a preemption has left, and goes on with that run's ranks and logs.

By default, Lightning gives each run a new folder, in which `ckpt_path="last"` finds nothing. So a
run keeps a pointer to its latest checkpoint in its root folder, until it has finished.
"""

import json
import os
import zlib
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from groupcomm.errors import ConfigError
from groupcomm.lightning import private
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.record import RunRecord, given_ranks, take_ranks

RECORD, CHANGES = "groupcomm_run", "groupcomm_changes_1"  # keys in a checkpoint


def find_folder(trainer: Any) -> Any:
    """Return the folder of the run's checkpoints."""
    return getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir


class Pointer:
    """Belongs to one call of `fit`, in a script that may share its folder with others."""

    def __init__(self, trainer: Any, model: Any, asked: Any) -> None:
        self._trainer, self._asked, self.is_asked_for = trainer, asked, asked == "last"
        loggers = [(each.save_dir, each.name) for each in trainer.loggers]
        loggers += trainer.given_versions
        own = type(model).__name__, the_job().runs, loggers, find_folder(trainer)
        key = zlib.crc32(repr(own).encode())
        self._path = f"{trainer.default_root_dir}/groupcomm_last_1_{key:08x}.json"
        self._files = get_filesystem(self._path)

    def choose_checkpoint(self) -> Any:
        """Return what to resume from. A newcomer gets the state from the members instead."""
        if not (the_job().is_caught_up and self._asked):
            return None
        left = (
            json.loads(self._files.read_text(self._path)) if self._files.exists(self._path) else {}
        )
        if not ((saved := left.get("checkpoint")) and get_filesystem(saved).exists(saved)):
            return self._asked
        if not (self.is_asked_for or os.path.abspath(self._asked) == os.path.abspath(saved)):
            return self._asked
        private.continue_versions(self._trainer, left["versions"])
        others = private.list_last_checkpoints(self._trainer) if self.is_asked_for else []
        return max([saved, *others], key=lambda path: get_filesystem(path).modified(path))

    def leave(self, checkpoint: str) -> None:
        """Note where the run has saved, and which folders its loggers have."""
        versions = [logger.version for logger in private.numbered_loggers(self._trainer)]
        self._files.makedirs(self._trainer.default_root_dir, exist_ok=True)
        text = json.dumps({"checkpoint": checkpoint, "versions": versions})
        self._files.write_text(f"{self._path}.new", text)
        self._files.mv(f"{self._path}.new", self._path)

    def remove(self) -> None:
        """The run has finished."""
        if the_job().is_main and self._files.exists(self._path):
            self._files.rm(self._path)


class Resume:
    """Takes on a checkpoint's number of virtual ranks, and checks it once there is a loader."""

    def __init__(self, trainer: Any, checkpoint: dict[str, Any], source: Any) -> None:
        job, self._trainer, self._record = the_job(), trainer, None
        self._ranks, self._is_in_epoch = job.ranks, private.is_in_epoch(checkpoint)
        self.changes = checkpoint.get(CHANGES, {})
        if self.changes.get("pruning"):
            private.name_as_unpruned(checkpoint)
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
