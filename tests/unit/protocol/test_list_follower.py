"""A socket's last messages may be read after the news that its connection has ended."""

from contextlib import nullcontext

from groupcomm.protocol import messages as m
from groupcomm.protocol.commit_state import CommitState
from groupcomm.protocol.list_follower import ListFollower


def test_a_dead_drivers_last_words_do_not_end_the_search_for_another():
    sent, term = [], m.Term(1, "first")
    state = CommitState(m.Hello("g", "w0", m.Contact()), lambda _: None, nullcontext())
    follower = ListFollower(state, "ab", lambda *pair: sent.append(pair), str, lambda: 0.0)
    leading, view = (
        m.Service(m.Role.LEADER, term),
        m.View("g", 1, 1, (m.Member("w0", 1, m.Contact()),)),
    )
    follower.connected(0), follower.connected(1)
    follower.receive(0, leading)
    follower.receive(0, m.Welcome(view, 0, "founding", (), (), 10.0))
    follower.disconnected(0)
    follower.receive(0, m.Claim(term)), follower.receive(0, leading)
    place, hello = sent[-1]
    assert not state.connected and place == 1 and hello.presence.seeks
