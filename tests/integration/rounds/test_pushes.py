"""Large pushes: forwarded, retained and flushed, whatever the readers do."""

import gc
import threading
import zlib

import numpy as np
import psutil
import pytest
import torch

from groupcomm import rounds
from groupcomm.errors import ArgumentError
from groupcomm.rounds.push import pushes, slices, transfers
from groupcomm.transport.messages import framing
from tests.cluster import caught, die, freeze, hear, sockets, tell, tell_warnings, until

MIB = 1 << 20


def weights(version, size=24 * MIB):
    return {"version": version, "w": np.random.default_rng(version).integers(0, 2**62, size // 8)}


def summary(value):
    return value["version"], zlib.crc32(value["w"])


def read(site):
    for request in site:
        tell(summary(request.value))
        request.value["w"][:] = 0  # which must not reach those that get it from here
    return site._session._link._transfers.sent


def obey(coordinator):
    while order := hear():
        tell(order(coordinator))
    return coordinator.close()


def push(version, size=24 * MIB, **settings):
    def order(coordinator):
        coordinator.round("weights", weights(version, size), min_responses=0, **settings)

    return order


def bytes_sent(coordinator):
    return coordinator._session._count().sent


class Pool:
    def __init__(self, cluster, count, before=(), **arguments):
        self.cluster = cluster
        self.trainer = cluster.spawn("trainer", obey, join=rounds.coordinate, min_tasks=count + 1)
        self.readers = [
            self.add(f"r{i}", before=dict(before).get(i), **arguments) for i in range(count)
        ]
        self.order(lambda coordinator: None)

    def add(self, name, **arguments):
        return self.cluster.spawn(name, read, join=rounds.serve, **arguments)

    def order(self, order):
        self.trainer.say(order)
        return self.trainer.event()

    def flush(self):
        return self.order(rounds.Coordinator.flush)

    def expect(self, version, among=None, size=24 * MIB):
        wanted = summary(weights(version, size))
        for reader in self.readers if among is None else [self.readers[i] for i in among]:
            until(lambda reader=reader: reader.event() == wanted)


@pytest.mark.parametrize("tls", ["0", "1"])
def test_forwarding_readers_pass_it_on_and_others_open_no_port(cluster, tls):
    cluster.environment = {"GROUPCOMM_TLS": tls, "GROUPCOMM_SECRET": "the job's"}
    cluster.embed_driver(secret="the job's")
    pool = Pool(cluster, 4, forward=True)
    pool.readers.append(plain := pool.add("plain"))
    pool.order(lambda coordinator: coordinator.wait_for(5))
    pool.order(push(1))
    pool.expect(1)
    assert pool.flush() == () and pool.order(bytes_sent) < 4 * 24 * MIB
    links = sockets(plain.process.pid)
    assert not [link for link in links if link.status == psutil.CONN_LISTEN]
    pool.trainer.say(None)
    assert sum(reader.result() for reader in pool.readers) > 24 * MIB


def after_some_slices(action):
    def before():
        keep, once = transfers.Transfers._keep, threading.Lock()

        def keep_and_act(self, transfer, index, data):
            keep(self, transfer, index, data)
            # After a change of source, a slice may come twice.
            if index == 20 and once.acquire(blocking=False):
                action()

        transfers.Transfers._keep = keep_and_act

    return before


def altering():
    write = framing.write_bytes

    def write_otherwise(link, data, patience):
        write(link, ~data if isinstance(data, np.ndarray) and len(data) > 1000 else data, patience)

    framing.write_bytes = write_otherwise


def unreachable():
    transfers.Transfers.accept = lambda *_: None


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("fault", ["dies", "freezes", "alters", "cannot be dialled"])
def test_a_bad_reader_keeps_it_from_nobody(cluster, fault, place):
    faults = {"dies": after_some_slices(die), "freezes": after_some_slices(freeze)}
    before = {place: {**faults, "alters": altering, "cannot be dialled": unreachable}[fault]}
    cluster.embed_driver(heartbeat_timeout=600)
    pool = Pool(cluster, 4, before, forward=True)
    pool.order(push(1))
    pool.expect(1, {0, 1, 2, 3} - ({place} if fault in faults else set()))
    if fault == "freezes":
        pool.readers[place].thaw()
        pool.expect(1, [place])
    assert pool.flush() == ((f"r{place}",) if fault == "dies" else ())


@pytest.mark.parametrize("size", [800, 4 * MIB])
def test_a_site_that_joins_gets_the_newest_retained_push(cluster, size):
    pool = Pool(cluster, 0)
    pool.order(push(1, size, retain=True)), pool.order(push(2, size, retain=True))
    for _ in range(2):  # the second is its restart
        reader = pool.add("late", forward=True)
        assert reader.event() == summary(weights(2, size))
        reader.kill()
    pool.order(push(3, size))
    pool.readers = [pool.add("later")]
    pool.order(lambda coordinator: coordinator.wait_for("later"))
    pool.order(push(4, size))
    assert pool.readers[0].event()[0] == 4
    error = pool.order(lambda coordinator: caught(coordinator.round, "r", retain=True))
    assert isinstance(error, ArgumentError) and "min_responses=0" in str(error)


def test_close_waits_for_a_push_and_names_a_reader_that_makes_no_progress(cluster):
    cluster.embed_driver(heartbeat_timeout=600)
    pool = Pool(cluster, 2)
    pool.readers[1].freeze()
    pool.order(lambda _: tell_warnings())
    pool.order(push(1))
    pool.order(lambda _: setattr(pushes, "STALLED_SECONDS", 3))
    pool.trainer.say(None)
    until(lambda: pool.trainer.event() == "groupcomm: the last push did not reach r1")
    assert pool.trainer.result() == ("r1",)
    pool.expect(1, [0])
    pool.readers[1].thaw()
    assert isinstance(caught(pool.readers[1].result), rounds.PushMissed)


def test_close_outwaits_a_reader_that_is_only_slow(cluster):
    def slowly():
        take = transfers.Transfers.take
        transfers.Transfers.take = lambda *given: (hear(), take(*given))

    pool = Pool(cluster, 1, {0: slowly})
    pool.order(lambda _: setattr(pushes, "STALLED_SECONDS", 3))
    pool.order(push(1, 2 * MIB))
    pool.trainer.say(None)
    for _ in range(9):
        assert not pool.trainer.pipe.poll(0.5)
        pool.readers[0].say()
    assert pool.trainer.result() == ()
    pool.expect(1, size=2 * MIB)


@pytest.mark.parametrize("forward", [False, True])
def test_the_coordinator_keeps_two_copies_whatever_the_readers_do(cluster, forward):
    def count_copies(_):
        return sum(isinstance(each, slices.Slices) for each in gc.get_objects())

    cluster.embed_driver(heartbeat_timeout=600)
    pool = Pool(cluster, 5, forward=forward)
    for version, reader in enumerate(pool.readers[:4]):
        pool.order(push(version, retain=True))
        reader.freeze()  # each at another version
        assert pool.order(count_copies) <= 2
    pool.order(push(9, retain=True))
    pool.expect(9, [4])
    assert pool.order(count_copies) <= 2
    for reader in pool.readers[:4]:
        reader.thaw()
    pool.expect(9, range(4))
    assert pool.flush() == () and pool.order(count_copies) == 1


def test_a_round_comes_after_the_push_before_it_and_any_value_can_be_pushed(cluster):
    def value():
        return [
            bytes(range(256)) * 9000,
            torch.ones(3, dtype=torch.bfloat16),
            np.ones((9, 9)).T[::2],
        ]

    def coordinate(coordinator):
        coordinator.round("data", value(), min_responses=0)
        return coordinator.round("check", op=None).value

    def serve(site):
        data = next(site).value
        same = data[0] == value()[0] and data[1].equal(value()[1]) and data[2].shape == (5, 9)
        next(site).reply(same)
        assert not list(site)

    lead = cluster.spawn("lead", coordinate, join=rounds.coordinate, min_tasks=3)
    for name in "ab":
        cluster.spawn(name, serve, join=rounds.serve, forward=True)
    assert lead.result() == {"a": True, "b": True}


def test_a_push_is_repeated_when_its_link_breaks(cluster):
    def break_the_link():
        raise ConnectionResetError

    pool = Pool(cluster, 1, {0: after_some_slices(break_the_link)})
    pool.order(push(1))
    pool.expect(1)
    assert pool.flush() == ()


def test_pushes_of_one_name_to_different_readers_all_arrive_or_are_named(cluster):
    def push_to_each(coordinator):
        push(9, targets=["ghost"])(coordinator)
        for index in range(5):
            push(index, targets=[f"r{index}"])(coordinator)

    cluster.embed_driver(heartbeat_timeout=600)
    pool = Pool(cluster, 5)
    pool.readers[0].freeze()
    pool.order(push_to_each)
    pool.readers[0].kill()
    for index in range(1, 5):
        pool.expect(index, [index])
    assert pool.flush() == ("ghost", "r0")


def test_a_push_that_was_retained_before_the_readers_came_is_forwarded(cluster):
    def has_digests(coordinator):
        ((push, _),) = coordinator._session._pushes.unfinished()
        return push.content.manifest.digests

    pool = Pool(cluster, 0)
    pool.order(push(1, retain=True))
    assert pool.order(has_digests)
