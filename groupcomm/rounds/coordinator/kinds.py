"""The kinds of round: broadcast, relay, and those that users register."""

from collections.abc import Callable, Iterator
from typing import Any

from groupcomm.config.job import FUNCTION_NAME
from groupcomm.config.names import check_choice, check_name
from groupcomm.errors import ArgumentError, TooFewReplies
from groupcomm.rounds.aggregation import Result
from groupcomm.rounds.coordinator.round import Round, require
from groupcomm.runtime.functions import import_function

Kind = Callable[[Round], Result]


def broadcast(round: Round) -> Result:
    """Send the value to every target at once, and aggregate the replies."""
    return round.ask(round.targets, round.value, values=round.settings.values)


def relay(round: Round) -> Result:
    """Pass the value through the targets in turn, skipping those that fail."""
    settings, value, weight = round.settings, round.value, 0.0
    if settings.values is not None:
        raise ArgumentError("a relay passes one value along, and so takes no values")
    outgoing, transform_is_due = value, False
    metrics: dict[str, Any] = {}
    times: dict[str, float] = {}
    contributors: list[str] = []
    missing: dict[str, str] = {}
    for site in _turns(round):
        if not round.remaining:
            missing[site] = "the round reached its timeout before this site's turn"
            continue
        if transform_is_due:
            outgoing = settings.transform(value) if settings.transform else value
            transform_is_due = False
        try:
            hop = round.ask(
                [site],
                outgoing,
                op=_only,
                min_responses=1,
                max_age=0,
                timeout=settings.hop_timeout or settings.timeout,
            )
        except TooFewReplies as skipped:
            missing |= skipped.result.missing
            continue
        if hop.value is None and outgoing is not None:
            missing[site] = "it replied with None"
            continue
        value, weight, transform_is_due = hop.value, weight + hop.weight, True
        contributors.append(site)
        metrics, times = metrics | hop.metrics, times | hop.times
    ages = dict.fromkeys(contributors, 0)
    result = Result(value, weight, tuple(contributors), missing, ages, metrics, times)
    needed = 1 if settings.min_responses is None else settings.min_responses
    return require(round.name, result, needed)


def _only(values: list[Any], _: list[float]) -> Any:
    return values[0]


def _turns(round: Round) -> Iterator[str]:
    """Yield the targets in order, and then the sites that have joined meanwhile."""
    served: set[str] = set()
    while turns := [site for site in round.targets if site not in served]:
        yield from turns
        served.update(turns)


BUILT_IN: dict[str, Kind] = {"broadcast": broadcast, "relay": relay}
_kinds = dict(BUILT_IN)


def register(kind: str, function: Kind) -> None:
    """Let `round(kind=...)` and the job file name a function from a `Round` to its `Result`."""
    if check_name("kind", kind) in BUILT_IN:
        raise ArgumentError(f"{kind!r} is a built-in kind of round: choose another name")
    if not callable(function):
        raise ArgumentError(f"a kind of round must be a function, not {function!r:.200}")
    _kinds[kind] = function


def find_kind(kind: str) -> Kind:
    """Return the function of a kind that is built in, registered, or named for import."""
    if kind not in _kinds and FUNCTION_NAME.fullmatch(kind):
        return import_function("the round's kind", kind)
    return _kinds[check_choice("kind", kind, _kinds)]
