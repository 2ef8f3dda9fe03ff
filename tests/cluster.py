"""Real tasks in real processes, and events that a test and its tasks pass to each other."""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import cloudpickle
import psutil

import groupcomm
from groupcomm.protocol.messages import Command
from groupcomm.transport.addresses import parse_drivers
from groupcomm.transport.control.commands import ask

PATIENCE = 180
COMMAND = [sys.executable, "-m", "groupcomm"]
_processes = multiprocessing.get_context("forkserver")
_CORE = "groupcomm.group", "groupcomm.rounds", "pytest", "numpy.random", "numpy.testing"
_CORE += ("encodings.idna",)
_TORCH = *_CORE, "groupcomm.torch.training.training", "torch._dynamo", "torch.utils.serialization"
_TORCH += "torch.distributed.tensor.debug", "s3fs"
_TRAINERS = *_TORCH, "transformers.trainer_seq2seq", "transformers.models.llama.modeling_llama"
_TRAINERS += "peft", "lightning"
# Tasks are forks of a server that has imported what they need. A larger one takes longer to fork.
_servers = {}
for name, modules in {"core": _CORE, "torch": _TORCH, "trainers": _TRAINERS}.items():
    _servers[name] = forkserver.ForkServer()
    _servers[name].set_forkserver_preload([*modules, "tests.cluster"])
_pipe = None
gc.freeze()  # or each forked task's first collection would copy the pages of all of torch


def tell(event=None):
    """In a task: pass an event to the test."""
    _pipe.send(("event", event))


def hear():
    """In a task: wait for the test's word."""
    return _pipe.recv()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def tell_warnings():
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: tell(record.getMessage())
    logging.getLogger("groupcomm").addHandler(handler)


def on_machine(letter):
    """The variables of a task that looks as if it were on a machine of its own."""
    address = f"127.0.0.{ord(letter) - ord('a') + 1}"
    return {"GROUPCOMM_HOST": letter, "GROUPCOMM_ADVERTISE": address}


def sockets(pid):
    return [each for each in psutil.net_connections() if each.pid == pid]


def caught(function, /, *arguments, **keywords):
    """The error that a call must raise."""
    try:
        result = function(*arguments, **keywords)
    except BaseException as error:
        return error
    raise AssertionError(f"it returned {result!r}")


def until(condition):
    """For state in another process that offers no event to wait on."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def _main(pipe, job, environment):
    global _pipe
    _pipe = pipe
    os.environ.update(environment)
    gc.set_threshold(700)  # as in a user's task; see startup/sitecustomize.py
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        before, function, arguments = cloudpickle.loads(job)
        if before:
            before()
        with arguments.pop("join", groupcomm.join)(**arguments) as group:
            result = function(group)
        pipe.send(("result", result))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        pipe.send(("error", error))


class Worker:
    def __init__(self, function, arguments, environment, before, server):
        self.pipe, theirs = _processes.Pipe()
        job = cloudpickle.dumps((before, function, arguments))
        self.process = _processes.Process(target=_main, args=(theirs, job, environment))
        # A server keeps the environment of the test that starts it, for all later ones.
        own = {
            name: os.environ.pop(name) for name in [*os.environ] if name.startswith("GROUPCOMM_")
        }
        server.ensure_running()
        os.environ.update(own)
        with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            self.process.start()
        theirs.close()

    def _next(self, wanted, seconds=PATIENCE):
        while True:
            assert self.pipe.poll(seconds), "the task hangs"
            try:
                kind, value = self.pipe.recv()
            except EOFError as error:
                self.process.join(1)
                error.add_note(f"the task has ended with code {self.process.exitcode}")
                raise
            if kind == "error":
                raise value
            if kind == wanted:
                return value

    def event(self):
        return self._next("event")

    def result(self, seconds=PATIENCE):
        return self._next("result", seconds)

    def say(self, word=None):
        self.pipe.send_bytes(cloudpickle.dumps(word))

    def signal(self, number):
        os.kill(self.process.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        self._await_stop()

    def thaw(self):
        self._await_stop()  # a SIGCONT that comes before the stop is lost
        self.signal(signal.SIGCONT)

    def _await_stop(self):
        until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.process.kill()
        self.process.join()


class Cluster:
    def __init__(self, folder, preload="torch"):
        self.folder, self._server = folder, _servers[preload]
        self.environment, self.drivers, self.resources = {}, {}, contextlib.ExitStack()
        self.workers, self.driver, self.daemon, self.address = [], None, None, None

    def embed_driver(self, **settings):
        self.driver = groupcomm.Driver(**settings)
        self.address = self.driver.address

    def start_daemon(self, *flags, prefix=(), **popen):
        file = self.folder / "address"
        file.unlink(missing_ok=True)
        bind = ["--bind", self.address or "127.0.0.1:0", "--address-file", file]
        self.daemon = subprocess.Popen(
            [*prefix, *COMMAND, "driver", *bind, *map(str, flags)], **popen
        )
        until(lambda: file.exists() or self.daemon.poll() is not None)
        self.address = file.read_text().strip()

    def start_drivers(self, *flags, binds=("127.0.0.1:0",) * 3, prefixes=((),) * 3, **popen):
        """A list of drivers, which `address` then names."""
        self._settings, files = (flags, popen), [self.folder / f"address{i}" for i in range(3)]
        for place, (bind, prefix, file) in enumerate(zip(binds, prefixes, files, strict=True)):
            self.start_driver(place, bind, prefix, "--address-file", file)
        until(lambda: all(file.exists() for file in files))
        self.address = ",".join(file.read_text().strip() for file in files)

    def start_driver(self, place, bind=None, prefix=(), *more):
        flags, popen = self._settings
        bind = bind or self.address.split(",")[place]
        command = [*prefix, *COMMAND, "driver", "--bind", bind, *map(str, (*flags, *more))]
        self.drivers[place] = subprocess.Popen(command, **popen)

    def kill_driver(self, place):
        driver = self.drivers.pop(place)
        driver.kill()
        driver.wait()

    def leader(self, group="default"):
        """The place of the driver that serves the group."""
        return self.address.split(",").index(self.status(group)["driver"])

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.wait()

    def status(self, group="default"):
        if self.driver:
            return self.driver.status()["groups"].get(group)
        return ask(parse_drivers(self.address), Command("status"), PATIENCE)["groups"].get(group)

    def faults(self):
        """The kind and the tasks of each fault that a training run has reported."""
        incidents = ((self.status() or {}).get("training") or {}).get("incidents", ())
        return [(each["kind"], *each["tasks"]) for each in incidents if each["is_fault"]]

    def await_state(self, task, state):
        until(lambda: (self.status() or {"tasks": {}})["tasks"].get(task, {}).get("state") == state)

    def spawn(self, task, function, environment=None, before=None, **arguments):
        if not self.address:
            self.embed_driver()
        arguments = {"driver": self.address, "task": task, "timeout": PATIENCE, **arguments}
        environment = self.environment | (environment or {})
        worker = Worker(function, arguments, environment, before, self._server)
        self.workers.append(worker)
        return worker

    def start(self, count, function, **arguments):
        return [self.spawn(f"w{i}", function, min_tasks=count, **arguments) for i in range(count)]

    def run(self, count, function, without=(), **arguments):
        """The results of the tasks, but for the ranks that are meant to die."""
        workers = self.start(count, function, **arguments)
        return [worker.result() for rank, worker in enumerate(workers) if rank not in without]

    def close(self):
        # All stop before any dies, or the last ones would heal and go on writing files.
        for worker in self.workers:
            if worker.process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    worker.signal(signal.SIGSTOP)
        for worker in self.workers:
            worker.kill()
            worker.pipe.close()
        if self.driver:
            self.driver.close()
        if self.daemon:
            self.kill_daemon()
        for place in list(self.drivers):
            self.kill_driver(place)
        self.resources.close()


def command(*arguments, timeout=PATIENCE, **keywords):
    arguments = [*COMMAND, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, **keywords)


@contextlib.contextmanager
def own_cluster(preload="torch", folder=None):
    """A cluster beside the test's, in a temporary folder unless it is given one."""
    with (
        tempfile.TemporaryDirectory() as own,
        contextlib.closing(Cluster(Path(folder or own), preload)) as cluster,
    ):
        yield cluster
