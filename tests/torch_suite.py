"""Runs torch's own `distributed_test`, from the installed package, on Gloo and on groupcomm.

Many of its tests are skipped for any backend not called "gloo". So the suite is told "gloo" both
times, and the second time its requests for that backend are given groupcomm.
"""

import argparse
import logging
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path

parser = argparse.ArgumentParser(prog="python -m tests.torch_suite", description=__doc__)
parser.add_argument("-k", default="", help="only tests whose names match this pattern")
parser.add_argument("--tasks", default="8")
arguments = parser.parse_args()
os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": arguments.tasks, "OMP_NUM_THREADS": "1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

PAGE = Path(__file__).parent.parent / "docs" / "pytorch.md"


def use_groupcomm():
    init, new = dist.init_process_group, dist.distributed_c10d._new_group_with_tag

    def init_process_group(backend=None, *rest, **keywords):
        return init("groupcomm", *rest, **keywords)

    def new_group(ranks=None, timeout=None, backend=None, *rest, **keywords):
        return new(ranks, timeout, None, *rest, **keywords)

    dist.init_process_group = init_process_group
    dist.distributed_c10d._new_group_with_tag = new_group


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    backend = log = None

    def setUp(self):
        super().setUp()
        # Forked, as importing torch anew for each test would take an hour.
        self._start_processes(torch.multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, *rest, **keywords):
        for stream in (1, 2):
            os.dup2(cls.log.fileno(), stream)
        if cls.backend == "groupcomm":
            use_groupcomm()
        super()._run(*rest, **keywords)


def outcome(name, backend):
    result = unittest.TestResult()
    with tempfile.TemporaryFile() as Suite.log:
        Suite.backend = backend
        unittest.TestSuite([Suite(name)]).run(result)
    faults = [text for _, text in result.errors + result.failures]
    return ("failed" if faults else "skipped" if result.skipped else "passed"), "".join(faults)


def main():
    logging.disable(logging.INFO)
    names = [n for n in unittest.TestLoader().getTestCaseNames(Suite) if re.search(arguments.k, n)]
    listed = re.findall(r"`(test_[\w*]+)`", PAGE.read_text())
    gloo, passed, excused, unexpected = Counter(), 0, 0, []
    for name in names:
        theirs = outcome(name, "gloo")[0]
        gloo[theirs] += 1
        if theirs != "passed":
            print(f"Gloo {theirs} {name}", flush=True)
            continue
        ours, fault = outcome(name, "groupcomm")
        print(f"{ours:8}{name}", flush=True)
        if ours == "passed":
            passed += 1
        elif any(Path(name).match(pattern) for pattern in listed):
            excused += 1
        else:
            unexpected.append(name)
            print(fault[-1500:], flush=True)
    print(f"Of {len(names)} tests, on Gloo: {dict(gloo)}.")
    print(
        f"groupcomm passes {passed} of those, and {PAGE.name} lists {excused}. Others: {unexpected}"
    )
    return bool(unexpected)


if __name__ == "__main__":
    sys.exit(main())
