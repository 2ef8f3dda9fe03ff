"""Orders of events that real sockets and threads produce too seldom for a test to wait for."""

from contextlib import nullcontext

from groupcomm.protocol import messages as m
from groupcomm.protocol.task.commit_state import CommitState
from groupcomm.protocol.task.list_follower import ListFollower

TERM = m.Term(1, "first")
LEADING = m.Service(m.Role.LEADER, TERM)


def follower_of_the_first(send):
    state = CommitState(m.Hello("g", "w0", m.Contact()), lambda _: None, nullcontext())
    follower = ListFollower(state, "ab", send, str, lambda: 0.0)
    view = m.View("g", 1, 1, (m.Member("w0", 1, m.Contact()),))
    follower.connected(0), follower.connected(1)
    follower.receive(0, LEADING)
    follower.receive(0, m.Welcome(view, 0, "founding", (), (), 10.0))
    return follower


def test_a_dead_drivers_last_words_do_not_end_the_search_for_another():
    sent = []
    follower = follower_of_the_first(lambda *pair: sent.append(pair))
    follower.disconnected(0)
    follower.receive(0, m.Claim(TERM)), follower.receive(0, LEADING)
    place, hello = sent[-1]
    assert not follower.state.connected and place == 1 and hello.presence.seeks


def test_another_thread_never_sees_the_new_term_beside_the_old_driver():
    seen = []

    def send(_, message):  # a socket lets other threads run
        if isinstance(message, m.StoreEntry):
            seen.append((follower.term, follower.current))

    follower, successor = follower_of_the_first(send), m.Term(2, "second")
    follower.keep(m.StoreEntry("key", 1))
    follower.disconnected(0)
    follower.receive(1, m.Claim(successor))
    assert seen == [(successor, 1)]


def test_a_standbys_revocation_goes_to_the_leader_and_an_older_one_does_not_undo_it():
    sent, newer = [], m.Revocation("a", 9)
    follower = follower_of_the_first(lambda *pair: sent.append(pair))
    assert follower.receive(1, m.Revocations((newer,)))
    assert not follower.receive(0, m.Revocations((m.Revocation("a", 5),)))
    assert dict(sent)[0].revoked == (newer,) and follower.state.revoked == {"a": newer}


def test_refusals_from_most_drivers_do_not_let_a_group_start():
    sent = {}
    state = CommitState(m.Hello("g", "w0", m.Contact()), lambda _: None, nullcontext())
    follower = ListFollower(state, "abc", sent.__setitem__, str, lambda: 0.0)
    follower.disconnected(1, is_absent=True), follower.disconnected(2, is_absent=True)
    follower.connected(0), follower.receive(0, m.Service())
    assert not follower._may_found and "no driver answers at b, c" in follower.reason_to_wait()
    follower.connected(1), follower.receive(1, m.Service())
    assert follower._may_found
