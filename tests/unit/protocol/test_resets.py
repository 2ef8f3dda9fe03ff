"""Connections that close may have been reset, while their tasks go on."""

from dataclasses import replace

from groupcomm.config.job import Job
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.registry import Registry


def test_a_group_that_seemed_dead_goes_on_when_its_members_come_back():
    driver = Registry(Job(), 10, lambda: "id")
    hellos = {name: m.Hello("g", name, m.Contact(token=name), 2) for name in "ab"}
    for name, hello in hellos.items():
        driver.received(name, hello, 0)
    driver.drain(0)
    group = driver.groups["g"].membership
    view = group.view
    for name in hellos:
        driver.disconnected(name, 1, closed=True)
    driver.drain(5)
    assert group.outcome == "died"
    for name, hello in hellos.items():
        driver.received(name, replace(hello, group_id=view.group_id, epoch=view.epoch), 9)
    driver.drain(9)
    assert (group.view, group.outcome) == (view, "")
    assert all(task.reachable for task in group.roster.members.values())
