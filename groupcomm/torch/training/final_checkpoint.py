"""Saves the state of a task that leaves its loop early, with no call that other tasks must answer.

The task cannot know whether the others go on. So the first two tasks save a replicated model, and
every task adds its shards to a sharded one's checkpoint, which counts once all are there.
"""

import contextlib
import threading
from collections.abc import Mapping

from groupcomm.log import log
from groupcomm.torch.devices import failed_devices
from groupcomm.torch.rescue import CannotRescue, MidStep
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.saving import Saver
from groupcomm.torch.training.standing import LastSave


class FinalCheckpoint:
    """Writes only state that is known to lie between two steps."""

    def __init__(self, run: Run, saver: Saver) -> None:
        self._run, self._saver = run, saver
        self._tried = -1  # the step at which it last has
        self.unsaid, self.has_saved = "", False  # the outcome of a quiet `write`
        self.lock = threading.Lock()  # which keeps the next step from beginning

    def _find_state(self) -> tuple[Snapshot, Mapping[int, Snapshot]] | None:
        """Return the newest such state, with any mirrors, or raise `CannotRescue`."""
        run, late, folder = self._run, self._run.late_changes, self._saver.folder
        state, mirrors = run.replica.state, run.replica.mirrors
        doubt = late.find_doubt(state) if state else ""
        if state and late.is_open and not (doubt or run.replica.is_spoilt):
            are_current = not (run.progress.lacks_snapshot or run.replica.has_stale_mirror)
            live = state.snapshot().with_entries(modes=late.modes, cut_short=True)
            return folder.stamp(
                run, live, run.progress
            ), mirrors.held if mirrors and are_current else {}
        try:
            return folder.recall(run)
        except MidStep as error:
            raise CannotRescue(
                f"the loop's body was cut short after step {error.step}, and may not have finished "
                f"changing {doubt}. Changes inside `with step` leave no such doubt"
                if doubt
                else f"step {error.step} had begun to change the weights, and did not commit"
            ) from None

    def is_possible(self) -> bool:
        """Return whether `write` would lose no step that has committed, but for the present one."""
        try:
            found = self._find_state()
        except CannotRescue:
            return False
        return bool(found and found[0].skeleton["step"] >= self._run.progress.step - 1)

    def _is_needed(self) -> bool:
        """A replicated checkpoint that another task has yet to finish may never be finished."""
        run, progress = self._run, self._run.progress
        is_own = progress.is_sharded or self._saver.is_writer
        enough = LastSave.UNDER_WAY if is_own else LastSave.DONE
        is_saved = progress.saved == progress.step and progress.last_save <= enough
        return not is_saved and run.replica.has_state and not run.is_turned_away

    def write_backup(self) -> None:
        """Save a replicated model in case the main task dies. That one reports any trouble."""
        run, saver = self._run, self._saver
        if not self._is_needed() or run.device in failed_devices:
            return
        with contextlib.suppress(Exception):
            saver.wait_alone()
            if found := self._find_state():
                run.await_device()
                if saver.is_writer:  # in a folder of its own
                    saver.folder.save_alone(run, *found)
                else:
                    saver.folder.back_up(run, found[0])

    def write(self, *, is_quiet: bool = False) -> None:
        """Save, and say how that went. Nothing in here may hide the error that ends the task."""
        run, progress = self._run, self._run.progress
        if not self._is_needed() or self._tried == progress.step:
            return
        self._tried, self.has_saved, storage = progress.step, False, self._saver.folder.storage
        try:
            if run.device in failed_devices:
                raise CannotRescue(f"{run.device} has failed")
            self._saver.wait_alone()
            if not (found := self._find_state()):
                return
            run.await_device()
            step, is_whole = found[0].skeleton["step"], self._saver.folder.save_alone(run, *found)
            self.has_saved = True
            outcome = (
                f"has saved {'' if is_whole else 'its shards of '}step {step} in {storage.label}"
            )
        except Exception as error:
            reason = str(error) if isinstance(error, CannotRescue) else repr(error)
            kept = f"the checkpoint of step {progress.saved}" if progress.saved else "no checkpoint"
            outcome = f"saves nothing, since {reason}. The run keeps {kept}"
        self.unsaid = f"{run.group.task} leaves its loop, and {outcome}"
        if not is_quiet:
            self.say()

    def write_beside(self) -> bool:
        """From another thread, while the program is busy after `with step`. False if it is not."""
        run, late, folder = self._run, self._run.late_changes, self._saver.folder
        with self.lock:
            if not (late.is_open and run.saves_on_leaving and (state := run.replica.state)):
                return False
            try:
                held = run.replica.mirrors
                # A sharded model's own `state_dict` would disturb a pass that is under way.
                if held and (late.has_seen_any or run.progress.lacks_snapshot):
                    raise CannotRescue("its last snapshot lacks what has changed since")
                copy = held.committed if held else state.snapshot().clone_on_host()
                if doubt := late.find_doubt(state):
                    raise CannotRescue(f"the loop's body may not have finished changing {doubt}")
                copy = copy.with_entries(modes=late.modes, cut_short=True)
                stamped = folder.stamp(run, copy, run.progress)
                if folder.save_alone(run, stamped, held.held if held else {}):
                    log.warning(f"after the notice, step {run.progress.step} has been saved")
            except Exception as error:
                log.warning(f"{run.group.task} has saved nothing after the notice: {error}")
        return True

    def say(self) -> None:
        """Log the outcome, once."""
        if self.unsaid:
            log.warning(self.unsaid)
        self.unsaid = ""
