"""The examples, and every Python block in the docs, run as a reader would run them."""

import re
import shlex
import subprocess
import sys

import pytest

import groupcomm.rounds
from tests import ROOT, slow
from tests.cluster import PATIENCE, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXPECTED = {  # what a page's examples may say on stderr
    "checks.md": "this file is truncated|: 1 fault, ",
    "standbys.md": "has lost its driver|took over",
    "trainers.md": "",  # whose frameworks talk there
    "training.md": "the stream has ended",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def scripts(page):
    after = (re.sub(r"(?m)^-.*\n|^[+ ]", "", diff) for diff in blocks(page, "diff"))
    return [*blocks(page, "python"), *after]


@pytest.mark.parametrize(
    ("page", "code"),
    [
        pytest.param(page, code, id=page.name)
        for page in PAGES
        for code in scripts(page)
        if page.name != "getting-started.md"  # which has a test of its own
    ],
)
def test_a_block_of_python_runs(tmp_path, page, code, monkeypatch):
    if page.name in ("library.md", "pytorch.md", "training.md"):  # a finalizer must not crash
        monkeypatch.setenv("COLLECT_AT_EXIT", "1")
    (tmp_path / "script.py").write_text(code)
    (tmp_path / "job.toml").write_text("".join(blocks(page, "toml")) or "[groups.default]")
    tasks = 2 if re.search("torch|Trainer", code) else 3  # each takes seconds to import those
    done = command("run", "-n", tasks, "--job", "job.toml", "script.py", cwd=tmp_path)
    # On a busy machine, tasks say how long they have waited for each other.
    usual = r" has waited |groupcomm: step \d|: no faults$"
    said = [line for line in done.stderr.splitlines() if not re.search(usual, line)]
    assert done.returncode == 0, said
    assert [line for line in said if not re.search(EXPECTED.get(page.name, "^$"), line)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("example", range(3))
def test_getting_started_prints_what_it_shows(tmp_path, example):
    page = ROOT / "docs" / "getting-started.md"
    typed, *shown = blocks(page, "console")[example].splitlines()
    arguments = shlex.split(typed.removeprefix("$ groupcomm "))
    (script,) = (argument for argument in arguments if argument.endswith(".py"))
    (tmp_path / script).write_text(blocks(page, "python")[example])
    done = command(*arguments, cwd=tmp_path)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, sorted(shown))


def test_every_error_has_a_row_in_the_table_of_errors():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    table = page.partition("\n## Errors\n")[2].partition("\n#")[0]
    classes = {kind for kind in vars(groupcomm.errors).values() if isinstance(kind, type)}
    expected = {kind for kind in classes if issubclass(kind, BaseException)}
    # Subclasses that other modules define reach users too.
    expected |= {sub for kind in expected for sub in kind.__subclasses__()}
    names = {kind.__name__ for kind in expected if kind.__module__.startswith("groupcomm.")}
    assert "Retired" in names
    assert names <= set(re.findall(r"(?m)^\| `(\w+)`", table))


@pytest.mark.parametrize("flags", [slow([]), ["--kill", "w2"], slow(["--kill", "w0"])])
def test_digits_match_one_process_with_or_without_a_death(flags):
    done = command("run", "-n", 4, "--respawn", ROOT / "examples" / "digits.py", *flags)
    assert done.returncode == 0 and "over shm" in done.stdout
    assert float(re.search(r"final held-out accuracy: (.*)%", done.stdout)[1]) >= 95
    assert float(re.search(r"run's weights: (.*)", done.stdout)[1]) < 1e-12
    assert (
        ("was lost" in done.stdout) == ("joined and has the weights" in done.stdout) == bool(flags)
    )


@pytest.mark.slow
def test_federated_learning_comes_within_two_points_despite_a_straggler_and_deaths(tmp_path):
    example = ROOT / "examples" / "federated.py"
    done = command("run", "-n", 9, "--respawn", example, "--kill-coordinator", cwd=tmp_path)
    assert "resuming after round 60" in done.stdout and done.stdout.count("round 40:") == 1
    federated, central = re.search(r"federated: (.*)%, central: (.*)%", done.stdout).groups()
    assert done.returncode == 0 and float(federated) >= float(central) - 2 > 90
    assert "w3 was missing" in done.stdout and "lost w5" in done.stderr


@pytest.mark.slow
def test_one_process_and_three_that_are_killed_print_one_checksum():
    example = [sys.executable, ROOT / "examples" / "one_checksum.py"]
    done = subprocess.run(example, capture_output=True, text=True, timeout=PATIENCE, check=True)
    one, other = re.findall(r"loss (.*), SHA-256 (\w{64})", done.stdout)
    assert one == other and float(one[0]) < 3 and done.stderr.count("starting it again") == 3


@pytest.mark.slow
def test_two_tiers_give_the_weights_of_one():
    done = command("run", "-n", 11, ROOT / "examples" / "two_tiers.py")
    assert done.returncode == 0 and float(done.stdout.split()[-1]) < 1e-12


@pytest.mark.slow
def test_cyclic_training_learns():
    done = command("run", "-n", 9, ROOT / "examples" / "cyclic.py")
    assert done.returncode == 0 and float(re.search(r"accuracy: (.*)%", done.stdout)[1]) >= 95


def test_tree_descent_learns_the_truth():
    example = ROOT / "examples" / "tree_descent"
    done = command("run", "-n", 7, "--job", f"{example}.toml", f"{example}.py")
    assert done.returncode == 0 and "learned [2.0, -3.0, 0.5, 1.0]" in done.stdout
