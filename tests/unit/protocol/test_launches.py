"""The ranks that a driver on a list gives out, while the job's launchers are moving to it."""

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
