"""The error that a verdict or a dismissal means."""

import os

from groupcomm import errors
from groupcomm.config.names import listing
from groupcomm.protocol.messages import Failure
from groupcomm.protocol.task.commit_state import CommitState

_SHOWN = 160
_VERBS = {"refused": "was refused", "unauthenticated": "was refused"}
_DISMISSALS: dict[str, type[errors.GroupCommError]] = {
    "state_lost": errors.StateLost,
    "forgotten": errors.DriverUnavailable,
    "broken": errors.DriverUnavailable,
    "refused": errors.ConfigError,
    "unauthenticated": errors.AuthenticationError,
}


def error_for(failure: Failure, signature: str) -> errors.GroupCommError:
    tasks, details = failure.tasks, failure.details
    call = shorten(signature) or "the call"
    match failure.kind:
        case "mismatch":
            calls = dict(zip(tasks, details, strict=True))
            return errors.CollectiveMismatch(f"tasks disagree: {_contrast(calls)}", calls)
        case "timeout":
            whom = listing(tasks) or "the network"
            message = f"{call} timed out waiting for {whom} (its timeout is {details[0]} s)"
            return errors.CollectiveTimeout(message, tasks)
        case "root_lost":
            return errors.RootLost(f"the root of {call}, {tasks[0]}, is not in the group", tasks[0])
        case "membership":
            lost = f"the group is without {listing(tasks)}, and " if tasks else ""
            return errors.MembershipChanged(f"{call} cannot go on: {lost}{details[0]}", tasks)
    return errors.CollectiveFailed(
        f"{call} failed on {tasks[0]}: {details[0]}", tasks[0], details[0]
    )


def dismissal_error(commit_state: CommitState) -> BaseException:
    task, dismissed = commit_state.task, commit_state.dismissed
    assert dismissed
    if dismissed.kind == "retired":
        return errors.Retired(commit_state.exit_code)
    if dismissed.kind == "restart":
        message = f"task {task} cannot go on, and the job will be restarted: {dismissed.reason}"
        return errors.MembershipChanged(message, dismissed.lost)
    if dismissed.kind == "evicted":
        return errors.Evicted(f"task {task} was evicted: {dismissed.reason}", dismissed.by_operator)
    verb = _VERBS.get(dismissed.kind, "is out")
    return _DISMISSALS.get(dismissed.kind, errors.GroupShutdown)(
        f"task {task} {verb}: {dismissed.reason}"
    )


def shorten(text: str, start: int = 0) -> str:
    return "..." * bool(start) + text[start : start + _SHOWN] + "..." * (len(text) > start + _SHOWN)


def _contrast(calls: dict[str, str]) -> str:
    callers: dict[str, list[str]] = {}
    for task, signature in calls.items():
        callers.setdefault(signature, []).append(task)
    agreed = len(os.path.commonprefix(list(callers)))  # noqa: RUF071
    start = agreed - _SHOWN // 2 if agreed > _SHOWN // 2 else 0
    return "; ".join(f"{listing(tasks)}: {shorten(text, start)}" for text, tasks in callers.items())
