"""Reads a task's number and the task count from torchrun, mpirun, Slurm or Kubernetes."""

import os
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Innermost first: torchrun and mpirun may themselves run under Slurm or Kubernetes.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


class SchedulerInfo(NamedTuple):
    """What the environment says about how this task was started."""

    number: int | None = None
    tasks: int = 0  # unknown under Kubernetes
    evidence: str = ""  # the variable that shows that there are several tasks, for messages


def read_placement() -> SchedulerInfo:
    """Return what the innermost launcher or scheduler has put in the environment."""
    index = _number("JOB_COMPLETION_INDEX")
    for place, (_, count_variable) in enumerate(_VARIABLES):
        if count := _number(count_variable):
            # A job script may export WORLD_SIZE, and leave the numbering to its scheduler.
            numbers = (_number(variable) for variable, _ in _VARIABLES[place:])
            number = next((number for number in numbers if number is not None), index)
            return SchedulerInfo(number, count, f"{count_variable}={count}" * (count > 1))
    return SchedulerInfo(index, 0, f"JOB_COMPLETION_INDEX={index}" if index else "")


def read_local_rank() -> int | None:
    """Return this task's number on its host, if the launcher or scheduler has given it one."""
    return next((number for number in map(_number, _LOCAL_RANKS) if number is not None), None)


def _number(variable: str) -> int | None:
    return read_number(os.environ.get(variable, "").strip(), None)


def read_number(text: str, otherwise: T) -> int | T:
    """Return the whole number that a variable's text spells, or else `otherwise`."""
    return int(text) if text.isdecimal() and len(text) < 20 else otherwise
