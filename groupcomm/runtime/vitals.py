"""Measures what a task reports to the driver: its host's resources, and its own activity."""

import contextlib
import hashlib
import os
import shutil
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from groupcomm.protocol.messages import LinkVitals, Resources, Vitals
from groupcomm.transport.processes import digest_network_stack

_WINDOW = 3  # readings over which the rates are taken
_SETTLING_SECONDS = 4.0  # the calls at the end of one long step may take this long
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Figures(NamedTuple):
    """A task's running totals of calls, bytes and seconds waited, and what it is doing now."""

    calls: int = 0
    sent: int = 0
    received: int = 0
    waited: float = 0.0
    busy: bool = False
    waiting_in: str = ""
    waiting_for: tuple[str, ...] = ()
    links: tuple[LinkVitals, ...] = ()


def add_up(parts: Sequence[Figures]) -> Figures:
    """Return the totals of one task's several groups, and its wait in any of them."""
    totals = map(sum, zip(*(each[:4] for each in parts), strict=True))
    waiter = next((each for each in parts if each.waiting_in), Figures())
    calls, sent, received, waited = totals
    is_busy = any(each.busy for each in parts)
    return waiter._replace(calls=calls, sent=sent, received=received, waited=waited, busy=is_busy)


def usable_cpus() -> float:
    """Return how many CPUs this process's affinity and control groups allow it."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([usable or 1, *(quota / period for quota, period in quotas if quota > 0)])


def identify_machine() -> str:
    """Return what tells this network stack from others, even with the same name and address."""
    with contextlib.suppress(OSError):
        return digest_network_stack().hex()
    return hashlib.blake2b(socket.gethostname().encode(), digest_size=8).hexdigest()


def measure_resources() -> Resources:
    """Return the CPUs, memory and free disk that this process can use."""
    sizes = (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes"))
    memory = min([psutil.virtual_memory().total, *(size for (size,) in sizes)])
    disk = 0
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(".").free
    return Resources(socket.gethostname(), usable_cpus(), memory, disk)


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this process's control group and each one above it.

    Version 1 of cgroups has a tree for each controller. Version 2 has one, whose controller is "".
    """
    with contextlib.suppress(OSError):
        lines = (line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines())
        for own in (Path(path[1:]) for _, names, path in lines if controller in names.split(",")):
            for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield [int(n) for file in files for n in (folder / file).read_text().split()]


class Gauge:
    """Turns a task's running totals into the rates and the idle time that it reports."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._born = self._process.create_time()
        self._readings: deque[tuple[float, Figures]] = deque(maxlen=_WINDOW)
        self._last_active = time.monotonic()
        self._step_start = self._last_active, Figures()
        self._step_share = self._step_share_until = self._step_end = self._latency = 0.0

    def read(self, figures: Figures) -> Vitals:
        """Take a reading, and return the report for the driver. This is called once a second."""
        now, readings = time.monotonic(), self._readings
        if figures.busy or not readings or figures[:3] != readings[-1][1][:3]:
            self._last_active = now
        readings.append((now, figures))
        then, earlier = readings[0]
        seconds = max(now - then, 1e-9)
        recent_share = (figures.waited - earlier.waited) / seconds
        memory_used = 0
        with contextlib.suppress(OSError, psutil.Error):  # it may be out of descriptors
            memory_used = self._process.memory_info().rss
        step_share = self._follow_steps(now, figures)
        return Vitals(
            uptime=time.time() - self._born,
            memory_used=memory_used,
            idle_seconds=now - self._last_active,
            calls=figures.calls,
            bytes_sent=figures.sent,
            bytes_received=figures.received,
            seconds_waited=figures.waited,
            calls_per_second=(figures.calls - earlier.calls) / seconds,
            bytes_per_second=max(0, figures.sent - earlier.sent) / seconds,
            waiting_share=min(1.0, max(recent_share, step_share)),
            waiting_in=figures.waiting_in,
            waiting_for=figures.waiting_for,
            received_per_second=max(0, figures.received - earlier.received) / seconds,
            call_latency=self._latency,
            links=figures.links,
        )

    def _follow_steps(self, now: float, figures: Figures) -> float:
        """Return the share of the last training step that was spent waiting, if the step was long.

        A step that is longer than the window waits only at its end, so most readings would show no
        waiting at all. The last step's share therefore stands in for the length of the next, unless
        short steps follow: then it was only a pause, such as for a checkpoint.
        """
        then, earlier = self._step_start
        if figures.calls != earlier.calls:
            self._step_start = now, figures
            self._latency = max(0.0, figures.waited - earlier.waited) / (
                figures.calls - earlier.calls
            )
            if now - then > _WINDOW - 0.5:
                self._step_share = (figures.waited - earlier.waited) / (now - then)
                self._step_end, self._step_share_until = now, now + (now - then)
            elif now > self._step_end + _SETTLING_SECONDS:
                self._step_share = 0.0
        return self._step_share * (now <= self._step_share_until)
