"""Runs first in each Python process that a test starts, as conftest.py puts it on their path."""

import gc

# At the default of 700, the collector takes a fifth of the time of importing torch.
gc.set_threshold(100_000)
