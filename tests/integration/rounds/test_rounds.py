"""Rounds between real processes."""

import contextlib
import socket
import threading
from functools import partial

import numpy as np
import psutil
import pytest

import groupcomm
from groupcomm import GroupSpec, Job, RoundSpec, rounds
from groupcomm.rounds import remote_functions
from groupcomm.rounds.coordinator import bodies
from tests.cluster import PATIENCE, caught, command, die, hear, sockets, tell, tell_warnings, until

LARGE = 1 << 21


def add_rank(site):
    for request in site:
        request.reply(request.value + int(site.task[1:]), weight=int(site.task[1:]))
    return "ended"


def double(request):
    return 2 * request.value


def sites(cluster, *functions, first=1, **arguments):
    return [
        cluster.spawn(f"s{number}", function, join=rounds.serve, **arguments)
        for number, function in enumerate(functions, first)
    ]


def coordinate(cluster, count, **arguments):
    arguments = {"task": "c", "min_tasks": count + 1, "timeout": PATIENCE} | arguments
    return rounds.coordinate(cluster.address, **arguments)


@pytest.mark.parametrize("length", [0, 3, LARGE])
def test_a_round_gives_the_weighted_mean_and_sites_end_with_the_coordinator(cluster, length):
    workers = sites(cluster, *[add_rank] * 4)
    with coordinate(cluster, 4) as coordinator:
        kept = coordinator.round("train", np.zeros(length, np.float32), op=None).value
        result = coordinator.round("train", np.ones(length, np.float32))
        relayed = coordinator.round("train", np.zeros(length), kind="relay", targets=["s4", "s1"])
    assert result.value.dtype == np.float32 and (result.value == 4).all()
    assert (result.weight, result.contributors) == (10, ("s1", "s2", "s3", "s4"))
    assert all((kept[f"s{n}"] == n).all() for n in range(1, 5)) and (relayed.value == 5).all()
    assert [worker.result() for worker in workers] == ["ended"] * 4


def test_the_dead_the_failed_and_the_absent_are_missing_with_their_reasons(cluster):
    def raises(site):
        for _ in site:
            raise ValueError("no data")

    sites(
        cluster,
        add_rank,
        lambda site: (next(site), die()),
        raises,
        lambda site: site.run(lambda request: 1 / 0),
        lambda site: [request.fail("busy") for request in site],
    )
    with coordinate(cluster, 5) as coordinator:
        targets = [*coordinator.sites, "ghost"]
        result = coordinator.round("train", 0, targets=targets, min_responses=1, grace=PATIENCE)
        assert "closed" in result.missing.pop("s2")
        assert result.missing == {
            "s3": "ValueError: no data",
            "s4": "ZeroDivisionError: division by zero",
            "s5": "busy",
            "ghost": "it is not a site of the group",
        }
        until(lambda: coordinator.sites == ("s1", "s4", "s5"))
        assert caught(coordinator.round, "train", 0).result.contributors == ("s1",)


def test_a_frozen_site_holds_up_nobody_and_is_evicted(cluster):
    cluster.embed_driver(heartbeat_timeout=2)
    _, frozen = sites(cluster, add_rank, add_rank)
    with coordinate(cluster, 2) as coordinator:
        coordinator.round("warm", 0)
        frozen.freeze()
        result = coordinator.round("train", np.zeros(LARGE), min_responses=1, grace=PATIENCE)
        assert result.contributors == ("s1",) and "heartbeat" in result.missing["s2"]
        frozen.thaw()
        assert isinstance(caught(frozen.result), groupcomm.Evicted)


@pytest.mark.parametrize("length", [1, LARGE])
def test_a_late_reply_is_dropped_unless_a_round_asks(cluster, length):
    def slow(site):
        for _ in range(2):
            request = next(site)
            tell()
            hear()
            request.reply(request.value)
            tell(until(lambda request=request: request.cancelled))
        hear()

    _, straggler = sites(cluster, add_rank, slow)
    with coordinate(cluster, 2) as coordinator:
        run = partial(coordinator.round, "train", op=None)
        assert run(np.full(length, 10), min_responses=1).contributors == ("s1",)
        straggler.event(), straggler.say(), straggler.event()
        assert run(np.full(length, 20), min_responses=1, grace=0.2).contributors == ("s1",)
        straggler.event(), straggler.say(), straggler.event()
        result = run(np.full(length, 30), max_age=1)
        assert result.ages == {"s1": 0, "s2": 1} and (result.value["s2"] == 20).all()


def test_a_slow_site_polls_the_newest_push_as_it_was_sent(cluster):
    def infer(site):
        tell(site.poll())
        hear()
        until(lambda: site._session._link.run_is_over)
        return [request.value.max() for request in site], site.poll(), site.closed

    (worker,) = sites(cluster, infer)
    weights = np.zeros(LARGE)
    with coordinate(cluster, 1) as coordinator:
        assert worker.event() is None
        for _ in range(20):
            coordinator.round("weights", weights, min_responses=0)
            weights += 1
    worker.say()
    assert worker.result() == ([19], None, True)


def test_a_push_is_not_lost_to_the_round_that_follows_it(cluster):
    def evaluate(site):
        for request in site:
            if request.name == "weights":
                weights = request.value
            else:
                request.reply(weights)

    sites(cluster, evaluate)
    with coordinate(cluster, 1) as coordinator:
        for version in range(50):
            assert coordinator.round("weights", version, min_responses=0).missing == {}
            assert coordinator.round("evaluate").value == version


def test_a_site_that_joins_is_taken_into_a_relay_and_the_next_round(cluster):
    def holds(site):
        request = next(site)
        tell()
        hear()
        request.reply(1)
        return add_rank(site)

    def relay(coordinator):
        tell(coordinator.round("cycle", 0, kind="relay").value)
        return coordinator.round("train", 0).contributors

    (first,) = sites(cluster, holds)
    leader = cluster.spawn("c", relay, join=rounds.coordinate, min_tasks=2)
    first.event()
    sites(cluster, add_rank, first=2)
    until(lambda: cluster.status()["tasks"]["c"]["acknowledged"] == 2)
    first.say()
    assert (leader.event(), leader.result()) == (3, ("s1", "s2"))


@pytest.mark.parametrize("ending", [die, lambda: 1 / 0])
def test_sites_outwait_a_crash_and_answer_only_the_successor(cluster, ending):
    def holds(site):
        old = next(site)
        tell()
        new = next(site)
        old.reply(-1)
        new.reply(new.value)
        return old.cancelled, list(site)

    def crash(coordinator):
        threading.Thread(target=caught, args=(coordinator.round, "train", 1), daemon=True).start()
        hear()
        ending()

    (worker,) = sites(cluster, holds)
    first = cluster.spawn("c", crash, join=rounds.coordinate, min_tasks=2)
    worker.event()
    assert "live coordinator named 'c'" in str(caught(coordinate, cluster, 0, task="other"))
    first.say()
    first.process.join()
    with coordinate(cluster, 1) as successor:
        assert successor.round("train", 2).value == 2
    assert worker.result() == (True, [])


def test_a_site_says_what_it_waits_for_and_gives_up_at_its_timeout(cluster):
    (worker,) = sites(cluster, list, timeout=6, before=tell_warnings)
    cluster.spawn("c", lambda _: die(), join=rounds.coordinate, min_tasks=2)
    until(lambda: "for a coordinator" in worker.event())
    assert isinstance(caught(worker.result), groupcomm.CollectiveTimeout)


def test_rounds_go_on_without_the_driver_and_a_restarted_one_takes_them_up(cluster, tmp_path):
    cluster.start_daemon("--state", tmp_path, "--heartbeat-timeout", 1)
    survivor, lost = sites(cluster, add_rank, add_rank)
    with coordinate(cluster, 2) as coordinator:
        coordinator.round("train", 0)
        cluster.kill_daemon()
        assert coordinator.round("train", 0).weight == 3
        lost.kill()
        until(lambda: coordinator.sites == ("s1",))
        assert coordinator.round("train", 0).weight == 1
        cluster.start_daemon("--state", tmp_path, "--heartbeat-timeout", 1)
        sites(cluster, add_rank, first=3)
        assert coordinator.wait_for("s3") == ("s1", "s3")
        assert coordinator.round("train", 0).weight == 4
    assert survivor.result() == "ended"


def test_sites_open_no_port_and_the_coordinators_is_fixed(cluster):
    (worker,) = sites(cluster, add_rank)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in str(caught(coordinate, cluster, 1, port=port))
    with coordinate(cluster, 1, port=port) as coordinator:
        coordinator.round("train", 0)
        links = sockets(worker.process.pid)
    assert {link.status for link in links} == {"ESTABLISHED"}
    assert {link.raddr.port for link in links} == {port, int(cluster.address.split(":")[-1])}


def test_a_function_goes_by_name_and_a_closure_only_where_it_is_allowed(cluster):
    def other_python():
        remote_functions.python_version = lambda: "cpython 3.99"

    sites(cluster, rounds.Site.run)
    sites(cluster, rounds.Site.run, first=2, allow_pickle=True)
    sites(cluster, rounds.Site.run, first=3, allow_pickle=True, before=other_python)
    with coordinate(cluster, 3) as coordinator:
        for function in ("tests.integration.rounds.test_rounds:double", double):
            assert coordinator.round("work", 4, op="sum", function=function).value == 24
        offset = 5
        result = caught(coordinator.round, "work", 4, function=lambda r: r.value + offset).result
    assert (result.value, result.contributors) == (9, ("s2",))
    assert (
        "allow_pickle=True" in result.missing["s1"] and "runs cpython 3.99" in result.missing["s3"]
    )


def test_the_job_file_changes_the_kind_even_to_the_users_own(cluster):
    def twice(round):
        first = round.ask(round.targets, round.value)
        return round.ask(first.contributors, first.value, op="sum")

    rounds.register("twice", twice)
    spec = RoundSpec(kind="relay", projects={"mine": RoundSpec(kind="twice", targets=("s2",))})
    cluster.embed_driver(job=Job({"default": GroupSpec(rounds={"train": spec})}))
    for project, expected in ((None, 3), ("mine", 4)):
        workers = sites(cluster, add_rank, add_rank)
        with coordinate(cluster, 2, project=project) as coordinator:
            assert coordinator.round("train", 0).value == expected
            assert coordinator.round("other", 0, op=None).value == {"s1": 1, "s2": 2}
        assert [worker.result() for worker in workers] == ["ended"] * 2


def test_rounds_and_collectives_do_not_share_a_live_group(cluster):
    cluster.embed_driver()
    with coordinate(cluster, 0):
        assert "in use for rounds" in str(caught(groupcomm.join, cluster.address))
    with groupcomm.join(cluster.address) as group:
        assert group.version == 2
        assert "in use for collectives" in str(caught(rounds.serve, cluster.address))


def test_a_retired_site_leaves_between_requests(cluster):
    retiring, _ = sites(cluster, add_rank, add_rank)
    with coordinate(cluster, 2) as coordinator:
        assert command("retire", "s1", "--driver", cluster.address).returncode == 0
        assert isinstance(caught(retiring.result), groupcomm.Retired)
        until(lambda: coordinator.sites == ("s2",))


def start_hub(cluster, count, name="h", **settings):
    address = cluster.address

    def hub(upper):
        lower = rounds.coordinate(address, group=name, min_tasks=count + 1, timeout=PATIENCE)
        return rounds.hub(upper, lower, **settings)

    return cluster.spawn(name, hub, join=rounds.serve)


def test_two_tiers_give_what_one_does_and_end_together(cluster):
    workers = sites(cluster, add_rank, add_rank, group="h") + sites(cluster, add_rank, first=3)
    hub = start_hub(cluster, 2)
    with coordinate(cluster, 2) as coordinator:
        result = coordinator.round("train", 0)
        assert (result.value, result.weight) == (pytest.approx(14 / 6), 6)
        assert coordinator.round("train", 0, op="sum").value == 6
        assert coordinator.round("train", 0, kind="relay").value == 6
        assert "transform" in coordinator.round("train", 0, "relay", transform=abs).missing["h"]
        assert "has no op" in str(
            caught(coordinator.round, "train", 0, op=lambda each, _: max(each))
        )
    assert [worker.result() for worker in (*workers, hub)] == ["ended"] * 3 + [None]


def test_aborts_timeouts_and_the_end_cross_the_tiers(cluster):
    def obey(site):
        for request in site:
            if request.name == "refuse":
                request.fail("bad data", abort=True)
            elif request.name == "hang":
                tell(request.remaining)
                tell(until(lambda request=request: request._cancel_reason))

    (worker,) = sites(cluster, obey, group="h")
    hub = start_hub(cluster, 1)
    with coordinate(cluster, 1) as coordinator:
        assert caught(coordinator.round, "refuse").reason == "s1: bad data"

        slow = caught(coordinator.round, "hang", timeout=3)
        assert "s1: no reply before the timeout" in slow.result.missing["h"]
        assert worker.event() < 3 and worker.event()

        threading.Thread(target=lambda: (worker.event(), coordinator.abort("stop"))).start()
        assert isinstance(caught(coordinator.round, "hang"), groupcomm.RoundAborted)
        assert worker.event() == "stop"

        command("shutdown", "--driver", cluster.address, "--group", "h")
        assert isinstance(caught(hub.result), groupcomm.GroupShutdown)
        until(lambda: not coordinator.sites)


def test_a_weightless_hub_does_no_harm_and_a_shutdown_above_ends_its_sites(cluster):
    def weightless(site):
        return [request.reply(7.0, weight=0) for request in site]

    (worker,) = sites(cluster, weightless, group="h")
    sites(cluster, add_rank, first=2)
    start_hub(cluster, 1)
    with coordinate(cluster, 2) as coordinator:
        assert coordinator.round("train", 0.0).value == 2
        command("shutdown", "--driver", cluster.address, "--group", "default")
        assert worker.result() == [None]


def test_the_coordinators_memory_does_not_grow_with_the_sites(cluster):
    def peak(coordinator):
        for _ in range(2):
            coordinator.round("train", np.ones(LARGE, np.float32))
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    peaks = []
    for count in (4, 24):
        sites(cluster, *[add_rank] * count, group=f"g{count}")
        leader = cluster.spawn(
            "c", peak, join=rounds.coordinate, group=f"g{count}", min_tasks=count + 1
        )
        peaks.append(leader.result())
    # One to three replies are in memory at once, as they happen to arrive. Twenty more would show.
    assert peaks[1] - peaks[0] < 3 * 4 * LARGE


def test_a_reply_behind_stalled_ones_goes_by_way_of_a_file(cluster):
    sites(cluster, add_rank)
    with coordinate(cluster, 1) as coordinator:
        for _ in range(bodies._SLOTS):
            assert coordinator._session._slots.take().result()
        value = np.arange(LARGE + 1.0)
        assert (coordinator.round("train", value).value == value + 1).all()


def test_joining_and_closing_leaves_nothing_behind(cluster):
    def usage():
        return psutil.Process().num_fds(), threading.active_count()

    cluster.embed_driver()
    before = usage()
    for _ in range(10):
        with contextlib.ExitStack() as stack:
            coordinator = stack.enter_context(coordinate(cluster, 0))
            site = stack.enter_context(rounds.serve(cluster.address, task="s1"))
            coordinator.wait_for(1)
            coordinator.round("push", 1, min_responses=0)
            assert next(site).value == 1
    until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))


SCRIPT = """
import os
from groupcomm import rounds
if os.environ["RANK"] == "0":
    coordinator = rounds.coordinate()
    print(coordinator.round("train", 1, min_responses=1, grace=60).missing)
    raise RuntimeError("the coordinator broke")
for request in rounds.serve():
    request.reply(1 / (int(os.environ["RANK"]) - 1))
"""


def test_under_the_launcher_a_bare_loop_names_its_error_and_no_site_waits_in_vain(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = command("run", "-n", 3, tmp_path / "script.py")
    assert "{'w1': 'ZeroDivisionError: division by zero'}" in done.stdout
    assert done.returncode and "the coordinator, w0, has ended for good" in done.stderr


@pytest.mark.parametrize("code", [0, 3])
def test_the_coordinator_decides_the_launchers_exit_code(tmp_path, code):
    ending = SCRIPT.replace('raise RuntimeError("the coordinator broke")', f"exit({code})")
    (tmp_path / "script.py").write_text(ending)
    assert bool(command("run", "-n", 3, tmp_path / "script.py").returncode) == bool(code)
