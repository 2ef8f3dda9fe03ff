"""Secrets at every door, and encrypted links."""

import base64
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys

import numpy as np
import pytest

import groupcomm
from groupcomm import AuthenticationError, ConfigError, GroupSpec, Job, OperatorSpec, rounds
from groupcomm.protocol.messages import Command
from groupcomm.transport.addresses import Address, parse_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.keys import Keys, read_secret
from groupcomm.transport.links.handshake import MESSAGES, Dial, make_credentials
from groupcomm.transport.messages import framing
from tests import namespaces
from tests.cluster import caught, command, die, hear, tell, tell_warnings, until
from tests.integration.driver.test_server import step, step_on_request
from tests.integration.test_reference import join_without_the_extension

SECRET = "the right secret"
TLS = {"GROUPCOMM_TRANSPORT": "tcp", "GROUPCOMM_TLS": "1"}
needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root, ip, tc, nft")


@pytest.fixture
def guarded(cluster):
    cluster.embed_driver(secret=SECRET)
    cluster.environment["GROUPCOMM_SECRET"] = SECRET
    return cluster


def as_holder(secret, *arguments, **more):
    return command(*arguments, env=os.environ | {"GROUPCOMM_SECRET": secret} | more)


@pytest.mark.parametrize(("secret", "cause"), [("wrong", "not that of"), (None, "needs a secret")])
def test_a_wrong_or_missing_secret_is_refused_and_the_job_goes_on(guarded, secret, cause):
    workers = guarded.start(2, step_on_request)
    assert step(workers) == (2, 1)
    for enter in (groupcomm.join, rounds.serve):
        error = caught(enter, guarded.address, task="w0", secret=secret)
        assert isinstance(error, AuthenticationError) and cause in str(error)
    for arguments in (["status"], ["shutdown"], ["run", "-n", 1, "-m", "absent"]):
        done = as_holder(secret or "", *arguments[:1], "--driver", guarded.address, *arguments[1:])
        assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
    assert step(workers) == (2, 1)


def test_a_task_with_a_secret_does_not_settle_for_a_driver_without(cluster):
    cluster.embed_driver()
    assert "has no secret" in str(caught(groupcomm.join, cluster.address, secret=SECRET))


def test_a_groups_secret_opens_that_group_alone(guarded):
    east = as_holder(SECRET, "secret", "--group", "east").stdout.strip()
    with (
        groupcomm.join(guarded.address, group="west", secret=SECRET),
        rounds.coordinate(guarded.address, group="east", secret=SECRET) as coordinator,
    ):
        environment = {"GROUPCOMM_SECRET": east}
        guarded.spawn(
            "s", lambda s: s.run(lambda _: 7), environment, join=rounds.serve, group="east"
        )
        coordinator.wait_for(1)
        assert coordinator.round("work").value == 7
        for secret in (east, east.replace("group:east", "group:west")):
            error = caught(groupcomm.join, guarded.address, group="west", secret=secret)
            assert isinstance(error, AuthenticationError)
        until(lambda: guarded.status("east")["rounds"])
        shown = as_holder(east, "status", "--driver", guarded.address).stdout
        assert "group east" in shown and "group west" not in shown
        for arguments in (["status", "--group", "west"], ["shutdown"]):
            assert "refused" in as_holder(east, *arguments, "--driver", guarded.address).stderr
        for verb in ("status", "topology"):
            order, keys = Command(verb, "wes"), Keys(Keys(SECRET).group_secret("wes"))
            error = caught(ask, parse_drivers(guarded.address), order, 30, keys)
            assert str(error) == "the driver has no group 'wes'"


def test_the_admin_secret_keeps_the_commands_from_tasks(cluster, tmp_path):
    cluster.embed_driver(secret=SECRET, admin_secret="admin")
    worker = cluster.spawn("w0", lambda group: (tell(), hear()), secret=SECRET)
    worker.event()
    for verb in ("retire", "evict", "shutdown", "excuse"):
        order = Command(verb, "default", "w0")
        error = caught(ask, parse_drivers(cluster.address), order, 30, Keys(SECRET))
        assert isinstance(error, AuthenticationError)
    assert "running" in as_holder(SECRET, "status", "--driver", cluster.address).stdout
    (tmp_path / "admin").write_text("\ufeffadmin\r\n")
    flags = "--driver", cluster.address, "--admin-secret-file", tmp_path / "admin"
    assert as_holder(SECRET, "evict", "w0", *flags).returncode == 0
    assert cluster.status()["tasks"]["w0"]["state"] == "evicted"


def test_run_makes_a_secret_and_keeps_the_admins_from_its_tasks(tmp_path):
    (tmp_path / "show.py").write_text(
        "import os, groupcomm\n"
        "print(len(os.environ.pop('GROUPCOMM_SECRET')), 'GROUPCOMM_ADMIN_SECRET' in os.environ)\n"
        "groupcomm.join()"
    )
    done = as_holder("", "run", "-n", 1, tmp_path / "show.py", GROUPCOMM_ADMIN_SECRET="admin")
    assert done.stdout == "[w0] 64 False\n" and "AuthenticationError" in done.stderr


def test_a_secret_is_private_and_shows_in_no_log_status_or_state(cluster, tmp_path):
    file = tmp_path / "new" / "job.secret"
    assert command("secret", file).stdout == "" and stat.S_IMODE(file.stat().st_mode) == 0o600
    secret = file.read_text().strip()
    assert "File exists" in command("secret", file).stderr and file.read_text().strip() == secret
    flags = "--secret-file", file, "--state", tmp_path / "state", "--log-level", "debug"
    cluster.start_daemon(*flags, stderr=subprocess.PIPE)
    assert cluster.run(2, lambda group: group.allreduce(1), secret=secret) == [2, 2]
    status = command("status", "--json", "--driver", cluster.address, "--secret-file", file).stdout
    cluster.daemon.terminate()
    written = cluster.daemon.communicate()[1] + (tmp_path / "state" / "driver.sqlite").read_bytes()
    assert "w1" in status and secret not in status
    assert secret.encode() not in written and Keys(secret).credential("default") not in written


@pytest.mark.parametrize("flag", ["--bind", "--http"])
def test_off_loopback_the_driver_needs_a_secret(flag):
    done = command("driver", "--bind", "127.0.0.1:0", flag, "0.0.0.0:0")
    assert done.returncode == 1 and "without a secret" in done.stderr


@needs_namespaces
def test_off_loopback_the_page_needs_its_password(cluster):
    fetch = (
        "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]);"
        "c.request('GET', sys.argv[2], headers={'Authorization': sys.argv[3]});"
        "print(c.getresponse().status)"
    )
    page = f"{namespaces.DRIVER_HOST}:7571"
    password = as_holder(SECRET, "secret", "--page").stdout.strip()
    basic = base64.b64encode(f"any:{password}".encode()).decode()
    with namespaces.Hosts(1) as hosts:
        environment = os.environ | {"GROUPCOMM_SECRET": SECRET}
        cluster.start_daemon("--http", page, prefix=hosts.prefix("hub"), env=environment)
        for path, authorization, code in (
            ("/", "", 401),
            ("/status.json", f"Bearer {SECRET}", 401),
            ("/metrics", "Basic !", 401),
            ("/metrics", f"Bearer {password}", 200),
            ("/", f"Basic {basic}", 200),
            ("/health", "", 200),
        ):
            asking = [*hosts.prefix(0), sys.executable, "-c", fetch, page, path, authorization]
            assert int(subprocess.check_output(asking)) == code


@pytest.mark.parametrize("tls", [False, True])
def test_a_data_link_needs_the_groups_key(guarded, tls):
    def work(group):
        tell(group._dispatcher.membership.listener.contact)
        step_on_request(group)

    def dial(secret, group="default", meant=0):
        key, address = Keys(secret).link_key(group), Address("127.0.0.1", contacts[0].port)
        own = make_credentials(key, tls)
        dialled = Dial(address, contacts[meant].token, own, MESSAGES, b"")
        framing.connect(dialled, lambda: None).close()

    workers = guarded.start(2, work, environment=TLS | {"GROUPCOMM_TLS": str(tls)})
    contacts = [worker.event() for worker in workers]
    dial(SECRET)
    assert isinstance(caught(dial, SECRET, meant=1), OSError)
    assert all(
        isinstance(caught(dial, *wrong), OSError) for wrong in (["wrong"], [SECRET, "other"])
    )
    assert step(workers) == (2, 1)


@pytest.mark.parametrize("extension", [True, False])
def test_everything_works_and_heals_over_tls(guarded, extension):
    def work(group):
        large = np.arange(700_001.0)
        for length in (0, 1, 2047, 2048, 2049, len(large)):
            assert (group.allreduce(large[:length]) == 3 * large[:length]).all()
        group.send(large, (group.rank + 1) % 3)
        assert (group.recv((group.rank - 1) % 3) == large).all()
        group.barrier()
        if group.task == "w1":
            die()
        return group.allreduce(large)[-1], group.broadcast("text" * 99_999)[-4:]

    joining = {} if extension else {"join": join_without_the_extension}
    assert guarded.run(3, work, [1], environment=TLS, **joining) == [(1_400_000, "text")] * 2


def test_ctrl_c_ends_a_call_over_tls(guarded):
    def work(group):
        while group.allreduce(np.ones(500_000))[0] == 2:
            tell()

    interrupted, survivor = guarded.start(2, work, environment=TLS)
    interrupted.event()
    interrupted.signal(signal.SIGINT)
    assert isinstance(caught(interrupted.result), KeyboardInterrupt) and survivor.result() is None


def test_rounds_work_over_tls_and_all_must_agree_on_it(guarded):
    def lead(coordinator):
        tell([coordinator.round("work", np.ones(n)).value.sum() for n in (1, 1 << 20) * 3])
        hear()

    guarded.spawn("s", lambda site: site.run(lambda r: r.value), TLS, join=rounds.serve)
    leader = guarded.spawn("c", lead, TLS, join=rounds.coordinate, min_tasks=2)
    assert leader.event() == [1, 1 << 20] * 3
    plain = guarded.spawn("p", lambda _: None, {"GROUPCOMM_TLS": "0"}, join=rounds.serve)
    assert "differ in GROUPCOMM_TLS" in str(caught(plain.result))


def test_rounds_on_one_host_do_not_load_tls(guarded, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, threading\n"
        "from groupcomm import rounds\n"
        "serve = lambda: rounds.serve(task='s').run(lambda request: 7)\n"
        "threading.Thread(target=serve, daemon=True).start()\n"
        "with rounds.coordinate(task='c', min_tasks=2) as coordinator:\n"
        "    print(coordinator.round('work').value, 'OpenSSL' in sys.modules)\n"
    )
    environment = os.environ | {"GROUPCOMM_SECRET": SECRET, "GROUPCOMM_DRIVER": guarded.address}
    shown = subprocess.check_output([sys.executable, tmp_path / "job.py"], env=environment)
    assert shown == b"7.0 False\n"


@needs_namespaces
@pytest.mark.skipif(not shutil.which("tcpdump"), reason="needs tcpdump")
@pytest.mark.parametrize("tls", ["0", ""])
def test_between_hosts_a_capture_shows_no_payload_unless_tls_is_off(cluster, tmp_path, tls):
    (tmp_path / "job.py").write_text(
        "import sys, groupcomm, numpy\n"
        "from groupcomm import rounds\n"
        "value = lambda kind: numpy.frombuffer(kind * 10_000, numpy.uint8)\n"
        "with groupcomm.join(group='NAME-ON-THE-CONTROL-LINK', min_tasks=2) as group:\n"
        "    group.allreduce(value(b'REDUCED!'), 'max')\n"
        "    group.send(value(b'MESSAGE!'), 1 - (rank := group.rank)), group.recv(1 - rank)\n"
        "if rank:\n"
        "    rounds.serve(timeout=60).run(lambda request: value(b'REPLIED!'))\n"
        "else:\n"
        "    with rounds.coordinate(min_tasks=2) as coordinator:\n"
        "        coordinator.round('work', value(b'REQUEST!'), op='none')\n"
    )
    environment = os.environ | {"GROUPCOMM_SECRET": SECRET, "GROUPCOMM_TLS": tls}
    capture, last = tmp_path / "capture", "THE-LAST-PACKET"
    with namespaces.Hosts(2) as hosts, capture.open("wb") as file:
        cluster.address = f"{namespaces.DRIVER_HOST}:0"
        cluster.start_daemon(prefix=hosts.prefix("hub"), env=environment)
        environment["GROUPCOMM_DRIVER"] = cluster.address
        listening = [*hosts.prefix(0), "tcpdump", "-i", "eth0", "-B", "32768", "-U", "-w", "-"]
        with subprocess.Popen(listening, stdout=file, stderr=subprocess.PIPE) as tcpdump:
            try:
                until(lambda: b"listening" in tcpdump.stderr.readline())
                job = [sys.executable, tmp_path / "job.py"]
                tasks = [subprocess.Popen(hosts.prefix(i) + job, env=environment) for i in (0, 1)]
                assert [task.wait() for task in tasks] == [0, 0]
                marking = ["bash", "-c", f"echo {last} > /dev/udp/{hosts.address(1)}/9"]
                subprocess.run(hosts.prefix(0) + marking, check=True)
                until(lambda: last.encode() in capture.read_bytes())
            finally:
                tcpdump.terminate()
    seen = capture.read_bytes()
    kinds = b"REDUCED!", b"MESSAGE!", b"REQUEST!", b"REPLIED!"
    assert [kind in seen for kind in kinds] == [tls == "0"] * 4
    assert b"NAME-ON" not in seen and len(seen) > 5 * 80_000


def test_shared_memory_is_open_only_to_its_owner(cluster):
    def work(group):
        return stat.S_IMODE(
            os.fstat(group._dispatcher.membership.listener.arena.descriptor).st_mode
        )

    assert cluster.run(1, work) == [0o600]


def test_the_driver_imports_no_function_of_the_job(cluster, tmp_path, monkeypatch):
    (tmp_path / "job_code.py").write_text("add = max")
    monkeypatch.syspath_prepend(tmp_path)
    reduce = OperatorSpec("reduce", "w0", op="job_code:add")
    spec = GroupSpec(operators={"sum": reduce}, rounds={"r": groupcomm.RoundSpec(op=reduce.op)})
    cluster.embed_driver(job=Job({"default": spec}))
    assert cluster.run(1, lambda group: group.operator("sum").receive(5)) == [5]
    assert "job_code" not in sys.modules


def test_a_secret_is_the_same_however_it_was_saved_and_read(tmp_path, monkeypatch):
    file = tmp_path / "secret"
    file.write_text("pässword\r\n", "utf-8-sig")
    monkeypatch.setenv("GROUPCOMM_SECRET_FILE", str(file))
    monkeypatch.setenv("GROUPCOMM_SECRET", file.read_text("utf-8"))
    assert read_secret() == read_secret(file.read_text("utf-8")) == "pässword"
    file.write_text("password", "utf-16-le")
    assert "save it as UTF-8" in str(caught(read_secret))


def test_a_misspelt_setting_gets_a_warning(cluster):
    worker = cluster.spawn("w0", lambda _: None, {"GROUPCOMM_TSL": "1"}, before=tell_warnings)
    assert "did you mean 'GROUPCOMM_TLS'" in worker.event()


def test_tasks_listen_on_loopback_or_where_they_are_told(cluster):
    def work(group):
        listener = group._dispatcher.membership.listener._listeners[0]
        return listener.getsockname()[0], listener.getsockname()[1], group.allreduce(1)

    assert cluster.run(1, work)[0][0] == "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        ports = range(first + 1, min(first + 50, 65535))
        environment = {
            "GROUPCOMM_TRANSPORT": "tcp",
            "GROUPCOMM_INTERFACE": "lo",
            "GROUPCOMM_ADVERTISE": "localhost",
            "GROUPCOMM_PORTS": f"{first}-{ports[-1]}",
        }
        for host, port, total in cluster.run(2, work, environment=environment):
            assert (host, total) == ("127.0.0.1", 2) and port in ports


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("GROUPCOMM_INTERFACE", "eth99", "no such interface"),
        ("GROUPCOMM_ADVERTISE", "0.0.0.0", "cannot reach"),
        ("GROUPCOMM_SECRET", "group:east:12ab", "cut short"),
        ("GROUPCOMM_PORTS", "9-1", "must be ports such as"),
        ("GROUPCOMM_TLS", "1", "needs a secret"),
        ("GROUPCOMM_TLS", "maybe", "must be one of"),
        ("GROUPCOMM_SECRET_FILE", "/dev/null", "is empty"),
        ("GROUPCOMM_PREEMPTION_CODE", "256", "from 0 to 255"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=cause):
        groupcomm.join("127.0.0.1:1")
