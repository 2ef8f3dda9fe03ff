"""What groupcomm adds to a framework's checkpoint, so that any number of tasks can resume it."""

from typing import Any, Literal

import pydantic
import torch

from groupcomm.errors import ConfigError
from groupcomm.log import log
from groupcomm.runtime.settings import VIRTUAL_RANKS, read_count
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.training.exact.platform import describe_for_checkpoint, warn_of_platform


def given_ranks() -> int:
    """Return the number that `--virtual-ranks` has given, or else 0."""
    return read_count(VIRTUAL_RANKS)


class RunRecord(pydantic.BaseModel):
    """A size of 0 is not known."""

    format: Literal[1] = 1
    virtual_ranks: pydantic.PositiveInt
    batch_size: pydantic.NonNegativeInt
    accumulation: pydantic.NonNegativeInt
    platform: str = ""  # of an exact run
    loop: dict[str, Any] = {}  # what the framework's own checkpoint leaves out

    @classmethod
    def of_run(cls, sizes: tuple[int, int], device: torch.device, **loop: Any) -> "RunRecord":
        """Describe the run, given a rank's batch size and its batches in a step."""
        own: dict[str, Any] = {"batch_size": sizes[0], "accumulation": sizes[1], "loop": loop}
        return cls(virtual_ranks=the_job().ranks, platform=describe_for_checkpoint(device), **own)

    @classmethod
    def read(cls, text: str | bytes, source: object) -> "RunRecord":
        """Undo `model_dump_json`."""
        try:
            return cls.model_validate_json(text)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise ConfigError(
                f"groupcomm's record in {source} is damaged, or is of a later release: "
                f"{' '.join(map(str, problem['loc']))} {problem['msg']}"
            ) from None

    def choose_ranks(self, sizes: tuple[int, int], ranks: int, *, may_differ: bool) -> int:
        """Return the number of ranks that keeps the global batch, given the script's settings.

        With `may_differ`, the place in the data does not depend on it.
        """
        then = (self.batch_size or sizes[0] or 1) * (self.accumulation or sizes[1])
        now = (sizes[0] or self.batch_size or 1) * sizes[1]
        whole, is_given = self.virtual_ranks * then, bool(given_ranks())
        if ranks * now == whole or (may_differ and is_given):
            return ranks
        if not is_given and (may_differ or not whole % now):
            return self.virtual_ranks if may_differ else whole // now
        raise ConfigError(
            f"the checkpoint's steps had {self.virtual_ranks} virtual ranks with {then} examples "
            f"each, and this run's would have {ranks} with {now}, so it would repeat or miss "
            "examples: resume with the batch size, the accumulation and the --virtual-ranks that "
            "the run began with"
        )

    def warn_of_platform(self, device: torch.device) -> None:
        """Say so if an exact run's bits may differ here."""
        warning = warn_of_platform(self.platform, describe_for_checkpoint(device))
        if warning and the_job().is_main:
            log.warning(warning)


def take_ranks(ranks: int | None) -> None:
    """Go on with a checkpoint's number of virtual ranks. With None, that cannot be told."""
    job = the_job()
    if ranks is None and job.is_main and not given_ranks():
        log.warning(
            "the checkpoint does not tell how many ranks its run had, so groupcomm assumes "
            f"{job.ranks}, the number of tasks. If it had N, give groupcomm run --virtual-ranks N, "
            "or examples will be repeated or missed"
        )
    elif ranks and ranks != job.ranks and job.is_main:
        log.warning(f"the run goes on with {ranks} virtual ranks, which keeps its global batch")
    job.ranks = ranks or job.ranks
