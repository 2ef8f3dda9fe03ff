"""A coordinator serves its sites from a fixed number of threads, and none holds up another."""

import os
import resource
import threading

import numpy as np
import psutil
import pytest

from groupcomm import rounds
from groupcomm.rounds.coordinator import bodies, link_threads
from groupcomm.transport.messages import framing
from tests.cluster import PATIENCE, freeze, hear, tell

SECRET = "the job's"
LARGE = 1 << 20  # in float64, more than a socket's buffers hold
STALLED = link_threads.BULK_THREADS + link_threads.SLOW_THREADS + 2  # more than all its pollers


def obey(coordinator):
    while order := hear():
        tell(order(coordinator))


def echo(site):
    for request in site:
        if request.name != "push":
            request.reply(request.value)


def stop_within_a_reply(nbytes):
    """Has a site freeze once, when it has written that much of the first longer part."""

    def before():
        write, once = framing._write_bytes_steps, threading.Lock()

        def write_with_a_stop(link, data):
            if len(data) > nbytes and once.acquire(blocking=False):
                yield from write(link, data[:nbytes])
                freeze()
                data = data[nbytes:]
            yield from write(link, data)

        framing._write_bytes_steps = write_with_a_stop

    return before


def take_low_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
    while os.dup(0) < 1024:
        pass


@pytest.mark.parametrize("tls", ["0", "1"])
def test_stalled_sites_take_no_threads_and_hold_up_nobody(cluster, tls):
    cluster.environment = {"GROUPCOMM_TLS": tls, "GROUPCOMM_SECRET": SECRET}
    cluster.embed_driver(secret=SECRET, heartbeat_timeout=600)
    leader = cluster.spawn("c", obey, before=take_low_descriptors, join=rounds.coordinate)

    def sites(prefix, count, before=None):
        names = [f"{prefix}{number}" for number in range(count)]
        workers = [cluster.spawn(name, echo, before=before, join=rounds.serve) for name in names]
        leader.say(lambda coordinator: coordinator.wait_for(names))
        leader.event()
        return dict(zip(names, workers, strict=True))

    def ask(length, name="echo", **settings):
        def order(coordinator):
            value = np.arange(float(length))
            result = coordinator.round(name, value, op=None, **settings)
            assert all(np.array_equal(reply, value) for reply in (result.value or {}).values())
            return set(result.contributors)

        leader.say(order)
        return leader.event()

    threads = psutil.Process(leader.process.pid).num_threads
    healthy = sites("healthy", 1).keys()
    assert ask(LARGE) == healthy
    with_one_site = threads()

    in_head = sites("head", STALLED, stop_within_a_reply(8))
    in_body = sites("body", STALLED, stop_within_a_reply(1000))
    for worker in in_head.values():
        worker._await_stop()
    unread = sites("unread", STALLED)
    assert ask(0, targets=list(unread)) == unread.keys()
    for worker in unread.values():
        worker.freeze()
    # With `max_age`, the requests outlast the round.
    assert ask(LARGE, targets=[*healthy, *in_body, *unread], min_responses=1, max_age=1) == healthy
    for worker in in_body.values():
        worker._await_stop()

    ask(LARGE // 4, "push", min_responses=0)
    assert ask(LARGE // 4, min_responses=1) == healthy
    assert threads() == with_one_site

    stalled = in_head | in_body | unread
    for worker in stalled.values():
        worker.thaw()
    assert ask(LARGE // 16) == {*healthy, *stalled}
    assert threads() == with_one_site


@pytest.mark.parametrize("work", ["file", "description"])
def test_slow_work_for_some_sites_holds_up_no_other(cluster, monkeypatch, work):
    owner, name, value = {
        "file": (bodies.StoredBody, "_open_file", np.ones(LARGE // 16)),
        "description": (framing.RawHead, "parse", "x" * LARGE),
    }[work]
    original, begun, go_on = getattr(owner, name), threading.Event(), threading.Event()

    def slowly(self):
        if work == "file" or len(self.data) > LARGE:
            begun.set()
            assert go_on.wait(PATIENCE)
        return original(self)

    monkeypatch.setattr(owner, name, slowly)
    monkeypatch.setattr(bodies, "_SLOTS", 0)
    slow = [f"s{number}" for number in range(STALLED)]
    for task in ("healthy", *slow):
        cluster.spawn(task, echo, join=rounds.serve)
    with rounds.coordinate(cluster.address, min_tasks=STALLED + 2, timeout=PATIENCE) as coordinator:
        try:
            values = dict.fromkeys(slow, value) | {"healthy": 0}
            coordinator.round("slow", values=values, op=None, min_responses=1, max_age=1)
            assert begun.wait(PATIENCE)
            assert coordinator.round("quick", 1, targets=["healthy"]).value == 1
        finally:
            go_on.set()
        assert coordinator.round("quick", 1, op="sum").value == STALLED + 1
