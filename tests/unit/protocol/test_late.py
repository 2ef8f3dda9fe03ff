"""The driver evicts a task of a training run only once others have waited for it for a limit."""

import pytest

from groupcomm.config.job import Job
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.registry import Registry

LIMIT, TIMEOUT = 20.0, 100.0


def waits(seconds, holders=(), since=0.0):
    waited = max(seconds - since, 0.0)
    return m.StepVitals(waited, seconds, LIMIT, TIMEOUT, holders)


def works(seconds):
    return m.StepVitals(in_step=seconds)


def evictions(retiring="", **reports):
    """Each task reports once a second, unless it gives None. Return when each was evicted."""
    driver, found = Registry(Job(), 1000, lambda: "id"), {}
    for name in reports:
        driver.received(name, m.Hello("g", name, m.Contact(token=name), len(reports)), 0)
    driver.drain(0)
    tasks = dict(driver.groups["g"].roster.members)
    for name in retiring:
        driver.received(name, m.Retire(), 0)
    for now in range(1, 150):
        for name, report in reports.items():
            if step := report(now):
                driver.received(name, m.Vitals(step=step), now)
        driver.drain(now)
        found = {name: now for name, task in tasks.items() if task.dismissal} | found
    return found


@pytest.mark.parametrize("hung", [works, lambda now: works(now) if now < 2 else None])
def test_one_of_two_goes_whether_it_reports_or_holds_the_gil(hung):
    assert evictions(a=waits, b=hung) == {"b": LIMIT + 3}


def test_tasks_that_are_slow_alike_stay():
    assert not evictions(a=lambda now: waits(now, since=140), b=works, c=works)


def test_a_task_that_has_come_late_but_waits_now_stays():
    assert evictions(a=waits, b=lambda now: waits(now, since=LIMIT), c=works).keys() == {"c"}


def test_between_steps_the_timeout_applies():
    assert evictions(a=waits, b=lambda _: m.StepVitals()) == {"b": TIMEOUT}


def test_time_between_steps_does_not_count_for_the_step():
    assert evictions(a=waits, b=lambda now: works(max(now - 50, 0))) == {"b": 50 + LIMIT}


def test_a_spare_has_nobody_evicted():
    assert not evictions(a=lambda now: m.StepVitals(waited=now), b=works)


@pytest.mark.parametrize(("holders", "evicted"), [(("a b", "b c"), ""), (("a b", "a c"), "bc")])
def test_the_last_holders_of_a_shard_stay(holders, evicted):
    assert "".join(evictions(a=lambda now: waits(now, holders), b=works, c=works)) == evicted


def test_a_notice_to_both_shortens_the_limit():
    assert evictions("ab", a=waits, b=works) == {"b": 8}
    assert evictions("a", a=waits, b=works) == {"b": LIMIT}
