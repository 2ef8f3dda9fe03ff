"""Every micro-batch goes to one task, and a straggler gets fewer only while it is slow."""

from hypothesis import given
from hypothesis import strategies as st

from groupcomm.torch.training import batches
from groupcomm.torch.training.dealing import Balancer, choose_dealing
from groupcomm.torch.training.health.trials import NOT_FINITE, BatchFailure, Trial

TASKS = "abcde"


@given(
    st.integers(1, 12),
    st.sets(st.sampled_from(TASKS[1:])),
    st.sets(st.sampled_from(TASKS)),
    st.integers(0, 4),
    st.booleans(),
)
def test_each_batch_counts_once(count, newcomers, failed, attempts, padded):
    dealing = choose_dealing(TASKS, newcomers, dict.fromkeys(failed, 1), attempts, ())
    shares = {t: batches.share(0, range(count), dealing, t, padded=padded) for t in TASKS}
    counted = {t: [turn.batch for turn in own if not turn.is_stand_in] for t, own in shares.items()}
    assert sorted(batch for own in counted.values() for batch in own) == list(range(count))
    assert not any(counted[task] for task in newcomers)
    assert not any(counted[task] for task in failed) or failed | newcomers == set(TASKS)
    assert not padded or len({len(own) for own in shares.values()}) == 1


def counts_after(*steps, count=12):
    balancer = Balancer(3)
    for paces in steps:
        balancer.note(paces, count)
    return balancer.counts


def test_a_straggler_gets_fewer_until_it_has_recovered():
    even, slow = [0.02] * 3, [0.02, 0.1, 0.02]
    assert counts_after(*[even] * 9, *[slow] * 4) == ()
    assert counts_after(*[even] * 9, *[slow] * 5) == (6, 1, 5)
    assert counts_after(*[slow] * 9, even) == ()


def test_noise_and_short_steps_change_nothing():
    assert counts_after(*[[0.1, 0.14, 0.12]] * 9) == ()
    assert counts_after(*[[0.0001, 0.001, 0.0001]] * 9) == ()
    assert counts_after(*[[0.1, 0.5, 0.1], [0.5, 0.1, 0.1]] * 9) == ()


def test_a_task_with_no_batches_is_timed_again():
    steps = [[0.02, 0.1, 0.02]] * 5 + [[0.02, 0, 0.02]] * 95
    assert counts_after(*steps[:-1], count=6) == (3, 0, 3)
    assert counts_after(*steps, count=6) == ()


def test_only_deaths_in_one_batch_in_a_row_condemn_it():
    def verdict(*places, is_hang=False):
        trial = Trial(step=0)
        for place in places:
            trial = trial.after_deaths(place, is_hang=is_hang)
        return trial.bad_batch

    assert verdict([1, 4], [4], [4]) == 4
    assert verdict([1, 4], [4]) == verdict([1, 4], [4], [1]) == verdict([4], [], [4], [4]) == -1
    assert verdict([1, 4], [4], is_hang=True) == 4


def test_a_replacement_is_not_blamed_for_the_nans_of_the_task_whose_name_it_has():
    def overflow_on_b(trial, step):
        trial = trial.of_step(step).after_overflow([BatchFailure(0, "b", NOT_FINITE)])
        return trial.after_commit("ac", is_finite=True, batches=3)

    doubting = overflow_on_b(Trial(), 0)
    assert overflow_on_b(doubting.after_arrivals("d"), 1).at_fault == ("b",)
    assert overflow_on_b(doubting.after_arrivals("b"), 1).at_fault == ()
