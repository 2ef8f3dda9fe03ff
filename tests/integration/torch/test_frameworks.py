"""Stock scripts on the real frameworks: Gloo's weights, though rank 0 is lost halfway."""

import os

import pytest
import torch

from tests import ROOT, slow
from tests.cluster import command

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "framework", ["trainer", slow("accelerate"), "lightning", slow("fabric"), "fsdp2"]
)
def test_a_stock_script_ends_with_gloos_weights(tmp_path, framework):
    def train(backend, fatal_step, *flags):
        folder = tmp_path / f"{backend}{fatal_step}"
        folder.mkdir()
        script = "-m", f"tests.programs.with_{framework}", backend, fatal_step
        done = command("run", "-n", 2, *flags, *script, cwd=folder, env=os.environ | ENVIRONMENT)
        assert done.returncode == 0, done.stderr
        assert ("restart 1 of 1" in done.stderr) == bool(flags)
        saved = torch.load(folder / "final.pt")
        assert saved["backend"] == backend
        return saved["weights"]

    right = train("gloo", -1)
    torch.testing.assert_close(train("groupcomm", 6, "--max-restarts", 1), right, rtol=0, atol=1e-5)
