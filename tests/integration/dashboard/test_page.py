"""The page in a real browser, in the states in which it could mislead or become unreadable."""

import itertools
import re
import socket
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
from tests.cluster import PATIENCE, hear, tell, until
from tests.survey import MadeUpNetwork

pytestmark = pytest.mark.skipif(not browser.available(), reason="needs Chromium and its driver")


class Page:
    def __init__(self, chromium):
        self.chromium, self.run = chromium, chromium.execute_script

    def text(self, name):
        return self.run(f"return document.getElementById('{name}').innerText")

    def boxes(self, selector):
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.run(f"return {found}.map(e => e.getBoundingClientRect().toJSON())", selector)

    def emulate(self, width, scheme="light"):
        screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        self.chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


@pytest.fixture(scope="module")
def chromium():
    with browser.open_page("about:blank") as opened:
        yield opened


@pytest.fixture
def page(cluster, chromium):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    page = Page(chromium)
    page.flags = "--http", address
    cluster.start_daemon(*page.flags, "--state", cluster.folder / "state")
    page.emulate(1280)
    until(lambda: socket.socket().connect_ex(("127.0.0.1", int(address[10:]))) == 0)
    chromium.get(f"http://{address}")
    return page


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


def test_a_refused_password_is_called_that(cluster, chromium):
    cluster.embed_driver()
    with Dashboard(cluster.driver, "127.0.0.1:0") as server:
        server.password = "first"
        chromium.get(server.url.replace("//", "//user:first@"))
        until(lambda: "no groups" in Page(chromium).text("notice"))
        server.password = "second"
        until(lambda: "refuses the password" in Page(chromium).text("notice"))


def test_it_and_the_metrics_show_regions_rates_relays_and_the_slow_link(chromium):
    def status():
        return read_answer(network.driver.run_command(m.Command("status"), network.now))

    network = MadeUpNetwork(lambda one, other: 5e7 if (one - other) % 2 == 0 else 5e6)
    network.join(range(4))
    relayed = (m.LinkVitals("w2", relay="w3"),)
    network.say(0, m.Vitals(calls=1, calls_per_second=1, call_latency=0.0015, links=relayed))
    with Dashboard(SimpleNamespace(_keys=None, status=status), "127.0.0.1:0") as server:
        chromium.get(server.url)
        page = Page(chromium)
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


def test_labels_and_remarks_stay_readable_with_many_long_names(cluster, page):
    def work(group):
        if group.rank == 23:
            raise ValueError("the loss is not a number")
        hear()

    for number in range(25):
        region = {"GROUPCOMM_REGION": f"europe-west{number % 2}", "GROUPCOMM_TRANSPORT": "tcp"}
        name = f"gke-training-pool-a100-7f3c9d21-x4kq.c.project.internal-3fa9c1-w{number}"
        cluster.spawn(name, work, region, min_tasks=25)
    until(lambda: page.text("members") == "24")
    for width in (1280, 640, 360):
        page.emulate(width)
        labels = page.boxes("#tree text")
        assert len(labels) == 24 + 2 + 2 + 1 and min(label["height"] for label in labels) >= 12
        assert not any(itertools.starmap(overlap, itertools.combinations(labels, 2)))
        assert min(cell["width"] for cell in page.boxes("#tasks td:last-child")) >= 150
        assert page.run("return document.documentElement.scrollWidth") <= width


def luminance(colour):
    parts = [int(part) / 255 for part in colour[4:-1].split(",")]
    linear = [p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_states_colour_has_enough_contrast(cluster, chromium, scheme):
    script = """const probe = document.body.appendChild(document.createElement("b"));
        probe.className = arguments[0], probe.style.color = `var(--${arguments[1]})`;
        return getComputedStyle(probe).color"""
    states = "running idle waiting finished retiring blocked straggler failed evicted"
    cluster.embed_driver()
    with Dashboard(cluster.driver, "127.0.0.1:0") as server:
        chromium.get(server.url)
        Page(chromium).emulate(1280, scheme)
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
