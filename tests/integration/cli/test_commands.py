"""The `groupcomm` command, run as a user would run it."""

import json
import os
import signal
import subprocess
import textwrap

import psutil
import pytest

from groupcomm.runtime import vitals
from tests import ROOT, namespaces
from tests.cluster import COMMAND, PATIENCE, command, hear

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "script.py"
        path.write_text("import os, sys, signal, groupcomm\n" + textwrap.dedent(text))
        return path

    return write


def test_run_prefixes_output_and_passes_arguments_and_environment(script):
    done = command(
        "run",
        "-n",
        2,
        script("""
        with groupcomm.join() as group:
            place = [os.environ[name] for name in ("RANK", "WORLD_SIZE")]
            print(group.allreduce(1), sys.argv[1:], place)
            print("no newline", end="", file=sys.stderr)
    """),
        "-n",
        "5",
        "--help",
        "a b",
    )
    lines = [f"[w{rank}] 2 ['-n', '5', '--help', 'a b'] ['{rank}', '2']" for rank in range(2)]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, lines)
    assert "[w1] no newline\n" in done.stderr


@pytest.mark.parametrize(
    ("before", "during", "after", "code", "line"),
    [
        ("", "os.kill(os.getpid(), 9)", "", 0, "lost w1: it was killed by signal 9"),
        ("", "1 / 0", "", 0, "lost w1: it exited with code 1"),
        ("", "os.kill(os.getpid(), signal.SIGSTOP)", "", 0, "w1 was evicted but has not ended"),
        ("sys.exit(3)", "", "", 0, "lost w1: it exited with code 3"),
        ("", "", "sys.exit(4)", 4, "lost w1: it exited with code 4"),
    ],
)
def test_run_succeeds_if_the_group_went_on_without_the_lost(
    script, before, during, after, code, line
):
    done = command(
        "run",
        "-n",
        3,
        "--heartbeat-timeout",
        1,
        script(f"""
        odd = os.environ["GROUPCOMM_TASK"] == "w1"
        if odd: {before or "pass"}
        with groupcomm.join() as group:
            if odd: {during or "pass"}
            group.barrier()
        if odd: {after or "pass"}
    """),
    )
    assert done.returncode == code and line in done.stderr


def test_run_fails_if_the_last_members_fail(script):
    done = command(
        "run",
        "-n",
        2,
        "--respawn",
        script("""
        with groupcomm.join() as group:
            if group.task == "w1":
                group.barrier()
                sys.exit(5)
    """),
    )
    assert done.returncode == 5 and "starting it again" not in done.stderr


def test_a_failed_final_save_fails_the_run_though_another_task_exits_later(script):
    text = """
        import time
        with groupcomm.join() as group:
            group.barrier()
        sys.exit(6) if group.task == "w0" else time.sleep(1.5)  # stands in for its own tidying up
    """
    assert command("run", "-n", 2, script(text)).returncode == 6


@pytest.mark.parametrize(
    ("crash", "code"), [("sys.exit(2)", 2), ("os.kill(os.getpid(), 9)", 128 + 9)]
)
def test_respawn_gives_up_on_a_script_that_always_crashes(script, crash, code):
    done = command("run", "-n", 2, "--respawn", script(crash))
    assert done.returncode == code


def test_respawn_backs_off_from_a_task_that_is_evicted_again(script):
    text = """
        with groupcomm.join(on_timeout="evict") as group:
            while True:
                group.update_topology(wait_for=3)
                if group.task == "w2":
                    group.recv("w0")  # until it is evicted
                group.barrier(timeout=0.5)
    """
    arguments = [*COMMAND, "run", "-n", "3", "--respawn", script(text)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as run:
        losses = (line.strip() for line in run.stderr if "lost w2" in line)
        first, second = next(losses), next(losses)
        run.send_signal(signal.SIGINT)
        run.communicate()
    assert first.endswith("starting it again")
    assert second.endswith("again in 10 s, as it was evicted 2 times in a row")


def test_respawn_backs_off_from_a_task_that_keeps_failing(script):
    text = """
        with groupcomm.join() as group:
            while True:
                group.update_topology(wait_for=3)
                if group.task == "w2":
                    os.kill(os.getpid(), 9)
                group.barrier()
    """
    arguments = [*COMMAND, "run", "-n", "3", "--respawn", script(text)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as run:
        losses = (line.strip() for line in run.stderr if "lost w2" in line)
        first, second = next(losses), next(losses)
        run.send_signal(signal.SIGINT)
        run.communicate()
    assert first.endswith("starting it again")
    assert second.endswith("again in 1 s, as it has failed 2 times in a row")


def test_a_signal_to_run_ends_its_tasks(script):
    path = script("group = groupcomm.join(); print(os.getpid())\nwhile True: signal.pause()")
    with subprocess.Popen([*COMMAND, "run", "-n", "2", path], stdout=subprocess.PIPE) as run:
        tasks = [int(run.stdout.readline().split()[1]) for _ in range(2)]
        run.terminate()
    assert run.returncode == 128 + signal.SIGTERM and not any(map(psutil.pid_exists, tasks))


def test_two_runs_join_one_driver(cluster, script):
    cluster.embed_driver()
    path = script("with groupcomm.join() as group: print(len(set(group.allgather(group.task))))")
    arguments = [*COMMAND, "run", "-n", "2", "--min-tasks", "4", "--driver", cluster.address, path]
    runs = [subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [line[-1] for run in runs for line in run.communicate()[0].splitlines()] == ["4"] * 4


def test_status_and_topology(cluster):
    cluster.embed_driver(job=FIXTURES / "job-1.toml")
    cluster.start(4, lambda group: hear())
    cluster.await_state("w3", "running")

    def show(*arguments):
        return command(*arguments, "--driver", cluster.address.removeprefix("tcp://")).stdout

    group = json.loads(show("status", "--json"))["groups"]["default"]
    assert (group["version"], group["members"]) == (1, ["w0", "w1", "w2", "w3"])
    assert group["tasks"]["w2"].items() >= {"state": "running", "incarnation": 1}.items()
    assert "group default: version 1, 4 members" in show("status")
    exported = json.loads(show("topology", "--operator", "weights", "--format", "json"))
    assert exported == json.loads((FIXTURES / "topology-1.json").read_text())
    assert '"w1" -> "w0";' in show("topology", "--operator", "gradients", "--format", "dot")
    assert "w0 (sender)\n|-- w1 (receiver)\n|   `-- w3 (receiver)\n`-- w2 (receiver)" in show(
        "topology"
    )
    unknown = command("topology", "--operator", "wieghts", "--driver", cluster.address)
    assert unknown.returncode == 1 and "did you mean 'weights'" in unknown.stderr


def test_bench_checks_every_collective_and_writes_json(tmp_path):
    file = tmp_path / "new" / "bench.json"
    done = command(
        "bench", "-n", 3, "-c", "all", "-e", "1MiB", "-f", 256, "--seconds", 0.01, "--json", file
    )
    assert done.returncode == 0 and "busbw" in done.stdout and "[25/25]" in done.stderr
    rows = json.loads(file.read_text())["results"]
    assert len(rows) == 25 and not any(row["wrong"] for row in rows)
    assert rows[0]["bus_gb_per_s"] == pytest.approx(8 / rows[0]["latency_us"] / 1e3 * 4 / 3)


def test_bench_joins_a_driver(cluster):
    cluster.embed_driver()
    flags = (
        "-n",
        "1",
        "--min-tasks",
        "2",
        "-e",
        "8",
        "--transport",
        "tcp",
        "--driver",
        cluster.address,
    )
    runs = [
        subprocess.Popen([*COMMAND, "bench", *flags], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert all("# 2 tasks, float32, over tcp" in run.communicate()[0] for run in runs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "--driver", "127.0.0.1:1"], "no driver answered at tcp://127.0.0.1:1"),
        (["topology", "--driver", "nonsense"], "'nonsense' is not an address"),
        (["run", "-n", "2", "absent.py"], "there is no script absent.py"),
        (["run", "-n", "0", "x.py"], "0 is not in the range"),
        *(
            (["run", "-n", "1", "--driver", "127.0.0.1:1", flag, "5", "x.py"], f"{flag} is for an")
            for flag in ("--job", "--http", "--address-file", "--heartbeat-timeout")
        ),
        (["driver", "--job", "absent.toml"], "cannot read the job file absent.toml"),
        (["driver", "--heartbeat-timeout", "0"], "heartbeat_timeout must be"),
        (["driver", "--state", "/dev/null/state"], "cannot keep the driver's state in"),
        (["plan", "/dev/zero"], "larger than 16 MiB"),
        (["status", "--secret-file", "/dev/zero"], "larger than 16 MiB"),
        (["status", "--group", "\udcff"], "not UTF-8"),
        (["retire", "\udcff"], "not UTF-8"),
        (["evict", "a b"], "a task's name must be"),
        (["run", "-n", "1", "--min-tasks", "9" * 30, "x.py"], "is not in the range"),
        (["run", "-n", "2", "--max-restarts", "1", "--respawn", "x.py"], "not both"),
        (["run", "-n", "2", "--max-restarts", "1", "--min-tasks", "1", "x.py"], "needs every rank"),
        (["bench", "-e", "lots"], "'lots' is not a size"),
    ],
)
def test_bad_input_names_its_cause_with_no_traceback(arguments, cause):
    done = command(*arguments)
    assert done.returncode and cause in done.stderr
    assert "Traceback" not in done.stderr and not done.stdout


HOSTILE_FILES = {
    "nested lists": "time_limit = " + "[" * 5000 + "]" * 5000,
    "nested tables": "[" + ".".join("a" * 3000) + "]",
    "somewhat nested": "time_limit = " + "[" * 250 + "]" * 250,
    "decimal digits": "[groups.default]\nmin_tasks = " + "9" * 5000,
    "hexadecimal digits": "format = 0x" + "f" * 5000,
    "too large for a float": "[groups.a]\nmin_tasks = 1\nsteps = ['s']\n[steps.s]\ncpus = "
    + "9" * 400,
}


@pytest.mark.parametrize("name", HOSTILE_FILES)
def test_a_hostile_job_file_gets_a_message(tmp_path, name):
    (tmp_path / "job.toml").write_text(HOSTILE_FILES[name])
    done = command("plan", "job.toml", cwd=tmp_path)
    assert done.returncode == 1 and "job.toml" in done.stderr and "Traceback" not in done.stderr


def test_omp_threads_follow_the_affinity_and_the_control_group(script, tmp_path, monkeypatch):
    path = script("print(os.environ['OMP_NUM_THREADS'])")
    monkeypatch.delenv("OMP_NUM_THREADS")
    one = {min(os.sched_getaffinity(0))}
    done = command("run", "-n", 1, path, preexec_fn=lambda: os.sched_setaffinity(0, one))
    assert done.stdout == "[w0] 1\n"
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(vitals, "_CGROUPS", tmp_path)
    monkeypatch.setattr(vitals, "_OWN_CGROUPS", tmp_path / "own")
    files = {"job/cpu.max": "800000 100000", "job/task/cpu.max": "max 100000"}
    files |= {"cpu/pod/cpu.cfs_quota_us": "300000", "cpu/pod/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for own, cpus in (("0::/job/task", 8), ("2:cpu,cpuacct:/pod\n0::/", 3), ("0::/", 64)):
        (tmp_path / "own").write_text(own)
        assert vitals.usable_cpus() == cpus


@pytest.mark.skipif(not namespaces.available(), reason="needs root and ip")
def test_a_host_with_only_ipv6_runs_a_job(script):
    path = script("with groupcomm.join() as group: print(group.allreduce(1))")
    with namespaces.Hosts(0) as hosts:
        hosts.run("hub", "ip -4 address flush dev lo")
        hosts.run("hub", "ip -4 address flush dev hub0")
        words = [*hosts.prefix("hub"), *COMMAND, "run", "-n", "2", "--http", "0", path]
        done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout.count("] 2")) == (0, 2), done.stderr
