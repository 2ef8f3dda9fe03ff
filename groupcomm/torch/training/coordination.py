"""Exchanges the members' standings, and carries out what `decide` makes of them."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from groupcomm.config.names import listing
from groupcomm.errors import (
    CollectiveTimeout,
    ConfigError,
    MembershipChanged,
    Retired,
    RootLost,
    StateLost,
)
from groupcomm.log import WarningSchedule, log
from groupcomm.torch.backend.sidecars import network_name
from groupcomm.torch.training import decision as actions
from groupcomm.torch.training.decision import Action, decide, newest_progress
from groupcomm.torch.training.folder import Folder
from groupcomm.torch.training.rebuilding import RebuildAttempt
from groupcomm.torch.training.recovery import holders_of_shards
from groupcomm.torch.training.run import Run, Topic
from groupcomm.torch.training.standing import Fate, Intent, Standing, Standings

_PAUSE_SECONDS = 0.05
# All members call it. It returns what went wrong, or None if a loss has cut it short.
SaveCheckpoint = Callable[[], str | None]


class RunCoordinator:
    """Runs on every member. A rebuild may resume from `folder`, and `admits` lets newcomers in."""

    def __init__(
        self, run: Run, folder: Folder | None, save: SaveCheckpoint | None, *, admits: bool = True
    ) -> None:
        self._run, self._folder, self._save_checkpoint, self.admits = run, folder, save, admits
        self.until = -1  # the end of the loop over steps that this task is in
        self.evaluations: list[Any] = []  # those between loops, for a newcomer's program to get too
        self._settings = repr(dataclasses.asdict(run.settings))
        self._network = network_name()
        self._pause: tuple[float, WarningSchedule] | None = None  # with the time that it began
        self._earlier_losses = 0  # before the last exchange that had a task of the layout
        self._is_abandoned = self._has_followers = False
        self._request: tuple[tuple[str, ...], bool] = (), False  # the arguments of `state_dict`
        self._gathered: Any = None
        self._awaited_evaluations = 0
        self._failure_to_save = ""

    def prepare(self, intent: Intent) -> bool:
        """Return once all is ready for the intent, or return False if the loop over steps is over.

        A spare that waits for a step stays in here until it is needed.
        """
        if self._is_abandoned and intent is not Intent.STEP:
            raise StateLost("this task is a spare, and the tasks that had the state have finished")
        run = self._run
        run.replica.settle(exactly=intent is Intent.STATE_DICT)
        self._has_followers, self._pause = False, None
        while True:
            try:
                if standings := self._exchange_standings(intent):
                    action = decide(standings, run.group.task, run.settings)
                    if (may_go_on := self._carry_out(action, standings)) is not None:
                        return may_go_on
            except (MembershipChanged, RootLost):
                if run.handle.is_restarted_on_loss:
                    raise
                run.close_generation()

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
        is_done = intent is Intent.STEP and trains and run.progress.step >= self.until
        if 0 < self._awaited_evaluations <= len(self.evaluations):
            intent = Intent.START  # the result has come meanwhile, so it only has to catch up
        told = run.exchange(Topic.STANDING, self._standing(Intent.END if is_done else intent))
        if len(told) < run.group.size:
            return None
        standings = {task: Standing.received(fields) for task, fields in told.items()}
        run.progress = newest_progress(standings)
        if any(task in standings for task in run.progress.layout.tasks):
            self._earlier_losses = losses
        return standings

    def _standing(self, intent: Intent) -> Standing:
        run, replica, handle = self._run, self._run.replica, self._run.handle
        generation = run.generation
        is_current = generation is not None and generation.number == run.progress.generation
        paused = time.monotonic() - self._pause[0] if self._pause else 0.0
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
            is_retiring=handle.is_retiring,
            sees_newcomers=self.admits and handle.has_pending_admission,
            has_driver=handle.has_driver,
            has_fixed_ranks=handle.is_restarted_on_loss,
            is_overdue=paused >= handle.settings.policy.timeout,
            host=f"{self._network} {handle.settings.host_label}",
            settings=self._settings,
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
                return True
            case actions.CatchUp():
                return True
            case actions.LeaveLoop(has_caught_up, is_abandoned):
                run.is_behind &= not has_caught_up
                self._is_abandoned = is_abandoned
                return False
            case actions.Wait(has_caught_up):
                run.is_behind &= not has_caught_up
            case actions.Pause(is_overdue):
                self._wait_for_more_tasks(standings, is_overdue)
            case actions.Fail(error):
                raise error
            case actions.Admit():
                self._admit()
            case actions.Release(tasks):
                run.handle.release("Training", only=tasks)
            case actions.RetireAll(has_driver):
                self._retire_all(has_driver)
            case actions.Rebuild(layout, may_go_back):
                RebuildAttempt(run, standings, layout, self._folder, may_go_back).make()
            case actions.Mirror():
                self._mirror_again()
            case actions.Save(is_last):
                self._save(is_last)
            case actions.ShareEvaluations(source, takers):
                results = run.handle.transfer(self.evaluations, source, takers)
                self.evaluations = results if run.group.task in takers else self.evaluations
            case actions.SaveAsAsked(then):
                # It does not count as the step's checkpoint, as the program may change more.
                assert self._save_checkpoint
                if (problem := self._save_checkpoint()) is not None:
                    is_asker = standings[run.group.task].intent == Intent.SAVE
                    self._failure_to_save = problem if is_asker else ""
                    return self._carry_out(then, standings)
            case actions.GatherState(takers, entries, then):
                self._gather_state(standings, takers, entries)
                return self._carry_out(then, standings)
        return None

    def _admit(self) -> None:
        run, regions = self._run, self._run.handle.view.regions
        run.handle.admit("Training")
        if run.handle.view.regions != regions:
            run.close_generation()  # its groups keep the regions that they began with

    def _retire_all(self, has_driver: bool) -> None:
        run = self._run
        self.raise_failure_to_save()
        if not self._save_checkpoint and run.is_main:
            step = run.progress.step
            log.warning(f"the tasks retire at step {step}, and Training has no `checkpoints`")
        if not has_driver:
            raise Retired(run.handle.exit_code)
        run.handle.release("Training")

    def _mirror_again(self) -> None:
        run, replica = self._run, self._run.replica
        with run.noting_loss() as trouble:
            if replica.mirrors:
                run.active().defer_confirmation()
                replica.mirrors.send(live := replica.built()[0].snapshot())
                run.active().confirm()
        if run.vote(trouble=bool(trouble)) is not None and replica.mirrors:
            replica.mirrors.commit(live)
            replica.has_stale_mirror = False

    def _save(self, is_last: bool) -> None:
        run = self._run
        assert self._save_checkpoint
        if (problem := self._save_checkpoint()) is None:
            return
        if is_last:
            self._failure_to_save = problem
        elif problem and run.is_main:
            log.warning(problem)
        has_failed = bool(problem) and not is_last
        run.progress = run.progress._replace(saved=run.progress.step, has_failed_to_save=has_failed)

    def _wait_for_more_tasks(self, standings: Standings, is_overdue: bool) -> None:
        run = self._run
        began, warnings = self._pause = self._pause or (time.monotonic(), WarningSchedule())
        waited = time.monotonic() - began
        problem = (
            f"Training has waited {waited:.0f} s at step {run.progress.step} for "
            f"{run.settings.fewest} tasks, and has only {listing(standings)}"
        )
        if is_overdue:
            raise CollectiveTimeout(problem)
        if warnings.is_due(waited) and run.is_main:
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
