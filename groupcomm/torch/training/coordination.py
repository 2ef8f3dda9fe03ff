"""Exchanges the members' standings, and carries out what `decide` makes of them."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NoReturn

from groupcomm import errors
from groupcomm.config.names import listing
from groupcomm.errors import (
    BadBatch,
    CollectiveTimeout,
    ConfigError,
    DeviceFailed,
    FailedAudit,
    MembershipChanged,
    Retired,
    RootLost,
    StateDiverged,
    StateLost,
)
from groupcomm.integration import IncidentKind
from groupcomm.log import WarningSchedule, log, warn_once
from groupcomm.torch.backend.sidecars import network_name
from groupcomm.torch.training import decision as actions
from groupcomm.torch.training.decision import Action, decide, newest_progress
from groupcomm.torch.training.health.trials import NOT_FINITE
from groupcomm.torch.training.mirroring import send_to_mirrors
from groupcomm.torch.training.rebuilding import RebuildAttempt
from groupcomm.torch.training.recovery import holders_of_shards
from groupcomm.torch.training.replay import CHANGE_BETWEEN_STEPS
from groupcomm.torch.training.run import Run, Topic
from groupcomm.torch.training.saving import Saver
from groupcomm.torch.training.standing import Fate, Intent, LastSave, Proof, Standing, Standings
from groupcomm.transport.processes import read_machine

_PAUSE_SECONDS = 0.05


class RunCoordinator:
    """Runs on every member. `admits` lets newcomers in.

    A `Training` has a `saver`, from whose folder it may resume. A framework has its own `save`.
    """

    def __init__(
        self,
        run: Run,
        saver: Saver | None,
        save: Callable[[], str] | None = None,
        *,
        admits: bool = True,
    ) -> None:
        self._run, self._saver, self._save_in_framework, self.admits = run, saver, save, admits
        self.until = -1  # the end of the loop over steps that this task is in
        self.evaluations: list[Any] = []  # those between loops, for a newcomer's program to get too
        self._settings = repr(dataclasses.asdict(run.settings))
        self._machine, self._network = read_machine(), network_name()
        self._pause: tuple[float, WarningSchedule] | None = None  # with the time that it began
        self._earlier_losses = 0  # before the last exchange that had a task of the layout
        self._is_abandoned = self._has_followers = False
        self._request: tuple[tuple[str, ...], bool] = (), False  # the arguments of `state_dict`
        self._gathered: Any = None
        self._awaited_evaluations, self._earlier_wait = 0, 0.0
        self._failure_to_save, self._is_compared = "", False
        self.has_data: Callable[[int], object] = lambda step: True

    def prepare(self, intent: Intent) -> bool:
        """Return once all is ready for the intent, or return False if the loop over steps is over.

        A spare that waits for a step stays in here until it is needed.
        """
        if self._is_abandoned and intent is not Intent.STEP:
            raise StateLost("this task is a spare, and the tasks that had the state have finished")
        run = self._run
        run.journal.begin_preparing()
        self._earlier_wait = run.watchdog.take_longest_wait()
        try:
            return self._prepare(intent)
        finally:
            run.journal.end_preparing()
            run.watchdog.take_longest_wait()

    def _prepare(self, intent: Intent) -> bool:
        run = self._run
        next_step = run.progress.step if intent in (Intent.STEP, Intent.REPEAT) else None
        is_read, has_snapshot = intent is Intent.STATE_DICT, not run.progress.lacks_snapshot
        if not run.replica.settle(
            next_step,
            has_snapshot=has_snapshot,
            exactly=is_read,
            may_replay=run.settings.may_replay,
        ):
            run.save_and_stop(ConfigError, CHANGE_BETWEEN_STEPS)
        if run.settings.exact and run.replica.has_stale_mirror:  # before the change is kept
            run.state_checks.hurry()
        self._has_followers, self._pause, self._is_compared = False, None, False
        while True:
            try:
                if standings := self._exchange_standings(intent):
                    action = decide(standings, run.group.task, run.settings)
                    run.watchdog.is_deciding = not isinstance(action, actions.Rebuild)
                    if (may_go_on := self._carry_out(action, standings)) is not None:
                        return may_go_on
            except (MembershipChanged, RootLost):
                if run.handle.is_restarted_on_loss:
                    raise
                run.close_generation()
            finally:
                run.watchdog.is_deciding = False

    def state_dict(self, entries: tuple[str, ...], main_only: bool) -> Any:
        """Return the state of these entries, or else of all, whole and on the CPU."""
        self._request = entries, main_only
        self.prepare(Intent.STATE_DICT)
        state, self._gathered, self._request = self._gathered, None, ((), False)
        return state

    def await_evaluation(self, count: int) -> bool:
        """On a newcomer: return whether so many results have come, or else it must evaluate."""
        if count > len(self.evaluations):
            self._awaited_evaluations = count
            self.prepare(Intent.EVALUATE)
            self._awaited_evaluations = 0
        return self._run.is_behind

    def raise_failure_to_save(self) -> None:
        """Raise if a checkpoint that had to be written was not. The task stays in the job."""
        problem, self._failure_to_save = self._failure_to_save, ""
        if self._run.progress.last_save == LastSave.FAILED_AS_LAST:
            self._run.progress = self._run.progress._replace(last_save=LastSave.FAILED.value)
        if problem:
            raise ConfigError(problem)

    def before_own_collective(self, name: str) -> bool:
        """See a call of the program's on the job's group. Return whether to skip it."""
        run = self._run
        if (
            self._has_followers
        ):  # after a `break`, the spares have yet to hear that the loop is over
            self._has_followers = False
            run.exchange(Topic.STANDING, self._standing(Intent.END))
        if run.is_behind and name != "barrier":
            raise ConfigError(
                f"this newcomer calls {name} before it has reached the step that the other tasks "
                "are at: make such calls inside `with step`, or after the last loop"
            )
        return run.is_behind

    def _exchange_standings(self, intent: Intent) -> Standings | None:
        """Return None on a spare, while the other tasks are voting on their work."""
        run, losses = self._run, len(self._run.handle.lost)
        # A spare cannot tell when the others' programs have come to the end of the loop.
        is_placed = run.group.task in run.progress.layout.tasks
        trains = is_placed and run.replica.has_state and not run.is_behind
        is_done = intent is Intent.STEP and trains and self._is_loop_over()
        if run.stream and not (trains or run.is_behind):  # a spare must be ready to take over
            self.has_data(run.progress.step)
        if 0 < self._awaited_evaluations <= len(self.evaluations):
            intent = Intent.START  # the result has come meanwhile, so it only has to catch up
        told = run.exchange(Topic.STANDING, self._standing(Intent.END if is_done else intent))
        run.note_departures(self._earlier_wait)
        run.watchdog.is_spare = not is_placed and bool(run.progress.layout.tasks)
        if len(told) < run.group.size:
            return None
        standings = {task: Standing.received(fields) for task, fields in told.items()}
        before, run.progress = run.progress.step, newest_progress(standings)
        if run.progress.step > before and run.group.task not in run.progress.trial.at_fault:
            run.proof = Proof.NEEDED  # its program has missed a step, as a spare's does
        run.stop = max(each.stop for each in standings.values())
        if any(task in standings for task in run.progress.layout.tasks):
            self._earlier_losses = losses
        run.fixed_size = max(each.fewest for each in standings.values())
        self._note_proofs(standings)
        run.hosts = {task: each.host for task, each in standings.items()}
        return standings

    def _is_loop_over(self) -> bool:
        step = self._run.progress.step
        return step >= self.until or not self.has_data(step)

    def _note_proofs(self, standings: Standings) -> None:
        run, me, trial = self._run, self._run.group.task, self._run.progress.trial
        run.proven = tuple(task for task, each in standings.items() if each.proof == Proof.GIVEN)
        run.turned_away = tuple(task for task, each in standings.items() if each.is_turned_away)
        present = [task for task in run.progress.layout.tasks if task in standings]
        newcomers = tuple(task for task in present if standings[task].proof == Proof.NEEDED)
        run.newcomers = newcomers if len(newcomers) < len(present) else ()
        if not (run.is_turned_away or me in trial.failed_tasks or me in trial.at_fault):
            run.own_error = None

    def _standing(self, intent: Intent) -> Standing:
        run, replica, handle = self._run, self._run.replica, self._run.handle
        generation = run.generation
        is_current = generation is not None and generation.number == run.progress.generation
        paused = time.monotonic() - self._pause[0] if self._pause else 0.0
        is_full = 0 < run.fixed_size <= run.group.size
        return Standing(
            run.progress,
            intent=str(intent),
            entries=self._request[0],
            main_only=self._request[1],
            until=self.until,
            is_behind=run.is_behind,
            evaluations=len(self.evaluations),
            fate_of_layout=self._fate_of_layout(),
            has_groups=is_current and not run.active().is_broken(),
            has_state=replica.has_state,
            shards=replica.held_shards,
            has_stale_mirror=replica.has_stale_mirror,
            replay_reach=replica.replay.reach(run.progress.snapshot_step),
            stop=run.stop,
            proof=int(run.proof),
            is_turned_away=run.is_turned_away,
            wants_comparison=run.state_checks.is_due(intent),
            is_compared=self._is_compared,
            backlog=int(self._saver.backlog) if self._saver else 0,
            folder=self._saver.token if self._saver else "",
            is_retiring=handle.is_retiring,
            sees_newcomers=self.admits and not is_full and handle.has_pending_admission,
            has_driver=handle.has_driver,
            has_fixed_ranks=handle.is_restarted_on_loss,
            is_overdue=paused >= handle.settings.policy.timeout * self.admits,
            host=(self._machine, f"{self._network} {handle.settings.host_label}"),
            settings=self._settings,
            platform=run.platform,
            fewest=run.fixed_size,
            uncompared_save=run.uncompared_save,
        )

    def _fate_of_layout(self) -> Fate:
        run, tasks = self._run, set(self._run.progress.layout.tasks)
        if not tasks.isdisjoint(run.group.members):
            return Fate.PRESENT
        has_loss = not tasks.isdisjoint(run.handle.lost[self._earlier_losses :])
        return Fate.LOST if has_loss or not tasks else Fate.FINISHED

    def _carry_out(self, action: Action, standings: Standings) -> bool | None:
        """Return what `prepare` is to return, or None if the standings must be exchanged again."""
        run = self._run
        match action:
            case actions.Proceed(has_followers):
                run.is_behind, self._has_followers = False, has_followers
                if self._saver and standings[run.group.task].intent == Intent.STEP:
                    self._saver.look_ahead(standings)
                return True
            case actions.CatchUp():
                return True
            case actions.LeaveLoop(has_caught_up, is_abandoned):
                run.is_behind &= not has_caught_up
                self._is_abandoned = is_abandoned
                if is_abandoned and run.handle.is_retiring:
                    raise Retired(run.handle.exit_code)
                return False
            case actions.Wait(has_caught_up):
                run.is_behind &= not has_caught_up
            case actions.Pause(is_overdue):
                self._wait_for_more_tasks(standings, is_overdue)
            case actions.Fail(error):
                raise error
            case actions.Stop(name, message):
                self._stop(name, message)
            case actions.Dismiss(tasks):
                self._dismiss(tasks, standings)
            case actions.Compare():
                run.state_checks.compare(run, standings)
                self._is_compared = run.replica.has_state
            case actions.Admit():
                self._admit()
            case actions.Release(tasks):
                run.handle.release("Training", only=tasks)
            case actions.RetireAll(has_driver):
                self._retire_all(has_driver)
            case actions.Rebuild():
                RebuildAttempt(run, standings, action, self._saver).make()
            case actions.Mirror():
                self._mirror_again()
            case actions.Save(is_last):
                self._note_save(self._save_now(standings), run.progress.step, is_last=is_last)
            case actions.StartSave() if self._saver:
                self._start_save(standings)
            case actions.StartSave():  # a framework cannot write in the background
                return self._carry_out(actions.Save(is_last=False), standings)
            case actions.FinishSaves():
                assert self._saver
                self._note_save(self._saver.finish(), run.progress.saved, is_last=False)
            case actions.ShareEvaluations(source, takers):
                results = run.handle.transfer(self.evaluations, source, takers)
                self.evaluations = results if run.group.task in takers else self.evaluations
            case actions.SaveAsAsked(then):
                # It does not count as the step's checkpoint, as the program may change more.
                if (problem := self._save_now(standings)) is not None:
                    if not problem:
                        run.journal.note_checkpoint(run.progress.step)
                    is_asker = standings[run.group.task].intent == Intent.SAVE
                    self._failure_to_save = problem if is_asker else ""
                    return self._carry_out(then, standings)
            case actions.GatherState(takers, entries, then):
                self._gather_state(standings, takers, entries)
                return self._carry_out(then, standings)
        return None

    def _stop(self, name: str, message: str) -> NoReturn:
        run, trial, sequel = self._run, self._run.progress.trial, self._describe_last_checkpoint()
        run.has_stopped = True
        if name != BadBatch.__name__:
            raise getattr(errors, name)(f"{message}. {sequel}")
        place = trial.step, trial.bad_batch
        message = f"{run.name_batch(*place)} {message}. {sequel}"
        if error := run.own_error:
            error.add_note(f"groupcomm: {message}")
            raise error
        raise BadBatch(message, *place, tuple(run.list_examples(*place)))

    def _dismiss(self, tasks: list[str], standings: Standings) -> None:
        run, me = self._run, self._run.group.task
        if me not in tasks:
            return
        run.has_stopped = True
        error = run.own_error or DeviceFailed(f"{me} has given {NOT_FINITE} in a second step")
        if not (run.is_turned_away or isinstance(error, FailedAudit)):
            error.add_note(f"groupcomm: that batch works on another task, so {me} leaves the run")
        elif run.is_turned_away and not isinstance(error, StateDiverged):
            error.add_note(f"groupcomm: no member has, so the newcomer {me} is turned away")
        if len(tasks) == len(standings):
            error.add_note(f"groupcomm: no task is left. {self._describe_last_checkpoint()}")
        raise error

    def _admit(self) -> None:
        run, regions = self._run, self._run.handle.view.regions
        before = set(run.handle.view.members)
        run.handle.admit("Training")
        if joined := [each.name for each in run.handle.view.members if each not in before]:
            size = f"the job has {run.group.size} tasks"
            run.journal.note(IncidentKind.ARRIVAL, joined, size)
            run.progress = run.progress._replace(trial=run.progress.trial.after_arrivals(joined))
        if run.handle.view.regions != regions:
            run.close_generation()  # its groups keep the regions that they began with

    def _retire_all(self, has_driver: bool) -> None:
        run = self._run
        self.raise_failure_to_save()
        if run.settings.checkpoint_every is None and run.is_main:
            step = run.progress.step
            log.warning(f"the tasks retire at step {step}, and Training has no `checkpoints`")
        if not has_driver:
            raise Retired(run.handle.exit_code)
        run.handle.release("Training")

    def _mirror_again(self) -> None:
        run, replica = self._run, self._run.replica
        with run.noting_loss() as trouble:
            if replica.mirrors:
                live = send_to_mirrors(replica.built()[0], run.active(), replica.mirrors)
        if run.vote(trouble=bool(trouble)) is None:
            return
        run.progress = run.progress.with_snapshot()
        if replica.mirrors:
            run.commit_snapshot(live)

    def _save_now(self, standings: Standings) -> str | None:
        """Return what went wrong, or None if a loss has cut the checkpoint short."""
        if self._saver:
            self._saver.start(standings, in_background=False)
            return self._saver.finish()
        assert self._save_in_framework
        return self._save_in_framework()

    def _start_save(self, standings: Standings) -> None:
        run, progress = self._run, self._run.progress
        every = run.settings.checkpoint_every
        assert self._saver and every
        self._saver.start(standings, in_background=True)
        run.progress = progress._replace(saved=progress.step, last_save=LastSave.UNDER_WAY.value)
        is_late = progress.step % every and progress.step // every > progress.saved // every
        if is_late and progress.last_save != LastSave.CUT_SHORT and run.is_main:
            warn_once(
                "a checkpoint takes longer to write than checkpoint_every steps take, so each one "
                "is put off until the one before it is done"
            )

    def _note_save(self, problem: str | None, step: int, *, is_last: bool) -> None:
        run, outcome = self._run, LastSave.CUT_SHORT if problem is None else LastSave.DONE
        if is_last:
            self._failure_to_save = problem or ""
            outcome = LastSave.FAILED_AS_LAST if problem else outcome
        elif problem:
            outcome = LastSave.FAILED
            if run.is_main:
                log.warning(problem)
        if problem == "":
            run.journal.note_checkpoint(step)
        run.progress = run.progress._replace(saved=step, last_save=outcome.value)

    def _describe_last_checkpoint(self) -> str:
        step = self._run.progress.step
        if self._failure_to_save or not step:
            return f"The run stops at step {step}" + f": {self._failure_to_save}" * bool(step)
        if self._save_in_framework:
            return f"The run has saved step {step}, and stops"
        if not self._saver:
            return f"The run stops at step {step}, and has no `checkpoints` to save it in"
        return f"The run has saved step {step} in {self._saver.folder.storage.label}, and stops"

    def _wait_for_more_tasks(self, standings: Standings, is_overdue: bool) -> None:
        run, is_new = self._run, self._pause is None
        began, warnings = self._pause = self._pause or (time.monotonic(), WarningSchedule())
        waited = time.monotonic() - began
        problem = (
            f"Training has waited {waited:.0f} s at step {run.progress.step} for "
            f"{run.settings.fewest} tasks, and has only {listing(standings)}"
        )
        if run.fixed_size:
            problem = (
                f"the step makes collective calls itself, so it needs a task for each of its "
                f"{run.fixed_size} virtual ranks. The job has only {listing(standings)}, and has "
                f"waited {waited:.0f} s for more, as `groupcomm run --respawn` would start them"
            )
        if is_overdue:
            saved = f". The run has saved step {run.progress.saved}"
            raise CollectiveTimeout(problem + saved * bool(run.fixed_size and run.progress.saved))
        if (warnings.is_due(waited) or (is_new and run.fixed_size)) and run.is_main:
            log.warning(problem)
        time.sleep(_PAUSE_SECONDS)

    def _gather_state(
        self, standings: Standings, takers: list[str], names: tuple[str, ...]
    ) -> None:
        run, is_taker = self._run, self._run.group.task in takers
        run.await_device()
        if run.progress.is_sharded:
            holders = holders_of_shards(standings, run.progress.layout.shard_size)
            whole = run.replica.gather_shards(run.handle, holders, takers, names)
        else:
            whole = run.replica.built()[0].snapshot() if is_taker else None
        self._gathered = whole and whole.copy_to_host(self._request[0])
