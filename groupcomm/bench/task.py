"""The program that each task of `groupcomm bench` runs. Each host's first task prints the table."""

import json
import math
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from groupcomm.bench.pairs import run_pairs
from groupcomm.bench.timing import Timer
from groupcomm.bench.workloads import BUS_FACTORS, group_call, make_workload
from groupcomm.errors import GroupCommError
from groupcomm.group import Group, join
from groupcomm.runtime.vitals import identify_machine

_BATCHES = 5
_COLUMNS = "{:>15} {:>12} {:>19} {:>12} {:>12} {:>12} {:>6}"
_HEADINGS = (
    "collective",
    "size (B)",
    "algorithm",
    "time (us)",
    "algbw ({}B/s)",
    "busbw ({}B/s)",
    "wrong",
)


def run(group: Group, plan: dict[str, Any], *, prints: bool) -> dict[str, Any]:
    """Time each collective at each size in the plan, and return the report."""

    def largest(number: float) -> float:
        return float(group.allreduce(np.array(number), "max"))

    transports = sorted(
        {
            kind
            for kinds in group.allgather(list(group.stats().transports.values()))
            for kind in kinds
        }
    )
    cases = [
        (c, n)
        for c in plan["collectives"]
        for n in (plan["sizes"][:1] if c == "barrier" else plan["sizes"])
    ]
    prefix, scale = ("M", 1000) if len(set(group.allgather(identify_machine()))) > 1 else ("G", 1)
    if prints:
        print(
            f"# {group.size} tasks, {plan['dtype']}, over {' and '.join(transports) or 'nothing'}"
        )
        print(_COLUMNS.format(*(heading.format(prefix) for heading in _HEADINGS)))
    results = []
    for index, (collective, nbytes) in enumerate(cases):
        if prints:
            print(
                f"[{index + 1}/{len(cases)}] {collective}, {nbytes} B",
                end="\r" if sys.stderr.isatty() else "\n",
                file=sys.stderr,
            )
        work = make_workload(collective, nbytes, plan["dtype"], group.rank, group.size)
        call = group_call(group, work)
        call()
        algorithm = group.stats().algorithms.get(collective, "-")
        timer = Timer(work, call, largest, plan["seconds"] / _BATCHES)
        samples = [timer.batch() for _ in range(_BATCHES)]
        seconds = statistics.median(samples)
        bandwidth = work.nbytes / seconds / 1e9
        row = {
            "collective": collective,
            "bytes": work.nbytes,
            "algorithm": algorithm,
            "latency_us": seconds * 1e6,
            "algorithm_gb_per_s": bandwidth,
            "bus_gb_per_s": bandwidth * BUS_FACTORS[collective](group.size),
            "wrong": timer.wrong,
        }
        results.append(
            row | {"calls": timer.calls * _BATCHES, "samples_us": [s * 1e6 for s in samples]}
        )
        if prints:
            shown = (x * scale if key.endswith("gb_per_s") else x for key, x in row.items())
            print(_COLUMNS.format(*(_figure(x) if isinstance(x, float) else x for x in shown)))
    return {
        "format": 1,
        "tasks": group.size,
        "dtype": plan["dtype"],
        "transports": transports,
        "results": results,
    }


def _figure(number: float) -> str:
    """With two decimals, or as many as its first two digits need."""
    return f"{number:.{max(2, 1 - math.floor(math.log10(number or 1)))}f}"


def main(plan: dict[str, Any]) -> str | None:
    """Join the group and run the plan. Returns an error message for `sys.exit`, or None."""
    prints = os.environ["LOCAL_RANK"] == "0"
    try:
        with join(group=plan["group"], on_failure="raise") as group:
            if plan["pairs"]:
                pairs = run_pairs(group, plan["seconds"], prints=prints)
                report: dict[str, Any] = {
                    "format": 1,
                    "tasks": group.size,
                    "results": [],
                    "pairs": pairs,
                }
            else:
                report = run(group, plan, prints=prints)
    except GroupCommError as error:
        return f"Error: {error}"
    if prints and plan["json"]:
        Path(plan["json"]).write_text(json.dumps(report, indent=1) + "\n")
    return (
        "Error: some results were wrong" if any(row["wrong"] for row in report["results"]) else None
    )


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
