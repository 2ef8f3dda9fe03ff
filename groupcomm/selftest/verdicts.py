"""Judges each finished stage, and words its rows of the table."""

from collections import Counter
from pathlib import Path

import numpy as np

from groupcomm.selftest.job import StageRecord
from groupcomm.selftest.stages import (
    STEPS,
    TOLERANCE,
    count_kills,
    digest_file,
    reference_file,
    weights_file,
)


def judge_training(stage: str, record: StageRecord, folder: Path) -> tuple[bool, str]:
    """Return whether the faults took place and left every task the right weights, and the words."""
    if kills := count_kills(stage, len(record.reports)):
        if absent := _absent_fault(record, kills):
            return False, absent
        faults = f"{kills} killed and replaced"
    else:
        faults = "no fault"
    found = np.stack([np.load(weights_file(folder, stage, task)) for task in record.reports])
    error = np.abs(found - np.load(reference_file(folder))).max()
    if not error <= TOLERANCE:  # which NaN is not
        return False, f"{faults}; the weights are off by {error:.1e}, and may be by {TOLERANCE:g}"
    if stage == "exact":
        expected = digest_file(folder).read_text()
        if others := {each["digest"] for each in record.reports.values()} - {expected}:
            return False, f"{faults}; the digest is {min(others)[:12]}, and not {expected[:12]}"
        return True, f"{faults}; the digest {expected[:12]} is that of replicas with no fault"
    return True, f"{faults}; weights within {error:.1e} of plain torch's"


def _absent_fault(record: StageRecord, kills: int) -> str:
    if len(record.killed) != kills:
        return f"{len(record.killed)} of {kills} kills took place"
    if not any(report["repeated"] for report in record.reports.values()):
        return "no task repeated a step after a kill"
    # One may stay a spare. A newcomer that has made step 0 began anew, and got no state.
    newcomers = [record.reports[task]["committed"] for task in record.killed]
    if not any(STEPS - 1 in steps for steps in newcomers) or any(0 in steps for steps in newcomers):
        return "no newcomer took up the run"
    return ""


def describe_machine(record: StageRecord) -> dict[str, str]:
    """Return the rows of torch's versions and the devices."""
    reports = list(record.reports.values())
    rows = {name: reports[0][name] or "none" for name in ("torch", "CUDA", "NCCL")}
    names = Counter({each["device"]: each["name"] or each["device"] for each in reports}.values())
    devices = ", ".join(f"{count} x {name}" for name, count in names.items())
    where = devices if has_gpu(record) else "the CPU, as torch finds no GPU"
    rows["tasks"] = f"{len(reports)} on {where}"
    if has_gpu(record) and names.total() < len(reports):
        rows["tasks"] += "; they share GPUs and talk over sockets, so the times mean little"
    return rows


def has_gpu(record: StageRecord) -> bool:
    """Return whether the tasks have started on an accelerator."""
    return all(report["device"] != "cpu" for report in record.reports.values())


def describe_times(record: StageRecord, replicated: str) -> str:
    """Return the time of a step on the slowest task. `replicated` names that kind of training."""
    reports = list(record.reports.values())
    whole, sharded = (max(each[kind] for each in reports) * 1e3 for kind in ("replicated", "FSDP2"))
    backend = reports[0]["backend"]
    return f"a step: {replicated:>10} {whole:6.1f} ms, FSDP2 {sharded:6.1f} ms, over {backend}"
