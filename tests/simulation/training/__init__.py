"""Runs `Training`'s real loop, decisions, rebuilds and transactions through seeded faults.

Each task is a greenlet that runs an ordinary program. Only the job's calls, the process groups and
the tensors are simulated: a model's weights are the list of the steps that it has made.
"""
