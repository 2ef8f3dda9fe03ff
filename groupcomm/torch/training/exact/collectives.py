"""Refuses the program's own collectives in a batch, as they mix the batches of a moment's tasks."""

import contextlib
from collections.abc import Iterator

from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.training.run import Run


@contextlib.contextmanager
def refusing_collectives(run: Run) -> Iterator[None]:
    """Surround the program's work on one batch. It does nothing unless the run is exact."""

    def refuse(name: str) -> bool:
        is_of_fsdp = run.progress.is_sharded and (name == "allgather" or private.in_backward())
        if name != "barrier" and not is_of_fsdp:
            raise ConfigError(
                f"the program calls {name} inside the loop over step.batches, so its result would "
                "depend on the number of tasks, which an exact run must not: give step.backward a "
                'weight, or keep the count in a buffer with the rule "sum"'
            )
        return False

    world = run.active().world
    world.skips_call = refuse if run.settings.exact else None
    try:
        yield
    finally:
        world.skips_call = None
