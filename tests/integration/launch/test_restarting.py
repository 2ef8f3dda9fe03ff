"""`groupcomm run` on several hosts, and `--max-restarts`."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from unittest import mock

import psutil
import pytest

from groupcomm.errors import DriverUnavailable
from groupcomm.launch.launcher import Launch
from groupcomm.launch.process import processes
from groupcomm.launch.restarting import RestartingLauncher
from tests import slow
from tests.cluster import COMMAND, PATIENCE, command, until

PRELUDE = """
import os, signal, sys, groupcomm
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
"""


@pytest.fixture
def launch(cluster, tmp_path):
    """Starts launchers of one script at a driver, as if each were on a host of its own."""
    started = []

    def launch(text, *flags, arguments=()):
        if not cluster.address:
            cluster.embed_driver(heartbeat_timeout=2)
        script = tmp_path / "script.py"
        if not script.exists():
            script.write_text(PRELUDE + textwrap.dedent(text))
        words = [*COMMAND, "run", "--driver", cluster.address, *map(str, flags), script, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(words, cwd=tmp_path, start_new_session=True, **pipes))
        return started[-1]

    yield launch
    for launcher in started:
        if launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGKILL)
        launcher.communicate()


def finish(*launchers):
    """The exit codes, the tasks' lines without their names, and all that went to stderr."""
    outputs, errors = zip(*(each.communicate(timeout=PATIENCE) for each in launchers), strict=True)
    lines = sorted(line.partition("] ")[2] for text in outputs for line in text.splitlines())
    return [each.returncode for each in launchers], lines, "".join(errors)


def run(tmp_path, text, *flags):
    (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
    return command("run", *flags, "script.py", cwd=tmp_path)


def test_ranks_count_the_whole_job_on_any_backend(launch):
    script = """
        import torch, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        for backend in ("groupcomm", "gloo"):
            dist.init_process_group(backend)
            dist.all_reduce(total := torch.ones(1))
            assert (dist.get_rank(), total.item()) == (rank, size)
            dist.destroy_process_group()
        print(rank, size)
    """
    hosts = [
        launch(script, "-n", tasks, "--min-tasks", 3, "--name-prefix", prefix)
        for tasks, prefix in ((1, "z"), (2, "a"))
    ]
    codes, lines, errors = finish(*hosts)
    assert (codes, lines) == ([0, 0], ["0 3", "1 3", "2 3"]), errors


def test_a_later_launcher_takes_a_free_rank_and_then_one_beyond(cluster, launch):
    script = """
        group = groupcomm.join()
        print(rank, size, os.environ["LOCAL_RANK"], group.rank)
        while True:
            group.sync(None)
    """

    def start():
        return launch(script, "-n", 1, "--min-tasks", 2)

    def place(host):
        return tuple(map(int, host.stdout.readline().split()[1:]))

    hosts = {place(host): host for host in [start(), start()]}
    assert sorted(hosts) == [(0, 2, 0, 0), (1, 2, 0, 1)]
    os.killpg(hosts[0, 2, 0, 0].pid, signal.SIGKILL)
    assert place(start()) == (0, 2, 0, 1)
    assert place(start()) == (2, 2, 0, 2)


def places(launcher, count):
    return sorted(launcher.stdout.readline().split(None, 1)[1].strip() for _ in range(count))


HOLDING = "print(rank, size); signal.pause()"


@pytest.mark.parametrize("joining", ["", "group = groupcomm.join(group=sys.argv[1]); "])
def test_jobs_that_share_a_driver_each_count_from_0(launch, joining):
    for name in ("east", "west"):
        job = launch(joining + HOLDING, "-n", 2, arguments=[name])
        assert places(job, 2) == ["0 2", "1 2"]
    assert "another job is at this driver" in job.stderr.readline()


def test_hosts_of_one_job_may_differ_in_their_arguments(launch):
    hosts = [("east", 0), ("east", 1), ("west", 0), ("west", 1)]
    for job, host in hosts:
        started = launch(HOLDING, "-n", 1, "--min-tasks", 2, arguments=[job, str(host)])
        assert places(started, 1) == [f"{host} 2"]


def test_a_rank_beyond_the_worlds_size_is_announced(launch):
    assert places(launch(HOLDING, "-n", 1), 1) == ["0 1"]
    extra = launch(HOLDING, "-n", 1)
    assert places(extra, 1) == ["1 1"] and "get RANK 1" in extra.stderr.readline()


@pytest.mark.parametrize("size", [slow(2), 3])
def test_the_next_job_takes_nothing_from_one_that_is_ending(launch, size):
    script = "print(rank, size); rank or signal.pause()"
    assert places(launch(script, "-n", 1, "--min-tasks", 3), 1) == ["0 3"]
    ended = launch(script, "-n", 2, "--min-tasks", 3)
    assert places(ended, 2) == ["1 3", "2 3"] and "have finished" in ended.stderr.readline()
    assert places(launch(script, "-n", 1, "--min-tasks", size), 1) == [f"0 {size}"]


@pytest.mark.parametrize("flags", [[], ["--max-restarts", 0], ["--max-restarts", 3]])
def test_a_rerun_after_ctrl_c_on_the_first_host_starts_afresh(launch, flags):
    def start():
        script = "print(rank, attempt, os.environ['MASTER_PORT']); signal.pause()"
        host = launch(script, "-n", 1, "--min-tasks", 2, *flags)
        return host, places(host, 1)[0].split()

    interrupted, _ = start()
    interrupted.send_signal(signal.SIGINT)
    finish(interrupted)
    (_, first), (_, second) = start(), start()
    assert (first[:2], second) == (["0", "0"], ["1", "0", first[2]])


FAULTY = """
    with groupcomm.join() as group:
        group.barrier()
        if rank == 1 and attempt < 2:
            {fault}
        try:
            total = group.allreduce(1)
        except groupcomm.MembershipChanged as error:
            assert len(error.lost) == 1 and (group.rank, group.size) == (rank, size)
            try:
                group.barrier()
            except groupcomm.MembershipChanged:
                print("raised in attempt", attempt)
            {then}
        else:
            print(f"rank {{group.rank}} has {{total}} in attempt", attempt)
"""
RAISED = ["raised in attempt 0"] * 2 + ["raised in attempt 1"] * 2
FINISHED = [f"rank {rank} has 3 in attempt 2" for rank in range(3)]


@pytest.mark.parametrize(
    ("fault", "then"),
    [
        ("os.kill(os.getpid(), 9)", "raise"),
        ("1 / 0", "pass"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "raise"),
        slow("os.kill(os.getpid(), 9)", "attempt or (group.close(), signal.pause())"),
    ],
)
def test_a_loss_raises_on_all_hosts_and_every_task_starts_again(launch, fault, then):
    script = FAULTY.format(fault=fault, then=then)
    hosts = [launch(script, "-n", n, "--min-tasks", 3, "--max-restarts", 2) for n in (1, 2)]
    codes, lines, errors = finish(*hosts)
    assert (codes, lines) == ([0, 0], RAISED + FINISHED), errors
    assert errors.count("(restart 2 of 2)") == 2


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_job_that_always_fails_ends_with_the_first_exit_code(tmp_path, restarts):
    script = "print(attempt); sys.exit(7) if rank else groupcomm.join()"
    done = run(tmp_path, script, "-n", 2, "--max-restarts", restarts)
    assert done.returncode == 7 and done.stdout.count("[w1]") == restarts + 1
    assert "w1 exited with code 7" in done.stderr.splitlines()[-1]


def test_a_wait_in_another_group_or_for_a_live_peer_raises_too(tmp_path):
    script = """
        group = groupcomm.join()
        pair = rank and groupcomm.join(group="pair", min_tasks=2)
        group.barrier()
        if not attempt:
            try:
                [lambda: os._exit(9), lambda: pair.barrier(), lambda: pair.recv(0)][rank]()
            except groupcomm.MembershipChanged as error:
                print("lost", *error.lost)
    """
    done = run(tmp_path, script, "-n", 3, "--max-restarts", 1)
    assert done.returncode == 0 and done.stdout.count("lost w0") == 2, done.stderr


def test_the_only_task_is_restarted_when_it_freezes(tmp_path):
    script = "group = groupcomm.join(); attempt or os.kill(os.getpid(), signal.SIGSTOP)"
    done = run(tmp_path, script, "-n", 1, "--max-restarts", 1, "--heartbeat-timeout", 1)
    assert done.returncode == 0 and "w0 is frozen" in done.stderr


@pytest.mark.parametrize("before", ["", "groupcomm.join().close()"])
def test_a_task_that_freezes_outside_any_group_is_restarted(tmp_path, before):
    script = f"{before}\nattempt or rank or os.kill(os.getpid(), signal.SIGSTOP)\nprint(attempt)"
    done = run(tmp_path, script, "-n", 2, "--max-restarts", 1, "--heartbeat-timeout", 1)
    assert done.returncode == 0 and "w0 is frozen" in done.stderr and "[w0] 1" in done.stdout


def test_a_launcher_that_heals_names_a_stopped_task_and_waits(launch):
    host = launch("os.kill(os.getpid(), signal.SIGSTOP); print('saved')", "-n", 1)
    assert "send SIGCONT" in host.stderr.readline()
    os.killpg(host.pid, signal.SIGCONT)
    assert finish(host)[:2] == ([0], ["saved"])


AT_THE_GATE = """
    if (rank, attempt) == (0, 0):
        signal.pause()
    print(groupcomm.join().allreduce(1), attempt)
"""


@pytest.mark.parametrize("notice", ["SIGTERM", "retire"])
def test_a_task_that_retires_at_the_start_gate_fails_the_attempt(cluster, launch, notice):
    flags = "--max-restarts", 1, "--name-prefix", "w"
    host = launch(AT_THE_GATE, "-n", 2, *flags, "--preemption-code", 0)
    cluster.await_state("w1", "waiting")
    if notice == "retire":
        command("retire", "w1", "--driver", cluster.address)
    else:
        tasks = psutil.Process(host.pid).children()
        next(task for task in tasks if task.environ()["RANK"] == "1").terminate()
    codes, lines, errors = finish(host)
    assert (codes, lines) == ([0], ["2 1", "2 1"]) and "w1 retired while it waited" in errors


def test_a_job_that_is_preempted_at_the_start_gate_leaves_cleanly(cluster, launch):
    host = launch("groupcomm.join(task='w0')", "-n", 1, "--min-tasks", 2, "--max-restarts", 1)
    cluster.await_state("w0", "waiting")
    host.terminate()
    codes, _, errors = finish(host)
    assert codes == [143] and "unfinished" in errors


def test_a_missed_status_does_not_turn_an_old_eviction_against_a_healthy_task(cluster, tmp_path):
    script = """
        import time
        while attempt and not os.path.exists(f"{sys.argv[1]}/looked"):
            time.sleep(0.01)
        with groupcomm.join() as group:
            if rank and not attempt:
                os.kill(os.getpid(), signal.SIGSTOP)
            group.barrier()
    """

    class Unlucky(RestartingLauncher):
        def _reason_to_wait(self, answer):
            misses = [DriverUnavailable()] * (not asked)
            asked.append(answer)
            with mock.patch.object(self._driver, "_command", wraps=self._driver._command) as ask:
                ask.side_effect = misses or None
                return super()._reason_to_wait(answer)

        def _kill_the_frozen(self, groups):
            super()._kill_the_frozen(groups)
            if self._assignment.attempt:
                (tmp_path / "looked").touch()

        def _is_frozen(self, task):
            return False  # leave it to the driver's eviction

    asked = []
    cluster.embed_driver(heartbeat_timeout=2)
    start = processes([sys.executable, "-c", PRELUDE + textwrap.dedent(script), tmp_path], 2)
    assert Unlucky(Launch(start, 2, cluster.driver, max_restarts=1)).run(pass_signals=False) == 0
    assert len(asked) > 1


@pytest.mark.parametrize(
    ("survivor", "code", "words"), [(0, 0, "the others went on"), (3, 137, "ends in failure")]
)
def test_the_last_line_reports_the_loss_of_rank_0_as_it_was(tmp_path, survivor, code, words):
    script = f"""
        group = groupcomm.join()
        rank or os.kill(os.getpid(), 9)
        group.barrier()
        sys.exit({survivor})
    """
    done = run(tmp_path, script, "-n", 2)
    last = done.stderr.splitlines()[-1]
    assert done.returncode == code and "rank 0 (w0) was lost" in last and words in last
    assert ("went on" in last) == (not code)


def test_a_host_that_has_finished_restarts_when_another_fails(launch):
    script = """
        with groupcomm.join() as group:
            group.barrier()
            if rank and not attempt:
                while not group.topology_changes().left:
                    pass
                sys.exit(1)
        print(attempt)
    """
    hosts = [launch(script, "-n", 1, "--min-tasks", 2, "--max-restarts", 1) for _ in range(2)]
    assert finish(*hosts)[:2] == ([0, 0], ["0", "1", "1"])


WAITING = """
    with groupcomm.join() as group:
        print(rank, attempt)
        while not attempt:
            group.barrier()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT])
def test_a_new_host_takes_the_ranks_of_a_lost_one(launch, number):
    def start():
        return launch(WAITING, "-n", 1, "--min-tasks", 2, "--max-restarts", 1)

    hosts = {host.stdout.readline().split()[1]: host for host in [start(), start()]}
    os.killpg(hosts["0"].pid, number)
    assert finish(hosts["1"], start())[:2] == ([0, 0], ["0 1", "1 1"])


def test_launchers_get_the_same_ranks_in_whatever_order_they_start(launch):
    def start(prefix, flags):
        script = "print(os.environ['GROUPCOMM_TASK'], rank, groupcomm.join().rank)"
        return launch(script, "-n", 1, "--min-tasks", 2, "--name-prefix", prefix, *flags)

    for flags, wait in (([], "have yet to come"), (["--max-restarts", 0], "holds rank 0")):
        first = start("z", flags)
        assert wait in first.stderr.readline()  # the second time, it asks for its former rank
        assert finish(first, start("a", flags))[:2] == ([0, 0], ["a0 0 0", "z0 1 1"])


@pytest.mark.parametrize(
    ("flags", "with_the_driver"),
    [(["--max-restarts", 0], True), slow(["--max-restarts", 0], False), slow([], True)],
)
def test_no_host_succeeds_when_another_dies_in_its_last_save(
    cluster, launch, flags, with_the_driver
):
    script = """
        with groupcomm.join() as group:
            group.barrier()
        print(rank)
        rank or signal.pause()
    """

    def start():
        return launch(script, "-n", 1, "--min-tasks", 2, *flags)

    cluster.start_daemon("--heartbeat-timeout", 1)
    hosts = {places(host, 1)[0]: host for host in [start(), start()]}
    assert "the tasks here have finished" in hosts["1"].stderr.readline()
    if with_the_driver:
        cluster.kill_daemon()
    os.killpg(hosts["0"].pid, signal.SIGKILL)
    if with_the_driver:
        cluster.start_daemon("--heartbeat-timeout", 1)
    # A driver that saw the loss ends the job by itself, and a later launcher begins a new one.
    replacements = [start()] if flags and with_the_driver else []
    assert finish(hosts["1"], *replacements)[0][0] == 1


@pytest.mark.parametrize("flags", [[], ["--respawn"]])
def test_a_task_that_ends_later_does_not_make_up_for_a_last_save(tmp_path, flags):
    script = """
        import time
        try:
            group = groupcomm.join()
        except groupcomm.GroupShutdown:  # a replacement finds nothing left to do
            sys.exit(0)
        group.barrier()
        rank or os.kill(os.getpid(), 9)
        while not group.topology_changes().left:
            time.sleep(0.01)
        time.sleep(1.5)  # more than counts as the same moment
    """
    assert run(tmp_path, script, "-n", 2, *flags).returncode == 137


def test_earlier_runs_at_a_driver_do_not_decide_the_exit_code(launch):
    script = """
        calls, fails = map(int, sys.argv[1:])
        with groupcomm.join() as group:
            for _ in range(calls):
                group.barrier()
        sys.exit(fails * 7 * (not rank))
    """
    for arguments, codes in ((["5", "1"], [1, 7]), (["5", "0"], [0, 0]), (["3", "1"], [1, 7])):
        hosts = [launch(script, "-n", 1, "--min-tasks", 2, arguments=arguments) for _ in range(2)]
        assert sorted(finish(*hosts)[0]) == codes


def test_a_host_whose_tasks_the_others_go_on_without_does_not_wait_for_them(launch):
    script = """
        with groupcomm.join() as group:
            print(rank, group.allreduce(1))
            rank or (group.barrier(), signal.pause())
    """
    hosts = [launch(script, "-n", 1, "--min-tasks", 2) for _ in range(2)]
    hosts = {places(host, 1)[0]: host for host in hosts}
    assert finish(hosts["1 2"])[0] == [0]


@pytest.mark.parametrize("driver_restarts", [slow(False), True])
def test_a_task_of_a_replaced_host_cannot_join_the_next_attempt(cluster, launch, driver_restarts):
    script = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print(rank, attempt)
        signal.sigwait([signal.SIGUSR1])
        print(groupcomm.join().allgather(attempt))
    """

    def start():
        return launch(script, "-n", 1, "--min-tasks", 2, "--max-restarts", 1)

    def let_join(host):
        (task,) = psutil.Process(host.pid).children()
        task.send_signal(signal.SIGUSR1)
        return task

    cluster.start_daemon("--heartbeat-timeout", 2)
    hosts = {places(host, 1)[0]: host for host in [start(), start()]}
    survivor, frozen = hosts["0 0"], hosts["1 0"]
    frozen.send_signal(signal.SIGSTOP)
    if driver_restarts:  # the new one never hears of the frozen host
        cluster.kill_daemon()
        psutil.Process(survivor.pid).children()[0].kill()
        cluster.start_daemon("--heartbeat-timeout", 2)
        until(lambda: "no launcher holds rank 1" in survivor.stderr.readline())
    new = start()
    assert places(new, 1) == ["1 1"] and places(survivor, 1) == ["0 1"]
    let_join(survivor)
    stale = let_join(frozen)
    until(lambda: stale.status() == psutil.STATUS_ZOMBIE)
    let_join(new)
    assert finish(survivor, new)[:2] == ([0, 0], ["[1, 1]"] * 2)
    if driver_restarts:
        return
    frozen.send_signal(signal.SIGCONT)
    codes, _, errors = finish(frozen)
    assert codes == [1] and "its job has ended" in errors


def test_a_new_driver_learns_of_a_failure_from_a_host_that_heard_of_it(cluster, launch, tmp_path):
    def start():
        script = """
            with groupcomm.join() as group:
                group.barrier()
            print(rank, attempt)
            rank and not attempt and signal.pause()
        """
        return launch(script, "-n", 1, "--min-tasks", 2, "--max-restarts", 1)

    flags = "--state", tmp_path, "--heartbeat-timeout", 2
    cluster.start_daemon(*flags)
    hosts = {places(host, 1)[0]: host for host in [start(), start()]}
    os.killpg(hosts["1 0"].pid, signal.SIGKILL)
    until(lambda: "to start" in hosts["0 0"].stderr.readline())
    cluster.kill_daemon()
    cluster.start_daemon(*flags)
    assert finish(hosts["0 0"], start())[:2] == ([0, 0], ["0 1", "1 1"])


def test_restarts_go_on_after_the_driver_has_restarted(cluster, launch, tmp_path):
    cluster.start_daemon("--state", tmp_path)
    hosts = [launch(WAITING, "-n", 1, "--min-tasks", 2, "--max-restarts", 1) for _ in range(2)]
    assert sorted(host.stdout.readline().split()[1] for host in hosts) == ["0", "1"]
    cluster.kill_daemon()
    psutil.Process(hosts[0].pid).children()[0].kill()
    cluster.start_daemon("--state", tmp_path)
    assert finish(*hosts)[:2] == ([0, 0], ["0 1", "1 1"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-n", 1], "has --max-restarts 1"),
        (["-n", 3, "--max-restarts", 1], "has 2 ranks, and this launcher counts 3"),
        (["-n", 1, "--max-restarts", 1], "of which 0 are free"),
    ],
)
def test_a_launcher_that_does_not_fit_is_refused_and_the_job_goes_on(cluster, launch, flags, cause):
    job = launch(WAITING, "-n", 2, "--max-restarts", 1)
    job.stdout.readline()
    codes, _, errors = finish(launch(WAITING, *flags))
    assert codes == [1] and cause in errors
    assert (cluster.status()["version"], len(cluster.status()["members"])) == (1, 2)


@pytest.mark.parametrize(
    ("own", "flags", "code"),
    [(75, ["--max-restarts", 3], 75), (0, ["--max-restarts", 3], 143), (0, [], 143)],
)
def test_a_job_that_retires_is_not_restarted_and_is_unfinished(tmp_path, own, flags, code):
    script = f"g = groupcomm.join(); print(attempt); g.retire({own})\nwhile True: g.sync(0)"
    done = run(tmp_path, script, "-n", 2, *flags)
    assert (done.returncode, re.findall(r"\] (.)", done.stdout)) == (code, ["0", "0"])
    assert "unfinished" in done.stderr.splitlines()[-1]


def test_a_launcher_waits_for_its_driver_and_says_so(cluster, launch):
    cluster.start_daemon()
    cluster.kill_daemon()
    host = launch("print(groupcomm.join().size)", "-n", 2)
    until(lambda: "no driver answers" in host.stderr.readline())
    cluster.start_daemon()
    assert finish(host)[:2] == ([0], ["2", "2"])
