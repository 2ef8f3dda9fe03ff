"""What a driver tells launchers that move to it from another, or were taken for dead."""

from dataclasses import replace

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


def test_an_attempt_waits_for_the_old_tasks_of_a_host_that_comes_back(launches):
    def report(name, rank, state, now, attempt=0):
        report = LauncherReport(name, "job", (name,), 2, 1, ranks=(rank,), attempt=attempt)
        return launches.hear("default", replace(report, state=state), now)

    report("a", 0, "running", 50), report("b", 1, "running", 50)
    answer = report("b", 1, "stopped", 70)
    assert (answer.attempt, answer.wait) == (1, "no launcher holds rank 0")
    assert report("a", 0, "running", 71).attempt == 1
    assert "stopping their tasks" in report("b", 1, "stopped", 71).wait
    assert report("a", 0, "stopped", 72).wait == ""
    report("a", 0, "running", 72, attempt=1)
    assert report("b", 1, "stopped", 72).wait == ""
