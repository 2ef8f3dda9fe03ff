"""Collective communication for distributed training that goes on when workers die or join."""

from groupcomm.collectives.safe_point import Changes
from groupcomm.config.job import GroupSpec, Job, OperatorSpec, RoundSpec, StepSpec
from groupcomm.driver.server import Driver
from groupcomm.errors import (
    AuthenticationError,
    CollectiveFailed,
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    DeviceFailed,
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
from groupcomm.group import Group, join
from groupcomm.runtime.operators import Operator
from groupcomm.runtime.stats import Stats

__version__ = "0.1.0"

__all__ = [
    "AuthenticationError",
    "Changes",
    "CollectiveFailed",
    "CollectiveMismatch",
    "CollectiveTimeout",
    "ConfigError",
    "DeviceFailed",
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
