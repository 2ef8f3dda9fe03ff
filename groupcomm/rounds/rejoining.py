"""Lets a site or a coordinator join again after an outage has got it evicted."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from groupcomm.errors import DriverUnavailable, Evicted, StateLost
from groupcomm.log import log
from groupcomm.protocol import messages as m
from groupcomm.rounds.participant import Participant
from groupcomm.runtime.settings import Settings

P = TypeVar("P", bound=Participant)
_PAUSE_SECONDS = 0.5


def may_rejoin(session: Participant) -> bool:
    """Whether the task is out because of an outage, and was not retired or evicted on purpose."""
    dismissed = session.commit_state.dismissed
    if not dismissed or dismissed.by_operator or session.commit_state.retiring:
        return False
    return dismissed.kind in ("evicted", "forgotten")


def join_again(old: P, join: Callable[[Settings], P]) -> P:
    """Return a new session, however long the driver stays away."""
    state = old.commit_state
    assert state.dismissed
    log.warning(f"{state.task} joins again, as it is out: {state.dismissed.reason}")
    # As a replacement, a site learns that the run has ended meanwhile, and does not wait for it.
    settings = replace(
        old.settings,
        min_tasks=0,
        launched=0,
        replacement=old.role == m.SITE,
        revoked=tuple(state.revoked.values()),
    )
    while True:
        try:
            return join(settings)
        except StateLost:
            settings = replace(settings, replacement=False)
        except (DriverUnavailable, Evicted) as error:
            if getattr(error, "by_operator", False):
                raise
            time.sleep(_PAUSE_SECONDS)
