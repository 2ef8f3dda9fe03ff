"""Decides where a rebuild gets the state from: other tasks, a checkpoint, or a fresh start."""

from typing import NamedTuple

from groupcomm.config.names import listing
from groupcomm.errors import ConfigError, StateLost
from groupcomm.torch.training.standing import RunProgress, Standings


class Finding(NamedTuple):
    """What one task has, when the tasks' memory does not hold the state."""

    step: int  # of the newest checkpoint that it has looked at, or -1
    name: str
    folder: str | None  # alike on tasks that share theirs
    loss_of_state: str  # why it has had to give its state up, if it has
    has_begun_resuming: bool  # so its model may hold a part of a checkpoint


class Restart(NamedTuple):
    """The task that has the checkpoint to load, or None for a fresh start, and what to tell."""

    source: str | None
    step: int
    notice: str


def holders_of_shards(standings: Standings, count: int) -> list[list[str]]:
    """Return, for each shard of the committed state, the tasks that have it."""
    are_mirrors_stale = any(each.has_stale_mirror for each in standings.values())
    holders: list[list[str]] = [[] for _ in range(count)]
    for task, standing in standings.items():
        for number in standing.shards[:1] if are_mirrors_stale else standing.shards:
            holders[number].append(task)
    return holders


def choose_restart(
    findings: dict[str, Finding],
    standings: Standings,
    progress: RunProgress,
    *,
    is_sharded: bool,
    may_go_back: bool,
) -> Restart:
    """Return the newest checkpoint or a fresh start, or raise `StateLost` if neither will do."""
    folders = {each.folder for each in findings.values()}
    if is_sharded and len(folders) > 1:
        raise ConfigError("a sharded model's checkpoints need a folder that all tasks share")
    source = max(findings, key=lambda task: findings[task].step)
    newest = findings[source].step
    if newest < 0 and any(each.has_begun_resuming for each in findings.values()):
        raise StateLost(
            "the tasks that had the checkpoint were lost while the run resumed from it: start the "
            "job again where it is"
        )
    notice = ""
    if progress.generation or all(each.is_behind for each in standings.values()):
        problem = max(each.loss_of_state for each in findings.values())
        problem = problem or _explain_loss(standings, progress, is_sharded)
        # Before a sharded model's first checkpoint, a new build is as good as one of step 0.
        oldest = (
            progress.step if not may_go_back else -1 if is_sharded and None not in folders else 0
        )
        if newest < oldest:
            cure = "start the job again to resume from its checkpoint"
            raise StateLost(
                f"the run's state is lost at step {progress.step}, as {problem}: "
                + (cure if newest >= 0 else "there is no checkpoint to go back to")
            )
        goal = f"the checkpoint of step {newest}" if newest >= 0 else "its start"
        origin = f" from step {progress.step}" if progress.generation else ""
        notice = f"{problem}, so the run goes back{origin} to {goal}"
    return Restart(source if newest >= 0 else None, max(newest, 0), notice)


def _explain_loss(standings: Standings, progress: RunProgress, is_sharded: bool) -> str:
    holders = holders_of_shards(standings, progress.layout.shard_size if is_sharded else 0)
    if not (lost := listing(str(number) for number, names in enumerate(holders) if not names)):
        return "every task that had the state is gone"
    if any(each.has_stale_mirror for each in standings.values()):
        return f"shard {lost} was lost after a change outside `with step`, which no mirror had yet"
    return f"every copy of shard {lost} of {len(holders)} was lost"
