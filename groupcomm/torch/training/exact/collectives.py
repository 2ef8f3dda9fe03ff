"""Refuses the program's own collectives in a batch, as their results depend on the tasks."""

import contextlib
from collections.abc import Iterator

from groupcomm.errors import ConfigError
from groupcomm.torch.training.run import Run


@contextlib.contextmanager
def refusing_collectives(run: Run) -> Iterator[None]:
    """Surround the program's work on one batch. It does nothing unless the run is exact."""

    def refuse(name: str) -> bool:
        if name != "barrier" and not (passes and passes.is_in_fsdp):
            raise ConfigError(
                f"the program calls {name} inside the loop over step.batches, so its result would "
                "depend on the number of tasks, which an exact run must not: give step.backward a "
                'weight, or keep the count in a buffer with the rule "sum". A term of the loss '
                "that reads sharded parameters belongs in their module's forward pass"
            )
        return False

    passes = run.replica.built()[1].passes
    groups = run.active().groups if run.settings.exact else []
    for group in groups:
        group.skips_call = refuse
    try:
        yield
    finally:
        for group in groups:
            group.skips_call = None
