"""How the driver measures a network, sorts it into regions, and follows its changes."""

import random

import pytest

from groupcomm.protocol import messages as m
from tests.survey import MadeUpNetwork

FAST, SLOW = 50e6, 5e6


def by_place(places, inside=None, slow=()):
    """Each rate is up to half too low, as a disturbed probe's is."""
    draw = random.Random(0)

    def rate(one, other):
        best = (inside or {}).get(places[one], FAST) if places[one] == places[other] else SLOW
        return (SLOW / 10 if {one, other} & {*slow} else best) * draw.uniform(0.5, 1)

    return rate


def fitted(places, **settings):
    network = MadeUpNetwork(by_place(places, **settings))
    network.join(range(len(places)))
    return network


@pytest.mark.parametrize(
    ("places", "settings", "regions", "slow"),
    [
        ("aaaaaa", {}, [], set()),
        ("abcdef", {}, [], set()),
        ("ababab", {}, [[0, 2, 4], [1, 3, 5]], set()),
        ("aaaaab", {}, [[0, 1, 2, 3, 4, 5]], {5}),
        ("baaaac", {}, [[0, 1, 2, 3, 4, 5]], {0, 5}),
        ("ababab", {"inside": {"a": 5e9}}, [[0, 2, 4], [1, 3, 5]], set()),
        ("aabcde", {}, [[0, 1], [2], [3], [4], [5]], set()),
        ("abcdabcd", {}, [[0, 4], [1, 5], [2, 6], [3, 7]], set()),
    ],
)
def test_machines_are_sorted_by_their_links(places, settings, regions, slow):
    assert fitted(places, **settings).regions() == (regions, slow)


def test_a_slow_host_and_a_lone_site_beside_two_regions():
    network = MadeUpNetwork(
        lambda a, b: 1e5 if 6 in (a, b) else FAST if a // 2 == b // 2 < 2 else SLOW
    )
    network.join([0, 1, 2, 3, 4, 6])
    regions, slow = network.regions()
    assert slow == {6} and [[n for n in each if n != 6] for each in regions] == [
        [0, 1],
        [2, 3],
        [4],
    ]


@pytest.mark.parametrize(("count", "regions", "most"), [(1000, 10, 12), (1000, 1, 4), (60, 3, 7)])
def test_the_probes_for_each_machine_do_not_grow_with_the_group(count, regions, most):
    places = random.Random(1).choices(range(regions), k=count)
    network = fitted(places)
    expected = [[n for n in range(count) if places[n] == place] for place in dict.fromkeys(places)]
    assert network.regions() == (expected if regions > 1 else [], set())
    assert network.probes <= most * count


def test_labels_and_known_machines_need_no_probe():
    labelled = MadeUpNetwork(None)
    labelled.join(range(5), label=lambda n: ["east", "west", ""][n % 3])
    assert [region.name for region in labelled.group().view.regions] == [
        "east",
        "west",
        "unlabelled",
    ]
    network = fitted("ababab")
    network.rate = None
    network.join([0, 1, 2], group="second")
    assert network.regions("second") == ([[0, 2], [1]], set())


def test_a_newcomer_is_measured_at_the_safe_point_and_a_loss_needs_no_probe():
    network = MadeUpNetwork(by_place("abababb"))
    network.join(range(6))
    before = network.probes
    network.join([6])
    assert network.probes == before
    network.reach_safe_point()
    assert network.regions() == ([[0, 2, 4], [1, 3, 5, 6]], set())
    network.rate = None
    network.driver.disconnected("default 0", network.now, closed=True)
    for number in range(1, 7):
        network.say(number, m.Report(network.group().view.epoch, 1))
    network.settle()
    assert network.regions() == ([[2, 4], [1, 3, 5, 6]], set())


def test_a_machine_that_no_probe_reaches_joins_the_largest_region():
    rate = by_place("ababbc")
    network = MadeUpNetwork(lambda a, b: 0 if 5 in (a, b) else rate(a, b))
    network.join(range(6))
    assert network.regions() == ([[0, 2], [1, 3, 4, 5]], set())


def report_traffic(network, rate):
    network.now += 1
    network.say(0, m.Vitals(links=(m.LinkVitals("w3", rate, is_new=True),)))
    network.settle()


def test_slow_traffic_on_a_good_link_changes_nothing_and_is_probed_ever_less():
    network = fitted("aaaa")
    before = network.probes
    for _ in range(300):
        report_traffic(network, 1e5)
    assert not network.group().pending.refit and 0 < network.probes - before < 12


def test_a_link_that_flaps_is_followed_ever_less_often():
    network, changes = fitted("aaaa"), []
    for second in range(1200):
        network.rate = by_place("aaab" if second // 10 % 2 == 0 else "aaaa")
        report_traffic(network, network.rate(0, 3))
        if network.group().pending.refit:
            network.reach_safe_point()
            changes.append(network.regions()[1])
    assert changes[0] == {3} and 2 <= len(changes) <= 6


def test_small_groups_do_not_stand_in_for_measuring_a_larger_one():
    network = MadeUpNetwork(by_place("ababab"))
    for first in range(5):
        network.join([first, first + 1], group=f"pair{first}")
    network.join(range(6))
    assert network.regions() == ([[0, 2, 4], [1, 3, 5]], set())


def test_a_safe_points_timeout_ends_the_survey_and_not_the_call():
    network = fitted("abab")
    network.join([4])
    group, timeout = network.group(), m.Failure("timeout", (), ("3",))
    for failure in (None, timeout):  # and nobody answers a probe
        for number in range(4):
            network.say(number, m.Report(1, 0, call=1, admission=m.Admission(), failure=failure))
        network.driver.drain(network.now)
        assert group.network.is_surveying == (failure is None)
    assert len(group.view.members) == 5 and not group.verdict.failure
