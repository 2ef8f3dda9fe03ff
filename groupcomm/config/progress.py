"""Words a training run's progress and incidents, from the `training` of a group's status."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from groupcomm.config.names import listing
from groupcomm.config.units import show_latency, show_seconds

_BAR_CELLS = 20


def is_terminal() -> bool:
    """Return whether stderr can show a bar."""
    return os.isatty(2) and sys.stderr is sys.__stderr__ and os.environ.get("TERM") != "dumb"


def show_progress(run: Mapping[str, Any]) -> str:
    """Return a line such as "step 120 of 1,000, loss 0.52, 2m10s left"."""
    parts = [f"step {run['step']:,}" + (f" of {run['steps']:,}" if run["steps"] else "")]
    if not run["is_loss_finite"]:
        parts.append("loss not finite")
    elif run["loss"] is not None:
        parts.append(f"loss {run['loss']:.4g}")
    parts += [f"{show_seconds(run['seconds_left'])} left"] if run["seconds_left"] else []
    return ", ".join(parts + [_count(run["faults"], "fault")] * bool(run["faults"]))


def show_bar(run: Mapping[str, Any]) -> str:
    """As `show_progress`, after a bar. It fits one row of a terminal, so that it can be erased."""
    text, columns = show_progress(run), 79
    with contextlib.suppress(OSError):
        columns = (os.get_terminal_size(2).columns or 80) - 1
    cells = min(_BAR_CELLS, columns - len(text) - len("100% [] "))
    if run["steps"] and cells > 0:
        step = min(run["step"], steps := run["steps"])
        text = f"{100 * step // steps:3}% [{'#' * (cells * step // steps):<{cells}}] {text}"
    return text[:columns]


def show_cost(run: Mapping[str, Any]) -> str:
    """Return the count of faults, and what all incidents have cost."""
    if not (run["faults"] or run["incidents"]):
        return "no faults"
    lost = _show_loss(run["lost_seconds"], run["lost_steps"])
    return f"{_count(run['faults'], 'fault')}, {lost} lost, {run['useful_share']:.1%} useful time"


def show_incident(incident: Mapping[str, Any]) -> str:
    """Return who, why, at which step and at what cost."""
    who = f" of {listing(incident['tasks'])}" * bool(incident["tasks"])
    cost = _show_loss(incident["seconds"], incident["steps"]) + " so far" * incident["is_open"]
    return f"step {incident['step']:,}, {incident['kind']}{who}: {incident['reason']} ({cost})"


def printable(text: str) -> str:
    """Blank out control characters, so that a task's error text cannot control the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _show_loss(seconds: float, steps: int) -> str:
    time = show_seconds(seconds) if seconds >= 100 or not seconds else show_latency(seconds)
    return f"{time} and {_count(steps, 'step')}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)
