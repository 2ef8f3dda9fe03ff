"""Runs a function as a group's tasks on Ray. Ray places the actors; groupcomm heals."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from groupcomm.config.job import Job
from groupcomm.config.names import check_count
from groupcomm.driver.job_file import load_job
from groupcomm.driver.server import HEARTBEAT_TIMEOUT, Driver
from groupcomm.errors import ArgumentError, CollectiveFailed, ConfigError, DriverUnavailable
from groupcomm.launch.embedded import embedded_driver
from groupcomm.launch.healing import HealingLauncher
from groupcomm.launch.launcher import Launch
from groupcomm.launch.outcome import Exits
from groupcomm.launch.sidecar import HOSTS_FOR_STANDBYS, outlast_the_tasks
from groupcomm.protocol.messages import Command
from groupcomm.runtime.session import describe
from groupcomm.transport.addresses import Address, parse_drivers
from groupcomm.transport.control.commands import ask
from groupcomm.transport.keys import SECRET, Keys

__all__ = ["run"]

_SHARED_SETTINGS = ("TRANSPORT", "TLS", "ALGORITHM", "SLICE_BYTES", "INTERFACE", "PORTS")


def run(
    function: Callable[..., Any],
    tasks: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    job: Job | str | os.PathLike[str] | None = None,
    respawn: bool = True,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    http: str | None = None,
    standbys: bool = False,
    **actor_options: Any,
) -> dict[str, Any]:
    """Call the function on `tasks` actors, in which `groupcomm.join()` finds this run's driver.

    Returns the results by task name. Raises `CollectiveFailed` unless the last members returned.
    `actor_options` are Ray's, such as `num_gpus`. With `standbys`, two more nodes each run a
    driver, and the actors go on if the calling process is lost.
    """
    if not callable(function):
        raise ArgumentError(f"function must be a function, not {function!r:.200}")
    check_count("tasks", tasks)
    if not ray.is_initialized():
        ray.init()
    nodes = _standby_nodes() if standbys else []
    defaults: dict[str, Any] = {"lifetime": "detached", "scheduling_strategy": "SPREAD"}
    actors = ray.remote(_Actor).options(
        **{"num_cpus": 1} | (defaults if nodes else {}) | actor_options
    )
    call = ray.put((function, tuple(args), dict(kwargs or {})))
    names = (f"GROUPCOMM_{name}" for name in _SHARED_SETTINGS)
    shared = {name: os.environ[name] for name in names if name in os.environ}
    started: list[_ActorTask] = []

    def start(name: str, environment: dict[str, str], exits: Exits) -> _ActorTask:
        started.append(_ActorTask(name, actors.remote(), call, environment, exits))
        return started[-1]

    bind = str(Address(ray.util.get_node_ip_address(), 0))  # type: ignore[no-untyped-call]
    if nodes and isinstance(job, str | os.PathLike):
        job = load_job(job)  # the other nodes may lack the file
    with contextlib.ExitStack() as stack:
        settings: dict[str, Any] = {"job": job, "heartbeat_timeout": heartbeat_timeout}
        driver = stack.enter_context(embedded_driver(http, bind=bind, **settings))
        if nodes:
            others = _start_standbys(stack, nodes, driver, settings)
            shared["GROUPCOMM_DRIVER"] = ",".join([driver.address, *others])
        # An actor that retires is neither a failure nor replaced. It is missing from the results.
        plan = Launch(start, tasks, driver, respawn=respawn, preemption_code=0, environment=shared)
        if HealingLauncher(plan).run(pass_signals=False):
            failed = sorted((task for task in started if task.code), key=lambda task: task.ended)
            lost = next((task for task in failed if not task.killed), failed[-1])
            message = f"the run failed: {lost.name} {lost.ending}"
            raise CollectiveFailed(message, lost.name, lost.ending) from lost.error
    return {task.name: task.results[0] for task in started if task.results}


def _standby_nodes() -> list[str]:
    own = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != own]  # type: ignore[no-untyped-call]
    if len(others) + 1 < HOSTS_FOR_STANDBYS:
        raise ConfigError(
            f"standbys need {HOSTS_FOR_STANDBYS} nodes, and this cluster has {len(others) + 1}"
        )
    return others[: HOSTS_FOR_STANDBYS - 1]


def _start_standbys(
    stack: contextlib.ExitStack, nodes: list[str], first: Driver, settings: dict[str, Any]
) -> list[str]:
    """Return the addresses of a new driver on each node."""
    addresses = []
    for node in nodes:
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        options = ray.remote(_Standby).options(
            num_cpus=0, lifetime="detached", scheduling_strategy=place
        )
        standby: Any = options.remote()
        stack.callback(ray.kill, standby)
        addresses.append(standby.start.remote(first.address, {"secret": first._secret, **settings}))
    return ray.get(addresses)


class _Standby:
    """The Ray actor in which a standby runs. It ends once the caller and the tasks have gone."""

    def start(self, first: str, settings: dict[str, Any]) -> str:
        """Start the driver, and return its address."""
        driver = Driver(str(Address(ray.util.get_node_ip_address(), 0)), **settings)  # type: ignore[no-untyped-call]

        def serve() -> None:
            _outlast(first, settings["secret"])
            outlast_the_tasks(driver)
            os._exit(0)

        threading.Thread(target=serve, daemon=True).start()
        return driver.address


def _outlast(driver: str, secret: str) -> None:
    """Return once the calling process's driver answers no more."""
    with contextlib.suppress(DriverUnavailable):
        while True:
            ask(parse_drivers(driver), Command("locate"), HEARTBEAT_TIMEOUT, Keys(secret))
            time.sleep(1)


class _Actor:
    """The Ray actor in which one task runs."""

    def call(self, call: Any, environment: dict[str, str]) -> list[Any]:
        """Run the function. Returns a list of its result, or an empty list if it exited cleanly."""
        function, args, kwargs = call
        # Ray shows each actor only its own GPUs.
        os.environ.update(environment, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        os.environ["GROUP_RANK"] = environment["RANK"]
        try:
            return [function(*args, **kwargs)]
        except SystemExit as end:  # Ray would take it for the actor's death
            if reason := describe(end):
                raise RuntimeError(reason) from end
            return []
        finally:
            first, *standbys = environment["GROUPCOMM_DRIVER"].split(",")
            if standbys:  # Ray would keep this actor for good, were the caller lost
                threading.Thread(target=self._end, args=(first, environment), daemon=True).start()

    def _end(self, driver: str, environment: dict[str, str]) -> None:
        _outlast(driver, environment[SECRET])
        os._exit(0)


class _ActorTask:
    """An actor as the launcher sees it, with the same interface as a process."""

    def __init__(
        self, name: str, actor: Any, call: Any, environment: dict[str, str], exits: Exits
    ) -> None:
        self.name, self.placed, self._actor = name, False, actor
        self.started, self.ended = time.monotonic(), 0.0
        self.code, self.killed, self.ending = 0, False, ""
        self.results: list[Any] = []
        self.error: Exception | None = None
        threading.Thread(target=self._wait, args=(call, environment, exits), daemon=True).start()

    def signal(self, number: int) -> None:
        """Kill the actor, whatever the signal, as Ray cannot deliver signals."""
        self.kill()

    def kill(self) -> None:
        """Kill the actor at once."""
        ray.kill(self._actor)

    def _wait(self, call: Any, environment: dict[str, str], exits: Exits) -> None:
        try:
            ray.get(self._actor.__ray_ready__.remote())
            self.placed, self.started = True, time.monotonic()
            self.results = ray.get(self._actor.call.remote(call, environment))
        except Exception as error:
            self.code, self.error = 1, error
            self.killed = self.placed and isinstance(error, RayActorError)
            cause = error.cause if isinstance(error, RayTaskError) else error
            self.ending = "lost its actor" if self.killed else f"raised {cause!r}"
        self.ended = time.monotonic()
        with contextlib.suppress(Exception):  # a normal exit, which leaves any group still open
            self._actor.__ray_terminate__.remote()
        exits.put(self)
