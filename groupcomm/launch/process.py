"""Runs each task as a child process, and passes its output on line by line."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, BinaryIO

from groupcomm.config.progress import is_terminal
from groupcomm.errors import ConfigError
from groupcomm.launch.outcome import Exits
from groupcomm.launch.terminal import is_apart_from_stderr, writing
from groupcomm.runtime.settings import EXACT, LAUNCHER_BAR, SHARED_THREADS, read_switch
from groupcomm.runtime.vitals import usable_cpus
from groupcomm.transport.keys import ADMIN_SECRET, SECRET

_LONGEST_LINE = 1 << 20
_DRAIN_SECONDS = 1.0
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


def processes(
    command: Sequence[str],
    count: int,
    *,
    prefixed: bool = True,
    variables: Mapping[str, str] | None = None,
) -> Callable[[str, dict[str, str], Exits], "TaskProcess"]:
    """Return the function with which a launcher starts each of `count` local tasks."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    variables = dict(variables or {})
    if is_terminal():  # a task's own bar would end up in a pipe, or among the others' lines
        defaults[LAUNCHER_BAR] = "1"
    if EXACT in variables or read_switch(EXACT):
        # A script's own set-up must give the same bits too.
        defaults |= {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    elif "OMP_NUM_THREADS" not in os.environ:
        share = str(max(1, int(usable_cpus() / count)))
        defaults |= {"OMP_NUM_THREADS": share, SHARED_THREADS: share}
    inherited = {k: v for k, v in os.environ.items() if not k.startswith((SECRET, ADMIN_SECRET))}
    chosen = {k: v for k, v in inherited.items() if k in ("MASTER_ADDR", "MASTER_PORT")}
    chosen |= variables

    def start(name: str, own: dict[str, str], exits: Exits) -> TaskProcess:
        environment = defaults | inherited | own | chosen | {"LOCAL_WORLD_SIZE": str(count)}
        return TaskProcess(name, command, environment, exits, prefixed=prefixed)

    return start


class _Relay(threading.Thread):
    """Passes on a task's lines, each with the task's name."""

    def __init__(self, task: str, source: IO[bytes], sink: BinaryIO) -> None:
        super().__init__(daemon=True)
        self._prefix, self._source, self._sink = f"[{task}] ".encode(), source, sink
        self.is_writing = False

    def run(self) -> None:
        is_apart = is_apart_from_stderr(self._sink)
        with self._source:
            while line := self._source.readline(_LONGEST_LINE):
                self.is_writing = True
                with writing(is_apart=is_apart):
                    self._sink.write(self._prefix + line.removesuffix(b"\n") + b"\n")
                    self._sink.flush()
                self.is_writing = False


def finish_output() -> None:
    """Wait until a slow reader has the tasks' last lines, but not for a pipe that is only open."""
    for relay in threading.enumerate():
        idle_looks = 0
        while isinstance(relay, _Relay) and relay.is_alive() and idle_looks < 5:
            relay.join(0.02)
            idle_looks += not relay.is_writing


class TaskProcess:
    """A task in a child process. With `prefixed`, each line of its output begins with its name."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        exits: Exits,
        *,
        prefixed: bool,
    ) -> None:
        self.name, self.placed = name, True
        self.code, self.killed, self.ending = 0, False, ""
        self.started = time.monotonic()
        self.ended = 0.0
        self._stopped_since: float | None = None
        pipe = subprocess.PIPE if prefixed else None
        try:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
            )
        except OSError as error:
            raise ConfigError(f"cannot start {command[0]}: {error.strerror}") from error
        streams = (
            (self.process.stdout, sys.stdout.buffer),
            (self.process.stderr, sys.stderr.buffer),
        )
        self._relays = [_Relay(name, source, sink) for source, sink in streams if source]
        for thread in (
            *self._relays,
            threading.Thread(target=self._wait, args=(exits,), daemon=True),
        ):
            thread.start()

    def signal(self, number: int) -> None:
        """Send the process a signal."""
        self.process.send_signal(number)

    def seconds_stopped(self) -> float:
        """Return for how long repeated calls have found the process stopped, as by SIGSTOP."""
        now, stopped = time.monotonic(), None
        with contextlib.suppress(ChildProcessError):
            stopped = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        self._stopped_since = (self._stopped_since or now) if stopped else None
        return now - (self._stopped_since or now)

    def kill(self) -> None:
        """Kill the process, and wait until it has gone."""
        self.process.kill()
        self.process.wait()

    def _wait(self, exits: Exits) -> None:
        code = self.process.wait()
        self.ended, self.killed = time.monotonic(), code < 0 and -code not in _CRASHES
        self.code = 128 - code if code < 0 else code
        self.ending = (
            f"was killed by signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f"exited with code {code}"
        )
        for relay in self._relays:
            relay.join(_DRAIN_SECONDS)  # a child of the task may keep the pipe open
        exits.put(self)
