import pytest

from benchmarks.chaos import Chaos


@pytest.mark.slow
def test_a_short_chaos_run(cluster):
    chaos = Chaos(cluster, seed=1)
    chaos.run(events=60, restarts=2)
    assert min(chaos.counts[kind] for kind in ("kills", "joins", "freezes", "driver restarts")) >= 2


def test_a_short_chaos_run_with_takeovers(cluster):
    chaos = Chaos(cluster, seed=1, standbys=True)
    chaos.run(events=40, restarts=4)
    assert min(chaos.counts[kind] for kind in ("kills", "joins", "freezes", "takeovers")) >= 2
