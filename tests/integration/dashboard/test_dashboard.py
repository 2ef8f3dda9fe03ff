"""What `status`, the page and the metrics show of a running job."""

import json
import socket
import subprocess
import time
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import groupcomm
from groupcomm import rounds
from groupcomm.dashboard.server import Dashboard
from groupcomm.runtime import vitals
from tests import ROOT, browser
from tests.cluster import COMMAND, caught, command, hear, tell, until

JOB = ROOT / "tests" / "fixtures" / "job-1.toml"


def get(url, **headers):
    with build_opener(ProxyHandler({})).open(Request(url, headers=headers)) as answer:
        return answer.read().decode()


def train(group):
    while True:
        time.sleep(0.1 if group.task == "w2" else 0.01)  # stands in for the computation
        group.allreduce(np.ones(1000))


@pytest.fixture
def page(cluster):
    cluster.embed_driver(job=JOB)
    with Dashboard(cluster.driver, "127.0.0.1:0") as page:
        yield page.url


def test_status_and_the_metrics_name_the_straggler_and_show_each_tasks_life(cluster, page):
    cluster.start(4, train)
    until(lambda: cluster.status()["straggler"] == "w2")
    task = until(lambda: (task := cluster.status()["tasks"]["w0"])["bytes_per_second"] and task)
    assert task["hostname"] == socket.gethostname() and task["state"] == "running"
    assert all(
        task[key] > 0 for key in ("cpus", "memory", "memory_used", "disk", "uptime", "calls")
    )
    until(lambda: "straggler: w2" in command("status", "--driver", cluster.address).stdout)
    samples = {
        (sample.name, sample.labels.get("task") or sample.labels.get("state")): sample.value
        for family in text_string_to_metric_families(get(f"{page}/metrics"))
        for sample in family.samples
        if sample.labels["group"] == "default"
    }
    assert samples["groupcomm_members", None] == samples["groupcomm_tasks", "running"] == 4
    assert samples["groupcomm_task_sent_bytes_total", "w0"] >= task["bytes_sent"]
    assert json.loads(get(f"{page}/status.json"))["groups"]["default"]["version"] == 1


def test_status_shows_who_is_stuck_in_recv(cluster):
    cluster.start(3, lambda group: hear() if group.rank == 1 else group.recv(1))
    until(lambda: (cluster.status() or {}).get("straggler") == "w1")
    task = until(lambda: (task := cluster.status()["tasks"]["w0"])["waiting_for"] and task)
    assert (task["waiting_in"], task["waiting_for"]) == ("recv(source=w1, tag=0)", ["w1"])


def test_the_wait_at_the_end_of_a_long_step_shows_all_through_the_next(monkeypatch):
    now = 0
    monkeypatch.setattr(vitals, "time", SimpleNamespace(monotonic=lambda: now, time=time.time))
    gauge, shares = vitals.Gauge(), []
    for now in range(1, 60):
        steps, into = divmod(now, 13)  # 10 s of work, then 3 s of waiting
        figures = vitals.Figures(calls=steps, waited=3 * steps + max(0, into - 10))
        shares.append(gauge.read(figures).waiting_share)
    assert min(shares[13:]) == 3 / 13


def test_one_long_pause_is_forgotten_soon_after_short_steps_resume(monkeypatch):
    now = 0
    monkeypatch.setattr(vitals, "time", SimpleNamespace(monotonic=lambda: now, time=time.time))
    gauge, shares = vitals.Gauge(), []
    for now in range(1, 60):
        figures = vitals.Figures(calls=5 * max(0, now - 30), waited=min(now, 30))
        shares.append(gauge.read(figures).waiting_share)
    assert shares[29] == 1 and max(shares[36:]) == 0


def test_status_shows_whom_a_round_waits_for(cluster):
    cluster.spawn("quick", lambda site: site.run(lambda _: 1), join=rounds.serve)
    cluster.spawn("slow", lambda site: (next(site), hear()), join=rounds.serve)
    cluster.spawn("c", lambda it: it.round("train"), join=rounds.coordinate, min_tasks=3)
    until(lambda: (cluster.status() or {}).get("straggler") == "slow")
    until(lambda: cluster.status()["tasks"]["c"]["waiting_for"] == ["slow"])


def test_the_server_is_read_only_and_its_health_is_the_drivers(cluster, page):
    assert get(f"{page}/health") == "ok\n"
    assert caught(get, f"{page}/../pyproject.toml").code == 404
    assert caught(get, page, Host="elsewhere.example").code == 403
    assert caught(build_opener(ProxyHandler({})).open, page, b"evict").code == 501
    cluster.driver.close()
    assert caught(get, f"{page}/health").code == 503


def test_run_serves_the_page(tmp_path):
    (tmp_path / "train.py").write_text("import groupcomm\ng = groupcomm.join()\nwhile 1: g.sync(0)")
    arguments = [*COMMAND, "run", "-n", "1", "--http", "127.0.0.1:0", tmp_path / "train.py"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as run:
        try:
            url = run.stderr.readline().split()[-1]
            until(lambda: '"members": ["w0"]' in get(f"{url}/status.json"))
        finally:
            run.terminate()


@pytest.mark.skipif(not browser.available(), reason="needs Chromium and its driver")
def test_the_page_follows_the_job_and_shows_users_text_as_text(cluster, page):
    def fail(group):
        tell()
        hear()
        raise ValueError("<b>x</b>")

    def drawn():
        return chromium.execute_script(
            "return [...document.querySelectorAll('#tree [data-task]')].map(e => e.dataset.task)"
        )

    def text(name):
        return chromium.execute_script(f"return document.getElementById('{name}').textContent")

    assert "<b>x</b>" in str(caught(groupcomm.join, cluster.address, task="<b>x</b>"))
    workers = [cluster.spawn(f"w{i}", fail if i == 4 else train, min_tasks=5) for i in range(5)]
    with browser.open_page(page) as chromium:
        until(lambda: sorted(drawn()) == ["w0", "w1", "w2", "w3", "w4"])
        until(lambda: "wait for w4 in allreduce" in text("waits"))
        workers[4].say()
        until(lambda: "ValueError: <b>x</b>" in text("timeline") and "<b>x</b>" in text("tasks"))
        assert chromium.find_elements("css selector", "#tasks b, #timeline b") == []
        until(lambda: text("straggler") == "w2")
        workers[1].kill()
        until(lambda: sorted(drawn()) == ["w0", "w2", "w3"])
        loaded = chromium.execute_script("return performance.getEntriesByType('resource')")
        assert all(entry["name"].startswith(page) for entry in loaded)
        assert chromium.get_log("browser") == []
        cluster.driver.close()
        until(lambda: "does not answer" in text("notice"))
