"""A sample of the soak, and proof that the simulator can tell a broken commit rule."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from groupcomm.protocol.driver.group import recovery
from tests.simulation.world import check, first_wrong_outcome

ROOT = Path(__file__).parents[2]


def test_the_promises_hold_under_faults():
    seen = set()
    for world in map(check, range(400)):
        seen |= {task.outcome for task in world.tasks.values()}
        seen |= {pick for task in world.tasks.values() for pick in task.engine.picks}
        seen |= {"relayed" for relay in world.relays.values() if relay}
    assert seen >= {"finished", "retired", "Evicted", "DriverUnavailable", "regional", "relayed"}


def test_a_seed_replays_exactly(capsys):
    traces = []
    for _ in range(2):
        for seed in range(20):
            check(seed, trace=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1] and "fault" in traces[0]


def the_lowest_call_returned_from(patch):
    def lowest(reports):
        return min((report.returned, report.result) for report in reports[:-1])

    patch.setattr(recovery, "furthest", lowest)


def the_highest_call_entered(patch):
    def highest(reports):
        return max((max(r.returned, getattr(r, "call", 0)), r.result) for r in reports)

    patch.setattr(recovery, "furthest", highest)


def no_kept_result(patch):
    furthest = recovery.furthest
    patch.setattr(recovery, "furthest", lambda reports: (furthest(reports)[0], b""))


def no_last_report_from_a_leaver(patch):
    furthest = recovery.furthest
    patch.setattr(recovery, "furthest", lambda reports: furthest(reports[:-1]))


# Each search starts at a seed that is known to fail, and goes on if that one no longer does.
@pytest.mark.parametrize(
    ("mutate", "seed"),
    [
        (the_lowest_call_returned_from, 78),
        (the_highest_call_entered, 2),
        (no_kept_result, 84),
        (no_last_report_from_a_leaver, 132),
    ],
)
def test_a_broken_rule_in_the_driver_is_caught(mutate, seed, monkeypatch):
    mutate(monkeypatch)
    assert first_wrong_outcome(seed) is not None


# Each replaces one piece of csrc/commit.c, and has the seed at which its search starts.
NATIVE_MUTATIONS = {
    "no closing round": ("!op->has_shortcut && !op->is_closing", "0", 5),
    "no fence": ("return !state->attention;", "return 1;", 25),
    "a fence answered in mid-call": ("state->in_call = 1;", "", 784),
    "counted when entered": (
        "op->is_closing = 1;",
        "op->is_closing = 1, state->returned++;",
        5,
    ),
    "no kept result": ("op->has_shortcut && keep_result(state, op)", "0", 84),
    "a kept result not adopted": ("!op->has_shortcut || !length", "1", 84),
}
WITH_EXTENSION = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("groupcomm._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from tests.simulation.world import first_wrong_outcome
# A task that ignores a fence runs on in an old epoch, where it crashes before it can be wrong.
print(first_wrong_outcome(int(sys.argv[3]), or_crash=sys.argv[2] == "no fence"))
"""


INCLUDES = [
    f"-I{each}" for each in (ROOT / "csrc", sysconfig.get_path("include"), np.get_include())
]


@pytest.fixture(scope="module")
def other_objects(tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("objects"), (ROOT / "csrc").glob("*.c")
    others = (source for source in sources if source.name != "commit.c")
    subprocess.run(["cc", "-c", "-fPIC", *INCLUDES, *others], cwd=folder, check=True)
    return list(folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("mutation", NATIVE_MUTATIONS)
def test_a_broken_native_commit_step_is_caught(mutation, tmp_path, other_objects):
    sources, (old, new, seed) = ROOT / "csrc", NATIVE_MUTATIONS[mutation]
    original = (sources / "commit.c").read_text()
    assert original.count(old) == 1
    (tmp_path / "commit.c").write_text(original.replace(old, new))
    files = [tmp_path / "commit.c", *other_objects, "-o", tmp_path / "broken.so"]
    subprocess.run(["cc", "-shared", "-fPIC", *INCLUDES, *files], check=True)
    search = [sys.executable, "-c", WITH_EXTENSION, tmp_path / "broken.so", mutation, str(seed)]
    assert subprocess.check_output(search, cwd=ROOT, text=True).strip().isdigit()
