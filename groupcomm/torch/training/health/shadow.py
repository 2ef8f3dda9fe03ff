"""A newcomer's first step, in which it computes a member's micro-batch and compares the results."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from groupcomm.errors import CollectiveMismatch
from groupcomm.torch.devices import describe_hardware
from groupcomm.torch.state.sharding import local
from groupcomm.torch.training.health.summaries import Summary, describe, find_difference
from groupcomm.torch.training.optimizer_checks import OptimizerReport, check_optimizers
from groupcomm.torch.training.replay import tolerance
from groupcomm.torch.training.run import Run


class Observation(NamedTuple):
    """What one task has found in the micro-batch that a newcomer computes too."""

    data: Summary
    losses: Sequence[float]
    hardware: str
    gradient: int | None  # its digest, in an exact run


class Shadow:
    """One task's part in one attempt. `batch` is the one that it is to observe, if any is."""

    def __init__(self, run: Run, newcomers: Sequence[str], batch: int | None) -> None:
        self._run, self._newcomers, self._step = run, newcomers, run.progress.step
        self._batch = batch if run.settings.repeatable else None
        self.is_newcomer = run.group.task in newcomers
        self._data: Summary | None = None
        self._losses: list[Tensor] = []
        self._load_again: Callable[[], Iterable[Any]] | None = None

    def observe(
        self, batch: int, data: Any, load_again: Callable[[], Iterable[Any]] | None
    ) -> bool:
        """Return whether this batch is the one to compare, whose losses go to `note_loss`.

        `load_again` gives it several more times, to show whether it is random by design. With none,
        data that differs is taken to be so.
        """
        if batch != self._batch or self._data:
            return False
        self._data, self._load_again = describe(data), load_again
        return True

    def note_loss(self, loss: Tensor) -> None:
        """Keep a loss of the batch that is compared."""
        self._losses.append(loss.detach())

    def observation(self) -> Observation | None:
        """Return what this task has found, if it has observed a batch."""
        if self._data is None:
            return None
        losses = [local(loss).item() for loss in self._losses]
        is_exact, hardware = self._run.settings.exact, describe_hardware(self._run.device)
        digests = self._run.replica.built()[1].digests if is_exact else {}
        return Observation(self._data, losses, hardware, digests.get(self._batch or 0))

    def compare(self, member: str, other: Observation) -> None:
        """Turn this task away if it is a newcomer that has found something else."""
        run, own = self._run, self.observation() if self.is_newcomer else None
        if not own or self._batch is None:
            return
        name = run.name_batch(self._step, self._batch)
        if path := find_difference(own.data, other.data):
            again = map(describe, self._load_again()) if self._load_again else None
            if run.settings.exact or (
                again is not None and not any(find_difference(own.data, each) for each in again)
            ):
                run.turn_away(f"{name} differs from {member}'s in {path}")
        elif found := _compare_losses(own, other, self._find_tolerance()):
            run.turn_away(f"{name} gives it {found} as on {member}")
        elif own.gradient not in (None, other.gradient):
            run.turn_away(f"{name} gives it another gradient than {member}")

    def _find_tolerance(self) -> float:
        if self._run.settings.exact:
            return 0
        return tolerance(self._run.replica.built()[1].find_epsilon(self._losses))

    def check_optimizers(self, reports: dict[str, OptimizerReport]) -> None:
        """Raise unless the members have stepped alike, and turn a newcomer away that has not."""
        members, me = (
            {t: r for t, r in reports.items() if t not in self._newcomers},
            self._run.group.task,
        )
        check_optimizers(members)
        try:
            if self.is_newcomer and me in reports:
                check_optimizers(members | {me: reports[me]})
        except CollectiveMismatch as error:  # whose advice is for members
            self._run.turn_away(str(error).partition(". ")[0].partition(": set")[0])


def _compare_losses(own: Observation, other: Observation, share: float) -> str:
    """Return how the losses differ by more than rounding, if they do and that means anything."""
    if own.hardware != other.hardware:
        if not own.hardware.startswith("cpu"):  # other kinds of GPU draw other random numbers
            return ""
        share = max(share, 1e-2)
    pairs = zip(own.losses, other.losses, strict=False)
    is_close = all(
        math.isclose(a, b, rel_tol=share, abs_tol=share / 100) or not math.isfinite(b)
        for a, b in pairs
    )
    # A program may pass over a stand-in.
    if is_close and len(own.losses) in (0, len(other.losses)):
        return ""
    digits = 9 if share else 17
    mine, theirs = (
        " + ".join(f"{x:.{digits}g}" for x in each.losses) or "none" for each in (own, other)
    )
    return f"the loss {mine}, and not {theirs}"
