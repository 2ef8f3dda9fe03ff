"""Runs stages under `groupcomm run --respawn`, and follows them by what the launcher prints."""

import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from groupcomm.config.names import listing
from groupcomm.selftest.stages import REPORT_MARK

TASK_PROGRAM = ("-m", "groupcomm.selftest.task")
_LINES_KEPT = 100  # for each task
_STACK_SECONDS = 1.0
_STOP_SECONDS = 10.0
# The beginnings of the variables by which a task would find, or take itself for part of, a job.
_OTHER_JOBS = (
    *("GROUPCOMM_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_", "PMI_", "JOB_COMPLETION_INDEX"),
    *("NCCL_COMM_ID", "NCCL_HOSTID"),
)


class StageFailed(Exception):
    """A stage has hung or crashed. The arguments are its name and what happened."""


@dataclass
class StageRecord:
    """What has been heard of a stage."""

    reports: dict[str, dict[str, Any]] = field(default_factory=dict)  # of those that finished it
    killed: list[str] = field(default_factory=list)  # as planned, and as the launcher has seen


class SelftestJob:
    """One launcher with its tasks. Each wait takes at most `timeout` seconds."""

    def __init__(self, stages: Sequence[str], tasks: int, folder: Path, timeout: float) -> None:
        self._names, self._timeout = [f"w{index}" for index in range(tasks)], timeout
        self._exit = f"exit after {stages[-1]}"
        self._records = {stage: StageRecord() for stage in (*stages, self._exit)}
        self._dying: dict[str, dict[str, Any]] = {}
        self._output: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LINES_KEPT))
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._has_ended = False
        command = [sys.executable, "-m", "groupcomm", "run", "-n", str(tasks), "--respawn"]
        # A frozen task must show as a hang, and not be replaced.
        command += [f"--heartbeat-timeout={timeout + 10}", "--preemption-timeout=0"]
        self._launcher = psutil.Popen(
            [*command, *TASK_PROGRAM, str(os.getpid()), str(folder), *stages],
            cwd=folder,
            env=_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,  # which reaches the tasks even if the launcher has died
        )
        threading.Thread(target=self._read, daemon=True).start()

    def await_stage(self, stage: str) -> StageRecord:
        """Return once all tasks have finished the stage."""
        record = self._records[stage]
        self._await(lambda: len(record.reports) == len(self._names), stage)
        return record

    def await_exit(self) -> None:
        """Return once the launcher has exited with 0."""
        self._await(lambda: self._has_ended and not self._launcher.wait(), self._exit)

    def last_output(self) -> str:
        """Return the last lines of the launcher and of each task, with the stacks of a hang."""
        return "\n".join(line for _, lines in sorted(self._output.items()) for line in lines)

    def close(self) -> None:
        """End whatever still runs."""
        with contextlib.suppress(psutil.Error):
            self._launcher.terminate()  # it kills and reaps its tasks, and starts no more
            self._launcher.wait(_STOP_SECONDS)
        self._signal_all(signal.SIGKILL)
        self._launcher.wait()

    def _await(self, is_done: Callable[[], bool], stage: str) -> None:
        deadline = time.monotonic() + self._timeout
        while not is_done():
            if self._has_ended:
                raise StageFailed(stage, f"the launcher exited with code {self._launcher.wait()}")
            if not self._take_line(deadline):
                late = [name for name in self._names if name not in self._records[stage].reports]
                self._collect_stacks()
                waited = f", and {listing(late)} had not finished" * (stage != self._exit)
                raise StageFailed(stage, f"it hung: {self._timeout:g} s went by{waited}")

    def _take_line(self, deadline: float) -> bool:
        """Deal with the next line, and return whether one came in time."""
        if (seconds := deadline - time.monotonic()) <= 0:
            return False
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            return False
        if line is None:
            self._has_ended = True
        elif said := re.fullmatch(rf"\[(\w+)\] .*{REPORT_MARK}(.*)", line):
            facts = json.loads(said[2])
            reports = self._dying if facts.get("dies") else self._records[facts["stage"]].reports
            reports[said[1]] = facts
        else:
            self._output[line.partition(" ")[0] if line.startswith("[w") else ""].append(line)
            if lost := re.match(r"groupcomm: lost (\w+): it ([^;]*)", line):
                self._note_loss(lost[1], lost[2])
        return True

    def _note_loss(self, task: str, ending: str) -> None:
        facts = self._dying.pop(task, None)
        if not (facts and f"signal {signal.SIGKILL:d} " in ending):
            # The task may have been ahead of the others, and so of the stage that is awaited.
            stage = next(name for name, each in self._records.items() if task not in each.reports)
            raise StageFailed(stage, f"{task} {ending}")
        self._records[facts["stage"]].killed.append(task)

    def _collect_stacks(self) -> None:
        for task in self._launcher.children():
            with contextlib.suppress(psutil.Error):
                task.send_signal(signal.SIGUSR1)
        self._signal_all(signal.SIGCONT)
        deadline = time.monotonic() + _STACK_SECONDS
        with contextlib.suppress(StageFailed):  # a task that has only just begun dies of the signal
            while self._take_line(deadline):
                pass

    def _signal_all(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._launcher.pid, number)

    def _read(self) -> None:
        with self._launcher.stdout as lines:
            for line in lines:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)


def _environment(folder: Path) -> dict[str, str]:
    """Keep the job away from other jobs, on loopback, and with all its files in the folder."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OTHER_JOBS)}
    return {
        "NCCL_DEBUG": "WARN",
        **kept,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "NCCL_NET": "Socket",
        **dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME"), str(folder)),
        "CUDA_CACHE_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
