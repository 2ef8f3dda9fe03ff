"""Collective communication for distributed training that goes on when workers die or join."""

from groupcomm.core.job import GroupSpec, Job, OperatorSpec, RoundSpec, StepSpec
from groupcomm.driver.server import Driver
from groupcomm.engine.safe_point import Changes
from groupcomm.errors import (
    AuthenticationError,
    CollectiveFailed,
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    DriverUnavailable,
    Evicted,
    GroupCommError,
    GroupShutdown,
    MembershipChanged,
    PeerLost,
    Retired,
    RootLost,
    RoundAborted,
    StateLost,
    TooFewReplies,
)
from groupcomm.worker.group import Group, join
from groupcomm.worker.operators import Operator
from groupcomm.worker.stats import Stats

__version__ = "0.1.0"

__all__ = [
    "AuthenticationError",
    "Changes",
    "CollectiveFailed",
    "CollectiveMismatch",
    "CollectiveTimeout",
    "ConfigError",
    "Driver",
    "DriverUnavailable",
    "Evicted",
    "Group",
    "GroupCommError",
    "GroupShutdown",
    "GroupSpec",
    "Job",
    "MembershipChanged",
    "Operator",
    "OperatorSpec",
    "PeerLost",
    "Retired",
    "RootLost",
    "RoundAborted",
    "RoundSpec",
    "StateLost",
    "Stats",
    "StepSpec",
    "TooFewReplies",
    "join",
]
