"""Validates what tasks send, before the driver acts on it."""

from collections.abc import Iterator
from itertools import chain

from groupcomm.config.limits import MAX_TASKS, MAX_TEXT
from groupcomm.config.names import check_choice, check_name
from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Roster, Task
from groupcomm.protocol.driver.needs import Needs
from groupcomm.protocol.task_state import Dismissal


def check_protocol(sender: str, protocol: int) -> None:
    """Raise `ConfigError` if the sender's release of groupcomm has another protocol."""
    if protocol != m.PROTOCOL:
        theirs = f"protocol {protocol}" if protocol else "an older protocol"
        raise ConfigError(
            f"{sender} speaks {theirs} and the driver protocol {m.PROTOCOL}: "
            "install the same release of groupcomm on both"
        )


def check_hello(hello: m.Hello) -> None:
    """Raise `ConfigError` if the hello is malformed."""
    check_name("a group's name", hello.group)
    check_name("a task's name", hello.task)
    check_choice("a task's role", hello.role, ("", m.COORDINATOR, m.SITE))
    contact = hello.contact
    texts: tuple[str, ...] = contact.host, contact.domain, contact.token, hello.resources.hostname
    texts += contact.machine, contact.region, contact.process, hello.relay
    texts += hello.attempt, hello.launched_as
    texts += (hello.presence.leader, hello.presence.leaders_page) if hello.presence else ()
    if max(map(len, texts)) > MAX_TEXT or contact.port > 65535:
        raise ConfigError("its address is too long, or its port too high")
    if max(hello.min_tasks, hello.launched) > MAX_TASKS:
        raise ConfigError(f"min_tasks is above {MAX_TASKS}, the most that a group can have")
    if presence := hello.presence:
        if max(presence.term.number, presence.heard) >= 2**62:
            raise ConfigError("its term is too high")
        _check_departures(presence.offer.verdict.left if presence.offer else ())


def check_memory(memory: m.Memory) -> None:
    """Raise `ConfigError` if a member's copy of the view is inconsistent."""
    view = memory.view
    if not 0 < len(view.members) == len(view.ranks) or memory.history.verdict.epoch != view.epoch:
        raise ConfigError("its view of the group makes no sense")
    _check_departures(memory.history.departed)


def _check_departures(departures: tuple[m.Departure, ...]) -> None:
    if {each.dismissal for each in departures} - {*Dismissal}:
        raise ConfigError("it names a departure of no known kind")


def check_fit(hello: m.Hello, needs: Needs, roster: Roster) -> None:
    """Raise `ConfigError` if the task lacks resources or differs in TLS, or the group is full."""
    if unmet := needs.unmet_by(hello.resources):
        raise ConfigError(f"group {hello.group!r} needs {'; '.join(unmet)}")
    if len(roster.members) + len(roster.queue) >= MAX_TASKS:
        raise ConfigError(f"group {hello.group!r} is full, with {MAX_TASKS} tasks")
    check_tls(hello, roster)


def check_tls(hello: m.Hello, roster: Roster) -> None:
    """Raise `ConfigError` if the task differs from the others in its use of TLS."""
    others = chain(roster.members.values(), _trusted_newcomers(roster))
    other = next((task for task in others if task.reachable and task.tls is not None), None)
    if other and other.tls != hello.tls:
        raise ConfigError(
            f"it and {other.name} differ in GROUPCOMM_TLS: set it to 0 on all tasks or on none"
        )


def check_list(hello: m.Hello, roster: Roster, *, has_list: bool) -> None:
    """Raise `ConfigError` if the task has a list of drivers and the others not, or the reverse."""
    if not has_list and roster.all_gone():
        first = next(_trusted_newcomers(roster), None)
        has_list = first.has_list if first else bool(hello.presence)
    if has_list != bool(hello.presence):
        kinds = "a single driver", "a list of drivers"
        raise ConfigError(
            f"the tasks of group {hello.group!r} have {kinds[has_list]}, and this one has "
            f"{kinds[not has_list]}: give all of them the same"
        )


def _trusted_newcomers(roster: Roster) -> Iterator[Task]:
    """Yield the queued tasks that set the group's options. Sites with their own secrets do not.

    Otherwise such a site could lock the coordinator out by arriving first with other options.
    """
    return (task for task in roster.queue.values() if not task.member.serial)
