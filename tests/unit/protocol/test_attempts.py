"""A group keeps attempts apart by the tasks' hellos alone, with no word from any launcher."""

import pytest

from groupcomm.config.job import Job
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.registry import Registry


@pytest.mark.parametrize(
    ("arrivals", "members"),
    [
        ([("old", "1", "1 x"), ("a", "2", "0 y"), ("b", "2", "1 z")], ("a", "b")),
        ([("a", "2", "0 y"), ("old", "1", "1 x"), ("b", "2", "1 z")], ("a", "b")),
        ([("b", "1", "1 z"), ("twin", "1", "1 x"), ("a", "1", "0 y")], ("a", "b")),
        ([("child0", "1", "0 x"), ("child1", "1", "0 x")], ("child0", "child1")),
    ],
)
def test_a_group_has_one_attempt_and_each_rank_once(arrivals, members):
    driver = Registry(Job(), 10, lambda: "id")
    for name, attempt, launched_as in arrivals:
        hello = m.Hello("g", name, m.Contact(), 2, attempt=attempt, launched_as=launched_as)
        driver.received(name, hello, 0)
        driver.drain(0)
    assert driver.groups["g"].membership.view.names == members
