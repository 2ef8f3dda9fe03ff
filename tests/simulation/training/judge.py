"""Checks a simulated run against the promises of docs/training.md."""

from groupcomm.errors import (
    BadBatch,
    CollectiveTimeout,
    ConfigError,
    Evicted,
    Retired,
    StateDiverged,
    StateLost,
)
from groupcomm.torch.training.standing import LastSave
from tests.simulation.training.job import require
from tests.simulation.training.program import EXAMPLES, BatchError, Crash


class Judge:
    def __init__(self, world):
        self._world, self._program = world, world.program
        self._states = {self._program.state(n) for n in range(self._program.steps + 1)}
        self._has_stopped = False
        self._led = set()  # the steps whose side effects have happened
        self.committed, self._has_gone_back, self._newest = 0, False, 0

    @property
    def faulty(self):
        """The process whose batches raise in one step."""
        name = self._program.faulty and self._program.faulty[1]
        return next((each for each in self._world.processes if each.name == name), None)

    @property
    def _has_had_trouble(self):
        return self._world.losses or self._program.poison or self._program.faulty

    def note_commit(self, process, step, history):
        right = self._program.history(step.number + 1)
        is_edited = step.number in self._program.edits
        require(history == right[: len(right) - is_edited], f"step {step.number} gave {history}")
        if process.member.ended and self._has_gone_back:
            return  # it has been frozen since before that
        options = self._program.options
        is_never_put_off = self._program.nbytes == 1 or not options["keep_checkpoints"]
        if options["checkpoints"] and is_never_put_off:
            due = step.number - step.number % options["checkpoint_every"]
            require(process.task_run.progress.saved >= due, f"step {due} was not saved")
        size = len(process.task_run.progress.layout.tasks)
        fewest = options["shard_size"] or options["min_tasks"] or 1
        is_on_trial = (
            step.number
            <= max(
                self._program.poison or (-1,), self._program.faulty or (-1,), key=lambda p: p[0]
            )[0]
        )
        require(size >= fewest or is_on_trial, f"step {step.number} was made by only {size} tasks")
        require(step.number <= self.committed, f"step {step.number} has come too early")
        self.committed = max(self.committed, step.number + 1)
        if step.is_main:
            require(step.number not in self._led, f"step {step.number} has counted twice")
            self._led.add(step.number)

    def note_sharded_step(self, process, step):
        """Only a loss brings a replay about, and only of steps that have had their side effects."""
        if not step.committed and not process.member.ended:
            require(
                self._has_had_trouble, f"step {step.number} is replayed, though no task was lost"
            )
            require(step.number < self.committed, f"step {step.number} has counted as a replay")

    def note_progress(self, process, progress):
        if progress.saved and progress.last_save == LastSave.DONE and not process.member.ended:
            require(progress.saved in self._world.checkpoints, f"{progress.saved} counts as saved")

    def note_look(self):
        self._newest = max(self._world.checkpoints, default=0)

    def note_state(self, state):
        require(state in self._states, f"{state} is the state between no two steps")

    def note_result(self, state):
        steps = self._program.steps
        require(state == self._program.state(steps), f"the run has ended with {state}")

    def note_evaluation(self, total):
        require(sorted(batch for batch, _ in total) == list(range(EXAMPLES)), f"it counts {total}")
        require(len({state for _, state in total}) == 1, "it evaluates several models")
        self.note_state(total[0][1])

    def note_checkpoint(self, step, snapshot):
        right = self._program.state(step)
        require((snapshot.history, snapshot.begun) == right, f"step {step} is saved as {snapshot}")

    def note_release(self, leaving):
        """Tasks that retire take no state with them that is nowhere else."""
        members = self._world.job.members
        staying = [member for member in members if member not in leaving]
        if not staying and not self._program.options["checkpoints"]:
            return
        # After a failed batch, the state may be a snapshot whose later steps await their replay.
        runs = [member.process.task_run for member in members]
        reached = max((run.progress.step for run in runs if run and not run.is_behind), default=0)
        earlier = (reached,) * (self._program.replays and reached < self.committed)
        saved = max(self._world.checkpoints, default=0)
        is_saved = self.committed <= saved
        is_saved |= not staying and saved in earlier and self._is_held_by(members, saved)
        is_held = any(self._is_held_by(staying, step) for step in (self.committed, *earlier))
        # A task that has just been given the state may have been lost with it.
        is_safe = is_saved or is_held or self._world.losses
        require(is_safe, "retiring tasks have left with the only state")

    def note_restart(self, step):
        """The run goes back only if it must, which one loss alone does not bring about."""
        self._require_a_reason("the run goes back")
        require(step >= self._newest, "it passes over a checkpoint")
        self._led = {each for each in self._led if each < step}
        self.committed, self._has_gone_back = step, True

    def note_end(self, process, error):
        if isinstance(error, StateLost) and isinstance(process.member.ended, Evicted):
            require(process.was_frozen, f"{process.name} was evicted for nothing")
        elif isinstance(error, BatchError | BadBatch | Crash):
            self._note_failure(process, error)
        elif isinstance(error, StateDiverged):
            require(
                process.is_edited or any(each.is_edited for each in self._world.processes),
                repr(error),
            )
            self._world.losses += 1
        elif "The run has saved" in str(error) or "The run stops" in str(error):
            self._note_stop(process, error)
        elif isinstance(error, StateLost):
            self._require_a_reason(f"{process.name} has raised {error!r}")
        elif isinstance(error, CollectiveTimeout):
            fewest = process.task_run.settings.fewest if process.task_run else 0
            require(len(process.member.members) < fewest, f"it has paused for nothing: {error}")
        elif isinstance(error, Evicted):
            require(process.was_frozen, f"{process.name} was evicted for nothing")
        elif error is None:
            is_done = self.committed == self._program.steps or self._world.losses
            require(is_done, f"{process.name} has finished at step {self.committed}")
            reached = process.task_run.progress.step + (not process.task_run.replica.has_state)
            require(reached >= self._program.steps, f"{process.name} has finished early")
            if (
                self._program.options["checkpoints"]
                and self._program.loops[-1][0] == self._program.steps
            ):
                require(self._program.steps in self._world.checkpoints, "the end was not saved")
        else:
            require(isinstance(error, Retired), f"{process.name} has raised {error!r}")
            was_admitted = hasattr(process.member, "members")
            require(process.is_retiring or not was_admitted, "it retires with no notice")

    def _note_failure(self, process, error):
        program, world, run = self._program, self._world, process.task_run
        text = " ".join([str(error), *getattr(error, "__notes__", ())])
        was_undisturbed, world.losses = not world.losses, world.losses + 1
        if "works on another task" in text:
            require(process is self.faulty, f"{process.name} is taken to be at fault: {text}")
            return
        if isinstance(error, BadBatch) and "in a row" in text:
            require(world.losses > 3, f"after {world.losses - 1} losses, {text}")
        elif isinstance(error, BatchError | BadBatch) and not (
            program.faulty or run.is_turned_away
        ):
            require(not program.skips, f"it does not skip: {text}")
        if not (run.has_stopped or run.is_turned_away or isinstance(error, Crash)):
            require(len(process.member.members) == 1, f"it has not tried another task: {text}")
        step = run.progress.step
        if run.has_stopped and not run.is_turned_away:
            is_saved = step in world.checkpoints or not (step and program.options["checkpoints"])
            require(is_saved, f"the run has stopped at step {step} without saving")
            require(not was_undisturbed or step == self.committed, f"it stops at step {step}")
        self._has_stopped = True

    def _note_stop(self, process, error):
        program, step = self._program, process.task_run.progress.step
        if isinstance(error, StateLost):
            require(self._has_had_trouble and program.may_be_unable_to_replay(), f"{error!r}")
        else:
            require(
                isinstance(error, ConfigError) and program.replays and program.edits, repr(error)
            )
        is_saved = step in self._world.checkpoints or not (step and program.options["checkpoints"])
        require(is_saved, f"the run has stopped at step {step} without saving")
        self._has_stopped = True
        self._led = {each for each in self._led if each < step}
        self.committed, self._has_gone_back = step, True

    def _is_held_by(self, members, step=None):
        right, found = self._program.state(self.committed if step is None else step), set()
        for member in members:
            replica, step = member.process.replica, member.step_with_state
            if replica.mirrors:
                found |= {s.shard for s in replica.mirrors.held.values() if s.history == right[0]}
            may_hold = step == self.committed and not member.has_missed_a_commit
            if may_hold and not self._program.is_sharded and replica.state.history == right[0]:
                return True
        return any(sum(each.total == s.total for each in found) == s.total for s in found)

    def _require_a_reason(self, event):
        world = self._world
        if self._has_stopped:  # so a newcomer may find nobody
            return
        require(world.losses, f"{event}, though no task was lost")
        for step in range(self.committed * self._program.replays):
            require(not self._is_held_by(world.job.members, step), f"{event}, and does not replay")
        require(not self._is_held_by(world.job.members), f"{event}, though the state is there")
        is_exposed = self._program.is_sharded and self._program.edits  # until they are mirrored
        has_been_alone = world.smallest_layout <= 1
        still_saving = sum(each.has_crashed and not each.outcome for each in world.processes)
        losses = world.losses + still_saving
        require(losses > 1 or is_exposed or has_been_alone, f"{event} after one loss")
