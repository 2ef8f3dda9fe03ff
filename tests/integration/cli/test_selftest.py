"""`groupcomm selftest`, for real, and with tasks that misbehave."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from groupcomm.selftest.job import StageRecord
from groupcomm.selftest.stages import MODELS, STEPS, reference_file, weights_file
from groupcomm.selftest.verdicts import describe_machine, judge_training
from tests import slow
from tests.cluster import COMMAND, command, until

# Tasks that import no torch and only claim to have trained, with no kill.
PRETENDER = """
import os, signal, sys, pathlib, numpy
from groupcomm.selftest.stages import *

def stuck_here():
    signal.sigwait([signal.SIGUSR2])

folder, task = pathlib.Path(sys.argv[2]), os.environ["GROUPCOMM_TASK"]
import faulthandler; faulthandler.register(signal.SIGUSR1)
for stage in sys.argv[3:]:
    weights = numpy.zeros(3)
    if (stage, task) == ("reference", "w0"):
        numpy.save(reference_file(folder), weights)
    elif stage == "reference":
        {}
    numpy.save(weights_file(folder, stage, task), weights)
    versions = dict(torch="2", CUDA=None, NCCL="", device="cpu", name="")
    report(stage, backend="none", replicated=1, FSDP2=1, **versions)
"""
# The real tasks, but from FSDP2 on a newcomer updates its shard too far, which no replica shows.
SABOTEUR = """
import runpy, sys, pathlib
from groupcomm.selftest import faults
import torch

if faults.has_killed(pathlib.Path(sys.argv[2]), "FSDP2"):
    module = sys.modules["torch.optim.adam"]
    adam = module.adam
    module.adam = lambda *arguments, lr, **options: adam(*arguments, lr=2 * lr, **options)
runpy.run_module("groupcomm.selftest.task", run_name="__main__")
"""
# The real tasks, but w1 is so slow that the others take over its batches.
STRAGGLER = """
import os, runpy, time
from groupcomm.selftest import faults

if os.environ["GROUPCOMM_TASK"] == "w1":
    add_noise = faults._add_noise
    faults._add_noise = lambda inputs: time.sleep(0.1) or add_noise(inputs)
runpy.run_module("groupcomm.selftest.task", run_name="__main__")
"""


@pytest.fixture
def start(tmp_path):
    """Starts the command, and checks afterwards that it has left no process and no file."""
    home, started = tmp_path / "home", []
    home.mkdir()

    def leftovers():
        processes = psutil.process_iter(["cmdline"])
        return [p for p in processes if f"{home}/groupcomm-" in " ".join(p.info["cmdline"] or ())]

    def start(*arguments, program=None, **variables):
        prefix = COMMAND
        if program:
            (file := tmp_path / "task.py").write_text(program)
            imports = "import groupcomm.cli, groupcomm.selftest.job"
            swap = f"groupcomm.selftest.job.TASK_PROGRAM = [{str(file)!r}]"
            prefix = [sys.executable, "-c", f"{imports}; {swap}; groupcomm.cli.main()"]
        places = dict.fromkeys(("HOME", "TMPDIR", "XDG_STATE_HOME"), str(home))
        process = subprocess.Popen(
            [*prefix, "selftest", *map(str, arguments)],
            cwd=home,
            env=os.environ | places | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.terminate()
        process.wait()
        if process.returncode == -signal.SIGKILL:
            until(lambda: not leftovers())
    assert (leftovers(), list(home.iterdir())) == ([], [])


def finish(process):
    table, errors = process.communicate()
    return process.returncode, dict(re.findall(r"(?m)^(\w+) +(.*)", table)), errors


@pytest.mark.timeout(600)
@pytest.mark.parametrize("tasks", [2, slow(3), slow(4), slow(5)])
def test_it_passes_inside_another_job(start, tasks):
    other_job = {"GROUPCOMM_DRIVER": "no address", "GROUPCOMM_MIN_TASKS": "9", "RANK": "7"}
    other_job |= {"WORLD_SIZE": "9", "MASTER_PORT": "x", "SLURM_NTASKS": "9", "SLURM_PROCID": "7"}
    code, rows, errors = finish(start("-n", tasks, **other_job))
    assert (code, errors) == (0, ""), rows
    assert rows.keys() >= {"groupcomm", "Python", "torch", "CUDA", "NCCL"}
    assert all(re.match(r"ok .* ms, FSDP2 .* ms, over", rows[each]) for each in ("stock", "speed"))
    assert all(re.match(f"ok +{min(2, tasks - 1)} killed", rows[model]) for model in MODELS)


def test_wrong_weights_and_missing_kills_fail_their_stages(start):
    code, rows, errors = finish(start("-n", 2, program=PRETENDER.format("weights[1] = 1e-8")))
    assert code == 1 and "failed in: reference, replicated, FSDP2, HSDP" in errors
    assert "off by 1.0e-08" in rows["reference"] and "0 of 1 kills took place" in rows["HSDP"]


@pytest.mark.parametrize(
    ("fault", "sign"),
    [("stuck_here()", "in stuck_here"), slow("signal.raise_signal(signal.SIGSTOP)", "task.py")],
)
def test_a_stage_that_hangs_is_named_with_the_stacks(start, fault, sign):
    code, rows, errors = finish(start("-n", 2, "--timeout", 10, program=PRETENDER.format(fault)))
    assert code == 1 and "failed in: reference" in errors
    assert re.match("FAILED +it hung: .* w1 had not finished", rows["reference"])
    assert re.search(rf"\[w1\] .*{sign}", errors)


@pytest.mark.parametrize(
    ("fault", "stage", "sign"),
    [
        ("1 / 0", "reference", "ZeroDivisionError"),
        slow("signal.raise_signal(signal.SIGKILL)", "reference", "killed by signal 9"),
        slow("import atexit; atexit.register(os.abort)", "exit after reference", "signal 6"),
    ],
)
def test_a_death_that_was_not_planned_fails_its_stage(start, fault, stage, sign):
    code, _, errors = finish(start("-n", 2, program=PRETENDER.format(fault)))
    assert code == 1 and f"failed in: {stage}" in errors and sign in errors


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGINT), slow(signal.SIGHUP)])
def test_a_signal_ends_it_with_nothing_left(start, number):
    process = start("-n", 2, program=PRETENDER.format("stuck_here()"))
    assert any(line.startswith("stock") for line in process.stdout)
    process.send_signal(number)
    assert finish(process)[0] == 128 + number


@pytest.mark.slow
def test_the_tasks_of_a_killed_command_end_by_themselves(start):
    process = start("-n", 2)
    assert any(line.startswith("speed") for line in process.stdout)
    process.kill()


@pytest.mark.slow
def test_a_newcomer_that_miscomputes_is_found(start):
    code, rows, errors = finish(start("-n", 2, program=SABOTEUR))
    assert code == 1 and "failed in: FSDP2" in errors
    assert rows["replicated"].startswith("ok") and "weights are off" in rows["FSDP2"]


@pytest.mark.slow
def test_a_slow_task_is_no_failure(start):
    code, rows, errors = finish(start("-n", 2, program=STRAGGLER))
    assert (code, errors) == (0, ""), rows


@pytest.mark.slow
def test_it_can_insist_on_a_gpu(start):
    code, rows, _ = finish(start("-n", 2, "--require-gpu", CUDA_VISIBLE_DEVICES=""))
    assert (code, rows["start"]) == (1, "FAILED  torch finds no GPU")


def test_it_refuses_one_task_and_a_python_without_torch():
    assert "give 2 or more" in command("selftest", "-n", 1).stderr
    code = "import sys; sys.modules['torch'] = None; import groupcomm.cli; groupcomm.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "selftest"], capture_output=True, text=True)
    assert done.returncode == 1 and "needs torch" in done.stderr


@pytest.mark.parametrize(
    ("repeated", "newcomer", "weight", "words"),
    [
        ([1], range(8, STEPS), 0.0, "weights within"),
        ([1], range(8, STEPS), np.nan, "off by nan"),
        ([], range(8, STEPS), 0.0, "no task repeated"),
        ([1], [], 0.0, "no newcomer"),
        ([1], range(STEPS), 0.0, "no newcomer"),
    ],
)
def test_a_stage_needs_a_repeated_step_and_a_newcomer(tmp_path, repeated, newcomer, weight, words):
    reports = {
        "w0": {"committed": newcomer, "repeated": []},
        "w1": {"committed": range(STEPS), "repeated": repeated},
    }
    np.save(reference_file(tmp_path), [0.0])
    np.save(weights_file(tmp_path, "FSDP2", "w0"), [weight])
    np.save(weights_file(tmp_path, "FSDP2", "w1"), [0.0])
    is_right, text = judge_training("FSDP2", StageRecord(reports, ["w0"]), tmp_path)
    assert words in text and is_right == (words == "weights within")


@pytest.mark.parametrize("gpus", [1, 2, 4])
def test_the_table_says_when_tasks_share_gpus(gpus):
    versions = {"torch": "2.11.0", "CUDA": "13.0", "NCCL": "2.28.9", "name": "H100"}
    reports = {f"w{rank}": {**versions, "device": f"cuda:{rank % gpus}"} for rank in range(4)}
    row = describe_machine(StageRecord(reports))["tasks"]
    assert row.startswith(f"4 on {gpus} x H100") and ("mean little" in row) == (gpus < 4)
