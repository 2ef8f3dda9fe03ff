"""Rounds, as in federated learning: a coordinator asks sites, and uses the replies that come."""

from groupcomm.errors import RoundAborted, TooFewReplies
from groupcomm.rounds.aggregation import Result
from groupcomm.rounds.coordinator.api import Coordinator, coordinate
from groupcomm.rounds.coordinator.kinds import register
from groupcomm.rounds.coordinator.round import Round
from groupcomm.rounds.hubs import hub
from groupcomm.rounds.site.api import Site, serve
from groupcomm.rounds.site.inbox import PushMissed
from groupcomm.rounds.site.request import Request

__all__ = [
    "Coordinator",
    "PushMissed",
    "Request",
    "Result",
    "Round",
    "RoundAborted",
    "Site",
    "TooFewReplies",
    "coordinate",
    "hub",
    "register",
    "serve",
]
