"""What a driver tells launchers that come late, come from another, or were taken for dead."""

import pytest

from groupcomm.protocol.launches import Launches
from groupcomm.protocol.messages import LauncherReport


def ranks(launches, name, now, *held):
    report = LauncherReport(name, "job", (name,), 3, ranks=held, state="running", has_list=True)
    return launches.hear("default", report, now).ranks


@pytest.fixture
def launches():
    launches = Launches({}, 10, restarted=False)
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


def test_an_attempt_waits_for_the_old_tasks_of_a_host_that_comes_back(launches, report):
    report("a", 0, "running", 50), report("b", 1, "running", 50)
    answer = report("b", 1, "stopped", 70)
    assert (answer.attempt, answer.wait) == (1, "no launcher holds rank 0")
    assert launches.is_lost("a")
    assert report("a", 0, "running", 71).attempt == 1 and not launches.is_lost("a")
    assert "stopping their tasks" in report("b", 1, "stopped", 71).wait
    assert report("a", 0, "stopped", 72).wait == ""
    report("a", 0, "running", 72, attempt=1)
    assert report("b", 1, "stopped", 72).wait == ""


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


def test_a_takeover_forgets_who_seemed_lost_while_another_driver_served(launches, report):
    report("a", 0, "running", 50), report("b", 1, "running", 50), report("b", 1, "running", 70)
    assert launches.is_lost("a")
    launches.start_over()
    assert not launches.is_lost("a")


def test_replacing_a_host_that_had_finished_restarts_the_job(report):
    report("a", 0, "running", 50), report("b", 1, "running", 50), report("a", 0, "finished", 51)
    assert not report("b", 1, "running", 70).failing
    assert report("c", None, "new", 70).failing


def test_a_new_driver_restarts_a_job_whose_tasks_finished_before_a_replacement_came(report):
    report("a", 0, "finished", 50)
    assert report("c", None, "new", 50).failing
