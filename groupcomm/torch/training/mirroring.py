"""Takes a sharded run's snapshot, and says once if snapshots take a large part of its time."""

import math
import statistics
import time

from groupcomm.errors import CollectiveMismatch
from groupcomm.log import log
from groupcomm.torch.state.mirrors import Mirrors, digest_specs
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.optimizer_checks import OptimizerReport, check_optimizers
from groupcomm.torch.training.state import RunState

_HIGH_SHARE, _LOW_SHARE = 0.05, 0.02
_TIMED_SNAPSHOTS = 5


class MirroringCost:
    """Times a few snapshots of each layout. Later ones are spared the waits that timing needs."""

    def __init__(self) -> None:
        self.spent = 0.0  # on the snapshot that is under way
        self._has_advised = False
        self._generation, self._ends = -1, list[tuple[int, float, float]]()

    def is_timing(self, generation: int) -> bool:
        """Return whether this generation's next snapshot is to be timed."""
        if generation != self._generation:
            self._generation, self._ends = generation, []
        return not self._has_advised and len(self._ends) <= _TIMED_SNAPSHOTS

    def note_snapshot(self, step: int, *, speaks: bool) -> None:
        """Count a step's snapshot, which has taken the time `spent`."""
        self._ends.append((step, time.monotonic(), self.spent))
        if len(self._ends) <= _TIMED_SNAPSHOTS:
            return
        pairs = list(zip(self._ends, self._ends[1:], strict=False))
        cost = statistics.median(spent for _, (*_, spent) in pairs)
        period = statistics.median(end[1] - start[1] for start, end in pairs)
        rest = statistics.median((b[1] - a[1] - b[2]) / (b[0] - a[0]) for a, b in pairs)
        self._has_advised = cost > _HIGH_SHARE * period
        if self._has_advised and speaks:
            interval = _round_up(cost * (1 - _LOW_SHARE) / (_LOW_SHARE * rest))
            log.warning(
                f"mirroring the shards takes {cost / period:.0%} of the run's time: give Training "
                f"snapshot_every={interval} to bring that under {_LOW_SHARE:.0%}"
            )


def _round_up(interval: float) -> int:
    """Return a number that is likely to divide the intervals of evaluations and checkpoints."""
    power: int = 10 ** max(0, math.floor(math.log10(interval)))
    return next(power * each for each in (2, 4, 5, 10) if power * each > interval)


def send_to_mirrors(
    state: RunState,
    generation: Generation,
    mirrors: Mirrors,
    report: OptimizerReport | None = None,
    cost: MirroringCost | None = None,
) -> Snapshot:
    """Return the live state, once the mirrors have it. It counts only after `mirrors.commit`."""
    if cost:
        generation.confirm()
    began, live = time.monotonic(), state.snapshot()
    unchanged = mirrors.find_unchanged(live, state.frozen_shards(), generation.confirm)
    own, spent = (report, digest_specs(live), unchanged), time.monotonic() - began
    # This also lines the tasks up for NCCL's first send, which connects under a short timeout.
    reports, digests, lists = zip(*generation.world.group.allgather(own), strict=True)
    if report:
        check_optimizers(dict(zip(generation.layout.tasks, reports, strict=True)))
    if len(set(digests)) > 1:
        raise CollectiveMismatch("the tasks' states have different sharded tensors")
    began = time.monotonic()
    generation.defer_confirmation()
    mirrors.send(live, set(unchanged).intersection(*lists))
    generation.confirm()
    if cost:
        cost.spent = spent + time.monotonic() - began
    return live
