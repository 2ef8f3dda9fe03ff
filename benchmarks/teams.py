"""A team is one library's tasks. Teams stay alive, asleep, so that they can take turns."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from multiprocessing.connection import Listener
from pathlib import Path

import groupcomm
from groupcomm.transport.keys import new_secret
from tests.cluster import until
from tests.namespaces import DRIVER_HOST

BATCHES = 7
BOTH = "groupcomm and Open MPI"  # in the same processes
CHECKOUT = Path(groupcomm.__file__).parents[1]  # the one that is measured
_INTEL = Path(".venv-impi").absolute()
_TCP_ONLY = ("--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo")


class Team(contextlib.ExitStack):
    def __init__(
        self,
        library,
        size,
        tcp=False,
        hosts=None,
        settings=(),
        flags=(),
        module="speed_task",
        places=None,
    ):
        super().__init__()
        places = places or [rank * hosts.count // size for rank in range(size) if hosts]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        listener = self.enter_context(Listener(str(self.folder / "orders"), backlog=size))
        listener._listener._socket.settimeout(120)  # a task that fails to start never connects
        task = [
            "-m",
            f"benchmarks.{module}",
            {"groupcomm": "groupcomm", "Gloo": "gloo", "TCP": "tcp"}.get(library, "mpi"),
            listener.address,
        ]
        environment = {"WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "eth0" if hosts else "lo"}
        if library == "TCP":
            environment["FIRST_HOST"] = hosts.address(places[0])
        if library in ("groupcomm", BOTH):
            environment |= self._start_driver(size, tcp, hosts, flags) | dict(settings)
        mpirun = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "-n", str(size)]
        if library == "Open MPI" and hosts:
            # Each rank reaches mpirun's PMIx server on the hub, and the others by its own link.
            ranks = (
                [":", "-n", "1", *hosts.prefix(place), sys.executable, *task] for place in places
            )
            flags = ["--oversubscribe", "--bind-to", "none", *_TCP_ONLY[:-1], "10.77.0.0/24"]
            words = [*hosts.prefix("hub"), *mpirun[:2], *flags, *[w for r in ranks for w in r][1:]]
            server = {
                "PMIX_MCA_ptl_base_if_include": "hub0",
                "PMIX_MCA_ptl_base_remote_connections": "1",
            }
            self._start(words, server)
        elif library == "Open MPI":
            crowded = ["--oversubscribe", "--bind-to", "none"] * (size > os.cpu_count())
            self._start([*mpirun, *crowded, *_TCP_ONLY * tcp, sys.executable, *task], {})
        elif library == BOTH:
            # The tasks bind themselves. Under `-m mpi4py`, one that fails aborts the other.
            python = [sys.executable, "-m", "mpi4py"]
            self._start([*mpirun, "--bind-to", "none", *python, *task], environment)
        elif library == "MPICH":
            self._start(
                [".venv-mpich/bin/mpirun", "-n", str(size), ".venv-mpich/bin/python", *task], {}
            )
        elif library == "Intel MPI":
            self._start([*_intel_python(size), *task], _intel_environment())
        else:
            for rank in range(size):
                prefix = hosts.prefix(places[rank]) if hosts else []
                own = {"RANK": str(rank), "GROUPCOMM_TASK": f"w{rank}"}
                self._start([*prefix, sys.executable, *task], environment | own)
        self.tasks = [self.enter_context(listener.accept()) for _ in range(size)]
        self.callback(self._dismiss)

    def _start_driver(self, size, tcp, hosts, flags):
        bind = f"{DRIVER_HOST if hosts else '127.0.0.1'}:0"
        file = self.folder / "address"
        command = [
            sys.executable,
            "-m",
            "groupcomm",
            "driver",
            "--bind",
            bind,
            "--log-level",
            "warning",
        ]
        prefix = hosts.prefix("hub") if hosts else []
        secret = {"GROUPCOMM_SECRET": new_secret()}
        driver = self._start([*prefix, *command, *flags, "--address-file", file], secret, CHECKOUT)
        self.callback(driver.terminate)
        until(file.exists)
        return secret | {
            "GROUPCOMM_DRIVER": file.read_text(),
            "GROUPCOMM_MIN_TASKS": str(size),
            "GROUPCOMM_TRANSPORT": "tcp" if tcp else "auto",
            "GROUPCOMM_TLS": "0",  # as MPI and Gloo, unless `settings` say otherwise
        }

    def _start(self, command, environment, folder=None):
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        return self.enter_context(subprocess.Popen(command, env=environment, cwd=folder))

    def _dismiss(self):
        for task in self.tasks:
            task.send(None)

    def order(self, order):
        for task in self.tasks:
            task.send(order)
        return [task.recv() for task in self.tasks]


def _intel_python(size):
    return [_INTEL / "bin/mpiexec", "-n", str(size), _INTEL / "bin/python"]


def _intel_environment():
    return {
        "I_MPI_FABRICS": "shm",
        "I_MPI_HYDRA_IFACE": "lo",
        **{
            name: os.pathsep.join(filter(None, [str(_INTEL / folder), os.environ.get(name)]))
            for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib"))
        },
    }


def intel_mpi_runs():
    command = [*_intel_python(1), "-c", "from mpi4py import MPI"]
    try:
        subprocess.run(command, env=os.environ | _intel_environment(), timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def race(entries, collective, nbytes, seconds=0.02, batches=BATCHES):
    """Microseconds a call for each entry, a team or a team and a form, batch by batch in turn."""
    entries = {name: e if isinstance(e, tuple) else (e,) for name, e in entries.items()}
    samples = {name: [] for name in entries}
    for team, *form in entries.values():
        team.order((collective, nbytes, seconds, *form))
    for _ in range(batches):
        for name, (team, *_) in entries.items():
            time, wrong = team.order("batch")[0]
            assert not wrong, f"{name} gave a wrong {collective} of {nbytes} bytes"
            samples[name].append(time * 1e6)
    return {
        name: {"median": statistics.median(times), "least": min(times), "most": max(times)}
        for name, times in samples.items()
    }
