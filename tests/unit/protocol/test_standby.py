"""What a standby records when a group ends in the middle of a takeover."""

from dataclasses import replace

from groupcomm.config.job import Job
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.registry import Registry


def test_a_replacement_that_ends_before_it_answers_a_claim_has_still_got_in():
    driver, term = Registry(Job(), 10, lambda: "id"), m.Term(1, "first")
    members = tuple(m.Member(name, 2, m.Contact(token=name)) for name in "abc")
    view, seeking = m.View("run", 3, 3, members), m.Presence(term, 2, seeks=True)
    hellos = [m.Hello("g", each.name, each.contact, group_id="run", epoch=3) for each in members]
    for hello in hellos:
        driver.received(hello.task, replace(hello, presence=seeking), 0)
    driver.drain(0)
    lost = m.Departure("a", "it was silent", False, "evicted", incarnation=1, last_call=7)
    driver.received("a", m.Memory(view, m.History(m.Verdict(3, 3, 9), (lost,), 0)), 0)
    driver.drain(0)
    assert driver.groups["g"].membership.quorum.term > term
    for hello in hellos:  # the first driver has dismissed them after all
        driver.received(hello.task, replace(hello, presence=replace(seeking, is_out=True)), 1)
    driver.drain(20)
    record = driver.groups["g"].roster.former["a"]
    assert (record.member.incarnation, record.acknowledged, record.predecessor) == (2, 3, None)
