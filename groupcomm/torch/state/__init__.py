"""A run's state as a snapshot, and the ways to keep, move and store one."""
