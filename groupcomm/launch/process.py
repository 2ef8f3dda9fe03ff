"""One task's process, with its output passed on line by line."""

import contextlib
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from io import BufferedReader
from typing import BinaryIO

from groupcomm.errors import ConfigError

_LONGEST_LINE = 1 << 20
_DRAIN_SECONDS = 1.0
_output_lock = threading.Lock()


class TaskProcess:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        exits: "queue.SimpleQueue[TaskProcess | None]",
        *,
        prefixed: bool,
    ) -> None:
        self.name = name
        self.started = time.monotonic()
        self.ended = 0.0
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
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in streams
            if pair[0]
        ]
        for thread in (
            *self._relays,
            threading.Thread(target=self._wait, args=(exits,), daemon=True),
        ):
            thread.start()

    @property
    def code(self) -> int:
        """As a shell gives it."""
        code = self.process.returncode
        return code if code >= 0 else 128 - code

    @property
    def ending(self) -> str:
        code = self.process.returncode
        return (
            f"exited with code {code}"
            if code >= 0
            else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        )

    def _relay(self, source: BufferedReader, sink: BinaryIO) -> None:
        prefix = f"[{self.name}] ".encode()
        with source:
            while line := source.readline(_LONGEST_LINE):
                # If nobody reads our output any more, the task must still not block on its own.
                with _output_lock, contextlib.suppress(OSError):
                    sink.write(prefix + line.removesuffix(b"\n") + b"\n")
                    sink.flush()

    def _wait(self, exits: "queue.SimpleQueue[TaskProcess | None]") -> None:
        self.process.wait()
        self.ended = time.monotonic()
        for relay in self._relays:
            relay.join(_DRAIN_SECONDS)  # a child of the task may keep the pipe open
        exits.put(self)


def say(message: str) -> None:
    with _output_lock, contextlib.suppress(OSError):
        print(f"groupcomm: {message}", file=sys.stderr, flush=True)
