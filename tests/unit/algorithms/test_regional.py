"""The schedules for regions, on symbols: what they deliver, and what they send over slow links."""

import random
from collections import Counter

import pytest

from groupcomm.algorithms import moves, reductions, regional
from groupcomm.algorithms.regional import Pipeline, RegionHosts
from groupcomm.algorithms.schedule import Send
from tests.unit.algorithms.test_schedules import execute, once_each, parts


def networks():
    for seed in range(150):
        draw = random.Random(seed)
        size = draw.randint(2, 20)
        hosts = [[] for _ in range(draw.randint(2, size))]
        for rank in range(size):
            draw.choice(hosts).append(rank)
        places = [([], []) for _ in range(draw.randint(1, 5))]
        for host in hosts:
            draw.choice(places)[draw.random() < 0.2].append(tuple(host))
        if regions := regional.among([RegionHosts(*place) for place in places], range(size)):
            yield size, regions


def blocks_leaving(schedules, ranks):
    sends = (step for rank in ranks for step in schedules[rank] if isinstance(step, Send))
    return sum(peer not in ranks for step in sends for peer in step.peers)


def ranks_of(hosts):
    return {rank for host in hosts for rank in host}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("nbytes", [1, 100, 500, 10_000])
def test_allreduce_counts_everyone_once_and_sends_the_least_over_slow_links(nbytes, in_place):
    for size, regions in networks():
        pipeline = Pipeline.suiting(regions, nbytes, 64)
        blocks, count = pipeline.waves * pipeline.width, len(regions)
        schedules = [regional.allreduce(rank, regions, pipeline) for rank in range(size)]
        outputs, _ = execute(schedules, in_place)
        assert all(output == outputs[0] for output in outputs)
        assert all(Counter(parts(outputs[0][key])) == once_each(size, key) for key in range(blocks))
        for region in regions:
            assert all(blocks_leaving(schedules, set(host)) == blocks for host in region.slow)
            leaving = blocks_leaving(schedules, ranks_of((*region.hosts, *region.slow)))
            assert nbytes == 1 or leaving * count == 2 * (count - 1) * blocks


@pytest.mark.parametrize("nbytes", [1, regional.CHAIN_BYTES])
def test_a_tree_enters_each_region_and_each_slow_host_once(nbytes):
    for size, regions in networks():
        places = [ranks_of((*region.hosts, *region.slow)) for region in regions]
        places += [set(host) for region in regions for host in region.slow]
        for root in range(size):
            tree = regional.tree(regions, root, nbytes)
            outputs, edges = execute([moves.broadcast(rank, tree) for rank in range(size)])
            assert outputs == [{root: (root, root)}] * size
            for ranks in places:
                assert sum(b in ranks and a not in ranks for a, b in edges) == (root not in ranks)
            outputs, _ = execute([reductions.reduce(rank, tree) for rank in range(size)])
            assert Counter(parts(outputs[root][0])) == once_each(size, 0)


def test_allgather_and_reduce_scatter_cross_once_for_each_block_and_side():
    for size, regions in networks():
        everyone, sides = range(size), [ranks_of(side.hosts) for side in regional.sides(regions)]
        schedules = [regional.allgather(rank, regions, size) for rank in everyone]
        assert execute(schedules)[0] == [{rank: (rank, rank) for rank in everyone}] * size
        assert all(
            blocks_leaving(schedules, side) == len(side) * (len(sides) - 1) for side in sides
        )
        schedules = [regional.reduce_scatter(rank, regions, size) for rank in everyone]
        outputs, _ = execute(schedules)
        assert all(Counter(parts(outputs[r][r])) == once_each(size, r) for r in everyone)
        assert all(blocks_leaving(schedules, side) == size - len(side) for side in sides)
