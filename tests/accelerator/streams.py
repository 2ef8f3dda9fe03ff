"""The device's queues. Work runs on a thread of its own, and only once something waits for it."""

import threading
import traceback
from collections import Counter, deque
from typing import NamedTuple

import torch

# As in runtime.cpp.
DEVICES = 8
_RECORD, _BLOCK, _QUERY, _AWAIT, _AWAIT_DEVICE, _EMPTY_CACHE = range(6)
_PLACES = 1 << 32

counts = Counter()  # "waits", "bytes_to_host", "bytes_to_device" and "cache_flushes"
changed = threading.Condition()  # guards all of this module, and whatever a kernel waits for
_streams = {}
_errors = []


class Stream:
    """A kernel is a function, which is called again later for as long as it returns False."""

    def __init__(self, number):
        self.number, self.kernels = number, deque()
        self.queued = self.wanted = self.done = 0

    def launch(self, kernel):
        with changed:
            self.kernels.append(kernel)
            self.queued += 1
            return self.record()

    def record(self):
        return Event(self, self.queued)

    def wait_for(self, event):
        self.launch(event.poll)


class Event(NamedTuple):
    stream: Stream
    place: int

    def poll(self):
        """Have the work before the event run, and return whether it has."""
        with changed:
            if self.stream.wanted < self.place:
                self.stream.wanted = self.place
                changed.notify_all()
            return self.stream.done >= self.place


def numbered(number):
    return _streams.get(number) or _streams.setdefault(number, Stream(number))


def of(stream):
    """Return the queue of a `torch.Stream`."""
    return numbered(stream.stream_id * DEVICES + stream.device_index)


def current(device):
    return of(torch.accelerator.current_stream(device.index))


def ends(index):
    """Return an event for the end of each of a device's streams."""
    return [each.record() for each in list(_streams.values()) if each.number % DEVICES == index]


def wait(*events, is_counted=True):
    """Block the host. As on a GPU, a kernel's error is raised by this and by every later wait."""
    counts["waits"] += is_counted
    with changed:
        changed.wait_for(lambda: min([event.poll() for event in events], default=True) or _errors)
    if _errors:
        raise RuntimeError(f"pretend error: device-side assert triggered: {_errors[0]!r}")


def _event(number):
    return Event(numbered(number // _PLACES - 1), number % _PLACES)


def answer(request, first, second):
    """Serve runtime.cpp's requests, in which a number stands for each stream and event."""
    if request == _RECORD:
        return (first + 1) * _PLACES + numbered(first).queued
    try:
        if request == _EMPTY_CACHE:
            counts["cache_flushes"] += 1
        elif request == _AWAIT_DEVICE:
            wait(*ends(first))
        elif request == _AWAIT:
            wait(_event(first))
        elif request == _BLOCK:
            numbered(second).wait_for(_event(first))
        elif request == _QUERY:
            event = _event(first)
            counts["waits"] += event.stream.wanted < event.place  # a loop of queries is one wait
            return -1 if _errors else int(event.poll())
    except RuntimeError:
        return -1
    return 0


@torch.inference_mode()  # in which any tensor may be written
def run_kernels():
    with changed:
        while True:
            before = _progress()
            for stream in list(_streams.values()):
                while stream.done < stream.wanted and _run(stream.kernels[0]):
                    stream.kernels.popleft()
                    stream.done += 1
            if _progress() == before:
                changed.wait()
            else:
                changed.notify_all()


def _progress():
    return sum(stream.done + stream.wanted for stream in list(_streams.values()))


def _run(kernel):
    try:
        return kernel() is not False
    except Exception as error:
        if not _errors:
            traceback.print_exc()
        _errors.append(error)
        return True
