"""Every schedule, run on symbols for every size. A block holds the contributions folded into it."""

import random
from collections import Counter, defaultdict

import pytest

from groupcomm.algorithms import cost_model, moves, reductions, trees
from groupcomm.algorithms.cost_model import Placement
from groupcomm.algorithms.schedule import INPUT, OUTPUT, SCRATCH, Block, Merge, Send

SIZES = range(1, 34)


def parts(term):
    """A term is (rank, key) for an input, or a list of the terms that were folded, in order."""
    return [term] if isinstance(term, tuple) else [part for inner in term for part in parts(inner)]


def execute(schedules, in_place=False):
    """Each rank's OUTPUT blocks, and the edges used. Asserts the rules in `schedule.py`."""

    def cell(rank, block):
        if block.space == SCRATCH:
            return rank, SCRATCH, 0
        return rank, OUTPUT if in_place else block.space, block.key

    def read(rank, block):
        if block.space == INPUT:
            return memory.get(cell(rank, block), (rank, block.key))
        return memory[cell(rank, block)]

    memory, edges, rounds = {}, set(), defaultdict(list)
    for rank, schedule in enumerate(schedules):
        for step in schedule:
            rounds[step.round].append((rank, step))
    for _, steps in sorted(rounds.items()):
        mail, sent, written = {}, set(), {}
        for rank, step in steps:
            for peer in step.peers if isinstance(step, Send) else ():
                assert peer != rank and (rank, peer) not in mail
                mail[rank, peer] = read(rank, step.block)
                sent.add(cell(rank, step.block))
        edges |= set(mail)
        for rank, step in steps:
            if isinstance(step, Merge):
                terms = [
                    mail.pop((origin, rank)) if isinstance(origin, int) else read(rank, origin)
                    for origin, _ in step.sources
                ]
                assert [len(parts(term)) for term in terms] == [s.parts for s in step.sources]
                target, plain_receive = (
                    cell(rank, step.block),
                    isinstance(step.sources[0].origin, int),
                )
                assert target not in written
                assert len(terms) > 1 or not plain_receive or target not in sent
                written[target] = terms if len(terms) > 1 else terms[0]
        assert not mail, "a message was not received in its round"
        memory |= written
    outputs = [{} for _ in schedules]
    for (rank, space, key), term in memory.items():
        if space == OUTPUT:
            outputs[rank][key] = term
    return outputs, edges


def placements(size):
    draw, hosts = random.Random(size), defaultdict(list)
    for rank in range(size):
        hosts[draw.randrange(size // 3 + 1)].append(rank)
    yield Placement(tuple(map(tuple, hosts.values())))
    yield Placement((tuple(range(size)),))
    yield Placement(tuple((rank,) for rank in range(size)))


def all_trees(size):
    mixed = next(placements(size))
    for root in range(size):
        yield from (cost_model.tree(name, root, mixed) for name in cost_model.TREES)
    for fanout in (2, 3, 5):
        yield trees.heap("tree", random.Random(size).sample(range(size), size), fanout)


def once_each(size, key):
    return Counter((rank, key) for rank in range(size))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", cost_model.ALLREDUCES)
def test_allreduce_counts_everyone_once_and_folds_alike_everywhere(name, in_place):
    for size in SIZES:
        for placement in placements(size):
            plans = [cost_model.allreduce(name, rank, placement) for rank in range(size)]
            outputs, _ = execute([schedule for schedule, _ in plans], in_place)
            assert all(output == outputs[0] for output in outputs)
            for key in range(plans[0][1]):
                assert Counter(parts(outputs[0][key])) == once_each(size, key)


@pytest.mark.parametrize("size", SIZES)
def test_rooted_schedules_deliver_and_keep_to_their_tree(size):
    everyone = range(size)
    for tree in all_trees(size):
        root, up = tree.root, set(tree.parents.items())
        down = {(parent, child) for child, parent in up}
        outputs, edges = execute([moves.broadcast(rank, tree) for rank in everyone])
        assert outputs == [{root: (root, root)}] * size and edges == down
        outputs, edges = execute([moves.scatter(rank, tree) for rank in everyone])
        assert outputs == [{rank: (root, rank)} for rank in everyone] and edges == down
        outputs, edges = execute([moves.gather(rank, tree) for rank in everyone])
        assert outputs[root] == {rank: (rank, rank) for rank in everyone} and edges == up
        outputs, edges = execute([reductions.reduce(rank, tree) for rank in everyone])
        assert Counter(parts(outputs[root][0])) == once_each(size, 0) and edges == up
        outputs, edges = execute([reductions.up_and_down(rank, tree) for rank in everyone])
        assert all(Counter(parts(output[0])) == once_each(size, 0) for output in outputs)
        assert edges == up | down


@pytest.mark.parametrize("size", SIZES)
def test_unrooted_schedules_deliver(size):
    everyone = range(size)
    gathered = [{rank: (rank, rank) for rank in everyone}] * size
    assert execute([moves.allgather_direct(rank, size) for rank in everyone])[0] == gathered
    for placement in placements(size):
        ring = placement.ranks
        assert execute([moves.allgather_ring(rank, ring) for rank in everyone])[0] == gathered
        outputs, _ = execute([cost_model.closing(rank, placement) for rank in everyone])
        assert all(Counter(parts(output[0])) == once_each(size, 0) for output in outputs)
    for in_turns in (False, True):
        outputs, _ = execute([moves.alltoall(rank, size, in_turns=in_turns) for rank in everyone])
        assert outputs == [{size + peer: (peer, rank) for peer in everyone} for rank in everyone]
    outputs, _ = execute([reductions.reduce_scatter(rank, size) for rank in everyone])
    assert [parts(outputs[r][r]) for r in everyone] == [
        [(p, r) for p in everyone] for r in everyone
    ]


def test_the_check_sees_a_contribution_counted_twice():
    twice = Merge(1, Block(OUTPUT, 0), reductions.exchange(0, 2)[1].sources[:1] * 2)
    outputs, _ = execute([(*reductions.exchange(0, 2), twice), reductions.exchange(1, 2)])
    assert Counter(parts(outputs[0][0])) != once_each(2, 0)


def test_the_cost_model_sends_a_hosts_data_over_its_link_once():
    apart = Placement(tuple((rank,) for rank in range(16)))
    assert cost_model.pick_allreduce(apart, 8) == "doubling"
    assert cost_model.pick_allreduce(apart, 64 << 20) == "ring"
    assert cost_model.pick_tree(apart, 8, 1 << 18) == "binomial"
    together = cost_model.Placement((tuple(range(4)),))
    assert cost_model.pick_tree(together, 8 << 20, 1 << 18) == "flat"
    assert cost_model.pick_tree(together, 8 << 20, 1 << 18, folds=True) == "chain"
    assert cost_model.pick_tree(apart, 64 << 20, 1 << 18) == "chain"
    shared = Placement(((0, 2), (1, 3)))
    assert cost_model.pick_allreduce(shared, 16 << 20).startswith("two_level")
    assert cost_model.pick_tree(shared, 16 << 20, 1 << 18).startswith("two_level")
