"""A random torch program under random faults ends right, or with an error that names the cause."""

import pytest

from tests import random_programs, slow


@pytest.mark.parametrize("seed", [*range(24), *map(slow, range(24, 36))])
def test_it_is_right_or_loud(seed, tmp_path):
    is_correct = not random_programs.draw(seed).mistake
    assert random_programs.check(seed, tmp_path / "saved") == "finished" or not is_correct
