"""`Training`'s arguments, checked."""

from dataclasses import dataclass

from groupcomm.config.names import check_choice, check_count
from groupcomm.errors import ArgumentError


@dataclass(frozen=True)
class TrainingSettings:
    """What must be the same on all tasks."""

    global_batch: int
    micro_batch: int
    examples: int  # in the dataset, or 0 if it is a function, or -1 if it is a stream
    shuffle: bool
    seed: int
    backend: str
    shard_size: int | None
    min_tasks: int | None
    checkpoint_every: int | None  # None without a folder for checkpoints
    snapshot_every: int = 1
    on_bad_batch: str = "stop"
    repeatable: bool = True
    buffers: tuple[tuple[str, str], ...] = ()
    exact: bool = False
    audit: float = 0.0

    def __post_init__(self) -> None:
        check_count("global_batch", self.global_batch)
        check_count("micro_batch", self.micro_batch)
        check_count("snapshot_every", self.snapshot_every)
        check_choice("on_bad_batch", self.on_bad_batch, ("stop", "skip"))
        if self.global_batch % self.micro_batch:
            raise ArgumentError(
                f"a global_batch of {self.global_batch} cannot be cut into micro-batches of "
                f"{self.micro_batch}: make global_batch a multiple of micro_batch"
            )
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise ArgumentError(f"seed must be a whole number from 0 up, not {self.seed!r:.200}")
        if not (isinstance(self.audit, int | float) and 0 <= self.audit <= 1):
            raise ArgumentError(f"audit must be a share from 0 to 1, not {self.audit!r:.200}")
        if self.audit and not self.exact:
            raise ArgumentError("an audit compares bits, so it needs exact=True")
        if self.exact and not self.repeatable:
            raise ArgumentError(
                "an exact run cannot have repeatable=False: draw the data's random numbers from "
                "the global generators, or from your own in build's dict"
            )
        for name in ("shard_size", "min_tasks", "checkpoint_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    @property
    def batches(self) -> int:
        """The number of micro-batches in a step."""
        return self.global_batch // self.micro_batch

    @property
    def fewest(self) -> int:
        """The number of tasks below which training pauses."""
        return max(self.min_tasks or 1, self.shard_size or 1)

    @property
    def may_replay(self) -> bool:
        """Whether a loss can send a sharded run back past steps that have committed."""
        return self.snapshot_every > 1

    def takes_snapshot(self, steps: int) -> bool:
        """Return whether a sharded run's snapshot, or a checkpoint, is due after so many steps."""
        return any(
            not steps % each for each in (self.snapshot_every, self.checkpoint_every) if each
        )

    @property
    def order(self) -> str:
        """All that decides which examples and which random draws a step gets."""
        names = "global_batch", "micro_batch", "examples", "shuffle", "seed"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
