"""When the driver gives up on a link, and which of its ends goes."""

from groupcomm.protocol.driver.group.link_retries import LinkRetries
from groupcomm.protocol.messages import Stall

RANKS = {"a": 0, "b": 1, "relay": 2}
LINK, STALL = frozenset("ab"), Stall(("a", "b"), ("relay", "a"))


def test_the_end_of_a_silent_leg_goes_after_several_tries_and_its_relay_stays():
    retries = LinkRetries(10)
    *earlier, last = (retries.choose_eviction({LINK}, [STALL], RANKS, 3 * i) for i in range(5))
    assert not any(earlier)
    assert last[0] == "a" and "the leg a - relay of the link a - b" in last[1]


def test_stalls_within_the_heartbeat_timeout_evict_nobody():
    retries = LinkRetries(10)
    assert not any(retries.choose_eviction({LINK}, [STALL], RANKS, now) for now in range(10))


def test_a_stall_elsewhere_does_not_give_a_broken_link_another_try():
    retries, elsewhere = LinkRetries(10), Stall(("b", "relay"), ("b", "relay"))
    assert not retries.choose_eviction({LINK}, [], RANKS, 0)
    assert not retries.choose_eviction(set(), [elsewhere], RANKS, 1)
    assert retries.choose_eviction({LINK}, [], RANKS, 2)[0] == "b"
