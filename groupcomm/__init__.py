"""Collective communication for distributed training that goes on when workers die or join."""

from importlib import import_module
from typing import TYPE_CHECKING

from groupcomm.errors import (
    AuthenticationError,
    BadBatch,
    CollectiveFailed,
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    DeviceFailed,
    DriverUnavailable,
    Evicted,
    FailedAudit,
    GroupCommError,
    GroupShutdown,
    MembershipChanged,
    PeerLost,
    Retired,
    RootLost,
    RoundAborted,
    StateDiverged,
    StateLost,
    TooFewReplies,
)

# The rest is imported on first use, so that a driver or a command starts without numpy.
_MODULE_OF = {
    "Changes": "collectives.safe_point",
    "Driver": "driver.server",
    "Operator": "runtime.operators",
    "Stats": "runtime.stats",
    **dict.fromkeys(["Group", "join"], "group"),
    **dict.fromkeys(["GroupSpec", "Job", "OperatorSpec", "RoundSpec", "StepSpec"], "config.job"),
}

if TYPE_CHECKING:
    from groupcomm.collectives.safe_point import Changes
    from groupcomm.config.job import GroupSpec, Job, OperatorSpec, RoundSpec, StepSpec
    from groupcomm.driver.server import Driver
    from groupcomm.group import Group, join
    from groupcomm.runtime.operators import Operator
    from groupcomm.runtime.stats import Stats
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})


__version__ = "0.1.0"

__all__ = [
    "AuthenticationError",
    "BadBatch",
    "Changes",
    "CollectiveFailed",
    "CollectiveMismatch",
    "CollectiveTimeout",
    "ConfigError",
    "DeviceFailed",
    "Driver",
    "DriverUnavailable",
    "Evicted",
    "FailedAudit",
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
    "StateDiverged",
    "StateLost",
    "Stats",
    "StepSpec",
    "TooFewReplies",
    "join",
]
