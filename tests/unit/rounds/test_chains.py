"""Readers on made-up links, whose sources the real `Chains` choose."""

import math
import random
from collections import Counter

import pytest

from groupcomm.rounds.push.chains import DIRECT, Chains

SLICES, RATE, TICK = 800, 200, 0.02  # one transfer takes 4 s


def push(count=8, down=(), up=(), frozen=(), closed=(), regions=(), between=RATE):
    """When each reader has it all. The settings map a reader's number to a rate or a time."""
    down, up, frozen, regions = map(dict, (down, up, frozen, regions))
    chains, held, sources, ends = Chains(SLICES), dict.fromkeys(range(count), 0.0), {}, {}
    for reader in random.Random(0).sample(range(count), count):
        chains.add(str(reader), regions.get(reader, 0), reader, 0.0)
    for now in (tick * TICK for tick in range(int(60 / TICK))):
        sources |= {int(r): None if s == DIRECT else int(s) for r, s in chains.advance(now).items()}
        awake = {reader for reader in held if now < frozen.get(reader, math.inf)}
        have = held | {None: SLICES}
        flows = {r: s for r, s in sources.items() if r in awake and s in awake | {None}}
        for reader in [r for r, s in flows.items() if s in closed]:
            chains.fail(str(reader), str(flows.pop(reader)))
        flows = {r: s for r, s in flows.items() if held[r] < int(have[s])}
        crossing = [r for r, s in flows.items() if regions.get(r, 0) != regions.get(s, 0)]
        limits = {
            r: min(down.get(r, RATE), between / len(crossing) if r in crossing else RATE)
            for r in flows
        }
        left, sharers = {s: up.get(s, RATE) for s in flows.values()}, Counter(flows.values())
        for reader in sorted(flows, key=limits.get):
            source = flows[reader]
            rate = min(limits[reader], left[source] / sharers[source])
            left[source], sharers[source] = left[source] - rate, sharers[source] - 1
            held[reader] = min(int(have[source]), held[reader] + rate * TICK)
        for reader in awake:
            chains.hear(str(reader), int(held[reader]), now)
            if held[reader] >= SLICES:
                ends.setdefault(reader, now / (SLICES / RATE))
    return ends


def test_each_link_carries_the_push_once():
    ends = push()
    assert len(ends) == 8 and max(ends.values()) < 1.2


@pytest.mark.parametrize("odd", range(8))
@pytest.mark.parametrize(
    ("fault", "value", "limit"),
    [("down", RATE / 10, 1.4), ("frozen", 0, 1.5), ("frozen", 2, 1.5), ("up", RATE / 10, 2.3)],
)
def test_one_bad_reader_holds_nobody_up_for_long(fault, value, limit, odd):
    ends = push(**{fault: {odd: value}})
    assert all(ends[reader] < limit for reader in range(8) if reader != odd), ends
    assert fault == "frozen" or odd in ends


@pytest.mark.parametrize("closed", [{0}, {3}, set(range(8))])
def test_readers_that_cannot_be_dialled_still_get_it(closed):
    ends = push(closed=closed)
    assert len(ends) == 8 and max(ends.values()) < len(closed) + 1.3


def test_a_slow_link_between_regions_is_crossed_once():
    ends = push(regions=dict.fromkeys(range(1, 8, 2), 1), between=RATE / 5)
    assert max(ends[near] for near in range(0, 8, 2)) < 1.3 and 5 < max(ends.values()) < 6
