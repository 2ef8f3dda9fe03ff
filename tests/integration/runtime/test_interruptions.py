"""An exception from a signal handler, at every point of a call where Python could run a handler."""

import concurrent.futures
import contextlib
import dis
import gc
import inspect
import itertools
import logging
import operator
import os
import signal
import sys
import threading
from traceback import walk_stack

import numpy as np
import pytest

import groupcomm
from groupcomm import CollectiveMismatch, GroupShutdown
from groupcomm.interruptions import is_interruption
from tests import slow
from tests.cluster import PATIENCE, caught, hear, tell

PACKAGE = os.path.dirname(groupcomm.__file__)
YIELD = dis.opmap["YIELD_VALUE"]


class Alarm(TimeoutError, ValueError, RuntimeError, LookupError):
    """Whatever class of error some code expects of its own, this is one."""


class Injector:
    """Raises at the first point that it has not tried: a function's entry, or a C call's end."""

    def __init__(self, error):
        self.error, self.tried, self.point = error, set(), None

    def run(self, function, *arguments):
        if self.point:
            return function(*arguments)
        sys.setprofile(self._handle)
        try:
            function(*arguments)
        except self.error:
            return None
        finally:
            sys.setprofile(None)
        assert not self.point, f"the error at {self.point} vanished"
        return None

    def _handle(self, frame, event, _):
        point = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, event
        if event not in ("call", "c_return") or point in self.tried or not is_inside(frame):
            return
        # Python itself drops an error in a finalizer, as in that of an unfinished generator.
        if not (sys.exc_info()[0] is GeneratorExit or is_finalizing(frame)):
            self.tried.add(point)
            self.point = point
            raise self.error


def is_inside(frame):
    return any(caller.f_code.co_filename.startswith(PACKAGE) for caller, _ in walk_stack(frame))


def is_finalizing(frame):
    code = frame.f_code
    resumed = code.co_flags & inspect.CO_GENERATOR and code.co_code[frame.f_lasti] == YIELD
    return resumed or code.co_name in ("__del__", "_remove", "cb")


def array(group, step):
    assert group.allreduce(np.full(4, step))[0] == step * group.size


def tree(group, step):
    result = group.allgather({"step": step, "parts": [np.full(5000, step), np.float32(1)]})
    assert [part["step"] for part in result] == [step] * group.size


def function(group, step):
    assert group.allreduce([step], operator.add) == [step] * group.size


def behind_a_future(group, step):
    future = group.nonblocking.allreduce(step)
    assert group.allreduce(-step) == -step * group.size
    assert future.result() == step * len(future.members)


def callback(group, step):
    future = group.nonblocking.allreduce(step)
    future.add_done_callback(id)
    assert future.result() == step * len(future.members)


def sync(group, step):
    assert group.sync({"step": step}) == {"step": step}


def mismatch(group, step):
    with contextlib.suppress(CollectiveMismatch):
        group.allreduce(np.ones((0, os.getpid())))
        assert group.size == 1


def trials(outer, address, error):
    """Yields a new group and the injector, until the injector has been at every point."""
    logging.getLogger("groupcomm").setLevel(logging.ERROR)
    injector = Injector(error)
    gc.disable()
    for number in itertools.count():
        group = groupcomm.join(address, group=f"g{number}", task=outer.task, min_tasks=2)
        injector.point = None
        yield group, injector
        closing = threading.Thread(target=group.close, daemon=True)
        closing.start()
        closing.join(PATIENCE)
        assert not closing.is_alive(), f"a lock is held after the error at {injector.point}"
        if not any(outer.allgather(injector.point)):
            break


@pytest.mark.parametrize(
    ("call", "error"),
    [
        *((call, Alarm) for call in (behind_a_future, callback)),
        *(slow(call, Alarm) for call in (array, tree, function, sync)),
        slow(mismatch, KeyboardInterrupt),
    ],
)
def test_an_interrupted_task_is_out_or_in_step(cluster, call, error):
    cluster.embed_driver()
    address = cluster.address

    def work(outer):
        for group, injector in trials(outer, address, error):
            try:
                for step in (1, 2):
                    injector.run(call, group, step) if outer.rank == 0 else call(group, step)
                array(group, 3)
            except GroupShutdown:
                assert injector.tried and outer.rank == 0
            except BaseException as wrong:
                wrong.add_note(f"after the error at {injector.point}")
                raise
        return len(injector.tried)

    assert cluster.run(2, work)[0] > 20


def test_an_error_in_adding_a_callback_to_a_finished_future_is_raised(cluster):
    def work(group):
        injector = Injector(Alarm)
        while True:
            injector.point = None
            future = group.nonblocking.allreduce(1)
            future.result()
            injector.run(future.add_done_callback, id)
            assert concurrent.futures.wait([future], PATIENCE).done, injector.point
            if not injector.point:
                return len(injector.tried)

    assert cluster.run(1, work)[0] > 5


def test_a_future_completes_wherever_its_first_callback_was_interrupted(cluster):
    def work(group):
        injector = Injector(Alarm)
        while True:
            injector.point = None
            if group.rank:
                group.recv(0)
            future = group.nonblocking.allreduce(1)
            if not group.rank:
                injector.run(future.add_done_callback, id)
                group.send(None, 1)
            assert concurrent.futures.wait([future], PATIENCE).done, injector.point
            if not group.broadcast(bool(injector.point)):
                return len(injector.tried)

    assert cluster.run(2, work)[0] > 5


def test_a_handler_that_drops_its_arguments_is_still_known():
    def handler(number, frame):
        del number, frame
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert is_interruption(caught(signal.raise_signal, signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("side", ["send", "recv"])
@pytest.mark.parametrize("each_transport", ["shm", slow("tcp")], indirect=True)
def test_an_interrupted_send_or_recv_costs_at_most_its_own_message(each_transport, side):
    each_transport.embed_driver()
    address, lengths = each_transport.address, [1, 1, 3_000_000, 1]

    def send(group, run):
        for number, length in enumerate(lengths):
            run(group.send, np.full(length, number, np.uint8), 1)
        group.send(None, 1)

    def receive(group, run):
        got = []
        for _ in lengths[1:]:
            run(lambda: got.append(group.recv(0)))
        while not got or got[-1] is not None:
            got.append(group.recv(0))
        numbers = [int(value[0]) for value in got[:-1]]
        assert numbers == sorted(set(numbers)) and len(numbers) >= len(lengths) - 1
        assert all(set(v) == {v[0]} and len(v) == lengths[v[0]] for v in got[:-1:3])

    def work(outer):
        for group, injector in trials(outer, address, Alarm):
            mine = side == ("send", "recv")[group.rank]
            (send, receive)[group.rank](group, injector.run if mine else operator.call)
            assert group.allreduce(1) == 2
        return len(injector.tried)

    assert max(each_transport.run(2, work)) > 20


@pytest.mark.parametrize("wait", ["call", "future", "behind a future", "sync", "send", "recv"])
@pytest.mark.parametrize("each_transport", ["shm", slow("tcp")], indirect=True)
def test_ctrl_c_ends_every_wait(each_transport, wait):
    def work(group):
        group.sync(None)
        if group.rank:
            hear()
            return group.allreduce(1) if wait not in ("send", "recv") else None
        waits = {
            "call": group.barrier,
            "future": lambda: group.nonblocking.barrier().result(),
            "behind a future": lambda: (group.nonblocking.barrier(), group.barrier()),
            "sync": lambda: group.sync(None),
            "send": lambda: [group.send(np.zeros(100 << 20, np.uint8), 1) for _ in range(5)],
            "recv": lambda: group.recv(1),
        }
        # The first warning of a long wait shows that the call is in it.
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda _: threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        logging.getLogger("groupcomm").addHandler(handler)
        error = caught(waits[wait])
        logging.getLogger("groupcomm").removeHandler(handler)
        tell(error)
        return None if wait in ("send", "recv") else type(caught(group.barrier))

    first, second = each_transport.start(2, work)
    assert isinstance(first.event(), KeyboardInterrupt)
    second.say()
    collective = wait not in ("send", "recv")
    assert [first.result(), second.result()] == ([GroupShutdown, 1] if collective else [None] * 2)
