"""Sends a command to a driver, or to the right ones on a list, and returns the result."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import zmq

from groupcomm.config.names import listing
from groupcomm.errors import AuthenticationError, ConfigError, DriverUnavailable
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.transport.addresses import Address
from groupcomm.transport.control.dealer import (
    FAILED_HANDSHAKE,
    Dealer,
    HandshakeDiagnosis,
    encode,
    new_identity,
)
from groupcomm.transport.keys import Keys

_STRAGGLER_SECONDS = 0.5  # how long the other drivers get, once one has answered
_PAUSE_SECONDS = 0.1
_SILENCE_SECONDS = 1.0  # between looks for the successor of a driver that does not answer
_FOR_ALL = ("shutdown", "revoke")

Answers = dict[Address, m.Answer]


def ask(
    drivers: Sequence[Address], command: m.Command, timeout: float, keys: Keys | None = None
) -> Any:
    """Give a command to the driver that serves its group, and return the answer."""
    if keys:
        command = replace(command, group=command.group or keys.only_group)
    if len(drivers) == 1:
        return ask_one(drivers[0], command, timeout, keys)
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _ask_list(drivers, command, timeout, keys)
        except DriverUnavailable:  # a takeover may be under way
            if time.monotonic() + _PAUSE_SECONDS >= deadline:
                raise
            time.sleep(_PAUSE_SECONDS)


def ask_one(
    driver: Address,
    command: m.Command,
    timeout: float,
    keys: Keys | None,
    gives_up: Callable[[], bool] = bool,
) -> Any:
    """Send a command to this driver. The wait ends early if `gives_up` returns True."""
    try:
        resolved = driver.resolve()
    except OSError as error:
        raise DriverUnavailable(f"no driver at {driver}: {error}") from error
    answers = _collect({driver: resolved}, command, timeout, keys, lambda _: gives_up())
    if not answers:
        raise DriverUnavailable(f"no driver answered at {driver} within {timeout:g} s")
    return read_answer(answers[driver])


def read_answer(answer: m.Answer) -> Any:
    """Return what the driver has answered, or raise its error."""
    if answer.is_temporary:
        raise DriverUnavailable(answer.error)
    if answer.error:
        raise (AuthenticationError if answer.unauthenticated else ConfigError)(answer.error)
    if not answer.result:  # drivers before protocol 3 obey any command, and answer in another field
        raise ConfigError(
            "the driver speaks an older protocol, so its answer cannot be read, though it may have "
            "obeyed: install the same release of groupcomm on both"
        )
    try:
        return codec.unpack(answer.result)
    except codec.Garbled as error:
        raise ConfigError(f"the driver answered with {error}") from error


def _ask_list(
    drivers: Sequence[Address], command: m.Command, timeout: float, keys: Keys | None
) -> Any:
    located = _locate(drivers, command, timeout, keys)
    owners = _owners(located)

    def ask_at(driver: Address) -> Any:
        served = located[driver]["groups"].items()
        terms = {name: each["term"] for name, each in served if owners[name] == driver}
        others = [other for other in drivers if other != driver]
        return ask_one(
            driver, command, timeout, keys, _takeover_check(others, terms, command, keys)
        )

    if command.verb == "revoke":
        return _revoke(drivers, located, owners, ask_at)
    if command.verb in _FOR_ALL:
        return _ask_all(located, owners, ask_at)
    if command.verb == "status" and not command.group and owners:
        answers = {owner: ask_at(owner) for owner in set(owners.values())}
        found = ((name, answers[owner]["groups"].get(name)) for name, owner in owners.items())
        groups = {name: group | {"driver": str(owners[name])} for name, group in found if group}
        unserved = [name for name, owner in owners.items() if name in answers[owner]["standing_by"]]
        if unserved:
            raise DriverUnavailable(f"the driver of group {unserved[0]!r} does not answer")
        return {
            **next(iter(answers.values())),
            "groups": groups,
            "standing_by": [],
            "served_by": {},
        }
    owner = _driver_for(command, drivers, located, owners)
    answer = ask_at(owner)
    for group in answer["groups"].values() if command.verb == "status" else ():
        group["driver"] = str(owner)
    return answer


def _takeover_check(
    others: Sequence[Address], terms: dict[str, Any], command: m.Command, keys: Keys | None
) -> Callable[[], bool]:
    """Return a function that says whether another driver has taken over one of the groups.

    Only then is it safe to send a command again, since a driver that is merely slow would run it
    twice.
    """
    next_look = time.monotonic() + _SILENCE_SECONDS

    def has_happened() -> bool:
        nonlocal next_look
        if time.monotonic() < next_look:
            return False
        try:
            located = _locate(others, command, _STRAGGLER_SECONDS, keys)
        except DriverUnavailable:
            located = {}
        next_look = time.monotonic() + _SILENCE_SECONDS
        return any(
            name in terms and each["role"] == m.Role.LEADER and each["term"] > terms[name]
            for found in located.values()
            for name, each in found["groups"].items()
        )

    return has_happened


def _ask_all(
    located: dict[Address, Any], owners: dict[str, Address], ask_at: Callable[[Address], Any]
) -> Any:
    """Give the command to every driver. Those that serve a group must take it."""
    _check_served(located, owners)
    serving = dict.fromkeys(owners.values() or [next(iter(located))])
    for driver in located.keys() - serving:
        with contextlib.suppress(DriverUnavailable, ConfigError):
            ask_at(driver)
    return [ask_at(driver) for driver in serving][-1]


def _revoke(
    drivers: Sequence[Address],
    located: dict[Address, Any],
    owners: dict[str, Address],
    ask_at: Callable[[Address], Any],
) -> Any:
    """Store a revocation at a majority of the drivers, so that any later run learns of it."""
    answers, cause = {}, ""
    for driver in dict.fromkeys([*owners.values(), *located]):  # the leader first: it may refuse
        try:
            answers[driver] = ask_at(driver)
        except DriverUnavailable as error:
            cause = f" ({error})"
    _check_served(located, owners)
    if 2 * len(answers) <= len(drivers):
        lacking = listing(str(driver) for driver in drivers if driver not in answers)
        raise DriverUnavailable(
            f"only {len(answers)} of the {len(drivers)} drivers have stored the revocation, so a "
            f"later run might not know of it: repeat it when more of {lacking} can{cause}"
        )
    return next(iter(answers.values()))


def _check_served(located: dict[Address, Any], owners: dict[str, Address]) -> None:
    for name, owner in owners.items():
        if located[owner]["groups"][name]["role"] == m.Role.STANDBY:
            raise DriverUnavailable(f"the driver of group {name!r} does not answer")


def _locate(
    drivers: Sequence[Address], command: m.Command, timeout: float, keys: Keys | None
) -> dict[Address, Any]:
    """Ask every driver for its role in the groups, and return the answers in the list's order."""
    resolved = {}
    for driver in drivers:
        with contextlib.suppress(OSError):
            resolved[driver] = driver.resolve()
    is_for_all = command.verb in _FOR_ALL or (command.verb == "status" and not command.group)

    def is_enough(answers: Answers) -> bool:
        found = (read_answer(each)["groups"] for each in answers.values() if each.result)
        services = (groups.get(command.group or "default") for groups in found)
        leads = any(s and s["role"] == m.Role.LEADER and not s["is_short"] for s in services)
        return leads and not is_for_all

    answers = _collect(resolved, m.Command("locate", command.group), timeout, keys, is_enough)
    if not answers:
        raise DriverUnavailable(f"no driver answered at {listing(map(str, drivers))}")
    if not any(each.result for each in answers.values()):
        read_answer(next(iter(answers.values())))
    return {d: read_answer(answers[d]) for d in drivers if d in answers and answers[d].result}


def _owners(located: dict[Address, Any]) -> dict[str, Address]:
    """Return, for each group, the driver that has its most recent state."""
    owners = {}
    for name in dict.fromkeys(name for each in located.values() for name in each["groups"]):
        known = {d: each["groups"][name] for d, each in located.items() if name in each["groups"]}
        ended = max(each["term"][0] * (each["role"] == m.Role.ENDED) for each in known.values())
        ranks = {}
        for driver, each in known.items():
            is_live = each["role"] >= m.Role.CANDIDATE and not 0 < each["term"][0] < ended
            ranks[driver] = is_live, each["term"], each["role"], each["tasks"]
        owners[name] = max(ranks, key=ranks.__getitem__)
    return owners


def _driver_for(
    command: m.Command,
    drivers: Sequence[Address],
    located: dict[Address, Any],
    owners: dict[str, Address],
) -> Address:
    """Return the one driver that should get this command."""
    name = command.group or ("default" if "default" in owners else next(iter(owners), ""))
    if not (launcher := command.launcher):
        return owners.get(name, next(iter(located)))
    # All of a job's launchers must meet at one driver, or two would give out the same ranks.
    role = located[owners[name]]["groups"][name]["role"] if name in owners else m.Role.NONE
    hosts = [driver for driver, each in located.items() if each["has_launchers"]]
    if role >= m.Role.CANDIDATE or (role == m.Role.ENDED and launcher.ranks):
        return owners[name]
    if role == m.Role.STANDBY or not (hosts or launcher.ranks or drivers[0] in located):
        raise DriverUnavailable("the job's driver does not answer")
    return next(iter(hosts or located))


def _collect(
    drivers: dict[Address, Address],
    command: m.Command,
    timeout: float,
    keys: Keys | None,
    is_enough: Callable[[Answers], bool],
) -> Answers:
    """Send the command to each driver, at its resolved address, and return the answers in time."""
    if keys and keys.only_site:
        command = replace(command, site=keys.only_site, serial=keys.serial)
    data = encode(replace(command, credential=keys.command_credential) if keys else command)
    answers: Answers = {}
    failed, deadline = set(), time.monotonic() + timeout
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        waiting = {}
        for name, address in drivers.items():
            dealer = Dealer(context, address, keys, new_identity())
            waiting[name] = (
                stack.enter_context(contextlib.closing(dealer)),
                HandshakeDiagnosis(address, keys),
            )
            with contextlib.suppress(zmq.Again):
                dealer.socket.send(data, zmq.DONTWAIT)
        while waiting and (rest := deadline - time.monotonic()) > 0:
            sources = [s for dealer, _ in waiting.values() for s in (dealer.socket, dealer.monitor)]
            ready, _, _ = zmq.select(sources, [], [], min(rest, _PAUSE_SECONDS))
            for name, (dealer, diagnosis) in list(waiting.items()):
                if dealer.socket in ready:
                    del waiting[name]
                    with contextlib.suppress(codec.Garbled):
                        if isinstance(answer := codec.decode(dealer.socket.recv()), m.Answer):
                            answers[name] = answer
                elif dealer.monitor in ready and (event := dealer.next_event()):
                    if event == zmq.EVENT_CLOSED:
                        failed.add(name)
                    elif event & FAILED_HANDSHAKE and (cause := diagnosis.explain(event)):
                        del waiting[name]
                        answers[name] = m.Answer(error=cause, unauthenticated=True)
            if is_enough(answers) or (answers and failed.issuperset(waiting)):
                break
            deadline = min(
                deadline, time.monotonic() + (_STRAGGLER_SECONDS if answers else math.inf)
            )
    return answers
