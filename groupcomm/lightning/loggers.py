"""Keeps TensorBoard's and the CSV logger's curves whole when the main task is lost."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from groupcomm.lightning import private
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.shadowing import shadowed


class PendingRows:
    """Each task holds the rows since the last step that stood, which the main one may not write."""

    def __init__(self, trainer: Any) -> None:
        self._loggers = private.numbered_loggers(trainer)
        self._rows: list[tuple[Any, Callable[..., None], dict[str, Any], int | None]] = []

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """See each row, and write the missing ones if this task becomes the main one."""
        with contextlib.ExitStack() as stack:
            for logger in self._loggers:
                log = functools.partial(self._log, logger, logger.log_metrics)
                stack.enter_context(shadowed(logger, log_metrics=log))
            yield

    def _log(
        self, logger: Any, usual: Callable[..., None], metrics: Any, step: int | None = None
    ) -> None:
        usual(metrics, step)
        if the_job().is_main:
            private.flush_logger(logger)
        else:
            self._rows.append((logger, usual, dict(metrics), step))

    def forget(self) -> None:
        """The main task has taken part in a later step, so it has written them."""
        self._rows = []

    def write_missing(self) -> None:
        """On the main task's successor, write what that had not."""
        written = {id(each): private.list_points(each) for each in self._loggers if self._rows}
        for logger, usual, metrics, step in self._rows:
            names = metrics.keys() - {"epoch"} or metrics.keys()
            if any((name, step) not in written[id(logger)] for name in names):
                usual(metrics, step)
                private.flush_logger(logger)
        self._rows = []
