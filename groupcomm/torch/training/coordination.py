"""Brings the job's tasks to one mind before each thing that they do together.

They compare their standings, and deal with the first thing that is amiss: newcomers wait, the
layout no longer fits, a checkpoint is due, or a task retires. Then they compare again. So a loss at
any point needs no care of its own.
"""

import dataclasses
import time
from typing import Any

from groupcomm.config.names import listing
from groupcomm.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    MembershipChanged,
    Retired,
    RootLost,
    StateLost,
)
from groupcomm.log import log
from groupcomm.torch.backend.sidecars import network_name
from groupcomm.torch.devices import await_device
from groupcomm.torch.training import shards
from groupcomm.torch.training.layout import lay_out
from groupcomm.torch.training.rebuilding import Folder, Rebuild, share_skeleton
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.standing import (
    Intent,
    Standing,
    Standings,
    holders_of_shards,
    turn_away_misfits,
)
from groupcomm.torch.training.tensors import map_tensors

_PAUSE_SECONDS = 0.05
_AGAIN = object()


class Coordinator:
    """Runs on every member. `until` is the end of the loop over steps that this task is in."""

    def __init__(self, run: Run, folder: Folder | None) -> None:
        self._run, self._folder = run, folder
        self._saves, self._admits = folder is not None, True
        self.until = -1
        self.evaluations: list[Any] = []  # those between loops, for a newcomer's program to get too
        self._settings = repr(dataclasses.asdict(run.settings))
        self._network = network_name()
        self._paused_at = self._next_warning = 0.0
        self._known_losses = 0
        self._is_over = self._has_followers = False

    def meet(self, intent: Intent) -> Any:
        """Return once all is ready for the intent.

        In a loop, this gives `STEP` if there is a step to make, or else None. A spare stays in here
        until it is needed or the loop is over. For `STATE_DICT`, it gives the state.
        """
        if self._is_over and intent is not Intent.STEP:
            raise StateLost("this task is a spare, and the tasks that had the state have finished")
        self._run.replica.settle(exactly=intent is Intent.STATE_DICT)
        self._has_followers = False
        self._paused_at = 0.0
        while True:
            try:
                if (outcome := self._compare(intent)) is not _AGAIN:
                    return outcome
            except (MembershipChanged, RootLost):
                if self._has_fixed_ranks:
                    raise
                self._run.close_generation()

    def before_own_collective(self, name: str) -> bool:
        """The program calls the job's group outside a loop. Return whether to skip the call."""
        run = self._run
        # After a `break`, the spares have yet to hear that the loop is over.
        if self._has_followers:
            self._has_followers = False
            run.gather(self._standing(Intent.END))
        if run.is_behind and name != "barrier":
            raise ConfigError(
                f"this newcomer calls {name} before it has reached the step that the other tasks "
                "are at: make such calls inside `with step`, or after the last loop"
            )
        return run.is_behind

    @property
    def _has_fixed_ranks(self) -> bool:
        return self._run.job.handle.is_restarted_on_loss

    def _standing(self, intent: Intent) -> Standing:
        run, replica = self._run, self._run.replica
        handle, generation, kept = run.job.handle, run.generation, replica.shards
        is_current = generation is not None and generation.number == run.progress.generation
        waited = time.monotonic() - self._paused_at if self._paused_at else 0.0
        return Standing(
            str(intent),
            self.until,
            run.is_behind,
            run.progress,
            is_current and not run.active().is_broken(),
            replica.has_state,
            (kept.index, *kept.held.keys() - {kept.index}) if kept else (),
            replica.has_stale_mirror,
            handle.is_retiring,
            handle.has_pending_admission,
            handle.has_driver,
            waited >= handle.settings.policy.timeout,
            f"{self._network} {handle.settings.host_label}",
            self._settings,
        )

    def _compare(self, own: Intent) -> Any:
        run, me = self._run, self._run.group.task
        # A spare cannot tell when the others' programs have come to the end of the loop.
        trains = me in run.progress.layout.tasks and not run.is_behind
        is_done = own is Intent.STEP and trains and run.progress.step >= self.until
        told = run.gather(self._standing(Intent.END if is_done else own))
        if any(len(fields) != len(Standing._fields) for fields in told.values()):
            return _AGAIN  # this is a spare, and the others are voting on their work
        standings = {task: Standing.received(fields) for task, fields in told.items()}
        if self._turn_away_misfits(standings):
            return _AGAIN
        elders = [each.progress for each in standings.values() if not each.is_behind]
        run.progress = max(elders or [each.progress for each in standings.values()])
        looping = {task: each for task, each in standings.items() if each.intent == Intent.STEP}
        spares = (task for task in looping if task not in run.progress.layout.tasks)
        followers = [task for task in spares if not looping[task].is_behind]
        leaders = {t: s for t, s in standings.items() if not s.is_behind and t not in followers}
        if leaders:
            intent, until = _agreed_intent(leaders)
            self._known_losses = len(run.job.handle.lost)
        elif followers and self._have_leaders_finished():
            return None
        else:
            until = next((standings[task].until for task in (*followers, *looping)), -1)
            intent = Intent.END if 0 <= until <= run.progress.step else Intent.STEP
        behind = [task for task, each in standings.items() if each.is_behind]
        if behind:
            self._share_evaluations(standings, behind)
        if elsewhere := [task for task, each in looping.items() if each.until != until]:
            return None if me in elsewhere else _AGAIN
        is_between_steps = intent in (Intent.STEP, Intent.END)
        candidates = [task for task in standings if is_between_steps or task not in followers]
        if self._prepare(
            intent, standings, candidates, in_body=until >= 0 and not is_between_steps
        ):
            return _AGAIN
        asking = [task for task, each in standings.items() if each.intent == Intent.STATE_DICT]
        state = self._gather_state(standings, asking) if asking else None
        if waiting := [task for task in behind if task not in looping]:
            return state if me in waiting else _AGAIN
        if intent is Intent.STEP and self._pause(standings):
            return _AGAIN
        run.is_behind = False
        if intent is Intent.END:
            return None
        if own is Intent.STEP and me not in run.progress.layout.tasks:
            return _AGAIN
        self._has_followers = until >= 0 and len(standings) > len(run.progress.layout.tasks)
        return state if own is Intent.STATE_DICT else intent

    def _turn_away_misfits(self, standings: Standings) -> bool:
        settings = {task: each.settings for task, each in standings.items()}

        def explain(*tasks: str) -> CollectiveMismatch:
            cases = "; ".join(f"{task} has {settings[task]}" for task in tasks)
            calls = {task: settings[task] for task in tasks}
            return CollectiveMismatch(f"the tasks' Trainings differ: {cases}", calls)

        return turn_away_misfits(standings, self._run.group.task, settings, explain)

    def _have_leaders_finished(self) -> bool:
        """Only spares are left. Unless the others were lost, they have ended the run."""
        run = self._run
        lost = run.group.allreduce(len(run.job.handle.lost) > self._known_losses, "or")
        self._is_over = not lost
        return self._is_over

    def _prepare(
        self, intent: Intent, standings: Standings, candidates: list[str], *, in_body: bool
    ) -> bool:
        """Deal with the first thing that is amiss, and return whether there was one."""
        run, progress, everyone = self._run, self._run.progress, standings.values()
        may_change = intent is Intent.STEP and all(each.has_driver for each in everyone)
        if may_change and self._admits and any(each.sees_newcomers for each in everyone):
            regions = run.job.handle.view.regions
            run.job.handle.admit("Training")
            if run.job.handle.view.regions != regions:
                run.close_generation()  # its groups keep the regions that they began with
            return True
        retiring = [task for task, each in standings.items() if each.is_retiring]
        ends = (
            intent is Intent.STEP
            and bool(retiring)
            and (len(retiring) == len(standings) or self._has_fixed_ranks)
        )
        is_unsaved = self._saves and progress.step > progress.saved
        # One notice is often the first of many, and the last tasks may have no room for the shards.
        is_urgent = ends or self._is_short(standings) or (bool(retiring) and progress.is_sharded)
        leaving = retiring if may_change and not ends and not (is_urgent and is_unsaved) else []
        hosts = {task: each.host for task, each in standings.items()}
        staying = [task for task in candidates if task not in leaving]
        staying.sort(key=lambda task: task not in progress.layout.tasks)
        shard_size = run.settings.shard_size
        # A task whose program is in the body of its loop cannot become a spare.
        fits = not (in_body and shard_size and len(staying) % shard_size)
        layout = lay_out(staying, hosts, shard_size if fits else None)
        is_sound = all(standings[t].has_groups and standings[t].has_state for t in layout.tasks)
        if layout != progress.layout or not is_sound:
            may_go_back = intent in (Intent.START, Intent.STEP, Intent.END)
            Rebuild(run, standings, layout, self._folder, may_go_back=may_go_back).attempt()
        elif any(each.has_stale_mirror for each in everyone):
            self._mirror_again()
        elif (
            is_unsaved
            and intent in (Intent.STEP, Intent.END)
            and (is_urgent or self._is_due(intent))
        ):
            self._save(must=ends)
        elif ends:
            self._end_all(has_driver=may_change)
        elif leaving:
            run.job.handle.release("Training", keep_last=True)
        else:
            return False
        return True

    def _is_due(self, intent: Intent) -> bool:
        progress, every = self._run.progress, self._run.settings.checkpoint_every or 1
        return intent is Intent.END or progress.step // every > progress.saved // every

    def _mirror_again(self) -> None:
        run, replica = self._run, self._run.replica
        with run.noting_loss() as trouble:
            if replica.shards:
                capture = shards.Capture(replica.built()[0])
                replica.shards.send_to_mirrors(capture)
                run.active().confirm()
        if run.vote(trouble=bool(trouble)) is not None and replica.shards:
            replica.shards.commit(capture)
            replica.has_stale_mirror = False

    def _save(self, *, must: bool) -> None:
        run, folder, step = self._run, self._folder, self._run.progress.step
        state, problem = run.replica.state, ""
        assert folder
        if state:
            state.step, state.notes = step, (run.settings.order, run.progress.weight_unit)
        if run.progress.is_sharded:
            with run.noting_loss() as trouble:
                problem = folder.sharded.save(step, state, run.active()) if state else ""
            if (problems := run.vote(problem, trouble=bool(trouble))) is None:
                return
            problem = max(problems.values())
        elif not all(run.gather(run.replica.has_state).values()):
            run.job.handle.release("Training", keep_last=True)
            return  # a newcomer that retires before it has got the state must not be the writer
        else:
            problem = folder.whole.save_together(run.group, step, run.replica.built()[0].state_dict)
        if problem and must:
            raise ConfigError(problem)
        if problem and run.is_main:
            log.warning(problem)
        run.progress = run.progress._replace(saved=step)

    def _end_all(self, *, has_driver: bool) -> None:
        run = self._run
        if not self._saves and run.is_main:
            step = run.progress.step
            log.warning(f"the tasks retire at step {step}, and Training has no `checkpoints`")
        if not has_driver:
            raise Retired(run.job.handle.exit_code)
        run.job.handle.release("Training", keep_last=False)

    def _is_short(self, standings: Standings) -> bool:
        return len(standings) < self._floor

    @property
    def _floor(self) -> int:
        return max(self._run.settings.min_tasks or 1, self._run.settings.shard_size or 1)

    def _pause(self, standings: Standings) -> bool:
        """With too few tasks, wait a moment. Notices and losses are still seen to meanwhile."""
        if not self._is_short(standings):
            return False
        if not self._paused_at:
            self._paused_at, self._next_warning = time.monotonic(), 5.0
        waited = time.monotonic() - self._paused_at
        problem = (
            f"Training has waited {waited:.0f} s at step {self._run.progress.step} for "
            f"{self._floor} tasks, and has only {listing(standings)}"
        )
        if any(each.is_overdue for each in standings.values()):
            raise CollectiveTimeout(problem)
        if waited >= self._next_warning and self._run.is_main:
            self._next_warning *= 2
            log.warning(problem)
        time.sleep(_PAUSE_SECONDS)
        return True

    def _share_evaluations(self, standings: Standings, takers: list[str]) -> None:
        run = self._run
        if source := next((task for task in standings if task not in takers), None):
            received = run.job.handle.transfer(self.evaluations, source, takers)
            self.evaluations = received if run.group.task in takers else self.evaluations

    def _gather_state(self, standings: Standings, asking: list[str]) -> Any:
        run, kept = self._run, self._run.replica.shards
        wanted = run.group.task in asking
        await_device(run.device, run.job.handle.settings.policy.timeout)
        holders = [task for task, each in standings.items() if each.has_state]
        if not run.progress.is_sharded:
            whole = run.replica.built()[0].collect()["state"] if wanted else None
            return map_tensors(whole, lambda tensor, _: tensor.detach().to("cpu", copy=True))
        skeleton = share_skeleton(run, holders, tuple(standings))
        assert skeleton
        sources = holders_of_shards(standings, run.progress.layout.shard_size)
        entries = shards.entries_of(skeleton)
        wholes = shards.gather(run.group, kept.held if kept else {}, sources, entries, keep=wanted)
        if not wanted:
            return None
        on_host = map_tensors(skeleton["state"], lambda tensor, _: tensor.cpu())
        return shards.fill_in(on_host, wholes.__getitem__, lambda tensor: tensor)


def _agreed_intent(leaders: Standings) -> tuple[Intent, int]:
    plans = {
        task: each.intent + f" of steps({each.until})" * (each.intent == Intent.STEP)
        for task, each in leaders.items()
    }
    if len(set(plans.values())) > 1:
        cases = "; ".join(
            f"{task} is at {plan}" for plan, task in {v: k for k, v in plans.items()}.items()
        )
        raise CollectiveMismatch(
            f"all of a Training's tasks must make the same calls, but {cases}", plans
        )
    first = next(iter(leaders.values()))
    return Intent(first.intent), first.until
