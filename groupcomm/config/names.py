"""Checks names and other simple arguments, and sorts and lists names for messages.

Each check takes `what`, the argument as the user knows it, for its error message.
"""

import difflib
import math
import re
import sys
from collections.abc import Collection, Iterable
from numbers import Real

from groupcomm.errors import ArgumentError

MAX_NAME_LENGTH = 128
_NAME = re.compile(rf"\w[\w.@:/+-]{{0,{MAX_NAME_LENGTH - 1}}}")
_LISTED = 8
SUBGROUP_PREFIX = "torch."  # of the groups behind torch's `new_group`
TRANSIENT_PREFIX = "torch.step."  # of groups that `Training` replaces after each loss
_INTERNAL = re.compile(r"torch\.(?:step\.)?([0-9a-f]{16})\.")


def transient_prefix(group_id: str) -> str:
    """Return how the names of one job's transient groups begin."""
    return f"{TRANSIENT_PREFIX}{group_id}."


def subgroup_prefix(group_id: str) -> str:
    """Return how the names of one job's subgroups begin."""
    return f"{SUBGROUP_PREFIX}{group_id}."


def owner_of(name: str) -> str | None:
    """Return the id of the job's group if this is one of its subgroups or transient groups."""
    found = _INTERNAL.match(name)
    return found[1] if found else None


def check_name(what: str, name: object) -> str:
    """Return `name` if a task, group or operator may have it, or raise `ArgumentError`."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(
            f"{what} must be 1 to {MAX_NAME_LENGTH} letters, digits or _ . @ : / + - and start "
            f"with a letter, digit or _, not {name!r:.200}"
        )
    return name


def check_choice(what: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of the choices, or raise `ArgumentError`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(
            f"{what} must be one of {', '.join(choices)}, not {value!r:.200}"
            + suggest(str(value), choices)
        )
    return value


def check_count(what: str, value: object, least: int = 1) -> int:
    """Return `value` if it is an int of at least `least`, or raise `ArgumentError`."""
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**31:
        raise ArgumentError(
            f"{what} must be a whole number of at least {least}, not {value!r:.200}"
        )
    return value


def check_seconds(what: str, value: object, *, or_zero: bool = False) -> float:
    """Return `value` as a float if it is a positive duration, or raise `ArgumentError`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (value > 0 or (or_zero and value == 0))  # type: ignore[operator]
    ):
        bound = "from 0 up" if or_zero else "above 0"
        raise ArgumentError(f"{what} must be a number of seconds {bound}, not {value!r:.200}")
    return math.inf if value > sys.float_info.max else float(value)  # type: ignore[operator]


def suggest(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """Return a "did you mean" hint to append to a message, or nothing if no known word is close."""
    nearest = difflib.get_close_matches(word.lower(), known, 1, likeness)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares digits as numbers, so that w2 comes before w10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def listing(names: Iterable[str]) -> str:
    """Join names with commas for a message, and cut a long list short."""
    names = list(names)
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
