"""`join`'s arguments, checked, with their defaults from the environment."""

import os
import secrets
from dataclasses import dataclass

from groupcomm.algorithms.choice import ALLREDUCES, TREES
from groupcomm.core.names import check_choice, check_count, check_name, check_seconds
from groupcomm.engine.conductor import Policy
from groupcomm.engine.routes import Tuning
from groupcomm.errors import ConfigError
from groupcomm.log import warn_once
from groupcomm.transport.addresses import Address, parse_address

_TASK_COUNTS = (
    "GROUPCOMM_MIN_TASKS",
    "WORLD_SIZE",
    "SLURM_NTASKS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
)


@dataclass(frozen=True)
class Settings:
    driver: Address | None
    group: str
    task: str
    min_tasks: int
    launched: int
    replacement: bool
    policy: Policy
    tuning: Tuning
    shared_memory: bool
    host_label: str
    advertise: str | None


def read_settings(
    driver: object, group: str, task: str | None, min_tasks: int | None, policy: Policy
) -> Settings:
    address = (
        _environment("GROUPCOMM_DRIVER") if driver is None else getattr(driver, "address", driver)
    )
    if address is None:
        _refuse_to_run_alone(min_tasks)
    if task is None:
        task = _environment("GROUPCOMM_TASK") or f"task-{secrets.token_hex(4)}"
    if _environment("GROUPCOMM_SECRET"):
        warn_once("GROUPCOMM_SECRET is set, but this release does not authenticate anyone")
    check_choice("on_timeout", policy.on_timeout, ("raise", "evict"))
    transport = (_environment("GROUPCOMM_TRANSPORT") or "auto").lower()
    check_choice("GROUPCOMM_TRANSPORT", transport, ("auto", "shm", "tcp"))
    return Settings(
        driver=None if address is None else parse_address(address),
        group=check_name("group", group),
        task=check_name("task", task),
        min_tasks=0 if min_tasks is None else check_count("min_tasks", min_tasks),
        launched=_count("GROUPCOMM_MIN_TASKS") if min_tasks is None else 0,
        replacement=bool(_environment("GROUPCOMM_REPLACEMENT")),
        policy=Policy(
            check_timeout(policy.timeout), check_on_failure(policy.on_failure), policy.on_timeout
        ),
        tuning=_read_tuning(),
        shared_memory=transport != "tcp",
        host_label=_environment("GROUPCOMM_HOST") or "",
        advertise=_environment("GROUPCOMM_ADVERTISE"),
    )


def check_timeout(timeout: object) -> float:
    return check_seconds("timeout", timeout)


def check_on_failure(on_failure: object) -> str:
    return check_choice("on_failure", on_failure, ("heal", "raise"))


def _environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _count(name: str) -> int:
    text = _environment(name)
    return 0 if text is None else check_count(name, int(text) if text.isdecimal() else text)


def _read_tuning() -> Tuning:
    names = (_environment("GROUPCOMM_ALGORITHM") or "").replace(",", " ").split()
    algorithms = tuple(check_choice("GROUPCOMM_ALGORITHM", n, ALLREDUCES + TREES) for n in names)
    return Tuning(algorithms, _count("GROUPCOMM_SLICE_BYTES") or Tuning.slice_bytes)


def _refuse_to_run_alone(min_tasks: int | None) -> None:
    """Each of several tasks would otherwise train by itself, and nobody would notice."""
    counts = {name: _environment(name) or "" for name in _TASK_COUNTS} | {
        "min_tasks": str(min_tasks)
    }
    for name, count in counts.items():
        if count.isdecimal() and int(count) > 1:
            raise ConfigError(
                f"{name}={count} shows several tasks, but no driver is named: set GROUPCOMM_DRIVER "
                "to the address of a `groupcomm driver`, or start the tasks with `groupcomm run`"
            )
