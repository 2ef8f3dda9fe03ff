"""Plans the calls in which an exact step's gradients go to the tasks that add them. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class GradientExchange(NamedTuple):
    """Carries the gradients of consecutive batches, at most one from each task."""

    stage: int  # no task makes it before it has done its batches of this stage
    senders: tuple[int, ...]  # their ranks, in the order of the batches
    batch: int | None  # this task's


def plan_exchanges(
    owners: Mapping[int, int], stages: Sequence[int] | None, rank: int
) -> list[GradientExchange]:
    """Return one task's plan, given the rank that computes each batch.

    `stages` has each batch's stage. Without it, each exchange is a stage of its own.
    """
    plan: list[GradientExchange] = []
    for batch, owner in sorted(owners.items()):
        stage = stages[batch] if stages else len(plan)
        if not plan or owner in plan[-1].senders or (stages and stage != plan[-1].stage):
            plan.append(GradientExchange(stage, (), None))
        stage, senders, own = plan[-1]
        plan[-1] = GradientExchange(stage, (*senders, owner), batch if owner == rank else own)
    return plan
