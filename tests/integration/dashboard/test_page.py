"""The page in a real browser, in the states in which it could mislead or become unreadable."""

import itertools
import os
import re
import signal
import socket
import statistics
import subprocess
import time
from types import SimpleNamespace

import pytest

from groupcomm import rounds
from groupcomm.dashboard.metrics import exposition
from groupcomm.dashboard.server import Dashboard
from groupcomm.protocol import messages as m
from groupcomm.transport.addresses import parse_drivers
from groupcomm.transport.control.commands import ask, read_answer
from tests import browser
from tests.cluster import COMMAND, PATIENCE, command, hear, tell, until
from tests.survey import MadeUpNetwork


def test_it_names_who_is_awaited_at_the_start_and_at_a_safe_point(cluster, page):
    def work(group):
        group.sync(0, wait_for=["x"])

    cluster.spawn("w0", work, min_tasks=2)
    until(lambda: page.text("waits") == "The group waits at its start for 1 more to join.")
    report = m.LauncherReport("launcher", "", ("w0", "w1"), 2)
    ask(parse_drivers(cluster.address), m.Command("launch", launcher=report), PATIENCE)
    until(lambda: page.text("waits") == "The group waits at its start for w1 to join.")
    cluster.spawn("w1", work, min_tasks=2)
    until(lambda: page.text("waits") == "The group waits at its safe point for x to join.")
    assert not cluster.status()["repairing"]


def test_after_a_pause_it_soon_names_one_of_two_equal_stragglers_and_keeps_to_it(cluster, page):
    def work(group):
        group.barrier()
        if group.task == "w0":
            hear()  # a checkpoint
        for step in itertools.count():
            time.sleep(0.1 if group.task in ("w1", "w2") else 0.01)  # stands in for the computation
            group.barrier()
            if step % 10 == 0 and group.task == "w0":
                tell()

    workers = cluster.start(4, work)
    until(lambda: page.text("straggler") == "w0")
    workers[0].say()
    until(lambda: page.text("straggler") in ("w1", "w2"))
    while workers[0].pipe.poll():
        workers[0].event()
    assert len({(workers[0].event(), page.text("straggler")) for _ in range(5)}) == 1


def test_it_tells_the_truth_across_restarts_of_the_driver(cluster, page):
    workers = cluster.start(2, lambda group: hear())
    until(lambda: page.text("members") == "2")
    workers[1].kill()
    until(lambda: "w1 failed" in page.text("timeline"))
    cluster.kill_daemon()
    until(lambda: "does not answer" in page.text("notice"))
    page.emulate(400)
    page.run("scrollTo(0, 1e6)")
    assert page.run("return scrollY") > 100 and page.boxes("#notice")[0]["top"] >= 0
    cluster.start_daemon(*page.flags, "--state", cluster.folder / "state")
    until(lambda: not page.text("notice"))
    assert "w1 failed" in page.text("timeline")
    assert page.text("tasks").splitlines()[1].split("\t")[4:11] == ["\N{EN DASH}"] * 7
    cluster.kill_daemon()
    cluster.start_daemon(*page.flags)
    until(lambda: "no groups" in page.text("notice"))
    assert page.text("members") == "0" and not page.text("tasks") + page.text("timeline")


def test_a_refused_password_is_called_that_and_stays_so(cluster, chromium, blank):
    def count_polls():
        entries = blank.run("return performance.getEntriesByType('resource')")
        return sum(each["name"].endswith("status.json") for each in entries)

    cluster.embed_driver()
    with Dashboard(cluster.driver, "127.0.0.1:0") as server:
        server.password = "first"
        chromium.get(server.url.replace("//", "//user:first@"))
        until(lambda: "no groups" in blank.text("notice"))
        server.password = "second"
        until(lambda: "refuses the password" in blank.text("notice"))
        polls = count_polls()  # the browser drops a refused password, and then asks with none
        until(lambda: count_polls() >= polls + 2)
        blank.look("password")
        assert "refuses the password" in blank.text("notice")


def test_it_and_the_metrics_show_regions_rates_relays_and_the_slow_link(chromium, blank):
    def status():
        return read_answer(network.driver.run_command(m.Command("status"), network.now))

    network = MadeUpNetwork(lambda one, other: 5e7 if (one - other) % 2 == 0 else 5e6)
    network.join(range(4))
    relayed = (m.LinkVitals("w2", relay="w3"),)
    network.say(0, m.Vitals(calls=1, calls_per_second=1, call_latency=0.0015, links=relayed))
    with Dashboard(
        SimpleNamespace(_keys=None, status=status, _advertise_page=str), "127.0.0.1:0"
    ) as server:
        chromium.get(server.url)
        page = blank
        until(lambda: "is slow: 40 Mbit/s, where 400 Mbit/s is usual" in page.text("waits"))
        assert page.text("links").splitlines()[0].endswith("region-1\t\N{EN DASH}\trelayed by w3")
        assert page.text("latency") == "1.5 ms"
    assert set(exposition(status()).decode().splitlines()) >= {
        'groupcomm_task_region{group="default",region="region-2",task="w3"} 1.0',
        'groupcomm_link_bytes_per_second{group="default",peer="w1",task="w0"} 5e+06',
        'groupcomm_link_slow{group="default",peer="w1",task="w0"} 1.0',
        'groupcomm_link_relay{group="default",peer="w2",relay="w3",task="w0"} 1.0',
        'groupcomm_task_call_latency_seconds{group="default",task="w0"} 0.0015',
    }


def overlap(one, other):
    sides = ("left", "right"), ("top", "bottom")
    return all(one[low] < other[high] and other[low] < one[high] for low, high in sides)


LONG_NAMES = [f"gke-training-pool-a100-7f3c9d21-x4kq-9c-w{number:02}" for number in range(25)]


def test_long_names_can_be_told_apart_and_their_states_are_in_view(cluster, page):
    def work(group):
        if group.task == LONG_NAMES[24]:
            raise ValueError("the loss is not a number")
        hear() if group.task == LONG_NAMES[17] else group.barrier()

    for number, name in enumerate(LONG_NAMES):
        region = {"GROUPCOMM_REGION": f"europe-west{number % 2}", "GROUPCOMM_TRANSPORT": "tcp"}
        cluster.spawn(name, work, region, min_tasks=25)
    until(lambda: page.text("members") == "24" and page.text("straggler") == LONG_NAMES[17])
    for width in page.widths("long names"):
        labels, (canvas,) = page.boxes("#tree text"), page.boxes("#canvas")
        assert len(labels) == 24 + 2 + 2 + 1 and min(label["height"] for label in labels) >= 12
        assert not any(itertools.starmap(overlap, itertools.combinations(labels, 2)))
        assert max(label["right"] for label in labels) <= canvas["right"]
        assert {text[-3:] for text in page.texts("#tree text")} >= {n[-3:] for n in LONG_NAMES[:24]}
        assert sorted(page.texts("#tasks td:nth-child(2)")) == LONG_NAMES
        assert max(cell["right"] for cell in page.boxes("#tasks td:nth-child(3)")) <= width
        assert min(cell["width"] for cell in page.boxes("#tasks td:last-child")) >= 150
        tile = page.run("return document.getElementById('straggler')")
        assert tile.get_property("scrollWidth") <= tile.get_property("clientWidth")


def luminance(colour):
    parts = [int(part) / 255 for part in colour[4:-1].split(",")]
    linear = [p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_states_colour_has_enough_contrast(cluster, chromium, blank, scheme):
    script = """const probe = document.body.appendChild(document.createElement("b"));
        probe.className = arguments[0], probe.style.color = `var(--${arguments[1]})`;
        return getComputedStyle(probe).color"""
    states = "running idle waiting finished retiring blocked straggler failed evicted silent spare"
    cluster.embed_driver()
    with Dashboard(cluster.driver, "127.0.0.1:0") as server:
        chromium.get(server.url)
        blank.emulate(1280, scheme)
        for state, ground in itertools.product(states.split(), ("card", "ground")):
            pair = [luminance(chromium.execute_script(script, state, v)) for v in ("state", ground)]
            assert max(pair) / min(pair) >= 4.5, state


def test_it_shows_each_round_with_its_sites_times_and_reasons_as_text(cluster, page):
    def coordinate(coordinator):
        coordinator.round("train", 1, min_responses=1, grace=PATIENCE)
        hear()

    cluster.spawn("lead", coordinate, join=rounds.coordinate, min_tasks=3)
    cluster.spawn("a", lambda site: site.run(lambda _: 1), join=rounds.serve)
    cluster.spawn("b", lambda site: site.run(lambda r: r.fail("<b>no data")), join=rounds.serve)
    name, _, duration, contributors, missing = until(lambda: page.text("rounds")).split("\t")
    assert (name, missing.strip()) == ("1 train", "b: <b>no data")
    assert re.fullmatch(r"[\d.]+ \S?s", duration)
    assert re.fullmatch(r"1: a \([\d.]+ \S?s\)", contributors)


def test_steady_rounds_have_their_own_latency_and_one_straggler_until_the_coordinator_dies(
    cluster, page
):
    def coordinate(coordinator):
        for number in itertools.count():
            coordinator.round("train", number)
            time.sleep(0.15)  # stands in for the coordinator's work, during which the sites idle

    def serve(name, seconds):
        def work(site):
            site.run(lambda _: time.sleep(seconds) or 1)

        cluster.spawn(name, work, join=rounds.serve)

    lead = cluster.spawn("lead", coordinate, join=rounds.coordinate, min_tasks=4)
    for name, seconds in ("a", 0), ("b", 0), ("slow", 0.2):
        serve(name, seconds)
    until(lambda: page.text("straggler") == "slow")
    for number in range(5, 11):
        group = until(lambda n=number: len((found := cluster.status())["rounds"]) >= n and found)
        assert page.text("straggler") == group["straggler"] == "slow"
    latencies = {name: task["call_latency"] for name, task in group["tasks"].items()}
    assert latencies["lead"] == statistics.median(each["duration"] for each in group["rounds"])
    assert latencies["a"] == statistics.median(each["times"]["a"] for each in group["rounds"])
    assert re.search(r"\d+ m?s\s+latency of a round", page.text("figures"))
    page.look("rounds")
    lead.kill()
    until(lambda: page.text("waits") == "The sites wait for a coordinator.")
    assert page.text("straggler") == "none"
    page.look("no coordinator")


def test_it_says_how_a_job_has_ended_and_moves_on_to_the_next(cluster, page):
    workers = cluster.start(2, lambda group: hear(), group="first")
    until(lambda: page.text("members") == "2")
    for worker in workers:
        worker.say()
    until(lambda: page.text("outcome") == "The job has finished.")
    assert "the job finished" in page.text("timeline")
    workers = cluster.start(3, lambda group: hear(), group="second")
    until(lambda: page.text("members") == "3")
    assert not page.text("outcome")
    for worker in workers:
        worker.freeze()
    until(lambda: page.text("waits").startswith("All the tasks are silent"))
    assert page.texts("#tasks td:nth-child(3)") == ["silent"] * 3
    page.look("silent")
    for worker in workers:
        worker.kill()
    until(lambda: page.text("outcome").startswith("The job has died"))
    assert "the job died" in page.text("timeline")
    page.look("died")


@pytest.mark.parametrize(
    ("ending", "words"), [("pass", "has finished"), ("os.kill(os.getpid(), 9)", "has died")]
)
def test_it_keeps_the_last_state_when_the_launcher_ends(tmp_path, blank, ending, words):
    script = f"import os, groupcomm\nwith groupcomm.join():\n open('gate').read()\n {ending}"
    (tmp_path / "job.py").write_text(script)
    os.mkfifo(tmp_path / "gate")
    address = browser.free_address()
    arguments = [*COMMAND, "run", "-n", "1", "--http", address, "job.py"]
    with subprocess.Popen(arguments, cwd=tmp_path) as launcher:
        try:
            blank.open(address)
            until(lambda: blank.text("members") == "1")
            (tmp_path / "gate").write_text("")
            launcher.wait(PATIENCE)
        finally:
            launcher.terminate()
    until(lambda: "after the job had ended" in blank.text("notice"))
    assert words in blank.text("outcome")
    assert blank.run("return document.getElementById('notice').className") == "idle"


def test_a_driver_that_was_frozen_says_that_it_stands_by_and_links_to_the_other(cluster, blank):
    binds, pages = ([browser.free_address() for _ in range(2)] for _ in range(2))
    cluster.address = ",".join(binds)
    for place in range(2):
        flags = "--bind", binds[place], "--http", pages[place], "--heartbeat-timeout", "2"
        cluster.drivers[place] = subprocess.Popen([*COMMAND, "driver", *flags])
    blank.open(pages[1])
    cluster.start(3, lambda group: hear())
    until(lambda: binds[0] in blank.text("notice") and blank.link() == f"http://{pages[0]}/")
    blank.open(pages[0])
    until(lambda: blank.text("members") == "3")
    cluster.drivers[0].send_signal(signal.SIGSTOP)
    second = parse_drivers(binds[1])
    until(
        lambda: ask(second, m.Command("status"), PATIENCE)["groups"].get("default", {}).get("term")
    )
    cluster.drivers[0].send_signal(signal.SIGCONT)
    until(lambda: "stands by" in blank.text("notice") and blank.link() == f"http://{pages[1]}/")
    assert binds[1] in blank.text("notice") and not blank.boxes("main")[0]["height"]
    blank.look("standby")
    assert f"{binds[1]} serves it" in command("status", "--driver", binds[0]).stdout


def test_a_newcomer_that_asks_drivers_in_turn_is_not_evicted_on_the_timeline(cluster, blank):
    binds, address = [browser.free_address() for _ in range(3)], browser.free_address()
    cluster.address = ",".join(binds)

    def start_driver(place, *flags):
        cluster.drivers[place] = subprocess.Popen(
            [*COMMAND, "driver", "--bind", binds[place], *flags]
        )

    start_driver(0, "--http", address)
    blank.open(address)
    cluster.spawn("w0", lambda group: hear(), min_tasks=2)
    until(lambda: "w0" in blank.text("tasks"))
    # While a driver is connected but has not answered, as when it starts, a newcomer holds back.
    with socket.create_server(("127.0.0.1", int(binds[1].rpartition(":")[2]))):
        until(lambda: "waiting" not in blank.text("tasks"))
    start_driver(1)
    cluster.spawn("w1", lambda group: hear(), min_tasks=2)
    until(lambda: blank.text("members") == "2")
    assert blank.text("timeline").endswith("version 1: w0, w1 joined")
    assert len(blank.texts("#timeline li")) == 1
