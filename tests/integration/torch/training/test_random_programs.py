"""A random torch program under random faults ends right, or with an error that names the cause."""

import pytest

from tests import random_programs, random_trainers, slow


@pytest.mark.parametrize("seed", [*range(10), *map(slow, range(10, 36))])
def test_it_is_right_or_loud(seed, tmp_path):
    is_correct = not random_programs.draw(seed).mistake
    assert random_programs.check(seed, tmp_path / "saved") == "finished" or not is_correct


@pytest.mark.parametrize("seed", [0, 1, 16, *map(slow, (*range(2, 16), 23, 30, 76))])
def test_a_script_for_a_trainer_is_right(seed, tmp_path):
    outcome = random_trainers.check(seed, tmp_path)
    assert outcome == "finished" or random_trainers.draw(seed).preempted_at
