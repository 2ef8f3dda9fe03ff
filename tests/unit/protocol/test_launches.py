"""What a driver tells launchers that come late, come from another, or were taken for dead."""

import itertools

import pytest

from groupcomm.protocol.driver.launches import Launches
from groupcomm.protocol.messages import LauncherReport


def ranks(launches, name, now, *held):
    report = LauncherReport(name, "job", (name,), 3, ranks=held, state="running", has_list=True)
    return launches.hear("default", report, now).ranks


@pytest.fixture
def launches():
    launches = Launches({}, 10, lambda: "id", restarted=False)
    launches.started = 0
    return launches


def test_a_young_driver_waits_for_those_that_hold_ranks(launches):
    assert ranks(launches, "new", 0.1) == ()
    for now in (1, 2, 3, 4):
        assert (ranks(launches, "a", now, 0), ranks(launches, "b", now, 2)) == ((0,), (2,))
    assert ranks(launches, "new", 4.1) == (1,)


def test_an_old_driver_waits_for_the_rest_once_one_of_them_comes(launches):
    assert ranks(launches, "b", 50, 2) == (2,) and ranks(launches, "new", 50.1) == ()
    for now in (51, 52, 53):
        ranks(launches, "a", now, 0), ranks(launches, "b", now, 2)
    assert ranks(launches, "new", 53.1) == (1,)
    assert launches.has_launchers(54) and not launches.has_launchers(57)


def test_a_launcher_whose_ranks_were_given_away_gets_others(launches):
    assert ranks(launches, "new", 50) == (0,)
    assert ranks(launches, "a", 51, 0) == ranks(launches, "a", 52, 0) == (1,)


@pytest.fixture
def report(launches):
    """Reports for a launcher with one of the two tasks of a job that may restart once."""

    def report(name, rank, state, now, **news):
        ranks = () if rank is None else (rank,)
        report = LauncherReport(name, "job", (name,), 2, 1, ranks=ranks, state=state, **news)
        return launches.hear("default", report, now)

    return report


def test_a_later_attempt_has_a_higher_id_which_a_new_driver_takes_over(launches, report):
    first = report("a", 0, "running", 50).attempt_id
    assert report("b", 1, "running", 50).attempt_id == first
    answer = report("b", 1, "stopped", 70)
    assert (answer.attempt, answer.wait) == (1, "no launcher holds rank 0")
    assert answer.attempt_id > first
    launches.start_over()
    later = report("b", 1, "running", 80, attempt=1, attempt_id=answer.attempt_id)
    assert later.attempt_id == answer.attempt_id


def test_an_attempt_does_not_end_behind_a_launcher_that_was_let_in(report):
    report("a", 0, "running", 50), report("b", None, "new", 50)
    assert report("a", 0, "stopped", 51, failure="it died").attempt == 0
    assert report("b", 1, "running", 51).failing
    assert report("b", 1, "stopped", 51).attempt == 1


def test_a_job_is_not_done_before_every_rank_has_run(report):
    report("a", None, "new", 50), report("a", 0, "running", 50)
    answer = report("a", 0, "finished", 50)
    assert (answer.done, answer.wait) == (False, "no launcher holds rank 1")
    answer = report("b", None, "new", 51)
    assert (answer.ranks, answer.failing) == ((1,), False)
    assert report("b", 1, "finished", 52).done


@pytest.mark.parametrize("states", [["finished"], ["running", "finished"]])
def test_the_next_job_starts_afresh_after_one_that_ended_without_all_ranks(report, states):
    for state in [*states, "done"]:
        report("a", 0, state, 50)
    answers = [report(name, None, "new", 51) for name in "bc"]
    assert [(answer.ranks, answer.failing) for answer in answers] == [((0,), False), ((1,), False)]


def test_a_rank_whose_launcher_was_lost_before_it_ran_has_not_finished(report):
    report("a", None, "new", 50), report("b", None, "new", 50)
    answer = report("a", 0, "finished", 70)
    assert (answer.done, answer.wait) == (False, "no launcher holds rank 1")


def test_replacing_a_host_that_had_finished_restarts_the_job(report):
    report("a", 0, "running", 50), report("b", 1, "running", 50), report("a", 0, "finished", 51)
    assert not report("b", 1, "running", 70).failing
    assert report("c", None, "new", 70).failing


def test_a_new_driver_restarts_a_job_whose_tasks_finished_before_a_replacement_came(report):
    report("a", 0, "finished", 50)
    assert report("c", None, "new", 50).failing


def arrive(launches, host, now, *former):
    report = LauncherReport(host, "job", (host,), 3, 1, place=host, former_ranks=former)
    return launches.hear("default", report, now)


@pytest.mark.parametrize("order", [*itertools.permutations(["node2", "node9", "node10"])])
def test_hosts_get_ranks_by_their_names_in_whatever_order_they_come(launches, order):
    assert [arrive(launches, host, 50).ranks for host in order[:2]] == [(), ()]
    ranks = {host: arrive(launches, host, 51).ranks for host in order[::-1]}
    assert ranks == {"node2": (0,), "node9": (1,), "node10": (2,)}


def test_hosts_go_ahead_without_one_that_is_late(launches):
    assert {arrive(launches, "z", now).ranks for now in range(50, 60)} == {()}
    assert arrive(launches, "z", 60).ranks == (0,)


def test_a_new_host_leaves_rank_0_to_a_late_one_that_had_it_before(launches):
    for now in range(50, 80):
        assert arrive(launches, "m", now, 1).wait == "no launcher holds rank 0"
        assert arrive(launches, "a", now).ranks == ()
    assert (arrive(launches, "z", 80, 0).ranks, arrive(launches, "a", 80).ranks) == ((0,), (2,))
