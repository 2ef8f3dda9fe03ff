"""Gives a command to a driver, or to the right ones on a list, and returns the answer."""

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
    Doubts,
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
    """Give a command to this driver. `gives_up` is asked now and then while it waits."""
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
    homes = _homes(located)

    def ask_at(driver: Address) -> Any:
        served = located[driver]["groups"].items()
        terms = {name: each["term"] for name, each in served if homes[name] == driver}
        others = [other for other in drivers if other != driver]
        return ask_one(driver, command, timeout, keys, _succession(others, terms, command, keys))

    if command.verb == "revoke":
        return _revoke(drivers, located, homes, ask_at)
    if command.verb in _FOR_ALL:
        return _ask_all(located, homes, ask_at)
    if command.verb == "status" and not command.group and homes:
        answers = {home: ask_at(home) for home in set(homes.values())}
        found = ((name, answers[home]["groups"].get(name)) for name, home in homes.items())
        groups = {name: group | {"driver": str(homes[name])} for name, group in found if group}
        unserved = [name for name, home in homes.items() if name in answers[home]["standing_by"]]
        if unserved:
            raise DriverUnavailable(f"the driver of group {unserved[0]!r} does not answer")
        return {**next(iter(answers.values())), "groups": groups, "standing_by": []}
    home = _home_for(command, drivers, located, homes)
    answer = ask_at(home)
    for group in answer["groups"].values() if command.verb == "status" else ():
        group["driver"] = str(home)
    return answer


def _succession(
    others: Sequence[Address], terms: dict[str, Any], command: m.Command, keys: Keys | None
) -> Callable[[], bool]:
    """Return a check that another driver has taken one of the groups over, in a higher term.

    Silence alone is no reason to ask again: a driver that is only slow would obey twice.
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
    located: dict[Address, Any], homes: dict[str, Address], ask_at: Callable[[Address], Any]
) -> Any:
    """Give the command to every driver. Those that serve a group must take it."""
    _check_served(located, homes)
    serving = dict.fromkeys(homes.values() or [next(iter(located))])
    for driver in located.keys() - serving:
        with contextlib.suppress(DriverUnavailable, ConfigError):
            ask_at(driver)
    return [ask_at(driver) for driver in serving][-1]


def _revoke(
    drivers: Sequence[Address],
    located: dict[Address, Any],
    homes: dict[str, Address],
    ask_at: Callable[[Address], Any],
) -> Any:
    """Have a majority store it, as a later run starts once half of the drivers have answered."""
    answers, cause = {}, ""
    for driver in dict.fromkeys([*homes.values(), *located]):  # the group's own may refuse it
        try:
            answers[driver] = ask_at(driver)
        except DriverUnavailable as error:
            cause = f" ({error})"
    _check_served(located, homes)
    if 2 * len(answers) <= len(drivers):
        lacking = listing(str(driver) for driver in drivers if driver not in answers)
        raise DriverUnavailable(
            f"only {len(answers)} of the {len(drivers)} drivers have stored the revocation, so a "
            f"later run might not know of it: repeat it when more of {lacking} can{cause}"
        )
    return next(iter(answers.values()))


def _check_served(located: dict[Address, Any], homes: dict[str, Address]) -> None:
    for name, home in homes.items():
        if located[home]["groups"][name]["role"] == m.Role.STANDBY:
            raise DriverUnavailable(f"the driver of group {name!r} does not answer")


def _locate(
    drivers: Sequence[Address], command: m.Command, timeout: float, keys: Keys | None
) -> dict[Address, Any]:
    """Return what each driver that answers is to the groups, in the list's order."""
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


def _homes(located: dict[Address, Any]) -> dict[str, Address]:
    """Return the driver that knows best of each group."""
    homes = {}
    for name in dict.fromkeys(name for each in located.values() for name in each["groups"]):
        known = {d: each["groups"][name] for d, each in located.items() if name in each["groups"]}
        ended = max(each["term"][0] * (each["role"] == m.Role.ENDED) for each in known.values())
        ranks = {}
        for driver, each in known.items():
            is_live = each["role"] >= m.Role.CANDIDATE and not 0 < each["term"][0] < ended
            ranks[driver] = is_live, each["term"], each["role"], each["tasks"]
        homes[name] = max(ranks, key=ranks.__getitem__)
    return homes


def _home_for(
    command: m.Command,
    drivers: Sequence[Address],
    located: dict[Address, Any],
    homes: dict[str, Address],
) -> Address:
    name = command.group or ("default" if "default" in homes else next(iter(homes), ""))
    if not (launcher := command.launcher):
        return homes.get(name, next(iter(located)))
    # All of a job's launchers must meet at one driver, or two would give out the same ranks.
    role = located[homes[name]]["groups"][name]["role"] if name in homes else m.Role.NONE
    hosts = [driver for driver, each in located.items() if each["has_launchers"]]
    if role >= m.Role.CANDIDATE or (role == m.Role.ENDED and launcher.ranks):
        return homes[name]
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
            waiting[name] = stack.enter_context(contextlib.closing(dealer)), Doubts(address, keys)
            with contextlib.suppress(zmq.Again):
                dealer.socket.send(data, zmq.DONTWAIT)
        while waiting and (rest := deadline - time.monotonic()) > 0:
            sources = [s for dealer, _ in waiting.values() for s in (dealer.socket, dealer.monitor)]
            ready, _, _ = zmq.select(sources, [], [], min(rest, _PAUSE_SECONDS))
            for name, (dealer, doubts) in list(waiting.items()):
                if dealer.socket in ready:
                    del waiting[name]
                    with contextlib.suppress(codec.Garbled):
                        if isinstance(answer := codec.decode(dealer.socket.recv()), m.Answer):
                            answers[name] = answer
                elif dealer.monitor in ready and (event := dealer.next_event()):
                    if event == zmq.EVENT_CLOSED:
                        failed.add(name)
                    elif event & FAILED_HANDSHAKE and (cause := doubts.explain(event)):
                        del waiting[name]
                        answers[name] = m.Answer(error=cause, unauthenticated=True)
            if is_enough(answers) or (answers and failed.issuperset(waiting)):
                break
            deadline = min(
                deadline, time.monotonic() + (_STRAGGLER_SECONDS if answers else math.inf)
            )
    return answers
