"""Installed away from the checkout, as users install it."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import groupcomm
from tests import ROOT
from tests.cluster import command

SCRIPT = """
import os; vars(os).pop('memfd_create', None)  # as in conda's builds of Python
import groupcomm, numpy
with groupcomm.join() as group:
    transports = set(group.stats().transports.values())
    print(group.allreduce(numpy.ones(2)), transports, groupcomm.__file__)
"""


@pytest.mark.parametrize("source", ["wheel", "git, with no compiler"])
def test_an_installed_copy_runs_a_job(tmp_path, source):
    def run(*words, **environment):
        return subprocess.run(
            words,
            cwd=tmp_path,
            env=os.environ | {"PIP_COMPILE": "0"} | environment,  # numpy, for each build
            check=True,
            capture_output=True,
            text=True,
        )

    clean = shutil.ignore_patterns("*.so", "__pycache__", ".*", "build", "*.egg-info")
    target = shutil.copytree(ROOT, tmp_path / "project", ignore=clean)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", target)  # by way of the sdist
        (target,) = (tmp_path / "dist").glob("*.whl")
    if source != "wheel":
        git = "git", "-C", target, "-c", "user.name=test", "-c", "user.email=test@example.org"
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *arguments)
        target = f"git+file://{target}"
    compiler = {"CC": "false"} if source != "wheel" else {}
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        target,
        **compiler,
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    # The dependencies come from this environment, but not its editable install of the checkout.
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    done = run(python, site / "bin" / "groupcomm", "run", "-n", "3", "script.py", PYTHONPATH=path)
    assert done.stdout.count(f"[3. 3.] {{'{'tcp' if compiler else 'shm'}'}} {site}") == 3
    assert done.stderr.count("C extension was not built") == 3 * bool(compiler)


def test_importing_loads_nothing_heavy():
    script = "import sys, groupcomm.rounds; from groupcomm import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"torch", "ray", "http.server", "prometheus_client", "pydantic", "OpenSSL"}
    assert "groupcomm" in loaded and not loaded & heavy


@pytest.mark.parametrize("name", ["driver", "status"])
def test_a_command_that_moves_no_arrays_starts_without_numpy(name):
    done = command(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and "| groupcomm.cli\n" in done.stderr
    assert "numpy" not in done.stderr


def test_every_public_name_is_listed_and_can_be_imported():
    assert set(groupcomm.__all__) <= set(dir(groupcomm))
    assert [getattr(groupcomm, name).__name__ for name in groupcomm.__all__] == groupcomm.__all__
