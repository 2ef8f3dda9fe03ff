"""Sites' own secrets, revocation, rejoining, and what a round tells of its sites."""

import math
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from multiprocessing import forkserver

import pytest

import groupcomm
from groupcomm import AuthenticationError, Evicted, rounds
from groupcomm.dashboard.metrics import exposition
from groupcomm.driver.store import StateStore
from groupcomm.protocol import messages as m
from groupcomm.rounds.messages import link_key
from groupcomm.runtime.session import DriverSession
from groupcomm.transport import keys
from groupcomm.transport.addresses import parse_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.keys import Keys
from groupcomm.transport.links.handshake import MESSAGES, SITE, Dial, Refused
from groupcomm.transport.messages import framing
from tests import ROOT
from tests.cluster import PATIENCE, caught, command, freeze, hear, tell, tell_warnings, until

SECRET = "the job's secret"


def obey(coordinator):
    while order := hear():
        tell(order(coordinator))


def echo(site):
    site.run(lambda request: request.value)


class Federation:
    def __init__(self, cluster, monkeypatch):
        self.cluster = cluster
        forkserver.ensure_running()  # which would keep the variable for later tests
        monkeypatch.setenv("GROUPCOMM_SECRET", SECRET)
        monkeypatch.setenv("XDG_STATE_HOME", str(cluster.folder / "state"))
        monkeypatch.setattr(cluster, "status", self.status)

    def status(self, group="default"):
        drivers = parse_drivers(self.cluster.address)
        return ask(drivers, m.Command("status"), PATIENCE, Keys(SECRET))["groups"].get(group)

    def start(self, **arguments):
        self.lead = self.cluster.spawn(
            "lead", obey, join=rounds.coordinate, secret=SECRET, **arguments
        )
        self.order(lambda _: None)

    def order(self, order):
        self.lead.say(order)
        return self.lead.event()

    def site(self, secret, work=echo, task=None, **arguments):
        return self.cluster.spawn(task, work, join=rounds.serve, secret=secret, **arguments)

    def expect(self, *names):
        until(lambda: self.order(lambda coordinator: coordinator.sites) == names)
        assert self.order(lambda coordinator: coordinator.round("r", 1).contributors) == names

    def command(self, *words):
        done = command(*words, "--driver", self.cluster.address)
        assert done.returncode == 0, done.stderr
        return done


def secret_of(name):
    return Keys(SECRET).site_secret("default", name)


@pytest.fixture
def federation(cluster, monkeypatch):
    return Federation(cluster, monkeypatch)


@pytest.mark.parametrize("tls", ["0", "1"])
def test_sites_serve_with_their_own_secrets_beside_those_with_the_groups(federation, cluster, tls):
    cluster.environment["GROUPCOMM_TLS"] = tls
    cluster.start_daemon()
    federation.start()
    made = command("secret", "--group", "default", "--site", "a").stdout
    federation.site(made), federation.site(secret_of("b"), task="b", forward=True)
    federation.site(Keys(SECRET).group_secret("default"), task="c", forward=True)
    federation.expect("a", "b", "c")


def test_a_sites_secret_does_nothing_else(federation, cluster):
    def with_no_checks_of_its_own():
        DriverSession._check_site = lambda *_: None

    cluster.start_daemon()
    secret = secret_of("a")
    for before in (None, with_no_checks_of_its_own):
        tries = [
            cluster.spawn("a", None, before=before, join=rounds.coordinate, secret=secret),
            cluster.spawn("a", None, before=before, secret=secret),
            federation.site(secret, task="b", before=before),
            federation.site(secret, group="other", before=before),
            federation.site(secret.replace(",a,", ",b,"), before=before),
        ]
        assert all(isinstance(caught(each.result), AuthenticationError) for each in tries)
    for verb in ("status", "evict", "revoke", "shutdown", "store"):
        order = m.Command(verb, "default", "b")
        error = caught(ask, parse_drivers(cluster.address), order, PATIENCE, Keys(secret))
        assert isinstance(error, AuthenticationError)
    assert isinstance(caught(Keys(secret).site_secret, "default", "b"), AuthenticationError)
    assert "or a site's" in str(caught(groupcomm.Driver, secret=secret))
    assert "cut short" in str(caught(Keys, secret[:-3]))


def view_with(site, *others):
    """The coordinator may hear of a join before a site does."""
    state = site._session._link.commit_state
    until(lambda: all(name in state.newest.ranks for name in others))
    return state.newest


def test_a_site_cannot_pose_as_another_on_a_link(federation, cluster):
    def pose(site):
        hear()
        link = site._session._link
        view = view_with(site, "b")
        contact, other = view.coordinator.contact, link_key(view, view.members[view.ranks["b"]])
        place = link.endpoint.address_of(contact), contact.token, link.endpoint.own
        dials = (Dial(*place, kind, other) for kind in (SITE, MESSAGES))
        tell([type(caught(framing.connect, dial, lambda: None)) for dial in dials])
        echo(site)

    cluster.start_daemon()
    federation.start()
    poser, _ = federation.site(secret_of("a"), pose), federation.site(secret_of("b"))
    federation.order(lambda coordinator: coordinator.wait_for(2))
    poser.say()
    assert poser.event() == [Refused, Refused]
    federation.expect("a", "b")


@pytest.mark.parametrize("forged", ["view", "term"])
def test_a_site_cannot_make_a_standby_believe_what_it_has_made_up(federation, cluster, forged):
    def forge(site):
        hear()
        state = site._session._link.commit_state
        view = view_with(site, "b", "c")
        own = replace(view.members[view.ranks["a"]], role=m.COORDINATOR)
        if forged == "view":
            state.newest = replace(view, members=(own,), epoch=view.epoch + 5)
        else:
            site._session._link.follower.term = m.Term(2**62 - 1, "x")
        tell()
        echo(site)

    cluster.start_drivers()
    federation.start()
    federation.site(secret_of("b")), federation.site(secret_of("c"))
    forger = federation.site(secret_of("a"), forge)
    federation.order(lambda coordinator: coordinator.wait_for(3))
    forger.say(), forger.event()
    cluster.kill_driver(0)
    if forged == "view":
        assert "no driver has made the view" in str(caught(forger.result))
    until(lambda: federation.status()["term"] > 1)
    assert federation.status()["term"] < 100
    forger.kill()
    federation.expect("b", "c")


@pytest.mark.parametrize("drivers", ["restarted", "restarted with no state", "taken over"])
def test_a_revoked_site_is_out_for_good_and_a_new_secret_works(federation, cluster, drivers):
    flags = ("--state", cluster.folder) * (drivers == "restarted")
    cluster.start_drivers() if drivers == "taken over" else cluster.start_daemon(*flags)
    federation.start(rejoin=True)
    old, unused = secret_of("a"), secret_of("a")
    revoked = federation.site(old, rejoin=True)
    federation.site(secret_of("b"), rejoin=True)
    federation.expect("a", "b")
    if drivers == "taken over":
        cluster.kill_driver(1)  # so that it has only the members' word
    assert not federation.command("revoke", "a").stderr
    if drivers == "taken over":
        shutil.rmtree(cluster.folder / "state")
    assert isinstance(caught(revoked.result), AuthenticationError)
    federation.expect("b")
    if drivers == "taken over":
        cluster.start_driver(1), cluster.kill_driver(0), cluster.kill_driver(2)
    else:
        federation.lead.kill()
        cluster.kill_daemon(), cluster.start_daemon(*flags)
        assert "revoke" in str(caught(federation.site(old).result))  # before any task can say so
        federation.start()
    until(
        lambda: federation.order(lambda c: c.sites) and (federation.status() or {}).get("members")
    )
    for secret in (old, unused):
        assert "revoke" in str(error := caught(federation.site(secret).result))
        assert isinstance(error, AuthenticationError)
    federation.site(secret_of("a"))
    federation.expect("a", "b")
    assert "revoked: a" in federation.command("status").stdout


def test_a_run_is_founded_with_what_other_drivers_have_stored(federation, cluster):
    def start(place, bind="127.0.0.1:0"):
        return groupcomm.Driver(bind, state=cluster.folder / str(place))

    with start(0) as first, start(1) as second, start(2) as third:
        addresses = [each.address for each in (first, second, third)]
        cluster.address, secret = ",".join(addresses), secret_of("a")
        first.close()
        assert "from later runs" in federation.command("revoke", "a").stderr
    with start(0, addresses[0]):
        # It comes first, and reaches only the driver that has missed the revocation.
        with groupcomm.Driver() as one, groupcomm.Driver() as two:
            partial_list = f"{addresses[0]},{one.address},{two.address}"
        revoked = federation.site(secret, list, driver=partial_list)
        cluster.await_state("a", "waiting")
        joining = {"join": rounds.coordinate, "secret": SECRET, "before": tell_warnings}
        lead = cluster.spawn("lead", lambda coordinator: coordinator.sites, **joining)
        assert "which sites are revoked" in lead.event()
        with start(2, addresses[2]):
            assert lead.result() == ()
            assert isinstance(caught(revoked.result), AuthenticationError)
    with closing(StateStore(cluster.folder / "0")) as store:
        assert [each.revocation.site for each in store.revoked] == ["a"]


def test_revoke_fails_unless_it_is_stored_where_a_later_run_will_look(federation, cluster):
    def revoke(*drivers):
        order = m.Command("revoke", "default", "a", serial=1)
        return ask(parse_drivers([each.address for each in drivers]), order, 2, Keys(SECRET))

    (cluster.folder / "state").touch()  # so that no folder can be made there
    with groupcomm.Driver(state=cluster.folder) as stored, groupcomm.Driver() as unstored:
        assert "--state" in str(caught(revoke, unstored))
        assert "only 1 of the 2 drivers" in str(caught(revoke, stored, unstored))
        (cluster.folder / "state").unlink()
        revoke(stored, unstored)
    (file,) = (cluster.folder / "state").rglob("*.sqlite")
    assert SECRET.encode() not in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    cluster.embed_driver()
    assert "revoke" in str(caught(federation.site(SECRET, task="a").result))


def test_a_fast_clock_does_not_make_an_old_secret_new(federation, cluster, monkeypatch):
    cluster.embed_driver()
    in_an_hour = keys.serial_now() + 3600 * 10**6
    monkeypatch.setattr(keys, "serial_now", lambda: in_an_hour)
    secret = secret_of("a")
    federation.command("revoke", "a")
    assert "dated in the future" in str(caught(federation.site(secret).result))


def test_revoke_says_when_it_may_not_do_what_was_meant(federation, cluster):
    cluster.start_daemon()
    federation.start()
    federation.site(SECRET, task="clinic")
    federation.expect("clinic")
    assert "did you mean 'clinic'" in federation.command("revoke", "clinik").stderr
    assert "under another name" in federation.command("revoke", "clinic").stderr
    assert "is no site" in command("revoke", "lead", "--driver", cluster.address).stderr
    assert "no group" in command("revoke", "a", "--group", "x", "--driver", cluster.address).stderr


def test_a_site_that_waits_for_its_own_name_is_revoked_too(federation, cluster):
    cluster.start_daemon("--heartbeat-timeout", 600)
    federation.start()
    first = federation.site(secret := secret_of("a"))
    federation.expect("a")
    first.freeze()
    second = federation.site(secret, before=tell_warnings)
    assert "may be alive" in second.event()
    federation.command("revoke", "a")
    assert isinstance(caught(second.result), AuthenticationError)


def test_a_site_that_comes_first_cannot_keep_the_coordinator_out(federation, cluster):
    cluster.start_daemon()
    early = federation.site(secret_of("a"), environment={"GROUPCOMM_TLS": "0"})
    cluster.await_state("a", "waiting")
    federation.start()
    assert "differ in GROUPCOMM_TLS" in str(caught(early.result))


def test_a_site_runs_under_a_launcher_that_can_speak_of_no_other_task(federation, cluster):
    cluster.start_daemon()
    federation.start()
    script = cluster.folder / "site_program.py"
    script.write_text("from groupcomm import rounds; print('is', rounds.serve().task)")
    line = "run", "--driver", cluster.address, "-n"
    environment = os.environ | {"GROUPCOMM_SECRET": secret_of("a")}
    assert "is a" in command(*line, 1, script, env=environment).stdout
    assert "lets only 'a' serve" in command(*line, 2, script, env=environment).stderr


def test_stored_revocations_open(federation, cluster):
    shutil.copy(ROOT / "tests/fixtures/driver-state-2.sqlite", cluster.folder / "driver.sqlite")
    with closing(sqlite3.connect(cluster.folder / "driver.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    cluster.start_daemon("--state", cluster.folder)
    assert "revoke" in str(caught(federation.site(SECRET, task="a").result))


@pytest.mark.parametrize("who", ["site", "coordinator"])
def test_with_rejoin_a_task_outlives_an_outage_but_not_an_operator(federation, cluster, who):
    cluster.start_daemon("--heartbeat-timeout", 2)
    federation.start(rejoin=True)
    sites = [federation.site(secret_of(name), rejoin=True) for name in "ab"]
    federation.expect("a", "b")
    task, name = (sites[0], "a") if who == "site" else (federation.lead, "lead")
    task.freeze()
    cluster.await_state(name, "evicted")
    task.thaw()
    until(lambda: federation.order(lambda c: c.sites) and name in federation.status()["members"])
    federation.expect("a", "b")
    assert federation.status()["tasks"][name]["incarnation"] == 2
    federation.command("evict", name)
    if who == "coordinator":
        task.say(lambda coordinator: coordinator.wait_for(3))
    error = caught(task.result)
    assert isinstance(error, Evicted) and error.by_operator


def test_a_round_in_which_the_coordinator_is_evicted_runs_again(federation, cluster):
    def answer_the_second_time(site):
        next(site), tell()
        echo(site)

    cluster.start_daemon("--heartbeat-timeout", 2)
    federation.start(rejoin=True)
    site = federation.site(SECRET, answer_the_second_time, "a")
    federation.order(lambda coordinator: coordinator.wait_for(1))
    federation.lead.say(lambda coordinator: coordinator.round("r", 7).value)
    site.event(), federation.lead.freeze()
    cluster.await_state("lead", "evicted")
    federation.lead.thaw()
    assert federation.lead.event() == 7


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_coordinator_that_was_evicted_delivers_its_push_and_ends_the_run(cluster, call):
    def coordinate(coordinator):
        tell(), hear()
        coordinator.round("weights", bytes(40 << 20), min_responses=0)
        freeze()
        return getattr(coordinator, call)()

    cluster.embed_driver(heartbeat_timeout=2)
    site = cluster.spawn("a", lambda site: [len(each.value) for each in site], join=rounds.serve)
    lead = cluster.spawn("lead", coordinate, join=rounds.coordinate, min_tasks=2, rejoin=True)
    lead.event(), lead.say()
    cluster.await_state("lead", "evicted")
    lead.thaw()
    assert lead.result() == () and site.result()[-1] == 40 << 20


def test_a_coordinator_rejoins_while_it_makes_no_call(cluster):
    def coordinate(coordinator):
        coordinator.round("weights", 7, min_responses=0, retain=True)
        freeze(), hear()

    cluster.embed_driver(heartbeat_timeout=2)
    cluster.spawn("a", list, join=rounds.serve)
    lead = cluster.spawn("lead", coordinate, join=rounds.coordinate, min_tasks=2, rejoin=True)
    cluster.await_state("lead", "evicted")
    lead.thaw()
    assert cluster.spawn("b", lambda site: next(site).value, join=rounds.serve).result() == 7


def test_a_site_that_comes_back_after_the_end_of_the_run_ends_too(federation, cluster):
    cluster.start_daemon("--heartbeat-timeout", 2)
    federation.start()
    site = federation.site(SECRET, task="a", rejoin=True)
    federation.expect("a")
    site.freeze()
    cluster.await_state("a", "evicted")
    federation.lead.say(None), federation.lead.result()
    site.thaw()
    assert site.result() is None


def test_each_site_gets_its_own_value_and_the_result_tells_of_each(cluster):
    def serve(site):
        for request in site:
            if request.name == "train":
                tell(), hear()  # no site answers until all have their requests
            if site.task == "c":
                request.fail("no data")
            else:
                request.reply(request.value, metrics={"auc": math.nan, "site": site.task})

    def coordinate(coordinator):
        tell(coordinator.round("train", values={"a": 1, "b": 3, "c": 0}, min_responses=2, grace=60))
        tell(coordinator.round("rest", 5, targets=["a", "b"], values={"a": 1}, op=None).value)
        assert "'x'" in str(caught(coordinator.round, "r", targets=["a"], values={"x": 1}))
        tell(coordinator.round("relay", 1, "relay").metrics.keys() == {"a", "b"})
        hear()

    lead = cluster.spawn("lead", coordinate, join=rounds.coordinate, min_tasks=4)
    sites = [cluster.spawn(name, serve, join=rounds.serve) for name in "abc"]
    for step in ("event", "say"):
        for site in sites:
            getattr(site, step)()
    result = lead.event()
    assert (result.value, result.missing) == (2, {"c": "no data"})
    assert math.isnan(result.metrics["a"]["auc"]) and result.metrics["b"]["site"] == "b"
    assert result.times.keys() == {"a", "b"} and 0 < max(result.times.values()) <= result.duration
    assert lead.event() == {"a": 1, "b": 5} and lead.event()
    shown = until(lambda: len(found := cluster.status()["rounds"]) == 3 and found)[0]
    assert (shown["name"], shown["contributors"], shown["missing"]) == (
        "train",
        ["a", "b"],
        result.missing,
    )
    assert (shown["duration"], shown["times"]) == (result.duration, result.times)
    metrics = exposition(cluster.driver.status()).decode()
    assert 'round_missing{group="default",reason="no data",round="train",site="c"} 1' in metrics
    assert f'round_duration_seconds{{group="default",round="train"}} {result.duration}' in metrics
    assert 'round_site_seconds{group="default",round="train",site="a"}' in metrics
    assert "missing c: no data" in command("status", "--driver", cluster.address).stdout
