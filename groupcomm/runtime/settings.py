"""`join`'s arguments, checked, with their defaults from the environment."""

import difflib
import os
import secrets
import signal
import threading
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from groupcomm.algorithms.cost_model import ALLREDUCES, TREES
from groupcomm.config.names import check_choice, check_count, check_name, check_seconds
from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.log import warn_once
from groupcomm.protocol.messages import Revocation
from groupcomm.runtime.schedulers import SchedulerInfo, read_number, read_placement
from groupcomm.transport.addresses import Address, parse_drivers, read_ports
from groupcomm.transport.keys import Keys, read_secret

if TYPE_CHECKING:  # these import numpy, which a launcher starts faster without
    from groupcomm.collectives.executor import Policy
    from groupcomm.collectives.planner import Tuning
    from groupcomm.protocol.task.follower import Follower

PREEMPTION_CODE = "GROUPCOMM_PREEMPTION_CODE"
RESTART_ID = "GROUPCOMM_RESTART_ID"
STANDBYS = "GROUPCOMM_STANDBYS"
EXACT = "GROUPCOMM_EXACT"
LAUNCHER_BAR = "GROUPCOMM_LAUNCHER_BAR"
VIRTUAL_RANKS = "GROUPCOMM_VIRTUAL_RANKS"
SHARED_THREADS = "GROUPCOMM_SHARED_THREADS"  # what a launcher has set OMP_NUM_THREADS to by itself
# Asks a task that hangs with the GIL for its stacks. Other programs ignore it by default.
STACKS_SIGNAL = signal.SIGURG
_VARIABLES = (
    *("DRIVER", "TASK", "RANK", "MIN_TASKS", "REPLACEMENT", "RESTART_ID", "PREEMPTION_CODE"),
    *("SECRET", "SECRET_FILE", "ADMIN_SECRET", "ADMIN_SECRET_FILE", "TLS", "STANDBYS"),
    *("TRANSPORT", "HOST", "REGION", "ADVERTISE", "INTERFACE", "PORTS", "ALGORITHM", "SLICE_BYTES"),
    *("STEP_TIMEOUT", "EXACT", "SHARED_THREADS", "VIRTUAL_RANKS", "LAUNCHER_BAR"),
)
_YES = ("1", "true", "yes", "on")
has_joined = threading.Event()  # this process has been a member of some group


@dataclass(frozen=True)
class Settings:
    drivers: tuple[Address, ...]  # none for a group of one
    group: str
    task: str
    min_tasks: int
    launched: int
    replacement: bool
    policy: "Policy"
    tuning: "Tuning"
    shared_memory: bool
    host_label: str
    region: str
    advertise: str | None
    interface: str | None
    ports: range
    secret: str | None = field(repr=False)
    tls: bool
    tls_within_host: bool  # also on TCP links that stay on this host
    preemption_code: int | None
    rank: int  # its place among the founders, or -1 to go by its name
    restart_id: str = field(repr=False)  # its attempt's, if ranks are fixed and a loss restarts
    follows: str = ""  # an earlier group, whose survivors this one waits for
    awaited: tuple[str, ...] = ()  # the tasks of that group
    # With a list of drivers: this task's place in the group whose majority decides for this one,
    parent: "Follower | None" = None
    # or the place on the list from which on any driver may found the group, as all must come.
    founds_at: int | None = None
    revoked: tuple[Revocation, ...] = ()  # as an earlier session of this task knew them


def read_settings(
    driver: object,
    group: str,
    task: str | None,
    min_tasks: int | None,
    policy: "Policy",
    secret: str | None = None,
) -> Settings:
    _warn_of_misspelt_variables()
    address = _environment("GROUPCOMM_DRIVER") if driver is None else driver
    gate, placement = (
        0 if min_tasks is None else check_count("min_tasks", min_tasks),
        read_placement(),
    )
    if address is None:
        _refuse_to_run_alone(gate, placement)
    first = driver[0] if isinstance(driver, list | tuple) and driver else driver
    secret = read_secret(getattr(first, "_secret", None) if secret is None else secret)
    rank, site = -1, Keys(secret).only_site if secret else ""
    if task is None and site:  # a launcher's name for the task yields to it
        task = (RESTART_ID not in os.environ and _environment("GROUPCOMM_TASK")) or site
    elif task is None:
        rank = read_count("GROUPCOMM_RANK", least=0, default=-1)
        unique = f"task-{secrets.token_hex(4)}"
        task = _environment("GROUPCOMM_TASK") or (
            unique if placement.number is None else f"w{placement.number}"
        )
    if read_switch("GROUPCOMM_TLS") and not secret:
        raise ConfigError(
            "GROUPCOMM_TLS needs a secret, which gives the keys: set GROUPCOMM_SECRET"
        )
    check_choice("on_timeout", policy.on_timeout, ("raise", "evict"))
    transport = (_environment("GROUPCOMM_TRANSPORT") or "auto").lower()
    check_choice("GROUPCOMM_TRANSPORT", transport, ("auto", "shm", "tcp"))
    region, host_label = _environment("GROUPCOMM_REGION"), _environment("GROUPCOMM_HOST") or ""
    drivers = () if address is None else parse_drivers(address)
    # With a list a replacement founds no group, which holds only until it is back in the job.
    is_back = len(drivers) > 1 and has_joined.is_set()
    return Settings(
        drivers=drivers,
        group=check_name("group", group),
        task=check_name("task", task),
        min_tasks=gate,
        launched=0 if gate else read_count("GROUPCOMM_MIN_TASKS") or placement.tasks,
        replacement=read_switch("GROUPCOMM_REPLACEMENT") and not is_back,
        policy=replace(
            policy,
            timeout=check_timeout(policy.timeout),
            on_failure=check_on_failure(policy.on_failure),
        ),
        tuning=_read_tuning(),
        shared_memory=transport != "tcp",
        host_label=host_label,
        region=check_name("GROUPCOMM_REGION", region) if region else "",
        advertise=_environment("GROUPCOMM_ADVERTISE"),
        interface=_environment("GROUPCOMM_INTERFACE"),
        ports=read_ports(_environment("GROUPCOMM_PORTS")),
        secret=secret,
        tls=read_switch("GROUPCOMM_TLS", default=bool(secret)),
        # The last two ask that tasks of one host be treated as if they were on several.
        tls_within_host=read_switch("GROUPCOMM_TLS") or transport == "tcp" or bool(host_label),
        preemption_code=_preemption_code(),
        rank=rank,
        restart_id=_environment(RESTART_ID) or "",
        founds_at=0 if _environment(RESTART_ID) and not gate else None,
    )


def check_timeout(timeout: object) -> float:
    return check_seconds("timeout", timeout)


def check_on_failure(on_failure: object) -> str:
    return check_choice("on_failure", on_failure, ("heal", "raise"))


def _warn_of_misspelt_variables() -> None:
    for name in os.environ:
        prefix, _, rest = name.partition("_")
        if prefix == "GROUPCOMM" and rest not in _VARIABLES:
            for nearest in difflib.get_close_matches(rest, _VARIABLES, n=1):
                warn_once(f"{name} is no setting (did you mean 'GROUPCOMM_{nearest}'?)")


def _environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def read_count(name: str, least: int = 1, default: int = 0) -> int:
    """Return the whole number in a variable, or `default` if it is not set."""
    text = _environment(name)
    return default if text is None else check_count(name, read_number(text, text), least)


def read_seconds(name: str) -> float | None:
    """Return the seconds in a variable, if it is set."""
    text = _environment(name)
    return None if text is None else check_seconds(name, read_number(text, text))


def _read_tuning() -> "Tuning":
    from groupcomm.collectives.planner import Tuning

    names = (_environment("GROUPCOMM_ALGORITHM") or "").replace(",", " ").split()
    algorithms = tuple(check_choice("GROUPCOMM_ALGORITHM", n, ALLREDUCES + TREES) for n in names)
    return Tuning(algorithms, read_count("GROUPCOMM_SLICE_BYTES") or Tuning.slice_bytes)


def read_switch(name: str, *, default: bool = False) -> bool:
    """Return whether a variable says yes, or `default` if it is not set."""
    text = (_environment(name) or str(default)).lower()
    return check_choice(name, text, (*_YES, "0", "false", "no", "off")) in _YES


def _preemption_code() -> int | None:
    text = _environment(PREEMPTION_CODE)
    return None if text is None else check_exit_code(read_number(text, text))


def check_exit_code(code: object) -> int:
    if not isinstance(code, int) or not 0 <= code <= 255:
        raise ArgumentError(f"an exit code must be a whole number from 0 to 255, not {code!r:.200}")
    return code


def _refuse_to_run_alone(min_tasks: int, placement: SchedulerInfo) -> None:
    """Each of several tasks would otherwise train by itself, and nobody would notice."""
    counts = {"min_tasks": min_tasks, "GROUPCOMM_MIN_TASKS": read_count("GROUPCOMM_MIN_TASKS")}
    several = [f"{name}={count}" for name, count in counts.items() if count > 1]
    if evidence := next(iter(several), placement.evidence):
        raise ConfigError(
            f"{evidence} shows several tasks, but no driver is named: set GROUPCOMM_DRIVER "
            "to the address of a `groupcomm driver`, or start the tasks with `groupcomm run`"
        )
