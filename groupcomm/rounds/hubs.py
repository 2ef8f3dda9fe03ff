"""`hub`, which joins two tiers: it is a site of an upper group and coordinates a lower one."""

from typing import Any

from groupcomm.config.job import AGGREGATORS
from groupcomm.config.names import listing
from groupcomm.errors import ArgumentError, GroupShutdown, Retired, RoundAborted, TooFewReplies
from groupcomm.rounds.coordinator import Coordinator
from groupcomm.rounds.kinds import BUILT_IN
from groupcomm.rounds.plan import RoundPlan, make_plan
from groupcomm.rounds.remote_functions import Pickled
from groupcomm.rounds.request import Request
from groupcomm.rounds.round import ZeroWeight
from groupcomm.rounds.site import Site
from groupcomm.transport.framing import TICK_SECONDS

_SHARE_OF_THE_TIME = 0.9  # the rest is for sending the result to the upper group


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
                _forward(request, lower, settings)


def _forward(request: Request, lower: Coordinator, settings: dict[str, Any]) -> None:
    header = request._header
    # A custom kind or op names a function of the upper coordinator's, which a hub never imports.
    inherited = {
        "kind": header.kind if header.kind in BUILT_IN else "broadcast",
        "op": header.op if header.op in (*AGGREGATORS, None) else "mean",
        "trim": header.trim,
        "function": Pickled(*header.function)
        if type(header.function) is tuple
        else header.function,
    }
    push = {} if header.wants_reply else {"min_responses": 0, "grace": 0.0, "retain": header.retain}
    plan = lower._plan(request.name, inherited | settings | push)
    if header.transformed and header.kind == plan.kind == "relay" and not plan.transform:
        request.fail("the relay has a transform, and this hub has none: give it one")
        return
    limit = request.remaining * _SHARE_OF_THE_TIME
    try:
        result = lower._run(
            request.name, request.value, plan, limit, lambda: request._cancel_reason
        )
    except ZeroWeight as error:
        request.reply(error.result.value, 0, metrics=error.result.metrics or None)
    except TooFewReplies as error:
        request.fail(error)
    except RoundAborted as error:
        request.fail(f"{error.task}: {error.reason}", abort=True)
    else:
        request.reply(result.value, result.weight, metrics=result.metrics or None)
