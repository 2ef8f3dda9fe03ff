"""Targets for fuzzing the decoders: `python -m tests.fuzz control`, `frame` or `value`."""
