"""Rounds, as in federated learning: a coordinator asks sites, and uses the replies that come."""

from groupcomm.errors import RoundAborted, TooFewReplies
from groupcomm.rounds.aggregation import Result
from groupcomm.rounds.coordinator import Coordinator, coordinate
from groupcomm.rounds.hubs import hub
from groupcomm.rounds.inbox import PushMissed
from groupcomm.rounds.kinds import register
from groupcomm.rounds.request import Request
from groupcomm.rounds.round import Round
from groupcomm.rounds.site import Site, serve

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
