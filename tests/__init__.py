from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def slow(*values):
    """A case that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)
