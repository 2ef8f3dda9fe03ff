"""Has a framework write the checkpoints that its own loop would not: before the run must end."""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import fsspec
import torch

from groupcomm.errors import OutOfGroup, Retired
from groupcomm.log import log
from groupcomm.torch import private, rescue
from groupcomm.torch.devices import failed_devices
from groupcomm.torch.frameworks.job import TrainerJob
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Place
from groupcomm.torch.state.checkpoints import explain_failure
from groupcomm.torch.training.rollback import Rollback
from groupcomm.torch.training.run import Run

_EVALUATION_SECONDS = 5.0  # after a notice, so that a short one ends with the usual checkpoint


class Framework(Protocol):
    """What a framework keeps beside its model and its optimizers."""

    def state_dict(self) -> dict[str, Any]:
        """Return all that a newcomer needs to go on from the start of the next step."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a member's `state_dict`."""

    def meet_newcomers(self) -> None:
        """In the middle of a step, make the calls again that newcomers make at its start."""

    def save_for_preemption(self) -> None:
        """Write a checkpoint. Only the main task calls this, unless the model is sharded."""

    def count_steps(self) -> int:
        """Return the number of steps that are done."""

    def write_rescue(self, *, is_final: bool) -> Path | str | None:
        """Write a checkpoint of those steps, unless there is one, and return its path.

        It deletes no other. One that `is_final` ends the run.
        """

    def may_skip_evaluation(self) -> bool:
        """Return whether a run that resumes in an evaluation gets the same weights."""

    def list_examples(self, place: Place) -> list[Any]:
        """Return the indices of a batch's examples."""


class FrameworkSaving:
    """Lasts for one call of `train` or `fit`."""

    def __init__(
        self, run: Run, job: TrainerJob, framework: Framework, parts: Iterable[Any]
    ) -> None:
        self._run, self._job, self._framework = run, job, framework
        self._number, self.transactions = -1, 0  # the latest step, and how often it was begun
        self._has_stepped = False
        self._noticed_at = math.inf  # when an evaluation first saw that all tasks retire
        self._precaution: Path | str | None = None  # a rescue, until the step that it is for stands
        optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        for each in optimizers:
            private.enable_step_hooks(each)
        self._hooks = [each.register_step_post_hook(self._note_step) for each in optimizers]

    def start(self) -> None:
        """Be ready to save, once the task has joined."""
        rescue.watch(self._run.handle, self._write_rescue)
        self._job.in_evaluation = self._retire_if_noticed

    def stop(self) -> None:
        """Undo `start`, and take the hooks off."""
        rescue.stop_watching()
        self._job.in_evaluation = lambda: None
        for hook in self._hooks:
            hook.remove()

    def begin_step(self, number: int) -> None:
        """Note that the framework is between two steps."""
        self._number, self.transactions, self._has_stepped = number, 0, False

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    @property
    def is_in_step(self) -> bool:
        """Whether the latest step has been begun, and the framework has yet to count it."""
        return self.transactions > 0 and self._framework.count_steps() == self._number

    def save(self) -> str:
        """On all tasks: write a checkpoint, and return what has gone wrong, if anything has."""
        self._job.mark_synchronized()
        if self._run.progress.is_sharded:
            self._framework.save_for_preemption()
        elif self.is_in_step:
            return self._job.broadcast_from_main(self._save_in_step) or ""
        else:
            self._job.broadcast_from_main(self._framework.save_for_preemption)
        return ""

    def _save_in_step(self) -> str:
        run, trial = self._run, self._run.progress.trial
        # After one loss, most likely the batch is not to blame.
        is_final = any((trial.verdict, trial.deaths > 1, run.stop, run.own_error, run.fixed_size))
        try:
            path = self._write_rescue(is_final=is_final)
        except Exception as error:
            return explain_failure(run.group.task, self._number, error)
        self._precaution = None if is_final or run.group.size > 1 else path
        return ""

    def remove_precaution(self) -> None:
        """The step stands, so a checkpoint that was written for fear of it can go."""
        if self._precaution:
            files, path = fsspec.url_to_fs(str(self._precaution))
            files.rm(path, recursive=True)
            self._run.progress = self._run.progress._replace(saved=0)
        self._precaution = None

    def save_after(self, error: BaseException) -> None:
        """Save as this task leaves, if it is the main one. The others may be leaving too."""
        run = self._run
        is_over = isinstance(error, OutOfGroup | Retired) or self._number < 0
        if is_over or not run.saves_on_leaving or run.device in failed_devices:
            return
        try:
            is_after_step = self._framework.count_steps() > self._number
            if is_after_step and not self._framework.may_skip_evaluation():
                raise rescue.CannotRescue("its scheduler may have yet to go by an evaluation")
            path = self._write_rescue(is_final=True)
        except Exception as problem:
            reason = str(problem) if isinstance(problem, rescue.CannotRescue) else repr(problem)
            log.warning(f"{run.group.task} leaves its loop, and saves nothing, since {reason}")
        else:
            if path:
                log.warning(f"{run.group.task} leaves its loop, and has saved {path}")

    def _retire_if_noticed(self) -> None:
        """End a long evaluation once all tasks have a notice, as it may outlast them."""
        run, now = self._run, time.monotonic()
        self._noticed_at = min(self._noticed_at, now) if run.handle.are_all_retiring else math.inf
        is_overdue = now - self._noticed_at >= _EVALUATION_SECONDS
        is_due = self._number >= 0 and is_overdue and self._framework.may_skip_evaluation()
        if run.progress.is_sharded:
            if not any(self._job.gather(is_due)):
                return
            self._framework.save_for_preemption()
        elif not is_due:
            return
        elif run.saves_on_leaving:
            path = self._write_rescue(is_final=True)
            log.warning("the notice ends an evaluation" + f"; {path} is saved" * bool(path))
        raise Retired(run.handle.exit_code)

    def _write_rescue(self, *, is_final: bool = False) -> Path | str | None:
        if not (self._number >= 0 and (steps := self._framework.count_steps())):
            return None
        is_in_step, replica = self.is_in_step, self._run.replica
        if self._run.progress.is_sharded:
            raise rescue.CannotRescue("it has only its shards of the model")
        if path := replica.find_spoilt_weight(replica.list_compared()[0].snapshot()):
            raise rescue.CannotRescue(f"the weight {path} is not finite")
        if is_in_step and (self._has_stepped or self.transactions > 1):
            raise rescue.CannotRescue(f"its optimizer is in the middle of step {steps + 1}")
        rollback, now = replica.rollback, Rollback(replica.built()[0], True)
        now.save()
        try:
            if is_in_step and rollback:
                rollback.restore()
            with self._job.alone(), shadowed(self._job, rank=0, local_rank=0, step=None):
                return self._framework.write_rescue(is_final=is_final)
        finally:
            now.restore()
