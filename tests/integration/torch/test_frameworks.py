"""Stock scripts on the real frameworks: Gloo's weights, though rank 0 is lost halfway."""

import contextlib
import os
import runpy
import socket
import sys

import pytest
import torch

from tests import ROOT, slow
from tests.cluster import command

ENVIRONMENT = {"PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}", "GLOO_SOCKET_IFNAME": "lo"}


def train_on_gloo(cluster, module, folder):
    """In forked tasks, which have the frameworks imported already."""

    def task(_):
        os.chdir(folder)
        sys.argv = [module, "gloo", "-1"]
        runpy.run_module(module, run_name="__main__")

    def no_group(**_):
        return contextlib.nullcontext()

    with socket.create_server(("127.0.0.1", 0)) as spare:
        store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(spare.getsockname()[1])}
    cluster.environment = ENVIRONMENT | store | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    places = [{"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    for worker in [cluster.spawn("gloo", task, place, join=no_group) for place in places]:
        worker.result()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "framework", [*map(slow, ("trainer", "accelerate", "lightning", "fabric")), "fsdp2"]
)
def test_a_stock_script_ends_with_gloos_weights(cluster, tmp_path, framework):
    def weights(backend):
        saved = torch.load(tmp_path / backend / "final.pt")
        assert saved["backend"] == backend
        return saved["weights"]

    module = f"tests.programs.with_{framework}"
    for backend in ("gloo", "groupcomm"):
        (tmp_path / backend).mkdir()
    train_on_gloo(cluster, module, tmp_path / "gloo")
    arguments = "run", "-n", 2, "--max-restarts", 1, "-m", module, "groupcomm", 6
    done = command(*arguments, cwd=tmp_path / "groupcomm", env=os.environ | ENVIRONMENT)
    assert done.returncode == 0 and "restart 1 of 1" in done.stderr, done.stderr
    torch.testing.assert_close(weights("groupcomm"), weights("gloo"), rtol=0, atol=1e-5)
