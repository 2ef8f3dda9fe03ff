"""Seeded schedules of faults keep `Training`'s promises, and a broken rule does not pass."""

import pytest
from greenlet import getcurrent

from groupcomm.torch.training import coordination, decision, rebuilding, recovery
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.run import Run, Topic
from groupcomm.torch.training.saving import Saver
from groupcomm.torch.training.standing import Fate
from groupcomm.torch.training.step import Step
from tests.simulation.training import world
from tests.simulation.training.job import Broken, SimulatedJob
from tests.simulation.training.state import SimulatedState
from tests.simulation.training.world import PLACES, check, simulated

SEEDS = range(800)
RARE_SEEDS = (
    5980,  # kills a task that waits for its checkpoint to be written
    9314,  # releases one task before a replay
    41867,  # releases all of them before a replay
    17655,  # replaces a task that has failed, before its step is made
    55984,  # evicts a newcomer that was turned away, which then comes back
    59251,  # loses both copies of a shard to a crash
)
FOUNDERS = [f"w{number}" for number in range(5)]


@pytest.fixture(autouse=True)
def simulation():
    with simulated():
        yield


def test_every_schedule_ends_with_one_state_and_each_step_once():
    outcomes, struck = set(), set()
    for seed in (*SEEDS, *RARE_SEEDS):
        run = check(seed)
        outcomes |= {process.outcome for process in run.processes}
        outcomes |= {f"newcomer {p.outcome}" for p in run.processes if p.name[0] == "n"}
        struck |= run.struck
    assert outcomes >= {"finished", "killed", "Retired", "StateLost", "CollectiveTimeout"}
    assert "newcomer finished" in outcomes
    assert struck >= {("kill", place) for place in PLACES}


def test_a_seed_replays_exactly(capsys):
    traces = []
    for _ in range(2):
        for seed in range(10):
            check(seed, trace=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1] and "fault" in traces[0]


def no_checkpoint_before_the_last_tasks_retire(patch):
    patch(decision, "_is_unsaved", lambda *_: False)


def no_periodic_checkpoint(patch):
    patch(decision, "_is_due", lambda *_: False)


def a_failed_step_costs_the_state_after_two_losses(patch):
    settle = Replica.settle

    def forgetful(replica, *arguments, **keywords):
        if replica.is_spoilt and getcurrent().world.losses > 1:
            replica.forget()
        return settle(replica, *arguments, **keywords)

    patch(Replica, "settle", forgetful)


def release_before_the_handover(patch):
    choose = decision._choose_layout
    patch(decision, "_choose_layout", lambda everyone, _, *rest: choose(everyone, everyone, *rest))


def broken_groups_count_as_ready(patch):
    patch(decision, "_is_ready", lambda *_: True)


def a_spares_progress_counts(patch):
    def oldest(standings):
        return min((each.is_behind, each.progress) for each in standings.values())[1]

    patch(decision, "newest_progress", oldest)
    patch(coordination, "newest_progress", oldest)


def spares_take_a_loss_for_the_end(patch):
    patch(coordination.RunCoordinator, "_fate_of_layout", lambda _: Fate.FINISHED)


def retiring_members_take_newcomers_for_the_end(patch):
    def check_abandonment(standings, progress):
        followers = decision._followers(standings, progress)
        if followers and all(each.is_behind or t in followers for t, each in standings.items()):
            is_lost = Fate.LOST in {standings[task].fate_of_layout for task in followers}
            newcomers = any(task in standings for task in progress.layout.tasks)
            return decision.LeaveLoop(is_abandoned=True) if newcomers and not is_lost else None
        return None

    patch(decision, "_check_abandonment", check_abandonment)


def a_release_takes_every_retiring_task(patch):
    release = SimulatedJob._release
    patch(world, "FAULTS", ["retire", "retire all"])  # others would seldom give the right order
    patch(SimulatedJob, "_release", lambda job, only: release(job, only and (*FOUNDERS, *only)))


def stale_mirrors_count(patch):
    def holders(standings, count):
        fresh = {task: each._replace(has_stale_mirror=False) for task, each in standings.items()}
        return recovery.holders_of_shards(fresh, count)

    patch(rebuilding, "holders_of_shards", holders)


def no_mirrors(patch):
    patch(rebuilding, "assign_mirrors", lambda *_: {})


def a_vote_passes_over_the_lost(patch):
    exchange = Run.exchange

    def lenient(run, topic, own):
        told = exchange(run, topic, own)
        return dict.fromkeys(run.progress.layout.tasks, own) | told if topic is Topic.VOTE else told

    patch(Run, "exchange", lenient)


def a_failed_step_is_not_undone(patch):
    settle = Replica.settle

    def forgetful(replica, *arguments, **keywords):
        replica.is_spoilt &= not replica.rollback
        return settle(replica, *arguments, **keywords)

    patch(Replica, "settle", forgetful)


def a_fresh_start_overwrites_the_first_values(patch):
    replicate = Replica.replicate
    patch(Replica, "replicate", lambda *arguments: replicate(*arguments[:-1], True))


def a_replay_keeps_its_own_small_state(patch):
    restore = SimulatedState.restore
    patch(SimulatedState, "restore", lambda *a, left_out=None, **k: left_out or restore(*a, **k))


def a_replayed_step_commits(patch):
    patch(Step, "committed", property(lambda step: step._transaction.stands))


def no_snapshot_before_a_change_of_tasks(patch):
    needs = decision._needs_snapshot
    patch(decision, "_needs_snapshot", lambda standings, plan, _: needs(standings, plan, None))


def a_replay_starts_inside_the_loops_body(patch):
    patch(decision, "_may_replay", lambda *_: True)


def newcomers_get_no_records(patch):
    patch(Replica, "share_records", lambda replica, *_: replica.replay.records)


def a_checkpoint_that_was_cut_short_counts(patch):
    patch(Saver, "_find_gap", lambda *_: "")


FIRST_SEEDS = {  # for the rules that few schedules need
    a_fresh_start_overwrites_the_first_values: 850,
    a_replay_keeps_its_own_small_state: 850,
    newcomers_get_no_records: 3600,
}


@pytest.mark.parametrize(
    "mutate",
    [
        no_checkpoint_before_the_last_tasks_retire,
        no_periodic_checkpoint,
        a_failed_step_costs_the_state_after_two_losses,
        release_before_the_handover,
        broken_groups_count_as_ready,
        a_spares_progress_counts,
        spares_take_a_loss_for_the_end,
        retiring_members_take_newcomers_for_the_end,
        a_release_takes_every_retiring_task,
        stale_mirrors_count,
        no_mirrors,
        a_vote_passes_over_the_lost,
        a_failed_step_is_not_undone,
        a_fresh_start_overwrites_the_first_values,
        a_replay_keeps_its_own_small_state,
        a_replayed_step_commits,
        no_snapshot_before_a_change_of_tasks,
        a_replay_starts_inside_the_loops_body,
        newcomers_get_no_records,
        a_checkpoint_that_was_cut_short_counts,
    ],
)
@pytest.mark.slow
def test_a_broken_rule_is_caught(mutate, monkeypatch):
    mutate(monkeypatch.setattr)
    with pytest.raises(Broken):
        for seed in range(FIRST_SEEDS.get(mutate, 0), 100_000):
            check(seed)
