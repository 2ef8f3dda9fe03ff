"""What the tasks tell each other at the end of a step's batches, and what follows from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from groupcomm.errors import CollectiveMismatch, ConfigError
from groupcomm.torch.training.buffers import Outline
from groupcomm.torch.training.passes import OTHER_MODULES


class LoopReport(NamedTuple):
    """What a task has to tell the others when its batches are done."""

    weight: float
    kinds: tuple[bool, ...]  # whether its backward passes had a weight
    flags: bytes  # for each plain parameter, and then for each sharded one
    plan: int  # a hash of what must be alike on all tasks
    buffers: Outline | None  # from their source, if they have changed their forms
    loss: float | None  # the weighted sum, unless that stays on the device
    is_finite: bool  # its part of the summed gradient, unless the loss stays on the device
    unruled: str  # a buffer that its batches have written, and that has no rule
    terms: Sequence[tuple[float, float]] = ()  # in an exact run: each weight and loss, unsummed


def check_reports(reports: list[LoopReport], *, is_sharded: bool) -> None:
    """Raise if the tasks' reports show a mistake of the program's."""
    if len({kind for report in reports for kind in report.kinds}) > 1:
        raise ConfigError(
            "some of this step's calls of step.backward had a weight and some had none, so the "
            "mean is not defined: give one in all calls, or in none"
        )
    if len({report.plan for report in reports}) > 1:
        raise CollectiveMismatch(
            "the tasks disagree on which parameters are frozen"
            + f", or else {OTHER_MODULES}" * is_sharded
        )
    if path := max(report.unruled for report in reports):
        raise ConfigError(
            f"the batches write to the buffer {path}, and each task has other batches, so it "
            f'needs a rule: give Training buffers={{"*.{path.rpartition(".")[2]}": "sum"}} to '
            'add up their changes, "mean" to average them, or "first" for the first batch\'s'
        )


def add_up_weights(reports: list[LoopReport]) -> float:
    """Return the sum of the step's weights, which in an exact run no order of the tasks changes."""
    weights = [weight for report in reports for weight, _ in report.terms]
    return math.fsum(weights or [report.weight for report in reports])


def add_up_losses(reports: list[LoopReport]) -> float:
    """As `add_up_weights`, for the weighted losses."""
    terms = sorted(weight * loss for report in reports for weight, loss in report.terms)
    return sum(terms or [report.loss or 0.0 for report in reports])
