"""Decides, before each step, whether the tasks must first admit a newcomer, rebuild or save.

`decide` does no I/O. Every member calls it with the same standings, carries out the action, and
exchanges standings again, until it may proceed. So a loss during an action needs no rule of its
own: the next standings show what is still to be done.

The *leaders* are the members whose programs say what comes next. The others are newcomers that are
behind, and *followers*, which wait inside `steps()`: spares, and tasks that have lost their state.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from groupcomm.errors import BadBatch, CollectiveMismatch, ConfigError, StateDiverged
from groupcomm.torch.training.layout import Layout, lay_out
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import (
    Fate,
    Intent,
    LastSave,
    Proof,
    RunProgress,
    Standing,
    Standings,
    WriteQueue,
)


@dataclass
class Proceed:
    """Go on with the program. `has_followers` says that spares are left waiting meanwhile."""

    has_followers: bool = False


@dataclass
class CatchUp:
    """This newcomer goes on with its program, and the members wait until it has reached theirs."""


@dataclass
class LeaveLoop:
    """The loop over steps is over. With `is_abandoned`, only spares are left of the job."""

    has_caught_up: bool = False
    is_abandoned: bool = False


@dataclass
class Wait:
    """Exchange standings again. With `has_caught_up`, a newcomer has become a spare."""

    has_caught_up: bool = False


@dataclass
class Pause:
    """There are too few tasks. Wait a moment, or with `is_overdue` give up."""

    is_overdue: bool


@dataclass
class Fail:
    """Raise the error, which takes this task out of the job."""

    error: Exception


@dataclass
class Stop:
    """All that could be saved has been. Every task raises the error of this name."""

    error: str
    message: str


@dataclass
class Admit:
    """Let the newcomers in."""


@dataclass
class Release:
    """Let these tasks retire. Any whose notice has come since must first hand its shard over."""

    tasks: list[str]


@dataclass
class Dismiss:
    """These tasks are at fault, and raise their errors. The others have all their state."""

    tasks: list[str]


@dataclass
class Compare:
    """Compare the state that should be alike."""


@dataclass
class RetireAll:
    """End the job. Without a driver to release them, the tasks leave by themselves."""

    has_driver: bool


@dataclass
class Rebuild:
    """Make process groups for the layout, and bring its tasks the state.

    `may_go_back` allows a checkpoint of an earlier step, should the state be lost. Steps since
    the last snapshot are lost in any case, and the run stops for that unless it `may_replay` them.
    """

    layout: Layout
    may_go_back: bool
    may_replay: bool


@dataclass
class Mirror:
    """Take a snapshot between steps, as the mirrors lack the present state and must have it."""


@dataclass
class Save:
    """Write a checkpoint. If it `is_last` in the job or the loop, a failure is an error."""

    is_last: bool


@dataclass
class StartSave:
    """Begin a checkpoint, which is written in the background."""


@dataclass
class FinishSaves:
    """Wait for the checkpoints that were begun, and learn how they went."""


@dataclass
class SaveAsAsked:
    """Write the checkpoint that the program asks for, and `then` go on."""

    then: "Action"


@dataclass
class ShareEvaluations:
    """Give newcomers the results that their programs will ask for on the way."""

    source: str
    takers: list[str]


@dataclass
class GatherState:
    """Give the takers the whole state of these entries, or else of all, and `then` go on."""

    takers: list[str]
    entries: tuple[str, ...]
    then: "Action"


_OwnAction = Proceed | CatchUp | LeaveLoop | Wait | Pause | Fail | Stop
_Change = (
    Admit | Release | Dismiss | RetireAll | Rebuild | Save | StartSave
)  # each needs a snapshot
_Other = Mirror | Compare | FinishSaves | ShareEvaluations | GatherState | SaveAsAsked
Action = _OwnAction | _Change | _Other


class _Plan(NamedTuple):
    """What the job as a whole is about to do."""

    intent: Intent
    until: int
    stop: tuple[str, ...]

    @property
    def is_between_steps(self) -> bool:
        return self.intent in (Intent.STEP, Intent.END)


def decide(standings: Standings, me: str, settings: TrainingSettings) -> Action:
    """Return what this task does next. Actions that need all members are alike on all."""
    if action := _check_settings(standings, me):
        return action
    progress = newest_progress(standings)
    followers = _followers(standings, progress)
    leaders = [t for t, each in standings.items() if not each.is_behind and t not in followers]
    if action := _check_intents(standings, leaders) or _check_abandonment(standings, progress):
        return action
    plan = _find_plan(standings, leaders, followers, progress)
    if action := _inform_newcomers(standings) or _leave_other_loops(standings, me, plan):
        return action
    candidates = [task for task in standings if plan.is_between_steps or task not in followers]
    action = _admit(standings, plan) or _maintain(standings, candidates, plan, settings)
    if _needs_comparison(standings, plan, action):
        return Compare()
    if _needs_snapshot(standings, plan, action):
        return Mirror()
    if action or plan.stop:
        return action or Stop(*plan.stop)
    action = _go_on(standings, me, plan, settings)
    return SaveAsAsked(action) if plan.intent is Intent.SAVE else _gather_first(standings, action)


def newest_progress(standings: Standings) -> RunProgress:
    """Return the run's progress. A newcomer's counts only if there are none but newcomers."""
    # A later generation may be at an earlier step, as after going back to a checkpoint.
    newest = max(
        standings.values(), key=lambda s: (not s.is_behind, s.progress.generation, s.progress)
    )
    return newest.progress


def check_alike(
    standings: Standings,
    me: str,
    values: Mapping[str, object],
    explain: Callable[[str, str], Exception],
) -> Fail | Wait | None:
    """Return an action if any task's value differs from the first member's.

    A newcomer with another value fails, and founders who disagree all do. `explain` gives the
    error for that member and a task that differs.
    """
    first = min(values, key=lambda task: standings[task].is_behind)
    mismatched = [task for task, value in values.items() if value != values[first]]
    if me in mismatched or not all(standings[task].is_behind for task in mismatched):
        return Fail(explain(first, me if me in mismatched else mismatched[0]))
    return Wait() if mismatched else None


def _followers(standings: Standings, progress: RunProgress) -> list[str]:
    return [
        task
        for task, each in standings.items()
        if each.intent == Intent.STEP
        and not each.is_behind
        and not (task in progress.layout.tasks and each.has_state)
    ]


def _check_settings(standings: Standings, me: str) -> Action | None:
    settings = {task: each.settings for task, each in standings.items()}

    def explain(*tasks: str) -> CollectiveMismatch:
        cases = "; ".join(f"{task} has {settings[task]}" for task in tasks)
        calls = {task: settings[task] for task in tasks}
        return CollectiveMismatch(f"the tasks' Trainings differ: {cases}", calls)

    def explain_platforms(first: str, other: str) -> CollectiveMismatch:
        return CollectiveMismatch(
            f"an exact run needs one kind of device and one torch, but {first} has "
            f"{platforms[first]}, and {other} has {platforms[other]}: start it on a machine like "
            "the others, with the same OMP_NUM_THREADS",
            platforms,
        )

    platforms = {task: each.platform for task, each in standings.items()}
    action = check_alike(standings, me, settings, explain)
    return action or check_alike(standings, me, platforms, explain_platforms)


def _check_intents(standings: Standings, leaders: list[str]) -> Action | None:
    plans = {task: _describe_call(standings[task]) for task in leaders}
    examples = {plan: task for task, plan in plans.items()}
    if len(examples) <= 1:
        return None
    cases = "; ".join(f"{task} is at {plan}" for plan, task in examples.items())
    problem = f"all of a Training's tasks must make the same calls, but {cases}"
    return Fail(CollectiveMismatch(problem, plans))


def _describe_call(standing: Standing) -> str:
    if standing.intent == Intent.STATE_DICT:
        arguments = [*map(repr, standing.entries), *["main_only=True"] * standing.main_only]
        return f"state_dict({', '.join(arguments)})"
    return standing.intent + f" of steps({standing.until})" * (standing.intent == Intent.STEP)


def _check_abandonment(standings: Standings, progress: RunProgress) -> Action | None:
    """If the tasks that train are all gone, spares take over only if those were lost."""
    fates = {standings[task].fate_of_layout for task in _followers(standings, progress)}
    if not fates or Fate.LOST in fates or any(task in standings for task in progress.layout.tasks):
        return None
    # Standings that were made before those tasks went cannot say how they went.
    return Wait() if Fate.PRESENT in fates else LeaveLoop(is_abandoned=True)


def _find_plan(
    standings: Standings, leaders: list[str], followers: list[str], progress: RunProgress
) -> _Plan:
    stop = max(each.stop for each in standings.values())
    if not stop and progress.trial.verdict and _is_at_trial(standings, progress):
        stop = (
            (StateDiverged if progress.trial.dispute else BadBatch).__name__,
            progress.trial.verdict,
        )
    if leaders:
        return _Plan(Intent(standings[leaders[0]].intent), standings[leaders[0]].until, stop)
    looping = (task for task, each in standings.items() if each.intent == Intent.STEP)
    until = next((standings[task].until for task in (*followers, *looping)), -1)
    return _Plan(Intent.END if 0 <= until <= progress.step else Intent.STEP, until, stop)


def _is_at_trial(standings: Standings, progress: RunProgress) -> bool:
    """A sharded run may first have to replay the steps before the one that has failed."""
    is_undone = progress.lacks_snapshot and not _is_ready(standings, progress.layout)
    return progress.step >= progress.trial.step and not is_undone


def _inform_newcomers(standings: Standings) -> Action | None:
    source = max(standings, key=lambda task: standings[task].evaluations)
    most = standings[source].evaluations
    takers = [task for task, each in standings.items() if each.evaluations < most]
    return ShareEvaluations(source, takers) if takers else None


def _leave_other_loops(standings: Standings, me: str, plan: _Plan) -> Action | None:
    """A task may be in a loop that the leaders have left, as with `break`."""
    elsewhere = [
        task
        for task, each in standings.items()
        if each.intent == Intent.STEP and each.until != plan.until
    ]
    return None if not elsewhere else LeaveLoop() if me in elsewhere else Wait()


def _may_change_members(standings: Standings, plan: _Plan) -> bool:
    has_driver = all(each.has_driver for each in standings.values())
    return plan.intent is Intent.STEP and has_driver and not plan.stop


def _may_replay(standings: Standings, plan: _Plan) -> bool:
    """Only the loop that has made the steps can make them again, and only from its top."""
    step = newest_progress(standings).step
    has_records = any(each.shards and each.replay_reach >= step for each in standings.values())
    return plan.intent is Intent.STEP and has_records and not plan.stop


def _needs_comparison(standings: Standings, plan: _Plan, action: Action | None) -> bool:
    """The state is compared when a task asks for that, and before it is saved, sent or returned."""
    holders = [each for each in standings.values() if each.has_state]
    if not holders or any(each.is_compared or not each.can_compare for each in holders):
        return False
    if isinstance(action, Rebuild) and not all(standings[t].has_state for t in action.layout.tasks):
        return True
    is_used = plan.intent in (Intent.END, Intent.STATE_DICT, Intent.SAVE, Intent.CHECKPOINT)
    is_due = any(each.wants_comparison for each in holders)
    return is_used or is_due or isinstance(action, Save | StartSave)


def _needs_snapshot(standings: Standings, plan: _Plan, action: Action | None) -> bool:
    progress = newest_progress(standings)
    if not (progress.lacks_snapshot and _is_ready(standings, progress.layout)):
        return False
    return isinstance(action, _Change) or not _may_replay(standings, plan)


def _admit(standings: Standings, plan: _Plan) -> Action | None:
    are_waiting = any(each.sees_newcomers for each in standings.values())
    return Admit() if are_waiting and _may_change_members(standings, plan) else None


def _maintain(
    standings: Standings, candidates: list[str], plan: _Plan, settings: TrainingSettings
) -> Action | None:
    """Return the most urgent of: a new layout, fresh mirrors, a checkpoint, and retirements."""
    progress = newest_progress(standings)
    retiring = [task for task, each in standings.items() if each.is_retiring]
    is_ending = plan.intent is Intent.STEP and _ends_the_job(standings, retiring)
    # One notice is often the first of many, and the last tasks may have no room for the shards.
    is_urgent = is_ending or _are_too_few(standings, settings)
    is_urgent |= bool(retiring) and progress.is_sharded
    faulty = [] if plan.stop else _list_faulty(standings, progress)
    is_last = is_ending or plan.intent is Intent.END or bool(plan.stop)
    is_last |= set(faulty).issuperset(candidates)
    is_in_danger = progress.trial.needs_checkpoint([t for t in standings if standings[t].has_state])
    is_urgent |= is_in_danger and _is_at_trial(standings, progress)
    may_save = plan.is_between_steps or plan.intent is Intent.REPEAT or is_last
    is_unsaved = may_save and _is_unsaved(progress, settings, is_last)
    may_leave = _may_change_members(standings, plan) and not (is_urgent and is_unsaved)
    leaving = retiring if may_leave and not is_ending else []
    staying = [task for task in candidates if task not in leaving]
    sound = [task for task in staying if task not in faulty] or staying
    layout = _choose_layout(standings, _pass_over_failed(standings, sound, plan), plan, settings)
    if layout != progress.layout or not _is_ready(standings, layout):
        may_go_back = plan.is_between_steps or plan.intent is Intent.START
        return Rebuild(layout, may_go_back, _may_replay(standings, plan))
    if any(each.has_stale_mirror for each in standings.values()):
        return Mirror()
    if leaving:  # first, since one that never got the state must not be a checkpoint's writer
        return Release(leaving)
    if faulty and sound != staying:
        return Dismiss(faulty)
    is_now = is_unsaved and (is_urgent or is_last)
    is_due = is_unsaved and _is_due(standings, progress, settings)
    backlog = max(each.backlog for each in standings.values())
    must_wait = is_now or plan.intent is Intent.SAVE or (is_due and backlog == WriteQueue.FULL)
    if progress.last_save == LastSave.UNDER_WAY and (must_wait or not backlog):
        return FinishSaves()
    if is_now or (is_due and backlog != WriteQueue.TOO_SLOW):
        return Save(is_last) if is_now else StartSave()
    if faulty:
        return Dismiss(faulty)
    return RetireAll(_may_change_members(standings, plan)) if is_ending and not plan.stop else None


def _are_too_few(standings: Standings, settings: TrainingSettings) -> bool:
    return len(standings) < max(settings.fewest, *(each.fewest for each in standings.values()))


def _list_faulty(standings: Standings, progress: RunProgress) -> list[str]:
    """A replacement has the name of the task that was at fault, but has yet to prove itself."""
    return [
        task
        for task, each in standings.items()
        if each.is_turned_away or (task in progress.trial.at_fault and each.proof == Proof.GIVEN)
    ]


def _pass_over_failed(standings: Standings, tasks: list[str], plan: _Plan) -> list[str]:
    """In a sharded model all tasks make passes, so one that has failed waits as a spare."""
    progress = newest_progress(standings)
    if not (progress.is_sharded and plan.intent is Intent.STEP):
        return tasks
    others = [task for task in tasks if task not in progress.trial.failed_tasks]
    return others if any(standings[task].proof == Proof.GIVEN for task in others) else tasks


def _ends_the_job(standings: Standings, retiring: list[str]) -> bool:
    return len(retiring) == len(standings) or any(standings[t].has_fixed_ranks for t in retiring)


def _is_unsaved(progress: RunProgress, settings: TrainingSettings, is_last: bool) -> bool:
    """A checkpoint that has failed is tried again at the same step only as the last."""
    is_over = progress.last_save in (LastSave.DONE, LastSave.FAILED_AS_LAST) or (
        progress.last_save == LastSave.FAILED and not is_last
    )
    is_saved = progress.step <= progress.saved and is_over
    return settings.checkpoint_every is not None and not is_saved


def _is_due(standings: Standings, progress: RunProgress, settings: TrainingSettings) -> bool:
    """A task may have left because its state was bad, so what it saved must not stay the newest."""
    every = settings.checkpoint_every or 1
    uncompared = max(each.uncompared_save for each in standings.values())
    is_owed = max(progress.saved, 1) <= uncompared < progress.step
    is_owed |= progress.last_save == LastSave.CUT_SHORT
    return is_owed or progress.step // every > progress.saved // every


def _choose_layout(
    standings: Standings, staying: list[str], plan: _Plan, settings: TrainingSettings
) -> Layout:
    """Tasks that train already come first, so that spares stay spares."""
    training = newest_progress(standings).layout.tasks
    ordered = sorted(staying, key=lambda task: task not in training)
    hosts = {task: each.host for task, each in standings.items()}
    # A task whose program is in the body of its loop cannot become a spare.
    is_in_body = plan.until >= 0 and not plan.is_between_steps
    leaves_spares = bool(settings.shard_size and len(staying) % settings.shard_size)
    return lay_out(ordered, hosts, None if is_in_body and leaves_spares else settings.shard_size)


def _is_ready(standings: Standings, layout: Layout) -> bool:
    found = (standings.get(task) for task in layout.tasks)
    return all(each and each.has_groups and each.has_state for each in found)


def _gather_first(standings: Standings, then: Action) -> Action:
    """Newcomers that are behind may be at other calls of `state_dict` than each other."""
    asking = {task: each for task, each in standings.items() if each.intent == Intent.STATE_DICT}
    main = newest_progress(standings).layout.tasks[0]
    takers = [t for t, s in asking.items() if not s.main_only or (t == main and not s.is_behind)]
    if not takers:
        return then
    named = [asking[task].entries for task in takers]
    return GatherState(takers, tuple(sorted(set().union(*named))) if all(named) else (), then)


def _bring_newcomers_on(standings: Standings, me: str) -> Action | None:
    """The members wait while a newcomer's program runs up to their loop."""
    early = {t: s.intent for t, s in standings.items() if s.is_behind and s.intent != Intent.STEP}
    if moving := [task for task, intent in early.items() if intent != Intent.EVALUATE]:
        return CatchUp() if me in moving else Wait()
    if len(early) == len(standings):  # only newcomers are left, so they go on as a resumed run does
        return Proceed()
    if me in early:
        return Fail(ConfigError("this newcomer calls evaluate() where the other tasks did not"))
    return Wait() if early else None


def _go_on(standings: Standings, me: str, plan: _Plan, settings: TrainingSettings) -> Action:
    """Nothing is amiss with the job. Return whether this task's program may go on."""
    training = newest_progress(standings).layout.tasks
    if action := _bring_newcomers_on(standings, me):
        return action
    if plan.intent is Intent.STEP and _are_too_few(standings, settings):
        return Pause(any(each.is_overdue for each in standings.values()))
    if plan.intent is Intent.END:
        return LeaveLoop(has_caught_up=True)
    if standings[me].intent == Intent.STEP and me not in training:
        return Wait(has_caught_up=True)
    return Proceed(has_followers=plan.until >= 0 and len(standings) > len(training))
