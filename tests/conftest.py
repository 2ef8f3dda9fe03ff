import os
import re
import signal

import pytest

from tests import ROOT
from tests.cluster import Cluster

for name in [name for name in os.environ if name.startswith("GROUPCOMM_")]:
    del os.environ[name]
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of processes each compile the package
_inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_inherited, f"{ROOT}/tests/startup"]))
# A script's background job starts with SIGINT ignored, which every task would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def cluster(tmp_path, request):
    source = request.node.nodeid + request.path.read_text()
    preload = "torch" if "torch" in source or "training_jobs" in source else "core"
    has_trainers = re.search("trainers|frameworks", request.node.nodeid) or "exact_jobs" in source
    cluster = Cluster(tmp_path, "trainers" if has_trainers else preload)
    yield cluster
    cluster.close()


@pytest.fixture(params=["shm", "tcp"])
def each_transport(request, cluster):
    """The cluster, once on each transport."""
    cluster.environment["GROUPCOMM_TRANSPORT"] = request.param
    return cluster
