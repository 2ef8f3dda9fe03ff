"""A sample of the soak with three drivers, and proof that it can tell a broken rule."""

import pytest

from groupcomm.protocol.driver.standby import quorum
from groupcomm.protocol.driver.standby.takeover import Takeover
from groupcomm.protocol.messages import Term
from tests.simulation import world
from tests.simulation.world import check, first_failure


def test_two_sides_never_both_go_on():
    outcomes, terms = set(), set()
    for seed in (*range(150), 42288):  # in which a group ends right after a verdict
        tasks = check(seed, drivers=3).tasks.values()
        outcomes |= {task.outcome for task in tasks}
        terms.add(len({task.follower.term for task in tasks if task.outcome}))
    assert outcomes >= {"finished", "retired", "Evicted", "DriverUnavailable"} and max(terms) > 1


def lower_terms_are_followed(patch):
    for comparison in ("__lt__", "__gt__"):
        patch.setattr(Term, comparison, lambda *_: False)


def all_the_dead_are_left_out(patch):
    patch.setattr(
        quorum, "is_majority", lambda answered, voters, dead: 2 * answered > voters - dead
    )


def a_reset_counts_as_a_death(patch):
    def closed(self):
        return frozenset(name for name, task in self.roster.members.items() if task.has_closed)

    patch.setattr(quorum.Quorum, "_dead", closed)


def a_verdict_is_applied_at_once(patch):
    patch.setattr(Takeover, "_count_accepts", Takeover._confirm)


def no_offer_is_repeated(patch):
    patch.setattr(quorum, "offer_to_repeat", lambda *_: None)


def leavers_are_dismissed_at_once(patch):
    patch.setattr(Takeover, "_is_applied", lambda _: True)


# The search starts at a seed that is known to fail. Where the usual faults would take thousands of
# schedules to find one, it draws from only a few.
@pytest.mark.parametrize(
    ("mutate", "failure", "faults", "seed"),
    [
        (lower_terms_are_followed, "two sides go on", ("restart_driver", "respawn"), 24),
        (all_the_dead_are_left_out, "two sides go on", (), 15),
        (a_reset_counts_as_a_death, "two sides go on", (), 88),
        (a_verdict_is_applied_at_once, "two sides go on", (), 19),
        (no_offer_is_repeated, "two sides go on", (), 322),
        (leavers_are_dismissed_at_once, "a majority is stuck", ("retire_most", "kill_driver"), 59),
    ],
)
def test_a_broken_rule_is_caught(mutate, failure, faults, seed, monkeypatch):
    if faults:
        monkeypatch.setattr(world, "FAULTS", ())
        monkeypatch.setattr(world, "DRIVER_FAULTS", faults)
    with monkeypatch.context() as patch:
        mutate(patch)
        found = first_failure([failure], range(seed, seed + 3000), drivers=3)
    assert found is not None and check(found, drivers=3)
