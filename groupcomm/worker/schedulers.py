"""A task's number, and how many were started, as the engine that started it gives them."""

import os
from typing import NamedTuple

# Innermost first: torchrun and mpirun may themselves run under Slurm or Kubernetes.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Placement(NamedTuple):
    number: int | None = None
    tasks: int = 0  # unknown under Kubernetes
    evidence: str = ""  # that there are several tasks


def read_placement() -> Placement:
    index = _number("JOB_COMPLETION_INDEX")
    for number_variable, count_variable in _VARIABLES:
        if count := _number(count_variable):
            number = _number(number_variable)
            evidence = f"{count_variable}={count}" * (count > 1)
            return Placement(index if number is None else number, count, evidence)
    return Placement(index, 0, f"JOB_COMPLETION_INDEX={index}" if index else "")


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None
