"""Merges and checks a round's settings, from the call and from the job file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from groupcomm.config.job import AGGREGATORS, RoundSpec
from groupcomm.config.names import check_name
from groupcomm.errors import ArgumentError
from groupcomm.rounds.remote_functions import Pickled, pack_function
from groupcomm.runtime.functions import import_function

Op = str | Callable[[list[Any], list[float]], Any] | None


@dataclass(frozen=True)
class RoundPlan:
    """The settings of one round, with the names of `Coordinator.round`'s arguments."""

    kind: str = "broadcast"
    op: Op = "mean"
    targets: tuple[str, ...] | None = None
    min_responses: int | None = None
    grace: float = 0.0
    timeout: float = 600.0
    hop_timeout: float | None = None
    max_age: int = 0
    trim: float | None = None
    like: Any = None
    transform: Callable[[Any], Any] | None = None
    function: str | Pickled | None = None
    values: Mapping[str, Any] | None = None
    retain: bool = False


def make_plan(given: Mapping[str, Any], entry: Mapping[str, Any], project: str | None) -> RoundPlan:
    """Return the `given` settings, overridden by the job file's and then by the project's.

    `entry` is the job's `RoundSpec` for the round, as a dict.
    """
    settings = {key: value for key, value in given.items() if value is not None or key == "op"}
    for layer in (entry, entry.get("projects", {}).get(project, {})):
        settings |= {k: v for k, v in layer.items() if v is not None and k != "projects"}
    if (values := settings.get("values")) is not None:
        if not isinstance(values, Mapping):
            raise ArgumentError(f"values must be a dict by site, not {values!r:.200}")
        settings.setdefault("targets", [check_name("a key of values", site) for site in values])
    targets = settings.get("targets")
    if isinstance(targets, Iterable):
        settings["targets"] = (targets,) if isinstance(targets, str) else tuple(targets)
    if "function" in settings:
        settings["function"] = pack_function(settings["function"])
    RoundSpec(**{key: value for key, value in settings.items() if _as_in_a_file(key, value)})
    if settings.get("op") == "none":
        settings["op"] = None
    for key in ("op", "transform"):
        if isinstance(name := settings.get(key), str) and name not in AGGREGATORS:
            settings[key] = import_function(f"the round's {key}", name)
    return RoundPlan(**settings)


def _as_in_a_file(key: str, value: Any) -> bool:
    """Whether a job file could hold this setting, so that `RoundSpec` can check it."""
    is_function = key in ("op", "transform") and callable(value)
    return (
        key not in ("like", "values", "retain")
        and not is_function
        and not isinstance(value, Pickled)
    )
