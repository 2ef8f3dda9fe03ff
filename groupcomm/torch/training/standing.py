"""What each member tells all the others between steps. All decisions follow from these."""

import math
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from groupcomm.torch.training.health.trials import Trial
from groupcomm.torch.training.layout import Host, Layout


class Intent(StrEnum):
    """What a task's program is about to do, in the words of error messages."""

    START = "Training(...)"
    STEP = "the next step"
    REPEAT = "the repeat of a step"
    END = "the end of steps()"
    EVALUATE = "evaluate()"
    STATE_DICT = "state_dict()"
    SAVE = "save()"
    CHECKPOINT = "a checkpoint"  # which a framework writes itself


class Proof(IntEnum):
    """How far a task has shown that it computes what the others do."""

    NEEDED = 0
    SHADOWED = 1  # its state has yet to be compared
    GIVEN = 2


class Fate(IntEnum):
    """What has become of the tasks that train, as far as a member has seen."""

    PRESENT = 0  # some were still members at its last call
    FINISHED = 1  # they have all left of their own accord
    LOST = 2


class LastSave(IntEnum):
    """How the latest checkpoint has gone."""

    DONE = 0
    UNDER_WAY = 1
    FAILED_AS_LAST = 2  # until the program has had the error
    FAILED = 3
    CUT_SHORT = 4  # by the loss of a writer


class WriteQueue(IntEnum):
    """Whether a task is writing checkpoints, and what that means for the next one."""

    NONE = 0
    SOME = 1  # it can wait in a queue
    FULL = 2  # the run waits for the queue
    TOO_SLOW = 3  # it is put off


class RunProgress(NamedTuple):
    """How far the run has come. All members know it alike, though a spare's may lag."""

    step: int = 0
    saved: int = 0  # the step of the last checkpoint
    weight_unit: float = 1.0  # a power of two near the last sum of weights, to keep losses near 1
    generation: int = 0  # of the process groups, or 0 before the first ones
    layout: Layout = Layout()
    is_sharded: bool = False
    last_save: int = LastSave.DONE.value
    data_offset: int = 0  # in examples, after a resume with another batch size
    snapshot_step: int = 0  # to which a loss takes the run back
    # Of the first and the latest step since then, or all of an exact run's: number and loss.
    losses: tuple[tuple[int, str], ...] = ()
    trial: Trial = Trial()

    @property
    def lacks_snapshot(self) -> bool:
        """Whether steps have committed that no mirror has."""
        return self.is_sharded and self.snapshot_step < self.step

    @classmethod
    def at_start(cls, global_batch: int) -> "RunProgress":
        """Return the progress of a run that has made no step."""
        return cls(weight_unit=_power_of_two(global_batch))

    @classmethod
    def received(cls, fields: tuple[Any, ...]) -> "RunProgress":
        """Restore the named tuples, which travel as plain ones."""
        step, saved, unit, generation, layout, *rest, trial = fields
        own = cls(step, saved, unit, generation, Layout(*layout), *rest)
        return own._replace(trial=Trial.received(trial))

    def after_step(self, weight: float) -> "RunProgress":
        """Return the progress once a step with this sum of weights has committed."""
        unit = _power_of_two(weight) if weight else self.weight_unit
        return self._replace(step=self.step + 1, weight_unit=unit)

    def with_snapshot(self) -> "RunProgress":
        """Return the progress once the mirrors have the present state."""
        is_new = self.snapshot_step != self.step
        return self._replace(snapshot_step=self.step, losses=()) if is_new else self


class Standing(NamedTuple):
    """What one member wants to do next, and what it has."""

    progress: RunProgress
    intent: str
    entries: tuple[str, ...]  # that `state_dict` names
    main_only: bool  # as `state_dict` was told
    until: int  # the end of the loop over steps that it is in, or -1
    is_behind: bool  # a newcomer, whose program has yet to reach the members' step
    evaluations: int  # how many results it has of the evaluations between loops
    fate_of_layout: int  # a `Fate`
    has_groups: bool  # the process groups of the current generation, unbroken
    has_state: bool
    shards: tuple[int, ...]  # the one that it works on, and then those that it mirrors
    has_stale_mirror: bool  # its shard has changed since that was last mirrored
    replay_reach: int  # the step up to which it has records for a replay
    stop: tuple[str, ...]  # the name of an error and its message, if the run is to save and stop
    proof: int  # a `Proof`
    is_turned_away: bool  # a newcomer that has failed its proof
    wants_comparison: bool
    is_compared: bool  # its state, since its program last ran
    backlog: int  # a `WriteQueue`
    folder: str  # the token of its folder for checkpoints
    is_retiring: bool
    sees_newcomers: bool
    has_driver: bool
    has_fixed_ranks: bool  # so one task's going ends the job
    is_overdue: bool  # it has paused for too few tasks for as long as a call may take
    host: Host
    settings: str
    platform: str = ""  # of an exact run
    fewest: int = 0  # tasks that its step needs, beyond what the settings say
    uncompared_save: int = 0  # a step that a task may have saved as it left the others

    @property
    def can_compare(self) -> bool:
        """Whether its model holds the committed state. A sharded one's ends with its groups."""
        return self.has_state and (self.has_groups or not self.progress.is_sharded)

    @classmethod
    def received(cls, fields: tuple[Any, ...]) -> "Standing":
        """Restore the named tuples, which travel as plain ones."""
        return cls(RunProgress.received(fields[0]), *fields[1:])


Standings = dict[str, Standing]  # by task, in rank order


def _power_of_two(number: float) -> float:
    return math.ldexp(1.0, math.frexp(number)[1])
