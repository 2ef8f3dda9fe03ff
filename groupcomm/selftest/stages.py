"""What the command and its tasks both know: the stages, the faults and the form of a report."""

import json
import sys
from pathlib import Path
from typing import Any

MODELS = ("replicated", "FSDP2", "HSDP", "exact")
# NCCL reads its settings once in a process, so stock torch must not come before the faults in one.
LAUNCHES = (("start", "stock", "reference"), ("speed", *MODELS))
REPORT_MARK = "selftest reports "
STEPS = 12
TOLERANCE = 1e-9  # of float64 weights, whose gradients are added in another order


def count_kills(stage: str, tasks: int) -> int:
    """Return how many tasks die in a stage. One must be left, even if no newcomer has come."""
    return min(2, tasks - 1) if stage in MODELS else 0


def weights_file(folder: Path, stage: str, task: str) -> Path:
    """Return where a task leaves the weights with which it has ended a stage."""
    return folder / f"{stage}-{task}.npy"


def reference_file(folder: Path) -> Path:
    """Return where the weights are that every stage must end with."""
    return folder / "expected.npy"


def digest_file(folder: Path) -> Path:
    """Return where the digest is that the exact stage must end with."""
    return folder / "expected.sha256"


def report(stage: str, **facts: Any) -> None:
    """Tell the command that this task has finished a stage or, with `dies`, is about to die."""
    sys.stdout.write(f"{REPORT_MARK}{json.dumps({'stage': stage, **facts})}\n")
    sys.stdout.flush()
