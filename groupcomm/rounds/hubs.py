"""`hub`, which joins two tiers: it is a site of an upper group and coordinates a lower one."""

import time
from typing import Any, NoReturn

from groupcomm.config.job import AGGREGATORS
from groupcomm.config.names import listing
from groupcomm.errors import (
    ArgumentError,
    ConfigError,
    GroupShutdown,
    Retired,
    RoundAborted,
    TooFewReplies,
)
from groupcomm.rounds.coordinator.api import Coordinator
from groupcomm.rounds.coordinator.kinds import BUILT_IN
from groupcomm.rounds.coordinator.round import ZeroWeight
from groupcomm.rounds.plan import RoundPlan, make_plan
from groupcomm.rounds.remote_functions import Pickled
from groupcomm.rounds.site.api import Site
from groupcomm.rounds.site.request import Request
from groupcomm.transport.messages.framing import TICK_SECONDS

_SHARE_OF_THE_TIME = 0.9  # the rest is for sending the result to the upper group
_PROGRESS_SECONDS = 0.5
_NO_OP = "the round has a function as its op, and this hub has no op: give it one"


def hub(upper: Site, lower: Coordinator, **settings: Any) -> None:
    """Run each upper request as a lower round, and reply with its result and total weight.

    `settings` are arguments of `Coordinator.round`, for the lower rounds. It returns when the run
    ends, with both `upper` and `lower` closed.
    """
    if not isinstance(upper, Site) or not isinstance(lower, Coordinator):
        raise ArgumentError("a hub takes the upper group's serve(), then the lower's coordinate()")
    if unknown := settings.keys() - vars(RoundPlan()).keys():
        raise ArgumentError(f"a round has no setting {listing(sorted(unknown))}")
    make_plan(settings, {}, None)
    with upper, lower:
        while not upper.closed:
            lower._open_session().retire_if_asked()
            try:
                request = upper.poll(TICK_SECONDS)
            except GroupShutdown:
                lower.close()
                raise
            except Retired:
                lower.retire()  # its sites wait for another hub
                raise
            if request:
                _forward(request, upper, lower, settings)


def _unknown_op(*_: object) -> NoReturn:
    """A placeholder for the upper coordinator's custom op, which a hub never imports."""
    raise ConfigError(_NO_OP)


def _forward(request: Request, upper: Site, lower: Coordinator, settings: dict[str, Any]) -> None:
    header, shown_at = request._header, time.monotonic()

    def cancel_reason() -> str:
        nonlocal shown_at
        if time.monotonic() > shown_at + _PROGRESS_SECONDS and not header.wants_reply:
            shown_at = time.monotonic()
            upper._session.show_progress()  # the lower tier judges its own slow readers
        return request._cancel_reason

    is_known = header.op in (*AGGREGATORS, None)
    inherited = {
        # Each request that a custom kind makes is a broadcast.
        "kind": header.kind if header.kind in BUILT_IN else "broadcast",
        "op": header.op if is_known else "mean" if header.kind == "relay" else _unknown_op,
        "trim": header.trim,
        "function": Pickled(*header.function)
        if isinstance(header.function, list)
        else header.function,
    }
    push = {} if header.wants_reply else {"min_responses": 0, "grace": 0.0, "retain": header.retain}
    plan = lower._plan(request.name, inherited | settings | push)
    if header.transformed and header.kind == plan.kind == "relay" and not plan.transform:
        request.fail("the relay has a transform, and this hub has none: give it one")
        return
    if header.wants_reply and plan.op is _unknown_op:
        request.fail(_NO_OP)
        return
    limit = request.remaining * _SHARE_OF_THE_TIME
    try:
        result = lower._run(request.name, request.value, plan, limit, cancel_reason)
    except ZeroWeight as error:
        request.reply(error.result.value, 0, metrics=error.result.metrics or None)
    except TooFewReplies as error:
        request.fail(error)
    except RoundAborted as error:
        request.fail(f"{error.task}: {error.reason}", abort=True)
    else:
        request.reply(result.value, result.weight, metrics=result.metrics or None)
