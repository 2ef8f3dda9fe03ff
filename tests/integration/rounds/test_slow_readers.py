"""Pushes of many names: a slow reader gets them all in order, or else both ends learn of it."""

import ctypes
import threading

import numpy as np
import pytest

from groupcomm import rounds
from groupcomm.rounds.push import backlog, pushes, transfers
from groupcomm.transport.messages import framing
from tests.cluster import caught, hear, tell, until

MIB = 1 << 20
BOUND = 4 * MIB
SIZES = 8, 300_000, 8, MIB + 8, 2 * MIB


def small_bounds(seconds=600):
    def before():
        backlog.BACKLOG_BYTES = BOUND
        pushes.STALLED_SECONDS = pushes.BUSY_SECONDS = seconds

    return before


def layer(index):
    return np.full(SIZES[index % len(SIZES)] // 8, index)


def push(coordinator, indices, **settings):
    for index in indices:
        coordinator.round(f"layer{index}", layer(index), min_responses=0, **settings)


def read(site):
    """Returns the layers in their order, and the most bytes that ever waited."""
    got, most = [], 0
    for request in site:
        link = site._session._link
        with link.news:
            most = max(most, sum(entry.nbytes for entry in link.inbox._entries))
        if request.name == "count":
            request.reply(len(got))
        else:
            got.append(int(request.name.removeprefix("layer")))
            assert np.array_equal(request.value, layer(got[-1]))
    assert most < BOUND + 2 * max(SIZES) + MIB
    return got


def read_when_told(site):
    hear()
    return read(site)


def lead(cluster, work, sites, seconds=600, **arguments):
    arguments |= {"join": rounds.coordinate, "min_tasks": sites + 1}
    return cluster.spawn("lead", work, before=small_bounds(seconds), **arguments)


@pytest.mark.parametrize("way", ["plain", "forwarded", "values", "through a hub"])
def test_the_trainer_waits_for_a_slow_reader_and_rounds_keep_their_place(cluster, way):
    def train(coordinator):
        wait = coordinator._session._pushes.awaited
        once = threading.Lock()

        def tell_of_the_first_wait(name):
            if (slow := wait(name)) and once.acquire(blocking=False):
                tell(sum(coordinator._session._pushes._held.by_key.values()))
            return slow

        coordinator._session._pushes.awaited = tell_of_the_first_wait
        for index in range(200):
            values = {site: layer(index) for site in coordinator.sites} if way == "values" else None
            push(coordinator, [index], values=values)
            if index == 149:
                assert coordinator.round("count").value == 150
        return coordinator.close()

    def hub(upper):
        rounds.hub(upper, rounds.coordinate(address, group="lower", min_tasks=3))

    cluster.embed_driver()
    address, has_hub = cluster.address, way == "through a hub"
    joining = {"join": rounds.serve, "forward": way == "forwarded"}
    joining["group"] = "lower" if has_hub else "default"
    slow = cluster.spawn("slow", read_when_told, **joining)
    fast = cluster.spawn("fast", read, **joining)
    if has_hub:
        cluster.spawn("hub", hub, join=rounds.serve, before=small_bounds())
    trainer = lead(cluster, train, 1 if has_hub else 2)
    assert trainer.event() < BOUND + 4 * max(SIZES) + MIB
    slow.say()
    assert trainer.result() == ()
    assert slow.result() == fast.result() == list(range(200))


def test_a_reader_may_begin_after_the_coordinator_has_closed(cluster):
    def train(coordinator):
        for index in range(1000):
            coordinator.round(f"layer{index}", index, min_responses=0)
        return coordinator.close()

    reader = cluster.spawn("r", lambda s: hear() or [r.value for r in s], join=rounds.serve)
    assert cluster.spawn("lead", train, join=rounds.coordinate, min_tasks=2).result() == ()
    reader.say()
    assert reader.result() == list(range(1000))


def test_late_joiners_get_any_number_of_retained_pushes(cluster):
    def train(coordinator):
        push(coordinator, range(60), retain=True), tell()
        coordinator.wait_for(2)
        return coordinator.round("count").value

    trainer = lead(cluster, train, 0)
    trainer.event()
    readers = [cluster.spawn(name, read, join=rounds.serve, forward=True) for name in "ab"]
    assert trainer.result() == 60
    assert [reader.result() for reader in readers] == [list(range(60))] * 2


def test_pushes_keep_their_order_when_links_break(cluster):
    def break_links():
        keep, seen = transfers.Transfers._keep, set()

        def keep_or_break(self, transfer, index, data):
            if index == 2 and transfer.number % 4 == 0 and transfer.number not in seen:
                seen.add(transfer.number)
                raise ConnectionResetError
            keep(self, transfer, index, data)

        transfers.Transfers._keep = keep_or_break

    reader = cluster.spawn("r", read, join=rounds.serve, before=break_links)
    trainer = lead(cluster, lambda c: push(c, range(60)) or c.close(), 1)
    assert trainer.result() == () and reader.result() == list(range(60))


def test_a_reader_that_takes_nothing_is_named_and_raises_before_any_later_request(cluster):
    def serve(site):
        hear()
        return caught(next, site).names, read(site)

    def train(coordinator):
        push(coordinator, range(60))
        tell(coordinator.flush()), hear()
        return coordinator.close()

    stalled = cluster.spawn("stalled", serve, join=rounds.serve)
    trainer = lead(cluster, train, 1, seconds=2)
    assert trainer.event() == ("stalled",)
    trainer.say()
    assert trainer.result() == ("stalled",)
    stalled.say()
    missed, got = stalled.result()
    assert got and [*(f"layer{index}" for index in got), *missed] == [
        f"layer{i}" for i in range(60)
    ]


@pytest.mark.parametrize("later", ["the same name", "another name"])
def test_a_site_that_rejoins_keeps_what_it_had_and_learns_what_it_missed(cluster, later):
    def train(coordinator):
        push(coordinator, [0]), tell(coordinator.flush())
        until(lambda: not coordinator.sites)
        push(coordinator, [1]), tell()
        coordinator.wait_for(1)
        push(coordinator, [1 if later == "the same name" else 2])

    def serve(site):
        hear()
        assert next(site).name == "layer0"
        return read(site)

    cluster.embed_driver(heartbeat_timeout=2)
    reader = cluster.spawn("r", serve, join=rounds.serve, rejoin=True)
    trainer = lead(cluster, train, 1)
    assert trainer.event() == ()
    reader.freeze(), trainer.event(), reader.thaw(), reader.say()
    if later == "the same name":
        assert reader.result() == [1]
    else:
        assert caught(reader.result).names == ("layer1",)


def test_a_reader_that_is_cut_off_does_not_end_as_if_all_were_well(cluster):
    def cut_off():
        def refuse(*_):
            raise ConnectionRefusedError

        framing.connect = refuse

    reader = cluster.spawn("r", list, join=rounds.serve, before=cut_off)
    trainer = lead(cluster, lambda c: push(c, [0]) or c.close(), 1, seconds=1)
    assert trainer.result() == ("r",)
    assert isinstance(caught(reader.result), rounds.PushMissed)


def test_readers_that_hold_the_gil_as_the_run_ends_have_missed_nothing(cluster):
    def train(coordinator):
        push(coordinator, [0])
        tell(coordinator.flush()), hear()

    def read_and_hold(site):
        for _ in site:
            tell()
            ctypes.PyDLL(None).sleep(4)
        return "ended"

    trainer = cluster.spawn("w0", train, join=rounds.coordinate, min_tasks=5)
    readers = [cluster.spawn(f"w{i}", read_and_hold, join=rounds.serve) for i in range(1, 5)]
    assert trainer.event() == () and [reader.event() for reader in readers]
    trainer.say()
    assert [reader.result() for reader in readers] == ["ended"] * 4
