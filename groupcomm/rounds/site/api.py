"""`serve` and `Site`, the interface of a task that answers rounds."""

import math
import sys
import threading
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from groupcomm.collectives.executor import Policy
from groupcomm.driver.server import Drivers
from groupcomm.errors import ConfigError
from groupcomm.log import log
from groupcomm.rounds.site.request import Request
from groupcomm.rounds.site.sessions import SiteSessions
from groupcomm.runtime.session import describe
from groupcomm.runtime.settings import check_timeout, read_settings

_UNWINDING_SECONDS = 0.25


def serve(
    driver: Drivers | None = None,
    *,
    group: str = "default",
    task: str | None = None,
    min_tasks: int | None = None,
    timeout: float = 600.0,
    on_failure: str = "heal",
    on_timeout: str = "raise",
    secret: str | None = None,
    allow_pickle: bool = False,
    forward: bool = False,
    rejoin: bool = False,
) -> "Site":
    """Join a group as a site, and return once it has a coordinator.

    Loop over the result to get requests. The arguments are those of `groupcomm.join`; `timeout` is
    also how long the site waits for a lost coordinator's successor. `allow_pickle` lets the
    coordinator send code. With `forward`, the site opens a port, and passes large pushes on to
    others that do. With `rejoin`, it comes back by itself after an outage.
    """
    policy = Policy(timeout, on_failure, on_timeout)
    settings = read_settings(driver, group, task, min_tasks, policy, secret)
    if not settings.drivers:
        raise ConfigError("a site needs a driver: set GROUPCOMM_DRIVER, or use `groupcomm run`")
    options = {
        "allow_pickle": allow_pickle is True,
        "forward": bool(forward),
        "rejoin": bool(rejoin),
    }
    return Site(SiteSessions(settings, options))


class Site:
    """Iterates over the newest requests until the coordinator closes. Get one from `serve`.

    Taking a request raises `PushMissed` if an earlier push will never come.
    """

    def __init__(self, session: SiteSessions) -> None:
        self._session = session
        weakref.finalize(self, _leave_soon, session).atexit = False

    @property
    def task(self) -> str:
        """This task's name."""
        return self._session.task

    @property
    def closed(self) -> bool:
        """Whether no more requests will come."""
        return self._session.exhausted

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Request:
        if request := self._session.take(math.inf):
            return request
        raise StopIteration

    def poll(self, timeout: float = 0.0) -> Request | None:
        """Return the newest request, waiting up to `timeout` seconds for one, or else None."""
        return self._session.take(timeout and check_timeout(timeout))

    def run(self, handler: Callable[[Request], Any] | None = None) -> None:
        """Call the handler, or else the request's own function, with each request.

        What it returns is the reply, unless it has answered. If it raises, the request fails.
        """
        with self:
            for request in self:
                try:
                    function = handler or request.function
                    if function is None:
                        raise ConfigError("the request has no function, and the site no handler")
                    value = function(request)
                    if not request._answered:
                        request.reply(value)
                except Exception as error:
                    log.warning(f"{self.task} failed in round {request.name!r}: {describe(error)}")
                    if not request._answered:
                        request.fail(describe(error))

    def retire(self, exit_code: int = 0) -> None:
        """Leave before the next request, with `Retired`. Safe in a signal handler."""
        self._session.retire(exit_code)

    def close(self) -> None:
        """Leave the group now."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.close(describe(error))


def _leave_soon(session: SiteSessions) -> None:
    """Leave the group shortly after the last reference to its `Site` is dropped.

    If an exception ended the loop, the delay lets the process's exit come first and report it.
    """
    if not session.has_ended:
        timer = threading.Timer(
            _UNWINDING_SECONDS, lambda: session.close(describe(getattr(sys, "last_value", None)))
        )
        timer.daemon = True
        timer.start()
