"""Rounds: work in which not everyone must answer. One task coordinates, and the others serve."""

from groupcomm.errors import RoundAborted, TooFewReplies
from groupcomm.rounds.coordinator import Coordinator, coordinate
from groupcomm.rounds.hubs import hub
from groupcomm.rounds.kinds import register
from groupcomm.rounds.request import Request
from groupcomm.rounds.round import Round
from groupcomm.rounds.site import Site, serve
from groupcomm.rounds.tally import Result

__all__ = [
    "Coordinator",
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
