"""The extension picks its copies by the processor, so other tests reach only some of them."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests import ROOT


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_each_processors_copies_are_right_at_every_alignment(tmp_path):
    source, program = Path(__file__).with_name("copies.c"), tmp_path / "copies"
    subprocess.run(["cc", "-O3", "-I", ROOT / "csrc", source, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and int(done.stdout) > 0, done.stdout
